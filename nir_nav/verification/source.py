"""The source link: what the user trained against the float program, on the whole input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nir_nav.arrays import Array, Floats
from nir_nav.backends.batching import TraceStore
from nir_nav.backends.native.backend import NativeExecutable
from nir_nav.backends.native.stream import NativeStream, PackedProgram
from nir_nav.backends.protocol import Trace
from nir_nav.ir.neurons import ZeroResetLIF
from nir_nav.ir.program import Program
from nir_nav.series import Series, iterate_slices
from nir_nav.verification.comparison import Comparison, Side, run_side

# Relative. A module's parameters are float32, and a time constant within this of dt counts as dt.
PARAMETER_RESOLUTION = 1e-6
TIE_CHUNK_STEP_COUNT = 256


@dataclass(frozen=True, eq=False)
class SourceComparison:
    """tie_count: spikes that float64 rounding alone decides; the reference's decision holds."""

    comparison: Comparison
    tie_count: int = 0


def compare_source(run_names: Sequence[str], reference: Side, program: Program) -> SourceComparison:
    """reference: the module's runs in float64. program: the float program that was made of it."""
    executable = NativeExecutable(program)
    side = run_side("in the float program", executable, reference.batch, reference.thresholds)
    comparison = Comparison(run_names, reference, side, PARAMETER_RESOLUTION)
    if not comparison.has_spike_differences:
        return SourceComparison(comparison)
    tie_count = 0
    store = TraceStore(len(reference.batch))
    for inputs, trace in zip(reference.batch, reference.traces, strict=True):
        if (replay := _replay_spikes(executable.packed, inputs, trace)) is None:
            return SourceComparison(comparison)
        store.append_trace(Trace(replay[0], trace.spikes))
        tie_count += replay[1]
    if tie_count:
        side = replace(side, traces=store.traces, margins={})
        comparison = Comparison(run_names, reference, side, PARAMETER_RESOLUTION)
    return SourceComparison(comparison, tie_count)


def _replay_spikes(
    packed: PackedProgram, inputs: Series, trace: Trace
) -> tuple[Floats, int] | None:
    """Run with the spikes of `trace`; return the output and the number of ties among them.

    Returns None if the program decides any spike otherwise, away from the threshold.
    """
    stream = NativeStream(packed)
    output = np.empty_like(trace.output)
    tie_count = 0
    for steps in iterate_slices(len(inputs), TIE_CHUNK_STEP_COUNT):
        forced_raster = np.zeros((steps.stop - steps.start, packed.raster_width), np.uint8)
        for name, raster in trace.spikes.items():
            forced_raster[:, packed.locate_raster_bytes(name)] = raster.rows[steps]
        state_trace = stream.trace_states(inputs[steps], forced_raster)
        output[steps] = state_trace.output
        for name, raster in trace.spikes.items():
            ties = _count_ties(packed.program, name, state_trace.states[name], raster[steps])
            if ties is None:
                return None
            tie_count += ties
    return output, tie_count


def _count_ties(program: Program, name: str, margins: Floats, spike_counts: Array) -> int | None:
    """Return how many of `spike_counts` are not what the voltages give, or None if one of those is
    not on its threshold. margins: each voltage less its first threshold.
    """
    population = program.populations_by_name[name]
    interval: Floats | float = 1.0
    scale: Floats | float = 1.0
    is_inclusive = False
    if isinstance(lif := population.neuron, ZeroResetLIF):
        interval = lif.threshold
        scale = np.maximum(lif.threshold, np.abs(lif.voltage_offset))
        is_inclusive = lif.rule.comparison == ">="
    # From the highest threshold that was passed, and from the lowest that was not.
    above = np.where(spike_counts > 0, margins - interval * (spike_counts - 1.0), np.inf)
    is_below_limit = spike_counts < population.max_spike_count
    below = np.where(is_below_limit, interval * spike_counts - margins, np.inf)
    if not (np.minimum(above, below) >= -PARAMETER_RESOLUTION * scale).all():
        return None
    return int(np.sum((above < 0) | (below <= 0) if is_inclusive else (above <= 0) | (below < 0)))
