"""Forward Euler at `dt`: the discrete dynamics that NIR's equations give a neuron node."""

from typing import NamedTuple

import nir
import numpy as np

from nir_nav.arrays import Floats
from nir_nav.errors import ModelError
from nir_nav.frontends.nir.nodes import NirnavLIF


class Dynamics(NamedTuple):
    """Each has the node's shape. In each step:

    current = current_decay_factor * current + input_gain * input
    voltage = voltage_decay_factor * voltage + current + bias
    """

    current_decay_factor: Floats
    voltage_decay_factor: Floats
    input_gain: Floats
    bias: Floats


def discretize_node(name: str, node: nir.NIRNode, dt: float) -> Dynamics:
    """node: with one value of each parameter per neuron."""
    if isinstance(node, NirnavLIF):
        return Dynamics(*(getattr(node, key) for key in Dynamics._fields))
    zeros: Floats = np.zeros_like(node.threshold if isinstance(node, nir.Threshold) else node.r)
    ones: Floats = np.ones_like(zeros)

    def compute_leak(key: str) -> Floats:
        tau = getattr(node, key)
        if (tau <= dt / 2).any():
            raise ModelError(
                f"node {name!r}: {key} is {tau.min():g} s, at most half a step of {dt:g} s, so "
                f"forward Euler is unstable; use the dt that the network was trained with"
            )
        # A time constant of one step, rounded to float32, must not give a negative decay factor.
        return np.where(np.abs(dt / tau - 1) < 1e-6, 1.0, dt / tau)

    match node:
        case nir.Threshold():
            return Dynamics(zeros, zeros, ones, zeros)
        case nir.I() | nir.IF():
            return Dynamics(zeros, ones, dt * node.r, zeros)
        case nir.LI() | nir.LIF():
            current_leak = ones
            voltage_leak = compute_leak("tau")
            w_in = ones
        case _:
            current_leak = compute_leak("tau_syn")
            voltage_leak = compute_leak("tau_mem")
            w_in = node.w_in
    input_gain = voltage_leak * node.r * (current_leak * w_in)
    return Dynamics(1 - current_leak, 1 - voltage_leak, input_gain, voltage_leak * node.v_leak)
