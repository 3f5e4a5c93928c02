"""Batching and recording for executables that compute one step at a time in torch."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nir_nav.arrays import Array, Floats
from nir_nav.backends.protocol import (
    Probes,
    RunResult,
    State,
    StepCallback,
    Trace,
    check_probes,
    ignore_steps,
)
from nir_nav.backends.raster import Raster, Waveform, encode_spikes
from nir_nav.nn.torch_state import use_single_thread
from nir_nav.series import CHUNK_STEP_COUNT, SequenceBatch, Series, SpillFile, iterate_slices

MAX_BATCH_SIZE = 32
MAX_BUFFER_BYTES = 1 << 24  # for each recorded population


class StepObserver:
    """Is called in each step, with arrays (batch, ...). Subclasses override what they need."""

    needs_voltages = False

    def observe_spikes(
        self,
        name: str,
        step: int,
        spikes: Array,
        max_spike_count: int,
        compute_margins: Callable[[], Any],
    ) -> None:
        """compute_margins: returns the population's voltages less its first thresholds."""

    def observe_voltages(self, name: str, step: int, voltages: Floats) -> None:
        """Is called only if `needs_voltages`."""


class SteppedExecutable:
    available_probes = Probes.SPIKES
    max_batch_size = MAX_BATCH_SIZE

    def iterate_steps(
        self, chunks: Iterable[Tensor], lengths: Sequence[int], observer: StepObserver
    ) -> Iterator[Tensor]:
        """Yield each step's output (batch, ...), from the zero state.

        chunks: (steps, batch, inputs), padded with zeros past each sequence's length.
        """
        raise NotImplementedError

    def run_batch(
        self,
        batch: SequenceBatch,
        *,
        probes: Probes = Probes.NONE,
        state: State | None = None,
        on_steps: StepCallback = ignore_steps,
    ) -> RunResult:
        check_probes(self, probes, state)
        spill_file = SpillFile()
        traces: list[Trace] = []
        with use_single_thread():
            for start in range(0, len(batch), self.max_batch_size):
                sequences = batch[start : start + self.max_batch_size]
                recorder = _TraceRecorder(probes, spill_file, list(map(len, sequences)))
                traces += self._run_sequences(sequences, recorder, on_steps)
        return RunResult(traces)

    def read_voltages(self, inputs: Series, steps: Mapping[str, int]) -> dict[str, Floats]:
        reader = _MarginReader(steps)
        # The whole input is passed, because a module that takes a sequence may read ahead.
        with use_single_thread():
            for _ in self.iterate_steps(_iterate_padded_chunks([inputs]), [len(inputs)], reader):
                if len(reader.margins) == len(steps):
                    break
        return reader.margins

    def _run_sequences(
        self, batch: SequenceBatch, recorder: _TraceRecorder, on_steps: StepCallback
    ) -> Iterator[Trace]:
        lengths = recorder.lengths
        outputs = np.zeros(0)
        steps = self.iterate_steps(_iterate_padded_chunks(batch), lengths, recorder)
        for step, output in enumerate(steps):
            if not step:
                outputs = np.zeros((max(lengths), len(batch), output.numel() // len(batch)))
            outputs[step] = output.numpy().reshape(len(batch), -1)
            on_steps(sum(step < length for length in lengths))
        for index, length in enumerate(lengths):
            yield Trace(outputs[:length, index], recorder.rasters[index], recorder.waveforms[index])


def _iterate_padded_chunks(batch: SequenceBatch) -> Iterator[Tensor]:
    for steps in iterate_slices(max(map(len, batch))):
        yield pad_sequence([torch.from_numpy(series[steps]) for series in batch])


class _MarginReader(StepObserver):
    def __init__(self, steps: Mapping[str, int]) -> None:
        self._steps = steps
        self.margins: dict[str, Floats] = {}

    def observe_spikes(
        self,
        name: str,
        step: int,
        spikes: Array,
        max_spike_count: int,
        compute_margins: Callable[[], Any],
    ) -> None:
        if self._steps.get(name) == step:
            self.margins[name] = np.ravel(compute_margins())


class _TraceRecorder(StepObserver):
    """rasters, waveforms: for each sequence of a batch, by population."""

    def __init__(self, probes: Probes, spill_file: SpillFile, lengths: Sequence[int]) -> None:
        self.lengths = lengths
        self.needs_voltages = Probes.VOLTAGES in probes
        self.rasters: list[dict[str, Raster]] = [{} for _ in lengths]
        self.waveforms: list[dict[str, Waveform]] = [{} for _ in lengths]
        self._needs_spikes = Probes.SPIKES in probes
        self._spill_file = spill_file
        self._step_count = max(lengths)
        self._buffers: dict[tuple[Probes, str], list[Array]] = defaultdict(list)

    def observe_spikes(
        self,
        name: str,
        step: int,
        spikes: Array,
        max_spike_count: int,
        compute_margins: Callable[[], Any],
    ) -> None:
        if self._needs_spikes:
            spikes = spikes.reshape(len(self.lengths), -1)
            encoded = encode_spikes(spikes, max_spike_count)
            for index, rows in self._buffer_step((Probes.SPIKES, name), step, encoded):
                raster = Raster(self._spill_file, spikes.shape[1], max_spike_count)
                self.rasters[index].setdefault(name, raster).rows.append_rows(rows)

    def observe_voltages(self, name: str, step: int, voltages: Floats) -> None:
        for index, rows in self._buffer_step((Probes.VOLTAGES, name), step, voltages):
            waveform = Waveform(self._spill_file, rows.shape[1])
            self.waveforms[index].setdefault(name, waveform).append_rows(rows)

    def _buffer_step(
        self, key: tuple[Probes, str], step: int, values: Array
    ) -> list[tuple[int, Array]]:
        """Return each sequence's index and buffered rows, once the buffer is full or final."""
        buffer = self._buffers[key]
        buffer.append(values)
        is_full = len(buffer) == CHUNK_STEP_COUNT or len(buffer) * values.nbytes >= MAX_BUFFER_BYTES
        if not is_full and step + 1 < self._step_count:
            return []
        chunks = np.stack(self._buffers.pop(key), axis=1)
        start = step + 1 - len(buffer)
        return [
            (index, chunks[index, : max(length - start, 0)])
            for index, length in enumerate(self.lengths)
        ]
