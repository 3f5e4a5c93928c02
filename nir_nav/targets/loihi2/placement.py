"""Assigning populations to as few Lava processes as possible.

Each process adds a barrier to every step, so populations with equal parameters share one LIF.
"""

from collections.abc import Container, Hashable, Mapping

import numpy as np

from nir_nav.arrays import Array
from nir_nav.ir.gates import Gate
from nir_nav.ir.neurons import ProgrammableLIF, ZeroResetLIF
from nir_nav.ir.program import Population, Program
from nir_nav.ir.quantized import is_quantized
from nir_nav.targets.loihi2.formats import convert_decay_factors
from nir_nav.targets.loihi2.host import group_by_decay
from nir_nav.targets.loihi2.netlist import Block, Site
from nir_nav.targets.loihi2.schedule import Schedule

type _Member = tuple[Population, Array]  # a population, and the indices of its neurons in a block


def assign_blocks(
    program: Program,
    schedule: Schedule,
    host_names: Container[str],
    neuron_orders: Mapping[str, Array],
) -> tuple[list[Block], list[Site]]:
    """neuron_orders: the populations that need a block of their own, each with its neuron order."""
    blocks = []
    sites = []
    groups = _group_populations(program, schedule, host_names, neuron_orders)
    for index, members in enumerate(groups):
        size = 0
        for population, neurons in members:
            sites.append(Site(population.name, neurons, index, size))
            size += len(neurons)
        first = members[0][0]
        on_chip = is_quantized(program) and first.name not in host_names
        match first.neuron:
            case Gate() as gate:
                blocks.append(Block(size, first.input_count, on_chip, gate=gate))
            case ProgrammableLIF() as lif:
                factors = np.stack([lif.current_decay_factor, lif.voltage_decay_factor])
                rows = [factors / program.decay_unit, lif.stack_parameters(program.input_gain)]
                firing = (lif.rule, np.vstack(rows)[:, members[0][1]])
                blocks.append(Block(size, size, on_chip, firing=firing))
            case ZeroResetLIF():
                parameters = _convert_lif_parameters(members, is_quantized(program), on_chip)
                blocks.append(Block(size, size, on_chip, lif_parameters=parameters))
            case _:
                blocks.append(Block(size, size, on_chip))
    return blocks, sites


def _group_populations(
    program: Program,
    schedule: Schedule,
    host_names: Container[str],
    neuron_orders: Mapping[str, Array],
) -> list[list[_Member]]:
    # If such a population shared a process, that process could wait for its own output.
    same_step_names = {
        name
        for projection in schedule.same_step_projections
        for name in (projection.source, projection.target)
    }
    groups: dict[Hashable, list[_Member]] = {}
    for population in program.populations:
        neuron = population.neuron
        all_neurons = np.arange(population.size)
        needs_own_block = (
            is_quantized(program)
            or isinstance(neuron, Gate | ProgrammableLIF)
            or population.name in same_step_names
        )
        if population.name in neuron_orders:
            groups[population.name] = [(population, neuron_orders[population.name])]
        elif population.name in host_names and needs_own_block:
            groups[population.name] = [(population, all_neurons)]
        elif isinstance(neuron, ZeroResetLIF) and is_quantized(program):
            parameters = (
                neuron.current_decay_factor,
                neuron.voltage_decay_factor,
                neuron.strict_threshold,
            )
            for neurons in group_by_decay(neuron):
                key = tuple(values[neurons[0]] for values in parameters)
                groups.setdefault(key, []).append((population, neurons))
        else:
            groups.setdefault((isinstance(neuron, ZeroResetLIF),), []).append(
                (population, all_neurons)
            )
    return list(groups.values())


def _convert_lif_parameters(
    members: list[_Member], is_fixed_point: bool, on_chip: bool
) -> dict[str, Array]:
    def gather_parameter(name: str) -> Array:
        parts = [getattr(population.neuron, name)[neurons] for population, neurons in members]
        return np.concatenate(parts)[: 1 if on_chip else None]

    current_factor = gather_parameter("current_decay_factor")
    voltage_factor = gather_parameter("voltage_decay_factor")
    if is_fixed_point:
        du, dv = convert_decay_factors(current_factor, voltage_factor)
    else:
        du, dv = 1 - current_factor, 1 - voltage_factor
    return {"du": du, "dv": dv, "vth": gather_parameter("strict_threshold")}
