"""Quantization-aware networks train in formats in which the chip rounds no product."""

import numpy as np
import pytest
import torch

import nir_nav
from nir_nav.api.models import load_model
from nir_nav.errors import ModelError
from nir_nav.ir.program import INPUT
from nir_nav.navigation.models.l2mu import L2MU, L2MUSettings
from nir_nav.navigation.models.lif import LIFNetwork, LIFSettings
from nir_nav.nn.number_formats import NumberFormats
from nir_nav.nn.quantized import QuantizedLinear
from nir_nav.targets.loihi2.formats import LOIHI2_FORMATS

DT = 0.02
INPUTS = np.random.default_rng(0).normal(size=(300, 3))


def create_lif(tau=0.08, tau_readout=0.1, **formats):
    torch.manual_seed(0)
    layer = {"size": 24, "tau_syn": [tau], "tau_mem": [tau], "direct": True}
    settings = LIFSettings(layers=[layer, layer], tau_readout=tau_readout, formats=formats)
    return LIFNetwork(settings, 3, 2, DT)


def create_l2mu(encoder=None, threshold=1.0, **formats):
    torch.manual_seed(0)
    neurons = {"tau_syn": 0.02, "tau_mem": 0.06, "threshold": threshold}
    sizes = {"channels": 6, "order": 3, "theta": 5, "hidden": 14, "tau_readout": 0.1}
    settings = L2MUSettings(
        encoder=encoder, neurons=neurons, memory=neurons, formats=formats, **sizes
    )
    return L2MU(settings, 3, 2, DT)


NETWORK_FACTORIES = {
    "lif": create_lif,
    "slow lif": lambda: create_lif(tau=0.5),
    "read-out without memory": lambda: create_lif(tau_readout=DT),
    "small threshold scale": lambda: create_lif(tau=0.5, threshold_scale=1024),
    "l2mu": create_l2mu,
    "l2mu with an encoder": lambda: create_l2mu(encoder=(4, 12, 12)),
    "l2mu with a high threshold": lambda: create_l2mu(threshold=3.0),
}


@pytest.mark.parametrize("name", NETWORK_FACTORIES)
def test_a_new_network_fires_the_same_spikes_under_the_chips_rounding(name):
    result = nir_nav.verify(NETWORK_FACTORIES[name](), INPUTS, backend="native")
    assert result.failures == []
    assert any(population.firing_rate > 0.005 for population in result.populations)
    assert {population.placement for population in result.populations} == {"chip"}
    assert result.silicon.different_spikes == 0
    assert result.silicon.output_bound < 0.005


def test_the_chips_rounding_changes_spikes_without_exact_products():
    result = nir_nav.verify(create_lif(exact_products=False), INPUTS, backend="native")
    assert result.silicon.different_spikes > 0


@pytest.mark.parametrize("tau", [0.04, 0.08, 0.5])
def test_conversion_keeps_the_trained_integer_input_weights(tau):
    network = create_lif(tau=tau)
    model = load_model(network)
    program = model.target.quantize_program(model.float_program, model.scales)
    projections = [projection for projection in program.projections if projection.source == INPUT]
    layers = (network.layers[0].feed, network.layers[1].direct)
    for projection, layer in zip(projections, layers, strict=True):
        assert projection.exponent >= LOIHI2_FORMATS.min_exact_exponent
        np.testing.assert_array_equal(
            projection.weights.toarray() * 2.0**projection.exponent,
            layer.compute_registers()[0].detach(),
        )


@pytest.mark.parametrize("create_network", [create_lif, create_l2mu])
@pytest.mark.parametrize("formats", [{}, {"threshold_scale": 1024}, {"input_scale": 8}])
def test_parameters_mean_the_same_in_every_format_up_to_rounding(create_network, formats):
    original = create_network(exact_products=False)
    changed = create_network(**formats)
    changed.load_state_dict(original.state_dict())
    for before, after in zip(original.modules(), changed.modules(), strict=True):
        if isinstance(before, QuantizedLinear):
            expected = before.compute_affine()[0]
            error = after.compute_affine()[0] - expected
            assert error.norm() < 0.2 * expected.norm()


def test_a_scale_that_is_not_a_power_of_two_is_refused():
    with pytest.raises(ModelError, match=r"input_scale: .*48 is not a power of two; use 32 or 64"):
        NumberFormats.parse_mapping({"input_scale": 48}, "recipe.toml")
