"""Reading a `.nir` file, including files from older exporters that `nir.read` now rejects."""

import copy
from pathlib import Path
from typing import Any

import h5py
import nir
import numpy as np
from nir.serialization import hdf2dict

from nir_nav.errors import ModelError, summarize_exception
from nir_nav.files import register_input
from nir_nav.frontends.nir import nodes
from nir_nav.ir import limits

NODE_TYPES = {node_type.__name__: node_type for node_type in nodes.SUPPORTED}
PARAMETER_DEFAULTS = {"v_reset": 0.0, "w_in": 1.0}  # absent from older NIR versions
HDF5_ENTRIES_PER_NODE = 16


def read_graph(path: Path) -> nir.NIRGraph:
    if not path.is_file():
        raise ModelError(f"{path} does not exist; check the path")
    register_input(path)
    try:
        with h5py.File(path, "r") as file:
            _check_file_size(path, file)
            graph = _parse_node("", hdf2dict(file["node"]))
    except (OSError, KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise ModelError(
            f"{path} is not a NIR file, or is damaged ({summarize_exception(error)}); export it "
            f"again"
        ) from error
    if not isinstance(graph, nir.NIRGraph):
        raise ModelError(
            f"{path} holds a single {type(graph).__name__} node; wrap it in a NIRGraph"
        )
    return graph


def convert_tensors(node: nir.NIRNode, depth: int = 0) -> nir.NIRNode:
    """Return `node`, or a copy with arrays for the torch tensors that exporters leave in it."""
    changes: dict[str, Any] = {}
    if isinstance(node, nir.NIRGraph):
        limits.check_limit("the graph", depth, limits.MAX_NESTING, "levels of nesting")
        children = {name: convert_tensors(child, depth + 1) for name, child in node.nodes.items()}
        if any(children[name] is not child for name, child in node.nodes.items()):
            changes["nodes"] = children
    for key, value in getattr(node, "__dict__", {}).items():
        if hasattr(value, "detach"):
            tensor = value.detach().cpu()
            changes[key] = (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    if changes:
        node = copy.copy(node)
        vars(node).update(changes)
    return node


def _check_file_size(path: Path, file: h5py.File) -> None:
    """Check the limits from the HDF5 metadata alone: kilobytes can decompress to terabytes."""
    pending = [(file, 0)]
    entry_count = 0
    value_count = 0
    while pending:
        group, depth = pending.pop()
        limits.check_limit(str(path), depth // 2 - 2, limits.MAX_NESTING, "levels of nesting")
        entry_count += len(group)
        node_count = entry_count // HDF5_ENTRIES_PER_NODE
        limits.check_limit(str(path), node_count, limits.MAX_NODES, "nodes or more")
        for key in group:
            is_hard_link = isinstance(group.get(key, getlink=True), h5py.HardLink)
            entry = group[key] if is_hard_link else None
            if isinstance(entry, h5py.Group):
                pending.append((entry, depth + 1))
            elif not isinstance(entry, h5py.Dataset) or entry.external or entry.is_virtual:
                raise ModelError(
                    f"{path}: {key!r} is a link to other data, which NIR never writes; export the "
                    f"graph again with nir.write"
                )
            else:
                value_count += max(entry.size or 0, entry.nbytes // 8)
                limits.check_limit(
                    str(path), value_count, limits.MAX_WEIGHTS, "stored values or more"
                )


def _parse_node(name: str, data: dict[str, Any]) -> nir.NIRNode:
    if data["type"] == "NIRGraph":
        prefix = f"{name}." if name else ""
        children = {key: _parse_node(prefix + key, value) for key, value in data["nodes"].items()}
        edges = [(source.decode(), target.decode()) for source, target in data["edges"]]
        return nir.NIRGraph(children, edges, data.get("metadata", {}), type_check=False)
    node_type = NODE_TYPES.get(data["type"])
    if node_type is None:
        raise ModelError(
            f"node {name!r} is a {data['type']}, which is not a NIR 1.0.8 node type; replace it "
            f"with standard nodes"
        )
    if node_type in nodes.ELEMENTWISE:
        parameters = {
            key: (PARAMETER_DEFAULTS | data)[key] for key in nodes.list_parameter_names(node_type)
        }
        largest_shape = max(
            (np.shape(value) for value in parameters.values()),
            key=lambda shape: (np.prod(shape), len(shape)),
        )
        data |= {
            key: np.array(nodes.broadcast_parameter(name, key, value, largest_shape or (1,)))
            for key, value in parameters.items()
        }
    try:
        return node_type.from_dict(data)
    except (AssertionError, KeyError, ValueError, TypeError, IndexError) as error:
        raise ModelError(
            f"node {name!r} is not a valid {node_type.__name__}: {summarize_exception(error)}"
        ) from error
