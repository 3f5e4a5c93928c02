"""The quantization link: the float program against the integer one, both on `native`."""

import math
from dataclasses import dataclass, replace

import numpy as np

from nir_nav.ir.program import Program
from nir_nav.ir.quantized import QuantizedProgram
from nir_nav.series import SequenceBatch, count_steps
from nir_nav.verification.diagnosis import diagnose_population
from nir_nav.verification.free_runs import FreeRuns, run_both_programs
from nir_nav.verification.input_resolution import clip_outliers
from nir_nav.verification.output_loss import (
    PARAMETER_NOISE,
    compute_output_loss,
    is_like_noise,
    iterate_noise_losses,
)
from nir_nav.verification.population_errors import (
    find_integrating_loops,
    measure_population_errors,
)
from nir_nav.verification.results import QuantizationCost

# docs/verify.md has the measurements behind these defaults.
POPULATION_ERROR_LIMIT = 0.2
OUTPUT_LOSS_LIMIT = 0.1
NOISE_LOSS_FACTOR = 1.5  # by which the loss may exceed that of the float program under noise


@dataclass(frozen=True, eq=False)
class QuantizationResult:
    """Each failure is None if that check passes."""

    runs: FreeRuns
    cost: QuantizationCost
    population_failure: str | None
    output_failure: str | None

    @property
    def failure(self) -> str | None:
        return self.population_failure or self.output_failure


def assess_quantization(
    float_program: Program, program: QuantizedProgram, batch: SequenceBatch, tolerance: float | None
) -> QuantizationResult:
    """tolerance: the bound on each population's error and on the end-to-end loss. None selects
    the defaults, which also accept a loss that the network's own chaos explains.
    """
    result = _assess_batch(float_program, program, batch, tolerance)
    if not result.failure and (typical_batch := clip_outliers(batch)):
        typical = _assess_batch(float_program, program, typical_batch, tolerance)
        if typical.failure:
            return replace(result, output_failure=f"apart from outliers, {typical.failure}")
    return result


def _assess_batch(
    float_program: Program, program: QuantizedProgram, batch: SequenceBatch, tolerance: float | None
) -> QuantizationResult:
    bound = POPULATION_ERROR_LIMIT if tolerance is None else tolerance
    runs = run_both_programs(float_program, program, batch)
    errors, overflows = measure_population_errors(float_program, program, batch)
    for names, spiking_names in find_integrating_loops(program):
        count_error = max(runs.spike_counts[name].count_error for name in spiking_names)
        errors |= {name: min(errors[name], count_error) for name in names}
    loss, output_name = compute_output_loss(program, runs.float_outputs, runs.fixed_outputs)
    first_name = next((name for name, error in errors.items() if not error <= bound), None)
    noise_loss, loss_bound = None, OUTPUT_LOSS_LIMIT if tolerance is None else tolerance
    if tolerance is None and loss > loss_bound and is_like_noise(float_program, batch, errors):
        for trial_loss in iterate_noise_losses(float_program, batch, runs.float_outputs):
            noise_loss = max(noise_loss or 0.0, trial_loss)
            loss_bound = max(loss_bound, NOISE_LOSS_FACTOR * noise_loss)
            if loss <= loss_bound:
                break

    def describe_population(name: str) -> str:
        counts = ""
        if name in runs.spike_counts:
            float_count, fixed_count, *_ = runs.spike_counts[name]
            counts = f"; it fires {fixed_count:,.0f} spikes against {float_count:,.0f} in float"
        cause = diagnose_population(float_program, program, batch, name, errors[name], overflows)
        return f"{counts}. {cause}"

    population_failure = output_failure = None
    if first_name:
        population_failure = (
            f"population {first_name!r} has a quantization error of {errors[first_name]:.1%} "
            f"(limit {bound:.1%}){describe_population(first_name)}"
        )
    if not loss <= loss_bound:
        output_failure = (
            f"quantization changes the output {output_name!r} by {loss:.1%} (limit "
            f"{loss_bound:.1%})"
        )
        if not first_name:
            largest = max(errors.values())
            name = next(name for name, error in errors.items() if error >= largest / 2)
            output_failure += (
                f", starting from an error of {errors[name]:.2%} in population {name!r}"
                f"{describe_population(name)}"
            )
    pairs = zip(runs.float_outputs, runs.fixed_outputs, strict=True)
    squared_error = sum(np.square(a - b).sum() for a, b in pairs)
    value_count = count_steps(batch) * program.output_size
    cost = QuantizationCost(
        spikes_moved={name: counts.moved_fraction for name, counts in runs.spike_counts.items()},
        output_rmse=math.sqrt(squared_error / value_count),
        output_rms=math.sqrt(sum(np.square(a).sum() for a in runs.float_outputs) / value_count),
        track_rmse=None,
        population_errors=errors,
        population_error_limit=bound,
        output_loss=loss,
        output_loss_limit=loss_bound,
        noise_loss=noise_loss,
    )
    return QuantizationResult(runs, cost, population_failure, output_failure)


def summarize_quantization(cost: QuantizationCost) -> str:
    noise = (
        f"; {PARAMETER_NOISE:.0%} noise on the float weights causes {cost.noise_loss:.1%}"
        if cost.noise_loss
        else ""
    )
    return (
        f"largest population error {max(cost.population_errors.values()):.2%} (limit "
        f"{cost.population_error_limit:.1%}), end-to-end loss {cost.output_loss:.1%} (limit "
        f"{cost.output_loss_limit:.1%}{noise})"
    )
