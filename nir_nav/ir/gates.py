"""Spike-IMU's gated cells, and the fixed-point arithmetic that specifies them on every target.

Every value is an integer multiple of 1/4096. A product is rounded to the nearest. Each nonlinear
function is a table of 4097 entries that covers -8 to 8 in steps of 1/256, read at the nearest.

The step function accepts scalars and arrays, so that every back end runs this one definition. It
needs only numpy, and is valid on Python 3.10, because a back end's worker process imports it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nir_nav.arrays import Array

FRACTION_BITS = 12
FIXED_POINT_ONE = 1 << FRACTION_BITS
TABLE_SHIFT = 4
TABLE_CENTER = 2048
CELL_LIMIT = (1 << 23) - 1  # an LSTM's cell state saturates at 24 bits

FIRST_THRESHOLD = 0.5  # of a cell that spikes; the others follow at intervals of 1

PORT_COUNTS = {"relu": 1, "blend": 3, "lstm": 4, "dsn": 2, "ds-lstm": 6}
RELU, BLEND, LSTM, DSN, DS_LSTM = range(5)  # indices in PORT_COUNTS
SIGMOID, TANH, LEAK = range(3)  # rows of a gate's tables


class Gate(NamedTuple):
    """A primitive neuron model with several input ports.

    levels: the largest integer spike; 0 for the kinds that send graded values.
    sharpness: the decay factor is sigmoid(x) ** (1 / sharpness).
    """

    kind: str
    levels: int = 0
    sharpness: float = 1.0

    @property
    def kind_index(self) -> int:
        return list(PORT_COUNTS).index(self.kind)

    @property
    def product_count(self) -> int:
        """Multiplications and table lookups per neuron and step."""
        return (0, 2, 8, 2, 11)[self.kind_index]

    def compute_tables(self) -> Array:
        """Return (3, 4097) in units of 1/4096."""
        x = np.arange(-TABLE_CENTER, TABLE_CENTER + 1) * (1 << TABLE_SHIFT) / FIXED_POINT_ONE
        rows = [evaluate_exact_curve(self.sharpness, row, x) for row in (SIGMOID, TANH, LEAK)]
        tables: Array = np.rint(np.array(rows) * FIXED_POINT_ONE).astype(np.int64)
        return tables


def evaluate_exact_curve(sharpness: float, row: int, x: Any) -> Any:
    tanh = np.tanh(x if row == TANH else 0.5 * x)
    if row == TANH:
        return tanh
    sigmoid = 0.5 + 0.5 * tanh
    return sigmoid ** (1 / sharpness) if row == LEAK and sharpness != 1 else sigmoid


def look_up_curve(tables: Any, row: int, x: Any) -> Any:
    nearest = (x + (1 << (TABLE_SHIFT - 1))) >> TABLE_SHIFT
    return tables[row, np.minimum(np.maximum(nearest, -TABLE_CENTER), TABLE_CENTER) + TABLE_CENTER]


def multiply_rounded(a: Any, b: Any) -> Any:
    return (a * b + FIXED_POINT_ONE // 2) >> FRACTION_BITS


def multiply_exactly(a: Any, b: Any) -> Any:
    return a * b


def create_step_function(
    curve: Callable[..., Any], multiply: Callable[..., Any], unit: Any, cell_limit: Any
) -> Callable[..., tuple[Any, Any, Any]]:
    """Return a function that computes the output, the cell state and the voltage of one step.

    Its `curves` is passed to `curve`: the tables in fixed point, the sharpness in floating point.
    """

    def compute_step(
        kind_index: int, levels: int, curves: Any, x: Any, cell: Any, voltage: Any
    ) -> tuple[Any, Any, Any]:
        if kind_index == RELU:
            return x[0] * (x[0] > 0), cell, voltage
        if kind_index == BLEND:
            return x[2] + multiply(curve(curves, SIGMOID, x[0]), x[1] - x[2]), cell, voltage
        leak = x[0]
        drive = x[1]
        if kind_index != DSN:
            cell = multiply(curve(curves, SIGMOID, x[1]), cell)
            cell = cell + multiply(curve(curves, SIGMOID, x[0]), curve(curves, TANH, x[2]))
            cell = np.minimum(np.maximum(cell, -cell_limit), cell_limit)
            drive = multiply(curve(curves, SIGMOID, x[3]), curve(curves, TANH, cell))
            if kind_index == LSTM:
                return drive, cell, voltage
            leak = x[4]
            drive = multiply(drive, x[5])
        voltage = drive + multiply(curve(curves, LEAK, leak), voltage - drive)
        # The number of thresholds 1/2, 3/2, 5/2 ... below the voltage.
        spike_count = -((unit - 2 * voltage) // (2 * unit))
        return np.minimum(np.maximum(spike_count, 0), levels), cell, voltage

    return compute_step


class GatedNeurons:
    """The state of a gated population, in numpy."""

    def __init__(self, gate: Gate, *, is_quantized: bool) -> None:
        self._gate = gate
        self._is_quantized = is_quantized
        self._curves = gate.compute_tables() if is_quantized else gate.sharpness
        self._compute_step = (
            create_step_function(look_up_curve, multiply_rounded, FIXED_POINT_ONE, CELL_LIMIT)
            if is_quantized
            else create_step_function(evaluate_exact_curve, multiply_exactly, 1, np.inf)
        )
        self.cell: Any = 0
        self.voltage: Any = 0

    def advance_step(self, inputs: Array) -> Array:
        """inputs: (..., size * ports), ordered by neuron, then by port. Returns (..., size)."""
        gate = self._gate
        ports = np.moveaxis(inputs.reshape(*inputs.shape[:-1], -1, PORT_COUNTS[gate.kind]), -1, 0)
        if self._is_quantized:
            ports = ports.astype(np.int64)
        output, self.cell, self.voltage = self._compute_step(
            gate.kind_index, gate.levels, self._curves, ports, self.cell, self.voltage
        )
        return np.asarray(output)
