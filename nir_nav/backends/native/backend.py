"""The Backend and Executable of `native`."""

from collections.abc import Mapping, Sequence
from threading import Event

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.backends.native.stream import NativeStream, PackedProgram, collect_overflows
from nir_nav.backends.native.tables import Statistics
from nir_nav.backends.protocol import (
    RECORDED_PROBES,
    Probes,
    RunResult,
    StepCallback,
    Trace,
    ignore_steps,
)
from nir_nav.ir.costs import Activity
from nir_nav.ir.program import INPUT, Program
from nir_nav.ir.scales import Ranges
from nir_nav.series import CHUNK_STEP_COUNT, SequenceBatch, Series, SpillFile
from nir_nav.threads import map_in_threads


class NativeBackend:
    def compile_program(self, program: Program) -> NativeExecutable:
        return NativeExecutable(program)


class NativeExecutable:
    """Runs the sequences of a batch on all cores."""

    available_probes = ~Probes.NONE

    def __init__(self, program: Program) -> None:
        self.packed = PackedProgram(program)

    def run_batch(
        self,
        batch: SequenceBatch,
        *,
        probes: Probes = Probes.NONE,
        state: Sequence[NativeStream] | None = None,
        on_steps: StepCallback = ignore_steps,
    ) -> RunResult:
        has_statistics = Probes.STATISTICS in probes
        streams = state or [
            NativeStream(self.packed, collect_statistics=has_statistics) for _ in batch
        ]
        if len(streams) != len(batch):
            raise ValueError(f"state has {len(streams)} sequences but batch has {len(batch)}")
        spill_file = SpillFile() if probes & RECORDED_PROBES else None

        def run_sequence(index: int, cancellation: Event) -> Trace:
            return streams[index].run_series(
                batch[index], probes, spill_file, on_steps, cancellation
            )

        return RunResult(
            traces=map_in_threads(run_sequence, len(batch)),
            overflows=collect_overflows(streams) if Probes.OVERFLOWS in probes else [],
            activity=self._summarize_activity(streams) if has_statistics else None,
            ranges=self._summarize_ranges(streams) if has_statistics else None,
            state=streams if Probes.STATE in probes else None,
        )

    def read_voltages(self, inputs: Series, steps: Mapping[str, int]) -> dict[str, Floats]:
        stream = NativeStream(self.packed)
        margins = {}
        for name, step in sorted(steps.items(), key=lambda item: item[1]):
            while (start := stream.step_count) <= step:
                stream.run_series(inputs[start : min(start + CHUNK_STEP_COUNT, step + 1)])
            voltages = stream.state.voltages[self.packed.locate_neurons(name)]
            margins[name] = self.packed.program.compute_margins(name, voltages)
        return margins

    def _summarize_activity(self, streams: Sequence[NativeStream]) -> Activity:
        program = self.packed.program
        step_count = sum(stream.step_count for stream in streams)
        means = Statistics(*np.sum([stream.state.statistics for stream in streams], 0) / step_count)
        event_rates = {
            name: means.event_counts[self.packed.locate_neurons(name)]
            for name in program.populations_by_name
        }
        event_rates[INPUT] = np.sum([s.input_event_counts for s in streams], 0) / step_count
        spiking = [self.packed.locate_neurons(p.name) for p in program.spiking_populations]
        silent_rates = [means.silent_counts[neurons] for neurons in spiking]
        return Activity(
            event_rates,
            sparsity=float(np.concatenate(silent_rates).mean()) if spiking else 0.0,
            membrane_updates=sum(float(means.update_counts[neurons].sum()) for neurons in spiking),
        )

    def _summarize_ranges(self, streams: Sequence[NativeStream]) -> Ranges:
        program = self.packed.program
        maxima = Statistics(*np.max([stream.state.statistics for stream in streams], axis=0))
        peaks = np.stack([maxima.input_peaks, maxima.current_peaks, maxima.voltage_peaks])
        populations = {}
        for name, population in program.populations_by_name.items():
            units = np.outer(
                [1, program.input_gain, program.input_gain], program.get_input_scale(name)
            )
            populations[name] = (
                peaks[:, self.packed.locate_neurons(name)] / units[:, : population.size]
            )
        input_peaks = np.stack([stream.input_peaks for stream in streams]).max(axis=0)
        integer_inputs = np.all([stream.integer_inputs for stream in streams], axis=0)
        return Ranges(input_peaks, populations, integer_inputs)
