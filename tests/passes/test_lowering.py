"""Every reset mode, stated as data, gives the spikes of its equations on every back end."""

from dataclasses import replace

import numpy as np
import pytest
from graphs import DT, create_chain, create_cuba_lif, create_noise
from numpy.testing import assert_array_equal

import nir_nav
from nir_nav.backends.protocol import Probes
from nir_nav.backends.registry import create_backend
from nir_nav.ir.firing import FiringRule
from nir_nav.ir.neurons import LIF, ZeroResetLIF
from nir_nav.passes.lowering import lower_neurons
from nir_nav.targets.registry import create_target
from nir_nav.verification.calibration import calibrate_scales

INPUTS = create_noise(120, 3)
RESET_MODES = ["value", "subtract", "none"]


def create_program(reset_mode):
    node = create_cuba_lif(3, v_leak=0.2, v_reset=-0.3, r=1.4)
    program = nir_nav.convert(create_chain(neurons=node, inputs=3), dt=DT).program
    [population] = program.populations
    neuron = replace(population.neuron, rule=FiringRule(reset_mode))
    return replace(program, populations=(replace(population, neuron=neuron),))


def simulate_spikes(reset_mode):
    current = voltage = np.zeros(3)
    spikes = []
    for values in INPUTS:
        current = current + (values - current) / 2
        voltage = voltage + (0.2 - voltage + 1.4 * current) / 4
        spikes.append(voltage > 1)
        reset = {"value": -0.3, "subtract": voltage - 1, "none": voltage}[reset_mode]
        voltage = np.where(spikes[-1], reset, voltage)
    return np.array(spikes)


def test_the_program_states_the_reset_and_lowering_removes_it():
    program = create_program("value")
    [population] = program.populations
    assert isinstance(population.neuron, LIF)
    assert_array_equal(population.neuron.reset_voltage, -0.3)
    assert not population.drive.levels.any()
    lowered = lower_neurons(program)
    assert isinstance(lowered.populations[0].neuron, ZeroResetLIF)
    assert lower_neurons(lowered) is lowered


def test_the_reset_modes_give_different_spikes():
    assert len({simulate_spikes(mode).sum() for mode in RESET_MODES}) == len(RESET_MODES)


@pytest.mark.parametrize("backend", ["native", "torch", "lava-sim"])
@pytest.mark.parametrize("reset_mode", RESET_MODES)
def test_a_float_program_follows_its_equations(reset_mode, backend):
    executable = create_backend(backend).compile_program(create_program(reset_mode))
    [trace] = executable.run_batch([INPUTS], probes=Probes.SPIKES).traces
    assert_array_equal(trace.spikes["neurons"].unpack_spikes(), simulate_spikes(reset_mode))


@pytest.mark.parametrize("reset_mode", RESET_MODES)
def test_a_quantized_program_keeps_its_spike_counts(reset_mode):
    target = create_target("loihi2")
    lowered = target.lower_program(create_program(reset_mode))
    program = target.quantize_program(lowered, calibrate_scales(target, lowered, [INPUTS]))
    [output] = create_backend("native").compile_program(program).run_batch([INPUTS]).outputs
    np.testing.assert_allclose(output.sum(0), simulate_spikes(reset_mode).sum(0), atol=1)
