"""Reading a graph as the framework that exported it runs it.

A `.nir` file states neither its exporter nor most of how that framework's neurons fire. A dialect
replaces each neuron node by one that states it all. `frameworks` has each one's equations.
"""

import difflib
from collections.abc import Mapping
from typing import Any

import nir
import numpy as np
from pydantic import Field, JsonValue

from nir_nav.choices import DialectName, check_choice
from nir_nav.errors import ModelError
from nir_nav.frontends.nir import nodes
from nir_nav.frontends.nir.frameworks import FRAMEWORKS, Framework, NodeContext
from nir_nav.ir.firing import ResetMode
from nir_nav.settings import Settings


class Dialect(Settings):
    """options: by the framework's parameter name, or by `NODE.NAME` for one node."""

    name: DialectName
    reset: ResetMode | None = None
    options: dict[str, JsonValue] = Field(default_factory=dict)

    def drop_batch_axes(self, graph: nir.NIRGraph) -> nir.NIRGraph:
        """Exporters give an Input node the shape of the whole sample, with its batch and time."""
        if self.name == "nir":
            return graph
        graph_nodes = dict(graph.nodes)
        for name, node in graph.nodes.items():
            if isinstance(node, nir.Input):
                shape = np.ravel(node.input_type["input"])
                targets = [
                    graph.nodes.get(target) for source, target in graph.edges if source == name
                ]
                rank = max((_find_input_rank(graph, t) or len(shape) for t in targets), default=0)
                graph_nodes[name] = nir.Input(shape[-rank:])
        return nir.NIRGraph(graph_nodes, graph.edges, graph.metadata, type_check=False)

    def translate_nodes(
        self, graph_nodes: Mapping[str, nir.NIRNode], dt: float
    ) -> dict[str, nir.NIRNode]:
        """graph_nodes: of a flat graph, with one value of each parameter per neuron."""
        neuron_names = [
            name
            for name, node in graph_nodes.items()
            if isinstance(node, nodes.INTEGRATORS)
            and not isinstance(node, nir.Threshold | nodes.NirnavLIF)
        ]
        for key in self.options:
            if (name := key.rpartition(".")[0]) and name not in neuron_names:
                raise ModelError(
                    f"--dialect-option {key}: the graph has no neuron node {name!r}; choose from "
                    f"{', '.join(neuron_names)}"
                )
        translated = dict(graph_nodes)
        for name in neuron_names:
            context = NodeContext(name, graph_nodes[name], dt, graph_nodes.keys())
            translated[name] = self._create_framework(name).translate_node(context)
        return translated

    def describe_assumptions(self) -> list[str]:
        """Return what is assumed of the neurons, and what the exporter is known to drop."""
        framework = self._create_framework()
        settings = framework.model_dump() | {k: v for k, v in self.options.items() if "." in k}
        listed = ", ".join(f"{key}={value}" for key, value in settings.items())
        lines = [f"Dialect {self.name}: {framework.summary}" + (f" ({listed})" if listed else "")]
        if framework.dropped:
            lines.append(
                f"Its exporter drops {framework.dropped}; `verify --expected` checks the result "
                f"against the framework's own output"
            )
        return lines

    def _create_framework(self, node_name: str = "") -> Framework:
        framework_type = FRAMEWORKS[self.name]
        values: dict[str, Any] = {}
        if self.reset is not None:
            if self.reset not in framework_type.options_by_reset:
                raise ModelError(
                    f"the {self.name} dialect has no --reset {self.reset}; choose from "
                    f"{', '.join(framework_type.options_by_reset)}"
                )
            values = dict(framework_type.options_by_reset[self.reset])
        source = f"--dialect-option for {self.name}"
        from_reset = framework_type.parse_mapping(values, source)
        for key in self.options:
            _check_option_name(self.name, key.rpartition(".")[2])
        shared = {key: value for key, value in self.options.items() if "." not in key}
        framework = framework_type.parse_mapping(values | shared, source)
        for key in values:
            if getattr(framework, key) != getattr(from_reset, key):
                raise ModelError(
                    f"--reset {self.reset} contradicts --dialect-option {key}={shared[key]}; give "
                    f"only one of them"
                )
        own = {
            key.rpartition(".")[2]: value
            for key, value in self.options.items()
            if node_name and key.rpartition(".")[0] == node_name
        }
        return framework_type.parse_mapping(values | shared | own, source)


def create_dialect(
    name: str | None, reset: str | None, options: Mapping[str, Any] | None
) -> Dialect | None:
    """Return None if none of the three is given."""
    if name is None:
        if reset is not None or options:
            raise ModelError(
                f"--reset and --dialect-option need --dialect; choose from {', '.join(FRAMEWORKS)}"
            )
        return None
    name = name.lower() if isinstance(name, str) else name
    check_choice("dialect", name, FRAMEWORKS)
    if not isinstance(options, Mapping | None):
        raise ModelError(
            f"dialect_options is a {type(options).__name__}; give a dict such as "
            f"{{'min_v_mem': -1}}"
        )
    # A framework's class, such as SingleSpike, stands for its name.
    values = {key: getattr(value, "__name__", value) for key, value in (options or {}).items()}
    dialect = Dialect.parse_mapping({"name": name, "reset": reset, "options": values}, "--dialect")
    dialect.describe_assumptions()  # raises for an invalid option
    return dialect


def _find_input_rank(graph: nir.NIRGraph, node: nir.NIRNode | None) -> int | None:
    """Return the number of axes of one step of the node's input, if that is known."""
    if isinstance(node, nodes.CONVOLUTIONS):
        return int(np.ndim(node.weight) - 1)
    if isinstance(node, nodes.POOLINGS):
        return 3
    neurons = (other for other in graph.nodes.values() if hasattr(other, "r"))
    if isinstance(node, nodes.MATRICES) and all(np.squeeze(n.r).ndim <= 1 for n in neurons):
        return int(np.ndim(node.weight) - 1)
    return None


def _check_option_name(dialect_name: str, key: str) -> None:
    known_keys = list(FRAMEWORKS[dialect_name].model_fields)
    if key not in known_keys:
        remedy = f"choose from {', '.join(known_keys)}"
        for match in difflib.get_close_matches(key, known_keys, 1):
            remedy = f"did you mean {match}? It has {', '.join(known_keys)}"
        raise ModelError(f"the {dialect_name} dialect has no option {key!r}; {remedy}")
