"""One sequence's state in the native kernel, advanced by any number of steps per call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import Event
from typing import Any

import numpy as np
from numba import typeof

from nir_nav.arrays import Array, Floats
from nir_nav.backends.native import kernel, tables
from nir_nav.backends.native.packing import index_sources, pack_program
from nir_nav.backends.protocol import (
    OVERFLOW_REGISTERS,
    Overflow,
    Probes,
    StepCallback,
    Trace,
    ignore_steps,
    list_overflows,
)
from nir_nav.backends.raster import Raster, Waveform, count_row_bytes
from nir_nav.ir.gates import PORT_COUNTS
from nir_nav.ir.program import Program
from nir_nav.ir.quantized import is_quantized
from nir_nav.kernels.encoding import encode_inputs
from nir_nav.kernels.intrinsics import TILE_WIDTH, copy_aligned
from nir_nav.passes.lowering import lower_neurons
from nir_nav.series import CHUNK_STEP_COUNT, Series, SpillFile, iterate_slices

NEURON_STEPS_PER_CALL = 1 << 24  # between returns to Python, for progress and for Ctrl-C


class PackedProgram:
    """A Program and its tables, which any number of streams share."""

    def __init__(self, program: Program) -> None:
        self.program = lower_neurons(program)
        self.tables = pack_program(self.program)
        self.indices = index_sources(self.program)
        self.register_count = len(self.tables.thresholds)
        self.raster_width = sum(
            count_row_bytes(p.size, p.max_spike_count) for p in self.program.spiking_populations
        )
        self.compiled_kernel: Callable[..., int] | None = None

    def locate_neurons(self, name: str) -> slice:
        """Return a population's range in every per-neuron array."""
        row = self.tables.populations[self.indices[name]]
        return slice(int(row["neuron_offset"]), int(row["neuron_offset"] + row["size"]))

    def locate_raster_bytes(self, name: str) -> slice:
        """Return a spiking population's range in a row of the kernel's raster."""
        population = self.program.populations_by_name[name]
        start = int(self.tables.populations[self.indices[name]]["raster_offset"])
        return slice(start, start + count_row_bytes(population.size, population.max_spike_count))


@dataclass(frozen=True, eq=False)
class StateTrace:
    """spike_bits: (steps, bytes), the kernel's raster of all populations.

    states: by population, (steps, size) in model units: each voltage before its reset less its
    first threshold, or each graded value.
    """

    output: Floats
    spike_bits: Array
    states: dict[str, Floats]


class NativeStream:
    """input_peaks, input_event_counts: (inputs,) statistics, as in `tables.Statistics`."""

    def __init__(self, packed: PackedProgram, *, collect_statistics: bool = False) -> None:
        self.packed = packed
        self.state = _allocate_state(packed, collect_statistics)
        self.step_count = 0
        self.clipped_count = 0
        self.has_fatal_overflow = False
        self.input_peaks = np.zeros(packed.program.input_size)
        self.input_event_counts = np.zeros(packed.program.input_size)
        self.integer_inputs = np.ones(packed.program.input_size, bool)
        self._collects_statistics = collect_statistics
        self._empty_raster = np.empty((0, 0), np.uint8)
        self._empty_states = np.empty((0, 0), self.state.voltages.dtype)

    def run_chunk(
        self,
        inputs: Floats,
        raster: Array | None = None,
        probed_states: Array | None = None,
        forced_raster: Array | None = None,
    ) -> Floats:
        """Map (steps, inputs) to (steps, outputs) in model units, in one call of `run_steps`."""
        packed = self.packed
        encoded, clipped_count = encode_inputs(packed.program, inputs)
        output = np.empty((len(inputs), packed.program.output_size))
        arguments = (
            *(packed.tables, self.state, self.step_count, encoded, output),
            self._empty_raster if raster is None else raster,
            self._empty_states if probed_states is None else probed_states,
            self._empty_raster if forced_raster is None else forced_raster,
        )
        # The types never change, and Numba's dispatch takes longer than a step.
        if packed.compiled_kernel is None:
            dispatcher: Any = kernel.run_steps
            packed.compiled_kernel = dispatcher.compile(tuple(map(typeof, arguments)))
        overflow_count = packed.compiled_kernel(*arguments)
        self.step_count += len(inputs)
        self.clipped_count += clipped_count
        self.has_fatal_overflow = bool(overflow_count or self.clipped_count)
        if self._collects_statistics:
            self.input_peaks = np.maximum(self.input_peaks, np.abs(inputs).max(axis=0, initial=0))
            self.input_event_counts += np.count_nonzero(encoded, axis=0)
            self.integer_inputs &= (inputs == np.rint(inputs)).all(axis=0)
        return output / packed.program.output_scale

    def trace_states(self, inputs: Floats, forced_raster: Array | None = None) -> StateTrace:
        """Run a chunk and record every state. With `forced_raster`, send those spikes instead."""
        program = self.packed.program
        spike_bits = np.zeros((len(inputs), self.packed.raster_width), np.uint8)
        registers = self._allocate_registers(len(inputs))
        output = self.run_chunk(inputs, spike_bits, registers, forced_raster)
        states = {}
        for name, population in program.populations_by_name.items():
            values = registers[:, self.packed.locate_neurons(name)]
            if population.max_spike_count:
                states[name] = program.compute_margins(name, values)
            else:
                states[name] = values / program.get_output_scale(name)
        return StateTrace(output, spike_bits, states)

    def run_series(
        self,
        inputs: Series,
        probes: Probes = Probes.NONE,
        spill_file: SpillFile | None = None,
        on_steps: StepCallback = ignore_steps,
        cancellation: Event | None = None,
    ) -> Trace:
        """Run `inputs` in chunks. spill_file: receives the spikes and voltages of `probes`."""
        packed = self.packed
        program = packed.program
        output = np.empty((len(inputs), program.output_size))
        rasters = {
            population.name: Raster(spill_file, population.size, population.max_spike_count)
            for population in program.spiking_populations
            if spill_file and Probes.SPIKES in probes
        }
        waveforms = {
            population.name: Waveform(spill_file, population.size)
            for population in program.voltage_populations
            if spill_file and Probes.VOLTAGES in probes
        }
        chunk_length = NEURON_STEPS_PER_CALL // (packed.register_count + 4 * program.input_size)
        for steps in iterate_slices(len(inputs), min(max(chunk_length, 1), CHUNK_STEP_COUNT)):
            if cancellation and cancellation.is_set():
                break
            step_count = steps.stop - steps.start
            bits = np.empty((step_count, packed.raster_width if rasters else 0), np.uint8)
            registers = self._allocate_registers(step_count if waveforms else 0)
            output[steps] = self.run_chunk(inputs[steps], bits, registers)
            for name, raster in rasters.items():
                raster.rows.append_rows(bits[:, packed.locate_raster_bytes(name)])
            for name, waveform in waveforms.items():
                stored = registers[:, packed.locate_neurons(name)]
                waveform.append_rows(program.convert_voltages(name, stored))
            on_steps(step_count)
        return Trace(output, rasters, waveforms)

    def _allocate_registers(self, step_count: int) -> Array:
        return np.empty((step_count, self.packed.register_count), self.state.voltages.dtype)


def collect_overflows(streams: Sequence[NativeStream]) -> list[Overflow]:
    counts = np.sum([stream.state.overflows for stream in streams], axis=0)
    return list_overflows(
        sum(stream.clipped_count for stream in streams),
        {name: counts[index] for name, index in streams[0].packed.indices.items()},
    )


def _allocate_state(packed: PackedProgram, collect_statistics: bool) -> tables.State:
    rows = packed.tables.populations
    dtype = packed.tables.thresholds.dtype
    register_count = packed.register_count
    # The kernel reads all ports of any gate, and adds weights in whole tiles.
    port_counts = np.where(rows["gate_kind"] < 0, 1, max(PORT_COUNTS.values()))
    buffer_size = int((rows["size"] * port_counts).max()) + TILE_WIDTH
    slot_counts = rows["slot_mask"] + 1
    spike_flags = np.zeros(register_count, np.uint8)
    statistic_count = len(tables.Statistics._fields)
    return tables.State(
        currents=copy_aligned(np.zeros(register_count, dtype)),
        voltages=copy_aligned(np.zeros(register_count, dtype)),
        firing_states=np.zeros((2, packed.tables.firing_parameters.shape[1])),
        events=np.zeros(int(slot_counts @ rows["event_stride"]), np.uint32),
        values=np.zeros(int(slot_counts @ rows["value_stride"]), dtype),
        spike_flags=spike_flags,
        spike_words=spike_flags.view(np.uint64),
        activations=copy_aligned(np.zeros(buffer_size, dtype)),
        product_sums=copy_aligned(np.zeros(buffer_size, dtype)),
        wide_product_sums=np.zeros(
            buffer_size, np.int64 if is_quantized(packed.program) else float
        ),
        nonzero_sources=np.zeros(buffer_size, np.uint32),
        overflows=np.zeros((len(rows), len(OVERFLOW_REGISTERS)), np.int64),
        statistics=np.zeros((statistic_count, register_count if collect_statistics else 0)),
    )
