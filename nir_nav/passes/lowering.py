"""Rewriting every neuron model in terms of the primitive ones, with the same spikes and outputs.

Targets call this for the models that they do not implement directly, and back ends for any
float Program.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.errors import ModelError
from nir_nav.ir.firing import NO_MIN_VOLTAGE, Comparison, FiringRule
from nir_nav.ir.neurons import LIF, GradedSum, LeakyIntegrator, ProgrammableLIF, ZeroResetLIF
from nir_nav.ir.program import Program
from nir_nav.passes.signals import PopulationDefinition, Signal, build_program

MAX_CURRENT_STEP_COUNT = 256  # of a time constant that is moved from a voltage to a current


def lower_neurons(program: Program) -> Program:
    """Return a Program of primitive neurons; `program` itself if it is one.

    Populations keep their names. Added ones are named `<name>/current` and `<name>/voltage`.
    """
    if not any(isinstance(p.neuron, LIF | LeakyIntegrator) for p in program.populations):
        return program
    definitions = (
        definition
        for population in program.populations
        for definition in _lower_population(
            PopulationDefinition.from_population(program, population)
        )
    )
    return build_program(program.dt, program.input_size, definitions, program.outputs)


def _lower_population(definition: PopulationDefinition) -> Iterator[PopulationDefinition]:
    name, _, neuron, signal = definition
    match neuron:
        case LeakyIntegrator():
            yield from _lower_integrator(name, neuron, signal, Signal())
        case LIF():
            yield from _lower_lif(name, neuron, signal)
        case _:
            yield definition


def _lower_lif(name: str, lif: LIF, signal: Signal) -> Iterator[PopulationDefinition]:
    integrator, threshold, rule = lif.integrator, lif.threshold, lif.rule
    zeros = np.zeros_like(threshold)
    if np.any(lif.initial_voltage):
        pulse = integrator.voltage_decay_factor * lif.initial_voltage
        signal += _bypass_current(Signal(constants={0: pulse, 1: -pulse}), integrator)
    is_memoryless = not integrator.voltage_decay_factor.any() and rule.reset_timing == "same_step"
    if _needs_programming(lif):
        yield _program_firing(name, lif, signal)
    elif rule.reset_mode == "value":
        reset = zeros + lif.reset_voltage
        _check_threshold(name, threshold, reset)
        yield _shift_reset_to_zero(name, integrator, threshold, reset, signal, rule.comparison)
    elif is_memoryless:
        # Without memory the reset has no effect. This one admits a negative threshold.
        yield _shift_reset_to_zero(name, integrator, threshold, threshold, signal)
    elif _has_leak(integrator) and (threshold > 0).all():
        yield from _integrate_in_current(name, lif, signal)
    else:
        yield from _separate_threshold(name, lif, signal)


def _needs_programming(lif: LIF) -> bool:
    """Whether no network of ZeroResetLIF and GradedSum populations fires as `lif` does."""
    rule = lif.rule
    has_leak = _has_leak(lif.integrator) and lif.integrator.voltage_decay_factor.any()
    fits_current = has_leak and (lif.threshold > 0).all()
    return bool(
        rule.max_spike_count > 1
        or rule.refractory_step_count
        or rule.reset_timing == "provisional"
        or (rule.comparison == ">=" and rule.reset_mode != "value" and not fits_current)
        or np.any(lif.min_voltage > NO_MIN_VOLTAGE)
        or np.any(lif.adaptation_increment)
    )


def _program_firing(name: str, lif: LIF, signal: Signal) -> PopulationDefinition:
    zeros = np.zeros_like(lif.threshold)
    reset = zeros + (lif.reset_voltage if lif.rule.reset_mode == "value" else 0)
    _check_threshold(name, lif.threshold, reset)
    if np.any(lif.min_voltage > np.minimum(reset, 0)):
        raise ModelError(
            f"node {name!r}: its minimum voltage ({np.max(lif.min_voltage):g}) is above 0 or its "
            f"reset voltage; lower it"
        )
    if np.any(reset) and lif.rule.max_spike_count > 1:
        raise ModelError(
            f"node {name!r} fires several spikes in a step and resets to a voltage other than 0, "
            f"which nirnav cannot run; reset to 0, or fire single spikes"
        )
    factors = zeros + lif.adaptation_decay_factor
    if np.any(lif.adaptation_increment < 0) or (factors < 0).any() or (factors > 1).any():
        raise ModelError(
            f"node {name!r}: its threshold's adaptation must rise with each spike and decay by a "
            f"factor from 0 to 1; check its time constant and its increment"
        )
    definition = _shift_reset_to_zero(name, lif.integrator, lif.threshold, reset, signal)
    parameters: dict[str, Any] = vars(definition.neuron) | {"rule": lif.rule}
    neuron = ProgrammableLIF(
        **parameters,
        min_voltage=lif.min_voltage - reset,
        adaptation_decay_factor=factors,
        adaptation_increment=zeros + lif.adaptation_increment,
    )
    return definition._replace(neuron=neuron)


def _bypass_current(voltage_input: Signal, integrator: LeakyIntegrator) -> Signal:
    """Return the input that the current's filter turns into `voltage_input`."""
    return voltage_input + voltage_input.apply_delay(1).apply_gain(-integrator.current_decay_factor)


def _lower_integrator(
    name: str, integrator: LeakyIntegrator, signal: Signal, voltage_input: Signal
) -> Iterator[PopulationDefinition]:
    """Each state variable becomes a GradedSum that decays through a self-projection."""
    size = len(integrator.bias)
    if integrator.current_decay_factor.any():
        yield _define_current(name, integrator, signal)
        signal = Signal.from_source(f"{name}/current", size)
    signal += _create_feedback(name, integrator.voltage_decay_factor)
    signal += Signal(constants={0: integrator.bias}) + voltage_input
    yield PopulationDefinition(name, size, GradedSum(), signal)


def _shift_reset_to_zero(
    name: str,
    integrator: LeakyIntegrator,
    threshold: Floats,
    reset: Floats,
    signal: Signal,
    comparison: Comparison = ">",
) -> PopulationDefinition:
    """Measure the voltage from `reset`, so that it starts at -reset and has another bias."""
    current_factor = integrator.current_decay_factor
    voltage_factor = integrator.voltage_decay_factor
    initial_pulse = -voltage_factor * reset
    bias = integrator.bias - (1 - voltage_factor) * reset
    voltage_input = Signal(constants={0: bias + initial_pulse, 1: -initial_pulse})
    signal = signal + _bypass_current(voltage_input, integrator)
    rule = FiringRule(comparison=comparison)
    neuron = ZeroResetLIF(current_factor, voltage_factor, threshold - reset, reset, rule)
    return PopulationDefinition(name, len(threshold), neuron, signal)


def _integrate_in_current(name: str, lif: LIF, signal: Signal) -> Iterator[PopulationDefinition]:
    """A spike does not reset a ZeroResetLIF's current, so the membrane potential is kept there.

    The voltage only copies it, and a self-projection subtracts the threshold after each spike.
    """
    integrator = lif.integrator
    size = len(lif.threshold)
    if integrator.current_decay_factor.any():
        yield _define_current(name, integrator, signal)
        signal = Signal.from_source(f"{name}/current", size)
    signal += Signal(constants={0: integrator.bias}) + _create_reset(name, lif)
    zeros = np.zeros(size)
    rule = FiringRule(comparison=lif.rule.comparison)
    neuron = ZeroResetLIF(integrator.voltage_decay_factor, zeros, lif.threshold, zeros, rule)
    yield PopulationDefinition(name, size, neuron, signal)


def _has_leak(integrator: LeakyIntegrator) -> bool:
    """A current register holds neither a longer time constant nor a voltage without a leak."""
    factors = integrator.voltage_decay_factor
    return bool(((factors >= 0) & (factors <= 1 - 1 / MAX_CURRENT_STEP_COUNT)).all())


def _create_reset(name: str, lif: LIF) -> Signal:
    if lif.rule.reset_mode != "subtract":
        return Signal()
    if lif.rule.reset_timing == "next_step":
        return _create_feedback(name, -lif.threshold)
    return _create_feedback(name, -lif.threshold * lif.integrator.voltage_decay_factor)


def _create_feedback(source: str, gain: Floats) -> Signal:
    return Signal.from_source(source, len(gain)).apply_delay(1).apply_gain(gain)


def _define_current(name: str, integrator: LeakyIntegrator, signal: Signal) -> PopulationDefinition:
    current_name = f"{name}/current"
    signal += _create_feedback(current_name, integrator.current_decay_factor)
    return PopulationDefinition(current_name, len(integrator.bias), GradedSum(), signal)


def _separate_threshold(name: str, lif: LIF, signal: Signal) -> Iterator[PopulationDefinition]:
    """A graded voltage, and a memoryless threshold whose spikes feed a subtractive reset back."""
    size = len(lif.threshold)
    voltage_name = f"{name}/voltage"
    yield from _lower_integrator(voltage_name, lif.integrator, signal, _create_reset(name, lif))
    memoryless = LeakyIntegrator(*np.zeros((3, size)))
    voltage = Signal.from_source(voltage_name, size)
    yield _shift_reset_to_zero(name, memoryless, lif.threshold, lif.threshold, voltage)


def _check_threshold(name: str, threshold: Floats, reset: Floats) -> None:
    if (threshold <= reset).any():
        index = int(np.argmax(threshold <= reset))
        raise ModelError(
            f"node {name!r}: neuron {index} has its threshold ({threshold[index]:g}) at or below "
            f"its reset ({reset[index]:g}); raise the threshold above the reset"
        )
