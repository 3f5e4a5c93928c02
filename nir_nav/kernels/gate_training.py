"""Forward and backward kernels for whole sequences through a gated cell, in float32.

Sequences are (steps, batch, size). An empty `feedback` means that the cell has no LSTM, and
`levels` of 0 that it has no spiking neurons. `nn.fused_gates` wraps the kernels for autograd.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import float32

from nir_nav.arrays import Array
from nir_nav.kernels.caching import cached_njit

UNITY = float32(1)
HALF = float32(0.5)
# A gradient that decays would reach subnormal numbers, which are very slow.
MIN_GRADIENT_MAGNITUDE = float32(1e-20)
# The order of an LSTM's gates along the last axis, as in torch.
GATE_COUNT = 4
INPUT_GATE, FORGET_GATE, CELL_GATE, OUTPUT_GATE = range(GATE_COUNT)

_compile_kernel = cached_njit(fastmath=True, error_model="numpy")


class GateHistory(NamedTuple):
    """The values that the forward pass saves for the backward pass.

    gates: (steps, batch, GATE_COUNT * size), after their activation functions.
    outputs, cells, voltages: (steps + 1, batch, size), starting with the initial value.
    """

    gates: Array
    outputs: Array
    cells: Array
    voltages: Array


@cached_njit(inline="always")
def _approximate_tanh(x: Any) -> Any:
    """Evaluate Lambert's continued fraction at x / 2 and double it. Unlike libm, it vectorizes."""
    x = HALF * min(max(x, float32(-9)), float32(9))
    square = x * x
    numerator = x * (float32(135135) + square * (float32(17325) + square * (float32(378) + square)))
    denominator = float32(135135) + square * (
        float32(62370) + square * (float32(3150) + square * float32(28))
    )
    return (
        float32(2) * numerator * denominator / (numerator * numerator + denominator * denominator)
    )


@cached_njit(inline="always")
def _approximate_sigmoid(x: Any) -> Any:
    return HALF + HALF * _approximate_tanh(HALF * x)


@cached_njit(inline="always")
def _flush_to_zero(gradient: Any) -> Any:
    return gradient if abs(gradient) > MIN_GRADIENT_MAGNITUDE else float32(0)


@_compile_kernel
def run_gates_forward(
    inputs: Array,
    feedback: Array,
    decay_factors: Array,
    gain: Array,
    levels: int,
    history: GateHistory,
) -> None:
    """Fill `history`, whose initial values must be set."""
    step_count, batch_size, _ = inputs.shape
    size = len(gain)
    for step in range(step_count):
        if feedback.size:
            np.dot(history.outputs[step], feedback, history.gates[step])
        for batch_index in range(batch_size):
            x = inputs[step, batch_index]
            gates = history.gates[step, batch_index]
            output = history.outputs[step + 1, batch_index]
            if feedback.size:
                previous_cell = history.cells[step, batch_index]
                cell = history.cells[step + 1, batch_index]
                _step_lstm_forward(x, gates, previous_cell, cell, output)
            else:
                for k in range(size):
                    output[k] = gates[k] = x[k]
            if levels:
                previous_voltage = history.voltages[step, batch_index]
                voltage = history.voltages[step + 1, batch_index]
                decay_factor = decay_factors[step, batch_index]
                for k in range(size):
                    voltage[k] = output[k] * gain[k] + decay_factor[k] * (
                        previous_voltage[k] - output[k] * gain[k]
                    )
                for k in range(size):
                    output[k] = min(max(np.ceil(voltage[k] - HALF), float32(0)), float32(levels))


@_compile_kernel
def _step_lstm_forward(
    x: Array, gates: Array, previous_cell: Array, cell: Array, hidden: Array
) -> None:
    size = len(hidden)
    for gate_index in range(GATE_COUNT):
        gate = gates[gate_index * size : (gate_index + 1) * size]
        gate_input = x[gate_index * size : (gate_index + 1) * size]
        for k in range(size):
            gate[k] = (
                _approximate_tanh(gate[k] + gate_input[k])
                if gate_index == CELL_GATE
                else _approximate_sigmoid(gate[k] + gate_input[k])
            )
    input_gate, forget_gate, cell_gate, output_gate = _split_gates(gates, size)
    for k in range(size):
        cell[k] = forget_gate[k] * previous_cell[k] + input_gate[k] * cell_gate[k]
    for k in range(size):
        hidden[k] = output_gate[k] * _approximate_tanh(cell[k])


@cached_njit(inline="always")
def _split_gates(gates: Array, size: int) -> tuple[Array, Array, Array, Array]:
    """Return a view that starts at each gate."""
    return (
        gates[INPUT_GATE * size :],
        gates[FORGET_GATE * size :],
        gates[CELL_GATE * size :],
        gates[OUTPUT_GATE * size :],
    )


@_compile_kernel
def run_gates_backward(
    grad_outputs: Array,
    feedback: Array,
    decay_factors: Array,
    gain: Array,
    levels: int,
    history: GateHistory,
) -> tuple[Array, Array, Array]:
    """Return the gradients with respect to the inputs, `decay_factors` and `gain`."""
    step_count, batch_size, size = grad_outputs.shape
    grad_inputs = np.empty_like(history.gates)
    grad_decay_factors = np.empty_like(decay_factors)
    grad_gain = gain * float32(0)
    grad_recurrent = np.zeros((batch_size, size), np.float32)
    grad_cells = np.zeros((batch_size, size), np.float32)
    grad_voltages = np.zeros((batch_size, size), np.float32)
    tanh_cell = np.empty(size, np.float32)
    hidden = np.empty(size, np.float32)
    grad_hidden = np.empty(size, np.float32)
    for step in range(step_count - 1, -1, -1):
        for batch_index in range(batch_size):
            gates = history.gates[step, batch_index]
            cell = history.cells[step + 1, batch_index]
            output_gate = gates[len(gates) - size :]  # without an LSTM, the input
            for k in range(size):
                tanh_cell[k] = _approximate_tanh(cell[k]) if feedback.size else UNITY
            for k in range(size):
                hidden[k] = output_gate[k] * tanh_cell[k]
                grad_hidden[k] = grad_outputs[step, batch_index, k] + grad_recurrent[batch_index, k]
            if levels:
                voltage = history.voltages[step + 1, batch_index]
                previous_voltage = history.voltages[step, batch_index]
                decay_factor = decay_factors[step, batch_index]
                grad_voltage = grad_voltages[batch_index]
                grad_decay_factor = grad_decay_factors[step, batch_index]
                for k in range(size):
                    is_in_range = (voltage[k] >= -HALF) & (voltage[k] <= float32(levels) + HALF)
                    grad_voltage[k] = _flush_to_zero(
                        grad_voltage[k] + grad_hidden[k] * float32(is_in_range)
                    )
                for k in range(size):
                    grad_decay_factor[k] = grad_voltage[k] * (
                        previous_voltage[k] - hidden[k] * gain[k]
                    )
                for k in range(size):
                    grad_gain[k] += grad_voltage[k] * (UNITY - decay_factor[k]) * hidden[k]
                for k in range(size):
                    grad_hidden[k] = grad_voltage[k] * (UNITY - decay_factor[k]) * gain[k]
                for k in range(size):
                    grad_voltage[k] *= decay_factor[k]
            if feedback.size:
                _step_lstm_backward(
                    gates,
                    history.cells[step, batch_index],
                    tanh_cell,
                    grad_hidden,
                    grad_cells[batch_index],
                    grad_inputs[step, batch_index],
                )
            else:
                grad_inputs[step, batch_index] = grad_hidden
        if feedback.size:
            np.dot(grad_inputs[step], feedback, grad_recurrent)
    return grad_inputs, grad_decay_factors, grad_gain


@_compile_kernel
def _step_lstm_backward(
    gates: Array,
    previous_cell: Array,
    tanh_cell: Array,
    grad_hidden: Array,
    grad_cell: Array,
    grad_gates: Array,
) -> None:
    size = len(previous_cell)
    input_gate, forget_gate, cell_gate, output_gate = _split_gates(gates, size)
    grad_input_gate, grad_forget_gate, grad_cell_gate, grad_output_gate = _split_gates(
        grad_gates, size
    )
    for k in range(size):
        grad_cell[k] = _flush_to_zero(
            grad_cell[k] + grad_hidden[k] * output_gate[k] * (UNITY - tanh_cell[k] * tanh_cell[k])
        )
    for k in range(size):
        grad_input_gate[k] = grad_cell[k] * cell_gate[k] * input_gate[k] * (UNITY - input_gate[k])
    for k in range(size):
        grad_forget_gate[k] = (
            grad_cell[k] * previous_cell[k] * forget_gate[k] * (UNITY - forget_gate[k])
        )
    for k in range(size):
        grad_cell_gate[k] = grad_cell[k] * input_gate[k] * (UNITY - cell_gate[k] * cell_gate[k])
    for k in range(size):
        grad_output_gate[k] = (
            grad_hidden[k] * tanh_cell[k] * output_gate[k] * (UNITY - output_gate[k])
        )
    for k in range(size):
        grad_cell[k] *= forget_gate[k]
