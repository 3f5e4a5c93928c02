"""The float and the integer program, each running on its own spikes."""

from collections.abc import Sequence
from dataclasses import dataclass
from threading import Event
from typing import NamedTuple

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.backends.batching import TraceStore, add_overflows, iterate_blocks
from nir_nav.backends.native.backend import NativeExecutable
from nir_nav.backends.native.stream import collect_overflows
from nir_nav.backends.protocol import Overflow, Probes, State, Trace
from nir_nav.ir.program import Program
from nir_nav.ir.quantized import QuantizedProgram
from nir_nav.series import SequenceBatch, Series, iterate_slices
from nir_nav.threads import map_in_threads
from nir_nav.verification.output_loss import count_excess_spikes
from nir_nav.verification.population_errors import divide_or_zero


class SpikeCounts(NamedTuple):
    """One population's totals over all runs.

    excess_count: of `count_excess_spikes`. difference_count: spikes that only one program fires
    on that step.
    """

    float_count: float
    fixed_count: float
    excess_count: float
    difference_count: float

    @property
    def count_error(self) -> float:
        return divide_or_zero(self.excess_count, self.float_count)

    @property
    def moved_fraction(self) -> float:
        """The fraction of the float spikes that are not on the same step."""
        moved_count = (self.difference_count + self.float_count - self.fixed_count) / 2
        return moved_count / max(self.float_count, 1)


@dataclass(frozen=True, eq=False)
class FreeRuns:
    """outputs: (steps, outputs) for each run. spike_counts: by spiking population."""

    float_outputs: Sequence[Floats]
    fixed_outputs: Sequence[Floats]
    spike_counts: dict[str, SpikeCounts]
    overflows: list[Overflow]


class _PairResult(NamedTuple):
    """outputs: (2, steps, outputs). spike_counts: a row of SpikeCounts for each population."""

    outputs: Floats
    spike_counts: Floats
    fixed_state: State


def run_both_programs(
    float_program: Program, program: QuantizedProgram, batch: SequenceBatch
) -> FreeRuns:
    executables = NativeExecutable(float_program), NativeExecutable(program)
    stores = TraceStore(len(batch)), TraceStore(len(batch))
    totals = np.zeros((len(program.spiking_populations), len(SpikeCounts._fields)))
    overflows: list[Overflow] = []

    def run_block(block: SequenceBatch) -> list[_PairResult]:
        return map_in_threads(
            lambda index, cancellation: _run_pair(executables, program, block[index], cancellation),
            len(block),
        )

    for results in map(run_block, iterate_blocks(batch)):
        for result in results:
            totals += result.spike_counts
            for store, output in zip(stores, result.outputs, strict=True):
                store.append_trace(Trace(output))
        streams = [stream for result in results for stream in result.fixed_state]
        overflows = add_overflows(overflows, collect_overflows(streams))
    spike_counts = {
        population.name: SpikeCounts(*row)
        for population, row in zip(program.spiking_populations, totals.tolist(), strict=True)
    }
    return FreeRuns(stores[0].outputs, stores[1].outputs, spike_counts, overflows)


def _run_pair(
    executables: Sequence[NativeExecutable], program: Program, inputs: Series, cancellation: Event
) -> _PairResult:
    """Spikes are kept for one chunk."""
    populations = program.spiking_populations
    outputs = np.empty((2, len(inputs), program.output_size))
    neuron_counts = [np.zeros((2, population.size)) for population in populations]
    difference_counts = np.zeros(len(populations))
    states: list[State] = [None, None]
    for steps in iterate_slices(len(inputs)):
        if cancellation.is_set():
            break
        chunk = inputs[steps]
        results = [
            executable.run_batch([chunk], probes=Probes.SPIKES | Probes.STATE, state=state)
            for executable, state in zip(executables, states, strict=True)
        ]
        states = [result.state for result in results]
        outputs[:, steps] = [result.outputs[0] for result in results]
        for index, population in enumerate(populations):
            rasters = [result.traces[0].spikes[population.name] for result in results]
            neuron_counts[index] += [raster.unpack_spikes().sum(0, np.int32) for raster in rasters]
            difference_counts[index] += rasters[0].count_differences(rasters[1]).sum()
    rows = [
        (*counts.sum(axis=1), count_excess_spikes(*counts), difference_count)
        for counts, difference_count in zip(neuron_counts, difference_counts, strict=True)
    ]
    return _PairResult(outputs, np.reshape(rows, (-1, len(SpikeCounts._fields))), states[1])
