"""Flattening a NIR graph to one level, with every shape, parameter and delayed edge explicit."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import nir
import numpy as np

from nir_nav.arrays import Array
from nir_nav.errors import ModelError
from nir_nav.frontends.nir import nodes
from nir_nav.frontends.nir.nodes import Shape
from nir_nav.ir import limits
from nir_nav.ir.topology import Edge, build_adjacency, sort_topologically
from nir_nav.passes.feedback import choose_delayed_edges


@dataclass(frozen=True, eq=False)
class FlatGraph:
    """nodes: in evaluation order; their parameters are float64, with one value per neuron.

    delayed_edges: those that carry the previous step's value.
    shapes: each node's input and output shape.
    """

    dt: float
    nodes: dict[str, nir.NIRNode]
    edges: tuple[Edge, ...]
    delayed_edges: frozenset[Edge]
    shapes: dict[str, tuple[Shape, Shape]]

    @cached_property
    def sources(self) -> dict[str, list[str]]:
        return build_adjacency(self.nodes, ((target, source) for source, target in self.edges))

    @cached_property
    def input_size(self) -> int:
        return sum(map(self.get_size, self.list_names(nir.Input)))

    def list_names(self, node_types: type | tuple[type, ...]) -> list[str]:
        """Return them sorted, which is also the order of several inputs or outputs in an array."""
        return sorted(name for name, node in self.nodes.items() if isinstance(node, node_types))

    def get_size(self, name: str) -> int:
        return math.prod(self.shapes[name][1])


def flatten_graph(
    graph: nir.NIRGraph, dt: float, delayed_edges: Iterable[Edge] | None = None
) -> FlatGraph:
    """Without `delayed_edges`, they are chosen by `choose_delayed_edges`."""
    flat_nodes: dict[str, nir.NIRNode] = {}
    edges: list[Edge] = []
    _inline_graph(graph, "", 0, flat_nodes, edges)
    edges.sort()
    shapes = _propagate_shapes(flat_nodes, edges)
    neuron_count = sum(
        math.prod(shapes[name][0])
        for name, node in flat_nodes.items()
        if isinstance(node, nodes.NEURONS)
    )
    limits.check_limit("the graph", neuron_count, limits.MAX_NEURONS, "neurons")
    flat_nodes = {
        name: _broadcast_parameters(name, node, shapes[name][0])
        for name, node in flat_nodes.items()
    }
    delay_names = {
        name
        for name, node in flat_nodes.items()
        if isinstance(node, nir.Delay) and count_delay_steps(name, node, dt).min() > 0
    }
    undelayed_edges = [edge for edge in edges if edge[1] not in delay_names]
    if delayed_edges is None:
        delayed_edges = choose_delayed_edges(flat_nodes, edges, undelayed_edges)
    delayed_edges = frozenset(delayed_edges)
    for edge in delayed_edges - set(edges):
        raise ModelError(
            f"the metadata delays the edge {edge}, which the graph does not have; convert the "
            f"model again"
        )
    order = sort_topologically(flat_nodes, set(undelayed_edges) - delayed_edges)
    ordered_nodes = {name: flat_nodes[name] for name in order}
    return FlatGraph(dt, ordered_nodes, tuple(edges), delayed_edges, shapes)


def count_delay_steps(name: str, node: nir.Delay, dt: float) -> Array:
    """Return (size,) integers."""
    steps = np.ravel(node.delay) / dt
    rounded_steps = np.rint(steps)
    is_invalid = (np.abs(steps - rounded_steps) > 1e-3) | (rounded_steps < 0)
    if is_invalid.any():
        raise ModelError(
            f"node {name!r}: a delay of {steps[is_invalid][0] * dt:g} s is not a whole number of "
            f"{dt:g} s steps; choose a dt that divides it"
        )
    max_delay = int(rounded_steps.max())
    limits.check_limit(f"node {name!r}", max_delay, limits.MAX_DELAY, "steps of delay")
    return rounded_steps.astype(np.int64)


def _inline_graph(
    graph: nir.NIRGraph,
    prefix: str,
    depth: int,
    flat_nodes: dict[str, nir.NIRNode],
    edges: list[Edge],
) -> None:
    """Add the graph's nodes as "outer.inner". A nested graph's ports become identities."""
    limits.check_limit(f"graph {prefix[:-1]!r}", depth, limits.MAX_NESTING, "levels of nesting")
    for name, node in graph.nodes.items():
        if isinstance(node, nir.NIRGraph):
            _inline_graph(node, f"{prefix}{name}.", depth + 1, flat_nodes, edges)
        elif not isinstance(node, nodes.SUPPORTED):
            raise ModelError(
                f"node {prefix + name!r} is a {type(node).__name__}, which nirnav cannot run; "
                f"replace it with NIR 1.0 primitives"
            )
        elif prefix + name in flat_nodes:
            raise ModelError(
                f"two nodes are named {prefix + name!r} after nested graphs are inlined; rename one"
            )
        else:
            is_port = depth > 0 and isinstance(node, nir.Input | nir.Output)
            flat_nodes[prefix + name] = nir.Scale(np.ones(())) if is_port else node
        limits.check_limit("the graph", len(flat_nodes), limits.MAX_NODES, "nodes")
    limits.check_limit("the graph", len(edges) + len(graph.edges), limits.MAX_EDGES, "edges")

    def resolve_endpoint(name: str, port_type: type) -> str:
        subgraph = graph.nodes.get(name)
        if isinstance(subgraph, nir.NIRGraph):
            ports = [key for key, node in subgraph.nodes.items() if isinstance(node, port_type)]
            if len(ports) != 1:
                raise ModelError(
                    f"graph {prefix + name!r} has {len(ports)} {port_type.__name__} nodes; "
                    f"an edge must name one, as '{name}.<node>'"
                )
            name = f"{name}.{ports[0]}"
        if prefix + name not in flat_nodes:
            raise ModelError(
                f"an edge names the node {prefix + name!r}, which the graph does not have; add "
                f"the node or remove the edge"
            )
        return prefix + name

    new_edges = [
        (resolve_endpoint(source, nir.Output), resolve_endpoint(target, nir.Input))
        for source, target in graph.edges
    ]
    if len(set(new_edges)) < len(new_edges):
        duplicate = next(edge for edge in new_edges if new_edges.count(edge) > 1)
        raise ModelError(f"the edge {duplicate} is listed twice; keep one")
    edges += new_edges


def _propagate_shapes(
    flat_nodes: dict[str, nir.NIRNode], edges: list[Edge]
) -> dict[str, tuple[Shape, Shape]]:
    targets = build_adjacency(flat_nodes, edges)
    shapes: dict[str, tuple[Shape, Shape]] = {}
    for port_type in (nir.Input, nir.Output):
        if not any(isinstance(node, port_type) for node in flat_nodes.values()):
            raise ModelError(f"the graph has no {port_type.__name__} node; add one")
    queue = deque(sorted(name for name, node in flat_nodes.items() if isinstance(node, nir.Input)))
    for name in queue:
        stored_shape = nodes.read_parameter(name, "shape", flat_nodes[name].input_type["input"])
        shape = tuple(int(length) for length in stored_shape.ravel()) or (1,)
        if min(shape) < 1:
            raise ModelError(f"node {name!r} has shape {shape}; every axis must be at least 1")
        shapes[name] = (shape, shape)
    while queue:
        source = queue.popleft()
        shape = shapes[source][1]
        limits.check_limit(f"node {source!r}", math.prod(shape), limits.MAX_NEURONS, "values")
        for target in targets[source]:
            if isinstance(flat_nodes[target], nir.Input):
                raise ModelError(
                    f"the edge from {source!r} leads into the Input node {target!r}; remove it"
                )
            if target not in shapes:
                shapes[target] = nodes.infer_shapes(target, flat_nodes[target], shape)
                queue.append(target)
            elif math.prod(shapes[target][0]) != math.prod(shape):
                raise ModelError(
                    f"node {target!r} takes shape {shapes[target][0]} but {source!r} gives "
                    f"{shape}; inputs that are summed must be the same size"
                )
    for name in sorted(flat_nodes.keys() - shapes.keys()):
        raise ModelError(f"no path leads from an Input to node {name!r}; connect it or remove it")
    return shapes


def _broadcast_parameters(name: str, node: nir.NIRNode, shape: Shape) -> nir.NIRNode:
    if not isinstance(node, nodes.ELEMENTWISE):
        return node
    parameters: dict[str, Any] = {
        key: nodes.broadcast_parameter(name, key, getattr(node, key), shape)
        for key in nodes.list_parameter_names(type(node))
    }
    return (
        replace(node, **parameters)
        if isinstance(node, nodes.NirnavLIF)
        else type(node)(**parameters)
    )
