"""A population's recorded spikes and voltages."""

import numpy as np

from nir_nav.arrays import Array, Floats
from nir_nav.backends.bits import pack_spikes, unpack_spikes
from nir_nav.series import SpilledSeries, SpillFile, iterate_chunks, iterate_slices

MAX_BYTE = 255


class Raster:
    """rows: (steps, bytes) as `encode_spikes` returns them."""

    def __init__(self, spill_file: SpillFile, size: int, max_spike_count: int = 1) -> None:
        self.rows = SpilledSeries(spill_file, count_row_bytes(size, max_spike_count))
        self.size = size
        self.max_spike_count = max_spike_count

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, steps: slice) -> Array:
        return self.unpack_spikes(steps)

    def unpack_spikes(self, steps: slice = slice(None)) -> Array:
        """Return (steps, size) unsigned spike counts."""
        if self.max_spike_count == 1:
            return unpack_spikes(self.rows[steps], self.size)
        return self.rows[steps].view(_select_count_dtype(self.max_spike_count))

    def count_spikes(self) -> int:
        if self.max_spike_count == 1:
            return sum(int(_count_bits(bits).sum()) for bits in iterate_chunks(self.rows))
        return sum(int(counts.sum()) for counts in iterate_chunks(self))

    def count_differences(self, other: Raster) -> Array:
        """Return (steps,): the number of spikes that only one of the two rasters has."""

        def count_chunk(steps: slice) -> Array:
            if self.max_spike_count == other.max_spike_count == 1:
                return _count_bits(self.rows[steps] ^ other.rows[steps])
            return np.asarray(np.abs(self[steps].astype(np.int32) - other[steps]).sum(axis=1))

        return np.concatenate([count_chunk(steps) for steps in iterate_slices(len(self))])


def encode_spikes(spikes: Array, max_spike_count: int) -> Array:
    """Return (..., bytes): a bit for each neuron, or its count in one or two bytes."""
    if max_spike_count == 1:
        return pack_spikes(spikes)
    return np.ascontiguousarray(spikes, _select_count_dtype(max_spike_count)).view(np.uint8)


def count_row_bytes(size: int, max_spike_count: int) -> int:
    if max_spike_count == 1:
        return (size + 7) // 8
    return size * _select_count_dtype(max_spike_count).itemsize


def _select_count_dtype(max_spike_count: int) -> np.dtype[np.unsignedinteger]:
    return np.dtype("<u1" if max_spike_count <= MAX_BYTE else "<u2")


class Waveform:
    """A Series of (steps, size) voltages in model units."""

    def __init__(self, spill_file: SpillFile, size: int) -> None:
        self._rows = SpilledSeries(spill_file, size * np.dtype(np.float64).itemsize)
        self.size = size

    def append_rows(self, voltages: Floats) -> None:
        self._rows.append_rows(np.asarray(voltages, np.float64))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, steps: slice) -> Floats:
        return self._rows[steps].view(np.float64)


def _count_bits(bits: Array) -> Array:
    return np.bitwise_count(bits).sum(axis=1, dtype=np.int32)
