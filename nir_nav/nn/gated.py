"""Spike-IMU's cells, in Norse's style. None is a NIR primitive or a stock Lava process.

Each takes its ports concatenated along the last axis: (batch, ports * size).
"""

from typing import NamedTuple

import torch
from norse.torch.module.snn import SNNCell
from torch import Tensor

from nir_nav.ir.gates import PORT_COUNTS, Gate
from nir_nav.nn.integer_arithmetic import apply_straight_through

# Firing passes its gradient straight through even where it is flat, so a recurrence that is stable
# in the forward pass can diverge in the backward pass. This factor scales the recurrent gradient.
RECURRENT_GRADIENT_SCALE = 0.3


class GatedState(NamedTuple):
    c: Tensor  # an LSTM's cell state
    v: Tensor  # the membrane potential; the front end reads it by Norse's name


def fire_integer_spikes(voltage: Tensor, levels: int) -> Tensor:
    """Return the nearest integer in [0, levels], with a straight-through gradient in that range."""
    clamped = voltage.clamp(-0.5, levels + 0.5)
    return apply_straight_through(clamped, (clamped.detach() - 0.5).ceil().clamp(0, levels))


def compute_decay_factor(leak: Tensor, gate: Gate) -> Tensor:
    """Return the fraction of its voltage that a dynamic neuron retains in a step."""
    return leak.sigmoid() if gate.sharpness == 1 else leak.sigmoid() ** (1 / gate.sharpness)


def step_gated_cell(x: Tensor, state: GatedState, p: Gate, dt: float) -> tuple[Tensor, GatedState]:
    ports = x.chunk(PORT_COUNTS[p.kind], dim=-1)
    cell = state.c
    match p.kind:
        case "relu":
            return x.relu(), state
        case "blend":
            attention, first_features, second_features = ports
            return torch.lerp(second_features, first_features, attention.sigmoid()), state
        case "dsn":
            leak, current = ports
        case _:
            input_gate, forget_gate, cell_gate, output_gate, *neuron_ports = ports
            cell = torch.addcmul(
                forget_gate.sigmoid() * cell, input_gate.sigmoid(), cell_gate.tanh()
            )
            hidden = output_gate.sigmoid() * cell.tanh()
            if p.kind == "lstm":
                return hidden, GatedState(cell, state.v)
            leak, gain = neuron_ports
            current = hidden * gain
    voltage = torch.lerp(current, state.v, compute_decay_factor(leak, p))
    return fire_integer_spikes(voltage, p.levels), GatedState(cell, voltage)


class GatedCell(SNNCell):
    def __init__(self, p: Gate, dt: float) -> None:
        super().__init__(step_gated_cell, self.create_initial_state, p, dt)

    def create_initial_state(self, input_tensor: Tensor) -> GatedState:
        size = input_tensor.shape[-1] // PORT_COUNTS[self.p.kind]
        zeros = input_tensor.new_zeros(*input_tensor.shape[:-1], size)
        return GatedState(zeros, zeros)
