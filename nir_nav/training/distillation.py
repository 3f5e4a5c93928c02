"""Trained networks whose mean output replaces the ground truth."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nir_nav.nn.network import Network


class TeacherEnsemble:
    """The teachers' state over the chunks of one batch."""

    def __init__(self, networks: Sequence[Network], device: torch.device) -> None:
        self._networks = [network.to(device) for network in networks]
        self._states: list[Any] = [None] * len(networks)

    @torch.no_grad()
    def predict_chunk(self, inputs: Tensor) -> Tensor:
        outputs = []
        for index, network in enumerate(self._networks):
            output, _, self._states[index] = network.forward_sequence(inputs, self._states[index])
            outputs.append(output)
        return torch.stack(outputs).mean(0)
