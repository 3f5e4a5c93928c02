"""The outputs, spikes and voltages of a run as arrays, and as a .npz file."""

import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import numpy as np

from nir_nav.arrays import Array, Floats
from nir_nav.backends.batching import BatchResult
from nir_nav.backends.protocol import Probes, Trace
from nir_nav.backends.raster import Waveform
from nir_nav.choices import Readout, check_choice
from nir_nav.files import PathLike, write_atomically
from nir_nav.ir.neurons import GradedSum
from nir_nav.model import Model
from nir_nav.series import Series, iterate_slices, map_lazily
from nir_nav.tasks.readout import apply_readout

PROBES_BY_NAME = {"spikes": Probes.SPIKES, "voltages": Probes.VOLTAGES}
VALUES_PER_WRITE = 1 << 22


def parse_probes(names: str | Collection[str]) -> Probes:
    """names: keys of PROBES_BY_NAME, in a collection or separated by commas."""
    probes = Probes.NONE
    for name in names.split(",") if isinstance(names, str) else names:
        key = name.strip().lower() if isinstance(name, str) else name
        check_choice("record", key, PROBES_BY_NAME)
        probes |= PROBES_BY_NAME[key]
    return probes


@dataclass(frozen=True, eq=False)
class _ShiftedVoltages:
    waveform: Waveform
    offset: Floats

    def __len__(self) -> int:
        return len(self.waveform)

    def __getitem__(self, steps: slice) -> Floats:
        return self.waveform[steps] + self.offset


class PopulationArrays(Mapping[str, Array]):
    """By population, (samples, steps, neurons). Each is read from a temporary file when indexed."""

    def __init__(self, series: Mapping[str, Sequence[Series]]) -> None:
        self.series = series

    def __getitem__(self, name: str) -> Array:
        return _stack_series(self.series[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.series)

    def __len__(self) -> int:
        return len(self.series)

    def __repr__(self) -> str:
        return f"<arrays of {', '.join(self.series) or 'no population'}>"


@dataclass(frozen=True, eq=False)
class RunRecord:
    """prediction: what `run` returns without `record`; None for a data set.

    outputs: (samples, steps, outputs) in model units. lengths: (samples,), past which all is 0.
    predictions: (samples, outputs), the outputs reduced over time by `readout`; None without one.
    spikes: counts. voltages: in model units, after a step's input and before its reset.
    """

    prediction: Any
    output_series: Sequence[Floats]
    readout: Readout | None
    lengths: Array
    spikes: PopulationArrays
    voltages: PopulationArrays

    @cached_property
    def outputs(self) -> Floats:
        return _stack_series(self.output_series)

    @cached_property
    def predictions(self) -> Floats | None:
        return _stack_series(self._reduce_outputs())[:, 0] if self.readout else None

    def _reduce_outputs(self) -> Sequence[Floats]:
        return map_lazily(
            lambda output: apply_readout(self.readout, output)[None], self.output_series
        )

    def write_npz(self, path: PathLike, extra_arrays: Mapping[str, Array]) -> None:
        arrays = {"lengths": self.lengths, **extra_arrays}
        with write_atomically(path) as staged_path, zipfile.ZipFile(staged_path, "w") as archive:
            with _open_entry(archive, "outputs", zipfile.ZIP_STORED) as file:
                _write_series(file, self.output_series)
            if self.readout:
                with _open_entry(archive, "predictions", zipfile.ZIP_STORED) as file:
                    _write_series(file, self._reduce_outputs(), has_step_axis=False)
            for key, array in arrays.items():
                with _open_entry(archive, key, zipfile.ZIP_STORED) as file:
                    np.save(file, array, allow_pickle=False)
            for name, batch in self.spikes.series.items():
                with _open_entry(archive, f"spikes/{name}", zipfile.ZIP_DEFLATED) as file:
                    _write_series(file, batch)
            for name, batch in self.voltages.series.items():
                with _open_entry(archive, f"voltages/{name}", zipfile.ZIP_STORED) as file:
                    _write_series(file, batch)


def create_record(
    model: Model, result: BatchResult, prediction: Any, readout: Readout | None
) -> RunRecord:
    """Keep the populations that are neurons of the model's graph, not those added by lowering."""
    traces = result.traces
    spikes: dict[str, Sequence[Series]] = {}
    voltages: dict[str, Sequence[Series]] = {}
    for population in model.artifact.program.populations if model.artifact else ():
        name = population.name
        if name in traces[0].spikes:
            spikes[name] = _select_spikes(traces, name)
        if name in traces[0].voltages and not isinstance(population.neuron, GradedSum):
            offset = np.asarray(model.deployable.metadata.voltage_offsets.get(name, 0.0))
            voltages[name] = _select_voltages(traces, name, offset)
    lengths = np.fromiter(map(len, result.outputs), np.int64)
    return RunRecord(
        prediction,
        result.outputs,
        readout,
        lengths,
        PopulationArrays(spikes),
        PopulationArrays(voltages),
    )


def _select_spikes(traces: Sequence[Trace], name: str) -> Sequence[Series]:
    return map_lazily(lambda trace: trace.spikes[name], traces)


def _select_voltages(traces: Sequence[Trace], name: str, offset: Floats) -> Sequence[Series]:
    return map_lazily(lambda trace: _ShiftedVoltages(trace.voltages[name], offset), traces)


def _stack_series(batch: Sequence[Series]) -> Array:
    empty = batch[0][:0]
    stacked = np.zeros((len(batch), max(map(len, batch)), empty.shape[1]), empty.dtype)
    for rows, series in zip(stacked, batch, strict=True):
        rows[: len(series)] = series[:]
    return stacked


def _open_entry(archive: zipfile.ZipFile, key: str, compression: int) -> IO[bytes]:
    entry = zipfile.ZipInfo(f"{key}.npy")
    entry.compress_type = compression
    entry.compress_level = 1
    return archive.open(entry, "w", force_zip64=True)


def _write_series(file: IO[bytes], batch: Sequence[Series], *, has_step_axis: bool = True) -> None:
    """Write `_stack_series(batch)` as a .npy, without holding it in memory.

    has_step_axis: False omits that axis, for series of one step.
    """
    empty = batch[0][:0]
    step_count, size = max(map(len, batch)), empty.shape[1]
    header = {"descr": empty.dtype.str, "fortran_order": False}
    shape = (len(batch), step_count, size) if has_step_axis else (len(batch), size)
    np.lib.format.write_array_header_1_0(file, header | {"shape": shape})
    for series in batch:
        for steps in iterate_slices(step_count, max(VALUES_PER_WRITE // size, 1)):
            rows = series[steps]
            file.write(rows.tobytes())
            file.write(bytes((steps.stop - steps.start - len(rows)) * size * empty.itemsize))
