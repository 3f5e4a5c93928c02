"""The end-to-end loss of a program's output, and how much of it the network's chaos explains."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.backends.batching import run_in_blocks
from nir_nav.backends.native.backend import NativeExecutable
from nir_nav.ir.program import Drive, Program
from nir_nav.ir.weights import get_values, replace_values
from nir_nav.series import SequenceBatch
from nir_nav.verification.population_errors import divide_or_zero, measure_population_errors

PARAMETER_NOISE = 0.02  # relative standard deviation; the quantizer aims at half of it
NOISE_TRIAL_COUNT = 16
ERROR_TRIAL_COUNT = 4  # of those, for the populations' errors
SMALL_ERROR = 0.05  # of a population


def count_excess_spikes(expected_counts: Floats, actual_counts: Floats) -> float:
    """Count the spikes that are missing or added. counts: (neurons,) in one run.

    One spike for each neuron is not counted, because a phase shift moves it past the end.
    """
    return float(np.maximum(np.abs(actual_counts - expected_counts) - 1, 0).sum())


def compute_output_loss(
    program: Program, expected: Sequence[Floats], actual: Sequence[Floats]
) -> tuple[float, str]:
    """Return the loss and the name of the worst output population. outputs: one for each run.

    It is the relative rms error of graded values, or the error of each neuron's spike count.
    """
    losses = []
    start = 0
    for name in program.outputs:
        columns = slice(start, start + program.get_size(name))
        start = columns.stop
        error = magnitude = 0.0
        for a, b in zip(expected, actual, strict=True):
            if program.is_spiking(name):
                error += count_excess_spikes(a[:, columns].sum(axis=0), b[:, columns].sum(axis=0))
                magnitude += float(a[:, columns].sum())
            else:
                error += np.square(b[:, columns] - a[:, columns]).sum()
                magnitude += np.square(a[:, columns]).sum()
        loss = divide_or_zero(error, magnitude) ** (1 if program.is_spiking(name) else 0.5)
        losses.append((loss, name))
    return max(losses)


def is_like_noise(
    float_program: Program, batch: SequenceBatch, errors: Mapping[str, float]
) -> bool:
    """Whether each population's error is small, or no larger than under the parameter noise.

    Otherwise it is that error, and not chaos, that causes a loss.
    """
    large_errors = {name: error for name, error in errors.items() if not error <= SMALL_ERROR}
    for seed in range(ERROR_TRIAL_COUNT if large_errors else 0):
        perturbed = _perturb_parameters(float_program, seed)
        noise_errors = measure_population_errors(float_program, perturbed, batch)[0]
        if all(error <= noise_errors[name] for name, error in large_errors.items()):
            return True
    return not large_errors


def iterate_noise_losses(
    float_program: Program, batch: SequenceBatch, expected: Sequence[Floats]
) -> Iterator[float]:
    """Yield the loss of the float program itself under seeded noise on its spiking neurons' weights
    and biases. One moved spike moves many later ones, so no rounding can stay far below it.
    """
    for seed in range(NOISE_TRIAL_COUNT if float_program.spiking_populations else 0):
        result = run_in_blocks(NativeExecutable(_perturb_parameters(float_program, seed)), batch)
        yield compute_output_loss(float_program, expected, result.outputs)[0]


def _perturb_parameters(program: Program, seed: int) -> Program:
    rng = np.random.default_rng(seed)
    populations = []
    projections = []
    for population in program.populations:
        noise = PARAMETER_NOISE if population.max_spike_count else 0
        increments = population.drive.increments * rng.normal(1, noise, population.input_count)
        populations.append(replace(population, drive=Drive(population.drive.starts, increments)))
        for projection in program.projections_by_target[population.name]:
            values = get_values(projection.weights)
            weights = replace_values(projection.weights, values * rng.normal(1, noise, len(values)))
            projections.append(replace(projection, weights=weights))
    return replace(program, populations=tuple(populations), projections=tuple(projections))
