"""Choosing power-of-two scales for any IntegerFormats, from the range that each register needs."""

import math

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.errors import ModelError
from nir_nav.ir.convolution import Convolution
from nir_nav.ir.formats import IntegerFormats
from nir_nav.ir.neurons import GradedSum, ZeroResetLIF
from nir_nav.ir.program import INPUT, Program
from nir_nav.ir.scales import Ranges, Scales
from nir_nav.ir.weights import count_fan_in
from nir_nav.targets.protocol import ScalingOptions

MIN_THRESHOLD = 16  # register units
# A neuron that the sample barely drove gets at least this fraction of its population's range.
MIN_RANGE_FRACTION = 1 / 8


def choose_scales(
    program: Program, ranges: Ranges, formats: IntegerFormats, options: ScalingOptions
) -> Scales:
    """Return the finest scales that hold `ranges`. program: in float, of primitive neurons."""
    # A convolution shares its weights only between values of equal scale.
    uniform_names = {
        name
        for projection in program.projections
        if isinstance(projection.weights, Convolution)
        for name in (projection.source, projection.target)
    }
    thresholds = {}
    values = {}
    for population in program.populations:
        name = population.name
        neuron = population.neuron
        if not isinstance(neuron, ZeroResetLIF | GradedSum):
            continue  # gated cells have one fixed scale
        peaks = ranges.populations[name] * options.headroom
        if not np.isfinite(peaks).all():
            raise ModelError(
                f"population {name!r} grows without bound, so no fixed-point scale holds it; "
                f"reduce the gain of its feedback, or use --precision float"
            )
        if isinstance(neuron, GradedSum):
            limit = _compute_output_limit(program, name, formats.state_limit, formats)
        elif neuron.threshold.any():
            thresholds[name] = _choose_threshold(name, peaks / neuron.threshold, formats, options)
            continue
        else:
            limit = formats.activation_limit
        input_peaks = np.maximum(
            peaks[0], peaks[0].max() * (1 if name in uniform_names else MIN_RANGE_FRACTION)
        )
        values[name] = _fit_scales(input_peaks, limit)
    has_own_range = (ranges.input > 0) & (INPUT not in uniform_names)
    peaks = np.where(has_own_range, ranges.input, ranges.input.max()) * options.headroom
    limit = _compute_output_limit(program, INPUT, formats.input_limit, formats)
    return Scales(_fit_scales(peaks, limit), thresholds, values)


def _choose_threshold(
    name: str, relative_peaks: Floats, formats: IntegerFormats, options: ScalingOptions
) -> int:
    """relative_peaks: (3, size) input sum, current and voltage, in thresholds, with headroom."""
    activation, current, voltage = np.maximum(relative_peaks.max(axis=1), 1e-9)
    state_limit = formats.state_limit >> formats.input_shift
    finest = min(
        formats.activation_limit / activation,
        state_limit / current,
        max(state_limit / voltage, options.saturating_threshold),
        formats.max_threshold,
    )
    if finest * options.headroom < MIN_THRESHOLD:  # headroom is given up before the graph is
        raise ModelError(
            f"population {name!r} takes inputs of up to "
            f"{max(activation, current) / options.headroom:,.0f} thresholds, but the chip resolves "
            f"at most {formats.activation_limit // MIN_THRESHOLD:,}; scale down its weights or the "
            f"input, or calibrate on a typical sample"
        )
    return int(2 ** math.floor(math.log2(max(finest, MIN_THRESHOLD))))


def _compute_output_limit(
    program: Program, source: str, register_limit: int, formats: IntegerFormats
) -> float:
    """Return the largest value that `source` may send without overflowing an accumulator."""
    fan_in = max(
        (
            count_fan_in(projection.weights).max()
            for projection in program.projections
            if projection.source == source
        ),
        default=1,
    )
    accumulator_limit = formats.accumulator_limit / formats.max_weight_magnitude / fan_in
    return float(min(register_limit, accumulator_limit))


def _fit_scales(peaks: Floats, limit: float) -> tuple[float, ...]:
    peaks = np.where(peaks > 1e-30, peaks, 1.0)
    return tuple(np.exp2(np.floor(np.log2(limit / peaks))).tolist())
