"""The native kernel's projections: each adds its source's output to `State.activations`."""

from numba import njit, uint64

from nir_nav.arrays import Array
from nir_nav.backends.native.convolution import convolve_spikes, convolve_values
from nir_nav.backends.native.tables import (
    LIST_LENGTH,
    LIST_MAGNITUDE,
    LIST_PEAK,
    LIST_START,
    PRODUCT_SUM_OVERFLOWS,
    Index,
    Row,
    State,
    Tables,
    locate_events,
    locate_values,
)
from nir_nav.kernels.arithmetic import apply_exponent, is_integer, is_out_of_range, round_product
from nir_nav.kernels.intrinsics import TILE_WIDTH, add_row_pairs, add_rows, prefetch_lines

INT16_LIMIT = 1 << 15
MAX_HEADER_VALUE = float((1 << 32) - 1)
# Numba makes a float of an unsigned plus a signed integer, so index arithmetic uses these.
UNSIGNED_1 = uint64(1)
UNSIGNED_2 = uint64(2)
TILE_STRIDE = uint64(TILE_WIDTH)
PREFETCH_DISTANCE = uint64(4)  # sparse rows


@njit(inline="always")
def add_projection(
    tables: Tables, state: State, projection: Row, step: Index, target_index: Index
) -> None:
    source = tables.populations[projection.source]
    source_step = step - projection.delay
    header = locate_events(source, source_step)
    start = header + LIST_START
    stop = start + uint64(state.events[header + LIST_LENGTH])
    if source.sends_values:
        value_offset = locate_values(source, source_step)
        if projection.convolution_index >= 0:
            convolve_values(tables, state, projection, start, stop, value_offset, target_index)
        elif projection.rounds_products:
            _add_rounded_products(tables, state, projection, start, stop, value_offset)
        else:
            _add_graded_values(tables, state, projection, header, value_offset, target_index)
    elif projection.convolution_index >= 0:
        convolve_spikes(tables, state, projection, start, stop)
    elif projection.is_dense:
        while start < stop:
            end = min(start + projection.max_row_count, stop)
            for column in range(projection.target_start, projection.target_stop, TILE_STRIDE):
                add_rows(
                    state.activations, column, tables.dense_weights,
                    projection.dense_offset - projection.target_start, _get_row_stride(projection),
                    state.events, start, end, None, 0, projection.weight_shift,
                )  # fmt: skip
            start = end
    else:
        _add_sparse_rows(
            tables, projection, state.events, start, stop, None, start, state.activations
        )


@njit(inline="always")
def list_graded_events(state: State, population: Row, step: Index) -> None:
    """Build the event list of a population's graded output, once for all of its projections."""
    offset = locate_values(population, step)
    header = locate_events(population, step)
    stop = header + LIST_START
    for j in range(uint64(0), population.value_stride, UNSIGNED_2):
        state.events[stop] = j
        stop += uint64(
            (state.values[offset + j] != 0) | (state.values[offset + j + UNSIGNED_1] != 0)
        )
    magnitude = 0.0
    peak = 0.0
    for k in range(header + LIST_START, stop):
        index = offset + state.events[k]
        first = abs(float(state.values[index]))
        second = abs(float(state.values[index + UNSIGNED_1]))
        magnitude += first + second
        peak = max(peak, max(first, second))
    state.events[header + LIST_LENGTH] = stop - header - LIST_START
    state.events[header + LIST_MAGNITUDE] = min(magnitude, MAX_HEADER_VALUE)
    state.events[header + LIST_PEAK] = min(peak, MAX_HEADER_VALUE)


@njit(inline="always")
def _get_row_stride(projection: Row) -> Index:
    width = projection.target_stop - projection.target_start
    return (width + TILE_STRIDE - UNSIGNED_1) // TILE_STRIDE * TILE_STRIDE


@njit(inline="always")
def _add_sparse_rows(
    tables: Tables, projection: Row, rows: Array, start: Index, stop: Index,
    factors: Array | None, factor_offset: Index, sums: Array,
) -> None:  # fmt: skip
    """As `add_rows`, for a sparse matrix and all of its columns."""
    pointers = tables.sparse_pointers
    for k in range(start, stop):
        later_row = rows[min(k + PREFETCH_DISTANCE, stop - UNSIGNED_1)]
        later_entry = pointers[projection.pointer_offset + later_row]
        prefetch_lines(tables.sparse_targets, later_entry)
        prefetch_lines(tables.sparse_weights, later_entry)
        pointer = projection.pointer_offset + rows[k]
        factor = _get_factor(factors, factor_offset + rows[k])
        for entry in range(pointers[pointer], pointers[pointer + UNSIGNED_1]):
            sums[tables.sparse_targets[entry]] += tables.sparse_weights[entry] * factor


@njit
def _get_factor(factors: Array | None, index: Index) -> Index:
    if factors is None:
        return 1
    return factors[index]


@njit(_nrt=False)
def _add_rounded_products(
    tables: Tables, state: State, projection: Row, start: Index, stop: Index, value_offset: Index
) -> None:
    pointers = tables.sparse_pointers
    offset = round_product(projection.rounding_offset, projection.exponent)
    for i in range(projection.target_start, projection.target_stop):
        state.activations[i] += offset
    for k in range(start, stop):
        for source in (uint64(state.events[k]), state.events[k] + UNSIGNED_1):
            value = state.values[value_offset + source]
            if value != 0:
                pointer = projection.pointer_offset + source
                for entry in range(pointers[pointer], pointers[pointer + UNSIGNED_1]):
                    product = round_product(
                        tables.sparse_weights[entry] * value, projection.exponent
                    )
                    state.activations[tables.sparse_targets[entry]] += product


@njit(inline="always")
def _add_graded_values(
    tables: Tables, state: State, projection: Row, header: Index, value_offset: Index,
    target_index: Index,
) -> None:  # fmt: skip
    exponent = projection.exponent
    target_start = projection.target_start
    target_stop = projection.target_stop
    start = header + LIST_START
    stop = start + uint64(state.events[header + LIST_LENGTH])
    limit = tables.registers.product_sum_limit >> max(exponent, 0)
    bound = float(state.events[header + LIST_MAGNITUDE]) * tables.registers.max_weight_magnitude
    if is_integer(state.product_sums.dtype.type(0)) and bound + projection.rounding_offset >= limit:
        # The sum might overflow, so add one row at a time in 64 bits, and count.
        wide_sums = state.wide_product_sums
        _sum_products(tables, state, projection, start, stop, value_offset, UNSIGNED_1, wide_sums)
        for i in range(target_start, target_stop):
            state.overflows[target_index, PRODUCT_SUM_OVERFLOWS] += is_out_of_range(
                wide_sums[i], limit
            )
            state.activations[i] += apply_exponent(wide_sums[i], exponent)
        return
    sums = state.product_sums
    if projection.is_paired and state.events[header + LIST_PEAK] < INT16_LIMIT:
        for i in range(target_start, target_stop):
            sums[i] = projection.rounding_offset
        for column in range(target_start, target_stop, TILE_STRIDE):
            add_row_pairs(
                sums, column, tables.paired_weights,
                projection.paired_offset - UNSIGNED_2 * target_start, _get_row_stride(projection),
                state.events, start, stop, state.values, value_offset, projection.weight_shift,
            )  # fmt: skip
    else:
        all_rows = uint64(len(state.nonzero_sources))
        _sum_products(tables, state, projection, start, stop, value_offset, all_rows, sums)
    for i in range(target_start, target_stop):
        state.activations[i] += apply_exponent(sums[i], exponent)


@njit(inline="always")
def _sum_products(
    tables: Tables, state: State, projection: Row, start: Index, stop: Index, value_offset: Index,
    rows_per_call: Index, sums: Array,
) -> None:  # fmt: skip
    """Fill `sums` with the weighted sum of the values that events[start:stop] list."""
    sources = state.nonzero_sources
    count = uint64(0)
    for k in range(start, stop):
        for j in (uint64(state.events[k]), state.events[k] + UNSIGNED_1):
            sources[count] = j
            count += uint64(state.values[value_offset + j] != 0)
    for i in range(projection.target_start, projection.target_stop):
        sums[i] = projection.rounding_offset
    if not projection.is_dense:
        _add_sparse_rows(
            tables, projection, sources, uint64(0), count, state.values, value_offset, sums
        )
        return
    for first in range(uint64(0), count, rows_per_call):
        for column in range(projection.target_start, projection.target_stop, TILE_STRIDE):
            add_rows(
                sums, column, tables.dense_weights,
                projection.dense_offset - projection.target_start, _get_row_stride(projection),
                sources, first, min(first + rows_per_call, count), state.values, value_offset,
                projection.weight_shift,
            )  # fmt: skip
