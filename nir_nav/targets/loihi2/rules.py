"""The design rules that a network must meet on Loihi 2."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from nir_nav.ir.quantized import QuantizedProgram
from nir_nav.targets.hardware import Hardware
from nir_nav.targets.loihi2.host import HostReason, can_rounding_change_spikes
from nir_nav.targets.protocol import Core, RuleViolation


@dataclass(frozen=True, eq=False)
class Design:
    """A program, and its placement on the host and on the cores of `hardware`."""

    program: QuantizedProgram
    hardware: Hardware
    host_reasons: list[HostReason]
    cores: list[Core]


def check_core_count(design: Design) -> Iterator[RuleViolation]:
    hardware = design.hardware
    if len(design.cores) > hardware.limits.cores:
        yield RuleViolation(
            "cores",
            f"the network needs about {len(design.cores):,} cores but {hardware.name} has "
            f"{hardware.limits.cores}; use fewer neurons or sparser weights",
        )


def check_memory(design: Design) -> Iterator[RuleViolation]:
    hardware = design.hardware
    for name, byte_count in _find_excess(design, "memory_bytes", hardware.limits.bytes_per_core):
        yield RuleViolation(
            "memory",
            f"one neuron of population {name!r} needs about {byte_count:,} bytes of a core's "
            f"memory (limit {hardware.describe_limit('bytes_per_core')}); give it fewer synapses",
        )


def check_fan_in(design: Design) -> Iterator[RuleViolation]:
    hardware = design.hardware
    for name, axon_count in _find_excess(design, "fan_in", hardware.limits.fan_in_per_core):
        yield RuleViolation(
            "fan-in",
            f"one neuron of population {name!r} needs {axon_count:,} input axons on its core "
            f"(limit {hardware.describe_limit('fan_in_per_core')}); give it fewer inputs, for "
            f"example through a smaller layer of neurons before it",
        )


def check_fan_out(design: Design) -> Iterator[RuleViolation]:
    hardware = design.hardware
    for name, axon_count in _find_excess(design, "fan_out", hardware.limits.fan_out_per_core):
        yield RuleViolation(
            "fan-out",
            f"a core of population {name!r} needs {axon_count:,} output axons (limit "
            f"{hardware.describe_limit('fan_out_per_core')}), and splitting it would take more "
            f"than {hardware.limits.cores} cores; connect its neurons to fewer targets",
        )


def check_host_placement(design: Design) -> Iterator[RuleViolation]:
    """The rules `stock processes`, `delay`, `weight exponent` and `rounded products`."""
    messages = {(name, rule): message for name, rule, message in design.host_reasons}
    for (name, rule), message in messages.items():
        yield RuleViolation(rule, f"population {name!r} runs on the host: {message}", fatal=False)


def check_rounded_products(design: Design) -> Iterator[RuleViolation]:
    """Only scales without `exact_products` leave such a population on the chip."""
    program = design.program
    host_names = {reason.population for reason in design.host_reasons}
    projections = {
        projection.target: projection
        for projection in program.projections
        if projection.target not in host_names and can_rounding_change_spikes(program, projection)
    }
    for name, projection in projections.items():
        yield RuleViolation(
            "rounded products",
            f"population {name!r} may spike differently on the chip, which rounds each product "
            f"where the simulator floors their sum: its weights from {projection.source!r} have "
            f"the exponent {projection.exponent} (exact from {program.formats.min_exact_exponent} "
            f"up); convert again with --calibrate, or fine-tune an older checkpoint with "
            f"`train --from`",
            fatal=False,
        )


def _find_excess(design: Design, field_name: str, limit: int) -> list[tuple[str, int]]:
    """Return each population with a core whose `field_name` exceeds `limit`, and its maximum."""
    get_value = attrgetter(field_name)
    cores = sorted((core for core in design.cores if get_value(core) > limit), key=get_value)
    return list({name: get_value(core) for core in cores for name in core.neuron_ranges}.items())


RULES: tuple[Callable[[Design], Iterator[RuleViolation]], ...] = (
    check_core_count,
    check_memory,
    check_fan_in,
    check_fan_out,
    check_host_placement,
    check_rounded_products,
)
