"""Scales under which the chip rounds as few products as possible.

The chip and Lava's CPU model round a weighted sum of graded values differently, so they agree
only where every weight is an integer. The bits of a target's input sum are then divided between
the weights and the input values. A leak is never an integer, so a read-out only gets scales that
keep its weights' exponents within the chip's range.
"""

from dataclasses import replace

import numpy as np

from nir_nav.arrays import Array, Floats
from nir_nav.ir.convolution import Convolution
from nir_nav.ir.formats import IntegerFormats
from nir_nav.ir.gates import Gate
from nir_nav.ir.neurons import GradedSum, ZeroResetLIF
from nir_nav.ir.program import INPUT, Program, Projection
from nir_nav.ir.scales import Ranges, Scales
from nir_nav.ir.weights import get_values, locate_values
from nir_nav.targets.quantizer import compute_input_scales, select_min_exponent

MIN_INTEGER_SCALE = 0.5  # a coarser scale suits large integers, such as pixels, better than 1
PEAK_TO_RMS = 2.5  # assumed, for every graded value
MAX_LEAK_STEP_COUNT = 128  # over which a leaky population accumulates its rounding errors


def choose_exact_scales(
    program: Program, ranges: Ranges, scales: Scales, formats: IntegerFormats
) -> Scales:
    """Return `scales` with graded values coarsened.

    scales: the finest that hold `ranges`, with `exact_products`.
    """
    register_scales = compute_input_scales(program, scales, formats)
    graded_names = [p.name for p in program.populations if isinstance(p.neuron, GradedSum)]
    for name in graded_names:
        register_scales[name] = _limit_weights(program, name, register_scales, formats)
    for name in [*reversed(graded_names), INPUT]:
        peaks = ranges.input if name == INPUT else ranges.populations[name][0]
        balanced = _balance_errors(program, name, peaks, ranges, register_scales, formats, scales)
        if name == INPUT:
            is_unscaled = _select_integer_inputs(program, ranges) & (balanced >= MIN_INTEGER_SCALE)
            balanced = np.where(is_unscaled, 1.0, balanced)
        register_scales[name] = np.minimum(register_scales[name], balanced)
    for name in graded_names:
        register_scales[name] = _limit_weights(program, name, register_scales, formats)
    return replace(
        scales,
        input=tuple(register_scales[INPUT].tolist()),
        values={name: tuple(register_scales[name].tolist()) for name in scales.values},
    )


def _select_integer_inputs(program: Program, ranges: Ranges) -> Array:
    """Return (inputs,) bool: the channels of integers, such as events, which need no fraction."""
    is_driven = ranges.input > 0
    are_all_integers = is_driven.any() and np.all(ranges.integer_inputs)
    if are_all_integers or any(
        p.source == INPUT and isinstance(p.weights, Convolution) for p in program.projections
    ):  # a convolution needs one scale for its whole input
        return np.full(program.input_size, are_all_integers)
    return np.asarray(ranges.integer_inputs & is_driven)


def _limit_weights(
    program: Program, name: str, scales: dict[str, Floats], formats: IntegerFormats
) -> Floats:
    """Return a GradedSum's scale, lowered until its weights fit the largest exponent."""
    max_weight = formats.max_weight * 2.0 ** formats.weight_exponents[-1]
    peaks = np.zeros(program.get_size(name))  # per register unit of the source
    is_shared = False
    for projection in program.projections_by_target[name]:
        if projection.source != name:
            targets, sources = locate_values(projection.weights)
            magnitudes = np.abs(get_values(projection.weights))
            if not program.is_spiking(projection.source):
                magnitudes = magnitudes / scales[projection.source][sources]
            np.maximum.at(peaks, targets, magnitudes)
            is_shared |= isinstance(projection.weights, Convolution)
    limits = np.exp2(np.floor(np.log2(max_weight / np.maximum(peaks, 1e-300))))
    return np.minimum(scales[name], limits.min() if is_shared else limits)


def _balance_errors(
    program: Program,
    source: str,
    peaks: Floats,
    ranges: Ranges,
    scales: dict[str, Floats],
    formats: IntegerFormats,
    settings: Scales,
) -> Floats:
    """Return the scale s of each value of `source` that minimizes the error of its targets' sums.

    Rounding the value adds a variance proportional to 1 / s ** 2, and rounding its weights one
    proportional to s ** 2.
    """
    value_errors, weight_errors = np.zeros((2, len(peaks)))
    self_gain = np.zeros(len(peaks))
    is_shared = False
    for projection in program.projections:
        target = program.populations_by_name[projection.target]
        if source in (projection.source, projection.target):
            is_shared |= isinstance(projection.weights, Convolution)
        if projection.source != source or isinstance(target.neuron, Gate):
            continue  # gated cells run on the host, which takes any exponent
        if projection.target == source:
            self_gain += abs(projection.weights) @ np.ones(len(peaks))
            continue
        targets, sources = locate_values(projection.weights)
        weights = get_values(projection.weights)
        units = _get_error_units(program, projection, ranges)[targets]
        exponent = select_min_exponent(program, projection, formats, settings)
        weight_steps = formats.weight_step * 2.0**exponent / scales[target.name][targets]
        value_errors += np.bincount(sources, np.square(weights / units), len(peaks))
        weight_errors += np.bincount(
            sources, np.square(weight_steps / units) * (weights != 0), len(peaks)
        )
    value_errors /= np.square(np.maximum(1 - self_gain, 1 / MAX_LEAK_STEP_COUNT))
    # A value that the sample barely drove may be as large as the others later.
    magnitudes = np.maximum(peaks, peaks.max() / 8 if source != INPUT else 0)
    magnitudes = np.where(magnitudes > 0, magnitudes, peaks.max() or 1.0) / PEAK_TO_RMS
    if is_shared:
        value_errors = np.full(len(peaks), value_errors.sum())
        weight_errors = np.full(len(peaks), weight_errors.sum())
        magnitudes = np.full(len(peaks), magnitudes.max())
    with np.errstate(divide="ignore", invalid="ignore"):
        optimum = (value_errors / weight_errors) ** 0.25 / np.sqrt(magnitudes)
        return np.where(weight_errors > 0, np.exp2(np.rint(np.log2(optimum))), np.inf)


def _get_error_units(program: Program, projection: Projection, ranges: Ranges) -> Floats:
    """Return (targets,): the magnitude, in model units, against which each one's error counts."""
    neuron = program.populations_by_name[projection.target].neuron
    if isinstance(neuron, ZeroResetLIF) and neuron.threshold.any():
        return neuron.threshold
    peak = ranges.populations[projection.target][0].max()
    return np.full(program.get_size(projection.target), peak or 1.0)
