"""Choosing scales on sample input, and refusing an integer run whose scales are too coarse."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from nir_nav.backends.batching import BatchResult, run_in_blocks
from nir_nav.backends.native.backend import NativeExecutable
from nir_nav.backends.protocol import Probes
from nir_nav.errors import DataError, ModelError
from nir_nav.ir.program import Program
from nir_nav.ir.quantized import QuantizedProgram
from nir_nav.ir.scales import Ranges, Scales
from nir_nav.series import SequenceBatch, count_steps, map_lazily
from nir_nav.targets.protocol import ScalingOptions, Target
from nir_nav.verification.diagnosis import has_coarse_decays, has_coarse_resolution
from nir_nav.verification.input_resolution import sample_steps
from nir_nav.verification.quantization import QuantizationResult, assess_quantization

HEADROOM_FACTORS = (1, 4, 16)
MIN_HEADROOM = 1.25
DEFAULT_OPTIONS = ScalingOptions()
SATURATING_THRESHOLDS = (ScalingOptions.saturating_threshold, 16, 4096)  # in the order tried


def calibrate_scales(
    target: Target,
    program: Program,
    samples: SequenceBatch,
    options: ScalingOptions = DEFAULT_OPTIONS,
) -> Scales:
    """Return the first scales that pass the quantization link on `samples`, or else the best.

    program: in float, as lowered for `target`.
    """
    ranges = run_in_blocks(NativeExecutable(program), samples, Probes.STATISTICS).ranges
    assert ranges is not None
    # Rounding changes a recurrent network's trajectory, which may then exceed the float ranges.
    for factor in HEADROOM_FACTORS:
        scales = target.choose_scales(
            program, ranges, replace(options, headroom=options.headroom * factor)
        )
        try:
            quantized = target.quantize_program(program, scales)
        except ModelError:  # weights that cancel can each exceed the range of their sum
            if factor == HEADROOM_FACTORS[-1]:
                raise
            continue
        run = run_in_blocks(NativeExecutable(quantized), samples, Probes.OVERFLOWS)
        if not run.fatal_overflows:
            break
    else:
        return scales
    result = _assess_if_at_risk(program, quantized, samples, run, None)
    if not (result and result.failure):
        return scales
    candidates = [(_get_worst_error(result), scales)]
    for alternative in _iterate_alternatives(ranges, options):
        scales = target.choose_scales(program, *alternative)
        if any(scales == earlier for _, earlier in candidates):
            continue
        with suppress(ModelError):  # finer scales, under which a weight or a bias does not fit
            quantized = target.quantize_program(program, scales)
            result = assess_quantization(program, quantized, samples, None)
            if not any(overflow.is_fatal for overflow in result.runs.overflows):
                if not result.failure:
                    return scales
                candidates.append((_get_worst_error(result), scales))
    return min(candidates, key=lambda candidate: candidate[0])[1]


def check_precision(
    float_program: Program,
    program: QuantizedProgram,
    batch: SequenceBatch,
    run: BatchResult,
    tolerance: float | None,
) -> None:
    """Raise DataError if `run`, of `program` on `batch`, fails the quantization link.

    Without `tolerance`, only a run that is at risk is compared with `float_program`.
    """
    result = _assess_if_at_risk(float_program, program, batch, run, tolerance)
    if result and result.failure:
        raise DataError(f"{result.failure}. --precision float runs it without quantization")


def _assess_if_at_risk(
    float_program: Program,
    program: QuantizedProgram,
    batch: SequenceBatch,
    run: BatchResult,
    tolerance: float | None,
) -> QuantizationResult | None:
    """Saturation and rounded decays may take effect late, so they need the whole input. Coarse
    resolution affects every step, so a nonzero sample of steps that passes is sufficient.
    """
    if tolerance is None and not (run.overflows or has_coarse_decays(float_program, program)):
        samples = map_lazily(sample_steps, batch)
        outputs = map_lazily(sample_steps, run.outputs)
        is_driven = all(sample.any() for sample in samples)
        if is_driven and not has_coarse_resolution(float_program, program, samples, outputs):
            return None
        if is_driven and count_steps(samples) < count_steps(batch):
            result = assess_quantization(float_program, program, samples, None)
            if result.cost.output_rms and not result.failure:
                return None
    return assess_quantization(float_program, program, batch, tolerance)


def _iterate_alternatives(
    ranges: Ranges, options: ScalingOptions
) -> Iterator[tuple[Ranges, ScalingOptions]]:
    """Trade the voltage's range against resolution in both directions; then reduce headroom;
    then do the same with finer read-outs, and last with finer input weights. Those may need
    the host.
    """
    # A matrix has one exponent, so a channel with a far wider range coarsens the others' weights.
    shared_ranges = replace(ranges, input=np.full_like(ranges.input, ranges.input.max()))
    modes = [replace(options, exact_products=False)]
    if options.exact_products:
        modes = [options, replace(options, fine_readouts=True), *modes]
    for mode in modes:
        for headroom in (options.headroom, MIN_HEADROOM):
            for threshold in SATURATING_THRESHOLDS:
                yield ranges, replace(mode, headroom=headroom, saturating_threshold=threshold)
            yield shared_ranges, replace(mode, headroom=headroom)


def _get_worst_error(result: QuantizationResult) -> float:
    return max(result.cost.output_loss, *result.cost.population_errors.values())
