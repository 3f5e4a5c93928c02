"""A NIR graph as a trainable Norse module, and that module as a NIR graph again."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import nir
import torch
from torch import Tensor

from nir_nav.artifact.metadata import Metadata
from nir_nav.frontends.torch.layers import LAYER_TYPES, Delay, Layer
from nir_nav.passes.flatten import FlatGraph


class NirGraphState(NamedTuple):
    """By node: its output in the last step, and its layer's state."""

    outputs: dict[str, Tensor]
    layer_states: dict[str, Any]


class NirGraphModule(torch.nn.Module):
    """Call it as a Norse cell: `output, state = module(x, state)`, with x (batch, *inputs).

    Its weights and biases are parameters, in float64. The output is (batch, outputs).
    """

    def __init__(self, graph: FlatGraph, metadata: Metadata) -> None:
        super().__init__()
        self.graph = graph
        self.metadata = metadata
        self.navigator = metadata.navigator
        self.layers = torch.nn.ModuleList(
            _get_layer_type(node)(name, node, graph.shapes[name], graph.dt)
            for name, node in graph.nodes.items()
        )
        self.input_sizes = {name: graph.get_size(name) for name in graph.list_names(nir.Input)}
        self.output_names = graph.list_names(nir.Output)
        # By node: the sources that it reads from the current step, and from the previous step.
        self.sources: dict[str, tuple[list[str], list[str]]] = {}
        for name, layer in self.get_named_layers().items():
            reads_previous_step = isinstance(layer, Delay) and layer.reads_previous_step
            delayed_sources = [
                source
                for source in graph.sources[name]
                if reads_previous_step or (source, name) in graph.delayed_edges
            ]
            self.sources[name] = (
                [source for source in graph.sources[name] if source not in delayed_sources],
                delayed_sources,
            )

    def get_named_layers(self) -> dict[str, Layer]:
        return dict(zip(self.graph.nodes, self.layers, strict=True))  # type: ignore[arg-type]

    def forward(
        self,
        x: Tensor,
        state: NirGraphState | None = None,
        spikes: Mapping[str, Tensor] | None = None,
    ) -> tuple[Tensor, NirGraphState]:
        """spikes: by population, the spikes that it is forced to emit."""
        previous = state or NirGraphState({}, {})
        inputs = x.reshape(len(x), -1).double().split(list(self.input_sizes.values()), dim=1)
        outputs = dict(zip(self.input_sizes, inputs, strict=True))
        layer_states = {}
        for name, layer in self.get_named_layers().items():
            if name in self.input_sizes:
                continue
            direct_sources, delayed_sources = self.sources[name]
            summands = [outputs[source] for source in direct_sources] + [
                previous.outputs[source] for source in delayed_sources if state
            ]
            if not summands:
                summands = [inputs[0].new_zeros(len(x), self.graph.get_size(delayed_sources[0]))]
            forced_spikes = (spikes[name],) if spikes and name in spikes else ()
            outputs[name], layer_states[name] = layer(
                sum(summands[1:], summands[0]), previous.layer_states.get(name), *forced_spikes
            )
        output = torch.cat([outputs[name] for name in self.output_names], dim=1)
        return output, NirGraphState(outputs, layer_states)

    def to_graph(self) -> nir.NIRGraph:
        """Return the graph with the current parameter values."""
        nodes = {name: layer.to_node() for name, layer in self.get_named_layers().items()}
        return nir.NIRGraph(nodes, sorted(self.graph.edges), type_check=False)


def _get_layer_type(node: nir.NIRNode) -> type[Layer]:
    return next(
        layer_type for node_types, layer_type in LAYER_TYPES if isinstance(node, node_types)
    )
