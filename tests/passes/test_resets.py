"""A subtractive reset is restored from its NIR nodes, and runs on the chip's stock LIF."""

from pathlib import Path

import norse.torch as snn
import numpy as np
import pytest
import torch
from graphs import create_noise
from norse.torch.functional.reset import reset_subtract
from norse_models import create_linear
from numpy.testing import assert_array_equal

import nir_nav

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


def create_recurrent_module(tau_mem_inv=100.0):
    torch.manual_seed(0)
    parameters = snn.LIFBoxParameters(torch.tensor(tau_mem_inv), reset_method=reset_subtract)
    recurrent_layer = snn.RecurrentSequential(
        create_linear(12, 12, mean=0.3), snn.LIFBoxCell(parameters)
    )
    return snn.SequentialState(
        create_linear(5, 12), recurrent_layer, create_linear(12, 4), snn.LIFBoxCell(parameters)
    )


def test_the_nodes_of_a_subtractive_reset_become_one_population():
    program = nir_nav.convert(create_recurrent_module()).program
    assert [population.neuron.rule.reset_mode for population in program.populations] == [
        "subtract"
    ] * 2
    assert [p.source for p in program.projections_by_target["3"]] == [program.populations[0].name]


def test_a_recurrent_network_is_on_the_chip_and_verifies_on_lava():
    result = nir_nav.verify(create_recurrent_module(), create_noise(200, 5), backend="lava-sim")
    assert [link.status for link in result.links] == ["passed"] * 4, result.verdict
    assert all(0.02 < population.firing_rate < 0.9 for population in result.populations)
    deployment = nir_nav.inspect(create_recurrent_module(), input=create_noise(200, 5)).deployment
    assert [population.placement for population in deployment.populations] == ["chip", "chip"]


def test_a_time_constant_too_long_for_the_current_register_still_verifies():
    module = snn.SequentialState(*list(create_recurrent_module(tau_mem_inv=2.0))[:2])
    result = nir_nav.verify(module, create_noise(1500, 5) * 8, backend="native")
    assert result.passed, result.verdict


@pytest.mark.parametrize("has_scales", [True, False])
def test_a_version_1_file_with_a_subtractive_reset_and_convolutions_keeps_its_output(has_scales):
    arrays = np.load(STORED_DIRECTORY / "version-1-convolutions.npz")
    model = nir_nav.Deployable.read(STORED_DIRECTORY / "version-1-convolutions.nir")
    if not has_scales:  # they were calibrated on the same input
        model = model.with_metadata(scales=None)
    assert arrays["outputs"].any()
    assert_array_equal(nir_nav.run(model, arrays["inputs"]), arrays["outputs"])
    assert nir_nav.verify(nir_nav.to_norse(model), arrays["inputs"], deployed=model).passed
