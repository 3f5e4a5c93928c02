"""Graphs and traces written by other tools, and by a real Loihi chip."""

import nir
import numpy as np
import pytest
from graphs import create_chain, create_neuron

import nir_nav
from nir_nav.api.models import load_model
from nir_nav.backends.native.stream import NativeStream, PackedProgram
from nir_nav.deployment.compilation import quantize_model
from nir_nav.ir.scales import Scales


@pytest.mark.parametrize("precision", ["fixed", "float"])
def test_the_single_neuron_fires_at_the_same_steps_as_in_norse(data, precision):
    model = data / "nir-paper/lif_norse.nir"
    inputs = np.loadtxt(data / "nir-paper/lif_norse.csv", delimiter=",")[:, :1]
    output = nir_nav.run(
        model, inputs, dt=1e-4, dialect="nir", backend="lava-sim", precision=precision
    )
    assert np.flatnonzero(output).tolist() == [460, 510, 710, 760]
    assert nir_nav.verify(model, inputs, dt=1e-4, dialect="nir", precision=precision).passed


def test_the_integer_arithmetic_matches_the_recording_from_the_chip(data):
    inputs, chip_voltages, chip_spikes = np.loadtxt(
        data / "nir-paper/lif_lava_loihi_fixed.csv", delimiter=","
    ).T
    tau = 4096 / 163
    model = create_chain(
        nir.Linear(np.array([[10.0]])),
        n=create_neuron(nir.LIF, 1, tau=tau, r=tau, v_leak=0, v_threshold=25),
        inputs=1,
    )
    scales = Scales(input=[1], thresholds={"n": 25})
    stream = NativeStream(
        PackedProgram(quantize_model(load_model(model, 1).with_metadata(scales=scales)))
    )
    delayed_inputs = np.r_[0, inputs[:-1]]  # the recording is in Lava's time, one step later
    spikes, voltages = np.array(
        [
            (stream.run_chunk(np.array([[x]]))[0, 0], stream.state.voltages[0])
            for x in delayed_inputs
        ]
    ).T
    assert chip_spikes.sum() == 4
    np.testing.assert_array_equal(spikes, chip_spikes)
    np.testing.assert_array_equal(voltages[chip_spikes == 0], chip_voltages[chip_spikes == 0])


@pytest.mark.parametrize("precision", ["fixed", "float"])
@pytest.mark.parametrize(
    ("name", "dt", "shape", "rate"),
    [
        ("braille_noDelay_bias_zero", 1e-4, (300, 12), 0.05),
        ("cnn_sinabs", 1, (60, 2, 34, 34), 0.05),
    ],
)
def test_the_networks_verify_on_lava(data, name, dt, shape, rate, precision):
    inputs = np.random.default_rng(0).random(shape) < rate
    result = nir_nav.verify(
        data / f"nir-paper/{name}.nir", inputs, dt=dt, dialect="nir", precision=precision
    )
    assert result.failures == []
    assert result.different_spikes == 0
