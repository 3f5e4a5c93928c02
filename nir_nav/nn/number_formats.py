"""The number formats of a quantization-aware network, as a part of its stored settings."""

import math

import torch
from pydantic import Field, field_validator

from nir_nav.nn.network import INPUT_SCALE
from nir_nav.nn.quantized import THRESHOLD_SCALE, QuantizedLIFCell, QuantizedLinear
from nir_nav.settings import Settings


class NumberFormats(Settings):
    """The `[network.formats]` table. Trained weights can be fine-tuned in any other formats."""

    # Every weight into a spiking neuron is an integer, so the chip fires the simulator's spikes.
    # If false, the input weights have 8 significant bits, and the chip rounds their products.
    exact_products: bool = True
    # Register units for one threshold; a power of two. Doubling it adds a bit of resolution and
    # halves every range. At 2048, an input sum holds +-16 thresholds and a voltage +-64.
    threshold_scale: int = Field(THRESHOLD_SCALE, ge=256, le=16384)
    # Register units for an input of 1; a power of two. With `exact_products`, doubling it halves
    # the resolution of the input weights. Default: the scale that resolves both about equally.
    input_scale: int | None = Field(None, ge=1, le=INPUT_SCALE)

    @field_validator("threshold_scale", "input_scale")
    @classmethod
    def _check_power_of_two(cls, scale: int | None) -> int | None:
        if scale and scale.bit_count() != 1:
            lower = 1 << (scale.bit_length() - 1)
            raise ValueError(f"{scale} is not a power of two; use {lower} or {2 * lower}")
        return scale

    def configure_layers(self, network: torch.nn.Module) -> None:
        input_scale = self.input_scale or self._select_input_scale(network)
        for module in network.modules():
            if isinstance(module, QuantizedLIFCell):
                module.set_scale(self.threshold_scale)
            elif isinstance(module, QuantizedLinear):
                module.set_formats(
                    self.threshold_scale, input_scale, exact_products=self.exact_products
                )

    def _select_input_scale(self, network: torch.nn.Module) -> int:
        """Stored checkpoints depend on this rule, so changing it needs a new format version."""
        if not self.exact_products:
            return INPUT_SCALE
        # An input of 1 times a full-scale weight is a fixed number of register units, whose bits
        # the two integer factors share. An odd bit goes to the input, because training can adapt
        # the weights to their rounding.
        product = self.threshold_scale * min(
            module.full_scale * module.input_scale / module.scale
            for module in network.modules()
            if isinstance(module, QuantizedLinear) and module.input_scale
        )
        return 1 << max(0, math.ceil(math.log2(product) / 2))


# Those of every checkpoint of format version 1, whose recipe has no `[network.formats]`.
VERSION_1_FORMATS = NumberFormats(exact_products=False, threshold_scale=2048, input_scale=1024)
