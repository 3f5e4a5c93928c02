"""The Target protocol: what a chip computes, and whether a network fits it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from nir_nav.ir.program import Program
from nir_nav.ir.quantized import QuantizedProgram
from nir_nav.ir.scales import Ranges, Scales
from nir_nav.targets.hardware import Hardware

type Placement = Literal["chip", "host"]


@dataclass(frozen=True)
class ScalingOptions:
    """headroom: the factor between the largest expected value and each register's limit.

    saturating_threshold: in register units. A voltage that would need a coarser threshold than
    this is left to saturate instead.
    exact_products: trade precision for arithmetic in which the chip and its simulator agree.
    fine_readouts: as in Scales.
    """

    headroom: float = 4.0
    saturating_threshold: int = 256
    exact_products: bool = True
    fine_readouts: bool = False


@dataclass(frozen=True)
class RuleViolation:
    """fatal: the network cannot run on the target; otherwise part of it runs on the host, or the
    chip may compute other spikes than the simulator.
    """

    rule: str
    message: str
    fatal: bool = True


@dataclass(frozen=True)
class Core:
    """neuron_ranges: by population, ascending (start, stop) indices; `stop` is excluded.

    fan_in: input axons, one for each neuron or host channel that has a synapse on the core.
    fan_out: output axons; a neuron has one for each core that it reaches, and one for the host.
    """

    index: int
    neuron_ranges: dict[str, list[tuple[int, int]]]
    neuron_count: int
    memory_bytes: int
    fan_in: int
    fan_out: int


def find_core_indices(cores: Sequence[Core]) -> dict[str, list[int]]:
    """Return, by on-chip population, the indices of the cores that have its neurons."""
    indices: dict[str, list[int]] = {}
    for core in cores:
        for name in core.neuron_ranges:
            indices.setdefault(name, []).append(core.index)
    return indices


@dataclass(frozen=True)
class ResourceEstimate:
    """By population: its latency in steps, and a description of its registers.

    process_count: Lava processes, if the target is programmed through Lava.
    """

    core_count: int
    memory_bytes: int
    latencies: dict[str, int]
    number_formats: dict[str, str]
    process_count: int | None = None


class Target(Protocol):
    @property
    def name(self) -> str:
        """The value of `--target`, which a converted file stores with its scales."""

    @property
    def hardware(self) -> Hardware: ...

    def lower_program(self, program: Program) -> Program:
        """Return the equivalent float Program of primitive neurons that the chip would run."""

    def choose_scales(self, program: Program, ranges: Ranges, options: ScalingOptions) -> Scales:
        """program: the result of `lower_program`, whose populations `ranges` names."""

    def quantize_program(self, program: Program, scales: Scales) -> QuantizedProgram:
        """program: the result of `lower_program`. Raises ModelError if a parameter does not fit."""

    def apply_silicon_rounding(self, program: QuantizedProgram) -> QuantizedProgram:
        """Return `program` as the chip computes it, where that differs from its simulator."""

    def place_populations(self, program: QuantizedProgram) -> dict[str, Placement]: ...

    def assign_cores(self, program: QuantizedProgram) -> list[Core]:
        """Return the cores of the on-chip populations, even if they violate a design rule."""

    def check_rules(self, program: QuantizedProgram) -> list[RuleViolation]: ...

    def estimate_resources(self, program: QuantizedProgram) -> ResourceEstimate: ...
