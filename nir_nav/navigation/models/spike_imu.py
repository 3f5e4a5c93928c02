"""Spike-IMU (Zou et al.): the TFFSE encoder, two DS-LSTM layers and a linear decoder.

Each module takes a whole sequence (steps, batch, ...) and its state, as Norse's `LIF` does.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from nir_nav.ir.gates import Gate
from nir_nav.ir.scales import Scales
from nir_nav.navigation.models.tcn import CausalConvolution
from nir_nav.nn.fused_gates import run_gated_sequence
from nir_nav.nn.gated import RECURRENT_GRADIENT_SCALE, GatedCell
from nir_nav.nn.integer_arithmetic import apply_straight_through
from nir_nav.nn.network import INPUT_SCALE, Network
from nir_nav.nn.symmetry import (
    PLANE_ACTION,
    GroupAction,
    WeightTie,
    create_identity_action,
    create_neuron_action,
    list_linear_ties,
)
from nir_nav.settings import Settings

OUTPUT_SCALE = 1 << 16
FIXED_DECAY_FACTOR = 0.8  # of the paper's binary variant


class SpikeIMUSettings(Settings):
    """encoder: the paper's, or one of the two that it is compared with in its Table I.

    dynamic: false gives every neuron the fixed decay factor of the paper's binary variant.
    """

    kind: Literal["spike-imu"] = "spike-imu"
    encoder: Literal["tffse", "linear", "conv"] = "tffse"
    local: int = Field(32, ge=1, le=1024)  # channels of the encoder's first convolution
    features: int = Field(48, ge=1, le=1024)
    hidden: tuple[int, ...] = Field((80, 80), min_length=1, max_length=4)
    dilation: int = Field(3, ge=1, le=7)  # of the encoder's second convolution
    levels: int = Field(4, ge=1, le=15)
    sharpness: PositiveFloat = 1.0
    dynamic: bool = True


def _can_use_fused_kernel(cell: GatedCell, x: Tensor) -> bool:
    """Only training uses the kernel: deployment and verification step the cell."""
    return cell.training and len(x) > 1 and x.is_cpu and x.dtype == torch.float32


def _run_dynamic_neurons(
    cell: GatedCell, leak: Tensor, x: Tensor, state: Any
) -> tuple[Tensor, Any]:
    if _can_use_fused_kernel(cell, x):
        return run_gated_sequence(cell.p, x, x[0], state, leak=leak)
    outputs = []
    for ports in torch.cat([leak, x], dim=-1):
        output, state = cell(ports, state)
        outputs.append(output)
    return torch.stack(outputs), state


class _LeakLogit(nn.Module):
    """The argument of the sigmoid in equation 4: a causal convolution of the neuron's input."""

    def __init__(self, input_count: int, size: int, settings: SpikeIMUSettings) -> None:
        super().__init__()
        self.size = size
        self.fixed_logit = -math.log(FIXED_DECAY_FACTOR**-settings.sharpness - 1)
        self.convolution = CausalConvolution(input_count, size, 2) if settings.dynamic else None

    def forward(self, x: Tensor, history: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.convolution is None:
            return x.new_full((*x.shape[:2], self.size), self.fixed_logit), None
        leak, history = self.convolution(x, history)
        return leak, history

    def iterate_ties(
        self, output_action: GroupAction, input_action: GroupAction
    ) -> Iterator[WeightTie]:
        if self.convolution:
            yield from _list_convolution_ties(self.convolution, output_action, input_action)


def _list_convolution_ties(
    convolution: CausalConvolution, output_action: GroupAction, input_action: GroupAction
) -> Iterable[WeightTie]:
    window_action = create_identity_action(convolution.kernel_size) * input_action
    return list_linear_ties(convolution.taps, output_action, window_action)


class LSTMLayer(nn.Module):
    """An LSTM or, with `neuron_settings`, a DS-LSTM, which drives dynamic spiking neurons."""

    def __init__(
        self, input_count: int, size: int, dt: float, neuron_settings: SpikeIMUSettings | None
    ) -> None:
        super().__init__()
        self.feed = nn.Linear(input_count, 4 * size)
        self.feedback = nn.Linear(size, 4 * size, bias=False)
        self.leak: _LeakLogit | None
        self.gain: nn.Parameter | None
        if neuron_settings:
            levels = neuron_settings.levels
            self.cell = GatedCell(Gate("ds-lstm", levels, neuron_settings.sharpness), dt)
            self.leak = _LeakLogit(input_count, size, neuron_settings)
            # As printed, equation 6 bounds v to (-1, 1), so no spike could exceed 1. Training
            # barely changes the gain, so initially half of that range maps to the highest level.
            self.gain = nn.Parameter(torch.full((size,), 2.0 * levels))
        else:
            self.cell = GatedCell(Gate("lstm"), dt)
            self.leak = None
            self.gain = None
        with torch.no_grad():
            self.feed.bias[size : 2 * size] = 1.0  # the forget gate is initially open

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        size = self.feedback.in_features
        output, cell_state, history = state or (x.new_zeros(x.shape[1], size), None, None)
        leak, history = self.leak(x, history) if self.leak else (None, None)
        if _can_use_fused_kernel(self.cell, x):
            sequence, cell_state = run_gated_sequence(
                self.cell.p, self.feed(x), output, cell_state, self.feedback.weight, leak, self.gain
            )
            return sequence, (sequence[-1], cell_state, history)
        neuron_ports_by_step: list[tuple[Tensor, ...]] = [()] * len(x)
        if leak is not None and self.gain is not None:
            neuron_ports_by_step = [(logit, self.gain.expand_as(logit)) for logit in leak]
        outputs = []
        for gates, neuron_ports in zip(self.feed(x), neuron_ports_by_step, strict=True):
            if self.leak and output.requires_grad:
                output = apply_straight_through(RECURRENT_GRADIENT_SCALE * output, output)
            ports = torch.cat([gates + self.feedback(output), *neuron_ports], dim=-1)
            output, cell_state = self.cell(ports, cell_state)
            outputs.append(output)
        return torch.stack(outputs), (output, cell_state, history)

    def iterate_ties(self, input_action: GroupAction) -> Iterator[WeightTie]:
        output_action = create_neuron_action(self.feedback.in_features)
        gate_action = create_identity_action(4) * output_action
        yield from list_linear_ties(self.feed, gate_action, input_action)
        yield from list_linear_ties(self.feedback, gate_action, output_action)
        yield self.gain, output_action
        if self.leak:
            yield from self.leak.iterate_ties(output_action, input_action)


class Encoder(nn.Module):
    """TFFSE: a TCN for local features and an LSTM for long-term ones, blended by attention."""

    def __init__(self, settings: SpikeIMUSettings, input_count: int, dt: float) -> None:
        super().__init__()
        size = settings.features
        self.kind = settings.encoder
        self.gain = float(settings.levels)
        if self.kind == "tffse":
            self.near = CausalConvolution(input_count, settings.local, 3)
            self.relu = GatedCell(Gate("relu"), dt)
            self.local = CausalConvolution(settings.local, size, 3, settings.dilation)
            self.lstm = LSTMLayer(input_count, size, dt, None)
            self.attention = nn.Linear(2 * size, size)
            self.blend = GatedCell(Gate("blend"), dt)
        else:
            self.local = CausalConvolution(input_count, size, 3 if self.kind == "conv" else 1)
        self.leak = _LeakLogit(size, size, settings)
        self.neurons = GatedCell(Gate("dsn", settings.levels, settings.sharpness), dt)

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        state = dict(state or {})
        if self.kind == "tffse":
            convolved, state["near"] = self.near(x, state.get("near"))
            rectified, _ = self.relu(convolved)
            local_features, state["local"] = self.local(rectified, state.get("local"))
            lstm_features, state["lstm"] = self.lstm(x, state.get("lstm"))
            concatenated = torch.cat([local_features, lstm_features], dim=-1)
            features, _ = self.blend(
                torch.cat([self.attention(concatenated), concatenated], dim=-1)
            )
        else:
            features, state["local"] = self.local(x, state.get("local"))
        leak, state["leak"] = self.leak(features, state.get("leak"))
        spikes, state["neurons"] = _run_dynamic_neurons(
            self.neurons, leak, self.gain * features, state.get("neurons")
        )
        return spikes, state

    def iterate_ties(self, input_action: GroupAction) -> Iterator[WeightTie]:
        output_action = create_neuron_action(self.local.taps.out_features)
        source_action = input_action
        if self.kind == "tffse":
            yield from self.lstm.iterate_ties(input_action)
            concatenated_action = create_identity_action(2) * output_action
            yield from list_linear_ties(self.attention, output_action, concatenated_action)
            source_action = create_neuron_action(self.near.taps.out_features)
            yield from _list_convolution_ties(self.near, source_action, input_action)
        yield from _list_convolution_ties(self.local, output_action, source_action)
        yield from self.leak.iterate_ties(output_action, output_action)


class SpikeIMU(Network):
    def __init__(
        self, settings: SpikeIMUSettings, input_count: int, output_count: int, dt: float
    ) -> None:
        super().__init__()
        self.encoder = Encoder(settings, input_count, dt)
        sizes = [settings.features, *settings.hidden]
        self.layers: Any = nn.ModuleList(
            LSTMLayer(sizes[index], size, dt, settings)
            for index, size in enumerate(settings.hidden)
        )
        self.decode = nn.Linear(sizes[-1], output_count)
        # Gated cells have one fixed-point format, so only the input and the output need a scale.
        self.scales = Scales(
            input=(float(INPUT_SCALE),) * input_count,
            values={"output": (float(OUTPUT_SCALE),) * output_count},
        )

    def forward(self, x: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """Run one step. x: (batch, inputs)."""
        output, _, state = self.forward_sequence(x[None], state)
        return output[0], state

    def forward_sequence(self, x: Tensor, state: Any = None) -> tuple[Tensor, list[Tensor], Any]:
        x = x.to(self.decode.weight)
        state = list(state or [None] * (1 + len(self.layers)))
        spikes = []
        for index, layer in enumerate([self.encoder, *self.layers]):
            x, state[index] = layer(x, state[index])
            spikes.append(x)
        return (
            self.decode(x),
            spikes,
            tree_map_only(Tensor, Tensor.detach, state) if self.training else state,
        )

    def list_undecayed_parameters(self) -> list[Tensor]:
        """Return the gains: a smaller gain would limit its neuron's spike level."""
        return [layer.gain for layer in self.layers]

    def iterate_ties(self, input_action: GroupAction) -> Iterator[WeightTie]:
        yield from self.encoder.iterate_ties(input_action)
        source_action = create_neuron_action(self.encoder.local.taps.out_features)
        for layer in self.layers:
            yield from layer.iterate_ties(source_action)
            source_action = create_neuron_action(layer.feedback.in_features)
        yield from list_linear_ties(self.decode, PLANE_ACTION, source_action)
