import nir
import numpy as np
import pytest
import torch
from graphs import assert_same_traces, run_backends

import nir_nav
from nir_nav.api.models import get_navigator, load_model
from nir_nav.ir.gates import FIXED_POINT_ONE, PORT_COUNTS, Gate, GatedNeurons
from nir_nav.navigation.models.motion_symmetry import create_motion_action
from nir_nav.navigation.models.spike_imu import SpikeIMU, SpikeIMUSettings
from nir_nav.navigation.models.tcn import TCN, TCNSettings
from nir_nav.nn.gated import GatedCell, fire_integer_spikes
from nir_nav.nn.symmetry import WeightTying

INPUTS = 2 * np.random.default_rng(0).normal(size=(50, 6))


def create_network(**changes):
    torch.manual_seed(0)
    model = SpikeIMU(SpikeIMUSettings(local=8, features=8, hidden=(8, 8), **changes), 6, 2, 0.02)
    for layer in model.layers:
        layer.feed.weight.data *= 3
    return model


def test_integer_firing_rounds_and_clips():
    spikes = fire_integer_spikes(torch.tensor([-3, 0.4, 0.6, 2.49, 3.7, 9]), 4).numpy()
    assert spikes.tolist() == [0, 0, 1, 2, 4, 4]


def test_the_lstm_cell_matches_torch():
    torch.manual_seed(0)
    reference = torch.nn.LSTMCell(3, 5)
    cell = GatedCell(Gate("lstm"), 1)
    reference_state = None
    state = None
    hidden = torch.zeros(2, 5)
    for x in torch.randn(10, 2, 3):
        reference_state = reference(x, reference_state)
        gates = x @ reference.weight_ih.T + reference.bias_ih
        hidden, state = cell(gates + hidden @ reference.weight_hh.T + reference.bias_hh, state)
    torch.testing.assert_close(hidden, reference_state[0])


def test_the_dynamic_neuron_implements_equations_3_and_4():
    cell = GatedCell(Gate("dsn", 4, 2.0), 1)
    state = None
    voltage = 0.0
    for leak, x in [(0.3, 5.0), (-1.0, 2.0), (2.0, -1.0)]:
        spikes, state = cell(torch.tensor([[leak, x]]), state)
        alpha = (1 / (1 + np.exp(-leak))) ** 0.5
        voltage = alpha * voltage + (1 - alpha) * x
        assert (state.v.item(), spikes.item()) == pytest.approx((voltage, round(voltage)))


@pytest.mark.parametrize(
    "gate", [Gate("relu"), Gate("blend"), Gate("lstm"), Gate("dsn", 4, 2.0), Gate("ds-lstm", 4)]
)
def test_fixed_point_neurons_approximate_float_neurons(gate):
    quantized = GatedNeurons(gate, is_quantized=True)
    reference = GatedNeurons(gate, is_quantized=False)
    for x in np.random.default_rng(0).normal(0, 2, (100, 20 * PORT_COUNTS[gate.kind])):
        actual = quantized.advance_step(np.rint(x * FIXED_POINT_ONE))
        expected = reference.advance_step(x)
        if gate.levels:
            actual = quantized.voltage
            expected = reference.voltage
        np.testing.assert_allclose(actual / FIXED_POINT_ONE, expected, atol=0.02)


@pytest.mark.parametrize(
    "changes", [{}, {"levels": 1, "dynamic": False, "encoder": "conv", "sharpness": 2}]
)
@pytest.mark.parametrize("precision", ["fixed", "float"])
def test_every_back_end_gives_the_same_integer_spikes(changes, precision):
    traces = run_backends(
        create_network(**changes), INPUTS, ["torch", "native", "lava-sim"], precision, dt=None
    )
    assert len(traces["native"].spikes) == 3
    assert_same_traces(traces, 0 if precision == "fixed" else 1e-9)


def test_a_changed_gate_is_reported_with_both_voltages():
    changed = create_network()
    changed.layers[1].gain.data[5] *= 2
    result = nir_nav.verify(create_network(), INPUTS, deployed=changed)
    difference = result.populations[-1].first_difference
    assert difference.neuron == 5
    assert difference.deployed_voltage == pytest.approx(2 * difference.reference_voltage, abs=0.01)


def test_nirnav_reads_the_file_and_the_nir_library_rejects_it(tmp_path):
    nir_nav.convert(create_network(), tmp_path / "model.nir")
    with pytest.raises(AssertionError):
        nir.read(tmp_path / "model.nir")
    assert nir_nav.verify(
        tmp_path / "model.nir", INPUTS, precision="float", backend="native"
    ).passed
    placements = {
        population.name: population.placement
        for population in nir_nav.inspect(tmp_path / "model.nir").deployment.populations
    }
    assert {name for name, placement in placements.items() if placement == "chip"} == {"output"}


@pytest.mark.parametrize(("gain", "levels"), [(1.0, {0, 1}), (5.0, {0, 1, 2, 3, 4})])
def test_a_ds_lstm_reaches_every_level_only_with_a_gain(gain, levels):
    cell = GatedCell(Gate("ds-lstm", 4), 0.02)
    state = None
    outputs = []
    for ports in torch.randn(200, 1, 5 * 20, generator=torch.Generator().manual_seed(0)):
        spikes, state = cell(torch.cat([3 * ports, torch.full((1, 20), gain)], dim=-1), state)
        outputs.append(spikes)
    assert set(torch.stack(outputs).flatten().tolist()) == levels


def list_spike_levels(recording):
    features = get_navigator(load_model("spike-imu")).compute_frames(recording)[0].features[:]
    rasters = run_backends("spike-imu", features, ["native"], dt=None)["native"].spikes.values()
    return [set(raster.unpack_spikes().flat) for raster in rasters]


def test_the_trained_model_fires_graded_spikes_in_every_layer(walk):
    assert all(levels >= {0, 1, 2, 3} for levels in list_spike_levels(walk))


def test_on_a_real_walk_every_layer_fires_every_level(data):
    recording = nir_nav.read_recording(data / "walks/loops/oxiod-large-scale-floor1-1.csv.gz")
    assert list_spike_levels(recording) == [{0, 1, 2, 3, 4}] * 3


def test_the_tcn_has_the_parameter_count_of_ronin_and_is_causal_in_chunks():
    model = TCN(TCNSettings(), 6, 2, 0.02).eval()
    x = torch.randn(300, 1, 6)
    assert sum(parameter.numel() for parameter in model.parameters()) == 540_488
    first_output, _, state = model.forward_sequence(x[:40])
    torch.testing.assert_close(
        torch.cat([first_output, model.forward_sequence(x[40:], state)[0]]),
        model.forward_sequence(x)[0],
    )


@pytest.mark.parametrize(
    "model", [create_network(), TCN(TCNSettings(channels=(8, 12)), 6, 2, 0.02)]
)
def test_tied_weights_make_the_output_mirror_with_the_input(model):
    WeightTying(model.iterate_ties(create_motion_action(6))).initialize_weights()
    x = torch.tensor(INPUTS)[:, None]
    model = model.double().eval()
    output = model.forward_sequence(x)[0]
    mirrored = model.forward_sequence(x * torch.tensor([1, -1, 1, -1, 1, -1]))[0]
    assert output.any()
    torch.testing.assert_close(mirrored, output * torch.tensor([1, -1]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("changes", [{}, {"sharpness": 2.0}, {"levels": 1, "dynamic": False}])
def test_training_kernel_matches_the_stepped_cells_values_and_gradients(changes):
    torch.manual_seed(0)
    settings = SpikeIMUSettings(local=8, features=12, hidden=(20, 9), **changes)
    model = SpikeIMU(settings, 6, 2, 0.02)
    x = 3 * torch.randn(2, 30, 3, 6)
    for layer in model.layers:
        layer.gain.data *= 4  # so that untrained layers fire

    def run_second_chunk(is_training):
        model.train(is_training)
        with torch.no_grad():
            state = model.forward_sequence(x[0])[2]
        output, spikes, _ = model.forward_sequence(x[1], state)
        loss = (output * x[0, ..., :2]).sum()
        return spikes, output, torch.autograd.grad(loss, list(model.parameters()))

    fused = run_second_chunk(True)
    stepped = run_second_chunk(False)
    fused_spikes, _, fused_gradients = fused
    stepped_spikes, _, _ = stepped
    assert "Fused" in fused_spikes[0].grad_fn.name()
    assert "Fused" not in stepped_spikes[0].grad_fn.name()
    assert all(layer.any() for layer in fused_spikes)
    assert all(gradient.any() for gradient in fused_gradients)
    torch.testing.assert_close(fused, stepped, rtol=1e-3, atol=1e-4)
