"""A convolution as the weights of a projection, with the operators of the matrix that it equals."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from nir_nav.arrays import Array
from nir_nav.ir import limits

type ImageShape = tuple[int, int, int]  # channels, height, width; a vector is in that order


@dataclass(frozen=True, eq=False)
class Convolution:
    """output[f, y, x] = the sum of kernel[f, c, i, j] * input[c, y', x'], where
    (y', x') = (y, x) * stride + (i, j) - padding, and the input is zero outside its shape.

    Dilation and groups are zeros in `kernel`, and a 1-D convolution has a height of 1.
    padding: before each axis; the output shape implies the padding after it.
    """

    kernel: Array
    input_shape: ImageShape
    output_shape: ImageShape
    stride: tuple[int, int]
    padding: tuple[int, int]

    @property
    def shape(self) -> tuple[int, int]:
        return math.prod(self.output_shape), math.prod(self.input_shape)

    @cached_property
    def nnz(self) -> int:
        """The nonzero entries of the matrix, which are the synapses."""
        return sum(
            np.count_nonzero(weights) * len(range(rows.start, rows.stop)) * (cols.stop - cols.start)
            for weights, (rows, cols), _ in self._iterate_taps()
        )

    @property
    def geometry(self) -> tuple[object, ...]:
        return self.kernel.shape, self.input_shape, self.output_shape, self.stride, self.padding

    def __abs__(self) -> Convolution:
        return replace(self, kernel=np.abs(self.kernel))

    def __matmul__(self, vector: Array) -> Array:
        image = vector.reshape(self.input_shape)
        output = np.zeros(self.output_shape, np.result_type(self.kernel, vector))
        for weights, outputs, inputs in self._iterate_taps():
            output[:, *outputs] += np.tensordot(weights, image[:, *inputs], 1)
        return output.ravel()

    def count_fan_out(self) -> Array:
        """Return (sources,): the nonzero entries of each column of the matrix."""
        counts = np.zeros(self.input_shape, np.int64)
        for weights, _, inputs in self._iterate_taps():
            counts[:, *inputs] += np.count_nonzero(weights, axis=0)[:, None, None]
        return counts.ravel()

    def drop_unused_taps(self) -> Convolution:
        """Return a copy with zeros at the kernel positions that only ever read the padding."""
        kernel = self.kernel.copy()
        for axis in range(2):
            for tap in range(kernel.shape[2 + axis]):
                if self._locate_tap(axis, tap) is None:
                    np.moveaxis(kernel, 2 + axis, 0)[tap] = 0
        return replace(self, kernel=kernel)

    def tocsr(self) -> sparse.csr_matrix:
        """Return the unrolled matrix. The name is scipy's, so that all weights have this method."""
        limits.check_limit("unrolling a convolution", self.nnz, limits.MAX_WEIGHTS, "weights")
        row_indices = np.arange(self.shape[0], dtype=np.int32).reshape(self.output_shape)
        column_indices = np.arange(self.shape[1], dtype=np.int32).reshape(self.input_shape)
        rows, columns = np.empty((2, self.nnz), np.int32)
        values = np.empty(self.nnz, self.kernel.dtype)
        offset = 0
        for weights, outputs, inputs in self._iterate_taps():
            filters, channels = np.nonzero(weights)
            tap_rows = row_indices[:, *outputs][filters]
            entries = slice(offset, offset + tap_rows.size)
            rows[entries] = tap_rows.ravel()
            columns[entries] = column_indices[:, *inputs][channels].ravel()
            values[entries] = np.repeat(weights[filters, channels], tap_rows[0].size)
            offset = entries.stop
        return sparse.csr_matrix((values, (rows, columns)), shape=self.shape)

    def _iterate_taps(self) -> Iterator[tuple[Array, tuple[slice, slice], tuple[slice, slice]]]:
        """For each kernel position with a nonzero weight that reads the input, yield its weights
        (filters, channels), the output positions that it reaches, and the input positions.
        """
        for i, j in np.argwhere(self.kernel.any(axis=(0, 1))).tolist():
            if (rows := self._locate_tap(0, i)) and (columns := self._locate_tap(1, j)):
                yield self.kernel[:, :, i, j], (rows[0], columns[0]), (rows[1], columns[1])

    def _locate_tap(self, axis: int, tap: int) -> tuple[slice, slice] | None:
        stride = self.stride[axis]
        shift = tap - self.padding[axis]
        start = max(0, -(shift // stride))
        stop = min(
            self.output_shape[1 + axis], (self.input_shape[1 + axis] - 1 - shift) // stride + 1
        )
        if start >= stop:
            return None
        return slice(start, stop), slice(
            start * stride + shift, (stop - 1) * stride + shift + 1, stride
        )


def compose_convolutions(outer: Convolution, inner: Convolution) -> Convolution | None:
    """Return one convolution that equals `outer` after `inner`, or None if none does.

    None does if `inner`, continued into `outer`'s zero padding, would read its input there.
    """
    if outer.input_shape != inner.output_shape:
        return None
    for axis in range(2):
        stride = inner.stride[axis]
        size = inner.output_shape[1 + axis]
        last_read = (outer.output_shape[1 + axis] - 1) * outer.stride[axis] - outer.padding[axis]
        reads_past_end = last_read + outer.kernel.shape[2 + axis] > size
        if outer.padding[axis] and inner.kernel.shape[2 + axis] > stride + inner.padding[axis]:
            return None
        if reads_past_end and size * stride - inner.padding[axis] < inner.input_shape[1 + axis]:
            return None
    filter_count, _, outer_height, outer_width = outer.kernel.shape
    _, channel_count, height, width = inner.kernel.shape
    stride_y, stride_x = inner.stride
    shape = (
        filter_count,
        channel_count,
        (outer_height - 1) * stride_y + height,
        (outer_width - 1) * stride_x + width,
    )
    if math.prod(shape) > limits.MAX_WEIGHTS:
        return None
    kernel = np.zeros(shape)
    for i, j in np.argwhere(outer.kernel.any(axis=(0, 1))).tolist():
        window = kernel[:, :, i * stride_y :, j * stride_x :][:, :, :height, :width]
        window += np.tensordot(outer.kernel[:, :, i, j], inner.kernel, 1)
    return Convolution(
        kernel,
        inner.input_shape,
        outer.output_shape,
        (outer.stride[0] * stride_y, outer.stride[1] * stride_x),
        (
            outer.padding[0] * stride_y + inner.padding[0],
            outer.padding[1] * stride_x + inner.padding[1],
        ),
    ).drop_unused_taps()
