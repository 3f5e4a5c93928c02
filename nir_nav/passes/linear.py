"""Every stateless NIR node as weights and a bias over its flattened input."""

import math
from typing import Any

import nir
import numpy as np
from scipy import sparse

from nir_nav.arrays import Floats
from nir_nav.frontends.nir import nodes
from nir_nav.frontends.nir.nodes import Shape
from nir_nav.ir import limits
from nir_nav.ir.convolution import Convolution
from nir_nav.ir.weights import Weights

# A kernel holds zeros between its groups. If that makes it larger than this, it is unrolled.
MAX_GROUPED_KERNEL_SIZE = 1 << 22


def create_affine_map(
    name: str, node: nir.NIRNode, input_shape: Shape, output_shape: Shape
) -> tuple[Weights | None, Floats | None]:
    """Return the matrix, or None for the identity, and the bias, or None if there is none."""
    stored_bias = getattr(node, "bias", None)
    if isinstance(node, nodes.MATRICES):
        bias = (
            None
            if stored_bias is None
            else nodes.broadcast_parameter(name, "bias", stored_bias, output_shape).ravel()
        )
        weight = nodes.read_parameter(name, "weight", node.weight)
        limits.check_limit(
            f"node {name!r}",
            math.prod(output_shape) * input_shape[-1],
            limits.MAX_WEIGHTS,
            "weights",
        )
        if len(input_shape) == 1:
            return sparse.csr_matrix(weight), bias
        blocks = np.broadcast_to(weight, (*output_shape, input_shape[-1])).reshape(
            -1, *weight.shape[-2:]
        )
        diagonal = np.arange(len(blocks) + 1)
        return sparse.bsr_matrix((blocks.copy(), diagonal[:-1], diagonal)).tocsr(), bias
    if isinstance(node, nodes.CONVOLUTIONS):
        weight = nodes.read_parameter(name, "weight", node.weight)
        bias = nodes.broadcast_parameter(
            name, "bias", 0 if stored_bias is None else stored_bias, output_shape[:1]
        )
        matrix = _create_convolution(
            name, nodes.read_window(name, node), weight, input_shape, output_shape
        )
        return matrix, np.repeat(bias, math.prod(output_shape[1:]))
    if isinstance(node, nodes.POOLINGS):
        window = nodes.read_window(name, node)
        coefficient = 1 / math.prod(window.kernel) if isinstance(node, nir.AvgPool2d) else 1.0
        weight = np.broadcast_to(coefficient, (input_shape[0], 1, *window.kernel))
        return _create_convolution(name, window, weight, input_shape, output_shape), None
    if isinstance(node, nir.Scale):
        return sparse.diags(np.ravel(node.scale), format="csr"), None
    return None, None


def _create_convolution(
    name: str, window: nodes.Window, weight: Floats, input_shape: Shape, output_shape: Shape
) -> Weights:
    """weight: (output channels, input channels per group, *kernel)."""
    group_count = input_shape[0] // weight.shape[1]
    spans = [
        (size - 1) * step + 1 for size, step in zip(window.kernel, window.dilation, strict=True)
    ]
    kernel_size = len(weight) * input_shape[0] * math.prod(spans)
    if group_count > 1 and kernel_size > MAX_GROUPED_KERNEL_SIZE:
        weight_count = math.prod(output_shape) * weight[0].size
        limits.check_limit(f"node {name!r}", weight_count, limits.MAX_WEIGHTS, "weights")
        shapes = [(shape[0] // group_count, *shape[1:]) for shape in (input_shape, output_shape)]
        groups = (
            _create_convolution(name, window, part, *shapes)
            for part in np.split(weight, group_count)
        )
        return sparse.block_diag([group.tocsr() for group in groups], format="csr")
    limits.check_limit(f"node {name!r}", kernel_size, limits.MAX_WEIGHTS, "weights")
    kernel = np.zeros(
        (group_count, len(weight) // group_count, group_count, weight.shape[1], *spans)
    )
    taps: Any = (..., *(slice(None, None, step) for step in window.dilation))
    for index, part in enumerate(np.split(weight, group_count)):
        kernel[index, :, index][taps] = part
    # A 1-D convolution gets a height of 1.
    height, width = (1, *spans)[-2:]
    input_height, input_width = (1, *input_shape[1:])[-2:]
    output_height, output_width = (1, *output_shape[1:])[-2:]
    stride_y, stride_x = (1, *window.stride)[-2:]
    padding_y, padding_x = (0, *(before for before, _ in window.padding))[-2:]
    return Convolution(
        kernel.reshape(len(weight), input_shape[0], height, width),
        (input_shape[0], input_height, input_width),
        (output_shape[0], output_height, output_width),
        (stride_y, stride_x),
        (padding_y, padding_x),
    ).drop_unused_taps()
