"""The quantization link, and the refusals of `run` and `convert` that depend on it."""

from dataclasses import replace
from itertools import pairwise

import nir
import norse.torch as snn
import numpy as np
import pytest
import torch
from graphs import (
    DT,
    create_chain,
    create_graph,
    create_lif,
    create_neuron,
    create_noise,
    create_recurrent_graph,
)
from norse_models import MODELS

import nir_nav
from nir_nav.verification.input_resolution import clip_outliers

pytestmark = pytest.mark.filterwarnings("ignore::nir_nav.errors.OverflowWarning")


def verify_on_native(model, inputs, **options):
    return nir_nav.verify(model, inputs, dt=DT, backend="native", **options)


def compute_relative_rmse(actual, expected):
    return np.sqrt(np.mean((actual - expected) ** 2) / np.mean(expected**2))


def create_integrator():
    weights = nir.Linear(np.array([[0.11], [0.21], [0.31], [0.41]]))
    return create_chain(weights, sum=create_neuron(nir.IF, 4, r=1 / DT, v_threshold=1), inputs=1)


def create_inhibiting_input(step_count):
    return np.r_[np.ones(20), -np.ones(step_count), np.ones(step_count + 20)]


def replace_scales(model, **changes):
    return model.with_metadata(scales=replace(model.metadata.scales, **changes))


def test_saturation_that_changes_the_spikes_fails_with_the_cause_range():
    model = nir_nav.convert(create_integrator(), dt=DT, calibrate=np.ones(100))
    inputs = create_inhibiting_input(500)
    result = verify_on_native(model, inputs)
    assert [link.status for link in result.links] == ["not checked", "failed", "passed", "passed"]
    assert result.failures[0].startswith("population 'sum' has a quantization error")
    assert "Cause: range; the voltage of 'sum' overflowed" in result.failures[0]
    for backend in ("native", "torch", "lava-sim"):
        with pytest.raises(nir_nav.DataError, match=r"Cause: range.*--calibrate"):
            nir_nav.run(model, inputs, backend=backend)
    assert verify_on_native(nir_nav.convert(model, calibrate=inputs), inputs).passed


def test_calibration_widens_the_voltage_range_up_to_the_format_limit():
    model = create_chain(
        nir.Linear(np.array([[1.25]])), create_neuron(nir.IF, 1, r=1 / DT, v_threshold=1), inputs=1
    )
    inputs = create_inhibiting_input(1000)  # reaches -1,250 thresholds; the default range is 512
    assert nir_nav.run(model, inputs, dt=DT).sum() == 40
    with pytest.raises(nir_nav.DataError, match=r"Cause: range.*give the neurons a leak"):
        nir_nav.run(model, create_inhibiting_input(10_000), dt=DT)


def test_saturation_that_changes_no_spike_passes():
    model = nir_nav.convert(create_integrator(), dt=DT, calibrate=np.ones(100))
    result = verify_on_native(model, np.r_[np.ones(50), -np.ones(2000)])
    assert result.passed
    assert [overflow.register for overflow in result.overflows] == ["voltage"]


def test_scales_that_zero_the_output_fail_with_the_cause_resolution():
    module = MODELS["lif_box_and_li_box"][0]()
    inputs = create_noise(200, 5)
    model = replace_scales(nir_nav.convert(module, calibrate=inputs), values={"3": (1e-3, 1e-3)})
    result = verify_on_native(module, inputs, deployed=model)
    assert result.quantisation.population_errors["3"] == result.quantisation.output_loss == 1
    assert "population '3'" in result.verdict
    assert "Cause: resolution" in result.verdict
    with pytest.raises(nir_nav.DataError, match=r"population '3'.*Cause: resolution"):
        nir_nav.run(model, inputs)


def test_input_in_other_units_than_the_calibration_is_refused():
    model = nir_nav.convert(create_recurrent_graph(), dt=DT, calibrate=create_noise(100, 4))
    coarse_model = replace_scales(model, input=(0.25,) * 4)
    with pytest.raises(nir_nav.DataError, match="rounded to steps of 4 "):
        nir_nav.run(coarse_model, create_noise(100, 4))
    assert not nir_nav.run(coarse_model, create_noise(100, 4), quantization_tolerance=10).any()


@pytest.mark.parametrize("outlier", [-1e2, 1e3, -1e4, 1e5, 1e9])
@pytest.mark.parametrize("index", [0, 200])
@pytest.mark.parametrize("name", ["spiking", "graded"])
def test_an_outlier_is_refused_or_leaves_the_other_samples_accurate(name, index, outlier):
    rng = np.random.default_rng(0)
    hidden = [nir.Linear(rng.normal(1, 1, (16, 4))), create_lif(16)] if name == "spiking" else []
    weights = nir.Linear(rng.uniform(0, 1, (2, 16 if hidden else 4)))
    model = create_chain(
        *hidden, weights, create_neuron(nir.LI, 2, tau=3 * DT, r=1, v_leak=0), inputs=4
    )
    inputs = np.insert(create_noise(200, 4), index, [outlier, 0, 0, 0], axis=0)
    expected = nir_nav.run(model, inputs, dt=DT, precision="float")[100:200]
    try:
        actual = nir_nav.run(model, inputs, dt=DT)[100:200]
    except nir_nav.NirnavError:
        assert abs(outlier) > 1e3
        assert not (
            abs(outlier) < 1e9 and name == "graded" and verify_on_native(model, inputs).passed
        )
    else:
        assert compute_relative_rmse(actual, expected) < 0.1


@pytest.mark.parametrize("outlier", [1000, -2000, -9999])
def test_outlier_error_in_a_recurrent_network_is_not_attributed_to_chaos(outlier):
    torch.manual_seed(0)
    module = snn.SequentialState(snn.LIFRecurrentCell(4, 32), snn.LILinearCell(32, 2))
    inputs = np.vstack([np.random.default_rng(0).random((200, 4)), [outlier, 0, 0, 0]])
    expected = nir_nav.run(module, inputs, precision="float")
    try:
        assert compute_relative_rmse(nir_nav.run(module, inputs), expected) <= 0.1
    except nir_nav.DataError as error:
        assert "Cause: resolution" in str(error)  # noqa: PT017 (both outcomes are valid)


def test_coarse_input_is_refused_when_only_a_short_burst_shows_it():
    model = create_chain(create_neuron(nir.LI, 1, tau=3 * DT, r=100, v_leak=1), inputs=1)
    inputs = np.zeros((50_000, 1))
    inputs[3000:3200] = create_noise(200, 1)
    coarse_model = replace_scales(nir_nav.convert(model, dt=DT, calibrate=inputs), input=(0.25,))
    with pytest.raises(nir_nav.DataError, match="Cause: resolution"):
        nir_nav.run(coarse_model, inputs)


def test_a_pulse_with_long_tails_has_no_outliers():
    pulse = np.exp(-((np.arange(1000.0)[:, None] - 500) ** 2) / 200)
    assert clip_outliers([pulse]) is None
    [clipped] = clip_outliers([np.r_[np.ones(50), 1e3, 1e6][:, None]])
    assert clipped[:].max() == 2


def test_convert_does_not_store_scales_that_fail_on_the_calibration_input(tmp_path):
    inputs = np.vstack([create_noise(200, 4), [1e5, 0, 0, 0]])
    with pytest.raises(nir_nav.DataError, match="outliers"):
        nir_nav.convert(
            create_chain(nir.Linear(np.ones((1, 4))), inputs=4),
            tmp_path / "net.nir",
            dt=DT,
            calibrate=inputs,
        )
    assert not list(tmp_path.iterdir())


def test_a_rounded_time_constant_fails_with_the_cause_decay_rounding():
    """The voltage decays by 2.4 / 4096 per step, which rounds to 2 / 4096."""
    model = create_chain(slow=create_lif(3, tau=4096 / 2.4 * DT, r=1.05), inputs=3)
    result = verify_on_native(model, np.ones((30_000, 3)))
    assert "population 'slow'" in result.failures[0]
    assert "Cause: decay rounding; a time constant changes by 16.7%" in result.failures[0]
    with pytest.raises(nir_nav.DataError, match="Cause: decay rounding"):
        nir_nav.run(model, np.ones((30_000, 3)), dt=DT)
    assert verify_on_native(model, np.ones((30_000, 3)), quantization_tolerance=1).passed


def test_the_tolerance_bounds_only_population_errors_and_output_loss():
    module = MODELS["recurrent_cell"][0]()
    inputs = create_noise(300, 5)
    cost = verify_on_native(module, inputs).quantisation
    max_error = max(cost.output_loss, *cost.population_errors.values())
    assert verify_on_native(module, inputs, quantization_tolerance=1.01 * max_error).passed
    assert not verify_on_native(module, inputs, quantization_tolerance=0.99 * max_error).passed
    model = nir_nav.convert(module, calibrate=inputs)
    result = verify_on_native(model, 100 * inputs, quantization_tolerance=np.inf)
    assert [check.name for check in result.checks if check.failure] == ["overflow"]


@pytest.mark.parametrize("value", [-1, np.nan])
def test_an_invalid_tolerance_is_refused(value):
    with pytest.raises(nir_nav.NirnavError, match=f"--quantization-tolerance is {value}"):
        verify_on_native(
            create_recurrent_graph(), create_noise(20, 4), quantization_tolerance=value
        )


def test_chaotic_divergence_fails_only_with_an_explicit_tolerance():
    module = MODELS["recurrent_sequential_ending_in_a_bias"][0]()
    inputs = create_noise(600, 6)
    result = verify_on_native(module, inputs)
    assert result.passed
    assert result.quantisation.output_loss > 0.5
    assert max(result.quantisation.population_errors.values()) < 0.03
    assert "noise on the float weights causes" in result.verdict
    assert not verify_on_native(module, inputs, quantization_tolerance=0.5).passed


def test_a_subtractive_reset_without_a_leak_passes_on_a_long_input():
    nodes = {
        "input": nir.Input(np.array([4])),
        "weights": nir.Linear(np.random.default_rng(0).uniform(0, 0.15, (6, 4))),
        "voltage": create_neuron(nir.I, 6, r=1 / DT),
        "spikes": nir.Threshold(np.ones(6)),
        "reset": nir.Scale(-np.ones(6)),
        "output": nir.Output(np.array([6])),
    }
    path = ["input", "weights", "voltage", "spikes", "output"]
    model = create_graph(nodes, [*pairwise(path), ("spikes", "reset"), ("reset", "voltage")])
    assert verify_on_native(model, create_noise(5000, 4)).failures == []
