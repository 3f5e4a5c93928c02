import nir
import norse.torch as snn
import numpy as np
import pytest
import torch
from graphs import assert_same_traces, create_noise, run_backends
from norse.torch.functional.lif_box import LIFBoxParameters
from norse_models import MODELS

import nir_nav

STEP_COUNT = 60


@pytest.mark.parametrize("name", MODELS)
def test_module_file_and_lava_produce_the_same_spikes(name, tmp_path):
    create_module, shape = MODELS[name]
    inputs = create_noise(STEP_COUNT, *shape)
    path = tmp_path / "model.nir"
    nir_nav.convert(create_module(), path, input_shape=shape)
    nir.read(path)  # runs NIR's type check
    module_traces = run_backends(create_module(), inputs, ["torch"], "float", dt=None)
    assert_same_traces(
        {"module": module_traces["torch"]}
        | run_backends(path, inputs, ["torch", "lava-sim"], "float", dt=None),
        1e-9,
    )


@pytest.mark.parametrize("name", MODELS)
def test_fixed_point_is_exact_for_any_module(name):
    create_module, shape = MODELS[name]
    assert_same_traces(
        run_backends(
            create_module(), create_noise(STEP_COUNT, *shape), ["torch", "native"], dt=None
        )
    )


@pytest.mark.parametrize("name", ["lif_box_and_li_box", "recurrent_cell", "Skip", "batch_norm_1d"])
def test_the_graph_matches_the_unmodified_float32_module(name):
    create_module, shape = MODELS[name]
    module = create_module().eval()
    inputs = create_noise(STEP_COUNT, *shape)
    state = None
    expected = []
    for x in torch.tensor(inputs, dtype=torch.float32):
        y, state = module(x[None], state)
        expected.append(y[0].detach().numpy())
    assert np.any(expected)
    np.testing.assert_allclose(nir_nav.run(module, inputs, precision="float"), expected, atol=1e-4)


def test_the_input_size_is_inferred_from_the_layers():
    assert nir_nav.convert(MODELS["LoopOverTime"][0]()).program.input_size == 5


def test_conversion_does_not_modify_the_module():
    module = MODELS["StateInAttributes"][0]()
    nir_nav.convert(module)
    assert module.training
    assert module.state1 is None
    assert module.a.weight.dtype == torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("tau_mem_inv", [49.0, 98.0, 103.0, 107.0, 161.0, 187.0])
def test_a_voltage_that_lands_on_its_threshold_does_not_fail_the_export(tau_mem_inv):
    """One spike adds exactly the threshold, so the rounding of 1 / tau decides the next spike."""
    weights = torch.nn.Linear(2, 2, bias=False).double()
    weights.weight.data = torch.eye(2, dtype=torch.float64) / (1e-3 * tau_mem_inv)
    parameters = LIFBoxParameters(tau_mem_inv=torch.tensor(tau_mem_inv))
    module = snn.SequentialState(snn.LIFCell(), weights, snn.LIFBoxCell(parameters))
    assert len(nir_nav.convert(module).program.spiking_populations) == 2
