"""Bounds on every value of a Program, for choosing scales when there is no sample input."""

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.ir.gates import Gate
from nir_nav.ir.neurons import GradedSum, ZeroResetLIF
from nir_nav.ir.program import INPUT, Population, Program
from nir_nav.ir.scales import Ranges

HORIZON_STEP_COUNT = 4096  # over which a neuron without leak is assumed to accumulate


def compute_worst_case_ranges(program: Program, input_range: float) -> Ranges:
    """Return bounds for any input within +-`input_range`. program: of primitive neurons."""
    output_bounds = {INPUT: np.full(program.input_size, input_range)}
    for population in program.populations:
        is_lif = isinstance(population.neuron, ZeroResetLIF)
        output_bounds[population.name] = np.full(population.size, float(is_lif))
    peaks = {}
    for _ in range(1 + sum(p.max_spike_count != 1 for p in program.populations)):
        previous_bounds = dict(output_bounds)
        for population in program.populations:
            name = population.name
            total, self_gain = _bound_input_sum(program, population, output_bounds)
            match population.neuron:
                case Gate(kind, levels):
                    bound = levels or (1 if kind == "lstm" else total.max())
                    output_bounds[name] = np.full(population.size, bound)
                case ZeroResetLIF(current_decay_factor, voltage_decay_factor):
                    current = _compute_steady_state(total, current_decay_factor)
                    voltage = _compute_steady_state(current, voltage_decay_factor)
                    peaks[name] = np.stack([total, current, voltage])
                    if population.max_spike_count > 1:  # each reset leaves less than a threshold
                        counts = current / population.neuron.threshold + 1
                        output_bounds[name] = np.minimum(counts, population.max_spike_count)
                case GradedSum():
                    output_bounds[name] = _compute_steady_state(total, self_gain)
                    peaks[name] = np.stack([output_bounds[name]] * 3)
        if all(np.array_equal(output_bounds[key], previous_bounds[key]) for key in output_bounds):
            break
    return Ranges(output_bounds[INPUT], peaks)


def _bound_input_sum(
    program: Program, population: Population, output_bounds: dict[str, Floats]
) -> tuple[Floats, Floats]:
    """Return a bound on the input sum without a GradedSum's self-projection, and that gain."""
    total = np.abs(population.drive.levels).max(axis=0)
    self_gain = np.zeros(population.input_count)
    for projection in program.projections_by_target[population.name]:
        magnitudes = abs(projection.weights)
        if projection.source == projection.target and isinstance(population.neuron, GradedSum):
            self_gain = self_gain + magnitudes @ np.ones(population.size)
        else:
            total = total + magnitudes @ output_bounds[projection.source]
    return total, self_gain


def _compute_steady_state(increment: Floats, decay_factor: Floats) -> Floats:
    return np.asarray(increment / np.maximum(1 - np.abs(decay_factor), 1 / HORIZON_STEP_COUNT))
