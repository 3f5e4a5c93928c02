"""NeuroBench's storage and operation counts, for a Program of primitive neurons."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.ir.convolution import Convolution
from nir_nav.ir.gates import Gate
from nir_nav.ir.neurons import ZeroResetLIF
from nir_nav.ir.program import Program, Projection
from nir_nav.ir.quantized import is_quantized
from nir_nav.ir.weights import Weights, add_weights, count_fan_out, count_stored_values

# The energy model of the Spike-IMU paper, for 45 nm CMOS. It compares networks, not chips.
JOULES_PER_MAC = 4.6e-12
JOULES_PER_AC = 0.9e-12

INDEX_BYTES = 2  # per weight of a sparse matrix
INTEGER_PARAMETER_BYTES = 2  # per bias, neuron parameter or table entry
FLOAT_BYTES = 8


@dataclass(frozen=True)
class Operations:
    """Mean counts per step.

    accumulates: spikes times nonzero weights; an integer spike of 3 counts 3 times.
    multiply_accumulates: the same for nonzero graded values, plus the gated cells' products.
    dense: every entry of every projection's full matrix, regardless of activity.
    """

    accumulates: float
    multiply_accumulates: float
    dense: int

    @property
    def joules(self) -> float:
        return JOULES_PER_AC * self.accumulates + JOULES_PER_MAC * self.multiply_accumulates


@dataclass(frozen=True, eq=False)
class Activity:
    """Means per step.

    event_rates: by source, (size,) spikes, or the fraction of nonzero graded values.
    sparsity: the fraction of spiking neurons that send no spike.
    membrane_updates: the number of spiking neurons whose voltage changes.
    """

    event_rates: Mapping[str, Floats]
    sparsity: float
    membrane_updates: float


def count_operations(program: Program, event_rates: Mapping[str, Floats]) -> Operations:
    """Parallel projections that represent one weight count as one synapse."""
    accumulates = 0.0
    multiply_accumulates = 0.0
    dense = 0
    for (source, _, _), matrix in _merge_synapses(program.projections).items():
        fan_out = count_fan_out(matrix)
        if program.is_spiking(source):
            accumulates += float(fan_out @ event_rates[source])
        else:
            multiply_accumulates += float(fan_out @ event_rates[source])
        dense += matrix.shape[0] * matrix.shape[1]
    multiply_accumulates += sum(
        population.size * population.neuron.product_count
        for population in program.populations
        if isinstance(population.neuron, Gate)
    )
    return Operations(accumulates, multiply_accumulates, dense)


def count_parameters(program: Program) -> int:
    """Count the nonzero weights and biases. A convolution's shared weights count once."""
    biases = (population.drive.levels[-1] for population in program.populations)
    matrices = _merge_synapses(program.projections).values()
    return int(sum(map(np.count_nonzero, biases)) + sum(map(count_stored_values, matrices)))


def compute_footprint(program: Program) -> int:
    """Return the bytes of all parameters at their deployed widths."""
    weight_bytes = parameter_bytes = FLOAT_BYTES
    if is_quantized(program):
        weight_bytes = math.ceil(program.formats.weight_bits / 8)
        parameter_bytes = INTEGER_PARAMETER_BYTES
    matrix_bytes = sum(
        weights.kernel.size * weight_bytes
        if isinstance(weights, Convolution)
        else min(
            math.prod(weights.shape) * weight_bytes, weights.nnz * (weight_bytes + INDEX_BYTES)
        )
        for weights in (projection.weights for projection in program.projections)
    )
    parameter_count = 0
    table_sizes = {}  # gates of equal sharpness share their tables
    for population in program.populations:
        if population.drive.levels.any():
            parameter_count += population.drive.levels.size
        match population.neuron:
            case ZeroResetLIF(current_decay_factor, voltage_decay_factor, threshold):
                parameters = np.stack([current_decay_factor, voltage_decay_factor, threshold])
                parameter_count += np.unique(parameters, axis=1).size
            case Gate() as gate if is_quantized(program):
                table_sizes[gate.sharpness] = gate.compute_tables().size
    return int(matrix_bytes + parameter_bytes * (parameter_count + sum(table_sizes.values())))


def _merge_synapses(
    projections: Iterable[Projection],
) -> dict[tuple[str, str, int], Weights]:
    """Return, by (source, target, delay), a matrix that is nonzero wherever there is a synapse."""
    matrices: dict[tuple[str, str, int], Weights] = {}
    for projection in projections:
        key = (projection.source, projection.target, projection.delay)
        magnitudes = abs(projection.weights)
        matrices[key] = add_weights(matrices[key], magnitudes) if key in matrices else magnitudes
    return matrices
