"""Modules of snnTorch's neurons, against the unmodified module."""

import sys

import nir
import numpy as np
import pytest
import snntorch as snn
import torch
from graphs import create_noise
from module_checks import (
    assert_graph_output,
    assert_verified,
    run_graph,
    shorten_delay_check,
    to_batch,
)
from norse.torch import LIFCell
from norse_models import amplify_weights, create_linear
from snntorch import surrogate, utils
from torch import nn

import nir_nav
from nir_nav.errors import ModelError
from nir_nav.frontends.nir.nodes import NirnavLIF
from nir_nav.frontends.torch import exporter

INPUTS = create_noise(50, 5)
STATE_COUNTS = {"Leaky": 1, "Synaptic": 2, "RLeaky": 2, "RSynaptic": 3}


@pytest.fixture(autouse=True)
def prepare_export(monkeypatch):
    shorten_delay_check(monkeypatch)
    torch.manual_seed(0)


def create_neuron(kind, **options):
    options = {"beta": 0.85} | options
    if "Synaptic" in kind:
        options.setdefault("alpha", 0.6)
    if kind.startswith("R") and options.get("all_to_all", True):
        options["linear_features"] = 8
    return getattr(snn, kind)(**options)


def call_with_hidden_state(module, inputs):
    utils.reset(module)
    results = [module(x) for x in to_batch(inputs)]
    return torch.stack([item[0] if isinstance(item, tuple) else item for item in results])


class LoopOverTime(nn.Module):
    """Passes the state explicitly, and returns the stacked spikes and voltages."""

    def __init__(self, neuron):
        super().__init__()
        self.linear = create_linear(5, 8, mean=0.2)
        self.neuron = neuron

    def forward(self, x):
        keys = STATE_COUNTS[type(self.neuron).__name__]
        state = [torch.zeros(x.shape[1], 8) for _ in range(keys)]
        spikes = []
        voltages = []
        for step in x:
            result = self.neuron(self.linear(step), *state)
            state = result[-keys:]
            spikes.append(result[0])
            voltages.append(result[-1])
        return torch.stack(spikes), torch.stack(voltages)


class VoltageOutput(LoopOverTime):
    def forward(self, x):
        return super().forward(x)[1]


@pytest.mark.parametrize("reset_delay", [True, False])
@pytest.mark.parametrize("mechanism", ["subtract", "zero", "none"])
@pytest.mark.parametrize("kind", STATE_COUNTS)
def test_every_reset_fires_as_in_snntorch(kind, mechanism, reset_delay):
    module = LoopOverTime(create_neuron(kind, reset_mechanism=mechanism, reset_delay=reset_delay))
    assert_graph_output(module, INPUTS, module(to_batch(INPUTS))[0])


@pytest.mark.parametrize("kind", STATE_COUNTS)
def test_a_default_neuron_has_standard_nodes_and_is_verified(kind, tmp_path):
    module = nn.Sequential(create_linear(5, 8, mean=0.2), create_neuron(kind, init_hidden=True))
    deployable = assert_graph_output(module, INPUTS, call_with_hidden_state(module, INPUTS))
    deployable.write(tmp_path / "model.nir")
    nir.read(tmp_path / "model.nir")  # rejects any other node
    result = assert_verified(module, INPUTS, backend="lava-sim" if kind == "Leaky" else "native")
    # A subtraction after a synaptic current needs a third state variable, which the chip lacks.
    placement = "host" if "Synaptic" in kind else "chip"
    assert [population.placement for population in result.populations] == [placement]


@pytest.mark.parametrize(
    ("kind", "options", "node_type"),
    [
        ("Leaky", {"beta": torch.linspace(-0.1, 1.1, 8), "learn_beta": True}, NirnavLIF),
        ("Leaky", {"threshold": torch.linspace(0.5, 2, 8), "learn_threshold": True}, nir.Threshold),
        ("Leaky", {"beta": 1.0, "reset_mechanism": "zero"}, nir.IF),
        ("Leaky", {"reset_mechanism": "zero", "spike_grad": surrogate.fast_sigmoid()}, nir.LIF),
        ("Leaky", {"reset_delay": False}, NirnavLIF),
        ("Synaptic", {"reset_mechanism": "zero", "reset_delay": False}, nir.CubaLIF),
        ("Synaptic", {"reset_mechanism": "zero"}, NirnavLIF),
        ("RLeaky", {"all_to_all": False, "V": torch.linspace(-1, 0.5, 8)}, nir.Threshold),
    ],
)
def test_parameters_choose_the_node(kind, options, node_type):
    neuron = create_neuron(kind, init_hidden=True, output=True, **options)
    module = nn.Sequential(create_linear(5, 8, mean=0.2), neuron)
    deployable = assert_graph_output(module, INPUTS, call_with_hidden_state(module, INPUTS))
    assert type(deployable.graph.nodes["1"]) is node_type


def test_a_convolutional_network_with_recurrence_and_max_pooling():
    module = nn.Sequential(
        amplify_weights(nn.Conv2d(1, 2, 3), 0.05),
        snn.RLeaky(0.8, conv2d_channels=2, kernel_size=3, init_hidden=True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        create_linear(8, 3, mean=0.1),
        snn.Leaky(0.8, init_hidden=True),
    )
    inputs = create_noise(40, 1, 6, 6)
    assert_graph_output(module, inputs, call_with_hidden_state(module, inputs))
    assert_verified(module, inputs, backend="native")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Leaky", {"reset_mechanism": "none", "threshold": 1e9}),
        ("Leaky", {"reset_mechanism": "none", "beta": 1.0}),
        ("Synaptic", {"reset_mechanism": "none"}),
        ("Leaky", {}),
    ],
)
def test_a_voltage_that_is_returned_alone_is_the_output(kind, options):
    module = VoltageOutput(create_neuron(kind, **options))
    assert_graph_output(module, INPUTS, module(to_batch(INPUTS)))
    assert_verified(module, INPUTS, backend="native", precision="float")


class OneStep(LoopOverTime):
    def forward(self, x, mem=None):
        return self.neuron(self.linear(x), mem=mem)


def test_a_module_that_takes_one_step_and_its_state():
    module = OneStep(create_neuron("Leaky"))
    assert_graph_output(module, INPUTS, LoopOverTime.forward(module, to_batch(INPUTS))[0])


class ResetsItself(nn.Sequential):
    def forward(self, x):
        utils.reset(self)
        return torch.stack([nn.Sequential.forward(self, step) for step in x])


def test_conversion_leaves_the_hidden_state_unchanged():
    module = ResetsItself(create_linear(5, 8), create_neuron("Leaky", init_hidden=True))
    expected = module(to_batch(INPUTS))
    voltage = module[1].mem
    assert_graph_output(module, INPUTS, expected)
    assert module[1].mem is voltage


def test_a_module_that_resets_its_neurons_in_every_step_is_refused():
    class ResetsEveryStep(nn.Sequential):
        def forward(self, x):
            utils.reset(self)
            return super().forward(x)

    module = ResetsEveryStep(create_linear(5, 8), create_neuron("Leaky", init_hidden=True))
    with pytest.raises(ModelError, match="layer '1' differs"):
        nir_nav.convert(module)


def test_dt_only_labels_the_steps():
    module = LoopOverTime(create_neuron("Synaptic"))
    default, slow = nir_nav.convert(module), nir_nav.convert(module, dt=0.02)
    assert (default.metadata.dt, slow.metadata.dt) == (1e-3, 0.02)
    np.testing.assert_equal(run_graph(default, INPUTS), run_graph(slow, INPUTS))


def test_the_source_link_runs_the_module_itself(monkeypatch):
    module = LoopOverTime(create_neuron("Leaky"))
    export_module = exporter.export_module

    def export_then_change(*args):
        deployable = export_module(*args)
        module.neuron.beta.fill_(0.8)
        return deployable

    monkeypatch.setattr(exporter, "export_module", export_then_change)
    result = nir_nav.verify(module, INPUTS, backend="native")
    assert {link.name: link.status for link in result.links}["source"] == "failed"


def change_reset_mechanism():
    neuron = snn.Leaky(0.9, init_hidden=True)
    neuron.reset_mechanism = "zero"
    return neuron


@pytest.mark.filterwarnings("ignore:Inhibition")
@pytest.mark.parametrize(
    ("create_layer", "message"),
    [
        (lambda: snn.Alpha(0.9, 0.8), "snnTorch Alpha"),
        (lambda: snn.Lapicque(0.9), "snnTorch Lapicque"),
        (lambda: snn.SLSTM(8, 8), "snnTorch SLSTM"),
        (lambda: snn.DeltaLeaky(beta=0.9), "snnTorch DeltaLeaky"),
        (lambda: snn.LeakyParallel(8, 8), "LeakyParallel"),
        (lambda: snn.Leaky(0.9, inhibition=True), "with inhibition"),
        (lambda: snn.Leaky(0.9, state_quant=torch.round), "with state_quant"),
        (lambda: snn.Leaky(0.9, graded_spikes_factor=2.0), "with graded_spikes_factor"),
        (lambda: snn.Leaky(0.9, spike_grad=torch.sigmoid), "spike_grad is not a step function"),
        (lambda: snn.Leaky(0.9, threshold=-1.0), "threshold of -1"),
        (change_reset_mechanism, "reset_mechanism or state_function was changed"),
    ],
)
def test_other_neurons_and_options_are_refused_by_name(create_layer, message):
    with pytest.raises(ModelError, match=f"layer '1' is .*{message}"):
        nir_nav.convert(nn.Sequential(create_linear(5, 8), create_layer()))


def test_the_voltage_of_a_neuron_that_resets_to_zero_is_refused():
    with pytest.raises(ModelError, match="the state 'mem' of layer 'neuron'"):
        nir_nav.convert(VoltageOutput(create_neuron("Leaky", reset_mechanism="zero")))


def test_a_norse_module_is_converted_without_snntorch(monkeypatch):
    monkeypatch.setitem(sys.modules, "snntorch", None)  # importing it now fails
    assert nir_nav.convert(LIFCell(), input_shape=[1]).program.input_size == 1
