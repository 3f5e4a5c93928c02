"""The native kernel's step of a ProgrammableLIF population."""

from numba import njit, uint64

from nir_nav.backends.native import tables as layout
from nir_nav.backends.native.tables import Index, Row, State, Tables, locate_values
from nir_nav.ir import firing
from nir_nav.kernels import arithmetic

_finish_step, _count_spikes, _decay_adaptation = (
    njit(**arithmetic.INLINE_OPTIONS)(function)
    for function in (firing.finish_step, firing.count_spikes, firing.decay_adaptation)
)


@njit(_nrt=False, error_model="numpy")
def update_programmable(
    tables: Tables, state: State, population: Row, step: Index, index: Index
) -> None:
    """The previous step's spikes are applied first, since a probe may have replaced them."""
    registers = tables.registers
    register_type = state.voltages.dtype.type
    parameters = tables.firing_parameters
    rule = (
        population.reset_mode,
        population.reset_timing,
        population.comparison,
        population.max_spike_count,
        population.refractory_step_count,
    )
    value_offset = locate_values(population, step)
    previous_offset = locate_values(population, step - uint64(1))
    excess_count = wrap_count = saturation_count = 0
    for i in range(population.size):
        k = population.neuron_offset + i
        previous_count = float(state.values[previous_offset + i])
        held_voltage, pending_reset, counter = _finish_step(
            rule, parameters[0, k], parameters[1, k], float(state.voltages[k]), previous_count,
            state.firing_states[0, k],
        )  # fmt: skip
        activation = state.activations[i]
        adaptation = _decay_adaptation(
            state.firing_states[1, k] + parameters[3, k] * previous_count,
            parameters[2, k],
            arithmetic.is_integer(activation),
        )
        state.firing_states[0, k] = counter
        state.firing_states[1, k] = adaptation
        current = arithmetic.integrate_current(
            state.currents[k], tables.current_decay_factors[k], activation, registers
        )
        state.currents[k] = arithmetic.wrap_value(current, registers.state_limit)
        integrated = arithmetic.integrate_voltage(
            register_type(held_voltage),
            tables.voltage_decay_factors[k],
            state.currents[k],
            registers,
        )
        saturated = arithmetic.saturate_value(integrated, registers.state_limit)
        excess_count += arithmetic.is_out_of_range(activation, registers.activation_limit)
        wrap_count += state.currents[k] != current
        saturation_count += saturated != integrated
        if population.refractory_step_count and counter > 0:
            state.voltages[k] = held_voltage
            state.values[value_offset + i] = 0
        else:
            voltage = saturated - pending_reset
            state.voltages[k] = voltage
            state.values[value_offset + i] = _count_spikes(
                rule, parameters[0, k] + adaptation, voltage
            )
    state.overflows[index, layout.INPUT_SUM_OVERFLOWS] += excess_count
    state.overflows[index, layout.CURRENT_OVERFLOWS] += wrap_count
    state.overflows[index, layout.VOLTAGE_OVERFLOWS] += saturation_count
