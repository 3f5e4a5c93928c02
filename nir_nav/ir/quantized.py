"""The QuantizedProgram: a Program of primitive neurons whose parameters are integers."""

from dataclasses import dataclass, replace
from typing import Self, TypeIs

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.ir.formats import IntegerFormats
from nir_nav.ir.program import Program, Projection


@dataclass(frozen=True, eq=False)
class QuantizedProjection(Projection):
    """target's input[t] += floor((weights @ source[t - delay] + rounding_offset) * 2 ** exponent)

    weights: mantissas. If the source spikes, every weight times 2 ** exponent is an integer.
    rounds_products: each product times 2 ** exponent, and the offset likewise, is instead rounded
    to the nearest integer, with ties away from zero, before the sum.
    """

    exponent: int = 0
    rounding_offset: int = 0
    rounds_products: bool = False


@dataclass(frozen=True, eq=False)
class QuantizedProgram(Program):
    """input_scales: for INPUT and each population, (inputs,) register units per model unit.

    exact_products, fine_readouts: as in the Scales from which it was made.
    """

    formats: IntegerFormats
    input_scales: dict[str, Floats]
    exact_products: bool = False
    fine_readouts: bool = False

    @property
    def decay_unit(self) -> int:
        return self.formats.decay_unit

    @property
    def input_gain(self) -> int:
        return 1 << self.formats.input_shift

    def get_input_scale(self, name: str) -> Floats:
        return self.input_scales[name]

    def is_rounded(self, projection: Projection) -> bool:
        """Whether the projection's sum can have a fraction."""
        return projection.exponent < self.formats.min_exact_exponent

    def replicate_network(self, copy_count: int) -> Self:
        scales = {name: np.tile(scale, copy_count) for name, scale in self.input_scales.items()}
        return replace(super().replicate_network(copy_count), input_scales=scales)


def is_quantized(program: Program) -> TypeIs[QuantizedProgram]:
    return isinstance(program, QuantizedProgram)
