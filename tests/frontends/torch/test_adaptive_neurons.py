"""Norse's refractory and adaptive neurons, and nirnav's own discrete cell inside a module."""

import norse.torch as snn
import numpy as np
import pytest
import torch
from graphs import create_noise
from module_checks import (
    assert_graph_output,
    assert_verified,
    call_per_step,
    record_graph,
    to_batch,
)
from norse_models import MODELS, create_linear

import nir_nav
from nir_nav.errors import ModelError

INPUTS = create_noise(80, 5)
VOLTAGES = {"v_leak": -0.4, "v_th": 0.7, "v_reset": -0.2}


def create_parameters(kind):
    voltages = {key: torch.tensor(value) for key, value in VOLTAGES.items()}
    if kind == "LSNN":
        return snn.LSNNParameters(
            tau_adapt_inv=torch.tensor(40.0), beta=torch.tensor(0.6), **voltages
        )
    return snn.LIFRefracParameters(snn.LIFParameters(**voltages), torch.tensor(2.5))


def create_module(class_name, **options):
    torch.manual_seed(0)
    cell_type = getattr(snn, class_name)
    if "Recurrent" not in class_name:
        return snn.SequentialState(create_linear(5, 8), cell_type(**options))
    return snn.SequentialState(create_linear(5, 6), cell_type(6, 8, **options))


@pytest.mark.parametrize(
    "class_name",
    [
        *(f"LSNN{form}" for form in ("", "Cell", "Recurrent", "RecurrentCell")),
        *(f"LIFRefrac{form}" for form in ("Cell", "Recurrent", "RecurrentCell")),
    ],
)
def test_the_graph_fires_as_the_module_does(class_name):
    module = create_module(class_name, p=create_parameters(class_name[:4]))
    is_cell = class_name.endswith("Cell")
    expected = call_per_step(module, INPUTS) if is_cell else module(to_batch(INPUTS))[0]
    assert_graph_output(module, INPUTS, expected)
    if is_cell:
        assert_verified(module, INPUTS, backend="native")


def test_a_default_lsnn_passes_the_default_verification_on_the_host():
    result = assert_verified(create_module("LSNN"), INPUTS)
    assert {population.name: population.placement for population in result.populations} == {
        "1": "host"
    }


@pytest.mark.parametrize("kind", ["LSNN", "LIFRefrac"])
def test_recorded_voltages_are_those_of_the_module(kind):
    module = create_module(f"{kind}Cell", p=create_parameters(kind[:4]))
    record = record_graph(nir_nav.convert(module), INPUTS)
    state = None
    voltages = []
    for x in to_batch(INPUTS):
        _, state = module(x, state)
        voltages.append(getattr(state[1], "lif", state[1]).v[0].detach().numpy())
    is_silent = record.spikes["1"][0] == 0  # elsewhere the module has only the reset voltage
    assert 0 < is_silent.mean() < 1
    np.testing.assert_allclose(
        record.voltages["1"][0][is_silent], np.array(voltages)[is_silent], atol=1e-4
    )


def test_a_refractory_period_per_neuron_is_refused():
    parameters = snn.LIFRefracParameters(rho_reset=torch.arange(1.0, 9.0))
    with pytest.raises(ModelError, match="layer '1': rho_reset ranges from 1 to 8"):
        nir_nav.convert(create_module("LIFRefracCell", p=parameters))


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, state=None):
        return self.inner(1.5 * x, state)


@pytest.mark.parametrize(
    "name", ["LSNNRecurrentCell", "LIFRefracCell", "subtractive_reset", "conv2d_with_pooling"]
)
def test_a_wrapper_around_a_rebuilt_graph_is_exported(name):
    create_source, shape = MODELS.get(name, (lambda: create_module(name), (5,)))
    inputs = create_noise(60, *shape)
    module = Wrapper(nir_nav.to_norse(nir_nav.convert(create_source(), input_shape=shape)))
    assert_graph_output(module, inputs, call_per_step(module, inputs))
