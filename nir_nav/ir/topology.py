"""Order and cycles in a directed graph of named nodes."""

from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter

import numpy as np
from scipy import sparse

from nir_nav.errors import ModelError

type Edge = tuple[str, str]


def build_adjacency(names: Iterable[str], edges: Iterable[Edge]) -> dict[str, list[str]]:
    """Return the sorted targets of each node."""
    targets: dict[str, list[str]] = {name: [] for name in sorted(names)}
    for source, target in sorted(edges):
        targets[source].append(target)
    return targets


def sort_topologically(names: Iterable[str], edges: Iterable[Edge]) -> list[str]:
    """Return sources before their targets. The order of the arguments does not affect it."""
    try:
        sources = build_adjacency(names, ((target, source) for source, target in edges))
        return list(TopologicalSorter(sources).static_order())
    except CycleError as error:
        raise ModelError(
            f"the cycle {' -> '.join(error.args[1])} has no delay, so a step would depend on "
            f"itself; insert a Delay node"
        ) from None


def label_components(names: Iterable[str], edges: Iterable[Edge]) -> dict[str, int]:
    """Label the strongly connected components. An edge is on a cycle if its ends share a label."""
    indices = {name: index for index, name in enumerate(names)}
    pairs = [(indices[source], indices[target]) for source, target in edges]
    coordinates = np.array(pairs, int).reshape(-1, 2).T
    matrix = sparse.csr_matrix((np.ones(len(pairs)), coordinates), shape=(len(indices),) * 2)
    labels = sparse.csgraph.connected_components(matrix, connection="strong")[1]
    return dict(zip(indices, labels.tolist(), strict=True))
