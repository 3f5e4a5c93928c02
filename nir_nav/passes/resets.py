"""Recognizing the LIF neurons that NIR can state only as several nodes.

NIR has no subtractive reset, so exporters write a leaky integrator, a threshold, and feedback of
minus the threshold. This pass restores one population with that reset mode.
"""

from collections import Counter
from collections.abc import Collection

import numpy as np
from scipy import sparse

from nir_nav.ir.convolution import Convolution
from nir_nav.ir.firing import FiringRule
from nir_nav.ir.neurons import LIF, LeakyIntegrator
from nir_nav.ir.program import Population, Program
from nir_nav.passes.signals import PopulationDefinition, Signal, build_program

RESET_TOLERANCE = 1e-6  # relative; a file's parameters may be float32


def recognize_resets(program: Program, excluded_names: Collection[str] = ()) -> Program:
    """Merge each integrator into the threshold that alone reads it, under the threshold's name.

    excluded_names: integrators that must remain populations, because scales are stored for them.
    """
    reader_counts = Counter(projection.source for projection in program.projections)
    reader_counts.update(program.outputs)
    integrators = {
        population.name: integrator
        for population in program.populations
        if (integrator := _find_integrator(program, population))
        and reader_counts[integrator.name] == 1
        and integrator.name not in excluded_names
    }
    if not integrators:
        return program
    merged_names = {integrator.name for integrator in integrators.values()}
    definitions = [
        _merge_threshold(program, population, integrators[population.name])
        if population.name in integrators
        else PopulationDefinition.from_population(program, population)
        for population in program.populations
        if population.name not in merged_names
    ]
    return build_program(program.dt, program.input_size, definitions, program.outputs)


def _find_integrator(program: Program, population: Population) -> Population | None:
    """Return the leaky integrator whose voltage is the only input of a memoryless threshold."""
    projections = program.projections_by_target[population.name]
    match population.neuron, projections:
        case LIF(integrator, _, rule) as lif, [projection] if rule == FiringRule("none") and not (
            integrator.current_decay_factor.any()
            or integrator.voltage_decay_factor.any()
            or integrator.bias.any()
            or np.any(lif.adaptation_increment)
            or population.drive.increments.any()
            or projection.delay
            or isinstance(projection.weights, Convolution)
        ):
            source = program.populations_by_name.get(projection.source)
            is_identity = source and source.size == population.size
            is_identity = (
                is_identity and not (projection.weights != sparse.identity(population.size)).nnz
            )
            if source and is_identity and isinstance(source.neuron, LeakyIntegrator):
                return source
    return None


def _merge_threshold(
    program: Program, threshold_population: Population, integrator_population: Population
) -> PopulationDefinition:
    name = threshold_population.name
    size = threshold_population.size
    integrator = integrator_population.neuron
    assert isinstance(integrator, LeakyIntegrator) and isinstance(threshold_population.neuron, LIF)
    threshold = threshold_population.neuron.threshold
    signal = Signal.from_inputs(program, integrator_population)
    feedback = signal.terms.get((name, 1))
    # A spike that lowers the voltage by the threshold lowers the next step's by that, decayed.
    reset = -threshold * integrator.voltage_decay_factor
    if (
        feedback is None
        or isinstance(feedback, Convolution)
        or integrator.current_decay_factor.any()
    ):
        return PopulationDefinition(
            name, size, LIF(integrator, threshold, FiringRule("none")), signal
        )
    diagonal = feedback.diagonal()
    # What the reset does not explain is a neuron's recurrent weight onto itself.
    reset = np.where(np.isclose(diagonal, reset, RESET_TOLERANCE, 0), diagonal, reset)
    signal += Signal({(name, 1): sparse.diags(-reset, format="csr")})
    return PopulationDefinition(
        name, size, LIF(integrator, threshold, FiringRule("subtract")), signal
    )
