"""When a LIF neuron fires and how it resets, beyond one spike and a reset to zero.

The functions accept scalars and arrays, in floating point or in register units, so that every back
end runs this one definition. The module needs only numpy, and is valid on Python 3.10, because a
back end's worker process imports it.
"""

from typing import Any, Literal, NamedTuple, get_args

import numpy as np

ResetMode = Literal["value", "subtract", "none"]
ResetTiming = Literal["same_step", "next_step", "provisional"]
Comparison = Literal[">", ">="]

MAX_SPIKE_COUNT = (1 << 16) - 1  # of one neuron in one step
NO_MIN_VOLTAGE = -1e30  # finite, as every parameter in a file is
ADAPTATION_DECAY_BITS = 24


class FiringRule(NamedTuple):
    """reset_mode: `value` sets the voltage to the reset voltage, `subtract` subtracts the threshold
    for each spike, and `none` leaves it.

    reset_timing, of a subtraction: `same_step` precedes the next decay, and `next_step` follows it.
    `provisional` is `same_step`; but if that leaves the voltage above the threshold, the next step
    compares a voltage that is lower by one more threshold.
    max_spike_count: a neuron fires once for each multiple of its threshold, up to this count.
    refractory_step_count: after a spike, the voltage is held and cannot fire for this many steps.
    """

    reset_mode: ResetMode = "value"
    reset_timing: ResetTiming = "same_step"
    comparison: Comparison = ">"
    max_spike_count: int = 1
    refractory_step_count: int = 0

    def encode_fields(self) -> tuple[int, int, int, int, int]:
        """Return the rule as the integers that `finish_step` and `count_spikes` take."""
        return (
            get_args(ResetMode).index(self.reset_mode),
            get_args(ResetTiming).index(self.reset_timing),
            get_args(Comparison).index(self.comparison),
            self.max_spike_count,
            self.refractory_step_count,
        )


VALUE, SUBTRACT = 0, 1  # indices in ResetMode
NEXT_STEP, PROVISIONAL = 1, 2  # indices in ResetTiming


def finish_step(
    rule: Any, threshold: Any, min_voltage: Any, voltage: Any, spike_count: Any, counter: Any
) -> tuple[Any, Any, Any]:
    """Apply the previous step's spikes to its voltage, measured from the reset voltage.

    counter: the remaining refractory steps, or whether a provisional reset is in effect.
    Returns the voltage before its decay, what to subtract after the decay, and the counter.
    """
    reset_mode, reset_timing, _, _, refractory_step_count = rule
    pending = 0 * voltage
    if reset_mode == VALUE:
        voltage = voltage * (spike_count == 0)
    elif reset_mode == SUBTRACT and reset_timing == NEXT_STEP:
        pending = threshold * spike_count
    elif reset_mode == SUBTRACT and reset_timing == PROVISIONAL:
        voltage = np.maximum(voltage - threshold * (spike_count - counter), min_voltage)
        return voltage, threshold * (voltage > threshold), 0 * counter + (voltage > threshold)
    elif reset_mode == SUBTRACT:
        voltage = voltage - threshold * spike_count
    counter = np.maximum(counter - 1, refractory_step_count * (spike_count > 0))
    return np.maximum(voltage, min_voltage), pending, counter


def count_spikes(rule: Any, threshold: Any, voltage: Any) -> Any:
    """Return floats. threshold: positive, and including any adaptation."""
    _, _, is_inclusive, max_spike_count, _ = rule
    if max_spike_count == 1:
        return 1.0 * (voltage >= threshold if is_inclusive else voltage > threshold)
    count = np.floor(voltage / threshold) if is_inclusive else np.ceil(voltage / threshold) - 1
    return np.minimum(np.maximum(count, 0.0), max_spike_count)


def decay_adaptation(adaptation: Any, decay_factor: Any, is_quantized: bool) -> Any:
    """In fixed point the factor has ADAPTATION_DECAY_BITS, so the product is exact in float64."""
    return np.floor(adaptation * decay_factor + 0.5) if is_quantized else adaptation * decay_factor


class FiringNeurons:
    """The firing state of a population, in numpy. The caller integrates the voltage.

    parameters: (4, size), the rows of `ProgrammableLIF.stack_parameters`.
    """

    def __init__(self, rule: FiringRule, parameters: Any, *, is_quantized: bool) -> None:
        self._rule = rule.encode_fields()
        self._is_refractory = rule.refractory_step_count > 0
        self._parameters = parameters
        self._is_quantized = is_quantized
        self._spike_count: Any = 0.0
        self._counter: Any = 0.0
        self._adaptation: Any = 0.0
        self._held_voltage: Any = 0.0

    def reset_voltage(self, voltage: Any) -> tuple[Any, Any]:
        """Return the previous `voltage` after its reset, and what to subtract after its decay."""
        threshold, min_voltage, decay_factor, increment = self._parameters
        self._held_voltage, pending, self._counter = finish_step(
            self._rule, threshold, min_voltage, voltage, self._spike_count, self._counter
        )
        adaptation = self._adaptation + increment * self._spike_count
        self._adaptation = decay_adaptation(adaptation, decay_factor, self._is_quantized)
        return self._held_voltage, pending

    def fire_spikes(self, voltage: Any) -> tuple[Any, Any]:
        """Return the spike counts and the voltage, given the newly integrated `voltage`."""
        is_held = self._is_refractory & (self._counter > 0)
        voltage = np.where(is_held, self._held_voltage, voltage)
        threshold = self._parameters[0] + self._adaptation
        self._spike_count = np.where(is_held, 0.0, count_spikes(self._rule, threshold, voltage))
        return self._spike_count, voltage
