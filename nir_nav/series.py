"""Time series that may exceed memory, and are therefore read in chunks."""

import os
import tempfile
import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import IO, Protocol, overload

import numpy as np

from nir_nav.arrays import Array
from nir_nav.errors import BackendError

CHUNK_STEP_COUNT = 1 << 12
SPILL_THRESHOLD_BYTES = 1 << 25


class Series(Protocol):
    """A (steps, values) array that is read only by slices of steps. An ndarray satisfies it."""

    def __len__(self) -> int: ...

    def __getitem__(self, steps: slice, /) -> Array: ...


# Independent input sequences, (steps, inputs) each in model units. Their lengths may differ.
type SequenceBatch = Sequence[Series]


class LazySequence[T](Sequence[T]):
    """Computes an item each time it is indexed, so its memory does not depend on its length."""

    def __init__(self, length: int, get_item: Callable[[int], T]) -> None:
        self._indices = range(length)
        self._get_item = get_item

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[T]:
        return map(self._get_item, self._indices)

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return list(map(self._get_item, self._indices[index]))
        return self._get_item(self._indices[index])


def map_lazily[T, U](function: Callable[[T], U], items: Sequence[T]) -> LazySequence[U]:
    return LazySequence(len(items), lambda index: function(items[index]))


def count_steps(batch: SequenceBatch) -> int:
    return sum(map(len, batch))


def iterate_slices(step_count: int, length: int = CHUNK_STEP_COUNT) -> Iterator[slice]:
    """Yield consecutive slices that cover `step_count` steps; one empty slice if that is 0."""
    for start in range(0, max(step_count, 1), length):
        yield slice(start, min(start + length, step_count))


def iterate_chunks(series: Series, length: int = CHUNK_STEP_COUNT) -> Iterator[Array]:
    return (series[steps] for steps in iterate_slices(len(series), length))


def _discard_file(file: IO[bytes]) -> None:
    with suppress(OSError):  # after a failed write, closing fails on the same buffered bytes
        file.close()


class SpillFile:
    """Append-only storage: in memory up to SPILL_THRESHOLD_BYTES, then in an unnamed file."""

    def __init__(self, *, is_on_disk: bool = False) -> None:
        self._file = tempfile.SpooledTemporaryFile(  # noqa: SIM115
            1 if is_on_disk else SPILL_THRESHOLD_BYTES
        )
        self._lock = threading.Lock()
        weakref.finalize(self, _discard_file, self._file)

    def append_bytes(self, data: bytes) -> int:
        """Append `data` and return its byte offset."""
        with self._lock:
            try:
                offset = self._file.seek(0, os.SEEK_END)
                self._file.write(data)
                self._file.flush()
            except OSError as error:
                raise BackendError(
                    f"cannot write this run's data to a temporary file: {error.strerror}; set "
                    f"TMPDIR to a directory with more free space"
                ) from error
        return offset

    def read_bytes(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)


class SpilledSeries:
    """An append-only Series of rows of `row_size` bytes. Several can share one SpillFile."""

    def __init__(self, spill_file: SpillFile, row_size: int) -> None:
        self._spill_file = spill_file
        self._row_size = row_size
        self._chunk_starts = [0]
        self._chunk_offsets: list[int] = []

    def append_rows(self, rows: Array) -> None:
        self.attach_rows(self._spill_file.append_bytes(rows.tobytes()), len(rows))

    def attach_rows(self, offset: int, row_count: int) -> None:
        """Append rows that the spill file already holds from byte `offset`."""
        self._chunk_offsets.append(offset)
        self._chunk_starts.append(len(self) + row_count)

    def __len__(self) -> int:
        return self._chunk_starts[-1]

    def __getitem__(self, steps: slice) -> Array:
        step, stop, _ = steps.indices(len(self))
        data = bytearray()
        while step < stop:
            chunk_index = bisect_right(self._chunk_starts, step) - 1
            row_index = step - self._chunk_starts[chunk_index]
            offset = self._chunk_offsets[chunk_index] + row_index * self._row_size
            end = min(stop, self._chunk_starts[chunk_index + 1])
            data += self._spill_file.read_bytes(offset, (end - step) * self._row_size)
            step = end
        return np.frombuffer(data, np.uint8).reshape(-1, self._row_size)
