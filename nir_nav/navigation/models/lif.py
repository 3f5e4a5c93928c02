"""A stack of recurrent LIF layers with a leaky read-out, all of which stock Loihi processes run."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from nir_nav.kernels.lif_training import LifState
from nir_nav.nn.fused import run_leak_sequence, run_lif_sequence, run_linear_sequence
from nir_nav.nn.network import INPUT_SCALE, Network
from nir_nav.nn.number_formats import NumberFormats
from nir_nav.nn.quantized import (
    SURROGATE_HEIGHT,
    QuantizedLIBoxCell,
    QuantizedLIFCell,
    QuantizedLinear,
)
from nir_nav.nn.symmetry import PLANE_ACTION, GroupAction, WeightTie, create_neuron_action
from nir_nav.settings import Settings
from nir_nav.targets.loihi2.formats import LOIHI2_FORMATS


class LayerSettings(Settings):
    """Time constants in seconds. With several, the neurons are divided evenly among them.

    direct: a later layer reads the network's input in addition to the previous layer's spikes.
    """

    size: int = Field(ge=1, le=4096)
    tau_syn: tuple[PositiveFloat, ...] = Field(min_length=1)
    tau_mem: tuple[PositiveFloat, ...] = Field(min_length=1)
    direct: bool = False


class LIFSettings(Settings):
    kind: Literal["lif"] = "lif"
    layers: tuple[LayerSettings, ...] = Field(min_length=1, max_length=16)
    tau_readout: PositiveFloat  # s
    surrogate: PositiveFloat = SURROGATE_HEIGHT  # the largest gradient through a spike
    formats: NumberFormats = NumberFormats()


class RecurrentLayer(torch.nn.Module):
    """previous_size: the size of the previous layer, or 0 for the first layer."""

    def __init__(
        self,
        input_count: int,
        previous_size: int,
        settings: LayerSettings,
        dt: float,
        surrogate_height: float,
    ) -> None:
        super().__init__()
        size = settings.size
        tau_syn, tau_mem = (
            torch.tensor(taus, dtype=torch.float64)[torch.arange(size) * len(taus) // size]
            for taus in (settings.tau_syn, settings.tau_mem)
        )
        self.lif = QuantizedLIFCell(
            tau_syn, tau_mem, dt, LOIHI2_FORMATS, surrogate_height=surrogate_height
        )
        weight_range = self.lif.weight_range
        create_input_projection = partial(
            QuantizedLinear, input_count, self.lif, 2 * weight_range, input_scale=INPUT_SCALE
        )
        if previous_size:
            init_std = 2 / math.sqrt(previous_size)
            self.feed = QuantizedLinear(
                previous_size, self.lif, weight_range, bias=True, init_std=init_std
            )
        else:
            self.feed = create_input_projection(bias=True, init_std=0.3)
        self.feedback = QuantizedLinear(
            size, self.lif, weight_range, init_std=0.5 / math.sqrt(size)
        )
        self.direct = create_input_projection() if previous_size and settings.direct else None

    def forward(self, x: Tensor, network_input: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        current = self.feed(x) + self.direct(network_input) if self.direct else self.feed(x)
        spikes, cell_state = (torch.zeros_like(current), None) if state is None else state
        spikes, cell_state = self.lif(current + self.feedback(spikes), cell_state)
        return spikes, (spikes, cell_state)

    def forward_sequence(
        self, x: Tensor, network_input: Tensor, state: LifState | None
    ) -> tuple[Tensor, LifState]:
        activation = run_linear_sequence(self.feed, x)
        if self.direct:
            activation = activation + run_linear_sequence(self.direct, network_input)
        feedback, _ = self.feedback.compute_registers()
        return run_lif_sequence([self.lif], activation, feedback, state)


class LIFNetwork(Network):
    def __init__(
        self, settings: LIFSettings, input_count: int, output_count: int, dt: float
    ) -> None:
        super().__init__()
        sizes = [0, *(layer.size for layer in settings.layers)]
        self.layers: Any = torch.nn.ModuleList(
            RecurrentLayer(input_count, previous_size, layer, dt, settings.surrogate)
            for previous_size, layer in zip(sizes, settings.layers, strict=False)
        )
        self.readout = QuantizedLIBoxCell(output_count, settings.tau_readout, dt, LOIHI2_FORMATS)
        weight_range = dt / settings.tau_readout
        self.decode = QuantizedLinear(sizes[-1], self.readout, weight_range, init_std=0.03)
        settings.formats.configure_layers(self)

    def forward(self, x: Tensor, state: list[Any] | None = None) -> tuple[Tensor, list[Any]]:
        state = list(state or [None] * (len(self.layers) + 1))
        network_input = x
        for index, layer in enumerate(self.layers):
            x, state[index] = layer(x, network_input, state[index])
        x, state[-1] = self.readout(self.decode(x), state[-1])
        return x, state

    def forward_sequence(
        self, x: Tensor, state: list[Any] | None = None
    ) -> tuple[Tensor, list[Tensor], list[Any]]:
        state = list(state or [None] * (len(self.layers) + 1))
        network_input = x
        spikes = []
        for index, layer in enumerate(self.layers):
            x, state[index] = layer.forward_sequence(x, network_input, state[index])
            spikes.append(x)
        activation = self.decode.compute_activation(x)
        output, state[-1] = run_leak_sequence(self.readout, activation, state[-1])
        return output, spikes, state

    def iterate_ties(self, input_action: GroupAction) -> Iterator[WeightTie]:
        source_action = input_action
        for layer in self.layers:
            layer_action = create_neuron_action(len(layer.lif.gain))
            yield from layer.feed.iterate_ties(layer_action, source_action)
            yield from layer.feedback.iterate_ties(layer_action, layer_action)
            if layer.direct:
                yield from layer.direct.iterate_ties(layer_action, input_action)
            source_action = layer_action
        yield from self.decode.iterate_ties(PLANE_ACTION, source_action)
