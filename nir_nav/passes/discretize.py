"""Turning neuron nodes into the discrete-time neuron models of a Program."""

import nir
import numpy as np
from scipy import sparse

from nir_nav.frontends.nir import nodes
from nir_nav.frontends.nir.euler import Dynamics, discretize_node
from nir_nav.ir import limits
from nir_nav.ir.convolution import Convolution
from nir_nav.ir.firing import FiringRule
from nir_nav.ir.gates import PORT_COUNTS
from nir_nav.ir.neurons import LIF, GradedSum, LeakyIntegrator, NeuronModel
from nir_nav.ir.program import INPUT, Program
from nir_nav.passes.flatten import FlatGraph
from nir_nav.passes.fold import FoldedGraph
from nir_nav.passes.signals import PopulationDefinition, Signal, build_program


def discretize_neurons(folded: FoldedGraph) -> Program:
    graph = folded.graph
    # An Output that only concatenates populations needs no population of its own.
    output_sources = {
        name: _find_concatenated_sources(folded.signals[name])
        for name in graph.list_names(nir.Output)
    }
    definitions = (
        _define_population(graph, name, signal)
        for name, signal in folded.signals.items()
        if not output_sources.get(name)
    )
    outputs = [source for name, sources in output_sources.items() for source in sources or [name]]
    return build_program(graph.dt, graph.input_size, definitions, tuple(outputs))


def _define_population(graph: FlatGraph, name: str, signal: Signal) -> PopulationDefinition:
    node = graph.nodes[name]
    size = graph.get_size(name)
    if not isinstance(node, nodes.NEURONS):
        return PopulationDefinition(name, size, GradedSum(), signal)
    if isinstance(node, nodes.NirnavGatedCell):
        by_neuron = np.arange(size * PORT_COUNTS[node.kind]).reshape(-1, size).T.ravel()
        permutation = sparse.identity(len(by_neuron), format="csr")[by_neuron]
        return PopulationDefinition(name, size, node.gate, signal.apply_matrix(permutation))
    dynamics = Dynamics(*map(np.ravel, discretize_node(name, node, graph.dt)))
    integrator = LeakyIntegrator(
        dynamics.current_decay_factor, dynamics.voltage_decay_factor, dynamics.bias
    )
    signal = signal.apply_gain(dynamics.input_gain)
    neuron: NeuronModel = integrator
    if isinstance(node, nir.Threshold):
        neuron = LIF(integrator, node.threshold.ravel(), FiringRule("none"))
    elif isinstance(node, nodes.NirnavLIF):
        neuron = LIF(
            integrator,
            node.v_threshold.ravel(),
            node.rule,
            node.v_reset.ravel(),
            node.v_initial.ravel(),
            node.v_min.ravel(),
            node.adaptation_decay_factor.ravel(),
            node.adaptation_increment.ravel(),
        )
    elif isinstance(node, nodes.SPIKING):
        neuron = LIF(integrator, node.v_threshold.ravel(), FiringRule(), node.v_reset.ravel())
    return PopulationDefinition(name, size, neuron, signal)


def _find_concatenated_sources(signal: Signal) -> list[str]:
    """Return the populations of which `signal` is the concatenation, or [] if it is not one."""
    if any(isinstance(term, Convolution) for term in signal.terms.values()):
        return []
    terms = sorted(
        ((key, term.tocsr()) for key, term in signal.terms.items()),
        key=lambda item: item[1].nonzero()[0].min(initial=limits.MAX_NEURONS),
    )
    matrix = sparse.hstack([term for _, term in terms], format="csr")
    if (
        matrix.shape[0] != matrix.shape[1]
        or (matrix != sparse.identity(matrix.shape[0])).nnz
        or any(delay or source == INPUT for source, delay in signal.terms)
        or any(vector.any() for vector in signal.constants.values())
    ):
        return []
    return [source for (source, _), _ in terms]
