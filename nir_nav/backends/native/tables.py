"""The memory layout of the native kernel's network and state.

Everything is in a few flat arrays with unsigned indices and no slices, so that Numba emits neither
negative-index checks nor reference counts, and each inner loop is vectorized.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from nir_nav.arrays import Array
from nir_nav.ir.firing import FiringRule
from nir_nav.kernels.arithmetic import RegisterFormat

type Row = Any  # a record of one of the dtypes below
type Index = Any  # an integer; unsigned where it indexes an array

NEURON_ALIGNMENT = 16  # registers per cache line; each population starts on one

# Columns of `State.overflows`, in the order of OVERFLOW_REGISTERS.
INPUT_SUM_OVERFLOWS, CURRENT_OVERFLOWS, VOLTAGE_OVERFLOWS, PRODUCT_SUM_OVERFLOWS = range(4)

# An event list is a header, and then indices from LIST_START on. For spikes, it has each neuron
# once per spike. For graded values, it has the first neuron of each pair that is not all zero, and
# the header also holds the sum and the maximum of their magnitudes.
LIST_LENGTH, LIST_MAGNITUDE, LIST_PEAK, LIST_START = map(np.uint64, range(4))
LIST_PADDING = 8  # entries past the end, which branch-free appending may overwrite


def _create_dtype(unsigned: tuple[str, ...], signed: tuple[str, ...]) -> np.dtype[np.void]:
    return np.dtype(
        [(name, np.uint64) for name in unsigned] + [(name, np.int64) for name in signed]
    )


# Row 0 is the input. Past outputs are in ring buffers of `slot_mask + 1` slots. A gate's inputs
# are ordered by port, then by neuron.
POPULATION_DTYPE = _create_dtype(
    unsigned=(
        "size",
        "input_count",
        "is_lif",  # a ZeroResetLIF itself
        "is_programmable",
        "sends_values",
        "raster_offset",  # in bytes
        "neuron_offset",  # in every per-neuron array
        "slot_mask",
        "value_offset",  # of the ring buffer in `State.values`
        "value_stride",
        "event_offset",  # of the ring buffer in `State.events`
        "event_stride",
        "projection_start",
        "projection_stop",
        "drive_start",  # in `Tables.drive_starts`
        "drive_stop",
        "level_offset",  # in `Tables.drive_levels`
    ),
    signed=("gate_kind", *FiringRule._fields),  # gate_kind: -1 if it is not gated
)
# Weights are stored by source, for the targets from `target_start` to `target_stop`.
PROJECTION_DTYPE = _create_dtype(
    unsigned=(
        "source",
        "delay",
        "target_start",
        "target_stop",
        "is_dense",
        "dense_offset",
        "max_row_count",  # dense rows whose sum fits a 16-bit accumulator
        "is_paired",  # whether the dense weights are also in `Tables.paired_weights`
        "paired_offset",
        "pointer_offset",  # in `Tables.sparse_pointers`
        "rounds_products",  # only if it is sparse
    ),
    signed=(
        "exponent",
        "rounding_offset",
        "weight_shift",  # dense weights are stored shifted right by this
        "convolution_index",  # in `Tables.convolutions`; -1 for a matrix
    ),
)
# Kernels are stored as (channels, kernel_height, stride_x, run_length, filters). An input column
# selects an index on the third axis, and the rest is added to `run_length` adjacent output columns.
CONVOLUTION_DTYPE = _create_dtype(
    unsigned=(),
    signed=(
        "kernel_offset",  # in `Tables.kernels`
        "kernel_height",
        "run_length",
        "filter_count",
        "input_height",
        "input_width",
        "output_height",
        "output_width",
        "stride_y",
        "stride_x",
        "padding_y",
        "padding_x",
    ),
)


class Tables(NamedTuple):
    registers: RegisterFormat
    populations: Array
    projections: Array
    dense_weights: Array
    paired_weights: Array  # int8, with each two sources interleaved
    sparse_pointers: Array
    sparse_targets: Array
    sparse_weights: Array
    convolutions: Array
    kernels: Array
    current_decay_factors: Array
    voltage_decay_factors: Array
    thresholds: Array
    firing_parameters: Array  # (4, neurons) float64, if any population is programmable
    drive_starts: Array
    drive_levels: Array
    outputs: Array
    gate_curves: Array  # three tables for each row of `populations`, if any is gated
    gate_sharpness: Array


class Statistics(NamedTuple):
    """Each is (neurons,) float64, or empty if statistics are not collected."""

    input_peaks: Array
    current_peaks: Array
    voltage_peaks: Array
    event_counts: Array
    silent_counts: Array
    update_counts: Array
    previous_voltages: Array


class State(NamedTuple):
    currents: Array  # or a gate's cell states
    voltages: Array  # before the reset, which the next step applies
    firing_states: Array  # (2, neurons) float64 counters and adaptations, likewise
    events: Array
    values: Array
    spike_flags: Array
    spike_words: Array  # the memory of `spike_flags`, eight at a time
    activations: Array  # the input sums of the population being updated
    product_sums: Array  # one projection's, in the registers' type
    wide_product_sums: Array  # the same in 64 bits, if they might overflow
    nonzero_sources: Array
    overflows: Array  # (populations, registers) counts
    statistics: Array  # (fields of Statistics, neurons)


# Rows of `State.statistics`. Passing one array costs less per call than passing seven.
(
    INPUT_PEAK,
    CURRENT_PEAK,
    VOLTAGE_PEAK,
    EVENT_COUNT,
    SILENT_COUNT,
    UPDATE_COUNT,
    PREVIOUS_VOLTAGE,
) = range(len(Statistics._fields))


@njit(inline="always")
def locate_values(population: Row, step: Index) -> Index:
    return population.value_offset + (step & population.slot_mask) * population.value_stride


@njit(inline="always")
def locate_events(population: Row, step: Index) -> Index:
    return population.event_offset + (step & population.slot_mask) * population.event_stride
