"""Rounding a float Program of primitive neurons to any IntegerFormats."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from nir_nav.arrays import Array, Floats
from nir_nav.errors import ModelError
from nir_nav.ir.firing import ADAPTATION_DECAY_BITS
from nir_nav.ir.formats import IntegerFormats
from nir_nav.ir.gates import FIXED_POINT_ONE, Gate
from nir_nav.ir.neurons import GradedSum, ProgrammableLIF, ZeroResetLIF
from nir_nav.ir.program import INPUT, Drive, Population, Program, Projection
from nir_nav.ir.quantized import QuantizedProgram, QuantizedProjection
from nir_nav.ir.scales import Scales
from nir_nav.ir.weights import (
    Weights,
    drop_zeros,
    get_values,
    locate_values,
    replace_values,
    sum_by_target,
    unroll_unless_uniform,
)

# Parallel projections with finer exponents are added until every neuron is within tolerance.
WEIGHT_TOLERANCE = 0.01  # rms, relative to the neuron's weights
LEAK_TOLERANCE = 0.002  # of a GradedSum's self-projection, relative to its leak per step
REFINEMENT_BITS = 3  # added by each further projection of spikes; `native` sums fewer bits faster
MIN_EXPONENT = -24
# A leak that the chip's exponents round by more than this fraction gets finer ones.
CHIP_LEAK_TOLERANCE = 0.02
DECAY_TOLERANCE = 0.25  # of a decay factor, relative to the leak per step
NEGLIGIBLE_LEAK = 1e-7  # some tools export an integrator as a LIF with a very long time constant


def quantize_program(program: Program, scales: Scales, formats: IntegerFormats) -> QuantizedProgram:
    """Weights that `scales` already map to mantissas are not changed."""
    input_scales = compute_input_scales(program, scales, formats)
    populations = tuple(
        _quantize_population(
            population, input_scales[name], scales.thresholds.get(name, 0), formats, program.dt
        )
        for name, population in program.populations_by_name.items()
    )
    quantized = QuantizedProgram(
        program.dt, program.input_size, populations, (), program.outputs, formats, input_scales,
        scales.exact_products, scales.fine_readouts,
    )  # fmt: skip
    projections = tuple(
        part
        for projection in program.projections
        for part in _quantize_projection(
            quantized,
            projection,
            select_min_exponent(program, projection, formats, scales),
        )
    )
    return replace(quantized, projections=projections)


def compute_input_scales(
    program: Program, scales: Scales, formats: IntegerFormats
) -> dict[str, Floats]:
    """Return the `input_scales` of the QuantizedProgram."""
    if len(scales.input) != program.input_size:
        raise _create_stale_scales_error("the input")
    return {INPUT: np.array(scales.input, float)} | {
        population.name: _select_input_scale(population, scales, formats)
        for population in program.populations
    }


def select_min_exponent(
    program: Program, projection: Projection, formats: IntegerFormats, scales: Scales
) -> int:
    neuron = program.populations_by_name[projection.target].neuron
    # Flooring a sum of spikes would bias it, so those weights are always integers.
    if program.is_spiking(projection.source):
        return formats.min_exact_exponent
    if not scales.exact_products or isinstance(neuron, Gate):
        return MIN_EXPONENT
    if projection.target not in program.spike_affecting_names:
        return MIN_EXPONENT if scales.fine_readouts else formats.weight_exponents[0]
    if projection.source == INPUT and isinstance(neuron, ZeroResetLIF):
        return formats.min_exact_exponent
    return MIN_EXPONENT  # a graded population is too coarse for integer weights


def _select_input_scale(population: Population, scales: Scales, formats: IntegerFormats) -> Floats:
    name = population.name
    match population.neuron:
        case Gate():
            return np.full(population.input_count, float(FIXED_POINT_ONE))
        case ZeroResetLIF(threshold=threshold) if threshold.any():
            if name in scales.thresholds:
                # A population has one integer threshold; each neuron's own scales its weights.
                _check_range(name, "a threshold", scales.thresholds[name], formats.max_threshold)
                return np.asarray(scales.thresholds[name] / threshold)
        case ZeroResetLIF() | GradedSum():
            if len(scales.values.get(name, ())) == population.size:
                return np.array(scales.values[name])
        case neuron:
            raise TypeError(f"population {name!r} is a {type(neuron).__name__}; lower it first")
    raise _create_stale_scales_error(f"population {name!r}")


def _quantize_population(
    population: Population, scale: Floats, threshold: int, formats: IntegerFormats, dt: float
) -> Population:
    name = population.name
    neuron = population.neuron
    input_limit = formats.state_limit
    if isinstance(neuron, ZeroResetLIF):
        input_limit = formats.activation_limit
        neuron = replace(
            neuron,
            current_decay_factor=_quantize_decay(
                name, "current", neuron.current_decay_factor, formats, dt
            ),
            voltage_decay_factor=_quantize_decay(
                name, "voltage", neuron.voltage_decay_factor, formats, dt
            ),
            threshold=np.where(neuron.threshold != 0, threshold, 0).astype(np.int32),
        )
    if isinstance(neuron, ProgrammableLIF):
        neuron = _quantize_firing(name, neuron, scale, formats)
    levels = np.rint(population.drive.levels * scale)
    _check_range(name, "a bias", np.abs(levels).max(), input_limit - 1)
    increments = np.diff(levels, axis=0, prepend=0).astype(np.int32)
    return replace(population, neuron=neuron, drive=Drive(population.drive.starts, increments))


def _quantize_firing(
    name: str, lif: ProgrammableLIF, scale: Floats, formats: IntegerFormats
) -> ProgrammableLIF:
    limit = formats.state_limit >> formats.input_shift
    increments = np.rint(lif.adaptation_increment * scale)
    _check_range(name, "an adaptation", increments.max(), limit)
    unit = 1 << ADAPTATION_DECAY_BITS
    return replace(
        lif,
        min_voltage=np.maximum(np.rint(lif.min_voltage * scale), -limit).astype(np.int32),
        adaptation_decay_factor=np.rint(lif.adaptation_decay_factor * unit) / unit,
        adaptation_increment=increments.astype(np.int32),
    )


def _quantize_decay(
    name: str, register: str, factors: Floats, formats: IntegerFormats, dt: float
) -> Array:
    is_voltage = register == "voltage"
    allowed = formats.voltage_decay_factors if is_voltage else formats.current_decay_factors
    rounded = _round_to_members(factors * formats.decay_unit, allowed)
    leak = 1 - factors
    tolerance = DECAY_TOLERANCE * leak + (NEGLIGIBLE_LEAK if is_voltage else 0)
    is_invalid = (factors < 0) | (np.abs(rounded / formats.decay_unit - factors) > tolerance)
    if is_invalid.any():
        index = is_invalid.argmax()
        nearest_leak = 1 - rounded[index] / formats.decay_unit
        nearest = f"{1 / nearest_leak:,.4g} steps" if nearest_leak else "no decay"
        raise ModelError(
            f"population {name!r} has a {register} time constant of {1 / leak[index]:,.4g} steps "
            f"of {dt:g} s, but the nearest that the chip's decays hold is {nearest}; check dt, "
            f"change the time constant, or use --precision float"
        )
    return rounded


def _round_to_members(values: Floats, members: Sequence[int]) -> Array:
    """Return the nearest of the ascending `members`; between adjacent integers, ties go to even."""
    table = np.array(members, np.int32)
    midpoints = (table[:-1] + table[1:]) / 2
    below, above = (table[np.searchsorted(midpoints, values, side)] for side in ("left", "right"))
    return np.where(below % 2, above, below)


def _quantize_projection(
    program: QuantizedProgram, projection: Projection, min_exponent: int
) -> Iterator[QuantizedProjection]:
    """Yield parallel projections of mantissas, coarsest first, that sum to `projection`."""
    formats = program.formats
    target = program.populations_by_name[projection.target]
    target_scale = program.get_input_scale(target.name)
    source_scale = program.get_output_scale(projection.source)
    weights = unroll_unless_uniform(projection.weights, target_scale, source_scale)
    rows, columns = locate_values(weights)
    residual = get_values(weights) * target_scale[rows] / source_scale[columns]
    _check_range(target.name, "a weight", np.abs(residual).max(), formats.state_limit)

    def compute_row_norms(values: Floats) -> Floats:
        return np.sqrt(sum_by_target(weights, values**2))

    tolerance = WEIGHT_TOLERANCE * compute_row_norms(residual)
    if projection.source == projection.target and isinstance(target.neuron, GradedSum):
        leaks = np.abs(1 - sum_by_target(weights, residual))
        tolerance = LEAK_TOLERANCE * leaks
        mantissas, exponent = _round_to_mantissas(residual, min_exponent, formats)
        if (
            compute_row_norms(residual - mantissas * 2.0**exponent) > CHIP_LEAK_TOLERANCE * leaks
        ).any():
            min_exponent = MIN_EXPONENT
    elif projection.source == projection.target and program.exact_products:
        # A subtractive reset on the diagonal must not widen the recurrent weights' tolerance.
        recurrent_norms = compute_row_norms(residual * (rows != columns))
        tolerance = np.where(recurrent_norms > 0, WEIGHT_TOLERANCE * recurrent_norms, tolerance)
    for index in range(formats.max_parallel_projections):
        mantissas, exponent = _round_to_mantissas(residual, min_exponent, formats)
        if not mantissas.any():
            return
        part = (mantissas, exponent) if index else _lower_exponent(mantissas, exponent, formats)
        yield _create_projection(program, projection, weights, *part)
        if program.is_spiking(projection.source):
            min_exponent = max(formats.min_exact_exponent, exponent - REFINEMENT_BITS)
        residual = residual - mantissas * 2.0**exponent
        if (compute_row_norms(residual) <= tolerance + 1e-9 * 2.0**exponent).all():
            return


def _lower_exponent(mantissas: Array, exponent: int, formats: IntegerFormats) -> tuple[Array, int]:
    """Return the same weights with an exponent in the chip's range, as far as mantissas allow."""
    while (
        exponent > formats.weight_exponents[-1]
        and formats.min_weight <= 2 * mantissas.min()
        and 2 * mantissas.max() <= formats.max_weight
    ):
        mantissas = 2 * mantissas
        exponent -= 1
    return mantissas, exponent


def _create_projection(
    program: QuantizedProgram, projection: Projection, structure: Weights, mantissas: Array,
    exponent: int,
) -> QuantizedProjection:  # fmt: skip
    formats = program.formats
    # Sums of the input round to the nearest, and those of other graded values round down.
    rounding_offset = 0
    if projection.source == INPUT and exponent < formats.min_exact_exponent:
        rounding_offset = 1 << (-exponent - 1)
        if program.exact_products:  # below one half, it adds nothing if each product is rounded
            rounding_offset -= formats.weight_step
    weights = drop_zeros(replace_values(structure, mantissas))
    return QuantizedProjection(
        projection.source, projection.target, weights, projection.delay, exponent, rounding_offset
    )


def _round_to_mantissas(
    weights: Floats, min_exponent: int, formats: IntegerFormats
) -> tuple[Array, int]:
    step = formats.weight_step
    margin = 0.495 * step  # by which a weight may exceed the range and still round into it
    unit = max(
        weights.max() / (formats.max_weight + margin), weights.min() / (formats.min_weight - margin)
    )
    exponent = max(min_exponent, math.ceil(math.log2(max(float(unit), 1e-300))))
    mantissas = (step * np.rint(weights / 2.0**exponent / step)).astype(np.int32)
    # Take the coarsest lossless exponent, so that projections trained alike have the same one.
    while (exponent < 0 or mantissas.any()) and not (mantissas & (2 * step - 1)).any():
        mantissas >>= 1
        exponent += 1
    return mantissas, exponent


def _check_range(name: str, parameter: str, value: float, limit: int) -> None:
    if value > limit:
        raise ModelError(
            f"population {name!r} needs {parameter} of {value:,.0f} register units but the chip "
            f"holds at most {limit:,}; scale down its weights, or convert again with --calibrate"
        )


def _create_stale_scales_error(subject: str) -> ModelError:
    return ModelError(
        f"the stored quantization scales do not fit {subject}, so the graph was changed after "
        f"they were chosen; convert it again with --calibrate"
    )
