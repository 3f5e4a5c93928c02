"""One torch module per NIR node type, each convertible back to its node."""

from typing import Any

import nir
import numpy as np
import torch
from norse.torch.functional.threshold import threshold
from torch import Tensor
from torch.nn import functional

from nir_nav.arrays import Floats
from nir_nav.frontends.nir import nodes
from nir_nav.frontends.nir.nodes import Shape
from nir_nav.frontends.torch.norse_cells import convert_node_to_cell, disable_threshold
from nir_nav.nn.discrete_lif import DiscreteLIFCell, DiscreteLIFParameters, step_discrete_lif
from nir_nav.nn.gated import GatedCell
from nir_nav.nn.integer_arithmetic import apply_straight_through
from nir_nav.passes.flatten import count_delay_steps


def _create_parameter(values: Any) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.tensor(np.asarray(values), dtype=torch.float64))


def _copy_to_array(values: Tensor) -> Floats:
    return values.detach().cpu().double().numpy().copy()


class Layer(torch.nn.Module):
    """Maps flat (batch, values) and a state to the same. The base class is the identity."""

    def __init__(
        self, name: str, node: nir.NIRNode, shapes: tuple[Shape, Shape], dt: float
    ) -> None:
        super().__init__()
        self.node = node
        self.input_shape, self.output_shape = shapes

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        return x, None

    def to_node(self) -> nir.NIRNode:
        shape = np.array(self.input_shape)
        match self.node:
            case nir.Flatten(start_dim=start_dim, end_dim=end_dim):
                return nir.Flatten(shape, int(start_dim), int(end_dim))
            case nir.Input() | nir.Output():
                return type(self.node)(shape)
        return self.node


class Matrix(Layer):
    def __init__(
        self, name: str, node: nir.NIRNode, shapes: tuple[Shape, Shape], dt: float
    ) -> None:
        super().__init__(name, node, shapes, dt)
        self.weight = _create_parameter(node.weight)
        has_bias = isinstance(node, nir.Affine)
        self.bias = (
            _create_parameter(nodes.broadcast_parameter(name, "bias", node.bias, self.output_shape))
            if has_bias
            else None
        )

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        if len(self.input_shape) == 1:
            return functional.linear(x, self.weight, self.bias), None
        y = (self.weight @ x.reshape(-1, *self.input_shape, 1))[..., 0]
        return (y if self.bias is None else y + self.bias).flatten(1), None

    def to_node(self) -> nir.NIRNode:
        weight = _copy_to_array(self.weight.expand(*self.output_shape, -1))
        return (
            nir.Linear(weight)
            if self.bias is None
            else nir.Affine(weight, _copy_to_array(self.bias))
        )


class Convolution(Layer):
    def __init__(
        self, name: str, node: nir.NIRNode, shapes: tuple[Shape, Shape], dt: float
    ) -> None:
        super().__init__(name, node, shapes, dt)
        self.window = nodes.read_window(name, node)
        self.weight = _create_parameter(node.weight)
        self.bias = _create_parameter(
            nodes.broadcast_parameter(
                name, "bias", 0 if node.bias is None else node.bias, self.output_shape[:1]
            )
        )

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        convolve = torch.conv1d if isinstance(self.node, nir.Conv1d) else torch.conv2d
        window = self.window
        x, padding = _pad_input(x, self.input_shape, window)
        y = convolve(
            x,
            self.weight,
            self.bias,
            window.stride,
            padding,
            window.dilation,
            int(self.node.groups),
        )
        return y.flatten(1), None

    def to_node(self) -> nir.NIRNode:
        """Zero-fill to one group and a square kernel, which NIR's type check assumes."""
        weight = _copy_to_array(self.weight)
        group_count = int(self.node.groups)
        group_mask = np.repeat(np.eye(group_count), len(weight) // group_count, axis=0)
        weight = np.einsum("og,oi...->ogi...", group_mask, weight).reshape(
            len(weight), -1, *weight.shape[2:]
        )
        kernel, stride, dilation, window_padding = self.window
        padding: Any = self.node.padding
        if not isinstance(padding, str):
            margins = [(max(kernel) - size) // 2 for size in kernel]
            weight = np.pad(weight, [(0, 0), (0, 0), *((margin, margin) for margin in margins)])
            padding = tuple(
                leading_padding + margin * spacing
                for (leading_padding, _), margin, spacing in zip(
                    window_padding, margins, dilation, strict=True
                )
            )
        geometry: tuple[Any, ...] = (self.input_shape[1:], stride, padding, dilation)
        if isinstance(self.node, nir.Conv1d):
            geometry = tuple(value if isinstance(value, str) else value[0] for value in geometry)
        return type(self.node)(geometry[0], weight, *geometry[1:], 1, _copy_to_array(self.bias))


class Pooling(Layer):
    def __init__(
        self, name: str, node: nir.NIRNode, shapes: tuple[Shape, Shape], dt: float
    ) -> None:
        super().__init__(name, node, shapes, dt)
        self.window = nodes.read_window(name, node)

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        # torch pads a pooling by at most half its kernel.
        max_padding = min(self.window.kernel) // 2
        x, padding = _pad_input(x, self.input_shape, self.window, max_padding)
        divisor = 1 if isinstance(self.node, nir.SumPool2d) else None
        return functional.avg_pool2d(
            x, self.window.kernel, self.window.stride, padding, divisor_override=divisor
        ).flatten(1), None

    def to_node(self) -> nir.NIRNode:
        kernel, stride, _, padding = self.window
        return type(self.node)(np.array(kernel), np.array(stride), np.array(padding)[:, 0])


class Scale(Layer):
    scale: Tensor

    def __init__(
        self, name: str, node: nir.NIRNode, shapes: tuple[Shape, Shape], dt: float
    ) -> None:
        super().__init__(name, node, shapes, dt)
        self.register_buffer("scale", torch.tensor(np.ravel(node.scale)))

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        return x * self.scale, None


class Delay(Layer):
    """Its state is the input history, newest first.

    reads_previous_step: every delay is at least one step.
    """

    def __init__(
        self, name: str, node: nir.NIRNode, shapes: tuple[Shape, Shape], dt: float
    ) -> None:
        super().__init__(name, node, shapes, dt)
        delays = count_delay_steps(name, node, dt)
        self.reads_previous_step = bool(delays.min() > 0)
        self.masks = {
            int(delay) - self.reads_previous_step: torch.from_numpy(delays == delay)
            for delay in np.unique(delays)
        }

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        """If `reads_previous_step`, `x` is the previous step's input, so it can close a cycle."""
        history = (x, *(state or ()))[: max(self.masks) + 1]
        delayed_values = (
            history[delay] * mask for delay, mask in self.masks.items() if delay < len(history)
        )
        return sum(delayed_values, torch.zeros_like(x)), history


class Integrator(Layer):
    gain: Tensor

    def __init__(
        self, name: str, node: nir.NIRNode, shapes: tuple[Shape, Shape], dt: float
    ) -> None:
        super().__init__(name, node, shapes, dt)
        self.register_buffer("gain", torch.tensor(np.ravel(node.r) * dt))

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        voltage = x * self.gain if state is None else state + x * self.gain
        return voltage, voltage


class Neurons(Layer):
    """A Norse cell whose initial state is zero, as in a NIR graph."""

    gain: Tensor

    def __init__(
        self, name: str, node: nir.NIRNode, shapes: tuple[Shape, Shape], dt: float
    ) -> None:
        super().__init__(name, node, shapes, dt)
        self.cell: Any
        self.cell, gain, self.state_type = convert_node_to_cell(node, dt)
        self.cell.population = name
        self.register_buffer("gain", gain)

    def forward(self, x: Tensor, state: Any, spikes: Tensor | None = None) -> tuple[Tensor, Any]:
        """With `spikes`, emit exactly those, but keep the cell's surrogate gradient."""
        if state is None or isinstance(self.node, nir.Threshold):
            state = self.state_type(*(torch.zeros_like(x) for _ in self.state_type._fields))  # type: ignore[attr-defined]
        if spikes is None:
            output, state = self.cell(x * self.gain, state)
            return output.to(x.dtype), state
        parameters = self.cell.p
        _, state = self.cell.activation(
            x * self.gain, state, disable_threshold(parameters), self.cell.dt
        )
        surrogate = threshold(state.v - parameters.v_th, parameters.method, parameters.alpha)
        output = apply_straight_through(surrogate, spikes)
        voltage = torch.where(spikes > 0, parameters.v_reset, state.v)
        return output.to(x.dtype), state._replace(v=voltage)


class DiscreteNeurons(Layer):
    def __init__(
        self, name: str, node: nir.NIRNode, shapes: tuple[Shape, Shape], dt: float
    ) -> None:
        super().__init__(name, node, shapes, dt)
        keys = nodes.list_parameter_names(nodes.NirnavLIF)
        values: list[Any] = [torch.tensor(np.ravel(getattr(node, key))) for key in keys]
        self.cell = DiscreteLIFCell(DiscreteLIFParameters._make([*values, node.rule]), dt)
        self.cell.population = name

    def forward(self, x: Tensor, state: Any, spikes: Tensor | None = None) -> tuple[Tensor, Any]:
        if spikes is None:
            output, state = self.cell(x, state)
            return output, state
        state = state or self.cell.create_initial_state(x)
        return step_discrete_lif(x, state, self.cell.p, self.cell.dt, spikes)


class Gates(Layer):
    def __init__(
        self, name: str, node: nir.NIRNode, shapes: tuple[Shape, Shape], dt: float
    ) -> None:
        super().__init__(name, node, shapes, dt)
        self.cell = GatedCell(node.gate, dt)
        self.cell.population = name

    def forward(self, x: Tensor, state: Any, spikes: Tensor | None = None) -> tuple[Tensor, Any]:
        output, state = self.cell(x, state)
        if spikes is not None:
            output = apply_straight_through(output, spikes)
        return output, state


def _pad_input(
    x: Tensor, shape: Shape, window: nodes.Window, max_padding: float = np.inf
) -> tuple[Tensor, Shape]:
    """Return the images, and the padding that is left to the operation, where a trace sees it."""
    images = x.reshape(-1, *shape)
    if all(before == after <= max_padding for before, after in window.padding):
        return images, tuple(before for before, _ in window.padding)
    sizes = [size for sides in window.padding[::-1] for size in sides]
    return functional.pad(images, sizes), (0,) * len(window.padding)


# The first entry that matches a node applies.
LAYER_TYPES: tuple[tuple[type | tuple[type, ...], type[Layer]], ...] = (
    (nodes.MATRICES, Matrix),
    (nodes.CONVOLUTIONS, Convolution),
    (nodes.POOLINGS, Pooling),
    (nir.Scale, Scale),
    (nir.Delay, Delay),
    (nir.I, Integrator),
    (nodes.NirnavGatedCell, Gates),
    (nodes.NirnavLIF, DiscreteNeurons),
    (nodes.NEURONS, Neurons),
    (nir.NIRNode, Layer),
)
