"""`run(..., record=)`: spikes and membrane voltages, in model units and model time."""

import numpy as np
import pytest
import torch
from graphs import DT, create_noise, create_recurrent_graph
from norse_models import MODELS
from numpy.testing import assert_allclose, assert_array_equal

import nir_nav
from nir_nav.errors import ModelError, NirnavError

BACKENDS = ["torch", "native", "lava-sim"]


def step_norse_cells(module, inputs):
    """Return, by layer, the outputs and the voltages of Norse's state, which are after the
    reset.
    """
    module = module.double().eval()
    state = None
    outputs, voltages = {}, {}
    for name, layer in module.named_children():
        layer.register_forward_hook(
            lambda _, __, output, name=name: outputs.setdefault(name, []).append(output[0])
        )
    with torch.no_grad():
        for step_input in torch.tensor(inputs):
            _, state = module(step_input[None], state)
            for index, layer_state in enumerate(state):
                if layer_state is not None:
                    voltages.setdefault(str(index), []).append(layer_state.v)
    return {
        name: [torch.stack(arrays[name]).flatten(1).numpy() for arrays in (outputs, voltages)]
        for name in voltages
    }


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "name",
    [
        "lif_cells",
        "li_readout_with_a_resting_potential",
        "millivolts_and_another_dt",
        "subtractive_reset",
        "conv2d_with_pooling",
    ],
)
def test_float_voltages_of_a_converted_file_equal_the_modules(name, backend, tmp_path):
    create_module, shape = MODELS[name]
    inputs = create_noise(60, *shape)
    nir_nav.convert(create_module(), tmp_path / "model.nir", input_shape=shape)
    record = nir_nav.run(
        tmp_path / "model.nir", inputs, backend=backend, precision="float", record="spikes,voltages"
    )
    expected = step_norse_cells(create_module(), inputs)
    assert record.voltages.keys() == expected.keys()
    for population, (outputs, voltages) in expected.items():
        [actual] = record.voltages[population]
        has_fired = np.zeros(actual.shape, bool)
        if population in record.spikes:
            assert_array_equal(record.spikes[population][0], outputs)
            has_fired = outputs > 0
            threshold = create_module()[int(population)].p.v_th.item()
            assert has_fired.any()
            assert_array_equal(actual > threshold, has_fired)
        assert_allclose(actual[~has_fired], voltages[~has_fired], rtol=1e-5, atol=1e-6)


def test_fixed_point_voltages_are_identical_on_every_back_end_and_close_to_float():
    inputs = create_noise(40, 4)
    model = nir_nav.convert(create_recurrent_graph(), dt=DT, calibrate=inputs)
    reference, *others = (
        dict(nir_nav.run(model, inputs, backend=backend, record=["voltages"]).voltages)
        for backend in BACKENDS
    )
    for voltages in others:
        np.testing.assert_equal(voltages, reference)
    in_float = nir_nav.run(model, inputs, precision="float", record=["voltages"]).voltages
    assert_allclose(reference["hidden"][:, :3], in_float["hidden"][:, :3], atol=0.03)
    assert abs(in_float["hidden"][:, :3]).max() > 0.5


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_a_run_of_several_chunks_records_every_step(backend):
    inputs = create_noise(4200, 4)
    record = nir_nav.run(
        create_recurrent_graph(), inputs, dt=DT, backend=backend, precision="float",
        record="spikes,voltages",
    )  # fmt: skip
    assert record.voltages["last"].shape == (1, 4200, 5)
    assert_array_equal(record.voltages["last"] > 1, record.spikes["last"])
    assert_array_equal(record.spikes["last"], record.outputs)


def test_the_npz_has_the_arrays_of_the_record(nirnav, tmp_path):
    nir_nav.convert(create_recurrent_graph(), tmp_path / "model.nir", dt=DT)
    np.save(tmp_path / "input.npy", create_noise(50, 4))
    arguments = ["run", "model.nir", "input.npy", "-o", "out.npz"]
    assert nirnav(*arguments, "--record", "Spikes, voltages")[0] == 0
    record = nir_nav.run("model.nir", "input.npy", record=("spikes", "voltages"))
    expected = {"outputs": record.prediction[None], "lengths": [50]}
    for name in ("hidden", "last"):
        expected |= {
            f"spikes/{name}": record.spikes[name],
            f"voltages/{name}": record.voltages[name],
        }
    np.testing.assert_equal(dict(np.load("out.npz")), expected)
    assert nirnav(*arguments)[0] == 0
    assert list(np.load("out.npz")) == ["outputs", "lengths"]


def test_the_npz_of_a_recording_has_the_track_and_integer_spikes(walk, tmp_path):
    record = nir_nav.run("spike-imu", walk, tmp_path / "out.npz", record="spikes,voltages")
    arrays = np.load(tmp_path / "out.npz")
    assert_array_equal(arrays["track/position"], nir_nav.run("spike-imu", walk).position)
    assert max(arrays[f"spikes/{name}"].max() for name in record.spikes) > 1
    for name in record.spikes:
        assert arrays[f"spikes/{name}"].shape == arrays[f"voltages/{name}"].shape


@pytest.mark.parametrize(
    ("out", "record", "message"),
    [
        ("out.npy", "spikes", r"end the name in \.npz"),
        ("out.npz", "currents", "there is no record 'currents'; choose from spikes, voltages"),
    ],
)
def test_an_invalid_request_writes_nothing(out, record, message, tmp_path):
    with pytest.raises(NirnavError, match=message):
        nir_nav.run(
            create_recurrent_graph(), create_noise(5, 4), tmp_path / out, dt=DT, record=record
        )
    assert not list(tmp_path.iterdir())


def test_a_network_that_does_not_spike_has_nothing_to_record(walk):
    with pytest.raises(ModelError, match="does not spike"):
        nir_nav.run("ronin-tcn", walk, record="spikes")
