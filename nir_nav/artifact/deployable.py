"""The `.nir` file: a standard NIR graph with nirnav's metadata."""

import io
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import nir

from nir_nav.artifact.metadata import METADATA_KEY, Metadata, check_dt, parse_metadata
from nir_nav.errors import ModelError
from nir_nav.files import PathLike, write_bytes
from nir_nav.frontends.nir.dialects import Dialect, create_dialect
from nir_nav.frontends.nir.frameworks import FRAMEWORKS
from nir_nav.frontends.nir.reader import convert_tensors, read_graph
from nir_nav.frontends.nir.recognition import Guess, guess_dialect
from nir_nav.frontends.nir.writer import complete_graph
from nir_nav.ir.program import Program
from nir_nav.passes.flatten import FlatGraph, flatten_graph
from nir_nav.passes.pipeline import run_passes
from nir_nav.passes.resets import recognize_resets


@dataclass(frozen=True, eq=False)
class Deployable:
    graph: nir.NIRGraph
    metadata: Metadata

    def __post_init__(self) -> None:
        object.__setattr__(self, "graph", convert_tensors(self.graph))

    @cached_property
    def flat_graph(self) -> FlatGraph:
        """With the dialect applied, so that its nodes mean what they state."""
        metadata = self.metadata
        source_graph = (
            metadata.dialect.drop_batch_axes(self.graph) if metadata.dialect else self.graph
        )
        graph = flatten_graph(source_graph, metadata.dt, metadata.delayed_edges)
        for name, offsets in metadata.voltage_offsets.items():
            if name not in graph.nodes or len(offsets) not in (1, graph.get_size(name)):
                raise ModelError(
                    f"the metadata's voltage offsets do not fit node {name!r}, so the graph was "
                    f"changed; convert the model again"
                )
        if metadata.dialect is None:
            return graph
        return replace(graph, nodes=metadata.dialect.translate_nodes(graph.nodes, metadata.dt))

    @cached_property
    def program(self) -> Program:
        """The network as the graph states it, in float64."""
        if self.metadata.calibrates_as_version_1:
            program = self._discretized_program
            unrolled = (replace(p, weights=p.weights.tocsr()) for p in program.projections)
            return replace(program, projections=tuple(unrolled))
        scales = self.metadata.scales
        return recognize_resets(self._discretized_program, scales.values if scales else ())

    @cached_property
    def _discretized_program(self) -> Program:
        return run_passes(self.flat_graph)

    def with_metadata(self, **changes: Any) -> Deployable:
        metadata = self.metadata.model_copy(update=changes)
        if metadata == self.metadata:
            return self
        changed = replace(self, metadata=metadata)
        if changes.keys().isdisjoint(("dt", "delayed_edges", "dialect")):  # which compiling reads
            cached = vars(self).keys() & {"flat_graph", "_discretized_program"}
            vars(changed).update({name: vars(self)[name] for name in cached})
        return changed

    def write(self, path: PathLike) -> None:
        graph = complete_graph(self.graph, self.flat_graph.shapes)
        # One string, because `nir.write` corrupts or rejects most other kinds of metadata.
        graph.metadata = {**graph.metadata, METADATA_KEY: self.metadata.model_dump_json()}
        # In memory, because HDF5 crashes the interpreter after a failed write to a file.
        buffer = io.BytesIO()
        nir.write(buffer, graph)
        write_bytes(path, buffer.getbuffer())

    @classmethod
    def read(
        cls, path: PathLike, dt: float | None = None, dialect: Dialect | str | None = None
    ) -> Deployable:
        graph = read_graph(Path(path))
        if dialect is None and METADATA_KEY not in graph.metadata:
            raise _create_dialect_error(str(path), guess_dialect(graph, dt), dt)
        return cls.from_graph(graph, dt, str(path), dialect)

    @classmethod
    def from_graph(
        cls,
        graph: nir.NIRGraph,
        dt: float | None,
        source: str = "the graph",
        dialect: Dialect | str | None = None,
    ) -> Deployable:
        """`dt` is required for a graph without nirnav's metadata, and `dialect` if an exporter
        seems to have made it. A graph with that metadata ignores `dialect`; `dt` must match it.
        """
        if METADATA_KEY in graph.metadata:
            metadata = parse_metadata(graph.metadata[METADATA_KEY], source)
            check_dt(source, metadata.dt, dt)
            return cls(graph, metadata)
        graph = convert_tensors(graph)
        if dialect is None and (guess := guess_dialect(graph, dt)):
            raise _create_dialect_error(source, guess, dt)
        if dt is None:
            raise ModelError(
                f"{source} does not state its time step; give the dt in seconds that it was "
                f"trained with (--dt)"
            )
        dialect = create_dialect(dialect, None, None) if isinstance(dialect, str) else dialect
        return cls(graph, Metadata.parse_mapping({"dt": dt, "dialect": dialect}, source))


def _create_dialect_error(source: str, guess: Guess | None, dt: float | None) -> ModelError:
    suggestion = (
        f"The likeliest is {guess.dialect}, since {guess.evidence}"
        if guess
        else "The likeliest is nir, which follows NIR's equations, since no exporter is recognized"
    )
    return ModelError(
        f"{source} does not state which framework's neurons it means; give --dialect, one of "
        f"{', '.join(FRAMEWORKS)}{'' if dt else ', and the time step in seconds (--dt)'}. "
        f"{suggestion}"
    )
