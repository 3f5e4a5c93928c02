"""torch's linear operations as NIR nodes. Each converter takes its operation's arguments."""

from collections.abc import Callable
from typing import Any

import nir
import numpy as np
from torch import Tensor

from nir_nav.arrays import Floats
from nir_nav.frontends.nir.nodes import Shape

# An elementwise Affine stores a square matrix per row; above this total, a convolution replaces it.
MAX_ELEMENTWISE_WEIGHTS = 1 << 20


class UnsupportedError(Exception):
    """An option of an operation that NIR cannot express."""

    def __init__(self, option: str, remedy: str) -> None:
        super().__init__(option)
        self.remedy = remedy


# A converter's result for the `input_shape` of one sample: the node, and the node's input shape.
type ConvertedNode = tuple[nir.NIRNode, Shape]


def _copy_to_array(values: Tensor) -> Floats:
    return values.detach().numpy().copy()


def _broadcast_to_pair(values: Any) -> Floats:
    return np.broadcast_to(np.ravel(values), 2).copy()


def create_elementwise_affine(gain: Floats, offset: Floats) -> nir.NIRNode:
    """Return gain * x + offset as one diagonal matrix per row, since Scale has no bias.

    If that is large and both are constant within each channel, return a pointwise convolution.
    """
    channel_count = len(gain)
    weight_count = gain.size * gain.shape[-1]
    if gain.ndim in (2, 3) and weight_count > max(MAX_ELEMENTWISE_WEIGHTS, channel_count**2):
        parameters = np.reshape([gain, offset], (2, channel_count, -1))
        if (parameters == parameters[..., :1]).all():
            channel_gains, channel_offsets = parameters[..., 0].copy()
            kernel = np.expand_dims(np.diag(channel_gains), tuple(range(2, gain.ndim + 1)))
            node_type = nir.Conv1d if gain.ndim == 2 else nir.Conv2d
            return node_type(None, kernel, 1, 0, 1, 1, channel_offsets)
    return nir.Affine(gain[..., None] * np.eye(gain.shape[-1]), offset)


def convert_linear(input_shape: Shape, weight: Tensor, bias: Tensor | None = None) -> ConvertedNode:
    shape = (*(size for size in input_shape[:-1] if size > 1), input_shape[-1])
    node = (
        nir.Linear(_copy_to_array(weight))
        if bias is None
        else nir.Affine(_copy_to_array(weight), _copy_to_array(bias))
    )
    return node, shape


def convert_matmul(input_shape: Shape, other: Tensor) -> ConvertedNode:
    if other.ndim != 2:
        raise UnsupportedError(
            f"a product with a tensor of shape {tuple(other.shape)}",
            "multiply by a constant matrix",
        )
    return convert_linear(input_shape, other.T)


def convert_convolution(
    input_shape: Shape,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> ConvertedNode:
    axis_count = weight.ndim - 2
    node_type = nir.Conv1d if axis_count == 1 else nir.Conv2d

    def convert_sizes(sizes: Any) -> int | Floats:
        return int(np.ravel(sizes)[0]) if axis_count == 1 else _broadcast_to_pair(sizes)

    node = node_type(
        None,
        _copy_to_array(weight),
        convert_sizes(stride),
        padding if isinstance(padding, str) else convert_sizes(padding),
        convert_sizes(dilation),
        groups,
        np.zeros(len(weight)) if bias is None else _copy_to_array(bias),
    )
    return node, input_shape[-axis_count - 1 :]


def convert_avg_pool2d(
    input_shape: Shape,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> ConvertedNode:
    if (
        ceil_mode
        or (np.any(padding) and not count_include_pad)
        or divisor_override not in (None, 1)
    ):
        raise UnsupportedError(
            f"ceil_mode={ceil_mode}, count_include_pad={count_include_pad} and "
            f"divisor_override={divisor_override}",
            "set ceil_mode=False, count_include_pad=True and divisor_override to None or 1",
        )
    node_type = nir.SumPool2d if divisor_override else nir.AvgPool2d
    node = node_type(
        _broadcast_to_pair(kernel_size),
        _broadcast_to_pair(stride or kernel_size),
        _broadcast_to_pair(padding),
    )
    return node, input_shape[-3:]


def convert_avg_pool1d(
    input_shape: Shape,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> ConvertedNode:
    """NIR has no 1-D pooling, so it becomes a convolution."""
    pooling, _ = convert_avg_pool2d(
        input_shape, kernel_size, stride, padding, ceil_mode, count_include_pad
    )
    channel_count = input_shape[-2]
    weight = np.full((channel_count, 1, pooling.kernel_size[0]), 1 / pooling.kernel_size[0])
    bias = np.zeros(channel_count)
    node = nir.Conv1d(None, weight, pooling.stride[0], pooling.padding[0], 1, channel_count, bias)
    return node, input_shape[-2:]


def convert_adaptive_avg_pool2d(input_shape: Shape, output_size: Any) -> ConvertedNode:
    if (np.array(input_shape[-2:]) % _broadcast_to_pair(output_size)).any():
        raise UnsupportedError(
            f"output_size {output_size} on an input of size {input_shape[-2:]}",
            "choose an output_size that divides the input size",
        )
    return convert_avg_pool2d(
        input_shape, tuple(np.array(input_shape[-2:]) // _broadcast_to_pair(output_size))
    )


def convert_batch_norm(
    input_shape: Shape,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> ConvertedNode:
    if training or running_mean is None or running_var is None:
        raise UnsupportedError("statistics of the batch", "use track_running_stats=True")
    gain = _copy_to_array((1 if weight is None else weight) / (running_var + eps).sqrt())
    offset = (0 if bias is None else _copy_to_array(bias)) - gain * _copy_to_array(running_mean)
    shape = input_shape[1:]
    return create_elementwise_affine(
        *(np.broadcast_to(values, shape[::-1]).T.copy() for values in (gain, offset))
    ), shape


# By the name of the torch function.
CONVERTERS: dict[str, Callable[..., ConvertedNode]] = {
    "linear": convert_linear,
    "matmul": convert_matmul,
    "mm": convert_matmul,
    "conv1d": convert_convolution,
    "conv2d": convert_convolution,
    "avg_pool1d": convert_avg_pool1d,
    "avg_pool2d": convert_avg_pool2d,
    "adaptive_avg_pool2d": convert_adaptive_avg_pool2d,
    "batch_norm": convert_batch_norm,
}
