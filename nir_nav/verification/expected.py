"""The outputs that another framework computed, against those of the float program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.choices import Readout
from nir_nav.errors import DataError
from nir_nav.ir.program import Program
from nir_nav.series import LazySequence, SequenceBatch, map_lazily
from nir_nav.tasks.data_files import Column
from nir_nav.tasks.data_set import SeriesStore
from nir_nav.tasks.readout import apply_readout
from nir_nav.verification.comparison import SILENCE_REMEDY, Tolerance
from nir_nav.verification.results import Check

# Of an output's largest value, for arrays that another framework may have computed in float32.
EXPECTED_OUTPUT_RESOLUTION = 1e-4


@dataclass(frozen=True, eq=False)
class ExpectedOutputs:
    """arrays: for each run, (steps, outputs); or (1, outputs) if they are reduced by `readout`."""

    names: Sequence[str]
    arrays: Sequence[Floats]
    readout: Readout | None = None


def match_expected_arrays(
    expected: Mapping[str, Floats], batch: SequenceBatch, output_size: int, readout: Readout | None
) -> ExpectedOutputs:
    """Check that there is an array for each run. With `readout`, they may all be (outputs,)."""
    if len(expected) != len(batch):
        raise DataError(
            f"--expected names {len(expected)} arrays but the network runs on {len(batch)} "
            f"inputs; give one array for each input (and rotation), in the same order"
        )
    arrays = list(expected.values())
    if readout and all(array.size == output_size for array in arrays):
        return ExpectedOutputs(list(expected), [x.reshape(1, -1) for x in arrays], readout)
    for (name, array), series in zip(expected.items(), batch, strict=True):
        if (len(array), array[0].size) != (len(series), output_size):
            raise DataError(
                f"{name} has shape {array.shape} but the network's output has shape "
                f"{(len(series), output_size)}; save every step of one sample, time first"
            )
    return ExpectedOutputs(list(expected), [x.reshape(len(x), -1) for x in arrays])


def match_expected_column(
    column: Column, batch: SequenceBatch, output_size: int, readout: Readout | None
) -> ExpectedOutputs:
    """column: (samples, steps, outputs), whose padding is ignored; or (samples, outputs)."""
    sample_count = len(batch)
    is_reduced = readout is not None and column.shape == (sample_count, output_size)
    mismatch = DataError(
        f"{column.name} has shape {column.shape} but the network's output has shape "
        f"{(sample_count, max(map(len, batch)), output_size)}; save (samples, steps, outputs), or "
        f"(samples, outputs) as the read-out reduces them"
    )
    if column.shape[:1] != (sample_count,):
        raise mismatch
    names = LazySequence(sample_count, lambda index: f"sample {index} of {column.name}")
    store = SeriesStore()
    for name, rows, series in zip(names, column.iterate_rows(), batch, strict=True):
        if is_reduced:
            store.append_array(name, rows[None])
        elif rows.ndim and len(rows) >= len(series) and rows[0].size == output_size:
            store.append_array(name, rows[: len(series)])
        else:
            raise mismatch
    arrays = map_lazily(lambda series: series[:], store.batch)
    return ExpectedOutputs(names, arrays, readout if is_reduced else None)


def compare_expected_outputs(
    expected: ExpectedOutputs, outputs: Sequence[Floats], program: Program, tolerance: Tolerance
) -> tuple[Check, int]:
    """Return the check, and how many values differ. outputs: the float program's, for each run."""
    is_spiking = program.spiking_outputs
    failure = None
    difference_count = 0
    for name, array, steps in zip(expected.names, expected.arrays, outputs, strict=True):
        output = np.atleast_2d(apply_readout(expected.readout, steps))
        errors = np.abs(array - output)
        peaks = np.abs(array).max(axis=0)
        if expected.readout:  # a reduced graded value may be a small sum of large ones
            peaks = np.where(is_spiking, peaks, np.maximum(peaks, np.abs(steps).max(axis=0)))
        differs = ~(errors <= EXPECTED_OUTPUT_RESOLUTION * peaks)
        difference_count += int(differs.sum())
        excess = differs & (is_spiking | ~(errors <= tolerance.output))
        if differs[:, is_spiking].sum() <= tolerance.spikes * array[:, is_spiking].sum():
            excess &= ~is_spiking
        if excess.any() and not failure:
            step, index = divmod(int(excess.argmax()), excess.shape[1])
            where = f"first differs at step {step}"
            if expected.readout:
                where = f"differs after the read-out `{expected.readout}`"
            failure = (
                f"output {index} {where}: {array[step, index]:.7g} in {name}, "
                f"{output[step, index]:.7g} in the float program. Check --dt, --dialect and its "
                f"options, and what the exporter drops; compute long runs in float64"
            )
    if not (failure or any(array.any() for array in expected.arrays)):
        failure = f"the expected output is zero throughout, {SILENCE_REMEDY}"
    return Check("source", "expected output", failure), difference_count
