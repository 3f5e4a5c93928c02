"""Which populations cannot run on the chip, and why."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nir_nav.arrays import Array
from nir_nav.ir.gates import Gate
from nir_nav.ir.neurons import ProgrammableLIF, ZeroResetLIF
from nir_nav.ir.program import INPUT, Population, Program, Projection
from nir_nav.ir.quantized import QuantizedProgram, is_quantized
from nir_nav.targets.loihi2.formats import LOIHI2_HARDWARE
from nir_nav.targets.loihi2.schedule import Schedule

MAX_DECAY_GROUPS = 8  # blocks per population; a recurrent one needs the square in connections


class HostReason(NamedTuple):
    """rule: the name of the design rule that keeps `population` off the chip."""

    population: str
    rule: str
    message: str


def find_host_reasons(program: Program, schedule: Schedule) -> dict[str, str]:
    """Return the populations that stock processes cannot run on the chip, each with a cause."""
    return {reason.population: reason.message for reason in iterate_host_reasons(program, schedule)}


def iterate_host_reasons(program: Program, schedule: Schedule) -> Iterator[HostReason]:
    """A population can occur several times, also for the same rule."""
    for population in program.populations:
        if message := _check_neuron_model(population):
            yield HostReason(population.name, "stock processes", message)
    for projection in program.projections:
        if projection in schedule.same_step_projections:
            message = "it lies on a cycle with more connections than delays; delay each by a step"
            yield HostReason(projection.source, "stock processes", message)
            yield HostReason(projection.target, "stock processes", message)
        if message := _check_delay(schedule, projection):
            yield HostReason(projection.target, "delay", message)
        if not is_quantized(program):
            continue
        if message := _check_exponent(program, projection):
            yield HostReason(projection.target, "weight exponent", message)
        if program.exact_products and can_rounding_change_spikes(program, projection):
            message = (
                f"the chip would round its products with {projection.source!r} otherwise than the "
                f"simulator, which would change spikes; use graded neurons only as read-outs"
            )
            yield HostReason(projection.target, "rounded products", message)


def can_rounding_change_spikes(program: QuantizedProgram, projection: Projection) -> bool:
    return program.is_rounded(projection) and projection.target in program.spike_affecting_names


def _check_neuron_model(population: Population) -> str | None:
    match population.neuron:
        case Gate(kind):
            return f"no stock process is a gated cell ({kind}); use LIF neurons"
        case ProgrammableLIF() as lif:
            return f"no stock process has {' or '.join(_list_firing_features(lif))}"
        case ZeroResetLIF() as lif if (count := len(group_by_decay(lif))) > MAX_DECAY_GROUPS:
            return (
                f"it has {count} different pairs of decays, and the chip has one for each "
                f"process; use at most {MAX_DECAY_GROUPS}"
            )
    return None


def _list_firing_features(lif: ProgrammableLIF) -> list[str]:
    rule = lif.rule
    features = {
        "several spikes in a step": rule.max_spike_count > 1,
        "a refractory period": rule.refractory_step_count > 0,
        "an adaptive threshold with this reset": lif.adaptation_increment.any(),
        "a provisional reset": rule.reset_timing == "provisional",
    }
    listed = [feature for feature, is_present in features.items() if is_present]
    return listed or ["a minimum voltage, or this reset with this leak"]


def _check_delay(schedule: Schedule, projection: Projection) -> str | None:
    """The host delays the network's input itself, and any connection takes one step."""
    delay = schedule.get_lava_delay(projection) - 1
    if projection.source == INPUT or delay <= LOIHI2_HARDWARE.limits.max_synaptic_delay:
        return None
    return (
        f"its synapses from {projection.source!r} need a delay of {delay} steps (limit "
        f"{LOIHI2_HARDWARE.describe_limit('max_synaptic_delay')}); shorten the delay"
    )


def _check_exponent(program: QuantizedProgram, projection: Projection) -> str | None:
    exponents = program.formats.weight_exponents
    if projection.exponent in exponents:
        return None
    limit = "min_weight_exponent" if projection.exponent < exponents[0] else "max_weight_exponent"
    remedy = "convert again with --calibrate"
    if projection.source == projection.target and not program.is_spiking(projection.source):
        remedy = "use a time constant of 128 / n steps for a whole n, and " + remedy
    return (
        f"its weights from {projection.source!r} have the exponent {projection.exponent} (limit "
        f"{LOIHI2_HARDWARE.describe_limit(limit)}); {remedy}"
    )


def group_by_decay(lif: ZeroResetLIF) -> list[Array]:
    """Return the neuron indices of each distinct pair of decay factors."""
    pairs = np.stack([lif.current_decay_factor, lif.voltage_decay_factor])
    labels = np.unique(pairs, axis=1, return_inverse=True)[1].ravel()
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
