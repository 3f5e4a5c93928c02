"""An imaginary chip with 16-bit state, whose decays are x -= x >> k. A whole Target."""

from itertools import batched, groupby

from nir_nav.ir.formats import IntegerFormats
from nir_nav.passes.lowering import lower_neurons
from nir_nav.targets import quantizer, scaling
from nir_nav.targets.hardware import LIMIT_NAMES, Energy, Hardware, Limits, Memory, Provenance
from nir_nav.targets.protocol import Core, ResourceEstimate, RuleViolation

DECAY_BITS = 8
DECAY_FACTORS = (*(256 - (256 >> shift) for shift in range(DECAY_BITS + 1)), 256)
FORMATS = IntegerFormats(
    input_bits=12,
    activation_bits=16,
    state_bits=16,
    accumulator_bits=32,
    input_shift=0,
    max_threshold=32767,
    weight_mantissas=range(-512, 512),
    max_parallel_projections=1,
    decay_bits=DECAY_BITS,
    decay_rounding="ceiling",  # x - (x >> k) is x * (1 - 2 ** -k), rounded up
    current_decay_factors=DECAY_FACTORS,
    voltage_decay_factors=DECAY_FACTORS,
)
MAX_DELAY = 3


class ShiftTarget:
    name = "shift16"
    hardware = Hardware(
        name="Shift 16",
        limits=Limits(
            cores=4,
            neurons_per_core=8,
            bytes_per_core=1024,
            fan_in_per_core=64,
            fan_out_per_core=8,
            max_synaptic_delay=MAX_DELAY,
            min_weight_exponent=FORMATS.weight_exponents[0],
            max_weight_exponent=FORMATS.weight_exponents[-1],
            source="invented",
        ),
        provenance=dict.fromkeys(LIMIT_NAMES, Provenance(status="inferred", source="invented")),
        memory=Memory(bytes_per_neuron=4, bytes_per_weight=2, bytes_per_index=0, source="invented"),
        energy=Energy(joules_per_synaptic_operation=1e-12, static_watts=0.001, source="invented"),
    )

    def lower_program(self, program):
        return lower_neurons(program)

    def choose_scales(self, program, ranges, options):
        return scaling.choose_scales(program, ranges, FORMATS, options)

    def quantize_program(self, program, scales):
        return quantizer.quantize_program(program, scales, FORMATS)

    def apply_silicon_rounding(self, program):
        return program

    def place_populations(self, program):
        return dict.fromkeys(program.populations_by_name, "chip")

    def assign_cores(self, program):
        """Each core takes the next neurons, and each neuron broadcasts on one output axon."""
        memory = self.hardware.memory
        neurons = [(p.name, index) for p in program.populations for index in range(p.size)]
        cores = []
        for members in batched(neurons, self.hardware.limits.neurons_per_core, strict=False):
            ranges = {}
            synapse_sources = []
            for name, group in groupby(members, key=lambda member: member[0]):
                indices = [index for _, index in group]
                ranges[name] = [(indices[0], indices[-1] + 1)]
                synapse_sources += [
                    (projection.source, column)
                    for projection in program.projections_by_target[name]
                    for column in projection.weights.tocsr()[indices].indices
                ]
            count = len(members)
            byte_count = (
                count * memory.bytes_per_neuron + len(synapse_sources) * memory.bytes_per_weight
            )
            cores.append(
                Core(len(cores), ranges, count, byte_count, len(set(synapse_sources)), count)
            )
        return cores

    def check_rules(self, program):
        return [
            RuleViolation("delay", f"{projection.target!r} has a delay over {MAX_DELAY} steps")
            for projection in program.projections
            if projection.delay > MAX_DELAY
        ]

    def estimate_resources(self, program):
        cores = self.assign_cores(program)
        return ResourceEstimate(
            core_count=len(cores),
            memory_bytes=sum(core.memory_bytes for core in cores),
            latencies=dict.fromkeys(program.populations_by_name, 0),
            number_formats=dict.fromkeys(program.populations_by_name, "16 bits, shift decays"),
        )
