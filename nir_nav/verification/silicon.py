"""The silicon link: the integer program under the simulator's rounding and under the chip's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.backends.native.backend import NativeExecutable
from nir_nav.ir.gates import Gate
from nir_nav.ir.program import INPUT
from nir_nav.ir.quantized import QuantizedProgram
from nir_nav.ir.weights import count_fan_in
from nir_nav.series import SequenceBatch
from nir_nav.verification.comparison import Comparison, run_side
from nir_nav.verification.results import SiliconResult


@dataclass(frozen=True, eq=False)
class SiliconComparison:
    """comparison: None if no product is rounded, so that both arithmetics are the same."""

    result: SiliconResult
    comparison: Comparison | None = None


def compare_silicon(
    names: Sequence[str],
    program: QuantizedProgram,
    silicon_program: QuantizedProgram,
    batch: SequenceBatch,
    thresholds: Mapping[str, Floats],
) -> SiliconComparison:
    """silicon_program: `program` with the chip's rounding. Both run on `native`."""
    rounded_names = list(
        dict.fromkeys(p.target for p in silicon_program.projections if p.rounds_products)
    )
    if not rounded_names:
        return SiliconComparison(SiliconResult([], 0, 0.0, 0.0))
    simulated, on_chip = (
        run_side(label, NativeExecutable(variant), batch, thresholds, read_voltages=False)
        for label, variant in (
            ("in simulation", program),
            ("with the chip's rounding", silicon_program),
        )
    )
    comparison = Comparison(names, simulated, on_chip, resolution=0)
    difference_count = int(comparison.difference_counts.sum())
    bound = (
        None if difference_count else bound_output_difference(silicon_program, max(map(len, batch)))
    )
    result = SiliconResult(
        rounded_names, difference_count, comparison.output.largest_difference, bound
    )
    return SiliconComparison(result, comparison)


def bound_output_difference(silicon_program: QuantizedProgram, step_count: int) -> float | None:
    """Return how far any output can differ, in model units, while all spikes are equal.

    It holds for any rule that takes each product, or each sum, to an adjacent integer. Returns None
    if a difference passes through a gated cell or grows without bound.
    """
    program = silicon_program
    bounds: dict[str, Floats] = {INPUT: np.zeros(program.input_size)}  # in register units
    bounds |= {population.name: np.zeros(population.size) for population in program.populations}
    for _ in range(len(program.populations) + 1):
        previous_bounds = dict(bounds)
        for name, population in program.populations_by_name.items():
            if population.max_spike_count or not _can_differ(program, name, bounds):
                continue
            total, self_gain = _bound_step_difference(program, name, bounds)
            if isinstance(population.neuron, Gate) or self_gain > 1:
                return None
            bounds[name] = total
            if self_gain:  # a self-projection may mix neurons, so each gets the largest bound
                scale = program.get_output_scale(name)
                horizon = min(step_count, 1 / (1 - self_gain)) if self_gain < 1 else step_count
                bounds[name] = (total / scale).max() * horizon * scale
        if all(np.array_equal(bounds[name], previous_bounds[name]) for name in bounds):
            differences = np.concatenate([bounds[name] for name in program.outputs])
            return float((differences / program.output_scale).max())
    return None


def _can_differ(program: QuantizedProgram, name: str, bounds: Mapping[str, Floats]) -> bool:
    return any(
        projection.rounds_products or bounds[projection.source].any()
        for projection in program.projections_by_target[name]
    )


def _bound_step_difference(
    program: QuantizedProgram, name: str, bounds: Mapping[str, Floats]
) -> tuple[Floats, float]:
    """Return the difference that one step adds to a population's input sum, in register units,
    and the largest gain of its self-projections, in model units.
    """
    total = np.zeros(program.populations_by_name[name].input_count)
    matrices_by_delay: dict[int, Any] = {}
    for projection in program.projections_by_target[name]:
        gain = 2.0**projection.exponent
        if projection.source == name:
            matrix = projection.weights.tocsr() * gain
            matrices_by_delay[projection.delay] = (
                matrices_by_delay.get(projection.delay, 0) + matrix
            )
        else:
            total += abs(projection.weights) @ bounds[projection.source] * gain
        # Rounding the sum errs by less than 1, and so does rounding each product and the offset.
        total += program.is_rounded(projection)
        if projection.rounds_products:
            total += count_fan_in(projection.weights) + bool(projection.rounding_offset)
    scale = program.get_output_scale(name)
    gains = sum(abs(matrix) @ scale / scale for matrix in matrices_by_delay.values())
    return total, float(np.max(gains))


def summarize_silicon(silicon: SiliconComparison) -> str:
    result = silicon.result
    if silicon.comparison is None:
        return "the chip rounds no product, so it computes as the simulator does"
    spike_count = sum(
        raster.count_spikes()
        for trace in silicon.comparison.reference.traces
        for raster in trace.spikes.values()
    )
    bound = "" if result.output_bound is None else f" (bound {result.output_bound:.2g})"
    return (
        f"{result.different_spikes:,} of {spike_count:,} spikes differ under the chip's rounding, "
        f"and outputs by at most {result.largest_output_difference:.2g}{bound}"
    )
