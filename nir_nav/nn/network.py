"""The interface that training requires, in addition to a Norse-style single-step `forward`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nir_nav.errors import ModelError
from nir_nav.nn.symmetry import GroupAction, WeightTie

INPUT_SCALE = 1024  # register units for an input of 1, which leaves a range of +-32


class Network(torch.nn.Module):
    navigator: Any = None  # the pre- and post-processing settings, which `convert` stores
    is_spiking = True

    def forward_sequence(self, x: Tensor, state: Any = None) -> tuple[Tensor, list[Tensor], Any]:
        """Return the output, each layer's spikes and the state after `x` (steps, batch, inputs).

        The state carries no gradient, so it can be passed to the next call.
        """
        raise NotImplementedError

    def list_undecayed_parameters(self) -> list[Tensor]:
        """Return the parameters that are exempt from weight decay."""
        return []

    def iterate_ties(self, input_action: GroupAction) -> Iterator[WeightTie]:
        """Yield each parameter with the action on it that follows from `input_action`."""
        raise ModelError(f"{type(self).__name__} has no symmetric form; set `symmetric = false`")
