import nir
import numpy as np
import pytest
import snntorch
import torch
from graphs import create_chain, create_lif
from neurobench.benchmarks import Benchmark
from neurobench.metrics import static, workload
from neurobench.models import SNNTorchModel

import nir_nav
from nir_nav.api.models import load_model
from nir_nav.backends.native.backend import NativeExecutable
from nir_nav.backends.protocol import Probes
from nir_nav.deployment.compilation import quantize_model
from nir_nav.ir import costs

STEP_COUNT = 200


def test_every_count_matches_neurobench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # NeuroBench resets every neuron that snnTorch has registered, those of other tests too.
    monkeypatch.setattr(snntorch.SpikingNeuron, "instances", [])
    torch.manual_seed(0)
    hidden_layer = torch.nn.Linear(5, 12)
    output_layer = torch.nn.Linear(12, 4)
    hidden_layer.weight.data[hidden_layer.weight.abs() < 0.1] = 0
    output_layer.weight.data = 3 * output_layer.weight.abs()
    options = {"beta": 0.5, "reset_mechanism": "zero", "init_hidden": True}
    network = torch.nn.Sequential(
        hidden_layer,
        snntorch.Leaky(**options),
        output_layer,
        snntorch.Leaky(**options, output=True),
    )
    inputs = 3 * torch.randn(1, STEP_COUNT, 5) * (torch.rand(1, STEP_COUNT, 5) < 0.7)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, torch.zeros(1)))
    metrics = [
        [static.ParameterCount, static.Footprint],
        [workload.ActivationSparsity, workload.MembraneUpdates, workload.SynapticOperations],
    ]
    expected = Benchmark(SNNTorchModel(network), loader, [], [], metrics).run(quiet=True)
    expected_operations = expected["SynapticOperations"]

    hidden_node, output_node = (
        nir.Affine(layer.weight.detach().numpy(), layer.bias.detach().numpy())
        for layer in (hidden_layer, output_layer)
    )
    graph = create_chain(
        hidden_node, create_lif(12, tau=2, r=2), output_node, create_lif(4, tau=2, r=2), inputs=5
    )
    model = load_model(nir_nav.convert(graph, dt=1))
    program = model.float_program
    samples = [inputs[0].double().numpy()]
    activity = NativeExecutable(program).run_batch(samples, probes=Probes.STATISTICS).activity
    operations = costs.count_operations(program, activity.event_rates)
    assert activity.sparsity == pytest.approx(expected["ActivationSparsity"])
    assert activity.membrane_updates * STEP_COUNT == pytest.approx(
        expected["MembraneUpdates"], rel=0.01
    )
    assert operations.accumulates * STEP_COUNT == pytest.approx(
        expected_operations["Effective_ACs"]
    )
    assert operations.multiply_accumulates * STEP_COUNT == pytest.approx(
        expected_operations["Effective_MACs"], rel=0.01
    )
    assert operations.dense * STEP_COUNT == expected_operations["Dense"]
    zero_weight_count = int((hidden_layer.weight == 0).sum())
    assert costs.count_parameters(program) == expected["ParameterCount"] - zero_weight_count
    # NeuroBench stores each weight and bias in 4 bytes; the chip, a weight in 1 and a bias in 2.
    quantized = quantize_model(model, samples)
    assert expected["Footprint"] >= 4 * expected["ParameterCount"]
    assert len(quantized.projections) == 2
    assert (
        costs.compute_footprint(quantized) == expected["ParameterCount"] + np.sum([12, 4]) + 2 * 6
    )
