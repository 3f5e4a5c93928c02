"""A data set: samples of unequal lengths in a temporary file, with their labels or targets."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nir_nav.arrays import Array, Floats
from nir_nav.errors import DataError
from nir_nav.series import LazySequence, SequenceBatch, Series, SpillFile

STORED_DTYPES = tuple(map(np.dtype, (np.uint8, np.float32, np.float64)))


def convert_to_array(name: str, values: Any) -> Array:
    """values: an array, a tensor on any device, or nested lists."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.to_dense() if values.is_sparse else values
        values = values.double() if values.is_floating_point() else values  # numpy has no bfloat16
    try:
        return np.asarray(values)
    except ValueError as error:
        raise DataError(f"{name} is not an array: its rows have unequal lengths") from error


def convert_to_steps(name: str, values: Any) -> Floats:
    """Return `values` as finite float64 (steps, ...)."""
    steps = convert_to_array(name, values)
    if steps.dtype.names:
        raise DataError(
            f"{name} holds events with the fields {', '.join(steps.dtype.names)}; bin them into "
            f"frames (steps, ...), for example with tonic.transforms.ToFrame"
        )
    if steps.dtype.kind not in "biuf" or not steps.ndim or not steps.size:
        raise DataError(
            f"{name} holds {steps.dtype} of shape {steps.shape}; it must be real numbers, (steps, "
            f"inputs)"
        )
    steps = np.array(steps, dtype=np.float64)
    if not (is_finite := np.isfinite(steps)).all():
        step, index = np.argwhere(~is_finite.reshape(len(steps), -1))[0]
        raise DataError(f"{name} holds NaN or infinity at step {step}, input {index}; replace it")
    return steps


@dataclass(frozen=True, eq=False, slots=True)
class _StoredSeries:
    spill_file: SpillFile
    offset: int
    step_count: int
    size: int
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return self.step_count

    def __getitem__(self, steps: slice) -> Floats:
        start, stop, _ = steps.indices(self.step_count)
        row_bytes = self.size * self.dtype.itemsize
        data = self.spill_file.read_bytes(
            self.offset + start * row_bytes, max(stop - start, 0) * row_bytes
        )
        return np.frombuffer(data, self.dtype).reshape(-1, self.size).astype(np.float64)


class SeriesStore:
    """Arrays (steps, *step_shape) in a temporary file, each in the narrowest exact dtype."""

    def __init__(self) -> None:
        self.step_shape: tuple[int, ...] = ()
        self._file = SpillFile(is_on_disk=True)
        self._offsets = array("q")
        self._lengths = array("q")
        self._dtype_indices = array("B")

    def __len__(self) -> int:
        return len(self._lengths)

    def append_array(self, name: str, values: Any) -> None:
        steps = convert_to_steps(name, values)
        if not self._lengths:
            self.step_shape = steps.shape[1:]
        if steps.shape[1:] != self.step_shape:
            raise DataError(
                f"{name} has shape {steps.shape} but the first sample has steps of shape "
                f"{self.step_shape}; samples may differ only in their first axis, which is time"
            )
        with np.errstate(over="ignore", invalid="ignore"):
            stored = next(
                x for dtype in STORED_DTYPES if ((x := steps.astype(dtype)) == steps).all()
            )
        self._offsets.append(self._file.append_bytes(stored.tobytes()))
        self._lengths.append(len(steps))
        self._dtype_indices.append(STORED_DTYPES.index(stored.dtype))

    @property
    def lengths(self) -> Array:
        return np.array(self._lengths)

    @property
    def batch(self) -> SequenceBatch:
        return LazySequence(len(self), self.get_series)

    def get_series(self, index: int) -> Series:
        dtype = STORED_DTYPES[self._dtype_indices[index]]
        size = math.prod(self.step_shape)
        return _StoredSeries(self._file, self._offsets[index], self._lengths[index], size, dtype)


@dataclass(frozen=True, eq=False)
class Sample:
    """label: a class index. target: (1, outputs) for the whole sample, or (steps, outputs)."""

    inputs: Series
    label: int | None = None
    target: Series | None = None


@dataclass(frozen=True, eq=False)
class DataSet:
    """labels: (samples,) class indices. targets: each with one row, unless `has_step_targets`."""

    name: str
    inputs: SeriesStore
    labels: Array | None = None
    targets: SeriesStore | None = None
    has_step_targets: bool = False

    @property
    def samples(self) -> Sequence[Sample]:
        return LazySequence(len(self.inputs), self._get_sample)

    def _get_sample(self, index: int) -> Sample:
        return Sample(
            self.inputs.get_series(index),
            None if self.labels is None else int(self.labels[index]),
            None if self.targets is None else self.targets.get_series(index),
        )


def convert_labels(name: str, values: Any, sample_count: int) -> Array:
    """Return (sample_count,) class indices."""
    labels = convert_to_array(name, values)
    if labels.shape not in ((sample_count,), (sample_count, 1)):
        remedy = "give one class index for each sample"
        if labels.ndim == 2 and len(labels) == sample_count:
            remedy += " (of one-hot labels, take argmax(1))"
        raise DataError(
            f"{name} has shape {labels.shape} but there are {sample_count:,} samples; {remedy}"
        )
    if labels.dtype.kind not in "biu":
        raise DataError(
            f"{name} holds {labels.dtype} but must be integer class indices; convert it to "
            f"integers, or give the values of a regression as `targets`"
        )
    return labels.ravel().astype(np.int64)


def append_target(targets: SeriesStore, name: str, values: Any, step_count: int) -> bool:
    """Append one sample's target, and return whether it has a row for each step."""
    target = convert_to_array(name, values)
    has_steps = target.ndim > 1
    if has_steps and len(target) != step_count:
        raise DataError(
            f"{name} has shape {target.shape} but its input has {step_count:,} steps; give "
            f"(outputs,) for the whole sample, or (steps, outputs)"
        )
    targets.append_array(name, target if has_steps else target.reshape(1, -1))
    return has_steps
