"""Loading the `expected` argument of `verify`."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from nir_nav.api.inputs import Inputs, get_readout, read_arrays
from nir_nav.errors import DataError
from nir_nav.tasks.data_files import Column, open_columns, open_npy_column, read_directory
from nir_nav.tasks.data_set import convert_to_array
from nir_nav.tasks.supervised import PreparedDataSet
from nir_nav.verification.chain import Subject
from nir_nav.verification.expected import (
    ExpectedOutputs,
    match_expected_arrays,
    match_expected_column,
)

NAME = "the expected output"


def read_expected(expected: Inputs, subject: Subject) -> ExpectedOutputs:
    """A data set's outputs are an array, a .npy, `outputs` of a .npz, a directory of .npy files,
    or a list with an array for each sample.
    """
    arguments = subject.batch, subject.program.output_size, get_readout(subject.inputs[0])
    if not isinstance(subject.inputs[0], PreparedDataSet):
        return match_expected_arrays(read_arrays(expected), *arguments)

    def match_column(column: Column) -> ExpectedOutputs:
        return match_expected_column(column, *arguments)

    source: Any = expected
    if isinstance(source, list | tuple) and any(isinstance(x, str | os.PathLike) for x in source):
        if len(source) > 1:
            return match_expected_arrays(read_arrays(source), *arguments)
        source = source[0]
    if isinstance(source, list | tuple):
        rows = [convert_to_array(NAME, values) for values in source]
        shape = (len(rows), *(rows[0].shape if rows else ()))
        return match_column(Column(NAME, shape, partial(iter, rows)))
    if isinstance(source, Mapping):
        return match_column(Column.from_array(NAME, source[_select_key(NAME, source)]))
    if not isinstance(source, str | os.PathLike):
        return match_column(Column.from_array(NAME, source))
    path = Path(source)
    if path.is_dir():
        store = read_directory(path, lambda _: None).inputs
        shape = (len(store), int(store.lengths.max()), *store.step_shape)
        step_shape = (-1, *store.step_shape)
        return match_column(
            Column(str(path), shape, lambda: (x[:].reshape(step_shape) for x in store.batch))
        )
    if path.suffix.lower() != ".npz":
        return match_column(open_npy_column(path))
    with open_columns(path) as columns:
        return match_column(columns[_select_key(str(path), columns)]())


def _select_key(name: str, arrays: Mapping[str, Any]) -> str:
    for key in ("outputs", "predictions"):
        if key in arrays:
            return key
    raise DataError(
        f"{name} has no array `outputs` (it has {', '.join(arrays) or 'none'}); save (samples, "
        f"steps, outputs) under that key"
    )
