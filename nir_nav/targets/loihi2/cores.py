"""Assigning the neurons of the on-chip populations to cores, within each core's limits.

Intel's compiler makes its own assignment. This one shows whether the network can fit.
"""

from bisect import bisect_left
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nir_nav.arrays import Array
from nir_nav.ir.neurons import ZeroResetLIF
from nir_nav.ir.program import Population
from nir_nav.ir.quantized import QuantizedProgram
from nir_nav.ir.weights import count_fan_out
from nir_nav.targets.hardware import Hardware, Limits
from nir_nav.targets.loihi2.host import group_by_decay
from nir_nav.targets.loihi2.schedule import Schedule
from nir_nav.targets.loihi2.synapse_storage import SynapseStorage
from nir_nav.targets.protocol import Core


class _Load(NamedTuple):
    neuron_count: int
    memory_bytes: int
    fan_in: int
    fan_out: int

    def is_within(self, capacity: _Load) -> bool:
        return all(used <= limit for used, limit in zip(self, capacity, strict=True))


_NO_LOAD = _Load(0, 0, 0, 0)


@dataclass(frozen=True)
class _CoreContents:
    """neurons: indices, by population. sources: the indices that have an input axon, by source."""

    neurons: dict[str, Array] = field(default_factory=dict)
    sources: dict[Hashable, Array] = field(default_factory=dict)
    load: _Load = _NO_LOAD

    def add_neurons(
        self, storage: SynapseStorage, neurons: Array, fan_outs: Array
    ) -> _CoreContents:
        """Return a copy that also has `neurons`. fan_outs: (size,) of their population."""
        sources = self.sources | storage.find_sources(neurons, self.sources)
        load = _Load(
            self.load.neuron_count + len(neurons),
            self.load.memory_bytes + storage.count_bytes(neurons),
            sum(map(len, sources.values())),
            self.load.fan_out + int(fan_outs[neurons].sum()),
        )
        return _CoreContents(self.neurons | {storage.population: neurons}, sources, load)


type _Group = list[tuple[SynapseStorage, Array]]  # neurons that can share a core, by population


def assign_cores(
    program: QuantizedProgram, schedule: Schedule, host_names: Collection[str], hardware: Hardware
) -> list[Core]:
    """A core exceeds a limit only if one of its neurons alone does or, for the fan-out, if more
    splitting would need more cores than the chip has.
    """
    limits = hardware.limits
    groups: dict[Hashable, _Group] = {}
    for population in program.populations:
        if population.name not in host_names:
            storage = SynapseStorage(program, schedule, population, hardware)
            for parameters, neurons in _group_by_parameters(population):
                groups.setdefault(parameters, []).append((storage, storage.sort_neurons(neurons)))
    host_axons = _count_host_axons(program, host_names)

    def fill_cores(fan_outs: dict[str, Array]) -> list[_CoreContents]:
        return [core for group in groups.values() for core in _fill_cores(group, fan_outs, limits)]

    # A neuron's fan-out depends on how its targets are split, so the reserved axons are raised
    # until they suffice. They never decrease, so the loop ends.
    reserved = host_axons
    contents = fill_cores(reserved)
    while True:
        fan_outs = _count_output_axons(contents, host_axons)
        cores = [_describe_core(index, core, fan_outs) for index, core in enumerate(contents)]
        if len(cores) > limits.cores or all(c.fan_out <= limits.fan_out_per_core for c in cores):
            return cores
        if all((fan_outs[name] <= counts).all() for name, counts in reserved.items()):
            return cores
        reserved = {name: np.maximum(counts, fan_outs[name]) for name, counts in reserved.items()}
        contents = fill_cores(reserved)
        if len(contents) > limits.cores:
            return cores


def _group_by_parameters(population: Population) -> Iterator[tuple[Hashable, Array]]:
    """A core runs one process, which has one pair of decays and one threshold."""
    lif = population.neuron
    if not isinstance(lif, ZeroResetLIF):
        yield (), np.arange(population.size)
        return
    parameters = (lif.current_decay_factor, lif.voltage_decay_factor, lif.threshold)
    for neurons in group_by_decay(lif):
        yield tuple(values[neurons[0]] for values in parameters), neurons


def _fill_cores(
    group: _Group, fan_outs: dict[str, Array], limits: Limits
) -> Iterator[_CoreContents]:
    """Give each core as many of the next neurons as fit."""
    capacity = _Load(
        limits.neurons_per_core,
        limits.bytes_per_core,
        limits.fan_in_per_core,
        limits.fan_out_per_core,
    )
    core = _CoreContents()
    for storage, neurons in group:
        fan_out = fan_outs[storage.population]
        while len(neurons):
            filled = _fill_core(core, storage, neurons, fan_out, capacity)
            if filled is core and not core.neurons:
                # The first neuron alone exceeds a limit, which a design rule then reports.
                load = core.add_neurons(storage, neurons[:1], fan_out).load
                raised_capacity = _Load(*map(max, load, capacity, strict=True))
                filled = _fill_core(core, storage, neurons, fan_out, raised_capacity)
            neurons = neurons[filled.load.neuron_count - core.load.neuron_count :]
            core = filled
            if len(neurons):
                yield core
                core = _CoreContents()
    yield core


def _fill_core(
    core: _CoreContents, storage: SynapseStorage, neurons: Array, fan_outs: Array, capacity: _Load
) -> _CoreContents:
    """Return `core` with the longest prefix of `neurons` that fits, or `core` itself if
    none does.
    """

    def add_prefix(neuron_count: int) -> _CoreContents:
        return core.add_neurons(storage, neurons[:neuron_count], fan_outs) if neuron_count else core

    # These costs are sums over neurons, so they bound the search without reading any weights.
    candidates = neurons[: capacity.neuron_count - core.load.neuron_count]
    max_count = np.count_nonzero(
        (
            np.cumsum(storage.neuron_bytes[candidates])
            <= capacity.memory_bytes - core.load.memory_bytes
        )
        & (np.cumsum(fan_outs[candidates]) <= capacity.fan_out - core.load.fan_out)
    )
    if (filled := add_prefix(int(max_count))).load.is_within(capacity):
        return filled
    counts = range(1, max_count)
    return add_prefix(
        bisect_left(counts, True, key=lambda count: not add_prefix(count).load.is_within(capacity))
    )


def _count_host_axons(program: QuantizedProgram, host_names: Collection[str]) -> dict[str, Array]:
    """Return, by on-chip population, (size,): 1 for each neuron whose output the host reads."""
    axons = {
        name: np.full(population.size, name in program.outputs, np.int64)
        for name, population in program.populations_by_name.items()
        if name not in host_names
    }
    for projection in program.projections:
        if projection.source in axons and projection.target in host_names:
            axons[projection.source] |= count_fan_out(projection.weights) > 0
    return axons


def _count_output_axons(
    cores: list[_CoreContents], host_axons: dict[str, Array]
) -> dict[str, Array]:
    """Return, by on-chip population, (size,): the cores that each neuron reaches, and the host."""
    axons = {name: counts.copy() for name, counts in host_axons.items()}
    for core in cores:
        for source, neurons in core.sources.items():
            if isinstance(source, str) and source in axons:
                axons[source][neurons] += 1
    return axons


def _describe_core(index: int, core: _CoreContents, fan_outs: dict[str, Array]) -> Core:
    return Core(
        index=index,
        neuron_ranges={name: _find_ranges(neurons) for name, neurons in core.neurons.items()},
        neuron_count=core.load.neuron_count,
        memory_bytes=core.load.memory_bytes,
        fan_in=core.load.fan_in,
        fan_out=sum(int(fan_outs[name][neurons].sum()) for name, neurons in core.neurons.items()),
    )


def _find_ranges(indices: Array) -> list[tuple[int, int]]:
    indices = np.sort(indices)
    is_last = np.append(np.diff(indices) != 1, True)
    starts = indices[np.roll(is_last, 1)]
    return list(zip(starts.tolist(), (indices[is_last] + 1).tolist(), strict=True))
