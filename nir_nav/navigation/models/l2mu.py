"""The LIF-based Legendre Memory Unit (Tilocca et al. 2025), quantization-aware.

    u = LIF(x, h', m')     m = LIF(A m' + B u)     h = LIF(x, h', m)     ' is the previous step

That is the paper's timing: a cycle of three connections with one delay, which stock Lava cannot
run. In the pipelined timing, m reads u' and h reads m', so that it runs entirely on the chip.
"""

import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from scipy.linalg import expm
from torch import Tensor

from nir_nav.arrays import Floats
from nir_nav.nn.fused import run_leak_sequence, run_lif_sequence, run_linear_sequence
from nir_nav.nn.network import INPUT_SCALE, Network
from nir_nav.nn.number_formats import NumberFormats
from nir_nav.nn.quantized import QuantizedLIBoxCell, QuantizedLIFCell, QuantizedLinear
from nir_nav.nn.symmetry import (
    PLANE_ACTION,
    GroupAction,
    WeightTie,
    create_identity_action,
    create_neuron_action,
)
from nir_nav.settings import Settings
from nir_nav.targets.loihi2.formats import LOIHI2_FORMATS

MEMORY_INPUT_GAIN = 0.15  # thresholds, approximately, that a spike of u adds to coefficient 0
RESTING_RATE = 0.25  # spikes per step that u and m are initially biased towards
OVERSHOOT = 0.4  # thresholds that a spike of m loses to the reset and the leak
# In thresholds. Its product with the largest feature must fit 16 bits of input.
MAX_INPUT_WEIGHT_RANGE = 2.0
OUTPUTS_PER_UNIT = 2


class NeuronSettings(Settings):
    """Time constants in seconds. A higher threshold is equivalent to smaller weights."""

    tau_syn: PositiveFloat
    tau_mem: PositiveFloat
    threshold: float = Field(1.0, ge=0.1, le=10)

    def create_cell(self, size: int, dt: float) -> QuantizedLIFCell:
        return QuantizedLIFCell(
            torch.full((size,), self.tau_syn), torch.full((size,), self.tau_mem), dt, LOIHI2_FORMATS
        )


class L2MUSettings(Settings):
    """channels, order, theta: stored signals, Legendre coefficients per signal, window in steps.

    encoder: neurons per input in its first layer, then the sizes of its other two; without it,
    the input feeds u and h directly.
    """

    kind: Literal["l2mu"] = "l2mu"
    timing: Literal["pipelined", "paper"] = "pipelined"
    encoder: tuple[int, int, int] | None = None
    channels: int = Field(ge=1, le=1024)
    order: int = Field(ge=1, le=32)
    theta: float = Field(ge=1)
    hidden: int = Field(ge=1, le=4096)
    neurons: NeuronSettings  # of u, h and the encoder
    memory: NeuronSettings  # of m
    tau_readout: PositiveFloat
    formats: NumberFormats = NumberFormats()


def compute_legendre_matrices(order: int, theta: float) -> tuple[Floats, Floats]:
    """Return A (order, order) and B (order, 1), discretized for one step by zero-order hold."""
    i, j = np.indices((order, order + 1))
    continuous = (
        (2 * i + 1)
        / theta
        * np.where(j == order, (-1.0) ** i, np.where(i < j, -1, (-1.0) ** (i - j + 1)))
    )
    discrete = expm(np.pad(continuous, ((0, 1), (0, 0))))
    return discrete[:order, :order], discrete[:order, order:]


class EncodingLayer(torch.nn.Module):
    def __init__(
        self, input_count: int, size: int, settings: NeuronSettings, dt: float, *, is_first: bool
    ) -> None:
        super().__init__()
        self.lif = settings.create_cell(size, dt)
        weight_range = self.lif.weight_range / settings.threshold
        if is_first:  # each neuron reads exactly one input
            self.feed = QuantizedLinear(
                input_count,
                self.lif,
                min(4 * weight_range, MAX_INPUT_WEIGHT_RANGE),
                bias=True,
                input_scale=INPUT_SCALE,
                init_std=0.5,
                mask=torch.eye(input_count).repeat_interleave(size // input_count, dim=0),
            )
        else:
            self.feed = QuantizedLinear(
                input_count, self.lif, weight_range, bias=True, init_std=3 / math.sqrt(input_count)
            )
        assert self.feed.offset is not None
        # Without a positive bias, the deeper layers are initially silent.
        torch.nn.init.uniform_(self.feed.offset, 0, 4 * self.lif.input_gain)


class MemoryUnit(torch.nn.Module):
    """One L2MU with its read-out, which is a membrane potential."""

    def __init__(self, settings: L2MUSettings, input_count: int, dt: float) -> None:
        super().__init__()
        self.is_pipelined = settings.timing == "pipelined"
        self.order = settings.order
        encoder_sizes = []
        if settings.encoder:
            neurons_per_input, *later_sizes = settings.encoder
            encoder_sizes = [input_count * neurons_per_input, *later_sizes]
        source_sizes = [input_count, *encoder_sizes]
        self.encoder: Any = torch.nn.ModuleList(
            EncodingLayer(source_sizes[index], size, settings.neurons, dt, is_first=index == 0)
            for index, size in enumerate(encoder_sizes)
        )
        memory_size = settings.channels * settings.order
        self.u = settings.neurons.create_cell(settings.channels, dt)
        self.h = settings.neurons.create_cell(settings.hidden, dt)
        self.m = settings.memory.create_cell(memory_size, dt)
        weight_range = self.u.weight_range / settings.neurons.threshold

        def create_input_projection(cell: QuantizedLIFCell) -> QuantizedLinear:
            size = source_sizes[-1]
            if encoder_sizes:
                return QuantizedLinear(
                    size, cell, weight_range, bias=True, init_std=3 / math.sqrt(size)
                )
            return QuantizedLinear(
                size, cell, 2 * weight_range, bias=True, input_scale=INPUT_SCALE, init_std=0.3
            )

        def create_spike_projection(size: int, cell: QuantizedLIFCell) -> QuantizedLinear:
            return QuantizedLinear(size, cell, weight_range, init_std=0.5 / math.sqrt(size))

        self.e_x = create_input_projection(self.u)
        self.e_h = create_spike_projection(settings.hidden, self.u)
        self.e_m = create_spike_projection(memory_size, self.u)
        self.w_x = create_input_projection(self.h)
        self.w_h = create_spike_projection(settings.hidden, self.h)
        self.w_m = create_spike_projection(memory_size, self.h)
        self.a, self.b = self._create_memory_projections(settings, dt)
        self.readout = QuantizedLIBoxCell(
            OUTPUTS_PER_UNIT, settings.tau_readout, dt, LOIHI2_FORMATS
        )
        self.decode = QuantizedLinear(
            settings.hidden, self.readout, dt / settings.tau_readout, init_std=0.03
        )

    def _create_memory_projections(
        self, settings: L2MUSettings, dt: float
    ) -> tuple[QuantizedLinear, QuantizedLinear]:
        """Return A and B. Legendre coefficients are signed and spikes are not, so A biases m to a
        positive resting rate; otherwise every neuron whose entry of B is negative stays silent.
        """
        a, b = compute_legendre_matrices(settings.order, settings.theta)
        a = a / settings.memory.threshold
        b = b * MEMORY_INPUT_GAIN * settings.theta / settings.memory.threshold
        channel_bias = RESTING_RATE * (1 + OVERSHOOT - a.sum(axis=1) - b[:, 0])
        # Scaled by this, the current of one spike integrates to its weight, for any tau_syn.
        current_leak = dt / settings.memory.tau_syn
        identity = np.eye(settings.channels)
        bias = torch.tensor(np.tile(channel_bias, settings.channels) * current_leak)
        a_weights = torch.tensor(np.kron(identity, a) * current_leak)
        b_weights = torch.tensor(np.kron(identity, b) * current_leak)
        return (
            QuantizedLinear.create_frozen(a_weights, self.m, bias),
            QuantizedLinear.create_frozen(b_weights, self.m),
        )

    def forward(
        self, x: Tensor, state: dict[Any, Any] | None = None
    ) -> tuple[Tensor, dict[Any, Any]]:
        state = dict(state or {})
        for index, layer in enumerate(self.encoder):
            x, state[index] = layer.lif(layer.feed(x), state.get(index))
        previous_u, previous_m, previous_h = state.get("spikes") or (
            x.new_zeros(len(x), len(cell.gain)) for cell in (self.u, self.m, self.h)
        )
        u_input = self.e_x(x) + self.e_h(previous_h) + self.e_m(previous_m)
        u, state["u"] = self.u(u_input, state.get("u"))
        m_input = self.a(previous_m) + self.b(previous_u if self.is_pipelined else u)
        m, state["m"] = self.m(m_input, state.get("m"))
        h_input = (
            self.w_x(x) + self.w_h(previous_h) + self.w_m(previous_m if self.is_pipelined else m)
        )
        h, state["h"] = self.h(h_input, state.get("h"))
        output, state["readout"] = self.readout(self.decode(h), state.get("readout"))
        state["spikes"] = (u, m, h)
        return output, state

    def forward_sequence(
        self, x: Tensor, state: dict[Any, Any] | None
    ) -> tuple[Tensor, list[Tensor], dict[Any, Any]]:
        """Run u, m and h through the kernel as one recurrent layer."""
        state = dict(state or {})
        encoder_spikes = []
        for index, layer in enumerate(self.encoder):
            x, state[index] = run_lif_sequence(
                [layer.lif], run_linear_sequence(layer.feed, x), None, state.get(index)
            )
            encoder_spikes.append(x)
        cells = [self.u, self.m, self.h]
        feedback = self._assemble_feedback([len(cell.gain) for cell in cells])
        _, memory_bias = self.a.compute_registers()
        assert memory_bias is not None
        activations = (
            run_linear_sequence(self.e_x, x),
            memory_bias.expand(*x.shape[:2], -1),
            run_linear_sequence(self.w_x, x),
        )
        activation = torch.cat([block.to(feedback.dtype) for block in activations], dim=-1)
        spikes, state["core"] = run_lif_sequence(
            cells, activation, feedback, state.get("core"), is_sequential=not self.is_pipelined
        )
        h = spikes[..., -len(self.h.gain) :]
        output, state["readout"] = run_leak_sequence(
            self.readout, self.decode.compute_activation(h), state.get("readout")
        )
        return output, [*encoder_spikes, spikes], state

    def _assemble_feedback(self, sizes: list[int]) -> Tensor:
        """Return the block matrix (targets, sources) over u, m and h, in register units."""
        block_rows = (
            (None, self.e_m, self.e_h),
            (self.b, self.a, None),
            (None, self.w_m, self.w_h),
        )
        rows = []
        for projections, target_size in zip(block_rows, sizes, strict=True):
            blocks = [
                projection.compute_registers()[0]
                if projection
                else self.decode.mantissa.new_zeros(target_size, source_size)
                for projection, source_size in zip(projections, sizes, strict=True)
            ]
            rows.append(torch.cat(blocks, dim=1))
        return torch.cat(rows)


class L2MU(Network):
    """One unit for each pair of outputs, in parallel on the same input."""

    def __init__(
        self, settings: L2MUSettings, input_count: int, output_count: int, dt: float
    ) -> None:
        super().__init__()
        self.units: Any = torch.nn.ModuleList(
            MemoryUnit(settings, input_count, dt) for _ in range(output_count // OUTPUTS_PER_UNIT)
        )
        settings.formats.configure_layers(self)

    def forward(self, x: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        results = [unit(x, state and state[index]) for index, unit in enumerate(self.units)]
        outputs, states = zip(*results, strict=True)
        return torch.cat(outputs, dim=-1), list(states)

    def forward_sequence(self, x: Tensor, state: Any = None) -> tuple[Tensor, list[Tensor], Any]:
        results = [
            unit.forward_sequence(x, state and state[index])
            for index, unit in enumerate(self.units)
        ]
        outputs, spikes_by_unit, states = zip(*results, strict=True)
        spikes = [raster for rasters in spikes_by_unit for raster in rasters]
        return torch.cat(outputs, dim=-1), spikes, states

    def iterate_ties(self, input_action: GroupAction) -> Iterator[WeightTie]:
        for unit in self.units:
            if unit.encoder:
                yield from super().iterate_ties(input_action)
            u_action = create_neuron_action(len(unit.u.gain))
            h_action = create_neuron_action(len(unit.h.gain))
            m_action = u_action * create_identity_action(unit.order)
            source_actions = (input_action, h_action, m_action)
            for target_action, projections in (
                (u_action, (unit.e_x, unit.e_h, unit.e_m)),
                (h_action, (unit.w_x, unit.w_h, unit.w_m)),
            ):
                for projection, source_action in zip(projections, source_actions, strict=True):
                    yield from projection.iterate_ties(target_action, source_action)
            yield unit.a.offset, m_action
            yield from unit.decode.iterate_ties(PLANE_ACTION, h_action)
