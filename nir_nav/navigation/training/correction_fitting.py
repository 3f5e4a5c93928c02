"""Least-squares fit of the acceleration correction's gains, in which a track is linear."""

from collections.abc import Sequence

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.navigation.estimation.correction import Correction, Corrector
from nir_nav.navigation.estimation.resampling import interpolate_truth
from nir_nav.navigation.io.recording import Recording
from nir_nav.navigation.io.track import Track

# The ridge penalty on a change of 1 in a gain equals the total error of this much data.
PRIOR_DURATION_S = 1.0


def fit_correction(
    correction: Correction,
    windows: Sequence[tuple[float, float]],
    rate: float,
    runs: Sequence[tuple[Recording, Track, Floats]],
) -> Correction:
    """runs: (recording, uncorrected track, acceleration). windows: (seconds, weight).

    Each recording contributes its RMSE, as it does in the scores. With little data, the gains
    stay near their initial values.
    """
    gain_count = len(correction.taus)
    # Second moments of the regressors, one per gain, and of the target, which is last.
    moments = np.zeros((gain_count + 1, gain_count + 1))
    for recording, track, acceleration in runs:
        velocity = track.velocity[1:]
        unit_gain_velocities = [
            Corrector(Correction(taus=(tau,), gains=(1,)), rate).correct_velocity(
                velocity, acceleration
            )
            for tau in correction.taus
        ]
        regressors = [
            np.cumsum(corrected - velocity, axis=0) / rate for corrected in unit_gain_velocities
        ]
        position_residual = (interpolate_truth(recording, track.t) - track.position)[1:]
        offsets = np.dstack([*regressors, position_residual])
        run_moments = np.zeros_like(moments)
        for seconds, weight in windows:
            lag = max(1, round(seconds * rate))
            means = weight * (offsets[lag:] - offsets[:-lag]) / seconds
            means = means.reshape(-1, gain_count + 1)
            means = means[np.isfinite(means[:, -1])]
            run_moments += means.T @ means / max(len(means), 1)
        moments += run_moments / np.sqrt(run_moments[-1, -1] or 1)
    total_duration = sum(recording.duration for recording, _, _ in runs)
    ridge = moments[-1, -1] * PRIOR_DURATION_S / total_duration
    normal_matrix = moments[:-1, :-1] + ridge * np.eye(gain_count)
    initial_gains = np.array(correction.gains or [0.0] * gain_count)
    gains = np.linalg.lstsq(normal_matrix, moments[:-1, -1] + ridge * initial_gains, rcond=None)[0]
    return correction.model_copy(update={"gains": tuple(gains.round(4).tolist())})
