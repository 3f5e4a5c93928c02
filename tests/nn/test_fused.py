"""The fused kernel against cells that are stepped in plain torch, for values and for gradients."""

import norse.torch as snn
import pytest
import torch

from nir_nav.navigation.models.lif import LIFNetwork, LIFSettings
from nir_nav.nn.fused import run_lif_sequence
from nir_nav.nn.quantized import QuantizedLIFCell, set_quantized
from nir_nav.targets.loihi2.formats import LOIHI2_FORMATS

SIZE = 24
DT = 0.02


def step_module(module, inputs):
    state = None
    outputs = []
    for x in inputs:
        output, state = module(x, state)
        outputs.append(output)
    return torch.stack(outputs)


def compute_gradients(output, parameters):
    weights = torch.randn(
        output.shape, generator=torch.Generator().manual_seed(1), dtype=output.dtype
    )
    return torch.autograd.grad((output * weights).sum(), list(parameters))


def create_network(formats=None):
    torch.manual_seed(0)
    settings = {"size": SIZE, "tau_syn": [0.02, 0.06], "tau_mem": [0.04, 0.1, 0.3]}
    layers = [settings, settings | {"direct": True}]
    model = LIFNetwork(LIFSettings(layers=layers, tau_readout=0.2, formats=formats or {}), 6, 2, DT)
    for layer in model.layers:
        torch.nn.init.normal_(layer.feed.offset, 0, 0.3)
    return model.double()


def test_float_kernel_matches_stock_norse():
    torch.manual_seed(0)
    cell = QuantizedLIFCell(
        torch.linspace(0.02, 0.1, SIZE), torch.linspace(0.3, 0.04, SIZE), DT, LOIHI2_FORMATS
    )
    cell.is_quantized = False
    inputs = (torch.randn(50, 3, SIZE, dtype=torch.float64) + 0.4).requires_grad_()
    feedback = torch.nn.Parameter(0.4 * torch.randn(SIZE, SIZE, dtype=torch.float64))
    identity = torch.eye(SIZE, dtype=torch.float64)
    stock_cell = snn.LIFRecurrentCell(
        SIZE, SIZE, cell.p, input_weights=identity, recurrent_weights=feedback, autapses=True, dt=DT
    )
    expected = step_module(stock_cell, inputs)
    spikes = run_lif_sequence([cell], inputs * cell.gain, feedback * cell.gain[:, None])[0]
    assert 0.05 < expected.mean() < 0.5
    assert torch.equal(spikes, expected)
    torch.testing.assert_close(
        compute_gradients(spikes, [inputs, feedback]),
        compute_gradients(expected, [inputs, feedback]),
    )


@pytest.mark.parametrize("formats", [{}, {"threshold_scale": 512}, {"exact_products": False}])
@pytest.mark.parametrize("gain", [1, 30])  # the second wraps currents and saturates voltages
def test_integer_kernel_matches_the_quantized_cells(gain, formats):
    model = create_network(formats)
    inputs = gain * torch.randn(80, 3, 6, dtype=torch.float64)
    output, spikes, _ = model.forward_sequence(inputs)
    assert all(layer.mean() > 0.01 for layer in spikes)
    assert torch.equal(output, step_module(model, inputs))


def test_integer_kernel_matches_the_quantized_cells_gradients():
    model = create_network()
    inputs = torch.randn(60, 3, 6, dtype=torch.float64)
    fused_gradients = compute_gradients(model.forward_sequence(inputs)[0], model.parameters())
    assert all(gradient.any() for gradient in fused_gradients)
    expected = compute_gradients(step_module(model, inputs), model.parameters())
    torch.testing.assert_close(fused_gradients, expected)


def test_float32_training_computes_the_same_integers():
    model = create_network().float()
    inputs = torch.randn(200, 2, 6, dtype=torch.float64)
    assert torch.equal(model.forward_sequence(inputs)[0].double(), step_module(model, inputs))


@pytest.mark.parametrize("is_quantized", [True, False])
def test_state_carries_from_one_chunk_to_the_next(is_quantized):
    model = create_network()
    inputs = torch.randn(60, 2, 6, dtype=torch.float64)
    set_quantized(model, is_quantized)
    first_output, _, state = model.forward_sequence(inputs[:25])
    torch.testing.assert_close(
        torch.cat([first_output, model.forward_sequence(inputs[25:], state)[0]]),
        model.forward_sequence(inputs)[0],
    )
