"""Static inputs, fixed lengths, several outputs, and read-outs over time."""

import logging

import norse.torch as snn
import numpy as np
import pytest
import snntorch
import torch
from graphs import create_noise
from module_checks import (
    assert_graph_output,
    assert_verified,
    run_graph,
    shorten_delay_check,
    to_batch,
)
from norse_models import CustomModule, create_linear
from torch import nn

import nir_nav
from nir_nav.errors import DataError, ModelError

STEP_COUNT = 30
INPUTS = create_noise(STEP_COUNT, 5)
STATIC_INPUTS = np.repeat(np.linspace(1.5, 9, 5)[None], STEP_COUNT, axis=0)


@pytest.fixture(autouse=True)
def prepare_export(monkeypatch):
    shorten_delay_check(monkeypatch)
    torch.manual_seed(0)


class Returns(CustomModule):
    """`finish` receives the module and the lists of its spikes and voltages."""

    def __init__(self, finish):
        super().__init__()
        self.finish = finish

    def compute_steps(self, x):
        first_state = None
        read_state = None
        spikes = []
        voltages = []
        for step in x:
            z, first_state = self.first(self.a(step), first_state)
            v, read_state = self.read(self.out(z), read_state)
            spikes.append(z)
            voltages.append(v + 0.5 * step[:, :2])
        self.final_state = first_state
        return spikes, voltages

    def forward(self, x):
        return self.finish(self, *self.compute_steps(x))


def accumulate(values, operation):
    total = values[0].clone()
    for value in values[1:]:
        total = operation(total, value)
    return total


REDUCTIONS = {"max": np.max, "sum": np.sum, "mean": np.mean, "last": lambda x, axis: x[-1]}


@pytest.mark.parametrize(
    ("readout", "reduce_steps"),
    [
        ("max", lambda steps: torch.max(torch.stack(steps), 0)[0]),
        ("max", lambda steps: torch.stack(steps, 1).amax(dim=1)),
        ("max", lambda steps: accumulate(steps, torch.maximum)),
        ("sum", lambda steps: torch.stack(steps).sum(0, keepdim=True)),
        ("sum", sum),
        ("sum", lambda steps: sum(torch.stack(steps), torch.zeros(1, 2))),
        ("sum", lambda steps: accumulate(steps, torch.Tensor.add_)),
        ("sum", lambda steps: 0.25 * sum(steps)),
        ("mean", lambda steps: torch.stack(steps).mean(dim=0).squeeze()),
        ("mean", lambda steps: sum(steps) / len(steps)),
        ("last", lambda steps: torch.stack(steps)[-1, :, :]),
        ("last", lambda steps: steps[-1]),
    ],
)
def test_a_readout_is_stored_and_the_graph_outputs_every_step(readout, reduce_steps):
    module = Returns(lambda _, spikes, voltages: reduce_steps(voltages))
    deployable = nir_nav.convert(module)
    assert deployable.metadata.readout == readout
    outputs = run_graph(deployable, INPUTS)
    assert outputs.shape == (STEP_COUNT, 2)
    expected = module(to_batch(INPUTS)).detach().flatten()
    np.testing.assert_allclose(REDUCTIONS[readout](outputs, axis=0), expected, rtol=1e-4)


@pytest.mark.parametrize("reduce_steps", [sum, lambda steps: steps[-1]])
def test_the_source_link_compares_the_steps_before_the_readout(reduce_steps):
    module = Returns(lambda _, spikes, voltages: reduce_steps(voltages))
    assert_verified(module, INPUTS, backend="native", precision="float")


def test_a_final_softmax_is_left_out_and_reported(caplog):
    module = Returns(lambda _, spikes, voltages: torch.stack(voltages).amax(0).log_softmax(1))
    with caplog.at_level(logging.INFO, "nirnav"):
        outputs = run_graph(nir_nav.convert(module), INPUTS)
    assert "final `log_softmax` is not in the graph" in caplog.text
    expected = module(to_batch(INPUTS)).detach()[0]
    np.testing.assert_allclose(torch.tensor(outputs.max(0)).log_softmax(0), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda self, z, v: self.out(sum(z)), "the result of `linear`, which is not the maximum"),
        (lambda self, z, v: torch.stack(v)[5:].sum(0), "the result of `sum`"),
        (lambda self, z, v: torch.stack(v).amin(0), "the result of `amin`"),
        (lambda self, z, v: -torch.stack(v).amax(0), "the result of `neg`"),
        (lambda self, z, v: sum(v).softmax(0), "the result of `softmax`"),
        (lambda self, z, v: sum(v[1:]), "the result of `add`"),
        (lambda self, z, v: v[-2], "the result of `add`"),
        (lambda self, z, v: torch.stack(v).softmax(2), "`softmax` in the module's forward"),
        (lambda self, z, v: (sum(v), torch.stack(z)), r"different ways \(sum, every step\)"),
        (lambda self, z, v: (sum(v), z[-1]), r"different ways \(sum, last\)"),
        (lambda self, z, v: len(z), "returns a value of type int"),
    ],
)
def test_any_other_reduction_is_refused(finish, message):
    with pytest.raises(ModelError, match=message):
        nir_nav.convert(Returns(finish))


@pytest.mark.parametrize(
    "pack",
    [
        lambda self, z, v: (z, v),
        lambda self, z, v: ([z, v], self.final_state),
        lambda self, z, v: {"spikes": z, "count": z.sum(), "voltages": v, "v": self.final_state.v},
    ],
)
def test_several_outputs_are_concatenated(pack):
    module = Returns(lambda self, z, v: pack(self, torch.stack(z), torch.stack(v)))
    expected = torch.cat(list(map(torch.stack, module.compute_steps(to_batch(INPUTS)))), dim=2)
    assert_graph_output(module, INPUTS, expected)


class TwoOutputsPerStep(CustomModule):
    def forward(self, x, state=None):
        first_state, read_state = state or (None, None)
        z, first_state = self.first(self.a(x), first_state)
        v, read_state = self.read(self.out(z), read_state)
        return z, v, (first_state, read_state)


def test_the_outputs_of_a_step_are_told_apart_from_its_state():
    module = TwoOutputsPerStep()
    state = None
    expected = []
    for x in to_batch(INPUTS):
        *outputs, state = module(x, state)
        expected.append(torch.cat(outputs, dim=1))
    assert_graph_output(module, INPUTS, torch.stack(expected))
    assert_verified(module, INPUTS, backend="native")


def test_hidden_layers_that_norse_returns_are_outputs():
    module = snn.SequentialState(create_linear(5, 3), snn.LIF(), return_hidden=True)
    assert_graph_output(module, INPUTS, torch.cat(module(to_batch(INPUTS))[0], dim=2))


def create_encoder_module():
    parameters = snn.LIFParameters(v_leak=torch.tensor(0.2), v_reset=torch.tensor(-0.1))
    encoder = snn.ConstantCurrentLIFEncoder(STEP_COUNT, parameters)
    return snn.SequentialState(encoder, create_linear(5, 4), snn.LIF())


class EncoderClassifier(Returns):
    """As in Norse's MNIST example."""

    def __init__(self):
        super().__init__(None)
        self.encoder = snn.ConstantCurrentLIFEncoder(STEP_COUNT)

    def forward(self, x):
        spikes = self.encoder(2 * x.view(len(x), -1))
        return torch.stack(self.compute_steps(spikes)[1]).max(0).values


class FixedLength(nn.Module):
    """As in snnTorch's tutorials. `select` takes the currents and the step."""

    def __init__(self, select, step_count=STEP_COUNT):
        super().__init__()
        self.linear = create_linear(5, 4, mean=0.02)
        self.neuron = snntorch.Leaky(0.9)
        self.select = select
        self.step_count = step_count

    def forward(self, x):
        mem = self.neuron.init_leaky()
        currents = self.linear(x)
        spikes = []
        voltages = []
        for step in range(self.step_count):
            z, mem = self.neuron(self.select(currents, step), mem)
            spikes.append(z)
            voltages.append(mem)
        return torch.stack(spikes), torch.stack(voltages)


@pytest.mark.parametrize(
    "create_module", [create_encoder_module, lambda: FixedLength(lambda x, step: x)]
)
def test_a_static_input_is_given_in_every_step(create_module, caplog):
    module = create_module()
    with caplog.at_level(logging.INFO, "nirnav"):
        assert_graph_output(module, STATIC_INPUTS, module(to_batch(STATIC_INPUTS)[0])[0])
    assert f"np.repeat(sample[None], {STEP_COUNT}, axis=0)" in caplog.text
    assert_verified(module, STATIC_INPUTS, backend="native")


def test_a_classifier_with_an_encoder_and_a_readout():
    module = EncoderClassifier()
    deployable = nir_nav.convert(module)
    assert deployable.metadata.readout == "max"
    expected = module(to_batch(STATIC_INPUTS)[0]).detach()[0]
    np.testing.assert_allclose(run_graph(deployable, STATIC_INPUTS).max(0), expected, rtol=1e-4)
    assert_verified(module, STATIC_INPUTS, backend="native")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (INPUTS, "changes over time"),
        (np.tile(STATIC_INPUTS, (2, 1)), "step count is 60"),
        (STATIC_INPUTS[:1], "step count is 1"),
    ],
)
def test_an_input_that_the_encoder_cannot_take_is_refused(inputs, message):
    with pytest.raises(DataError, match=f"{message}, but the module runs for 30 steps on one"):
        nir_nav.run(create_encoder_module(), inputs)


@pytest.mark.parametrize("step_count", [3, 17, 34])
def test_a_loop_over_a_fixed_number_of_steps(step_count):
    module = FixedLength(lambda x, step: 3 * x[step], step_count)
    inputs = create_noise(step_count, 5)
    assert_graph_output(module, inputs, module(to_batch(inputs))[0])
    assert_verified(module, inputs, backend="native", precision="float")
