"""The correction by acceleration, and the fitting of its gains."""

import numpy as np
import pytest
from scipy.signal import lfilter

import nir_nav
from nir_nav import Navigator
from nir_nav.errors import NirnavError
from nir_nav.navigation.estimation.correction import Correction, Corrector
from nir_nav.navigation.estimation.geometry import rotate_about_z
from nir_nav.navigation.estimation.metrics import score_track
from nir_nav.navigation.estimation.resampling import interpolate_truth
from nir_nav.navigation.io.simulator import NO_SENSOR_ERRORS
from nir_nav.navigation.training.correction_fitting import fit_correction

DEFAULT_NAVIGATOR = Navigator()


def simulate_lagging_network(seed):
    """Return a walk, its frames, and the true velocity low-pass filtered with a lag of 0.5 s."""
    walk = nir_nav.simulate_walker(60.0, seed=seed, errors=NO_SENSOR_ERRORS)
    [frames] = DEFAULT_NAVIGATOR.compute_frames(walk)
    velocity = np.diff(interpolate_truth(walk, frames.edges), axis=0) * 50
    return (
        walk,
        frames,
        rotate_about_z(lfilter([0.04], [1, -0.96], velocity, axis=0), -frames.heading),
    )


def test_constant_velocity_is_unchanged():
    corrector = Corrector(Correction(taus=(0.5, 2), gains=(-1, 1.5)), 50)
    velocity = np.tile([1.0, -0.5], (3000, 1))
    np.testing.assert_allclose(
        corrector.correct_velocity(velocity, 0 * velocity)[-1], velocity[-1], atol=1e-9
    )


def test_fitted_gains_reduce_lag_error_on_a_held_out_walk():
    runs = [
        (walk, DEFAULT_NAVIGATOR.dead_reckon([frames], [output]), frames.acceleration)
        for walk, frames, output in map(simulate_lagging_network, range(3))
    ]
    correction = fit_correction(Correction(), [(0.2, 0.25), (1.0, 1.0)], 50, runs)
    walk, frames, output = simulate_lagging_network(9)
    uncorrected_error, corrected_error = (
        score_track(navigator.dead_reckon([frames], [output]), walk).error_1s
        for navigator in (
            DEFAULT_NAVIGATOR,
            DEFAULT_NAVIGATOR.model_copy(update={"correction": correction}),
        )
    )
    assert corrected_error < 0.6 * uncorrected_error


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"correction": {"gains": [1.0]}}, "one gain for each tau"),
        ({"correction": {}, "front_end": {"kind": "wheeled"}}, "gravity-aligned front end"),
    ],
)
def test_invalid_correction_settings_are_rejected(settings, message):
    with pytest.raises(NirnavError, match=message):
        Navigator.parse_mapping(settings, "the recipe")
