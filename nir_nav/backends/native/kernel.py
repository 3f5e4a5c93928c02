"""The fused, event-driven kernel that steps a whole Program."""

import numpy as np
from numba import njit, uint64

from nir_nav.arrays import Array
from nir_nav.backends.native import tables as layout
from nir_nav.backends.native.programmable import update_programmable
from nir_nav.backends.native.synapses import add_projection, list_graded_events
from nir_nav.backends.native.tables import (
    LIST_LENGTH,
    LIST_START,
    Index,
    Row,
    State,
    Tables,
    locate_events,
    locate_values,
)
from nir_nav.backends.raster import MAX_BYTE
from nir_nav.ir import gates
from nir_nav.kernels import arithmetic
from nir_nav.kernels.arithmetic import is_out_of_range
from nir_nav.kernels.caching import cached_njit
from nir_nav.kernels.intrinsics import list_set_bits

BITS_PER_BYTE = uint64(8)


@cached_njit(nogil=True, _nrt=False)
def run_steps(
    tables: Tables, state: State, first_step: int, inputs: Array, outputs: Array, raster: Array,
    probed_states: Array, forced_raster: Array,
) -> int:  # fmt: skip
    """Run from `first_step` and fill `outputs`. Each of the last three arrays may be empty.

    raster: (steps, bytes), filled with the spikes that are sent.
    probed_states: (steps, neurons), filled with each voltage before its reset, or graded value.
    forced_raster: spikes that replace the neurons' own; it requires `probed_states`.
    Returns the number of fatal overflows since step 0.
    """
    for row in range(len(inputs)):
        step = uint64(first_step + row)
        value_offset = locate_values(tables.populations[0], step)
        for i in range(tables.populations[0].size):
            state.values[value_offset + i] = inputs[row, i]
        list_graded_events(state, tables.populations[0], step)
        for index in range(1, len(tables.populations)):
            population = tables.populations[index]
            _load_drive(tables, state, population, step)
            for k in range(population.projection_start, population.projection_stop):
                add_projection(tables, state, tables.projections[k], step, index)
            if population.is_lif:
                _update_lif(tables, state, population, index)
            elif population.is_programmable:
                update_programmable(tables, state, population, step, index)
            elif population.gate_kind < 0:
                _update_graded_sum(tables, state, population, step, index)
            else:
                _update_gate(tables, state, population, step, index)
            if probed_states.size:
                _probe_states(tables, state, population, step, probed_states, forced_raster, row)
            if population.is_lif:
                _list_spikes(state, population, step, raster, row)
            else:
                if population.sends_values:
                    list_graded_events(state, population, step)
                else:
                    _list_integer_spikes(state, population, step)
                if raster.size and population.max_spike_count:
                    _record_spike_counts(state, population, step, raster, row)
            if state.statistics.size:
                _collect_statistics(state, population, step)
        column = uint64(0)
        for k in range(len(tables.outputs)):
            population = tables.populations[tables.outputs[k]]
            value_offset = locate_values(population, step)
            for i in range(population.size):
                outputs[row, column + i] = (
                    state.spike_flags[population.neuron_offset + i]
                    if population.is_lif
                    else state.values[value_offset + i]
                )
            column += population.size
    overflow_count = 0
    for index in range(len(state.overflows)):
        overflow_count += state.overflows[index, layout.INPUT_SUM_OVERFLOWS]
        overflow_count += state.overflows[index, layout.CURRENT_OVERFLOWS]
        overflow_count += state.overflows[index, layout.PRODUCT_SUM_OVERFLOWS]
    return overflow_count


@njit(inline="always")
def _load_drive(tables: Tables, state: State, population: Row, step: Index) -> None:
    offset = population.level_offset
    for k in range(population.drive_start + uint64(1), population.drive_stop):
        if tables.drive_starts[k] <= step:
            offset += population.input_count
    for i in range(population.input_count):
        state.activations[i] = tables.drive_levels[offset + i]


@njit(inline="always")
def _update_lif(tables: Tables, state: State, population: Row, index: Index) -> None:
    offset = population.neuron_offset
    registers = tables.registers
    register_type = state.voltages.dtype.type
    excess_count = wrap_count = saturation_count = np.int32(0)
    for i in range(population.size):
        activation = state.activations[i]
        factor = tables.current_decay_factors[offset + i]
        current = arithmetic.integrate_current(
            state.currents[offset + i], factor, activation, registers
        )
        wrapped = arithmetic.wrap_value(current, registers.state_limit)
        state.currents[offset + i] = wrapped
        excess_count = np.int32(
            excess_count + is_out_of_range(activation, registers.activation_limit)
        )
        wrap_count = np.int32(wrap_count + (wrapped != current))
    for i in range(population.size):
        voltage = state.voltages[offset + i]
        voltage = register_type(0) if voltage > tables.thresholds[offset + i] else voltage
        factor = tables.voltage_decay_factors[offset + i]
        voltage = arithmetic.integrate_voltage(
            voltage, factor, state.currents[offset + i], registers
        )
        saturated = arithmetic.saturate_value(voltage, registers.state_limit)
        state.voltages[offset + i] = saturated
        saturation_count = np.int32(saturation_count + (saturated != voltage))
    for i in range(population.size):
        state.spike_flags[offset + i] = state.voltages[offset + i] > tables.thresholds[offset + i]
    state.overflows[index, layout.INPUT_SUM_OVERFLOWS] += excess_count
    state.overflows[index, layout.CURRENT_OVERFLOWS] += wrap_count
    state.overflows[index, layout.VOLTAGE_OVERFLOWS] += saturation_count


@njit(inline="always")
def _list_spikes(state: State, population: Row, step: Index, raster: Array, row: Index) -> None:
    header = locate_events(population, step)
    stop = header + LIST_START
    offset = population.neuron_offset
    for neuron in range(uint64(0), population.size, BITS_PER_BYTE):
        # The product gathers the lowest bit of each of eight bytes into the highest byte.
        flags = state.spike_words[(offset + neuron) // BITS_PER_BYTE]
        bits = flags * uint64(0x0102040810204080) >> uint64(56)
        if raster.size:
            raster[row, population.raster_offset + neuron // BITS_PER_BYTE] = bits
        stop = list_set_bits(state.events, stop, bits, neuron)
    state.events[header + LIST_LENGTH] = stop - header - LIST_START


@njit(inline="always")
def _update_graded_sum(
    tables: Tables, state: State, population: Row, step: Index, index: Index
) -> None:
    value_offset = locate_values(population, step)
    limit = tables.registers.state_limit
    for i in range(population.size):
        state.values[value_offset + i] = state.activations[i]
        state.overflows[index, layout.INPUT_SUM_OVERFLOWS] += is_out_of_range(
            state.activations[i], limit
        )


_inline = njit(**arithmetic.INLINE_OPTIONS)
_look_up_curve = _inline(gates.look_up_curve)
_step_integer_gate = _inline(
    gates.create_step_function(
        _inline(lambda curves, row, x: _look_up_curve(curves[0], curves[1] + row, x)),
        _inline(gates.multiply_rounded),
        gates.FIXED_POINT_ONE,
        gates.CELL_LIMIT,
    )
)
_step_float_gate = njit(
    gates.create_step_function(
        njit(gates.evaluate_exact_curve), njit(gates.multiply_exactly), 1, np.inf
    )
)
_step_gate = arithmetic.dispatch_by_type(
    lambda cell, voltage, kind, levels, x, curves, sharpness: _step_integer_gate(
        kind, levels, curves, x, cell, voltage
    ),
    lambda cell, voltage, kind, levels, x, curves, sharpness: _step_float_gate(
        kind, levels, sharpness, x, cell, voltage
    ),
)


@njit(inline="always")
def _update_gate(tables: Tables, state: State, population: Row, step: Index, index: Index) -> None:
    x = state.activations
    widen = state.wide_product_sums.dtype.type
    value_offset = locate_values(population, step)
    offset = population.neuron_offset
    size = population.size
    kind = population.gate_kind
    levels = population.max_spike_count
    curves = (tables.gate_curves, 3 * index)
    sharpness = tables.gate_sharpness[index]
    excess_count = np.int32(0)
    for i in range(population.input_count):
        excess_count = np.int32(excess_count + is_out_of_range(x[i], tables.registers.state_limit))
    state.overflows[index, layout.INPUT_SUM_OVERFLOWS] += excess_count
    for i in range(size):
        neuron = offset + i
        k = i + size + size + size
        ports = (
            widen(x[i]), widen(x[i + size]), widen(x[i + size + size]),
            widen(x[k]), widen(x[k + size]), widen(x[k + size + size]),
        )  # fmt: skip
        cell = widen(state.currents[neuron])
        voltage = widen(state.voltages[neuron])
        state.values[value_offset + i], state.currents[neuron], state.voltages[neuron] = _step_gate(
            cell, voltage, kind, levels, ports, curves, sharpness
        )


@njit(inline="always")
def _list_integer_spikes(state: State, population: Row, step: Index) -> None:
    value_offset = locate_values(population, step)
    header = locate_events(population, step)
    stop = header + LIST_START
    for level in range(population.max_spike_count):
        for i in range(population.size):
            state.events[stop] = i
            stop += uint64(state.values[value_offset + i] > level)
    state.events[header + LIST_LENGTH] = stop - header - LIST_START


@njit(_nrt=False)
def _record_spike_counts(
    state: State, population: Row, step: Index, raster: Array, row: Index
) -> None:
    """Write the bytes of `raster.encode_spikes`."""
    value_offset = locate_values(population, step)
    offset = population.raster_offset
    for i in range(population.size):
        count = uint64(state.values[value_offset + i])
        if population.max_spike_count == 1:
            byte, bit = offset + i // BITS_PER_BYTE, i % BITS_PER_BYTE
            raster[row, byte] = (uint64(raster[row, byte]) if bit else uint64(0)) | count << bit
        elif population.max_spike_count <= MAX_BYTE:
            raster[row, offset + i] = count
        else:
            raster[row, offset + i + i] = count & uint64(MAX_BYTE)
            raster[row, offset + i + i + uint64(1)] = count >> BITS_PER_BYTE


@njit(inline="always")
def _read_spike_count(population: Row, raster: Array, row: Index, i: Index) -> Index:
    offset = population.raster_offset
    if population.max_spike_count == 1:
        return uint64(raster[row, offset + i // BITS_PER_BYTE]) >> i % BITS_PER_BYTE & uint64(1)
    if population.max_spike_count <= MAX_BYTE:
        return uint64(raster[row, offset + i])
    high_byte = uint64(raster[row, offset + i + i + uint64(1)])
    return uint64(raster[row, offset + i + i]) | high_byte << BITS_PER_BYTE


@njit(inline="always")
def _probe_states(
    tables: Tables, state: State, population: Row, step: Index, probed_states: Array,
    forced_raster: Array, row: Index,
) -> None:  # fmt: skip
    value_offset = locate_values(population, step)
    offset = population.neuron_offset
    if not population.max_spike_count:
        for i in range(population.size):
            probed_states[row, offset + i] = state.values[value_offset + i]
        return
    for i in range(population.size):
        probed_states[row, offset + i] = state.voltages[offset + i]
    if not forced_raster.size:
        return
    for i in range(population.size):
        spike_count = _read_spike_count(population, forced_raster, row, i)
        if population.is_lif:
            # The next step resets exactly the voltages that are above the threshold.
            threshold = tables.thresholds[offset + i]
            voltage = state.voltages[offset + i]
            state.voltages[offset + i] = (
                2 * threshold + 1 if spike_count else min(voltage, threshold)
            )
            state.spike_flags[offset + i] = spike_count
        else:
            state.values[value_offset + i] = spike_count


@njit(inline="always")
def _collect_statistics(state: State, population: Row, step: Index) -> None:
    value_offset = locate_values(population, step)
    table = state.statistics
    for i in range(population.size):
        k = population.neuron_offset + i
        voltage = state.voltages[k]
        value = (
            float(state.spike_flags[k])
            if population.is_lif
            else float(state.values[value_offset + i])
        )
        table[layout.INPUT_PEAK, k] = max(table[layout.INPUT_PEAK, k], abs(state.activations[i]))
        table[layout.CURRENT_PEAK, k] = max(table[layout.CURRENT_PEAK, k], abs(state.currents[k]))
        table[layout.VOLTAGE_PEAK, k] = max(table[layout.VOLTAGE_PEAK, k], abs(voltage))
        table[layout.EVENT_COUNT, k] += value if population.max_spike_count else 1.0 * (value != 0)
        table[layout.SILENT_COUNT, k] += value == 0
        table[layout.UPDATE_COUNT, k] += voltage != table[layout.PREVIOUS_VOLTAGE, k]
        table[layout.PREVIOUS_VOLTAGE, k] = voltage
