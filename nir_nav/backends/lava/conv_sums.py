"""The sums of Lava's Conv process, computed with matrix products."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nir_nav.arrays import Array
from nir_nav.errors import DataError
from nir_nav.targets.loihi2.netlist import CONV_SUM_LIMIT, HOST, Netlist, reorder_images


def convolve_image(
    image: Array, weights: Array, stride: Sequence[int], padding: Sequence[int]
) -> Array:
    """Return (x, y, filters) in float64, in which sums of these integers are exact.

    image: (x, y, channels). weights: (filters, x, y, channels per group), flipped in x and y.
    """
    filter_count, width, height, channel_count = weights.shape
    group_count = image.shape[2] // channel_count
    size_x, size_y = image.shape[:2]
    padded = np.zeros(
        (group_count, size_x + 2 * padding[0], size_y + 2 * padding[1], channel_count)
    )
    interior = padded[:, padding[0] :, padding[1] :][:, :size_x, :size_y]
    interior[:] = image.reshape(size_x, size_y, group_count, channel_count).transpose(2, 0, 1, 3)
    windows = sliding_window_view(padded, (width, height), axis=(1, 2))
    windows = windows[:, :: stride[0], :: stride[1]].transpose(4, 0, 1, 2, 5, 3)
    output_x, output_y = windows.shape[2:4]
    taps = weights[:, ::-1, ::-1].reshape(group_count, -1, width, height * channel_count)
    taps = np.ascontiguousarray(taps.transpose(2, 0, 3, 1), float)
    sums = np.zeros((group_count, output_x * output_y, filter_count // group_count))
    for x in range(width):  # one column of the kernel at a time bounds the copy of the windows
        sums += windows[x].reshape(group_count, output_x * output_y, -1) @ taps[x]
    return sums.transpose(1, 0, 2).reshape(output_x, output_y, filter_count)


def check_input_sums(netlist: Netlist, inputs: Array) -> None:
    """Raise DataError if a Conv would wrap a sum of the encoded `inputs` (steps, input_size)."""
    for kernel in (c.kernel for c in netlist.convolutions if c.source <= HOST):
        peaks = np.abs(inputs).max(axis=1).astype(float)
        for step in np.flatnonzero(peaks * kernel.max_gain >= CONV_SUM_LIMIT):
            image = reorder_images(inputs[step, None], kernel.input_shape)[0]
            sums = convolve_image(image, kernel.weights, kernel.stride, kernel.padding)
            if (peak := np.abs(sums).max()) >= CONV_SUM_LIMIT:
                raise DataError(
                    f"a convolution of the input sums to {peak:,.0f} register units but Lava's "
                    f"Conv holds at most {CONV_SUM_LIMIT - 1:,}; check the input's units, or "
                    f"convert again with --calibrate on it"
                )
