"""Converting a network's input from model units to the values that a program receives."""

import numpy as np

from nir_nav.arrays import Array, Floats
from nir_nav.ir.program import INPUT, Program
from nir_nav.ir.quantized import is_quantized
from nir_nav.kernels.caching import cached_njit


def encode_inputs(program: Program, inputs: Floats) -> tuple[Array, int]:
    """Return `inputs` (steps, inputs) in register units, and the number of clipped values."""
    inputs = np.ascontiguousarray(inputs, dtype=np.float64)
    if is_quantized(program):
        return _round_inputs(inputs, program.input_scales[INPUT], program.formats.input_limit)
    return inputs, 0


@cached_njit(nogil=True)
def _round_inputs(inputs: Floats, scale: Floats, limit: int) -> tuple[Array, int]:
    encoded = np.empty(inputs.shape, np.int32)
    clipped_count = 0
    for step in range(len(inputs)):
        for i in range(len(scale)):
            rounded = np.rint(inputs[step, i] * scale[i])
            encoded[step, i] = min(max(rounded, -limit), limit - 1)
            clipped_count += encoded[step, i] != rounded
    return encoded, clipped_count
