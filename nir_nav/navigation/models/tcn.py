"""RoNIN's temporal convolutional network (Herath et al. 2020), the non-spiking baseline."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from nir_nav.nn.network import Network
from nir_nav.nn.symmetry import (
    PLANE_ACTION,
    GroupAction,
    WeightTie,
    create_identity_action,
    create_neuron_action,
    list_linear_ties,
)
from nir_nav.settings import Settings


class TCNSettings(Settings):
    kind: Literal["tcn"] = "tcn"
    channels: tuple[PositiveInt, ...] = Field(
        (32, 64, 128, 256, 72, 36), min_length=1, max_length=12
    )
    kernel: int = Field(3, ge=2, le=16)
    dropout: float = Field(0.2, ge=0, lt=1)


class CausalConvolution(nn.Module):
    """Over (steps, batch, channels), as one matrix product. Its state is its most recent inputs."""

    def __init__(
        self, input_count: int, output_count: int, kernel_size: int, dilation: int = 1
    ) -> None:
        super().__init__()
        self.taps = nn.Linear(kernel_size * input_count, output_count)
        self.kernel_size = kernel_size
        self.dilation = dilation
        self.history_step_count = (kernel_size - 1) * dilation

    def forward(self, x: Tensor, history: Tensor | None) -> tuple[Tensor, Tensor]:
        if history is None:
            history = x.new_zeros(self.history_step_count, *x.shape[1:])
        padded = torch.cat([history, x])
        shifted = [
            padded[start : start + len(x)]
            for start in range(0, self.history_step_count + 1, self.dilation)
        ]
        return self.taps(torch.cat(shifted, dim=-1)), padded[len(x) :].detach()


class ResidualBlock(nn.Module):
    def __init__(
        self, input_count: int, output_count: int, dilation: int, settings: TCNSettings
    ) -> None:
        super().__init__()
        self.convolutions: Any = nn.ModuleList(
            CausalConvolution(size, output_count, settings.kernel, dilation)
            for size in (input_count, output_count)
        )
        for convolution in self.convolutions:
            weight_norm(convolution.get_submodule("taps"))
        self.activations = nn.ModuleList(nn.PReLU() for _ in range(3))
        self.skip = (
            nn.Linear(input_count, output_count) if input_count != output_count else nn.Identity()
        )
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        state = list(state or (None, None))
        residual = x
        for index, convolution in enumerate(self.convolutions):
            residual, state[index] = convolution(residual, state[index])
            residual = self.dropout(self.activations[index](residual))
        return self.activations[-1](residual + self.skip(x)), state


class TCN(Network):
    is_spiking = False

    def __init__(
        self, settings: TCNSettings, input_count: int, output_count: int, dt: float
    ) -> None:
        super().__init__()
        sizes = [input_count, *settings.channels]
        self.blocks: Any = nn.ModuleList(
            ResidualBlock(input_size, output_size, 2**depth, settings)
            for depth, (input_size, output_size) in enumerate(pairwise(sizes))
        )
        self.head = nn.Linear(sizes[-1], output_count)

    def forward_sequence(self, x: Tensor, state: Any = None) -> tuple[Tensor, list[Tensor], Any]:
        x = x.to(self.head.weight)
        state = list(state or [None] * len(self.blocks))
        for index, block in enumerate(self.blocks):
            x, state[index] = block(x, state[index])
        return self.head(x), [], state

    def iterate_ties(self, input_action: GroupAction) -> Iterator[WeightTie]:
        source_action = input_action
        for block in self.blocks:
            block_action = create_neuron_action(block.convolutions[0].taps.out_features)
            if isinstance(block.skip, nn.Linear):
                yield from list_linear_ties(block.skip, block_action, source_action)
            for convolution in block.convolutions:
                weight = convolution.taps.parametrizations.weight
                window_action = create_identity_action(convolution.kernel_size) * source_action
                yield weight.original0, block_action
                yield weight.original1, block_action * window_action
                yield convolution.taps.bias, block_action
                source_action = block_action
        yield from list_linear_ties(self.head, PLANE_ACTION, source_action)
