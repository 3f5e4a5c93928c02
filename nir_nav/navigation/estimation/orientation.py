"""Orientation estimation by VQF (Laidig and Seel 2023), for a log that has no quaternions."""

from itertools import pairwise

import numpy as np
from scipy.spatial.transform import Rotation

from nir_nav.arrays import Array, Floats
from nir_nav.navigation.estimation.gaps import compute_yaw_change
from nir_nav.navigation.estimation.resampling import Resampler

MAX_INTERPOLATED_GAP = 1.0  # s
MAX_GAP_HEADING_ERROR = 20.0  # degrees of expected error from interpolating across one gap


def estimate_orientation(
    t: Floats, force: Floats, angular_rate: Floats, magnetic: Floats | None
) -> tuple[Floats, Array]:
    """Return (samples, 4) w, x, y, z, causally, and the samples at which the estimate restarts.

    It restarts after each gap in which the rotation is unknown. Without `magnetic` the initial
    yaw is arbitrary, and each restart continues from the yaw before the gap.
    """
    dt = float(np.median(np.diff(np.unique(t))))
    signals = [angular_rate, force] if magnetic is None else [angular_rate, force, magnetic]
    is_restart = np.diff(t) > MAX_INTERPOLATED_GAP
    if magnetic is None:
        is_restart |= _estimate_heading_errors(t, angular_rate) > MAX_GAP_HEADING_ERROR
    restart_indices = np.flatnonzero(is_restart) + 1
    segments: list[Floats] = []
    for start, stop in pairwise([0, *restart_indices, len(t)]):
        quaternions = _run_vqf(t[start:stop], [signal[start:stop] for signal in signals], dt)
        if segments and magnetic is None:
            [yaw] = compute_yaw_change(quaternions[:1], segments[-1][-1:])
            attitude = Rotation.from_quat(quaternions, scalar_first=True)
            quaternions = (Rotation.from_rotvec([0, 0, yaw]) * attitude).as_quat(scalar_first=True)
        segments.append(quaternions)
    return np.concatenate(segments), restart_indices


def _estimate_heading_errors(t: Floats, angular_rate: Floats) -> Floats:
    """Return (samples - 1,) degrees: the expected error from interpolating over each interval.

    It is estimated from the standard deviation of `angular_rate` in the second before and after.
    The formula was fitted to gaps cut into real walks.
    """
    errors = np.zeros(len(t) - 1)
    gaps = np.flatnonzero(np.diff(t) > 0.1)
    if not gaps.size:
        return errors
    durations = t[gaps + 1] - t[gaps]
    start, stop = np.searchsorted(t, [t[gaps] - 1, t[gaps + 1] + 1])
    sums = np.cumsum(np.vstack([np.zeros(6), np.hstack([angular_rate, angular_rate**2])]), axis=0)
    mean, mean_square = np.hsplit((sums[stop] - sums[start]) / (stop - start)[:, None], 2)
    rate_stds = np.sqrt(np.abs(mean_square - mean**2).sum(axis=1))
    errors[gaps] = np.degrees(rate_stds * durations * np.minimum(durations, 0.4))
    return errors


def _run_vqf(t: Floats, signals: list[Floats], dt: float) -> Floats:
    """signals: the angular rate, the specific force and optionally the magnetic field."""
    from vqf import VQF

    # VQF requires uniform steps, and averaging over them preserves the gyroscope's integral.
    means = [
        Resampler(1 / dt, 3).resample_chunk(t, np.ascontiguousarray(signal)) for signal in signals
    ]
    if not len(means[0]):  # a segment shorter than one step
        means = [signal[:1].copy() for signal in signals]
    quaternions = VQF(dt).updateBatch(*means)["quat6D" if len(signals) == 2 else "quat9D"]
    steps = np.clip(np.rint((t - t[0]) / dt).astype(int) - 1, 0, len(quaternions) - 1)
    return np.asarray(quaternions[steps])
