"""A `NirnavLIF` node as a trainable cell in Norse's style.

It shares no code with `ir.firing`, because the source link compares the two.
"""

from typing import NamedTuple

import torch
from norse.torch.functional.threshold import threshold
from norse.torch.module.snn import SNNCell
from torch import Tensor

from nir_nav.ir.firing import FiringRule
from nir_nav.nn.integer_arithmetic import apply_straight_through

SURROGATE_METHOD = "super"
SURROGATE_SHARPNESS = 100.0  # Norse's defaults


class DiscreteLIFParameters(NamedTuple):
    """As in the node. `v_th` is its `v_threshold`, by Norse's name."""

    current_decay_factor: Tensor
    voltage_decay_factor: Tensor
    input_gain: Tensor
    bias: Tensor
    v_th: Tensor
    v_reset: Tensor
    v_initial: Tensor
    v_min: Tensor
    adaptation_decay_factor: Tensor
    adaptation_increment: Tensor
    rule: FiringRule


class DiscreteLIFState(NamedTuple):
    v: Tensor  # after the reset
    i: Tensor
    v_compared: Tensor  # before the reset
    pending_reset: Tensor  # subtracted after the next decay
    refractory_steps: Tensor
    adaptation: Tensor


def step_discrete_lif(
    x: Tensor,
    state: DiscreteLIFState,
    p: DiscreteLIFParameters,
    dt: float,
    forced_spikes: Tensor | None = None,
) -> tuple[Tensor, DiscreteLIFState]:
    rule = p.rule
    current = p.current_decay_factor * state.i + p.input_gain * x
    voltage = p.voltage_decay_factor * state.v + (current + p.bias) - state.pending_reset
    adaptation = p.adaptation_decay_factor * state.adaptation
    spikes = _fire_spikes(voltage, p.v_th + adaptation, rule)
    refractory_steps = state.refractory_steps
    if rule.refractory_step_count:
        voltage = torch.where(refractory_steps > 0, state.v, voltage)
        spikes = spikes * (refractory_steps == 0)
    if forced_spikes is not None:
        spikes = apply_straight_through(spikes, forced_spikes)
    counts = spikes.detach()
    if rule.refractory_step_count:
        remaining_steps = (refractory_steps - 1).relu()
        refractory_steps = torch.where(counts > 0, rule.refractory_step_count, remaining_steps)
    reset_voltage = voltage
    pending_reset = state.pending_reset
    match rule.reset_mode, rule.reset_timing:
        case "value", _:
            reset_voltage = torch.where(counts > 0, p.v_reset, voltage)
        case "subtract", "next_step":
            pending_reset = p.v_th * counts
        case "subtract", _:
            reset_voltage = voltage + pending_reset - p.v_th * counts
    reset_voltage = torch.maximum(reset_voltage, p.v_min)
    if (rule.reset_mode, rule.reset_timing) == ("subtract", "provisional"):
        pending_reset = p.v_th * (reset_voltage > p.v_th)
    adaptation = adaptation + p.adaptation_increment * counts
    return spikes, DiscreteLIFState(
        reset_voltage, current, voltage, pending_reset, refractory_steps, adaptation
    )


def _fire_spikes(voltage: Tensor, level: Tensor, rule: FiringRule) -> Tensor:
    is_inclusive = rule.comparison == ">="
    if rule.max_spike_count > 1:
        ratio = voltage / level
        counts = ratio.floor() if is_inclusive else ratio.ceil() - 1
        surrogate = ratio.clamp(0.5, rule.max_spike_count + 0.5)
        return apply_straight_through(surrogate, counts.clamp(0, rule.max_spike_count))
    spikes = (voltage >= level if is_inclusive else voltage > level).to(voltage.dtype)
    if not voltage.requires_grad:
        return spikes
    surrogate = threshold(voltage - level, SURROGATE_METHOD, SURROGATE_SHARPNESS)
    return apply_straight_through(surrogate, spikes)


class DiscreteLIFCell(SNNCell):
    def __init__(self, p: DiscreteLIFParameters, dt: float) -> None:
        super().__init__(step_discrete_lif, self.create_initial_state, p, dt)

    def create_initial_state(self, input_tensor: Tensor) -> DiscreteLIFState:
        zeros = torch.zeros_like(input_tensor)
        return DiscreteLIFState(zeros + self.p.v_initial, zeros, zeros, zeros, zeros, zeros)
