"""Reading a data set from a .npz file, a mapping of arrays or a directory of .npy files."""

import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from nir_nav.arrays import Array
from nir_nav.errors import DataError
from nir_nav.files import register_input
from nir_nav.tasks.data_set import (
    DataSet,
    SeriesStore,
    append_target,
    convert_labels,
    convert_to_array,
)

TRUTH_KEYS = ("labels", "targets")
READ_ERRORS = (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)

type SampleCallback = Callable[[int], None]  # receives the number of samples since its last call


@dataclass(frozen=True)
class Column:
    """An array whose first axis is the sample, and which is read one sample at a time."""

    name: str
    shape: tuple[int, ...]
    iterate_rows: Callable[[], Iterator[Array]]

    @classmethod
    def from_array(cls, name: str, values: Any) -> Column:
        rows = convert_to_array(name, values)
        return cls(name, rows.shape, partial(iter, rows))

    @classmethod
    def from_npy(cls, name: str, open_file: Callable[[], IO[bytes]]) -> Column:
        with _report_read_errors(name), open_file() as file:
            shape, _, _ = _read_header(name, file)
        return cls(name, shape, partial(_iterate_npy_rows, name, open_file))

    def read_array(self) -> Array:
        if not self.shape:
            raise DataError(f"{self.name} is a single value; give one for each sample")
        return np.array(list(self.iterate_rows()))


@contextmanager
def open_columns(path: Path) -> Iterator[dict[str, Callable[[], Column]]]:
    """Yield, by key, the function that opens each array of a .npz file."""
    register_input(path)
    with _report_read_errors(str(path), ".npz file; save one with numpy.savez"):
        archive = zipfile.ZipFile(path)
    with archive:
        yield {
            (key := entry.removesuffix(".npy")): partial(
                Column.from_npy, f"`{key}` of {path}", partial(archive.open, entry)
            )
            for entry in archive.namelist()
        }


def read_npz(path: Path, on_samples: SampleCallback) -> DataSet:
    with open_columns(path) as columns:
        return _read_columns(str(path), columns, on_samples)


def read_mapping(arrays: Mapping[str, Any], on_samples: SampleCallback) -> DataSet:
    def open_column(key: str) -> Column:
        return Column.from_array(f"`{key}` of the data set", arrays[key])

    columns = {key: partial(open_column, key) for key in arrays}
    return _read_columns("the data set", columns, on_samples)


def has_sample_files(directory: Path) -> bool:
    return any(map(_list_npy_files, [directory, *_list_subdirectories(directory)]))


def read_directory(directory: Path, on_samples: SampleCallback) -> DataSet:
    """Read a .npy file for each sample, or `inputs.npy` and the other arrays of a .npz.

    The labels are in `labels.npy`; or each class has a subdirectory, whose name is its index if
    all names are numbers. Otherwise the classes are numbered in the order of `sorted`.
    """
    paths = _list_npy_files(directory)
    columns = {
        path.stem: partial(open_npy_column, path)
        for path in paths
        if path.stem in ("inputs", "lengths", *TRUTH_KEYS)
    }
    if "inputs" in columns:
        return _read_columns(str(directory), columns, on_samples)
    paths = [path for path in paths if path.stem not in columns]
    paths_by_class = {
        child.name: files
        for child in _list_subdirectories(directory)
        if (files := _list_npy_files(child))
    }
    if paths_by_class:
        if paths or columns:
            raise DataError(
                f"{directory} has .npy files both in it and in its subdirectories; keep one "
                f"subdirectory for each class, or the samples beside labels.npy"
            )
        names = [child.name for child in _list_subdirectories(directory)]
        are_indices = all(name.isdecimal() for name in paths_by_class)
        labels = [
            int(name) if are_indices else names.index(name)
            for name, files in paths_by_class.items()
            for _ in files
        ]
        columns["labels"] = partial(Column.from_array, f"the classes of {directory}", labels)
        paths = [path for files in paths_by_class.values() for path in files]
    samples = ((str(path), load_npy(path)) for path in paths)
    return _collect_samples(str(directory), len(paths), samples, columns, on_samples)


def open_npy_column(path: Path) -> Column:
    return Column.from_npy(str(path), lambda: path.open("rb"))


def load_npy(path: Path) -> Array:
    register_input(path)
    with _report_read_errors(str(path)):
        values = np.load(path, mmap_mode="r", allow_pickle=False)
        if not isinstance(values, np.ndarray):
            values.close()
            raise ValueError("a .npz file")
    return values


def _read_columns(
    name: str, columns: Mapping[str, Callable[[], Column]], on_samples: SampleCallback
) -> DataSet:
    if "inputs" not in columns:
        raise DataError(
            f"{name} has no array `inputs` (it has {', '.join(map(str, columns)) or 'none'}); save "
            f"it as numpy.savez(path, inputs=..., labels=...), with inputs (samples, steps, ...)"
        )
    inputs = columns["inputs"]()
    if len(inputs.shape) < 2 or not math.prod(inputs.shape):
        raise DataError(f"{inputs.name} has shape {inputs.shape}; it must be (samples, steps, ...)")
    samples = ((f"sample {i} of {name}", rows) for i, rows in enumerate(inputs.iterate_rows()))
    return _collect_samples(name, inputs.shape[0], samples, columns, on_samples)


def _collect_samples(
    name: str,
    sample_count: int,
    samples: Iterator[tuple[str, Array]],
    columns: Mapping[str, Callable[[], Column]],
    on_samples: SampleCallback,
) -> DataSet:
    """samples: each one's name and (steps, ...) input, with any padding."""
    if not sample_count:
        raise DataError(f"{name} has no sample; add a .npy file (steps, ...) for each")
    if all(key in columns for key in TRUTH_KEYS):
        raise DataError(
            f"{name} has both `labels` and `targets`; keep `labels` for classification, or "
            f"`targets` for regression"
        )
    labels = lengths = target_rows = None
    if "labels" in columns:
        column = columns["labels"]()
        labels = convert_labels(column.name, column.read_array(), sample_count)
    if "lengths" in columns:
        lengths = _open_sample_column(columns["lengths"], sample_count).read_array()
        if lengths.dtype.kind not in "iu" or lengths.ndim != 1:
            raise DataError(
                f"`lengths` of {name} holds {lengths.dtype} of shape {lengths.shape}; give one "
                f"integer step count for each sample"
            )
    if "targets" in columns:
        target_rows = _open_sample_column(columns["targets"], sample_count).iterate_rows()
    inputs = SeriesStore()
    targets = SeriesStore() if target_rows else None
    has_step_targets = False
    for index, (sample_name, rows) in enumerate(samples):
        target = next(target_rows) if target_rows else np.empty(0)
        if lengths is not None and rows.ndim:
            if not 1 <= lengths[index] <= len(rows):
                raise DataError(
                    f"`lengths` of {name} is {lengths[index]} for sample {index}; it must be from "
                    f"1 to the {len(rows):,} steps of its input"
                )
            if target.ndim > 1 and len(target) == len(rows):
                target = target[: lengths[index]]
            rows = rows[: lengths[index]]
        inputs.append_array(sample_name, rows)
        if targets is not None:
            target_name = f"`targets` of {sample_name}"
            has_step_targets = append_target(targets, target_name, target, len(rows))
        on_samples(1)
    return DataSet(name, inputs, labels, targets, has_step_targets)


def _open_sample_column(open_column: Callable[[], Column], sample_count: int) -> Column:
    column = open_column()
    if column.shape[:1] != (sample_count,):
        raise DataError(
            f"{column.name} has shape {column.shape} but there are {sample_count:,} samples; give "
            f"one entry for each"
        )
    return column


def _read_header(name: str, file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    is_version_1 = np.lib.format.read_magic(file) == (1, 0)
    read = (
        np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    )
    header = read(file)
    if header[2].hasobject:
        raise DataError(
            f"{name} holds Python objects, which nirnav does not unpickle; save numbers, and pad "
            f"samples of unequal lengths and give their `lengths`"
        )
    return header


def _iterate_npy_rows(name: str, open_file: Callable[[], IO[bytes]]) -> Iterator[Array]:
    with _report_read_errors(name), open_file() as file:
        shape, is_fortran_order, dtype = _read_header(name, file)
        if is_fortran_order or len(shape) == 1:  # a sample is not contiguous, or is one value
            data = file.read(math.prod(shape) * dtype.itemsize)
            yield from np.frombuffer(data, dtype).reshape(shape, order="F")
            return
        for _ in range(shape[0]):
            data = file.read(math.prod(shape[1:]) * dtype.itemsize)
            yield np.frombuffer(data, dtype).reshape(shape[1:])


@contextmanager
def _report_read_errors(
    name: str, expectation: str = ".npy array of numbers; save one with numpy.save"
) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise DataError(f"{name} does not exist; check the path") from None
    except PermissionError:
        raise DataError(f"cannot read {name}: permission denied") from None
    except READ_ERRORS as error:
        raise DataError(f"{name} is not a {expectation}") from error


def _list_subdirectories(directory: Path) -> list[Path]:
    return sorted(p for p in directory.iterdir() if p.is_dir() and not p.name.startswith("."))


def _list_npy_files(directory: Path) -> list[Path]:
    """In name order, with numbers compared by value: 2.npy precedes 10.npy."""

    def split_name(path: Path) -> list[str | int]:
        return [int(p) if i % 2 else p for i, p in enumerate(re.split(r"(\d+)", path.name))]

    paths = directory.glob("[!.]*.npy", case_sensitive=False)
    return sorted(sorted(paths), key=split_name)
