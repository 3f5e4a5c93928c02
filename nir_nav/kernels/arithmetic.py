"""The integer arithmetic of `ir.formats.IntegerFormats`, stated once for every fast kernel.

Numba selects each function by the type of its first argument: integers get the fixed-point
arithmetic, and floats the unrounded equations.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import int32, types
from numba.extending import overload

from nir_nav.arrays import Array
from nir_nav.ir.formats import MAX_DECAY_BITS, IntegerFormats
from nir_nav.kernels.intrinsics import shift_narrow

INLINE_OPTIONS = {"forceinline": True, "_nrt": False}  # for a function in a kernel's inner loop
FRACTION_MASK = (1 << MAX_DECAY_BITS) - 1


class RegisterFormat(NamedTuple):
    """IntegerFormats as the kernels take it. Every field is an int32.

    A decay adds `rounding_offset` before it shifts, XORed with `rounding_mask` if it is negative.
    """

    activation_limit: Any
    state_limit: Any
    product_sum_limit: Any
    max_weight_magnitude: Any
    input_shift: Any
    rounding_offset: Any
    rounding_mask: Any


def create_register_format(formats: IntegerFormats | None) -> RegisterFormat:
    """formats: None for floating point, which ignores every field."""
    if formats is None:
        return RegisterFormat(*np.zeros(len(RegisterFormat._fields), np.int32))
    values = (
        formats.activation_limit,
        formats.state_limit,
        formats.product_sum_limit,
        formats.max_weight_magnitude,
        formats.input_shift,
        FRACTION_MASK if formats.decay_rounding == "ceiling" else 0,
        FRACTION_MASK if formats.decay_rounding == "toward_zero" else 0,
    )
    return RegisterFormat(*np.array(values, np.int32))


def widen_decay_factors(factors: Array, formats: IntegerFormats) -> Array:
    """Return the same factors with MAX_DECAY_BITS fractional bits, as `apply_decay` takes them."""
    return factors << (MAX_DECAY_BITS - formats.decay_bits)


def dispatch_by_type(
    for_integers: Callable[..., Any], for_floats: Callable[..., Any]
) -> Callable[..., Any]:
    def call_from_python(*args: Any) -> Any:
        raise TypeError("this function can only be called from a Numba kernel")

    def select_implementation(*args: Any) -> Callable[..., Any]:
        return for_integers if isinstance(args[0], types.Integer) else for_floats

    overload(call_from_python, INLINE_OPTIONS, strict=False)(select_implementation)
    return call_from_python


def _apply_integer_decay(x: int, factor: int, registers: RegisterFormat) -> Any:
    """The product is split in two, so that each part fits a 32-bit SIMD lane."""
    offset = int32(x >> 31) & registers.rounding_mask ^ registers.rounding_offset
    low = int32(int32(x & FRACTION_MASK) * factor + offset)
    return int32(int32(x >> MAX_DECAY_BITS) * factor + (low >> MAX_DECAY_BITS))


def _wrap_integer(x: int, limit: int) -> Any:
    """Wrap once, into (-limit, limit]."""
    reduced = int32(x - 2 * limit) if x > limit else int32(x)
    return int32(x + 2 * limit) if reduced <= int32(-limit) else reduced


apply_decay = dispatch_by_type(_apply_integer_decay, lambda x, factor, registers: x * factor)
wrap_value = dispatch_by_type(_wrap_integer, lambda x, limit: x)
saturate_value = dispatch_by_type(
    lambda x, limit: min(max(int32(x), int32(1 - limit)), int32(limit - 1)),
    lambda x, limit: x,
)
integrate_current = dispatch_by_type(
    lambda current, factor, activation, registers: int32(
        apply_decay(current, factor, registers)
        + shift_narrow(int32(activation), 0, registers.input_shift)
    ),
    lambda current, factor, activation, registers: current * factor + activation,
)
integrate_voltage = dispatch_by_type(
    lambda voltage, factor, current, registers: int32(
        apply_decay(voltage, factor, registers) + current
    ),
    lambda voltage, factor, current, registers: voltage * factor + current,
)
# Multiplies a projection's sum by 2 ** exponent. A negative exponent floors.
apply_exponent = dispatch_by_type(
    lambda total, exponent: shift_narrow(total, max(-exponent, 0) & 31, max(exponent, 0) & 31),
    lambda total, exponent: total,
)
# Multiplies one product by 2 ** exponent < 1, and rounds to the nearest, with ties away from zero.
round_product = dispatch_by_type(
    lambda product, exponent: (product + (1 << (-exponent - 1)) - (product < 0)) >> -exponent,
    lambda product, exponent: product,
)
# Whether an integer is outside [-limit, limit). A float never is.
is_out_of_range = dispatch_by_type(
    lambda x, limit: (x <= ~limit) | (x >= limit), lambda x, limit: False
)
is_integer = dispatch_by_type(lambda x: True, lambda x: False)
