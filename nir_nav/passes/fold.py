"""Folding each chain of linear nodes into one matrix, so that only populations remain."""

from dataclasses import dataclass

import nir
import numpy as np
from scipy import sparse

from nir_nav.frontends.nir import nodes
from nir_nav.ir import limits
from nir_nav.ir.program import INPUT
from nir_nav.ir.topology import label_components, sort_topologically
from nir_nav.passes.flatten import FlatGraph, count_delay_steps
from nir_nav.passes.linear import create_affine_map
from nir_nav.passes.signals import Signal


@dataclass(frozen=True, eq=False)
class FoldedGraph:
    """signals: the input of each neuron node and Output, in terms of populations and INPUT.

    A linear node on a cycle without neurons cannot be folded. Its entry is its output, and it
    becomes a population.
    """

    graph: FlatGraph
    signals: dict[str, Signal]


def fold_linear_chains(graph: FlatGraph) -> FoldedGraph:
    outputs: dict[str, Signal] = {}
    offset = 0
    for name in graph.list_names(nir.Input):
        selection = sparse.eye(graph.get_size(name), graph.input_size, offset, format="csr")
        outputs[name] = Signal({(INPUT, 0): selection})
        offset += graph.get_size(name)
    population_names = {*graph.list_names(nodes.NEURONS), *_find_unfoldable_nodes(graph)}
    outputs |= {name: Signal.from_source(name, graph.get_size(name)) for name in population_names}

    def fold_node(name: str) -> Signal:
        inputs = (
            outputs[source].apply_delay(int((source, name) in graph.delayed_edges))
            for source in graph.sources[name]
        )
        return _apply_node(graph, name, sum(inputs, Signal()))

    linear_names = graph.nodes.keys() - outputs.keys()
    linear_edges = (edge for edge in graph.edges if set(edge) <= linear_names)
    for name in sort_topologically(linear_names, linear_edges):
        outputs[name] = fold_node(name)
    signals = {name: fold_node(name) for name in sorted(population_names)}
    signals |= {name: outputs[name] for name in graph.list_names(nir.Output)}
    return FoldedGraph(graph, signals)


def _find_unfoldable_nodes(graph: FlatGraph) -> set[str]:
    linear_names = graph.nodes.keys() - graph.list_names(nodes.NEURONS)
    edges = [edge for edge in graph.edges if set(edge) <= linear_names]
    components = label_components(linear_names, edges)
    return {
        target
        for source, target in edges
        if components[source] == components[target]
        and ((source, target) in graph.delayed_edges or isinstance(graph.nodes[target], nir.Delay))
    }


def _apply_node(graph: FlatGraph, name: str, signal: Signal) -> Signal:
    """Apply a linear node or a Delay to `signal`. Any other node leaves it unchanged."""
    node = graph.nodes[name]
    subject = f"node {name!r}"
    if isinstance(node, nir.Delay):
        delays = count_delay_steps(name, node, graph.dt)
        parts = (
            signal.apply_gain(1.0 * (delays == delay)).apply_delay(int(delay))
            for delay in np.unique(delays)
        )
        signal = sum(parts, Signal())
    matrix, bias = create_affine_map(name, node, *graph.shapes[name])
    if matrix is not None:
        signal = signal.apply_matrix(matrix, subject)
    max_delay = max(delay for _, delay in signal.terms)
    limits.check_limit(subject, max_delay, limits.MAX_DELAY, "steps of delay")
    limits.check_limit(subject, len(signal.terms), limits.MAX_EDGES, "differently delayed inputs")
    return signal if bias is None else signal + Signal(constants={0: bias})
