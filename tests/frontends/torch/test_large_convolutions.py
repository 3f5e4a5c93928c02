"""Convolutional networks convert without storing or unrolling a weight per position."""

import nir
import norse.torch as snn
import numpy as np
import pytest
import torch
from graphs import create_noise
from norse_models import amplify_weights, randomize_batch_norm
from torch import nn
from torch.nn import functional

import nir_nav
from nir_nav.errors import ModelError
from nir_nav.frontends.torch import chunked_convolution, operations
from nir_nav.ir.convolution import Convolution

INPUT_SHAPE = (2, 48, 48)


def create_pooled_network():
    return snn.SequentialState(
        *(nn.Conv2d(2, 8, 3, padding=1), snn.LIFCell(), nn.AvgPool2d(2)),
        *(nn.Conv2d(8, 8, 3, padding=1), snn.LIFCell(), nn.AvgPool2d(4)),
        *(nn.Flatten(), snn.LILinearCell(8 * 6 * 6, 3)),
    )


def create_batch_norm_network():
    return snn.SequentialState(
        *(nn.Conv2d(2, 12, 3, padding=1), randomize_batch_norm(nn.BatchNorm2d(12)), snn.LIFCell()),
        *(nn.Conv2d(12, 4, 3, 4), randomize_batch_norm(nn.BatchNorm2d(4)), snn.LIFCell()),
    )


def create_strided_depthwise_network():
    return snn.SequentialState(
        *(nn.Conv2d(2, 8, 5, 2, 2, bias=False), snn.LIFCell()),
        *(nn.Conv2d(8, 8, 3, 2, 1, groups=8, bias=False), nn.Conv2d(8, 4, 1), snn.LIFCell()),
    )


def create_lifted_network():
    return snn.SequentialState(
        *(snn.Lift(nn.Conv2d(2, 4, 3, padding=1)), snn.LIF()),
        *(snn.Lift(nn.Conv2d(4, 4, 3, 2)), snn.LIF()),
    )


class TimeAsBatchNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = nn.ModuleList([nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(4, 4, 3)])
        self.populations = nn.ModuleList([snn.LIF(), snn.LIF()])

    def forward(self, x):
        for index, convolution in enumerate(self.convolutions):
            currents = convolution(functional.avg_pool2d(x.flatten(0, 1), 2 + index))
            x, _ = self.populations[index](currents.unflatten(0, x.shape[:2]))
        return x


@pytest.mark.parametrize(
    "create_module",
    [
        create_pooled_network,
        create_batch_norm_network,
        create_strided_depthwise_network,
        create_lifted_network,
        TimeAsBatchNetwork,
    ],
)
def test_convolutions_remain_convolutions(create_module):
    torch.manual_seed(0)
    deployable = nir_nav.convert(create_module(), input_shape=INPUT_SHAPE)
    program = deployable.program
    assert len(program.spiking_populations) == 2
    for population in program.spiking_populations:
        [projection] = program.projections_by_target[population.name]
        assert isinstance(projection.weights, Convolution)
    weight_counts = [
        np.size(getattr(node, "weight", 0)) for node in deployable.graph.nodes.values()
    ]
    assert sum(weight_counts) < 100_000


@pytest.mark.parametrize(
    ("input_shape", "convolution_type", "batch_norm_type"),
    [((2, 9), nn.Conv1d, nn.BatchNorm1d), ((2, 5, 6), nn.Conv2d, nn.BatchNorm2d)],
)
def test_a_large_batch_norm_is_an_equivalent_pointwise_convolution(
    input_shape, convolution_type, batch_norm_type, monkeypatch, tmp_path
):
    monkeypatch.setattr(operations, "MAX_ELEMENTWISE_WEIGHTS", 0)
    torch.manual_seed(0)
    module = snn.SequentialState(
        randomize_batch_norm(batch_norm_type(2)),
        amplify_weights(convolution_type(2, 3, 3, padding=1)),
        randomize_batch_norm(batch_norm_type(3)),
        snn.LICell(snn.LIParameters(v_leak=torch.tensor(-0.25))),
    ).eval()
    path = tmp_path / "model.nir"
    nir_nav.convert(module, path, input_shape=input_shape)
    assert not any(isinstance(node, nir.Affine) for node in nir.read(path).nodes.values())
    inputs = create_noise(20, *input_shape)
    state = None
    expected = []
    for x in torch.tensor(inputs, dtype=torch.float32):
        y, state = module(x.reshape(1, *input_shape), state)
        expected.append(y.detach().numpy().ravel())
    np.testing.assert_allclose(nir_nav.run(path, inputs, precision="float"), expected, atol=1e-4)


def test_an_offset_that_varies_within_a_channel_remains_an_affine_node(monkeypatch):
    monkeypatch.setattr(operations, "MAX_ELEMENTWISE_WEIGHTS", 0)
    offset = np.arange(24.0).reshape(2, 3, 4)
    node = operations.create_elementwise_affine(np.ones_like(offset), offset)
    assert isinstance(node, nir.Affine)
    np.testing.assert_array_equal(node.bias, offset)


@pytest.mark.parametrize("shape", [(7, 2, 9), (2, 60), (7, 2, 3, 3), (3, 2, 8, 8), (2, 8, 8)])
def test_a_chunked_convolution_equals_the_whole_one(shape, monkeypatch):
    monkeypatch.setattr(chunked_convolution, "MAX_CHUNK_VALUES", 40)
    torch.manual_seed(0)
    is_2d = len(shape) == 4 or shape == (2, 8, 8)
    layer = (nn.Conv2d if is_2d else nn.Conv1d)(2, 3, 2).double().requires_grad_(False)
    x = torch.randn(shape, dtype=torch.float64)
    with chunked_convolution.ChunkedConvolutionMode():
        actual = layer(x)
    torch.testing.assert_close(actual, layer(x), rtol=0, atol=1e-12)


def test_one_voltage_that_differs_in_the_last_probe_step_is_detected():
    class Faulty(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(2, 4, 3)
            self.lif = snn.LIFCell()

        def forward(self, x, state=None):
            step, cell_state = state or (0, None)
            error = torch.zeros(4, 46, 46)
            error[-1, -1, -1] = 1e-3 * (step == 63)
            z, cell_state = self.lif(self.conv(x) + error, cell_state)
            return z, (step + 1, cell_state)

    with pytest.raises(ModelError, match=r"layer 'lif' differs .* at step 63 "):
        nir_nav.convert(Faulty(), input_shape=INPUT_SHAPE)


def test_a_long_delay_in_a_lifted_callable_is_rejected():
    class DelayedCopy:
        def __init__(self):
            self.history = []

        def forward(self, x):
            self.history.append(x)
            return x + self.history[-101] if len(self.history) > 100 else x

        __call__ = forward

    with pytest.raises(ModelError, match="delay of about 100 steps"):
        nir_nav.convert(snn.SequentialState(snn.Lift(DelayedCopy()), snn.LI()), input_shape=[2])
