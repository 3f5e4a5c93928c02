"""The Program: populations and projections in model time and model units."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from nir_nav.arrays import Array, Floats
from nir_nav.ir.gates import FIRST_THRESHOLD, PORT_COUNTS, Gate
from nir_nav.ir.neurons import LIF, GradedSum, LeakyIntegrator, NeuronModel, ZeroResetLIF
from nir_nav.ir.weights import Weights

INPUT = "<input>"  # the source name of the network's input vector
MAX_EVENT_COUNT = 15  # of one neuron in one step


@dataclass(frozen=True, eq=False)
class Drive:
    """A piecewise constant input, such as a bias that passes through a delay.

    From step `starts[k]` on, `increments[k]` (inputs,) is added. starts[0] is 0.
    """

    starts: Array
    increments: Array

    @cached_property
    def levels(self) -> Array:
        """(len(starts), inputs): the total from each start on."""
        return np.cumsum(self.increments, axis=0, dtype=self.increments.dtype)

    def get_level(self, step: int) -> Array:
        return np.asarray(self.levels[np.searchsorted(self.starts, step, side="right") - 1])


@dataclass(frozen=True, eq=False)
class Population:
    """A gated cell has several input ports; its inputs are ordered by neuron, then by port."""

    name: str
    size: int
    neuron: NeuronModel
    drive: Drive

    @property
    def input_count(self) -> int:
        return count_inputs(self.size, self.neuron)

    @property
    def max_spike_count(self) -> int:
        """The most spikes that a neuron sends in a step; 0 if it sends graded values."""
        match self.neuron:
            case LIF(rule=rule) | ZeroResetLIF(rule=rule):
                return rule.max_spike_count
            case LeakyIntegrator() | GradedSum():
                return 0
            case Gate():
                return self.neuron.levels


def count_inputs(size: int, neuron: NeuronModel) -> int:
    return size * PORT_COUNTS[neuron.kind] if isinstance(neuron, Gate) else size


@dataclass(frozen=True, eq=False)
class Projection:
    """target's input[t] += weights @ source[t - delay]. weights: (target inputs, source size)."""

    source: str
    target: str
    weights: Weights
    delay: int

    # Class attributes, not fields: a QuantizedProjection overrides them.
    exponent = 0
    rounding_offset = 0
    rounds_products = False


@dataclass(frozen=True, eq=False)
class Program:
    """A network in float64.

    populations: ordered so that the source of each undelayed projection precedes its target.
    outputs: the populations whose values, concatenated, are the output vector.
    """

    dt: float
    input_size: int
    populations: tuple[Population, ...]
    projections: tuple[Projection, ...]
    outputs: tuple[str, ...]

    @cached_property
    def populations_by_name(self) -> dict[str, Population]:
        return {population.name: population for population in self.populations}

    @cached_property
    def projections_by_target(self) -> dict[str, list[Projection]]:
        table: dict[str, list[Projection]] = {name: [] for name in self.populations_by_name}
        for projection in self.projections:
            table[projection.target].append(projection)
        return table

    @property
    def spiking_populations(self) -> tuple[Population, ...]:
        return tuple(population for population in self.populations if population.max_spike_count)

    @cached_property
    def spike_affecting_names(self) -> set[str]:
        """The spiking populations, and those whose output reaches one. The rest are read-outs."""
        names = {population.name for population in self.spiking_populations}
        pending = list(names)
        while pending:
            sources = (
                {p.source for p in self.projections_by_target[pending.pop()]} - names - {INPUT}
            )
            names |= sources
            pending += sources
        return names

    @cached_property
    def output_size(self) -> int:
        return sum(map(self.get_size, self.outputs))

    @cached_property
    def output_scale(self) -> Floats:
        return np.concatenate([self.get_output_scale(name) for name in self.outputs])

    @property
    def spiking_outputs(self) -> Array:
        """(outputs,) bool: whether each is a neuron's spike count and not a graded value."""
        sizes = [self.get_size(name) for name in self.outputs]
        return np.repeat([self.is_spiking(name) for name in self.outputs], sizes)

    def is_spiking(self, source: str) -> bool:
        return source != INPUT and self.populations_by_name[source].max_spike_count > 0

    def sends_values(self, source: str) -> bool:
        """Whether `source` sends graded values, or too many spikes to send each as an event."""
        return (
            source == INPUT
            or not 0 < self.populations_by_name[source].max_spike_count <= MAX_EVENT_COUNT
        )

    def get_size(self, source: str) -> int:
        return self.input_size if source == INPUT else self.populations_by_name[source].size

    def get_input_scale(self, name: str) -> Floats:
        """Return (inputs,): the stored value of one model unit of a population's input sum."""
        return np.ones(
            self.input_size if name == INPUT else self.populations_by_name[name].input_count
        )

    def get_output_scale(self, source: str) -> Floats:
        """Return (size,): the stored value of one model unit of what `source` sends."""
        size = self.get_size(source)
        return np.ones(size) if self.is_spiking(source) else self.get_input_scale(source)[:size]

    @property
    def decay_unit(self) -> int:
        """The stored value of a decay factor of 1."""
        return 1

    @property
    def input_gain(self) -> int:
        """The stored value of a ZeroResetLIF's current and voltage for an input sum of 1."""
        return 1

    @cached_property
    def voltage_populations(self) -> tuple[Population, ...]:
        """All but the gated cells that do not spike, which have no voltage."""
        return tuple(
            p for p in self.populations if p.max_spike_count or not isinstance(p.neuron, Gate)
        )

    def convert_voltages(self, name: str, stored: Array) -> Floats:
        """Return (..., size) in model units. stored: voltages, or a graded population's values."""
        population = self.populations_by_name[name]
        scale = self.get_input_scale(name)[: population.size]
        if isinstance(lif := population.neuron, ZeroResetLIF):
            return np.asarray(stored / self.input_gain / scale + lif.voltage_offset)
        return np.asarray(stored / scale)

    def compute_margins(self, name: str, voltage: Array) -> Floats:
        """Return a spiking population's stored `voltage` less its first threshold, in
        model units.
        """
        scale = self.get_input_scale(name)
        match self.populations_by_name[name].neuron:
            case Gate():
                return np.asarray(voltage / scale[0] - FIRST_THRESHOLD)
            case LIF(threshold=threshold) | ZeroResetLIF(threshold=threshold):
                return np.asarray((voltage / self.input_gain - threshold) / scale)
        raise ValueError(f"population {name!r} has no threshold")

    def replicate_network(self, copy_count: int) -> Self:
        """Return independent copies of a program of primitive neurons. Every vector holds copy 0,
        then copy 1, and so on. With more than one copy, convolutions are unrolled.
        """

        def replicate_population(population: Population) -> Population:
            neuron = population.neuron
            if isinstance(neuron, ZeroResetLIF):
                arrays = {key: value for key, value in vars(neuron).items() if key != "rule"}
                tiled: dict[str, Any] = {k: np.tile(x, copy_count) for k, x in arrays.items()}
                neuron = replace(neuron, **tiled)
            drive = Drive(population.drive.starts, np.tile(population.drive.increments, copy_count))
            return Population(population.name, population.size * copy_count, neuron, drive)

        def replicate_projection(projection: Projection) -> Projection:
            if copy_count == 1:
                return projection
            weights = sparse.block_diag([projection.weights.tocsr()] * copy_count, format="csr")
            return replace(projection, weights=weights)

        return replace(
            self,
            input_size=self.input_size * copy_count,
            populations=tuple(map(replicate_population, self.populations)),
            projections=tuple(map(replicate_projection, self.projections)),
        )
