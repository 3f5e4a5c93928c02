"""Max pooling and relu of spikes, reshaping to an image, and Norse's convolutional models."""

import nir
import norse.torch as snn
import pytest
import torch
from graphs import create_noise
from module_checks import assert_graph_output, assert_verified, call_per_step, to_batch
from norse_models import amplify_weights, create_linear
from torch import nn

import nir_nav
from nir_nav.errors import ModelError
from nir_nav.frontends.torch import assembly


def create_conv_net(model_type, gain):
    torch.manual_seed(0)
    module = model_type(feature_size=16)
    with torch.no_grad():
        for layer in (module.conv1, module.fc1):
            layer.weight.mul_(gain)
    return module


def test_convnet4_passes_the_default_verification(tmp_path):
    module = create_conv_net(snn.ConvNet4, 3)
    inputs = create_noise(24, 1, 16, 16)
    assert_graph_output(module, inputs, module(to_batch(inputs))).write(tmp_path / "model.nir")
    nir.read(tmp_path / "model.nir")  # runs NIR's type check
    result = assert_verified(module, inputs)
    assert len(result.populations) == 5


def test_a_silent_convolutional_model_fails_for_its_silence():
    module = create_conv_net(snn.ConvNet, 1)
    result = nir_nav.verify(module, 0.01 * create_noise(12, 1, 16, 16), backend="native")
    assert not result.passed
    assert "give an input that drives it" in result.verdict


@pytest.mark.parametrize(
    ("pooling", "shape"),
    [
        (nn.MaxPool2d(2), (2, 5, 4)),
        (nn.MaxPool2d((3, 2), (2, 1), padding=1), (2, 5, 4)),
        (nn.AdaptiveMaxPool2d((None, 2)), (2, 5, 4)),
        (nn.MaxPool1d(3, 2, padding=1), (2, 9)),
        (nn.AdaptiveMaxPool1d(3), (2, 9)),
    ],
)
def test_max_pooling_and_relu_of_spikes(pooling, shape):
    module = snn.SequentialState(snn.LIFCell(), nn.ReLU(inplace=True), pooling, snn.LICell())
    inputs = create_noise(40, *shape)
    assert_graph_output(module, inputs, call_per_step(module, inputs))
    assert_verified(module, inputs, backend="native")


@pytest.mark.parametrize(
    "layers",
    [
        [snn.Lift(nn.MaxPool2d(2)), snn.Lift(nn.MaxPool2d(2))],
        [nn.Flatten(0, 1), nn.MaxPool2d(2), nn.Unflatten(0, (-1, 1))],
    ],
)
def test_max_pooling_of_a_whole_sequence(layers):
    module = snn.SequentialState(snn.LIF(), *layers)
    inputs = 0.4 * create_noise(40, 2, 4, 4)
    assert_graph_output(module, inputs, module(to_batch(inputs))[0])
    assert_verified(module, inputs, backend="native")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([nn.MaxPool2d(2)], "layer '0' is a max pooling of values that are not spikes"),
        ([snn.LICell(), nn.MaxPool2d(2)], "layer '1' is a max pooling of values that are not"),
        ([snn.LIFCell(), nn.AvgPool2d(2), nn.MaxPool2d(2)], "layer '2' is a max pooling of"),
        ([snn.LIFCell(), nn.MaxPool2d(3, ceil_mode=True)], "layer '1' uses ceil_mode=True"),
        ([snn.LIFCell(), nn.AdaptiveMaxPool2d(3)], "layer '1' uses output_size 3"),
        ([snn.LICell(), nn.ReLU()], "`relu` in layer '1'"),
        ([snn.LIFCell(), nn.Conv2d(1, 1, 1), nn.ReLU()], "`relu` in layer '2'"),
    ],
)
def test_max_pooling_and_relu_of_other_values_are_refused(layers, message):
    with pytest.raises(ModelError, match=message):
        nir_nav.convert(snn.SequentialState(*layers, snn.LIFCell()), input_shape=[1, 4, 4])


@pytest.mark.parametrize("is_unrolled", [True, False])
def test_a_vector_is_reshaped_to_an_image(is_unrolled, tmp_path, monkeypatch):
    if not is_unrolled:
        monkeypatch.setattr(assembly, "MAX_UNROLLED_WEIGHTS", 0)
    torch.manual_seed(0)
    module = snn.SequentialState(
        create_linear(5, 50),
        snn.LIFCell(),
        nn.Unflatten(1, (2, 5, 5)),
        amplify_weights(nn.Conv2d(2, 3, 2), 0.3),
        snn.LIFCell(),
        nn.MaxPool2d(2),
    )
    inputs = create_noise(40, 5)
    path = tmp_path / "model.nir"
    assert_graph_output(module, inputs, call_per_step(module, inputs)).write(path)
    graph = nir.read(path, type_check=is_unrolled)
    assert isinstance(graph.nodes["3"], nir.Affine if is_unrolled else nir.Conv2d)
    assert_verified(module, inputs, backend="native", deployed=path)
