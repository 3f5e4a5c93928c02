"""The native kernel's convolutions, which add a kernel's weights for each event.

Sums are accumulated with the filter as the last axis, so that an event adds contiguous runs.
"""

from numba import int64, njit, uint64

from nir_nav.arrays import Array
from nir_nav.backends.native.tables import (
    PRODUCT_SUM_OVERFLOWS,
    Index,
    Row,
    State,
    Tables,
)
from nir_nav.kernels.arithmetic import apply_exponent, is_out_of_range


@njit(_nrt=False)
def convolve_spikes(
    tables: Tables, state: State, projection: Row, start: Index, stop: Index
) -> None:
    """Add the convolution of the spikes that events[start:stop] list to `state.activations`."""
    if start == stop:
        return
    geometry = tables.convolutions[projection.convolution_index]
    sums = state.product_sums
    position_count = uint64(geometry.output_height * geometry.output_width)
    filter_count = uint64(geometry.filter_count)
    for i in range(position_count * filter_count):
        sums[i] = 0
    for k in range(start, stop):
        _add_event(tables.kernels, geometry, int64(state.events[k]), None, uint64(0), sums)
    for position in range(position_count):
        for index in range(filter_count):
            state.activations[index * position_count + position] += sums[
                position * filter_count + index
            ]


@njit(_nrt=False)
def convolve_values(
    tables: Tables, state: State, projection: Row, start: Index, stop: Index, value_offset: Index,
    target_index: Index,
) -> None:  # fmt: skip
    """The same for graded values, whose events each stand for two neurons."""
    geometry = tables.convolutions[projection.convolution_index]
    sums = state.wide_product_sums
    position_count = uint64(geometry.output_height * geometry.output_width)
    filter_count = uint64(geometry.filter_count)
    for i in range(position_count * filter_count):
        sums[i] = projection.rounding_offset
    for k in range(start, stop):
        for neuron in (uint64(state.events[k]), state.events[k] + uint64(1)):
            if state.values[value_offset + neuron] != 0:
                _add_event(
                    tables.kernels,
                    geometry,
                    int64(neuron),
                    state.values,
                    value_offset + neuron,
                    sums,
                )
    limit = tables.registers.product_sum_limit >> max(projection.exponent, 0)
    overflow_count = 0
    for position in range(position_count):
        for index in range(filter_count):
            total = sums[position * filter_count + index]
            overflow_count += is_out_of_range(total, limit)
            state.activations[index * position_count + position] += apply_exponent(
                total, projection.exponent
            )
    state.overflows[target_index, PRODUCT_SUM_OVERFLOWS] += overflow_count


@njit(_nrt=False)
def _add_event(
    kernels: Array,
    geometry: Row,
    neuron: int,
    values: Array | None,
    value_index: Index,
    sums: Array,
) -> None:
    """Add the weights of source `neuron` to `sums`, times `values[value_index]` unless None."""
    image_row, x = divmod(neuron, geometry.input_width)
    channel, y = divmod(image_row, geometry.input_height)
    last_row, first_tap = divmod(y + geometry.padding_y, geometry.stride_y)
    last_column, phase = divmod(x + geometry.padding_x, geometry.stride_x)
    first_column = last_column - geometry.run_length + 1
    skipped_count = max(-first_column, 0)
    column_count = min(last_column + 1, geometry.output_width) - first_column - skipped_count
    if column_count <= 0:
        return
    length = uint64(column_count * geometry.filter_count)
    row = last_row + 1
    for tap in range(first_tap, geometry.kernel_height, geometry.stride_y):
        row -= 1
        if not 0 <= row < geometry.output_height:
            continue
        run_index = (channel * geometry.kernel_height + tap) * geometry.stride_x + phase
        weight_index = (run_index * geometry.run_length + skipped_count) * geometry.filter_count
        weight_offset = uint64(geometry.kernel_offset + weight_index)
        position = row * geometry.output_width + first_column + skipped_count
        sum_offset = uint64(position * geometry.filter_count)
        if values is None:
            for i in range(length):
                sums[sum_offset + i] += kernels[weight_offset + i]
        else:
            value = values[value_index]
            for i in range(length):
                sums[sum_offset + i] += kernels[weight_offset + i] * value
