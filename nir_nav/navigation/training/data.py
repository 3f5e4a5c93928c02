"""Splitting recordings into a training set and a validation set."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nir_nav.files import PathLike
from nir_nav.navigation.io.loading import get_reading, read_recordings
from nir_nav.navigation.io.reading import Log
from nir_nav.navigation.io.recording import Recording
from nir_nav.training.run_directory import hash_arrays

VALIDATION_STRIDE = 10  # one recording in this many is held out
MIN_RECORDING_COUNT = 4  # with fewer, the end of each recording is held out instead
VALIDATION_TAIL_FRACTION = 0.2


class DataSplit(NamedTuple):
    training: Sequence[Recording]
    validation: Sequence[Recording]

    def compute_hash(self) -> str:
        """Hash the samples and the split. Names are excluded, so that the data may be moved."""
        return hash_arrays(
            (f"{split_index}/{name}", values)
            for split_index, recordings in enumerate(self)
            for recording in recordings
            for name, values in [("t", recording.t), *sorted(recording.channels.items())]
        )


def read_split(path: PathLike) -> DataSplit:
    """Read `train` and `val` of a directory. Without `val`, recordings are held out."""
    root = Path(path)
    reading = get_reading(path)
    training = read_recordings(Log(root / "train" if (root / "train").is_dir() else root, reading))
    if (root / "val").is_dir():
        return DataSplit(training, read_recordings(Log(root / "val", reading)))
    return split_recordings(training)


def split_recordings(recordings: Sequence[Recording]) -> DataSplit:
    training = []
    validation = []
    if len(recordings) < MIN_RECORDING_COUNT:
        for recording in recordings:
            boundary = round(len(recording.t) * (1 - VALIDATION_TAIL_FRACTION))
            training.append(recording.part(slice(boundary)))
            validation.append(recording.part(slice(boundary, None)))
    else:
        held_out = range(len(recordings) - 1, -1, -VALIDATION_STRIDE)
        training = [
            recording for index, recording in enumerate(recordings) if index not in held_out
        ]
        validation = [recordings[index] for index in held_out]
    return DataSplit(training, validation)
