import nir
import norse.torch as norse
import numpy as np
import pytest
import torch
from graphs import DT, assert_same_traces, create_noise, create_recurrent_graph, run_backends
from norse_models import MODELS

import nir_nav


def run_module(module, inputs):
    state = None
    outputs = []
    for x in torch.tensor(inputs):
        y, state = module(x[None], state)
        outputs.append(y[0])
    return torch.stack(outputs)


def test_a_module_rebuilt_from_a_graph_trains_and_converts_again():
    module = nir_nav.to_norse(MODELS["Skip"][0]())
    inputs = create_noise(40, 5)
    optimizer = torch.optim.Adam(module.parameters(), lr=0.02)
    losses = []
    for _ in range(15):
        optimizer.zero_grad()
        loss = (run_module(module, inputs) - 1).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert all(parameter.grad.any() for parameter in module.parameters())
    assert losses[-1] < losses[0] / 2
    output = nir_nav.run(nir_nav.convert(module), inputs, precision="float")
    np.testing.assert_allclose(output, run_module(module, inputs).detach(), atol=1e-9)


def test_a_round_trip_preserves_the_edges_and_w_in(tmp_path):
    original = create_recurrent_graph()
    original.nodes["hidden"].w_in = np.linspace(1, 3, 12)
    nir_nav.convert(nir_nav.to_norse(original, dt=DT), tmp_path / "round_trip.nir")
    restored = nir.read(tmp_path / "round_trip.nir")
    assert set(restored.edges) == set(original.edges)
    np.testing.assert_array_equal(restored.nodes["hidden"].w_in, np.linspace(1, 3, 12))
    before, after = (
        run_backends(graph, create_noise(50, 4), ["native"], "float")["native"]
        for graph in (original, restored)
    )
    assert_same_traces({"before": before, "after": after})


def test_a_lif_cell_is_exported_with_its_time_constants_in_seconds():
    deployable = nir_nav.convert(MODELS["bare_cell"][0](), input_shape=[4])
    node = deployable.graph.nodes["lifcell"]
    assert deployable.metadata.dt == 0.001
    np.testing.assert_allclose([node.tau_syn[0], node.tau_mem[0], node.w_in[0]], [0.005, 0.01, 5])


def test_quantization_aware_fine_tuning_reduces_the_loss_and_deploys_exactly():
    inputs = create_noise(40, 5)
    module = nir_nav.on_chip_grid(MODELS["recurrent_cell"][0](), inputs)
    batch = torch.tensor(inputs)[:, None]
    optimizer = torch.optim.Adam(module.parameters(), lr=0.02)
    initial_loss = (module(batch) - 1).square().mean().item()
    for _ in range(20):
        optimizer.zero_grad()
        (module(batch) - 1).square().mean().backward()
        optimizer.step()
    tuned_output = module(batch).detach()
    assert (tuned_output - 1).square().mean() < initial_loss / 2
    assert all(parameter.grad.any() for parameter in module.parameters())
    np.testing.assert_array_equal(
        nir_nav.run(module, inputs, backend="lava-sim"), tuned_output[:, 0]
    )
    assert nir_nav.verify(module, inputs, backend="native").passed


class DelayModule(torch.nn.Module):
    """Adds the input from `delay` steps earlier, buffered in its state or in an attribute."""

    def __init__(self, delay):
        super().__init__()
        self.delay = delay
        self.cell = norse.LICell(dt=DT)

    def forward(self, x, state=None):
        delay_line, cell_state = state or (x.new_zeros(self.delay, *x.shape), None)
        y, cell_state = self.cell(x + delay_line[0], cell_state)
        return y, (torch.cat([delay_line[1:], x[None]]), cell_state)


class StatefulDelayModule(DelayModule):
    state = None

    def forward(self, x):
        y, self.state = super().forward(x, self.state)
        return y


@pytest.mark.parametrize("module_type", [DelayModule, StatefulDelayModule])
@pytest.mark.parametrize("delay", [15, 16, 17, 100, 129])
def test_a_long_delay_is_converted(module_type, delay):
    inputs = create_noise(160, 2)
    output = nir_nav.run(module_type(delay), inputs, precision="float")
    np.testing.assert_allclose(output, run_module(DelayModule(delay), inputs).detach(), atol=1e-6)


@pytest.mark.parametrize("delay", [130, 500])
def test_a_delay_too_long_to_trace_is_rejected(delay):
    with pytest.raises(nir_nav.NirnavError, match=rf"{delay} "):
        nir_nav.convert(DelayModule(delay), input_shape=[2])


class SequenceDelayModule(torch.nn.Module):
    def __init__(self, delay, location):
        super().__init__()
        self.delay = delay
        self.location = location
        self.cell = norse.LI(dt=DT)

    def add_delayed_copy(self, x, location):
        delayed = torch.cat([x.new_zeros(self.delay, *x.shape[1:]), x])[: len(x)]
        return x + delayed if location == self.location else x

    def forward(self, x):
        return self.add_delayed_copy(self.cell(self.add_delayed_copy(x, "input"))[0], "output")


@pytest.mark.parametrize("location", ["input", "output"])
def test_a_short_delay_in_a_sequence_module_is_converted(location):
    module = SequenceDelayModule(15, location)
    inputs = create_noise(60, 2)
    expected = module(torch.tensor(inputs)[:, None])[:, 0].detach()
    np.testing.assert_allclose(nir_nav.run(module, inputs, precision="float"), expected, atol=1e-6)


@pytest.mark.parametrize("location", ["input", "output"])
@pytest.mark.parametrize("delay", [20, 64, 700])
def test_a_long_delay_in_a_sequence_module_is_rejected(delay, location):
    with pytest.raises(nir_nav.NirnavError, match=rf"{delay} "):
        nir_nav.convert(SequenceDelayModule(delay, location), input_shape=[2])
