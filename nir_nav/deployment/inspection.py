"""A model's structure, its placement on its target, and the resources that it would take.

The JSON report has the fields of these classes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.backends.batching import run_in_blocks
from nir_nav.backends.native.backend import NativeExecutable
from nir_nav.backends.protocol import Probes
from nir_nav.deployment.compilation import quantize_model
from nir_nav.errors import ModelError
from nir_nav.ir.costs import Operations, count_operations
from nir_nav.ir.program import INPUT
from nir_nav.ir.quantized import QuantizedProgram
from nir_nav.model import Model
from nir_nav.passes.flatten import FlatGraph
from nir_nav.series import SequenceBatch
from nir_nav.targets.hardware import Hardware
from nir_nav.targets.protocol import Core, RuleViolation, find_core_indices
from nir_nav.verification.assumptions import list_assumptions

ASSUMED_FIRING_RATE = 0.1  # spikes per neuron and step, if there is no input to measure it on


@dataclass(frozen=True)
class NodeInfo:
    """delayed: the sources whose value from the previous step it reads."""

    name: str
    kind: str
    shape: tuple[int, ...]
    sources: list[str]
    delayed: list[str]


@dataclass(frozen=True)
class PopulationInfo:
    """core_indices: into `Deployment.core_assignment`; empty on the host."""

    name: str
    neurons: int
    placement: str
    latency: int
    number_format: str
    firing_rate: float | None
    core_indices: list[int]


@dataclass(frozen=True)
class ProjectionInfo:
    """weights: the number of mantissas, which are in units of 2 ** exponent."""

    source: str
    target: str
    delay: int
    weights: int
    exponent: int


@dataclass(frozen=True)
class Deployment:
    """scales, rates: the origin of each. latency: steps from an input to its output."""

    scales: str
    rates: str
    populations: list[PopulationInfo]
    projections: list[ProjectionInfo]
    latency: int
    lava_processes: int | None
    cores: int
    memory_bytes: int
    operations: Operations
    modelled_watts: float
    core_assignment: list[Core]


@dataclass(frozen=True)
class Inspection:
    """`deployment` is None if the graph has no fixed-point form; `broken_rules` has the cause.

    assumptions: those of the graph's dialect.
    """

    model: str
    dt: float
    target: Hardware
    nodes: list[NodeInfo]
    deployment: Deployment | None
    broken_rules: list[RuleViolation]
    assumptions: list[str]


def inspect_model(
    model: Model, samples: SequenceBatch, simulate_input: Callable[[], SequenceBatch] | None = None
) -> Inspection:
    """Firing is measured on `samples`, or else on `simulate_input()`, or else assumed."""
    graph = model.deployable.flat_graph
    nodes = _describe_nodes(graph)
    hardware = model.target.hardware
    assumptions = list_assumptions([model])
    float_program = model.float_program  # outside `try`: an invalid graph is an error
    try:
        program = quantize_model(model, samples)
    except ModelError as error:
        violations = [RuleViolation("number formats", str(error))]
        return Inspection(
            model.name, float_program.dt, hardware, nodes, None, violations, assumptions
        )
    scale_origin = "calibrated on the input" if samples else "safe for any input within +-1"
    rate_origin = "measured on the input" if samples else f"assumed to be {ASSUMED_FIRING_RATE:.0%}"
    if model.scales:
        scale_origin = "stored with the model"
    if not samples and simulate_input:
        samples = simulate_input()
        rate_origin = "measured on a simulated recording"
    event_rates, overflow_violations = _measure_event_rates(program, samples)
    deployment = _describe_deployment(model, program, event_rates, scale_origin, rate_origin)
    violations = model.target.check_rules(program) + overflow_violations
    return Inspection(model.name, program.dt, hardware, nodes, deployment, violations, assumptions)


def _describe_nodes(graph: FlatGraph) -> list[NodeInfo]:
    return [
        NodeInfo(
            name,
            type(node).__name__,
            graph.shapes[name][1],
            graph.sources[name],
            [source for source in graph.sources[name] if (source, name) in graph.delayed_edges],
        )
        for name, node in graph.nodes.items()
    ]


def _measure_event_rates(
    program: QuantizedProgram, samples: SequenceBatch
) -> tuple[Mapping[str, Floats], list[RuleViolation]]:
    if not samples:
        return {
            name: np.full(
                program.get_size(name), ASSUMED_FIRING_RATE if program.is_spiking(name) else 1.0
            )
            for name in (INPUT, *program.populations_by_name)
        }, []
    probes = Probes.STATISTICS | Probes.OVERFLOWS
    result = run_in_blocks(NativeExecutable(program), samples, probes)
    assert result.activity is not None
    return result.activity.event_rates, [
        RuleViolation("overflow", f"{overflow}; convert with --calibrate on this input")
        for overflow in result.fatal_overflows
    ]


def _describe_deployment(
    model: Model,
    program: QuantizedProgram,
    event_rates: Mapping[str, Floats],
    scale_origin: str,
    rate_origin: str,
) -> Deployment:
    resources = model.target.estimate_resources(program)
    placements = model.target.place_populations(program)
    cores = model.target.assign_cores(program)
    core_indices = find_core_indices(cores)
    operations = count_operations(program, event_rates)
    synaptic_operations = operations.accumulates + operations.multiply_accumulates
    joules = synaptic_operations * model.target.hardware.energy.joules_per_synaptic_operation
    return Deployment(
        scales=scale_origin,
        rates=rate_origin,
        populations=[
            PopulationInfo(
                name,
                population.size,
                placements[name],
                resources.latencies[name],
                resources.number_formats[name],
                float(event_rates[name].mean()) if population.max_spike_count else None,
                core_indices.get(name, []),
            )
            for name, population in program.populations_by_name.items()
        ],
        projections=[
            ProjectionInfo(p.source, p.target, p.delay, p.weights.nnz, p.exponent)
            for p in program.projections
        ],
        latency=max(resources.latencies[name] for name in program.outputs),
        lava_processes=resources.process_count,
        cores=resources.core_count,
        memory_bytes=resources.memory_bytes,
        operations=operations,
        modelled_watts=joules / program.dt,
        core_assignment=cores,
    )
