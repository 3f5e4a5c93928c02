"""Completing a graph for `nir.write`, which fails on the fields that a constructor left as None."""

from collections.abc import Mapping
from dataclasses import replace

import nir
import numpy as np

from nir_nav.frontends.nir.nodes import CONVOLUTIONS, Shape


def complete_graph(
    graph: nir.NIRGraph, shapes: Mapping[str, tuple[Shape, Shape]], prefix: str = ""
) -> nir.NIRGraph:
    """shapes: each node's input and output shape, by its name in the flattened graph."""
    graph_nodes = dict(graph.nodes)
    for name, node in graph.nodes.items():
        if isinstance(node, nir.NIRGraph):
            graph_nodes[name] = complete_graph(node, shapes, f"{prefix}{name}.")
            continue
        shape = shapes[prefix + name][0]
        if isinstance(node, CONVOLUTIONS) and node.bias is None:
            node = replace(node, bias=np.zeros(len(node.weight), node.weight.dtype))
        if isinstance(node, CONVOLUTIONS) and node.input_shape is None:
            node = replace(
                node, input_shape=shape[1] if isinstance(node, nir.Conv1d) else shape[1:]
            )
        if isinstance(node, nir.Flatten) and node.input_type["input"] is None:
            node = nir.Flatten(np.array(shape), node.start_dim, node.end_dim)
        if isinstance(node, nir.Output) and node.output_type["output"] is None:
            node = nir.Output(np.array(shape))
        graph_nodes[name] = node
    return nir.NIRGraph(graph_nodes, graph.edges, graph.metadata, type_check=False)
