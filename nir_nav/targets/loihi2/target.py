"""The Target for Loihi 2."""

from dataclasses import replace
from weakref import WeakKeyDictionary

from nir_nav.arrays import Array
from nir_nav.ir.gates import FIXED_POINT_ONE, Gate
from nir_nav.ir.neurons import ZeroResetLIF
from nir_nav.ir.program import Population, Program
from nir_nav.ir.quantized import QuantizedProgram, QuantizedProjection
from nir_nav.ir.scales import Ranges, Scales
from nir_nav.passes.lowering import lower_neurons
from nir_nav.targets import quantizer, scaling
from nir_nav.targets.loihi2.cores import assign_cores
from nir_nav.targets.loihi2.exact_scales import choose_exact_scales
from nir_nav.targets.loihi2.formats import LOIHI2_FORMATS, LOIHI2_HARDWARE, convert_decay_factors
from nir_nav.targets.loihi2.host import HostReason, iterate_host_reasons
from nir_nav.targets.loihi2.layout import create_netlist
from nir_nav.targets.loihi2.rules import RULES, Design
from nir_nav.targets.loihi2.schedule import Schedule
from nir_nav.targets.protocol import (
    Core,
    Placement,
    ResourceEstimate,
    RuleViolation,
    ScalingOptions,
)

MIN_SHARED_THRESHOLD = 2048  # no threshold is made coarser than this to equal another


class Loihi2Target:
    name = "loihi2"
    hardware = LOIHI2_HARDWARE

    def __init__(self) -> None:
        self._host_reasons = WeakKeyDictionary[QuantizedProgram, list[HostReason]]()
        self._cores = WeakKeyDictionary[QuantizedProgram, list[Core]]()

    def lower_program(self, program: Program) -> Program:
        """Lava's LIF resets only to 0, and GradedVec has no state."""
        return lower_neurons(program)

    def choose_scales(self, program: Program, ranges: Ranges, options: ScalingOptions) -> Scales:
        scales = scaling.choose_scales(program, ranges, LOIHI2_FORMATS, options)
        scales = replace(scales, thresholds=_share_thresholds(scales.thresholds))
        if options.exact_products:
            scales = replace(scales, exact_products=True, fine_readouts=options.fine_readouts)
            return choose_exact_scales(program, ranges, scales, LOIHI2_FORMATS)
        return scales

    def quantize_program(self, program: Program, scales: Scales) -> QuantizedProgram:
        return quantizer.quantize_program(program, scales, LOIHI2_FORMATS)

    def apply_silicon_rounding(self, program: QuantizedProgram) -> QuantizedProgram:
        """The chip rounds each product of a graded value, where Lava's CPU model floors the sum.

        The rule reproduces the 30 outputs of a Loihi 2 in Lava's tutorial on dot products.
        """
        placements = self.place_populations(program)
        projections = tuple(
            replace(projection, weights=projection.weights.tocsr(), rounds_products=True)
            if isinstance(projection, QuantizedProjection)
            and program.is_rounded(projection)
            and placements[projection.target] == "chip"
            else projection
            for projection in program.projections
        )
        return replace(program, projections=projections)

    def place_populations(self, program: QuantizedProgram) -> dict[str, Placement]:
        host_names = self._get_host_names(program)
        return {
            name: "host" if name in host_names else "chip" for name in program.populations_by_name
        }

    def assign_cores(self, program: QuantizedProgram) -> list[Core]:
        if program not in self._cores:
            host_names = self._get_host_names(program)
            self._cores[program] = assign_cores(
                program, Schedule(program), host_names, self.hardware
            )
        return self._cores[program]

    def check_rules(self, program: QuantizedProgram) -> list[RuleViolation]:
        host_reasons = self._get_host_reasons(program)
        design = Design(program, self.hardware, host_reasons, self.assign_cores(program))
        return [violation for check_rule in RULES for violation in check_rule(design)]

    def estimate_resources(self, program: QuantizedProgram) -> ResourceEstimate:
        cores = self.assign_cores(program)
        netlist = create_netlist(program)
        return ResourceEstimate(
            core_count=len(cores),
            memory_bytes=sum(core.memory_bytes for core in cores),
            latencies=netlist.latencies,
            number_formats={
                population.name: _describe_number_format(program, population)
                for population in program.populations
            },
            process_count=netlist.process_count,
        )

    def _get_host_reasons(self, program: QuantizedProgram) -> list[HostReason]:
        if program not in self._host_reasons:
            self._host_reasons[program] = list(iterate_host_reasons(program, Schedule(program)))
        return self._host_reasons[program]

    def _get_host_names(self, program: QuantizedProgram) -> set[str]:
        return {reason.population for reason in self._get_host_reasons(program)}


def _share_thresholds(thresholds: dict[str, int]) -> dict[str, int]:
    """Populations with equal thresholds can share a Lava process, which is worth one bit."""
    shared = min(
        (value for value in thresholds.values() if value >= MIN_SHARED_THRESHOLD), default=0
    )
    return {name: shared if value // 2 == shared else value for name, value in thresholds.items()}


def _describe_number_format(program: QuantizedProgram, population: Population) -> str:
    match population.neuron:
        case Gate(kind, levels):
            spikes = f", spikes 0..{levels}" if levels else ""
            return f"{kind}, in {FIXED_POINT_ONE}ths{spikes}"
        case ZeroResetLIF(current_decay_factor, voltage_decay_factor, threshold):
            du, dv = map(
                _format_range, convert_decay_factors(current_decay_factor, voltage_decay_factor)
            )
            spikes = f", spikes 0..{count}" if (count := population.max_spike_count) > 1 else ""
            return f"LIF, du {du}, dv {dv}, vth {_format_range(threshold)}{spikes}"
    scale = _format_range(program.get_input_scale(population.name))
    return f"graded, {program.formats.state_bits} bits, {scale} to the unit"


def _format_range(values: Array) -> str:
    low, high = values.min(), values.max()
    return f"{low:.7g}" if low == high else f"{low:.7g}..{high:.7g}"
