"""Assembling a graph of standard NIR nodes from the last traced step of a module."""

import math
from dataclasses import dataclass, replace
from typing import Any

import nir
import numpy as np
from scipy import sparse

from nir_nav.errors import ModelError
from nir_nav.frontends.nir import nodes
from nir_nav.frontends.nir.nodes import Shape
from nir_nav.frontends.torch import operations
from nir_nav.frontends.torch.layer_inputs import (
    AffineInput,
    InputResolver,
    SourceMatrices,
    extract_diagonal,
)
from nir_nav.frontends.torch.max_pooling import MaxPoolingCell, create_threshold_nodes
from nir_nav.frontends.torch.norse_cells import convert_norse_cell, get_spike_levels
from nir_nav.frontends.torch.population import VOLTAGE_SUFFIX, PopulationNodes
from nir_nav.frontends.torch.snntorch_cells import SnnTorchCell, convert_snntorch_cell
from nir_nav.frontends.torch.symbolic import Value
from nir_nav.frontends.torch.tracing import INPUT_LAYER_INDEX, TracedLayer
from nir_nav.ir import limits
from nir_nav.ir.gates import Gate
from nir_nav.ir.topology import Edge, label_components
from nir_nav.passes.flatten import FlatGraph, flatten_graph
from nir_nav.passes.linear import create_affine_map

# Of a layer on an image that was reshaped from a vector; see `_GraphBuilder._add_operation`.
MAX_UNROLLED_WEIGHTS = 1 << 22


@dataclass(frozen=True)
class _Port:
    """A node's output, delayed by `delay` steps."""

    node: str
    shape: Shape
    delay: int = 0


@dataclass(frozen=True)
class AssembledGraph:
    """By population: the module that computes it, the node that holds its voltage, and what the
    module's voltages exceed the node's by, if anything: one value, or one for each neuron.
    """

    graph: FlatGraph
    cells: dict[str, Any]
    voltage_nodes: dict[str, str]
    voltage_offsets: dict[str, tuple[float, ...]]


def assemble_graph(
    layers: list[TracedLayer], output: Value, input_shape: Shape, dt: float
) -> AssembledGraph:
    builder = _GraphBuilder(layers, input_shape, dt)
    builder.add_required_layers(output)
    return AssembledGraph(
        builder.build_graph(), builder.cells, builder.voltage_nodes, builder.voltage_offsets
    )


class _GraphBuilder:
    def __init__(self, layers: list[TracedLayer], input_shape: Shape, dt: float) -> None:
        self.layers = layers
        self.dt = dt
        self.read_indices: set[int] = set()  # of the layers whose output is used
        self.nodes: dict[str, nir.NIRNode] = {}
        self.edges: list[tuple[_Port, str]] = []
        self.cells: dict[str, Any] = {}
        self.voltage_nodes: dict[str, str] = {}
        self.voltage_offsets: dict[str, tuple[float, ...]] = {}
        self.reserved_names = {layer.name for layer in layers if layer.first_step}
        input_node = nir.Input(np.array(input_shape))
        self.ports = {INPUT_LAYER_INDEX: self._add_node("input", input_node, input_shape, [])}

    def add_required_layers(self, output: Value) -> None:
        """Add the nodes of all layers before their edges, which depend on the nodes' shapes."""
        output_map, layer_inputs = InputResolver(self.layers).resolve_required_inputs(output)
        self.read_indices = {
            index for matrices, _ in (output_map, *layer_inputs.values()) for index, _ in matrices
        }
        entries = {
            index: self._add_layer(index, layer_input)
            for index, layer_input in layer_inputs.items()
        }
        for index, (name, shape) in entries.items():
            self._connect_input(name, shape, layer_inputs[index])
        shape = self._infer_shape(output_map.matrices, len(output_map.offset))
        output_port = self._add_node("output", nir.Output(np.array(shape)), shape, [])
        self._connect_input(output_port.node, shape, output_map)

    def build_graph(self) -> FlatGraph:
        """Insert a Delay node for each delay but one step on a cycle, which NIR implies."""
        components = label_components(
            self.nodes, ((port.node, target) for port, target in self.edges)
        )
        edges: list[Edge] = []
        delayed_edges: list[Edge] = []
        for port, target in list(self.edges):
            edge = (port.node, target)
            is_feedback = port.delay == 1 and components[port.node] == components[target]
            if edge in edges or (port.delay and not is_feedback):
                delay_node = nir.Delay(np.full(port.shape, port.delay * self.dt))
                delay_name = self._add_node(f"{target}.delay", delay_node, port.shape, []).node
                edges += [(port.node, delay_name), (delay_name, target)]
            else:
                edges.append(edge)
                if is_feedback:
                    delayed_edges.append(edge)
        graph = nir.NIRGraph(self.nodes, edges, type_check=False)
        return flatten_graph(graph, self.dt, delayed_edges)

    def _add_layer(self, index: int, layer_input: AffineInput) -> tuple[str, Shape]:
        """Add the layer's nodes, and return the name and input shape of its entry node."""
        layer = self.layers[index]
        call = layer.calls[-1]
        if layer.build_node:
            try:
                node, shape = layer.build_node(call.input_shape)
            except operations.UnsupportedError as error:
                raise ModelError(
                    f"layer {layer.name!r} uses {error}, which NIR cannot express; {error.remedy}"
                ) from None
            self.ports[index], shape = self._add_operation(layer.name, node, shape, layer_input)
            return self.ports[index].node, shape
        assert layer.first_step is not None
        cell = layer.first_step.cell
        size = math.prod(call.output_shape)
        self.reserved_names.remove(layer.name)
        if isinstance(cell.p, Gate):
            self.cells[layer.name] = cell
            self.voltage_nodes[layer.name] = layer.name
            node = nodes.NirnavGatedCell(cell.p.kind, size, cell.p.levels, cell.p.sharpness)
            self.ports[index] = self._add_node(layer.name, node, (size,), [])
            return layer.name, (math.prod(call.input_shape),)
        if isinstance(cell, MaxPoolingCell):
            self._check_spike_input(layer.name, layer_input)
            node, shape = cell.create_sum_node(call.input_shape)
            port, shape = self._add_operation(f"{layer.name}.sum", node, shape, layer_input)
            self.edges.append((port, self._add_population(index, port.shape)))
            return port.node, shape
        has_weights = hasattr(cell, "input_weights")
        shape = (size,) if has_weights else self._infer_shape(layer_input.matrices, size)
        entry_name = self._add_population(index, shape)
        if not has_weights:
            return entry_name, shape
        node = nir.Linear(cell.input_weights.numpy().copy())
        input_port = self._add_node(f"{layer.name}.input_weights", node, shape, [])
        self.edges.append((input_port, entry_name))
        if hasattr(cell, "recurrent_weights"):
            node = nir.Linear(cell.recurrent_weights.numpy().copy())
            delayed_spikes = replace(self.ports[index], delay=1)
            port = self._add_node(f"{layer.name}.recurrent_weights", node, shape, [delayed_spikes])
            self.edges.append((port, entry_name))
        return input_port.node, (math.prod(call.input_shape),)

    def _add_operation(
        self, name: str, node: nir.NIRNode, shape: Shape, layer_input: AffineInput
    ) -> tuple[_Port, Shape]:
        """Return the node's output and its input shape.

        NIR has no node that reshapes to an image, so a layer that needs one becomes a matrix. If
        that is too large the node is kept, and its edge joins equal sizes of different shapes.
        """
        _, output_shape = nodes.infer_shapes(name, node, shape)
        needs_reshape = len(shape) > 1 and any(
            extract_diagonal(matrix) is None
            or (
                index != INPUT_LAYER_INDEX
                and index in self.ports
                and self.ports[index].shape != shape
            )
            for (index, _), matrix in layer_input.matrices.items()
        )
        if needs_reshape and math.prod(shape) * math.prod(output_shape) <= MAX_UNROLLED_WEIGHTS:
            weights, bias = create_affine_map(name, node, shape, output_shape)
            assert weights is not None
            matrix = weights.tocsr().toarray()
            node = nir.Linear(matrix) if bias is None else nir.Affine(matrix, bias)
            output_shape, shape = matrix.shape[:1], matrix.shape[1:]
        elif isinstance(node, nodes.CONVOLUTIONS):
            node = replace(node, input_shape=shape[1] if len(shape) == 2 else shape[1:])
        return self._add_node(name, node, output_shape, []), shape

    def _check_spike_input(self, name: str, layer_input: AffineInput) -> None:
        """Raise ModelError unless each value of a max pooling's input is one spike or none."""
        matrices = layer_input.matrices
        steps = [self.layers[index].first_step for index, _ in matrices]
        joined = sparse.hstack(list(matrices.values()), format="csr")
        if (
            not all(step and get_spike_levels(step.cell) == 1 for step in steps)
            or (joined.data != 1).any()
            or (joined.getnnz(axis=1) > 1).any()
            or layer_input.offset.any()
        ):
            raise ModelError(
                f"layer {name!r} is a max pooling of values that are not spikes, which NIR cannot "
                f"express; put it directly after a spiking layer, or use average pooling"
            )

    def _convert_cell(self, index: int, is_voltage_read: bool) -> PopulationNodes:
        layer = self.layers[index]
        assert layer.first_step is not None
        cell = layer.first_step.cell
        shape = layer.calls[-1].output_shape
        if isinstance(cell, MaxPoolingCell):
            return create_threshold_nodes(math.prod(shape))
        if isinstance(cell, SnnTorchCell):
            return convert_snntorch_cell(
                layer.name,
                cell,
                shape,
                self.dt,
                are_spikes_read=index in self.read_indices,
                is_voltage_read=is_voltage_read,
            )
        return convert_norse_cell(layer.name, cell, shape, layer.first_step.state)

    def _add_population(self, index: int, shape: Shape) -> str:
        """Return the name of its entry node."""
        step = self.layers[index].first_step
        assert step is not None
        name = step.population
        voltage_indices = [
            source
            for source in self.read_indices
            if self.layers[source].is_voltage and self.layers[source].name == name
        ]
        chain, voltage_offset, reset_gain = self._convert_cell(index, bool(voltage_indices))
        ports: dict[str, _Port] = {}
        for suffix, node in chain.items():
            keys = nodes.list_parameter_names(type(node))
            parameters = {key: getattr(node, key).reshape(shape) for key in keys}
            sources = list(ports.values())[-1:]
            ports[suffix] = self._add_node(
                name + suffix, replace(node, **parameters), shape, sources
            )
        voltage_port = ports.get(VOLTAGE_SUFFIX, ports[""])
        self.ports |= {index: ports[""]} | dict.fromkeys(voltage_indices, voltage_port)
        is_spiking = isinstance(chain[""], nodes.SPIKING)
        if is_spiking or not get_spike_levels(step.cell):
            self.cells[name] = step.cell
            self.voltage_nodes[name] = voltage_port.node
        if reset_gain is not None:
            node = nir.Scale(reset_gain.reshape(shape))
            port = self._add_node(f"{name}.reset", node, shape, [replace(ports[""], delay=1)])
            self.edges.append((port, voltage_port.node))
        if voltage_offset.any():
            count = len(voltage_offset) if np.ptp(voltage_offset) else 1
            self.voltage_offsets[name] = tuple(voltage_offset[:count].tolist())
        if voltage_offset.any() and not is_spiking:
            node = operations.create_elementwise_affine(
                np.ones(shape), voltage_offset.reshape(shape)
            )
            self.ports[index] = self._add_node(f"{name}.rest", node, shape, [ports[""]])
        return next(iter(ports.values())).node

    def _infer_shape(self, matrices: SourceMatrices, size: int) -> Shape:
        """Return the sources' common shape, or a flat one; elementwise nodes accept any."""
        shapes = {
            self.ports[index].shape if extract_diagonal(matrix) is not None else (size,)
            for (index, _), matrix in matrices.items()
            if index in self.ports
        }
        return shapes.pop() if len(shapes) == 1 else (size,)

    def _connect_input(self, target: str, shape: Shape, affine_input: AffineInput) -> None:
        matrices, offset = affine_input
        ports = []
        for (index, delay), matrix in matrices.items():
            gain = extract_diagonal(matrix)
            if gain is not None and index == INPUT_LAYER_INDEX and len(shape) > 1:
                self._reshape_input(shape)
            port = replace(self.ports[index], delay=delay)
            if len(port.shape) > 1 and (gain is None or len(shape) == 1):
                node = nir.Flatten(np.array(port.shape), 0)
                port = self._add_node(f"{target}.flatten", node, (math.prod(port.shape),), [port])
            if gain is None:
                limits.check_limit(
                    f"layer {target!r}", math.prod(matrix.shape), limits.MAX_WEIGHTS, "weights"
                )
                node = nir.Linear(matrix.toarray())
                port = self._add_node(f"{target}.select", node, matrix.shape[:1], [port])
            elif (gain != 1).any():
                node = nir.Scale(gain.reshape(port.shape))
                port = self._add_node(f"{target}.scale", node, port.shape, [port])
            ports.append(port)
        if offset.any():
            node = operations.create_elementwise_affine(np.ones(shape), offset.reshape(shape))
            ports = [self._add_node(f"{target}.offset", node, shape, ports)]
        self.edges += [(port, target) for port in ports]

    def _reshape_input(self, shape: Shape) -> None:
        """If a module first views its flat input as an image, give the graph that input shape."""
        name = self.ports[INPUT_LAYER_INDEX].node
        if all(port.node != name for port, _ in self.edges):
            self.nodes[name] = nir.Input(np.array(shape))
            self.ports[INPUT_LAYER_INDEX] = _Port(name, shape)

    def _add_node(self, name: str, node: nir.NIRNode, shape: Shape, sources: list[_Port]) -> _Port:
        unique_name = name
        suffix = 1
        while unique_name in self.nodes or unique_name in self.reserved_names:
            suffix += 1
            unique_name = f"{name}_{suffix}"
        self.nodes[unique_name] = node
        self.edges += [(source, unique_name) for source in sources]
        return _Port(unique_name, shape)
