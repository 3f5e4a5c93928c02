import numpy as np
import pytest
from scipy.integrate import cumulative_trapezoid
from scipy.spatial.transform import Rotation

from nir_nav import SyntheticGps, simulate_rover, simulate_walker
from nir_nav.navigation.io import recording as columns
from nir_nav.navigation.io.simulator import NO_SENSOR_ERRORS


@pytest.mark.parametrize("simulate_recording", [simulate_walker, simulate_rover])
def test_error_free_imu_integrates_to_the_truth(simulate_recording):
    recording = simulate_recording(20.0, rate=200, errors=NO_SENSOR_ERRORS)
    attitude = Rotation.from_quat(recording.dense(("qx", "qy", "qz", "qw")))
    acceleration = attitude.apply(recording.dense(columns.ACCELERATION))[:, :2]
    velocity = cumulative_trapezoid(acceleration, recording.t, axis=0, initial=0)
    position = cumulative_trapezoid(velocity, recording.t, axis=0, initial=0)
    assert np.linalg.norm(position[-1]) > 5
    np.testing.assert_allclose(position, recording.dense(columns.TRUTH), atol=0.05)
    angular_rate = recording.dense(columns.ANGULAR_RATE)
    integrated_attitude = attitude[0]
    for increment in Rotation.from_rotvec((angular_rate[1:] + angular_rate[:-1]) / 400):
        integrated_attitude = integrated_attitude * increment
    assert (integrated_attitude.inv() * attitude[-1]).magnitude() < 0.005


def test_error_free_wheels_and_compass_integrate_to_the_truth():
    recording = simulate_rover(60.0, errors=NO_SENSOR_ERRORS)
    velocity = recording.dense(columns.WHEELS).mean(axis=1) * np.exp(1j * recording.channels["yaw"])
    endpoint = cumulative_trapezoid(velocity, recording.t)[-1]
    np.testing.assert_allclose(
        [endpoint.real, endpoint.imag], recording.dense(columns.TRUTH)[-1], atol=0.02
    )


def test_seed_determines_the_recording():
    first, same_seed, other_seed = (
        simulate_walker(3.0, seed=seed).channels["ax"] for seed in (1, 1, 2)
    )
    assert (first == same_seed).all()
    assert (first != other_seed).all()


def test_sensor_errors_have_a_bias_and_noise():
    noisy = simulate_walker(60.0).dense(columns.ACCELERATION)
    error_free = simulate_walker(60.0, errors=NO_SENSOR_ERRORS).dense(columns.ACCELERATION)
    error = noisy - error_free
    np.testing.assert_allclose(error.std(axis=0), 0.03, rtol=0.1)
    assert np.abs(error.mean(axis=0)).max() > 0.005


def test_synthetic_gps_has_the_configured_rate_noise_and_outage():
    recording = simulate_rover(
        400.0, rate=10, gps=SyntheticGps(rate=2, noise=3, outages=1, outage_length=30)
    )
    t, values = recording.select_measured(columns.GPS + columns.TRUTH)
    fixes, truth = np.hsplit(values, 2)
    assert np.median(np.diff(t)) == pytest.approx(0.5)
    assert np.diff(t).max() == pytest.approx(30.5, abs=0.5)
    assert (fixes - truth).std() == pytest.approx(3, rel=0.1)
