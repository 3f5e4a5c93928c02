"""The integer program's parameters against the float program's, within each format's step.

It shares no code with the quantizer, so that a fault in the quantizer cannot cancel out.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from nir_nav.arrays import Array
from nir_nav.ir.firing import ADAPTATION_DECAY_BITS
from nir_nav.ir.gates import Gate
from nir_nav.ir.neurons import ProgrammableLIF, ZeroResetLIF
from nir_nav.ir.program import INPUT, Population, Program
from nir_nav.ir.quantized import QuantizedProgram
from nir_nav.ir.weights import get_values, scale_weights
from nir_nav.verification.parameters import (
    describe_structure,
    find_largest_difference,
    pair_weights,
)

FLOAT_SLACK = 1 + 1e-6  # for float64 rounding in the comparison itself
INTEGER_HALF_STEP = 0.5  # register units
MIN_GRADED_HALF_STEP = 2.0**-24


def find_rounding_faults(float_program: Program, program: QuantizedProgram) -> Iterator[str]:
    """Describe the worst parameter of each matrix and population that rounding cannot explain."""
    if describe_structure(float_program) != describe_structure(program):
        yield (
            f"the integer program has {describe_structure(program)} where the float program has "
            f"{describe_structure(float_program)}"
        )
        return
    yield from _find_weight_faults(float_program, program)
    for population in float_program.populations:
        for parameter, expected, actual, max_errors in _pair_parameters(population, program):
            excess = np.abs(actual - expected) - max_errors * FLOAT_SLACK
            index = int(np.argmax(excess))
            if excess[index] > 0:
                yield (
                    f"the {parameter} of population {population.name!r} [{index}] is "
                    f"{expected[index]:.7g} register units but was quantized to {actual[index]:.7g}"
                )
                break


def _find_weight_faults(float_program: Program, program: QuantizedProgram) -> Iterator[str]:
    formats = program.formats
    for projection in program.projections:
        mantissas = get_values(projection.weights)
        is_out_of_range = (mantissas < formats.min_weight) | (mantissas > formats.max_weight)
        if is_out_of_range.any() or (mantissas % formats.weight_step).any():
            yield (
                f"a weight from {projection.source!r} to {projection.target!r} is not a mantissa "
                f"from {formats.min_weight} to {formats.max_weight} in steps of "
                f"{formats.weight_step}"
            )
    # A matrix's largest weight spans at least this many half-steps.
    min_half_step_count = formats.max_weight / formats.weight_step
    for (source, target, delay), expected, actual in pair_weights(float_program, program):
        scales = program.get_input_scale(target), 1 / program.get_output_scale(source)
        expected, actual = (scale_weights(weights, *scales) for weights in (expected, actual))
        half_steps = [
            2.0**projection.exponent * formats.weight_step / 2
            for projection in program.projections_by_target[target]
            if (projection.source, projection.delay) == (source, delay)
        ]
        half_steps.append(np.abs(get_values(expected)).max(initial=0) / min_half_step_count)
        half_step = max(min(half_steps), _get_min_half_step(program, source, target))
        error = find_largest_difference(expected, actual)
        if error.magnitude > half_step * FLOAT_SLACK:
            yield (
                f"the weight from {source!r} [{error.source}] to {target!r} [{error.target}], at "
                f"delay {delay}, is {error.expected:.6g} register units but was quantized to "
                f"{error.actual:.6g}, {error.magnitude / (2 * half_step):.3g} steps of its format "
                f"away"
            )


def _get_min_half_step(program: QuantizedProgram, source: str, target: str) -> float:
    neuron = program.populations_by_name[target].neuron
    is_exact_input = program.exact_products and source == INPUT and isinstance(neuron, ZeroResetLIF)
    if program.is_spiking(source) or is_exact_input:
        return INTEGER_HALF_STEP
    is_read_out = target not in program.spike_affecting_names and not isinstance(neuron, Gate)
    if program.exact_products and is_read_out and not program.fine_readouts:
        return 2.0 ** program.formats.weight_exponents[0] * program.formats.weight_step / 2
    return MIN_GRADED_HALF_STEP


def _pair_parameters(
    population: Population, program: QuantizedProgram
) -> Iterator[tuple[str, Array, Array, Array | float]]:
    """Yield a name, the exact and the rounded values in register units, and the allowed error."""
    rounded = program.populations_by_name[population.name]
    scale = program.get_input_scale(population.name)
    formats = program.formats
    match population.neuron, rounded.neuron:
        case ZeroResetLIF() as exact_lif, ZeroResetLIF() as lif:
            yield "threshold", exact_lif.threshold * scale, lif.threshold, 0.5
            factors = exact_lif.current_decay_factor * formats.decay_unit
            distances = _measure_distances(factors, formats.current_decay_factors)
            yield "current decay", factors, lif.current_decay_factor, distances
            factors = exact_lif.voltage_decay_factor * formats.decay_unit
            distances = _measure_distances(factors, formats.voltage_decay_factors)
            yield "voltage decay", factors, lif.voltage_decay_factor, distances
    match population.neuron, rounded.neuron:
        case ProgrammableLIF() as exact_lif, ProgrammableLIF() as lif:
            lowest = -formats.state_limit / program.input_gain
            minima = np.maximum(exact_lif.min_voltage * scale, lowest)
            yield "minimum voltage", minima, lif.min_voltage, 0.5
            yield (
                "adaptation",
                exact_lif.adaptation_increment * scale,
                lif.adaptation_increment,
                0.5,
            )
            unit = 2.0**ADAPTATION_DECAY_BITS
            decays = exact_lif.adaptation_decay_factor * unit, lif.adaptation_decay_factor * unit
            yield "adaptation decay", *decays, 0.5
    for step in np.union1d(population.drive.starts, rounded.drive.starts).tolist():
        yield "bias", population.drive.get_level(step) * scale, rounded.drive.get_level(step), 0.5


def _measure_distances(values: Array, members: Sequence[int]) -> Array:
    """Return the distance from each value to the nearest of the ascending `members`."""
    table = np.array([-np.inf, *members, np.inf])
    above = np.searchsorted(table, values)
    return np.asarray(np.minimum(table[above] - values, values - table[above - 1]))
