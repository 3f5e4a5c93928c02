"""The error of each population of one program against the same population of the float program."""

from collections.abc import Iterator
from threading import Event

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.backends.batching import add_overflows, iterate_blocks
from nir_nav.backends.native.stream import NativeStream, PackedProgram, collect_overflows
from nir_nav.backends.protocol import Overflow
from nir_nav.ir.gates import Gate
from nir_nav.ir.neurons import GradedSum, NeuronModel, ProgrammableLIF, ZeroResetLIF
from nir_nav.ir.program import INPUT, Population, Program
from nir_nav.ir.topology import label_components
from nir_nav.series import CHUNK_STEP_COUNT, SequenceBatch, iterate_chunks
from nir_nav.threads import map_in_threads

CHUNK_VALUE_COUNT = 1 << 17  # neuron-steps that are compared at a time; they fit the CPU's cache
# A voltage further below its first threshold, or a threshold above its last, is equally far from
# changing a spike, so the comparison clips it.
MIN_MARGIN = -2.0


def divide_or_zero(numerator: float, denominator: float) -> float:
    """0 / 0 is no error; any other error of a zero signal is infinite."""
    return float(numerator / denominator) if denominator else np.inf if numerator else 0.0


def measure_population_errors(
    float_program: Program, program: Program, batch: SequenceBatch
) -> tuple[dict[str, float], list[Overflow]]:
    """Run `program` with the float run's spikes and resets, so that errors do not compound.

    Returns each population's error, and the overflows of that run. The error is an rms over
    neurons and steps: of the voltage in thresholds, or of a graded value relative to its own.
    """
    float_packed = PackedProgram(float_program)
    packed = PackedProgram(program)
    totals = np.zeros((len(program.populations), 2))
    overflows: list[Overflow] = []
    for block in iterate_blocks(batch):
        sums, block_overflows = _compare_block(float_program, float_packed, packed, block)
        totals += sums
        overflows = add_overflows(overflows, block_overflows)
    errors = {
        name: divide_or_zero(*sums) ** 0.5
        for name, sums in zip(float_program.populations_by_name, totals, strict=True)
    }
    return errors, overflows


def _compare_block(
    float_program: Program, float_packed: PackedProgram, packed: PackedProgram, batch: SequenceBatch
) -> tuple[Floats, list[Overflow]]:
    streams = [NativeStream(packed) for _ in batch]
    chunk_length = int(np.clip(CHUNK_VALUE_COUNT // packed.register_count, 16, CHUNK_STEP_COUNT))

    def compare_sequence(index: int, cancellation: Event) -> Floats:
        """Return (populations, 2): the sums of `_sum_squares`."""
        float_stream = NativeStream(float_packed)
        sums = np.zeros((len(float_program.populations), 2))
        # A Series may compute its values when it is read, so it is read in large chunks.
        for large_chunk in iterate_chunks(batch[index]):
            for chunk in iterate_chunks(large_chunk, chunk_length):
                if cancellation.is_set():
                    return sums
                expected = float_stream.trace_states(chunk)
                actual = streams[index].trace_states(chunk, expected.spike_bits)
                sums += [
                    _sum_squares(population, expected.states[name], actual.states[name])
                    for name, population in float_program.populations_by_name.items()
                ]
        return sums

    return np.sum(map_in_threads(compare_sequence, len(batch)), axis=0), collect_overflows(streams)


def _sum_squares(population: Population, expected: Floats, actual: Floats) -> tuple[float, float]:
    """Return the sum of squared errors, and that of the squared unit in which they are measured.

    expected, actual: (steps, values) in model units, from `NativeStream.trace_states`.
    """
    unit: Floats | float
    match population.neuron:
        case ZeroResetLIF(threshold=threshold) if threshold.any():
            unit = threshold
        case Gate(levels=levels) if levels:
            unit = 1.0
        case _:  # graded, or a memoryless threshold, which has no distance from its reset
            return float(np.square(actual - expected).sum()), float(np.square(expected).sum())
    limits = MIN_MARGIN, population.max_spike_count
    expected, actual = (np.clip(state / unit, *limits) for state in (expected, actual))
    return float(np.square(actual - expected).sum()), float(expected.size)


def find_integrating_loops(program: Program) -> Iterator[tuple[list[str], list[str]]]:
    """Yield the populations, and the spiking ones, of each cycle through spikes and graded values.

    A subtractive reset is one. Its feedback cancels the rounding that its integrator accumulates,
    which it cannot do once the spikes come from another run.
    """
    edges = [(edge.source, edge.target) for edge in program.projections if edge.source != INPUT]
    members: dict[int, list[Population]] = {}
    for name, label in label_components(program.populations_by_name, edges).items():
        members.setdefault(label, []).append(program.populations_by_name[name])
    for populations in members.values():
        spiking = [population.name for population in populations if population.max_spike_count]
        if spiking and any(_is_integrating(population.neuron) for population in populations):
            yield [population.name for population in populations], spiking


def _is_integrating(neuron: NeuronModel) -> bool:
    if isinstance(neuron, ProgrammableLIF):
        return neuron.rule.reset_mode == "subtract"
    return isinstance(neuron, GradedSum)
