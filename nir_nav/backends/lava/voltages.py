"""A neuron's voltage before its reset, from the registers that Lava holds between steps."""

import numpy as np

from nir_nav.arrays import Array
from nir_nav.ir.neurons import ZeroResetLIF
from nir_nav.ir.program import Program
from nir_nav.ir.quantized import is_quantized


def restore_voltages(
    program: Program, name: str, previous_voltage: Array, current: Array, voltage: Array
) -> Array:
    """Return `voltage` (..., size) of population `name`, in register units, before the reset.

    previous_voltage: the register before the step. current, voltage: the registers after it.
    """
    neuron = program.populations_by_name[name].neuron
    if type(neuron) is not ZeroResetLIF:
        return voltage
    # Lava has already reset a neuron that fired, so only its voltage is recomputed.
    decayed = previous_voltage.astype(float) * neuron.voltage_decay_factor
    recomputed = decayed + current
    if is_quantized(program):
        recomputed = np.trunc(decayed / program.decay_unit) + current
        recomputed = np.minimum(recomputed, program.formats.state_limit - 1)
    return np.where(voltage == 0, recomputed, voltage)
