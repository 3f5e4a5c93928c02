"""Fitting the Kalman filter's noise parameters to a model, on recordings with truth."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from nir_nav.arrays import Floats
from nir_nav.navigation.estimation.fusion import Fusion
from nir_nav.navigation.estimation.geometry import rotate_about_z
from nir_nav.navigation.estimation.gps import Fixes
from nir_nav.navigation.estimation.metrics import compute_rmse
from nir_nav.navigation.estimation.resampling import interpolate_truth
from nir_nav.navigation.io.recording import Recording
from nir_nav.navigation.io.track import Track

REGULARIZATION_WEIGHT = 0.003  # changing a setting by a factor of e costs this relative error
SEGMENT_DURATION_S = 1000.0
SEGMENT_STRIDE_S = 500.0
MAX_EVALUATION_COUNT = 400
SIGNED_SETTINGS = ("gps_offset_x", "gps_offset_y")  # may be negative, so not fitted as logarithms
CALIBRATION_ERROR_STD = (0.01, 0.04)  # between days: relative scale, and heading in rad


class Segment(NamedTuple):
    track: Track  # dead-reckoned
    fixes: Fixes
    truth: Floats


def fit_fusion(
    initial: Fusion,
    names: Sequence[str],
    tracks: Sequence[Track],
    recordings: Sequence[Recording],
    *,
    is_carried: bool,
) -> Fusion:
    """Vary the settings in `names` to minimize the position RMSE. tracks: dead-reckoned.

    The mean over segments is geometric, so that a segment with large GPS errors does not dominate.
    """
    rng = np.random.default_rng(0)
    segments = [
        segment
        for track, recording in zip(tracks, recordings, strict=True)
        for segment in _iterate_segments(track, recording, rng)
    ]

    def apply_deltas(deltas: Floats) -> Fusion:
        values = {
            name: getattr(initial, name) + delta
            if name in SIGNED_SETTINGS
            else getattr(initial, name) * np.exp(delta)
            for name, delta in zip(names, deltas.tolist(), strict=True)
        }
        return initial.model_copy(update={name: float(value) for name, value in values.items()})

    def compute_mean_log_error(fusion: Fusion, *, normalize_by_sigma: bool = False) -> float:
        errors = []
        for track, fixes, truth in segments:
            fused = fusion.fuse_track(
                track, fixes.t, fixes.position, fixes.accuracy, is_carried=is_carried
            )
            sigma = fused.sigma if normalize_by_sigma and fused.sigma is not None else 1
            errors.append(compute_rmse((fused.position - truth) / sigma))
        return float(np.nanmean(np.log(errors)))

    def compute_objective(deltas: Floats) -> float:
        penalty = REGULARIZATION_WEIGHT * float(np.sum(deltas**2))
        return compute_mean_log_error(apply_deltas(deltas)) + penalty

    result = minimize(
        compute_objective,
        np.zeros(len(names)),
        method="L-BFGS-B",
        bounds=[(-4, 4)] * len(names),
        options={"maxfun": MAX_EVALUATION_COUNT, "eps": 1e-3, "ftol": 1e-5},
    )
    fitted = apply_deltas(result.x)
    values = {name: getattr(fitted, name) for name in names}
    # A common factor on all noises changes no estimate, so the fit does not determine it.
    normalized_error = np.exp(compute_mean_log_error(fitted, normalize_by_sigma=True))
    values["sigma_scale"] = fitted.sigma_scale * normalized_error / np.sqrt(2)
    return fitted.model_copy(update={name: float(f"{value:.3g}") for name, value in values.items()})


def _iterate_segments(
    track: Track, recording: Recording, rng: np.random.Generator
) -> Iterator[Segment]:
    """Yield overlapping segments that each start at a fix and have a random calibration error.

    The filter is reinitialized in each. Fitted to a few long drives instead, it underweights GPS,
    and its error on unseen drives is higher.
    """
    fixes = Fixes.from_recording(recording)
    truth = interpolate_truth(recording, track.t)
    start_limit = max(track.t[-1] - SEGMENT_DURATION_S + SEGMENT_STRIDE_S, fixes.t[0] + 1)
    nominal_starts = np.arange(fixes.t[0], start_limit, SEGMENT_STRIDE_S)
    fix_indices = np.minimum(np.searchsorted(fixes.t, nominal_starts), len(fixes.t) - 1)
    for start in np.unique(fixes.t[fix_indices]):
        row_mask, fix_mask = (
            (t >= start - 1e-6) & (t < start + SEGMENT_DURATION_S) for t in (track.t, fixes.t)
        )
        scale_error, heading_error = rng.normal(0, CALIBRATION_ERROR_STD)
        if row_mask.sum() > 1:
            position, velocity = (
                rotate_about_z(vectors[row_mask], heading_error) * (1 + scale_error)
                for vectors in (track.position, track.velocity)
            )
            yield Segment(
                Track(track.t[row_mask], position, velocity),
                Fixes(
                    fixes.t[fix_mask],
                    fixes.position[fix_mask],
                    accuracy=None if fixes.accuracy is None else fixes.accuracy[fix_mask],
                ),
                truth[row_mask],
            )
