"""Gradual magnitude pruning of the synapses from the graded input.

Each of them costs a multiplication in every step, whereas a synapse of spikes costs an addition
per spike. A pruned synapse is a weight of exactly zero, so a checkpoint needs no mask.
"""

import torch
from torch import Tensor

from nir_nav.nn.quantized import QuantizedLinear

RAMP_FRACTION = 0.3  # of training, after which the final density is reached


class Pruning:
    def __init__(self, network: torch.nn.Module, final_density: float) -> None:
        self._final_density = final_density
        self._weights = [
            module.mantissa
            for module in network.modules()
            if isinstance(module, QuantizedLinear) and module.input_scale and final_density < 1
        ]
        self._masks: list[Tensor] = []

    def mask_gradients(self) -> None:
        """Call before each update."""
        self._masks = [weights != 0 for weights in self._weights]
        for weights, mask in zip(self._weights, self._masks, strict=True):
            if weights.grad is not None:
                weights.grad *= mask

    @torch.no_grad()
    def prune_weights(self, progress: float) -> None:
        """Call after each update. progress: the completed fraction of training.

        Tied weights have equal magnitudes, so they are pruned together.
        """
        ramp = max(1 - progress / RAMP_FRACTION, 0) ** 3
        density = self._final_density + (1 - self._final_density) * ramp
        for weights, mask in zip(self._weights, self._masks, strict=True):
            magnitudes = weights.mul_(mask).abs()
            cutoff = magnitudes.flatten().quantile(1 - density, interpolation="higher")
            weights.mul_(magnitudes >= cutoff)
