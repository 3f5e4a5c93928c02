"""The integer arithmetic of `ir.formats.IntegerFormats` in plain torch, on integers in float64.

It shares no code with `kernels.arithmetic`, because `verify` compares the two. Gradients pass
straight through each rounding.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nir_nav.ir.formats import IntegerFormats

ROUNDING_FUNCTIONS = {"toward_zero": torch.trunc, "floor": torch.floor, "ceiling": torch.ceil}


class LifStep(NamedTuple):
    """The registers after one step, before the threshold, and their values before overflow."""

    current: Tensor
    voltage: Tensor
    unwrapped_current: Tensor
    unsaturated_voltage: Tensor


def apply_straight_through(value: Tensor, rounded: Tensor) -> Tensor:
    """Return exactly `rounded`, with the gradient of `value`."""
    return rounded.detach() + (value - value.detach()) if value.requires_grad else rounded


def round_input(scaled: Tensor, formats: IntegerFormats) -> Tensor:
    """scaled: the network's input in register units."""
    limit = formats.input_limit
    return apply_straight_through(scaled, scaled.round().clamp(-limit, limit - 1))


def step_lif_registers(
    decayed_current: Tensor, decayed_voltage: Tensor, activation: Tensor, formats: IntegerFormats
) -> LifStep:
    """The first two arguments are the previous registers times their decay factors, unrounded."""
    limit = formats.state_limit
    round_decay = ROUNDING_FUNCTIONS[formats.decay_rounding]
    unwrapped = apply_straight_through(decayed_current, round_decay(decayed_current))
    unwrapped = unwrapped + activation * 2**formats.input_shift
    wrap_count = (unwrapped > limit).to(unwrapped.dtype) - (unwrapped <= -limit).to(unwrapped.dtype)
    current = unwrapped - 2 * limit * wrap_count
    unsaturated = apply_straight_through(decayed_voltage, round_decay(decayed_voltage)) + current
    voltage = apply_straight_through(unsaturated, unsaturated.clamp(1 - limit, limit - 1))
    return LifStep(current, voltage, unwrapped, unsaturated)
