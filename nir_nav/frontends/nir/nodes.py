"""The supported NIR node types: their categories, parameter validation and shape inference."""

import math
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, NamedTuple

import nir
import numpy as np

from nir_nav.arrays import Floats
from nir_nav.errors import ModelError
from nir_nav.ir.firing import (
    MAX_SPIKE_COUNT,
    NO_MIN_VOLTAGE,
    Comparison,
    FiringRule,
    ResetMode,
    ResetTiming,
)
from nir_nav.ir.gates import PORT_COUNTS, Gate
from nir_nav.ir.limits import MAX_DELAY

type Shape = tuple[int, ...]

SPIKE_LEVEL_RANGE = (1, 15)  # of a gated cell that spikes, inclusive


@dataclass(eq=False)
class NirnavGatedCell(nir.NIRNode):
    """Not a NIR primitive, so `nir.read` rejects a file that contains it instead of misreading it.

    Its input is the concatenation of its ports, `size` values each.
    """

    kind: str
    size: int
    levels: int
    sharpness: float

    def __post_init__(self) -> None:
        is_spiking = self.kind in ("dsn", "ds-lstm")
        min_levels, max_levels = SPIKE_LEVEL_RANGE if is_spiking else (0, 0)
        if not (self.size >= 1 and self.sharpness > 0 and min_levels <= self.levels <= max_levels):
            raise ValueError(
                f"size {self.size}, levels {self.levels} or sharpness {self.sharpness} is out of "
                f"range; kind {self.kind!r} requires size >= 1, "
                f"{min_levels} <= levels <= {max_levels} and sharpness > 0"
            )
        self.input_type = {"input": np.array([self.size * PORT_COUNTS[self.kind]])}
        self.output_type = {"output": np.array([self.size])}

    @property
    def gate(self) -> Gate:
        return Gate(self.kind, int(self.levels), float(self.sharpness))


@dataclass(eq=False)
class NirnavLIF(nir.NIRNode):
    """A LIF neuron in discrete time, whose firing no NIR primitive states. `nir.read` rejects it.

    The first four parameters are those of `euler.Dynamics`, and the last five a FiringRule.
    v_initial: the voltage before step 0. v_min: the lowest voltage after a reset.
    Each spike raises the threshold by `adaptation_increment`, which decays in each later step.
    """

    current_decay_factor: Floats
    voltage_decay_factor: Floats
    input_gain: Floats
    bias: Floats
    v_threshold: Floats
    v_reset: Floats
    v_initial: Floats
    v_min: Floats
    adaptation_decay_factor: Floats
    adaptation_increment: Floats
    _: KW_ONLY
    reset_mode: ResetMode
    reset_timing: ResetTiming
    comparison: Comparison
    max_spike_count: int
    refractory_step_count: int

    def __post_init__(self) -> None:
        rule = self.rule
        rule.encode_fields()  # raises ValueError for an unknown choice
        is_refractory = rule.refractory_step_count > 0
        if not (
            1 <= rule.max_spike_count <= MAX_SPIKE_COUNT
            and 0 <= rule.refractory_step_count <= MAX_DELAY
            and (rule.reset_timing == "same_step" or not is_refractory)
        ):
            raise ValueError(
                f"{rule} is out of range; it requires 1 <= max_spike_count <= {MAX_SPIKE_COUNT}, "
                f"0 <= refractory_step_count <= {MAX_DELAY}, and a same_step reset if refractory"
            )
        self.input_type = {"input": np.array(np.shape(self.v_threshold))}
        self.output_type = {"output": np.array(np.shape(self.v_threshold))}

    @property
    def rule(self) -> FiringRule:
        counts = int(self.max_spike_count), int(self.refractory_step_count)
        return FiringRule(self.reset_mode, self.reset_timing, self.comparison, *counts)


def create_lif_node(name: str, rule: FiringRule, **parameters: Any) -> NirnavLIF:
    """`v_threshold` has the node's shape. Parameters that are not given have no effect."""
    shape = np.shape(parameters["v_threshold"])
    defaults = dict.fromkeys(list_parameter_names(NirnavLIF), 0.0)
    defaults |= {"input_gain": 1.0, "v_min": NO_MIN_VOLTAGE}
    arrays: dict[str, Any] = {
        key: np.array(broadcast_parameter(name, key, values, shape))
        for key, values in (defaults | parameters).items()
    }
    return NirnavLIF(**arrays, **rule._asdict())


SPIKING = (nir.CubaLIF, nir.LIF, nir.IF, nir.Threshold, NirnavLIF)
INTEGRATORS = (*SPIKING, nir.CubaLI, nir.LI, nir.I)
NEURONS = (*INTEGRATORS, NirnavGatedCell)
ELEMENTWISE = (*INTEGRATORS, nir.Scale, nir.Delay)
MATRICES = (nir.Affine, nir.Linear)
CONVOLUTIONS = (nir.Conv1d, nir.Conv2d)
POOLINGS = (nir.SumPool2d, nir.AvgPool2d)
SUPPORTED = (
    NirnavGatedCell,
    *ELEMENTWISE,
    *MATRICES,
    *CONVOLUTIONS,
    *POOLINGS,
    nir.Flatten,
    nir.Input,
    nir.Output,
)


class Window(NamedTuple):
    """The sliding window of a convolution or pooling; one entry per spatial axis."""

    kernel: Shape
    stride: Shape
    dilation: Shape
    padding: tuple[tuple[int, int], ...]  # before and after

    def compute_output_shape(self, sizes: Shape) -> Shape:
        return tuple(
            (size + sum(padding) - dilation * (kernel - 1) - 1) // stride + 1
            for size, kernel, stride, dilation, padding in zip(sizes, *self, strict=True)
        )


def list_parameter_names(node_type: type) -> list[str]:
    return [field.name for field in fields(node_type) if field.init and not field.kw_only]


def read_parameter(name: str, key: str, values: object) -> Floats:
    """Return the parameter `key` of node `name` as finite float64."""
    try:
        array = np.asarray(values, dtype=np.float64)
    except TypeError, ValueError:
        raise ModelError(
            f"node {name!r}: {key} (type {type(values).__name__}) is not numeric; pass a number or "
            f"an array of numbers"
        ) from None
    if not np.isfinite(array).all():
        raise ModelError(
            f"node {name!r}: {key} holds NaN or infinity; check whether training diverged"
        )
    return array


def broadcast_parameter(name: str, key: str, values: object, shape: Shape) -> Floats:
    """Return `values` with `shape`: reshaped if the sizes are equal, and otherwise broadcast."""
    array = read_parameter(name, key, values)
    if array.size == math.prod(shape):
        return array.reshape(shape)
    while array.ndim > len(shape) and array.shape[0] == 1:
        array = array[0]
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise ModelError(
            f"node {name!r}: {key} has shape {array.shape}, which does not broadcast to {shape}; "
            f"pass a scalar, or one value per neuron"
        ) from None


def read_window(name: str, node: nir.NIRNode) -> Window:
    axis_count = 1 if isinstance(node, nir.Conv1d) else 2

    def read_sizes(key: str, values: object, minimum: int = 1) -> Shape:
        sizes = broadcast_parameter(name, key, values, (axis_count,))
        if (sizes < minimum).any() or (sizes % 1).any():
            raise ModelError(
                f"node {name!r}: {key} is {sizes.tolist()}; each entry must be a whole number of "
                f"at least {minimum}"
            )
        return tuple(int(size) for size in sizes)

    is_pooling = isinstance(node, POOLINGS)
    if not is_pooling and np.ndim(node.weight) != axis_count + 2:
        raise ModelError(
            f"node {name!r}: weight must have {axis_count + 2} axes, but has shape "
            f"{np.shape(node.weight)}"
        )
    kernel = read_sizes("kernel_size", node.kernel_size if is_pooling else node.weight.shape[2:])
    dilation = read_sizes("dilation", 1 if is_pooling else node.dilation)
    if isinstance(node.padding, str):
        totals = [
            spacing * (size - 1) * (node.padding == "same")
            for size, spacing in zip(kernel, dilation, strict=True)
        ]
        padding = tuple((total // 2, total - total // 2) for total in totals)
    else:
        padding = tuple((size, size) for size in read_sizes("padding", node.padding, minimum=0))
    return Window(kernel, read_sizes("stride", node.stride), dilation, padding)


def infer_shapes(name: str, node: nir.NIRNode, source_shape: Shape) -> tuple[Shape, Shape]:
    """Return the node's input and output shape, if its sources produce `source_shape`.

    The shapes stored in a file are often stale, so only those that the weights imply are enforced.
    """
    size = math.prod(source_shape)
    if isinstance(node, MATRICES):
        *block_shape, output_size, input_size = node.weight.shape
        if size == math.prod(block_shape) * input_size:
            return (*block_shape, input_size), (*block_shape, output_size)
        if not block_shape and source_shape[-1] == input_size:
            return source_shape, (*source_shape[:-1], output_size)
        raise _create_shape_error(name, (*block_shape, input_size), source_shape)
    if isinstance(node, CONVOLUTIONS + POOLINGS):
        return _infer_windowed_shapes(name, node, source_shape)
    if isinstance(node, NirnavGatedCell):
        if size != node.input_type["input"][0]:
            raise _create_shape_error(name, tuple(node.input_type["input"]), source_shape)
        return (size,), (int(node.size),)
    if isinstance(node, nir.Flatten):
        start = int(node.start_dim) % len(source_shape)
        end = int(node.end_dim) % len(source_shape) + 1
        return source_shape, (
            *source_shape[:start],
            math.prod(source_shape[start:end]),
            *source_shape[max(start, end) :],
        )
    return source_shape, source_shape


def _infer_windowed_shapes(
    name: str, node: nir.NIRNode, source_shape: Shape
) -> tuple[Shape, Shape]:
    window = read_window(name, node)
    axis_count = len(window.kernel)
    size = math.prod(source_shape)
    spatial_shape = source_shape[-axis_count:]
    input_channels = size // math.prod(spatial_shape)
    output_channels = input_channels
    if isinstance(node, CONVOLUTIONS):
        output_channels = node.weight.shape[0]
        input_channels = node.weight.shape[1] * int(node.groups)
        if node.groups < 1 or output_channels % int(node.groups):
            raise ModelError(
                f"node {name!r}: {output_channels} output channels do not split into "
                f"{node.groups} groups; set groups to a positive divisor of {output_channels}"
            )
        if (
            len(spatial_shape) < axis_count or input_channels * math.prod(spatial_shape) != size
        ) and node.input_shape is not None:
            spatial_shape = tuple(int(length) for length in np.atleast_1d(node.input_shape))
    if (
        len(spatial_shape) != axis_count
        or input_channels * math.prod(spatial_shape) != size
        or min(window.compute_output_shape(spatial_shape)) < 1
    ):
        expected = f"{input_channels} channels of at least {window.kernel}"
        raise _create_shape_error(name, expected, source_shape)
    output_shape = (output_channels, *window.compute_output_shape(spatial_shape))
    return (input_channels, *spatial_shape), output_shape


def _create_shape_error(name: str, expected: object, source_shape: Shape) -> ModelError:
    return ModelError(
        f"node {name!r} takes {expected} but receives shape {source_shape}; check its edges"
    )
