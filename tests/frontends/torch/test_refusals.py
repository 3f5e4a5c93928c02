"""A module that NIR cannot express is rejected with an error that names the cause."""

import norse.torch as snn
import pytest
import torch
from norse_models import CustomModule, create_linear
from torch import nn

import nir_nav
from nir_nav.errors import ModelError


def create_custom_module(forward):
    return type("Custom", (CustomModule,), {"forward": forward})()


def discard_state(self, x, state=None):
    return self.first(self.a(x))


def read_voltage(self, x, state=None):
    _, state = self.first(self.a(x), state)
    return self.out(state.v), state


def multiply_activations(self, x, state=None):
    z, state = self.first(self.a(x), state)
    return z * self.a(x), state


def branch_on_data(self, x, state=None):
    return self.first(self.a(x) if x.sum() > 0 else -self.a(x), state)


def integrate_in_tensors(self, x, state=None):
    voltage, cell_state = state or (0, None)
    voltage = voltage + 0.1 * (self.a(x) - voltage)
    z, cell_state = self.first(voltage, cell_state)
    return z, (voltage, cell_state)


def double_terms(self, x, state=None):
    values, cell_state = state or (x, None)
    values = torch.stack([values, x - values.flip(1)]).mean(0)
    z, cell_state = self.first(values, cell_state)
    return z, (values, cell_state)


def accumulate_running_sum(self, x, state=None):
    total, cell_state = state or (0, None)
    z, cell_state = self.first(self.a(x), cell_state)
    return total + z, (total + z, cell_state)


def change_gain_over_time(self, x, state=None):
    step, cell_state = state or (0, None)
    z, cell_state = self.first(self.a(x) * (1 if step < 30 else 2), cell_state)
    return z, (step + 1, cell_state)


def add_noise(self, x, state=None):
    return self.first(self.a(x) + torch.randn(8), state)


def clamp_voltage(self, x, state=None):
    z, state = self.first(self.a(x), state)
    return z, state._replace(v=state.v.clamp(min=0))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (
            snn.SequentialState(create_linear(5, 4), nn.ReLU(), snn.LIFCell()),
            r"`relu` in layer '1' \(ReLU\)",
        ),
        (snn.SequentialState(create_linear(5, 4), snn.LIFAdExCell()), "layer '1' is a LIFAdExCell"),
        (snn.SequentialState(snn.LIFExRecurrentCell(5, 4)), "layer '0' is a LIFExRecurrentCell"),
        (
            snn.SequentialState(create_linear(5, 4), snn.LIFCell(), snn.LICell(dt=0.002)),
            "different time steps",
        ),
        (
            snn.SequentialState(
                create_linear(5, 4), snn.LIFCell(snn.LIFParameters(v_th=torch.ones(3)))
            ),
            "fails on an input",
        ),
        (nn.Linear(5, 4), "no Norse neurons"),
        (create_custom_module(discard_state), "layer 'first' is not given back its state"),
        (create_custom_module(read_voltage), "the state 'v' of layer 'first'"),
        (create_custom_module(multiply_activations), "`mul` in the module's forward"),
        (create_custom_module(branch_on_data), "branches on its data"),
        (create_custom_module(integrate_in_tensors), "keep running sums in a Norse LI cell"),
        (create_custom_module(accumulate_running_sum), "keep running sums in a Norse LI cell"),
        (create_custom_module(double_terms), "a running sum of [0-9,]+ terms"),
        (create_custom_module(change_gain_over_time), "layer 'first' differs .* at step 3[0-9]"),
        (create_custom_module(add_noise), "layer 'first' differs"),
        (create_custom_module(clamp_voltage), "layer 'first' differs"),
    ],
)
def test_a_module_that_cannot_be_converted_is_rejected(module, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        nir_nav.convert(module, tmp_path / "model.nir", input_shape=[5])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.MaxPool2d(2, dilation=2), "layer '1' uses .* dilation=2"),
        (nn.AvgPool2d(3, ceil_mode=True), "layer '1' uses ceil_mode"),
        (nn.BatchNorm2d(1, track_running_stats=False), "statistics of the batch"),
        (nn.Conv2d(1, 1, 3, padding=1, padding_mode="reflect"), "`pad` in layer '1'"),
    ],
)
def test_an_image_layer_without_a_nir_equivalent_is_rejected(layer, message):
    with pytest.raises(ModelError, match=message):
        nir_nav.convert(
            snn.SequentialState(snn.LIFCell(), layer, snn.LICell()), input_shape=[1, 4, 4]
        )


def test_a_convolution_requires_an_explicit_input_shape():
    with pytest.raises(ModelError, match="--input-shape"):
        nir_nav.convert(snn.SequentialState(nn.Conv2d(1, 1, 3), snn.LIFCell()))


def test_a_dt_that_contradicts_the_module_is_rejected():
    with pytest.raises(ModelError, match=r"own step of 0\.001 s, not 0\.01 s"):
        nir_nav.convert(snn.LIFCell(), input_shape=[1], dt=0.01)


def test_an_untrained_network_that_does_not_fire_is_still_checked_and_converted():
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Linear(6, 6), snn.LIFCell())]
    assert len(nir_nav.convert(snn.SequentialState(*layers)).program.spiking_populations) == 4
