import numpy as np
import pytest
import torch
from numpy.polynomial import legendre

import nir_nav
from nir_nav.api.training import load_recipe
from nir_nav.navigation.models.l2mu import L2MU, L2MUSettings, compute_legendre_matrices
from nir_nav.testing import assert_equivalent

VARIANTS = [
    (timing, encoder) for timing in ("paper", "pipelined") for encoder in (None, (4, 12, 12))
]


def create_network(timing, encoder):
    torch.manual_seed(0)
    neurons = {"tau_syn": 0.02, "tau_mem": 0.06}
    sizes = {"channels": 6, "order": 3, "theta": 5, "hidden": 14, "tau_readout": 0.1}
    return L2MU(
        L2MUSettings(timing=timing, encoder=encoder, neurons=neurons, memory=neurons, **sizes),
        3,
        4,
        0.02,
    ).double()


def test_the_legendre_memory_reconstructs_its_input_window():
    a, b = compute_legendre_matrices(8, 50)
    signal = np.sin(np.arange(400) / 15)
    memory = np.zeros(8)
    for value in signal:
        memory = a @ memory + b[:, 0] * value
    lags = np.arange(5, 45)
    np.testing.assert_allclose(
        legendre.legval(2 * (lags + 0.5) / 50 - 1, memory), signal[-1 - lags], atol=0.01
    )


@pytest.mark.parametrize(("timing", "encoder"), VARIANTS)
def test_the_fused_kernel_matches_the_stepped_cells(timing, encoder):
    model = create_network(timing, encoder)
    inputs = torch.randn(60, 2, 3, dtype=torch.float64)
    state = None
    stepped_outputs = []
    for x in inputs:
        output, state = model(x, state)
        stepped_outputs.append(output)
    outputs = (model.forward_sequence(inputs)[0], torch.stack(stepped_outputs))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert torch.equal(*outputs)
    gradients = [torch.autograd.grad(output.square().sum(), parameters) for output in outputs]
    assert all(gradient.any() for gradient in gradients[0])
    torch.testing.assert_close(*gradients)
    assert not model.units[0].a.mantissa.requires_grad


@pytest.mark.parametrize(("timing", "encoder"), VARIANTS)
def test_every_variant_verifies_and_only_pipelined_timing_is_entirely_on_chip(timing, encoder):
    model = create_network(timing, encoder)
    result = assert_equivalent(model, np.random.default_rng(0).normal(size=(80, 3)))
    host_populations = {
        population.name for population in result.populations if population.placement == "host"
    }
    assert result.reference == "the module as authored"
    assert host_populations == {
        f"units.{unit}.{name}" for unit in (0, 1) for name in "umh" if timing == "paper"
    }


@pytest.mark.parametrize("sensors", ["imu", "imu+wheels", "imu+wheels+gyro"])
def test_each_sensor_set_trains_to_a_lower_error_than_holding_the_last_fix(sensors, tmp_path):
    sensor_changes = {
        "front_end.sensors": sensors,
        "front_end.wheel_scale": 1,
        "front_end.yaw_offset": 0,
        "fusion.gps_latency": 0,
    }
    training_changes = {
        "training.rounds": 30,
        "training.batch": 8,
        "training.learning_rate": 0.02,
        "training.fit_fusion": ["gps_noise", "velocity_noise", "along_noise", "outlier_distance"],
    }
    drives = [nir_nav.simulate_rover(150.0, seed=seed, rate=4) for seed in range(5)]
    model = nir_nav.train(
        load_recipe("l2mu-rover", None).apply_changes(sensor_changes | training_changes),
        drives[:4],
        tmp_path,
    )
    result = nir_nav.evaluate(model, drives[4])
    assert result.mean.position_rmse < 0.8 * result.held_gps.position_rmse
