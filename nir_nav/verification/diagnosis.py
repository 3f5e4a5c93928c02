"""Why quantization changes a population (range, resolution or decay rounding), and the remedy."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.backends.protocol import Overflow
from nir_nav.ir.neurons import ZeroResetLIF
from nir_nav.ir.program import INPUT, Program
from nir_nav.ir.quantized import QuantizedProgram
from nir_nav.ir.weights import get_values, match_structures, subtract_weights
from nir_nav.series import SequenceBatch
from nir_nav.verification.input_resolution import (
    compute_coarse_fractions,
    find_coarse_input,
    pool_short_series,
)
from nir_nav.verification.parameters import pair_weights
from nir_nav.verification.population_errors import measure_population_errors

MAX_FINE_ERROR = 0.02  # relative rounding error up to which a number counts as resolved
MIN_FINE_THRESHOLD = 1024  # register units


def has_coarse_decays(float_program: Program, program: QuantizedProgram) -> bool:
    return any(
        _compute_decay_error(exact.neuron, rounded.neuron, program.decay_unit) > MAX_FINE_ERROR
        for exact, rounded in zip(float_program.populations, program.populations, strict=True)
        if isinstance(exact.neuron, ZeroResetLIF) and isinstance(rounded.neuron, ZeroResetLIF)
    )


def has_coarse_weights(float_program: Program, program: QuantizedProgram, limit: float) -> bool:
    """Whether any projection's relative rms error exceeds `limit`."""
    for _, *pair in pair_weights(float_program, program):
        exact, rounded = match_structures(*pair)
        errors = get_values(subtract_weights(rounded, exact))
        if np.square(errors).sum() > np.square(limit * get_values(exact)).sum():
            return True
    return False


def has_coarse_resolution(
    float_program: Program,
    program: QuantizedProgram,
    inputs: Sequence[Floats],
    outputs: Sequence[Floats],
) -> bool:
    """Whether an input, a threshold, a matrix or an output in this sample of a run has few bits."""
    for population in program.populations:
        lif = population.neuron
        if isinstance(lif, ZeroResetLIF) and 0 < lif.threshold[0] < MIN_FINE_THRESHOLD:
            return True
    if find_coarse_input(program, inputs, MAX_FINE_ERROR):
        return True
    if has_coarse_weights(float_program, program, MAX_FINE_ERROR):
        return True
    # An output is suspect if it is zero throughout, or mostly a few register units.
    is_graded = ~program.spiking_outputs
    for output in outputs:
        registers = np.abs(output * program.output_scale)
        is_coarse = compute_coarse_fractions(registers, registers != 0, MAX_FINE_ERROR) > 0.5
        if not registers.any() or (is_graded & (is_coarse | ~registers.any(axis=0))).any():
            return True
    return False


def diagnose_population(
    float_program: Program,
    program: QuantizedProgram,
    batch: SequenceBatch,
    name: str,
    error: float,
    overflows: Sequence[Overflow],
) -> str:
    """Return the cause of population `name`'s `error` and the remedy, as sentences."""
    reads_input = any(p.source == INPUT for p in program.projections_by_target[name])
    for overflow in overflows:
        if overflow.population == name or (overflow.register == "value" and reads_input):
            bound = "" if overflow.is_fatal else "; if it still saturates, give the neurons a leak"
            return (
                f"Cause: range; {overflow}. Remedy: convert again with --calibrate on this input, "
                f"which widens the range as far as the format allows{bound}"
            )
    exact = float_program.populations_by_name[name].neuron
    rounded = program.populations_by_name[name].neuron
    unit = program.decay_unit
    if isinstance(exact, ZeroResetLIF) and isinstance(rounded, ZeroResetLIF):
        with_rounded_decays = replace(
            exact,
            current_decay_factor=rounded.current_decay_factor / unit,
            voltage_decay_factor=rounded.voltage_decay_factor / unit,
        )
        changed_program = _replace_neuron(float_program, name, with_rounded_decays)
        if measure_population_errors(float_program, changed_program, batch)[0][name] > error / 2:
            return (
                f"Cause: decay rounding; a time constant changes by "
                f"{_compute_decay_error(exact, rounded, unit):.1%}. Remedy: train with time "
                f"constants that the target's decays hold ({unit} / n steps for a whole n), or "
                f"accept the error with --quantization-tolerance"
            )
    pooled = pool_short_series(batch)
    if reads_input and (coarse_input := find_coarse_input(program, pooled, MAX_FINE_ERROR)):
        channel, median = coarse_input
        step = 1 / program.input_scales[INPUT][channel]
        return (
            f"Cause: resolution; input {channel} has a median magnitude of {median:.3g}, but is "
            f"rounded to steps of {step:.3g} to span +-{step * program.formats.input_limit:.3g}. "
            f"Remedy: check the input's units, remove its outliers, and convert again with "
            f"--calibrate"
        )
    resolution = f"{1 / program.input_scales[name].min():.3g}"
    if isinstance(rounded, ZeroResetLIF) and rounded.threshold.any():
        resolution = f"1/{rounded.threshold[0]} of its threshold"
    return (
        f"Cause: resolution; its weights have {program.formats.weight_bits} bits and its input is "
        f"summed in steps of {resolution}. Remedy: convert again with --calibrate on this input, "
        f"less any outliers; or fine-tune with `on_chip_grid`, and accept the error with "
        f"--quantization-tolerance"
    )


def _compute_decay_error(exact: ZeroResetLIF, rounded: ZeroResetLIF, decay_unit: int) -> float:
    """Return the largest relative change of the leak per step of a current or a voltage."""
    leaks = 1 - np.concatenate([exact.current_decay_factor, exact.voltage_decay_factor])
    factors = np.concatenate([rounded.current_decay_factor, rounded.voltage_decay_factor])
    errors = np.abs(1 - factors / decay_unit - leaks)
    return float(np.max(errors / np.maximum(leaks, 0.5 / decay_unit)))


def _replace_neuron(program: Program, name: str, neuron: ZeroResetLIF) -> Program:
    populations = (replace(p, neuron=neuron) if p.name == name else p for p in program.populations)
    return replace(program, populations=tuple(populations))
