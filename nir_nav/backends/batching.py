"""Running a batch of any number of sequences, with the state and traces of few in memory."""

from array import array
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.backends.protocol import (
    Executable,
    Overflow,
    Probes,
    RunResult,
    StepCallback,
    Trace,
    ignore_steps,
)
from nir_nav.backends.raster import Raster, Waveform, count_row_bytes
from nir_nav.ir.costs import Activity
from nir_nav.ir.scales import Ranges
from nir_nav.series import (
    LazySequence,
    SequenceBatch,
    Series,
    SpillFile,
    count_steps,
    iterate_chunks,
    iterate_slices,
)

BLOCK_SEQUENCE_COUNT = 128
FLOAT_BYTES = np.dtype(np.float64).itemsize


@runtime_checkable
class StreamingExecutable(Protocol):
    """An Executable that is slow to start, and therefore takes a whole batch in one call."""

    def iterate_traces(
        self, batch: SequenceBatch, probes: Probes, on_steps: StepCallback
    ) -> Generator[Trace]: ...


@dataclass(frozen=True, eq=False)
class BatchResult:
    """As RunResult; but `traces` and `outputs` may be read from a file when they are indexed."""

    traces: Sequence[Trace]
    outputs: Sequence[Floats]
    overflows: list[Overflow] = field(default_factory=list)
    activity: Activity | None = None
    ranges: Ranges | None = None

    @classmethod
    def from_run(cls, run: RunResult) -> BatchResult:
        return cls(run.traces, run.outputs, run.overflows, run.activity, run.ranges)

    @property
    def fatal_overflows(self) -> list[Overflow]:
        return [overflow for overflow in self.overflows if overflow.is_fatal]


class _StoredWaveform(Waveform):
    def __init__(self, spill_file: SpillFile, size: int, offset: int, step_count: int) -> None:
        super().__init__(spill_file, size)
        self._rows.attach_rows(offset, step_count)


class TraceStore:
    """Traces with the same populations, in a temporary file. Each takes 16 bytes of memory."""

    def __init__(self, sequence_count: int) -> None:
        self._file = SpillFile(is_on_disk=sequence_count > BLOCK_SEQUENCE_COUNT)
        self._offsets = array("q")
        self._lengths = array("q")
        self._output_size = 0
        self._raster_formats: dict[str, tuple[int, int]] = {}  # size and maximum spike count
        self._waveform_sizes: dict[str, int] = {}

    def append_trace(self, trace: Trace) -> None:
        if not self._offsets:
            self._output_size = trace.output.shape[1]
            self._raster_formats = {k: (r.size, r.max_spike_count) for k, r in trace.spikes.items()}
            self._waveform_sizes = {name: rows.size for name, rows in trace.voltages.items()}
        self._offsets.append(self._file.append_bytes(np.asarray(trace.output, float).tobytes()))
        self._lengths.append(len(trace.output))
        records: list[Series] = [trace.spikes[name].rows for name in self._raster_formats]
        records += [trace.voltages[name] for name in self._waveform_sizes]
        for series in records:
            for chunk in iterate_chunks(series):
                self._file.append_bytes(chunk.tobytes())

    @property
    def traces(self) -> Sequence[Trace]:
        return LazySequence(len(self._offsets), self._read_trace)

    @property
    def outputs(self) -> Sequence[Floats]:
        return LazySequence(len(self._offsets), self._read_output)

    def _read_output(self, index: int) -> Floats:
        shape = (self._lengths[index], self._output_size)
        data = self._file.read_bytes(self._offsets[index], shape[0] * shape[1] * FLOAT_BYTES)
        return np.frombuffer(bytearray(data)).reshape(shape)

    def _read_trace(self, index: int) -> Trace:
        trace = Trace(self._read_output(index))
        step_count = self._lengths[index]
        offset = self._offsets[index] + trace.output.nbytes
        for name, raster_format in self._raster_formats.items():
            trace.spikes[name] = Raster(self._file, *raster_format)
            trace.spikes[name].rows.attach_rows(offset, step_count)
            offset += step_count * count_row_bytes(*raster_format)
        for name, size in self._waveform_sizes.items():
            trace.voltages[name] = _StoredWaveform(self._file, size, offset, step_count)
            offset += step_count * size * FLOAT_BYTES
        return trace


def iterate_blocks(batch: SequenceBatch) -> Iterator[SequenceBatch]:
    return (batch[indices] for indices in iterate_slices(len(batch), BLOCK_SEQUENCE_COUNT))


def run_in_blocks(
    executable: Executable,
    batch: SequenceBatch,
    probes: Probes = Probes.NONE,
    on_steps: StepCallback = ignore_steps,
) -> BatchResult:
    """Return what `executable.run_batch` does. probes: any but STATE."""
    if len(batch) <= BLOCK_SEQUENCE_COUNT:
        return BatchResult.from_run(executable.run_batch(batch, probes=probes, on_steps=on_steps))
    store = TraceStore(len(batch))
    if isinstance(executable, StreamingExecutable):
        with closing(executable.iterate_traces(batch, probes, on_steps)) as traces:
            for trace in traces:
                store.append_trace(trace)
        return BatchResult(store.traces, store.outputs)
    overflows: list[Overflow] = []
    activity = ranges = None
    step_count = 0
    for block in iterate_blocks(batch):
        run = executable.run_batch(block, probes=probes, on_steps=on_steps)
        for trace in run.traces:
            store.append_trace(trace)
        block_step_count = count_steps(block)
        step_count += block_step_count
        overflows = add_overflows(overflows, run.overflows)
        if run.activity and run.ranges:
            weight = block_step_count / step_count
            activity = _average_activity(activity or run.activity, run.activity, weight)
            ranges = _unite_ranges(ranges or run.ranges, run.ranges)
    return BatchResult(store.traces, store.outputs, overflows, activity, ranges)


def add_overflows(first: Sequence[Overflow], second: Sequence[Overflow]) -> list[Overflow]:
    counts = Counter[tuple[str, str]]()
    for overflow in (*first, *second):
        counts[overflow.population, overflow.register] += overflow.count
    return [Overflow(*key, count) for key, count in counts.items()]


def _average_activity(first: Activity, second: Activity, weight: float) -> Activity:
    """weight: of `second`, from 0 to 1."""
    return Activity(
        {
            name: rates + weight * (second.event_rates[name] - rates)
            for name, rates in first.event_rates.items()
        },
        first.sparsity + weight * (second.sparsity - first.sparsity),
        first.membrane_updates + weight * (second.membrane_updates - first.membrane_updates),
    )


def _unite_ranges(first: Ranges, second: Ranges) -> Ranges:
    return Ranges(
        np.maximum(first.input, second.input),
        {
            name: np.maximum(peaks, second.populations[name])
            for name, peaks in first.populations.items()
        },
        first.integer_inputs & second.integer_inputs,
    )
