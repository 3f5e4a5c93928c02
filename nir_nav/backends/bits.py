"""Spikes packed eight to a byte, neuron 0 in the lowest bit."""

import numpy as np

from nir_nav.arrays import Array


def pack_spikes(spikes: Array) -> Array:
    """Pack along the last axis."""
    return np.packbits(spikes != 0, axis=-1, bitorder="little")


def unpack_spikes(bits: Array, neuron_count: int) -> Array:
    """Return (steps, neuron_count) of 0 and 1."""
    return np.unpackbits(bits, axis=1, count=neuron_count, bitorder="little")
