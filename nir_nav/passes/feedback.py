"""Choosing the feedback edges of a graph that does not state where its cycles are delayed."""

from collections import deque
from collections.abc import Mapping, Sequence

import nir

from nir_nav.frontends.nir.nodes import NEURONS
from nir_nav.ir.topology import Edge, build_adjacency, label_components, sort_topologically


def choose_delayed_edges(
    nodes: Mapping[str, nir.NIRNode], edges: Sequence[Edge], undelayed_edges: Sequence[Edge]
) -> set[Edge]:
    """Return the edges that must carry the previous step's value.

    A population's depth is the fewest populations on any path to it from an input. Within a cycle
    of `undelayed_edges`, a path to a population that is no deeper than its origin is feedback.
    Its delay goes on the first edge that carries only feedback.
    """
    components = label_components(nodes, undelayed_edges)
    depths = _compute_depths(nodes, edges)
    targets = build_adjacency(nodes, undelayed_edges)
    linear_names = {
        name for name, node in nodes.items() if not isinstance(node, NEURONS) and targets[name]
    }
    linear_edges = (edge for edge in undelayed_edges if set(edge) <= linear_names)
    endpoints: dict[str, set[str]] = {name: {name} for name in nodes.keys() - linear_names}
    for name in reversed(sort_topologically(linear_names, linear_edges)):
        endpoints[name] = set().union(*(endpoints[target] for target in targets[name]))
    delayed_edges: set[Edge] = set()
    for origin in (name for name, node in nodes.items() if isinstance(node, NEURONS)):
        pending = [origin]
        visited = {origin}
        while pending:
            source = pending.pop()
            for target in targets[source]:
                is_feedback = [
                    components[end] == components[origin] and depths[end] <= depths[origin]
                    for end in endpoints[target]
                ]
                if all(is_feedback):
                    delayed_edges.add((source, target))
                elif any(is_feedback) and target not in visited:
                    visited.add(target)
                    pending.append(target)
    return delayed_edges


def _compute_depths(nodes: Mapping[str, nir.NIRNode], edges: Sequence[Edge]) -> dict[str, int]:
    targets = build_adjacency(nodes, edges)
    depths: dict[str, int] = {}
    queue = deque((name, 0) for name, node in nodes.items() if isinstance(node, nir.Input))
    while queue:
        name, depth = queue.popleft()
        if name not in depths:
            depths[name] = depth
            for target in targets[name]:
                if isinstance(nodes[target], NEURONS):
                    queue.append((target, depth + 1))
                else:
                    queue.appendleft((target, depth))
    return depths
