"""The scales that map model units to integers, and the value ranges from which they are chosen."""

import math
from dataclasses import dataclass, field
from itertools import chain

from nir_nav.arrays import Array, Floats


@dataclass(frozen=True)
class Scales:
    """With a graph and a target, these determine every integer of the QuantizedProgram.

    input: register units per model unit, for each input.
    thresholds: for each spiking population, its threshold in units of the input sum.
    values: register units per model unit, for each neuron of the other populations.
    exact_products: weights from the input to spiking neurons are integers, and a read-out's keep
    to the target's exponents. What still rounds a product that can change a spike runs on the host.
    fine_readouts: with `exact_products`, a read-out takes any exponent, and may need the host.
    """

    input: tuple[float, ...]
    thresholds: dict[str, int] = field(default_factory=dict)
    values: dict[str, tuple[float, ...]] = field(default_factory=dict)
    exact_products: bool = False
    fine_readouts: bool = False

    def __post_init__(self) -> None:
        for scale in chain(self.input, self.thresholds.values(), *self.values.values()):
            if not 0 < scale < math.inf:
                raise ValueError(f"a scale is {scale}; each must be finite and greater than 0")


@dataclass(frozen=True, eq=False)
class Ranges:
    """The largest magnitudes, in model units.

    input: (inputs,). populations: by name, (3, size) for the input sum, current and voltage.
    integer_inputs: (inputs,) bool, whether all its values are integers, as events are.
    """

    input: Floats
    populations: dict[str, Floats]
    integer_inputs: Array | bool = False
