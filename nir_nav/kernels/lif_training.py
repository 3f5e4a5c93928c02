"""Forward and backward kernels for whole sequences through LIF layers and leaky read-outs.

Sequences are (steps, batch, neurons). `nn.fused` wraps the kernels in autograd functions.
"""

from typing import Any, NamedTuple

import numpy as np

from nir_nav.arrays import Array
from nir_nav.kernels import arithmetic
from nir_nav.kernels.caching import cached_njit
from nir_nav.kernels.intrinsics import (
    BLOCK_ROW_COUNT,
    STRIP_WIDTH,
    TILE_WIDTH,
    add_rows,
    copy_aligned,
    multiply_block,
)

CHUNK_ROW_COUNT = 240  # rows of a tall matrix that fit in the cache together
# The rows of `decay_factors`, which is (2, neurons).
CURRENT_ROW = 0
VOLTAGE_ROW = 1
# A silent neuron's gradient would decay into subnormal numbers, which are very slow.
MIN_GRADIENT_MAGNITUDE = 1e-30


class LifState(NamedTuple):
    """A layer's state between calls, each (batch, neurons). No gradient flows through it."""

    current: Array
    voltage: Array
    spikes: Array


def pad_to_tiles(matrix: Array) -> Array:
    """Return `matrix` with its rows padded to a multiple of TILE_WIDTH, as `add_rows` requires."""
    padding = -matrix.shape[1] % TILE_WIDTH
    return np.ascontiguousarray(np.pad(matrix, ((0, 0), (0, padding))) if padding else matrix)


def pack_strips(matrix: Array) -> Array:
    """Return `matrix` in the layout of the `strips` of `multiply_block`."""
    padded = pad_to_tiles(matrix)
    strip_count = padded.shape[1] // STRIP_WIDTH
    return copy_aligned(padded.reshape(len(padded), strip_count, STRIP_WIDTH).swapaxes(0, 1))


@cached_njit()
def run_lif_forward(
    inputs: Array,
    feedback: Array,
    decay_factors: Array,
    registers: arithmetic.RegisterFormat,
    group_bounds: Array,
    threshold: Any,
    surrogate_height: Any,
    state: LifState,
    spikes: Array,
    surrogate_gradients: Array,
) -> None:
    """Fill `spikes` and `surrogate_gradients`, and update the current and voltage of `state`."""
    step_count, batch_size, neuron_count = inputs.shape
    currents, voltages, previous_spikes = state
    activation = np.zeros(feedback.shape[1], currents.dtype)
    spike_indices = np.empty(neuron_count + 1, np.uint32)
    float_type = inputs.dtype.type
    register_type = currents.dtype.type
    inverse_threshold = float_type(1) / float_type(threshold)
    for step in range(step_count):
        for batch_index in range(batch_size):
            # Each group overwrites its own spikes, so that later groups read this step's.
            latest_spikes = spikes[step, batch_index]
            for i in range(neuron_count):
                latest_spikes[i] = previous_spikes[batch_index, i]
            for group in range(len(group_bounds) - 1):
                start = group_bounds[group]
                stop = group_bounds[group + 1]
                for k in range(start, stop):
                    activation[k] = inputs[step, batch_index, k]
                spike_count = _list_spike_indices(latest_spikes[: len(feedback)], spike_indices)
                _add_selected_rows(activation, feedback, spike_indices, spike_count)
                for k in range(start, stop):
                    currents[batch_index, k] = arithmetic.wrap_value(
                        arithmetic.integrate_current(
                            currents[batch_index, k],
                            decay_factors[CURRENT_ROW, k],
                            activation[k],
                            registers,
                        ),
                        registers.state_limit,
                    )
                for k in range(start, stop):
                    voltages[batch_index, k] = arithmetic.saturate_value(
                        arithmetic.integrate_voltage(
                            voltages[batch_index, k],
                            decay_factors[VOLTAGE_ROW, k],
                            currents[batch_index, k],
                            registers,
                        ),
                        registers.state_limit,
                    )
                for k in range(start, stop):
                    voltage = voltages[batch_index, k]
                    distance = abs(float_type(voltage) * inverse_threshold - float_type(1))
                    triangle = max(float_type(1) - distance, float_type(0))
                    surrogate_gradients[step, batch_index, k] = surrogate_height * triangle
                    latest_spikes[k] = float_type(voltage > threshold)
                    voltages[batch_index, k] = register_type(0) if voltage > threshold else voltage
        previous_spikes = spikes[step]


@cached_njit(fastmath=True)
def run_lif_backward(
    grad_spikes: Array,
    spikes: Array,
    surrogate_gradients: Array,
    feedback_strips: Array,
    decay_factors: Array,
    group_bounds: Array,
    grad_inputs: Array,
) -> None:
    """Fill `grad_inputs`, the gradient with respect to each step's activation, last step first."""
    step_count, batch_size, neuron_count = spikes.shape
    float_type = spikes.dtype.type
    padded_batch_size = batch_size + -batch_size % BLOCK_ROW_COUNT
    padded_width = neuron_count + -neuron_count % TILE_WIDTH
    grad_voltages = np.zeros((batch_size, neuron_count), spikes.dtype)
    grad_currents = np.zeros((padded_batch_size, neuron_count), spikes.dtype)
    grad_recurrent = np.zeros((padded_batch_size, padded_width), spikes.dtype)
    min_magnitude = float_type(MIN_GRADIENT_MAGNITUDE)
    for step in range(step_count - 1, -1, -1):
        for group in range(len(group_bounds) - 2, -1, -1):
            start = group_bounds[group]
            stop = group_bounds[group + 1]
            start_strip: Any = np.int64(start) // STRIP_WIDTH
            stop_strip: Any = -(-np.int64(stop) // STRIP_WIDTH)
            for strip in range(start_strip, min(stop_strip, len(feedback_strips))):
                for row in range(0, batch_size, BLOCK_ROW_COUNT):
                    multiply_block(
                        grad_recurrent, grad_currents, feedback_strips,
                        row, strip, neuron_count, padded_width,
                    )  # fmt: skip
            for batch_index in range(batch_size):
                for k in range(start, stop):
                    spike_term = (
                        grad_spikes[step, batch_index, k] + grad_recurrent[batch_index, k]
                    ) * surrogate_gradients[step, batch_index, k]
                    decay_term = (
                        grad_voltages[batch_index, k]
                        * decay_factors[VOLTAGE_ROW, k]
                        * (float_type(1) - spikes[step, batch_index, k])
                    )
                    grad_voltages[batch_index, k] = spike_term + decay_term
                for k in range(start, stop):
                    gradient = (
                        grad_voltages[batch_index, k]
                        + grad_currents[batch_index, k] * decay_factors[CURRENT_ROW, k]
                    )
                    gradient = gradient if abs(gradient) > min_magnitude else float_type(0)
                    grad_inputs[step, batch_index, k] = gradient
                    grad_currents[batch_index, k] = gradient


@cached_njit()
def sum_outer_products(spikes: Array, gradients: Array) -> Array:
    """Return spikes.T @ gradients, for binary `spikes` and `gradients` padded to tiles."""
    source_count = spikes.shape[1]
    total = np.zeros((source_count, gradients.shape[1]), gradients.dtype)
    spike_indices = np.empty(source_count + 1, np.uint32)
    rows_by_source = np.empty((source_count, CHUNK_ROW_COUNT), np.uint32)
    for start in range(0, len(spikes), CHUNK_ROW_COUNT):
        row_counts = np.zeros(source_count, np.uint32)
        for row in range(start, min(start + CHUNK_ROW_COUNT, len(spikes))):
            for k in range(_list_spike_indices(spikes[row], spike_indices)):
                rows_by_source[spike_indices[k], row_counts[spike_indices[k]]] = row
                row_counts[spike_indices[k]] += 1
        for source in range(source_count):
            _add_selected_rows(total[source], gradients, rows_by_source[source], row_counts[source])
    return total


@cached_njit()
def multiply_spikes(spikes: Array, weights: Array, bias: Array) -> Array:
    """Return spikes @ weights + bias, for binary `spikes` and `weights` padded to tiles."""
    total = np.empty((len(spikes), len(bias)), weights.dtype)
    spike_indices = np.empty(spikes.shape[1] + 1, np.uint32)
    row_sum = np.zeros(weights.shape[1], total.dtype)
    for row in range(len(spikes)):
        for i in range(len(bias)):
            row_sum[i] = bias[i]
        spike_count = _list_spike_indices(spikes[row], spike_indices)
        _add_selected_rows(row_sum, weights, spike_indices, spike_count)
        for i in range(len(bias)):
            total[row, i] = row_sum[i]
    return total


@cached_njit(inline="always")
def _add_selected_rows(total: Array, matrix: Array, rows: Array, row_count: int) -> None:
    """Add matrix[rows[:row_count]] to `total`. `matrix` must be padded to tiles."""
    for column in range(0, len(total), TILE_WIDTH):
        add_rows(total, column, matrix, 0, len(total), rows, 0, row_count, None, 0, 0)


@cached_njit(inline="always")
def _list_spike_indices(spikes: Array, indices: Array) -> int:
    """Write the index of each spike to `indices`, without a branch, and return their count."""
    spike_count = 0
    for i in range(len(spikes)):
        indices[spike_count] = i
        spike_count += spikes[i] > 0
    return spike_count


@cached_njit()
def run_leaky_integrator(
    inputs: Array, decay_factor: float, is_quantized: bool, state: Array
) -> Array:
    """Return the value after each step, and update `state`. If `is_quantized`, a decay floors."""
    values = np.empty_like(inputs)
    for step in range(inputs.shape[0]):
        for batch_index in range(inputs.shape[1]):
            for i in range(inputs.shape[2]):
                decayed = state[batch_index, i] * decay_factor
                rounded = np.floor(decayed) if is_quantized else decayed
                state[batch_index, i] = rounded + inputs[step, batch_index, i]
                values[step, batch_index, i] = state[batch_index, i]
    return values
