import nir
import numpy as np
import pytest
from graphs import (
    DT,
    assert_same_traces,
    create_chain,
    create_cuba_lif,
    create_lif,
    create_neuron,
    create_noise,
    create_recurrent_graph,
    run_backends,
)
from hypothesis import given
from hypothesis import strategies as st

import nir_nav
from nir_nav.api.models import load_model
from nir_nav.artifact.deployable import Deployable
from nir_nav.artifact.metadata import Metadata
from nir_nav.backends.native.backend import NativeExecutable
from nir_nav.backends.protocol import Probes
from nir_nav.deployment.compilation import quantize_model
from nir_nav.errors import DataError, ModelError, OverflowWarning
from nir_nav.ir.scales import Scales
from nir_nav.targets.loihi2.layout import create_netlist


def quantize_graph(graph, *samples):
    return quantize_model(load_model(nir_nav.convert(graph, dt=DT)), samples)


def measure_overflows(program, inputs):
    return NativeExecutable(program).run_batch([inputs], probes=Probes.OVERFLOWS).overflows


@given(st.integers(0, 10_000))
def test_every_netlist_parameter_fits_its_register(seed):
    netlist = create_netlist(
        quantize_graph(create_recurrent_graph(seed), create_noise(30, 4, seed=seed))
    )
    for connection in netlist.connections:
        assert set(connection.values.tolist()) <= set(range(-256, 255, 2))
    for block in netlist.blocks:
        assert block.on_chip
        for key, bits in (("du", 12), ("dv", 12), ("vth", 17)):
            assert 0 <= block.lif_parameters[key].item() < 2**bits


@given(st.integers(0, 10_000), st.sampled_from([-1.0, 1.0]))
def test_without_a_sample_no_input_in_range_overflows(seed, sign):
    model = create_recurrent_graph(seed)
    worst_case_inputs = np.tile(sign * np.sign(model.nodes["feed"].weight), (20, 1)).repeat(
        3, axis=0
    )
    assert measure_overflows(quantize_graph(model), worst_case_inputs) == []


def test_neurons_of_very_different_scale_each_keep_their_spikes():
    magnitudes = np.array([1e-4, 1, 1e4])
    node = create_lif(3)
    node.v_threshold = magnitudes
    model = create_chain(nir.Linear(2.3 * magnitudes[:, None]), node, inputs=1)
    assert_same_traces(
        {
            precision: run_backends(model, create_noise(60, 1), ["native"], precision)["native"]
            for precision in ("fixed", "float")
        }
    )


def test_rounding_does_not_make_an_integrator_drift():
    model = create_chain(
        nir.Linear(np.array([[0.37, -0.11]])), create_neuron(nir.I, 1, r=1 / DT), inputs=2
    )
    inputs = np.random.default_rng(0).normal(size=(100_000, 2))
    fixed_output, float_output = (
        nir_nav.run(model, inputs, dt=DT, precision=precision) for precision in ("fixed", "float")
    )
    assert np.abs(fixed_output - float_output).max() < 0.01 * np.abs(float_output).max()


def test_a_slow_readout_keeps_its_time_constant():
    model = create_chain(create_neuron(nir.LI, 1, tau=777 * DT, r=1, v_leak=0), inputs=1)
    fixed_output, float_output = (
        nir_nav.run(model, np.ones(3000), dt=DT, precision=precision)
        for precision in ("fixed", "float")
    )
    np.testing.assert_allclose(fixed_output, float_output, atol=0.005)


def test_input_of_any_magnitude_is_calibrated_not_clipped():
    model = create_chain(nir.Linear(np.array([[1.0]])), inputs=1)
    for magnitude in (1e-6, 1e6):
        np.testing.assert_allclose(
            nir_nav.run(model, magnitude * create_noise(20, 1), dt=DT),
            magnitude * create_noise(20, 1),
            atol=magnitude * 1e-3,
        )


def test_stored_scales_reject_an_input_that_overflows():
    calibrated = nir_nav.convert(create_recurrent_graph(), dt=DT, calibrate=create_noise(50, 4))
    assert nir_nav.run(calibrated, create_noise(50, 4, seed=1)).any()
    with pytest.raises(DataError, match=r"overflowed .* --calibrate"):
        nir_nav.run(calibrated, 100 * create_noise(50, 4))
    assert not nir_nav.verify(calibrated, 100 * create_noise(50, 4), backend="native").passed


def create_overflowing_model():
    model = create_chain(
        n=create_cuba_lif(2, tau_syn=100, tau_mem=100, w_in=100, r=200, v_threshold=1000), inputs=2
    )
    return Deployable(model, Metadata(dt=1, scales=Scales(input=[1, 1], thresholds={"n": 1000})))


def test_overflow_is_counted_by_register_and_is_the_same_on_every_back_end():
    model = create_overflowing_model()
    inputs = np.tile([20_000.0, -3000], (60, 1))
    overflows = measure_overflows(quantize_model(load_model(model)), inputs)
    counts = {overflow.register: overflow.count for overflow in overflows}
    assert counts.keys() == {"input sum", "current", "voltage"}
    assert counts["input sum"] == 60
    assert_same_traces(run_backends(model, inputs, ["torch", "native", "lava-sim"]))


def test_a_saturated_voltage_is_reported():
    with pytest.warns(OverflowWarning, match="the voltage of 'n'"):
        nir_nav.run(create_overflowing_model(), np.full((300, 2), -100.0))


@pytest.mark.parametrize("tau", [0.7, 1e5])
def test_a_time_constant_that_is_not_representable_is_rejected_in_fixed_point_only(tau):
    model = create_chain(n=create_lif(1, tau=tau * DT, r=tau), inputs=1)
    assert nir_nav.run(model, create_noise(20, 1), dt=DT, precision="float").any()
    with pytest.raises(ModelError, match="population 'n' has a voltage time constant"):
        nir_nav.run(model, create_noise(20, 1), dt=DT)
    assert nir_nav.inspect(model, dt=DT).broken_rules[0].rule == "number formats"
