"""Typical user-written Norse models. MODELS maps a name to a factory and an input shape."""

import norse.torch as snn
import torch
from norse.torch.functional.lif_box import LIFBoxParameters
from norse.torch.functional.reset import reset_subtract
from torch import nn
from torch.nn import functional

MODELS = {}


def register_model(*input_shape):
    def register_factory(factory):
        def create_seeded_module():
            torch.manual_seed(0)
            return factory()

        MODELS[factory.__name__.removeprefix("create_")] = create_seeded_module, input_shape
        return factory

    return register_factory


def amplify_weights(layer, mean=1.0):
    """Scale and shift the weights so that the next layer fires."""
    with torch.no_grad():
        layer.weight.mul_(3).add_(4 * mean / layer.weight[0].numel())
    return layer


def create_linear(inputs, outputs, bias=True, mean=1.0):
    return amplify_weights(nn.Linear(inputs, outputs, bias=bias), mean)


def sample_uniform(size, low, high):
    return torch.empty(size).uniform_(low, high)


def randomize_batch_norm(layer):
    layer.running_mean.uniform_(-0.3, 0.3)
    layer.running_var.uniform_(0.3, 2)
    nn.init.uniform_(layer.weight, 0.5, 2)
    nn.init.uniform_(layer.bias, -0.2, 0.5)
    return layer


@register_model(5)
def create_lif_cells():
    return snn.SequentialState(
        create_linear(5, 8), snn.LIFCell(), create_linear(8, 3, bias=False), snn.LIFCell()
    )


@register_model(4)
def create_bare_cell():
    return snn.LIFCell()


@register_model(5)
def create_lif_box_and_li_box():
    return snn.SequentialState(
        create_linear(5, 8), snn.LIFBoxCell(), create_linear(8, 2), snn.LIBoxCell()
    )


@register_model(5)
def create_li_readout_with_a_resting_potential():
    parameters = snn.LIParameters(v_leak=torch.tensor(-0.3))
    return snn.SequentialState(
        create_linear(5, 8), snn.LIFCell(), create_linear(8, 2), snn.LICell(parameters)
    )


@register_model(5)
def create_li_linear_readout():
    return snn.SequentialState(create_linear(5, 8), snn.LIFCell(), snn.LILinearCell(8, 3))


@register_model(5)
def create_iaf_cell_with_a_reset():
    parameters = snn.IAFParameters(v_th=torch.tensor(3.0), v_reset=torch.tensor(0.5))
    return snn.SequentialState(
        create_linear(5, 6), snn.IAFCell(parameters), create_linear(6, 3), snn.IAFCell()
    )


@register_model(5)
def create_sequence_modules():
    return snn.SequentialState(
        create_linear(5, 8),
        snn.LIF(),
        create_linear(8, 6),
        snn.IAF(),
        create_linear(6, 2),
        snn.LI(),
    )


@register_model(5)
def create_lifted_layers():
    return snn.SequentialState(
        snn.Lift(create_linear(5, 8)), snn.LIF(), snn.Lift(create_linear(8, 3)), snn.LIF()
    )


@register_model(5)
def create_recurrent_cell():
    return snn.SequentialState(snn.LIFRecurrentCell(5, 12), snn.LILinearCell(12, 2))


@register_model(5)
def create_recurrent_sequences():
    return snn.SequentialState(snn.LIFRecurrent(5, 12), snn.LIFRecurrent(12, 8, autapses=True))


@register_model(5)
def create_recurrent_sequential():
    return snn.SequentialState(
        create_linear(5, 6), snn.RecurrentSequential(create_linear(6, 6, mean=0.3), snn.LIFCell())
    )


@register_model(6)
def create_recurrent_sequential_ending_in_a_bias():
    return snn.RecurrentSequential(snn.LIFCell(), create_linear(6, 6, mean=0.0))


@register_model(5)
def create_per_neuron_parameters():
    parameters = snn.LIFParameters(
        sample_uniform(12, 100, 400),
        sample_uniform(12, 50, 300),
        sample_uniform(12, -0.3, 0.3),
        sample_uniform(12, 0.6, 1.4),
        sample_uniform(12, -0.4, 0.2),
    )
    return snn.SequentialState(create_linear(5, 12), snn.LIFCell(parameters))


@register_model(5)
def create_millivolts_and_another_dt():
    parameters = snn.LIFParameters(*map(torch.tensor, (100.0, 50.0, -65.0, -50.0, -70.0)))
    return snn.SequentialState(create_linear(5, 6, mean=8), snn.LIFCell(parameters, dt=0.004))


@register_model(5)
def create_subtractive_reset():
    parameters = LIFBoxParameters(v_leak=torch.tensor(0.1), reset_method=reset_subtract)
    return snn.SequentialState(
        create_linear(5, 8), snn.LIFBoxCell(parameters), create_linear(8, 2), snn.LICell()
    )


@register_model(2, 11)
def create_conv1d():
    first = amplify_weights(nn.Conv1d(2, 4, 3, stride=2, padding=1))
    second = amplify_weights(nn.Conv1d(4, 4, 2, dilation=2, groups=2, bias=False))
    return snn.SequentialState(first, snn.LIFCell(), second, nn.AvgPool1d(2), snn.LIFCell())


@register_model(2, 8, 6)
def create_conv2d_with_pooling():
    return snn.SequentialState(
        amplify_weights(nn.Conv2d(2, 3, (3, 1), padding=(1, 0), bias=False)),
        snn.LIFCell(),
        nn.AvgPool2d(2),
        nn.Flatten(),
        create_linear(36, 4),
        nn.Dropout(),
        snn.LIFCell(),
    )


@register_model(1, 6, 6)
def create_batch_norm_2d_and_sum_pooling():
    return snn.SequentialState(
        amplify_weights(nn.Conv2d(1, 2, 3, padding="same")),
        randomize_batch_norm(nn.BatchNorm2d(2)),
        snn.LIFBoxCell(),
        nn.AvgPool2d(2, divisor_override=1),
        snn.LIFCell(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )


@register_model(5)
def create_batch_norm_1d():
    return snn.SequentialState(
        create_linear(5, 8), randomize_batch_norm(nn.BatchNorm1d(8)), snn.LIFCell()
    )


class CustomModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = create_linear(5, 8)
        self.b = create_linear(8, 8)
        self.back = create_linear(8, 8, mean=-0.2)
        self.out = create_linear(8, 2)
        self.first = snn.LIFCell()
        self.second = snn.LIFCell()
        self.read = snn.LICell()


@register_model(5)
class Skip(CustomModule):
    def forward(self, x, state=None):
        state1, state2, state3 = state or (None, None, None)
        z1, state1 = self.first(self.a(x), state1)
        z2, state2 = self.second(self.b(z1), state2)
        y, state3 = self.read(self.out(z2 + z1) + 0.5 * x[:, :2], state3)
        return y, (state1, state2, state3)


@register_model(5)
class FeedbackAcrossLayers(CustomModule):
    def forward(self, x, state=None):
        if state is None:
            state = {"z": torch.zeros(len(x), 8), "state1": None, "state2": None}
        z1, state1 = self.first(self.a(x.float()) + self.back(state["z"]), state["state1"])
        z2, state2 = self.second(self.b(z1), state["state2"])
        return torch.cat([z1, z2], dim=1), {"z": z2, "state1": state1, "state2": state2}


@register_model(5)
class FeedbackOnlyAfterTheFirstStep(CustomModule):
    def forward(self, x, z=None, s=None):
        current = self.a(x)
        if z is not None:
            current += self.back(z)
        z, s = self.first(current, s)
        return z, z, s


@register_model(5)
class LoopOverTime(CustomModule):
    def forward(self, x):
        state1 = None
        state2 = None
        step_count, batch_size, _ = x.shape
        voltages = []
        self.spike_count = 0
        for step in range(step_count):
            z, state1 = self.first(self.a(x[step, :, :].view(batch_size, -1)), state1)
            self.spike_count += z.sum().item()
            v, state2 = self.read(functional.linear(z, self.out.weight), state2)
            voltages += [v]
        return torch.stack(voltages)


@register_model(5)
class SharedCellWithPreallocatedOutput(CustomModule):
    def forward(self, x):
        currents = self.a(x)
        state1 = None
        state2 = None
        output = torch.zeros(len(x), x.shape[1], 8)
        for step, current in enumerate(currents):
            z, state1 = self.first(current, state1)
            output[step], state2 = self.first(z @ self.b.weight.T - 0.1, state2)
        return output


@register_model(5)
class StateInAttributes(CustomModule):
    state1 = None
    state2 = None
    previous_input = 0

    def forward(self, x):
        z, self.state1 = self.first(self.a(x - self.previous_input / 2), self.state1)
        self.previous_input = x
        v, self.state2 = self.read(self.out(z), self.state2)
        return v


@register_model(16)
class FlatInputViewedAsAnImage(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = amplify_weights(nn.Conv2d(1, 2, 2))
        self.lif = snn.LIFCell()

    def forward(self, x, state):
        z, state = self.lif(self.conv(x.view(-1, 1, 4, 4)), state)
        return functional.avg_pool2d(z, 2, 1).mean(dim=(2, 3)), state


@register_model(1, 12, 12)
class TwoPoolingSizesInOneForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = amplify_weights(nn.Conv2d(1, 2, 3, padding=1))
        self.lif = snn.LIFCell()

    def forward(self, x, state):
        z, state = self.lif(self.conv(functional.avg_pool2d(x, 2)), state)
        return functional.avg_pool2d(z, 3), state
