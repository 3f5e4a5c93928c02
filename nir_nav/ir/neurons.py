"""Neuron models. Every array is (size,), and state starts at zero unless it is stated.

A front end states neurons as they were trained. Back ends execute only the primitive models, into
which a Target lowers the others.
"""

from dataclasses import dataclass

import numpy as np

from nir_nav.arrays import Array, Floats
from nir_nav.ir.firing import NO_MIN_VOLTAGE, FiringRule
from nir_nav.ir.gates import Gate


@dataclass(frozen=True, eq=False)
class LeakyIntegrator:
    """Sends its voltage as a graded value. In each step:

    current = current_decay_factor * current + input
    voltage = voltage_decay_factor * voltage + current + bias
    """

    current_decay_factor: Floats
    voltage_decay_factor: Floats
    bias: Floats


@dataclass(frozen=True, eq=False)
class LIF:
    """Fires by `rule` when the voltage of `integrator` passes `threshold`.

    min_voltage: the lowest voltage after a reset. Each spike raises the threshold by
    `adaptation_increment`, which decays by `adaptation_decay_factor` in each later step.
    """

    integrator: LeakyIntegrator
    threshold: Floats
    rule: FiringRule
    reset_voltage: Floats | float = 0.0
    initial_voltage: Floats | float = 0.0
    min_voltage: Floats | float = NO_MIN_VOLTAGE
    adaptation_decay_factor: Floats | float = 0.0
    adaptation_increment: Floats | float = 0.0


@dataclass(frozen=True, eq=False)
class ZeroResetLIF:
    """Primitive: a LIF with no bias that resets to 0.

    In a QuantizedProgram the decay factors are multiples of 1 / `formats.decay_unit`, stored as
    integers, and the threshold is in units of the input sum.
    voltage_offset: the source model's voltage at a voltage of 0, in model units; only reported.
    rule: of a ZeroResetLIF itself, only the comparison differs from the default.
    """

    current_decay_factor: Array
    voltage_decay_factor: Array
    threshold: Array
    voltage_offset: Floats
    rule: FiringRule

    @property
    def strict_threshold(self) -> Array:
        """The threshold for a comparison by `>`. In fixed point, `>=` lowers it by one unit."""
        if self.rule.comparison == ">":
            return self.threshold
        is_float = self.threshold.dtype.kind == "f"
        return np.nextafter(self.threshold, -np.inf) if is_float else self.threshold - 1


@dataclass(frozen=True, eq=False)
class ProgrammableLIF(ZeroResetLIF):
    """Primitive: the same registers with any FiringRule, as `ir.firing` computes it.

    `min_voltage` and `adaptation_increment` are in the units of the threshold.
    """

    min_voltage: Array
    adaptation_decay_factor: Floats
    adaptation_increment: Array

    def stack_parameters(self, input_gain: int) -> Floats:
        """Return (4, size) in the voltage's units, as `firing.FiringNeurons` takes them."""
        gains = np.array([[input_gain], [input_gain], [1], [input_gain]], float)
        rows = self.min_voltage, self.adaptation_decay_factor, self.adaptation_increment
        return np.asarray(np.stack([self.threshold, *rows]) * gains)


@dataclass(frozen=True)
class GradedSum:
    """Primitive: sends its input sum as a graded value. A self-projection gives it state."""


type PrimitiveNeuronModel = ZeroResetLIF | GradedSum | Gate
type NeuronModel = LIF | LeakyIntegrator | PrimitiveNeuronModel
