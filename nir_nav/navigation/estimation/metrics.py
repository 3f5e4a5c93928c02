"""Errors of a track against the ground truth. Every error is a Euclidean RMSE, as in evo."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.errors import DataError
from nir_nav.navigation.estimation.geometry import rotate_about_z
from nir_nav.navigation.estimation.resampling import interpolate_truth
from nir_nav.navigation.io.recording import Recording
from nir_nav.navigation.io.track import Track

RTE_WINDOW = 60.0  # s, as in RoNIN
VELOCITY_WINDOW = 0.1  # s over which positions are differenced to give a velocity


@dataclass(frozen=True)
class Scores(Mapping[str, float]):
    """A field is NaN if the recording is shorter than its window. Each field is also a key."""

    ate: float  # m, after the best-fit rotation and translation
    rte: float  # m, of the displacement over every 60 s window
    error_1s: float  # m, of the displacement over every 1 s window
    velocity_error: float  # m/s
    position_rmse: float  # m, without alignment, which matters when there is GPS
    position_mean: float  # m, the mean of the same distances
    rotation: float  # degrees, the magnitude of the best-fit rotation

    def __getitem__(self, name: str) -> float:
        value: float = vars(self)[name]
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


def score_track(track: Track, recording: Recording, *, align: bool = False) -> Scores:
    """Score against the recording's truth. With `align`, every metric uses the aligned track."""
    truth = interpolate_truth(recording, track.t)
    if np.isnan(truth).all():
        raise DataError(
            f"{recording.name} has no true position at any time of the track ({track.t[0]:g} to "
            f"{track.t[-1]:g} s); columns x and y must have values in that interval"
        )
    aligned, angle = align_to_truth(track.position, truth)
    error = (aligned if align else track.position) - truth
    distances = np.linalg.norm(error, axis=1)
    dt = float(track.t[1] - track.t[0])
    velocity_window = max(1, round(VELOCITY_WINDOW / dt)) * dt
    return Scores(
        ate=compute_rmse(aligned - truth),
        rte=compute_displacement_error(track.t, error, RTE_WINDOW),
        error_1s=compute_displacement_error(track.t, error, 1.0),
        velocity_error=compute_displacement_error(track.t, error, velocity_window)
        / velocity_window,
        position_rmse=compute_rmse(error),
        position_mean=float(np.nanmean(distances)),
        rotation=abs(math.degrees(angle)),
    )


def compute_displacement_error(t: Floats, error: Floats, window: float) -> float:
    """Return the RMSE of the displacement over every `window` s, from position errors (n, 2)."""
    return compute_rmse(compute_drifts(t, error, window))


def compute_drifts(t: Floats, error: Floats, window: float) -> Floats:
    """Return (windows, 2): the change of the position error over each `window` s."""
    lag = max(1, round(window / float(t[1] - t[0])))
    return error[lag:] - error[:-lag]


def average_scores(scores: Sequence[Scores]) -> Scores:
    """Return the mean over recordings of each metric, where it is defined."""

    def average_metric(name: str) -> float:
        values = [value for score in scores if not math.isnan(value := getattr(score, name))]
        return sum(values) / len(values) if values else math.nan

    return Scores(**{field.name: average_metric(field.name) for field in fields(Scores)})


def align_to_truth(position: Floats, truth: Floats) -> tuple[Floats, float]:
    """Return `position` after the rigid transform that best fits `truth`, and its angle in rad."""
    has_truth = ~np.isnan(truth).any(axis=1)
    centroid = position[has_truth].mean(axis=0)
    true_centroid = truth[has_truth].mean(axis=0)
    moments = (position[has_truth] - centroid).T @ (truth[has_truth] - true_centroid)
    angle = math.atan2(moments[0, 1] - moments[1, 0], moments[0, 0] + moments[1, 1])
    return rotate_about_z(position - centroid, angle) + true_centroid, angle


def compute_rmse(errors: Floats) -> float:
    """Return the RMS norm of (n, 2) vectors, excluding those that contain NaN."""
    squares = np.sum(errors**2, axis=1)
    squares = squares[~np.isnan(squares)]
    return math.sqrt(squares.mean()) if squares.size else math.nan
