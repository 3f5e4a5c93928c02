"""Comparing two programs parameter by parameter, which finds a change that no input exposed."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.errors import ModelError
from nir_nav.ir.convolution import Convolution
from nir_nav.ir.firing import FiringRule
from nir_nav.ir.gates import Gate
from nir_nav.ir.neurons import NeuronModel, ProgrammableLIF, ZeroResetLIF
from nir_nav.ir.program import Program
from nir_nav.ir.weights import (
    Weights,
    add_weights,
    get_values,
    locate_values,
    replace_values,
    scale_weights,
    subtract_weights,
)

RELATIVE_TOLERANCE = 1e-12

type ProjectionKey = tuple[str, str, int]  # source, target, delay


class WeightDifference(NamedTuple):
    """target, source: neuron indices; in a convolution, the first of each channel."""

    target: int
    source: int
    expected: float
    actual: float

    @property
    def magnitude(self) -> float:
        return abs(self.actual - self.expected)


def check_same_populations(deployed_name: str, reference: Program, deployed: Program) -> None:
    for describe_program in (_describe_spiking_populations, _describe_ports):
        if describe_program(reference) != describe_program(deployed):
            raise ModelError(
                f"{deployed_name} is not this model: it has {describe_program(deployed)} where the "
                f"model has {describe_program(reference)}; name a file that was converted from it"
            )


def find_parameter_differences(reference: Program, deployed: Program) -> Iterator[str]:
    """Describe the largest difference in each projection and in each population's parameters."""
    if describe_structure(reference) != describe_structure(deployed):
        yield (
            f"the model has {describe_structure(reference)}, and as deployed "
            f"{describe_structure(deployed)}"
        )
        return
    for (source, target, delay), expected, actual in pair_weights(reference, deployed):
        error = find_largest_difference(expected, actual)
        if error.magnitude > RELATIVE_TOLERANCE * np.abs(get_values(expected)).max(initial=0):
            yield (
                f"the weight from {source!r} [{error.source}] to {target!r} [{error.target}], at "
                f"delay {delay}, adds {error.expected:.6g} in the model and {error.actual:.6g} as "
                f"deployed"
            )
    for name in sorted(reference.populations_by_name):
        programs = (reference, deployed)
        steps = np.union1d(
            *(program.populations_by_name[name].drive.starts for program in programs)
        )
        parameters = (_iterate_parameters(program, name, steps.tolist()) for program in programs)
        for (parameter, expected), (_, actual) in zip(*parameters, strict=True):
            index = int(np.argmax(np.abs(expected - actual)))
            if abs(expected[index] - actual[index]) > RELATIVE_TOLERANCE * np.abs(expected).max():
                yield (
                    f"the {parameter} of {name!r} [{index}] is {expected[index]:.6g} in the model "
                    f"and {actual[index]:.6g} as deployed"
                )
                break


def describe_structure(program: Program) -> str:
    """Describe everything about a program but its parameters."""
    populations = sorted(
        f"{population.name!r} ({population.size} x {_describe_neuron(population.neuron)})"
        for population in program.populations
    )
    return f"populations {', '.join(populations)} with outputs {list(program.outputs)}"


def pair_weights(left: Program, right: Program) -> Iterator[tuple[ProjectionKey, Weights, Weights]]:
    """For each projection of either program, yield both matrices in model units."""
    left_weights, right_weights = map(_sum_weights, (left, right))
    for key, matrix in sorted((left_weights | right_weights).items(), key=lambda item: item[0]):
        empty = replace_values(matrix, np.zeros_like(get_values(matrix)))
        yield key, left_weights.get(key, empty), right_weights.get(key, empty)


def find_largest_difference(expected: Weights, actual: Weights) -> WeightDifference:
    errors = subtract_weights(actual, expected)
    values = get_values(errors)
    if not values.any():
        return WeightDifference(0, 0, 0.0, 0.0)
    index = int(np.abs(values).argmax())
    target, source = (int(indices[index]) for indices in locate_values(errors))
    is_shared = isinstance(errors, Convolution)
    value = float(get_values(expected)[index] if is_shared else expected.tocsr()[target, source])
    return WeightDifference(target, source, value, value + float(values[index]))


def _describe_neuron(neuron: NeuronModel) -> str:
    match neuron:
        case Gate():
            return str(neuron)
        case ZeroResetLIF(rule=rule):
            return "LIF" if rule == FiringRule() else f"LIF by {rule}"
    return "graded"


def _describe_spiking_populations(program: Program) -> str:
    descriptions = sorted(f"{p.name!r} ({p.size})" for p in program.spiking_populations)
    return ", ".join(descriptions) or "no spiking population"


def _describe_ports(program: Program) -> str:
    return f"{program.input_size} inputs, {program.output_size} outputs and dt {program.dt:g} s"


def _sum_weights(program: Program) -> dict[ProjectionKey, Weights]:
    """Return the weights in model units, with parallel projections summed."""
    matrices: dict[ProjectionKey, Weights] = {}
    for projection in program.projections:
        row_factors = 2.0**projection.exponent / program.get_input_scale(projection.target)
        matrix = scale_weights(
            projection.weights, row_factors, program.get_output_scale(projection.source)
        )
        key = projection.source, projection.target, projection.delay
        matrices[key] = add_weights(matrices[key], matrix) if key in matrices else matrix
    return matrices


def _iterate_parameters(
    program: Program, name: str, drive_steps: list[int]
) -> Iterator[tuple[str, Floats]]:
    """Yield the name and the values, in model units, of each parameter of a population."""
    population = program.populations_by_name[name]
    scale = program.get_input_scale(name)
    if isinstance(lif := population.neuron, ZeroResetLIF):
        yield "threshold", lif.threshold / scale + lif.voltage_offset
        yield "current's decay", 1 - lif.current_decay_factor / program.decay_unit
        yield "voltage's decay", 1 - lif.voltage_decay_factor / program.decay_unit
    if isinstance(lif, ProgrammableLIF):
        yield "minimum voltage", lif.min_voltage / scale + lif.voltage_offset
        yield "adaptation's decay", 1 - lif.adaptation_decay_factor
        yield "adaptation's increment", lif.adaptation_increment / scale
    for step in drive_steps:
        yield "bias", population.drive.get_level(step) / scale
