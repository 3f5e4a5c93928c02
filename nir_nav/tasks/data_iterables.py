"""Reading a data set from a Python iterable of (input, label), in one pass."""

import os
import sys
from array import array
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np

from nir_nav.errors import DataError
from nir_nav.tasks.data_files import SampleCallback
from nir_nav.tasks.data_set import DataSet, SeriesStore, append_target, convert_to_array

NAME = "the data set"


def is_iterable_data_set(value: Any) -> bool:
    """A list or a tuple is one only if it holds pairs; otherwise it lists separate inputs."""
    if isinstance(value, list | tuple):
        return bool(value) and _is_pair(value[0])
    if isinstance(value, str | bytes | os.PathLike) or hasattr(value, "__array__"):
        return False
    return isinstance(value, Iterable) or (
        isinstance(value, Sized) and hasattr(value, "__getitem__")
    )


def read_iterable(items: Any, on_samples: SampleCallback, *, read_truth: bool) -> DataSet:
    """An item is `input`, (input, label) or (input, label, length), or a batch of them.

    An integer scalar is a class index; floats are the target of a regression.
    """
    inputs = SeriesStore()
    targets = SeriesStore()
    labels = array("q")
    first_kind = None
    for index, (values, truth, length) in enumerate(_iterate_samples(items)):
        name = f"sample {index} of {NAME}"
        steps = convert_to_array(name, values)
        truth = convert_to_array(name, truth) if read_truth and truth is not None else None
        if length is not None:
            step_count = _convert_length(name, length, len(np.atleast_1d(steps)))
            if truth is not None and truth.ndim > 1 and len(truth) == len(steps):
                truth = truth[:step_count]
            steps = steps[:step_count]
        inputs.append_array(name, steps)
        if truth is None:
            kind = "no label"
        elif truth.dtype.kind in "biu" and truth.size == 1:
            kind = "a class index"
            labels.append(int(truth.item()))
        elif truth.dtype.kind == "f":
            has_steps = append_target(targets, f"the target of {name}", truth, len(steps))
            kind = "a target for each step" if has_steps else "a float target"
        else:
            raise DataError(
                f"the label of {name} holds {truth.dtype} of shape {truth.shape}; give one integer "
                f"class index, or floats for a regression"
            )
        if kind != (first_kind := first_kind or kind):
            raise DataError(
                f"{name} has {kind} but the first sample has {first_kind}; give labels of one type"
            )
        on_samples(1)
    if not len(inputs):
        raise DataError(
            f"{NAME} has no sample; a generator can be read only once, so pass a new one"
        )
    return DataSet(
        NAME,
        inputs,
        np.array(labels) if labels else None,
        targets if len(targets) else None,
        first_kind == "a target for each step",
    )


def _is_pair(item: Any) -> bool:
    """Nested lists whose rows have one shape are an array."""
    if not (isinstance(item, list | tuple) and len(item) in (2, 3)):
        return False
    input_shape, label_shape = map(_get_outer_shape, item[:2])
    is_tuple_of_arrays = isinstance(item, tuple) and len(input_shape) > 1
    return bool(input_shape) and (input_shape != label_shape or is_tuple_of_arrays)


def _get_outer_shape(value: Any) -> tuple[int, ...]:
    return (len(value),) if isinstance(value, list | tuple) else tuple(getattr(value, "shape", ()))


def _convert_length(name: str, value: Any, step_count: int) -> int:
    length = convert_to_array(name, value)
    if length.ndim or length.dtype.kind not in "iu" or not 1 <= length <= step_count:
        raise DataError(
            f"the third field of {name} is not a length from 1 to {step_count:,}; yield (input, "
            f"label) or (input, label, length)"
        )
    return int(length)


def _iterate_samples(items: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Yield (input, label, length), with None for those that an item lacks."""
    loader_type = getattr(sys.modules.get("torch.utils.data"), "DataLoader", ())
    is_batched = isinstance(items, loader_type) and items.batch_sampler is not None
    # Tonic's PadTensors states its layout.
    is_time_first = is_batched and not getattr(items.collate_fn, "batch_first", True)
    if not isinstance(items, Iterable):  # a map-style data set need not raise IndexError
        items = map(items.__getitem__, range(len(items)))
    for index, item in enumerate(items):
        fields = list(item) if isinstance(item, list | tuple) else [item]
        if not 1 <= len(fields) <= 3 or isinstance(fields[0], str | os.PathLike | dict):
            raise DataError(
                f"item {index} of {NAME} is a {type(item).__name__} that is not (input, label); "
                f"yield such pairs, each input as an array (steps, ...)"
            )
        if is_batched or _is_batch(fields):
            yield from _split_batch(f"batch {index} of {NAME}", fields, is_time_first)
        else:
            yield _pad_fields(fields)


def _is_batch(fields: list[Any]) -> bool:
    """Recognize a batch from any iterable by its vector of class indices."""
    if len(fields) < 2 or getattr(fields[0], "ndim", 0) < 3 or getattr(fields[1], "ndim", 0) != 1:
        return False
    labels = convert_to_array(NAME, fields[1])
    return labels.dtype.kind in "iu" and len(labels) == len(fields[0])


def _split_batch(
    name: str, fields: list[Any], is_time_first: bool
) -> Iterator[tuple[Any, Any, Any]]:
    if not isinstance(fields[0], list | tuple):  # a list holds samples of unequal lengths
        inputs = convert_to_array(name, fields[0])
        if inputs.ndim < 2:
            raise DataError(f"{name} has shape {inputs.shape}; it must be (batch, steps, ...)")
        fields[0] = inputs.swapaxes(0, 1) if is_time_first else inputs
    for field in fields[1:]:
        if (label_count := len(field) if getattr(field, "ndim", 1) else 1) != len(fields[0]):
            raise DataError(
                f"{name} has {len(fields[0]):,} inputs but {label_count:,} labels; collate it as "
                f"(batch, steps, ...), with the batch first"
            )
    return map(_pad_fields, zip(*fields, strict=True))


def _pad_fields(fields: Iterable[Any]) -> tuple[Any, Any, Any]:
    values, truth, length, *_ = *fields, None, None
    return values, truth, length
