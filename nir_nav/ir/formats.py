"""Integer formats: the data from which every back end derives its fixed-point arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

type RoundingMode = Literal["toward_zero", "floor", "ceiling"]

# What the back ends can compute exactly, in 32-bit integers and in float64.
MAX_DECAY_BITS = 15
MAX_STATE_BITS = 29
MAX_ACCUMULATOR_BITS = 32


@dataclass(frozen=True)
class IntegerFormats:
    """All widths include the sign. One step of a ZeroResetLIF, given its input sum `activation`:

        current = wrap(decay(current) + (activation << input_shift))
        voltage = saturate(decay(voltage) + current)
        spike = voltage > (threshold << input_shift)

    where decay(x) = round(x * factor / 2 ** decay_bits) by `decay_rounding`, `wrap` maps into
    (-state_limit, state_limit], and `saturate` clips to +-(state_limit - 1).

    input_bits: of a value of the network's input.
    activation_bits: of a spiking neuron's input sum.
    state_bits: of a current, a voltage and a graded value.
    accumulator_bits: of one projection's sum of products, before its exponent is applied.
    weight_mantissas: the values that a weight can have, in units of 2 ** its matrix's exponent.
    max_parallel_projections: into how many matrices one projection may be split for precision.
    current_decay_factors, voltage_decay_factors: the representable factors, ascending.
    weight_exponents: those that the chip accepts. The quantizer prefers them, but may use others.
    """

    input_bits: int
    activation_bits: int
    state_bits: int
    accumulator_bits: int
    input_shift: int
    max_threshold: int
    weight_mantissas: range
    max_parallel_projections: int
    decay_bits: int
    decay_rounding: RoundingMode
    current_decay_factors: Sequence[int]
    voltage_decay_factors: Sequence[int]
    weight_exponents: range = range(-24, 24)

    def __post_init__(self) -> None:
        for name, bits, limit in (
            ("decay_bits", self.decay_bits, MAX_DECAY_BITS),
            ("state_bits", self.state_bits, MAX_STATE_BITS),
            ("accumulator_bits", self.accumulator_bits, MAX_ACCUMULATOR_BITS),
            ("input_bits", self.input_bits, self.state_bits),
            (
                "activation_bits + input_shift",
                self.activation_bits + self.input_shift,
                self.state_bits,
            ),
            ("state_bits + 2", self.state_bits + 2, self.accumulator_bits),
        ):
            if bits > limit:
                raise ValueError(f"{name} is {bits} (limit {limit}); use a narrower format")
        if self.weight_step.bit_count() != 1 or 0 not in self.weight_mantissas:
            raise ValueError(
                f"weight_mantissas is {self.weight_mantissas}; it must contain 0, and its step "
                f"must be a power of two"
            )

    # A signed value of each kind lies in [-limit, limit).

    @property
    def input_limit(self) -> int:
        return 1 << (self.input_bits - 1)

    @property
    def activation_limit(self) -> int:
        return 1 << (self.activation_bits - 1)

    @property
    def state_limit(self) -> int:
        return 1 << (self.state_bits - 1)

    @property
    def accumulator_limit(self) -> int:
        return 1 << (self.accumulator_bits - 1)

    @property
    def product_sum_limit(self) -> int:
        """The accumulator's range, less a reserve for a drive that is added to the same sum."""
        return self.accumulator_limit - 2 * self.state_limit

    @property
    def decay_unit(self) -> int:
        return 1 << self.decay_bits

    @property
    def min_weight(self) -> int:
        return self.weight_mantissas[0]

    @property
    def max_weight(self) -> int:
        return self.weight_mantissas[-1]

    @property
    def max_weight_magnitude(self) -> int:
        return max(-self.min_weight, self.max_weight)

    @property
    def weight_step(self) -> int:
        return self.weight_mantissas.step

    @property
    def weight_bits(self) -> int:
        return (len(self.weight_mantissas) - 1).bit_length()

    @property
    def min_exact_exponent(self) -> int:
        """The smallest exponent at which every weight is an integer, so that no sum is rounded."""
        return 1 - self.weight_step.bit_length()
