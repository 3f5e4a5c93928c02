"""Which convolutions run on Lava's Conv process, and their parameters in its conventions.

Conv takes one step, has no rounding, and wraps each sum to 24 bits. Its ports are whole images in
(x, y, channel) order. Any other convolution is unrolled into a sparse matrix.
"""

import math
from collections.abc import Container, Hashable, Sequence
from dataclasses import replace

import numpy as np

from nir_nav.arrays import Array
from nir_nav.ir.convolution import Convolution, ImageShape
from nir_nav.ir.gates import Gate
from nir_nav.ir.neurons import ZeroResetLIF
from nir_nav.ir.program import INPUT, Program, Projection
from nir_nav.ir.quantized import is_quantized
from nir_nav.targets.loihi2.host import group_by_decay
from nir_nav.targets.loihi2.netlist import CONV_SUM_LIMIT, ConvKernel
from nir_nav.targets.loihi2.schedule import Schedule

MAX_CONV_PARAMETER = 127  # Conv stores its kernel size, stride, padding and groups as int8


class ConvPlan:
    """kernels: for each group of parallel projections that runs on Conv, its kernel.

    neuron_orders: for their populations, the neuron at each index of its own block.
    """

    def __init__(self, program: Program, schedule: Schedule, host_names: Container[str]) -> None:
        self._program = program
        self._host_names = host_names
        self.kernels: dict[tuple[Projection, ...], ConvKernel] = {}
        self.neuron_orders: dict[str, Array] = {}
        if not is_quantized(program):
            return  # the target's stock processes are used for their integer arithmetic
        groups: dict[Hashable, list[Projection]] = {}
        for projection in program.projections:
            weights = projection.weights
            # The host delays its own input, so each connection from it takes one step.
            takes_one_step = projection.source == INPUT or schedule.get_lava_delay(projection) == 1
            is_exact = takes_one_step and not program.is_rounded(projection)
            if isinstance(weights, Convolution) and is_exact:
                key = (projection.source, projection.target, projection.delay, weights.geometry)
                groups.setdefault(key, []).append(projection)
        # Where two need a population in different orders, the smaller one is unrolled.
        for group in sorted(groups.values(), key=lambda group: -group[0].weights.nnz):
            self._add_projections(group)

    def _add_projections(self, projections: Sequence[Projection]) -> None:
        first = projections[0]
        kernel = _convert_kernel(projections)
        parameters = (*kernel.mantissas.shape[2:4], *kernel.stride, *kernel.padding)
        if max(parameters) > MAX_CONV_PARAMETER:
            return
        images = [(first.target, first.weights.output_shape)]
        if first.source != INPUT:  # sums of the input are checked when it is encoded
            if not self._program.is_spiking(first.source) or kernel.max_gain >= CONV_SUM_LIMIT:
                return
            images.append((first.source, first.weights.input_shape))
        orders = dict(self.neuron_orders)
        for name, shape in images:
            order = _compute_neuron_order(shape)
            has_same_order = np.array_equal(orders.setdefault(name, order), order)
            if not (has_same_order and self._fits_one_block(name)):
                return
        self.neuron_orders = orders
        self.kernels[tuple(projections)] = kernel

    def _fits_one_block(self, name: str) -> bool:
        """Whether the population can be one stock process, with its neurons in any order."""
        neuron = self._program.populations_by_name[name].neuron
        if isinstance(neuron, ZeroResetLIF):
            return name in self._host_names or len(group_by_decay(neuron)) == 1
        return not isinstance(neuron, Gate)


def replicate_program(program: Program, copy_count: int) -> Program:
    """As `Program.replicate_network`, but the copies of a convolution are its groups."""
    convolutions = list_convolutions(program)
    if copy_count == 1 or not convolutions:
        return program.replicate_network(copy_count)
    matrices = tuple(p for p in program.projections if p not in convolutions)
    copies = replace(program, projections=matrices).replicate_network(copy_count)
    grouped = [replace(p, weights=_replicate_weights(p.weights, copy_count)) for p in convolutions]
    return replace(copies, projections=(*copies.projections, *grouped))


def list_convolutions(program: Program) -> list[Projection]:
    """Return the projections that `replicate_program` keeps as convolutions."""
    projections = program.projections if is_quantized(program) else ()
    return [p for p in projections if isinstance(p.weights, Convolution)]


def _replicate_weights(weights: Convolution, copy_count: int) -> Convolution:
    identity = np.eye(copy_count, dtype=weights.kernel.dtype)[:, :, None, None]
    return replace(
        weights,
        kernel=np.kron(identity, weights.kernel),
        input_shape=(copy_count * weights.input_shape[0], *weights.input_shape[1:]),
        output_shape=(copy_count * weights.output_shape[0], *weights.output_shape[1:]),
    )


def _compute_neuron_order(shape: ImageShape) -> Array:
    return np.arange(math.prod(shape)).reshape(shape).T.ravel()


def _convert_kernel(projections: Sequence[Projection]) -> ConvKernel:
    convolution: Convolution = projections[0].weights
    mantissas = np.stack([projection.weights.kernel for projection in projections])
    group_count = _count_groups(mantissas.any(axis=(0, 3, 4)))
    channel_count = mantissas.shape[2] // group_count
    mantissas = np.concatenate(
        [
            filters[:, :, index * channel_count : (index + 1) * channel_count]
            for index, filters in enumerate(np.split(mantissas, group_count, axis=1))
        ],
        axis=1,
    )
    zeros_y, zeros_x = (_count_zero_taps(convolution, axis) for axis in range(2))
    mantissas = np.pad(mantissas, [(0, 0), (0, 0), (0, 0), zeros_y, zeros_x])
    return ConvKernel(
        mantissas=mantissas[..., ::-1, ::-1].transpose(0, 1, 4, 3, 2).astype(np.int32),
        exponents=[projection.exponent for projection in projections],
        input_shape=[int(size) for size in convolution.input_shape[::-1]],
        stride=[int(stride) for stride in convolution.stride[::-1]],
        padding=[
            int(convolution.padding[1] + zeros_x[0]),
            int(convolution.padding[0] + zeros_y[0]),
        ],
    )


def _count_groups(is_connected: Array) -> int:
    """Return the most equal diagonal blocks that cover `is_connected` (filters, channels)."""
    filter_count, channel_count = is_connected.shape
    filters, channels = np.nonzero(is_connected)
    divisor = math.gcd(filter_count, channel_count)
    return next(
        count
        for count in range(min(divisor, MAX_CONV_PARAMETER), 0, -1)
        if divisor % count == 0
        and np.array_equal(filters * count // filter_count, channels * count // channel_count)
    )


def _count_zero_taps(convolution: Convolution, axis: int) -> tuple[int, int]:
    """Return the zeros before and after the kernel with which equal padding on both sides gives
    the same output. Each zero before the kernel adds one to the padding.
    """
    stride = convolution.stride[axis]
    padding = convolution.padding[axis]
    read_size = (convolution.output_shape[1 + axis] - 1) * stride
    read_size += convolution.kernel.shape[2 + axis]
    unread_size = convolution.input_shape[1 + axis] + 2 * padding - read_size
    leading_count = max(0, -padding, -unread_size)
    return leading_count, max(0, unread_size + leading_count - (stride - 1))
