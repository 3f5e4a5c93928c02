import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pymap3d
import pytest
from filterpy.kalman import KalmanFilter

import nir_nav
from nir_nav import Stages, SyntheticGps, Track
from nir_nav.navigation.estimation.fusion import Fusion
from nir_nav.navigation.estimation.geometry import rotate_about_z
from nir_nav.navigation.estimation.gps import Fixes, apply_gps_switch
from nir_nav.navigation.estimation.metrics import compute_rmse
from nir_nav.navigation.estimation.resampling import interpolate_truth


def simulate_track(angle=0.0, duration=200, seed=0):
    """Return a noisy 10 Hz track rotated by -`angle`, 1 Hz fix times, fixes, and the truth."""
    rng = np.random.default_rng(seed)
    t = np.arange(duration * 10 + 1) / 10
    velocity = rotate_about_z(np.tile([1.2, 0.0], (len(t), 1)), 2 * np.sin(t / 20))
    truth = np.cumsum(velocity, axis=0) / 10 + 500
    measured = rotate_about_z(velocity + rng.normal(0, 0.2, velocity.shape), -angle)
    fixes = truth[::10] + rng.normal(0, 1.5, truth[::10].shape)
    return Track(t, np.cumsum(measured, axis=0) / 10, measured), t[::10], fixes, truth


def test_fusion_matches_a_reference_kalman_filter():
    track, times, fixes, _ = simulate_track(0.5, 30)
    settings = Fusion(
        along_noise=0,
        across_noise=0,
        heading_drift=0,
        gps_bias=2,
        outlier_distance=1e6,
        settled_scale_noise=1e9,
    )
    error_decay = np.exp(-0.1 / settings.velocity_tau)
    bias_decay = np.exp(-0.1 / settings.gps_bias_tau)
    eye = np.eye(2)
    reference = KalmanFilter(8, 2)
    reference.x = np.r_[fixes[0], 1, 0, 0, 0, 0, 0]
    reference.P = np.diag(np.repeat([1e6, 1, 0.01, 4], 2))
    reference.H = np.kron([1, 0, 0, 1], eye)
    reference.R = 1.5**2 * eye
    expected = []
    for row, (vx, vy) in enumerate(track.velocity):
        transition = np.kron(
            [[1, 0, 0.1, 0], [0, 1, 0, 0], [0, 0, error_decay, 0], [0, 0, 0, bias_decay]], eye
        )
        transition[:2, 2:4] = 0.1 * np.array([[vx, -vy], [vy, vx]])
        process_noise = np.diag(np.repeat([0, 0, 0.01 * (error_decay**-2 - 1), 0], 2))
        if row:
            reference.predict(
                F=transition,
                Q=transition @ process_noise @ transition.T
                + np.diag(np.repeat([0, 0, 0, 4 * (1 - bias_decay**2)], 2)),
            )
        reference.update(fixes[row // 10] if row % 10 == 0 else None)
        expected.append([*reference.x[:2], *np.sqrt(np.diag(reference.P)[:2])])
    fused = settings.fuse_track(track, times, fixes, is_carried=False)
    np.testing.assert_allclose(np.hstack([fused.position, fused.sigma]), expected, atol=1e-6)


@pytest.mark.parametrize("angle", [0.0, 1.0, -2.0, 3.1])
def test_filter_converges_from_any_heading_offset(angle):
    track, times, fixes, truth = simulate_track(angle)
    fused = Fusion().fuse_track(track, times, fixes)
    assert fused.heading_offset[-1] == pytest.approx(angle, abs=0.08)
    assert compute_rmse(fused.position - truth) < 0.55 * compute_rmse(fixes - truth[::10])
    assert 0.5 < compute_rmse((fused.position - truth) / fused.sigma) / np.sqrt(2) < 1.5


def test_no_row_depends_on_a_later_fix():
    track, times, fixes, _ = simulate_track()
    settings = Fusion(gps_latency=1.3, wander_gain=0.1)
    shifted_fixes = fixes + 30 * (times[:, None] >= 100)
    original = settings.fuse_track(track, times, fixes).position
    shifted = settings.fuse_track(track, times, shifted_fixes).position
    np.testing.assert_array_equal(original[:1000], shifted[:1000])
    assert (original[1000] != shifted[1000]).all()


def test_outage_is_dead_reckoned_with_growing_uncertainty():
    track, times, fixes, truth = simulate_track(1.0)
    is_available = (times < 100) | (times > 140)
    fused = Fusion().fuse_track(track, times[is_available], fixes[is_available])
    assert np.linalg.norm(fused.position[1400] - truth[1400]) < 4
    assert fused.sigma[1400, 0] > 3 * fused.sigma[990, 0]


def test_outliers_are_down_weighted_but_a_persistent_shift_is_tracked():
    track, times, fixes, truth = simulate_track(duration=600)
    fixes_with_outliers = fixes + 200 * (np.arange(len(fixes)) % 20 == 19)[:, None]
    assert (
        compute_rmse(Fusion().fuse_track(track, times, fixes_with_outliers).position - truth) < 1.3
    )
    shifted = Fusion().fuse_track(track, times, fixes + 40 * (times[:, None] > 100))
    assert np.linalg.norm(shifted.position[-1] - truth[-1] - 40) < 3


def measure_errors(fused, truth):
    return np.linalg.norm(fused.position - truth, axis=1)


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize("is_scattered", [False, True])
def test_bursts_of_false_fixes_are_not_used(is_scattered, smooth):
    track, times, fixes, truth = simulate_track(1.0)
    angles = np.random.default_rng(0).uniform(0, 7, len(times)) * is_scattered
    offsets = 100 * np.c_[np.cos(angles), np.sin(angles)] * (times % 70 >= 50)[:, None]
    fused = Fusion().fuse_track(track, times, fixes + offsets, smooth=smooth)
    assert measure_errors(fused, truth)[100:].max() < 5
    assert (abs(fused.position - truth) < 2 * fused.sigma).all(axis=1).mean() > 0.85
    assert "The GPS jumps away from the track at " in fused.notes[0]


def test_a_burst_too_long_to_wait_out_is_left_as_soon_as_it_ends():
    track, times, fixes, truth = simulate_track(duration=300)
    fused = Fusion().fuse_track(track, times, fixes + 100 * (abs(times - 175) < 25)[:, None])
    assert measure_errors(fused, truth)[2020:].max() < 5


@pytest.mark.parametrize("is_carried", [True, False])
def test_a_false_first_fix_does_not_anchor_the_track(is_carried):
    track, times, fixes, truth = simulate_track(1.0)
    fixes[0] += 1400
    fused = Fusion().fuse_track(track, times, fixes, is_carried=is_carried)
    assert measure_errors(fused, truth)[50:].max() < 6
    smoothed = Fusion().fuse_track(track, times, fixes, smooth=True, is_carried=is_carried)
    assert measure_errors(smoothed, truth).max() < 4


@pytest.mark.parametrize("speed", [6.0, 15.0, 40.0])
def test_the_gps_is_followed_while_the_carrier_rides(speed):
    track, times, fixes, truth = simulate_track(1.0, 300)
    ride = speed * np.cumsum(np.clip(np.minimum(track.t - 60, 180 - track.t) / 10, 0, 1)) / 10
    ride = ride[:, None] * [0.6, 0.8]
    fused = Fusion().fuse_track(track, times, fixes + ride[::10])
    errors = measure_errors(fused, truth + ride)
    assert np.quantile(errors, 0.95) < 10
    assert errors[2400:].mean() < 2
    [(start, stop)] = re.findall(r"not walking at (\d+) to (\d+) s", " ".join(fused.notes))
    assert 60 < int(start) < 90
    assert 170 < int(stop) < 215


def test_a_heading_that_turns_in_a_pocket_is_followed():
    track, times, fixes, truth = simulate_track(duration=300)
    velocity = rotate_about_z(track.velocity, np.clip((track.t - 100) / 20, 0, 2.5))
    fused = Fusion().fuse_track(replace(track, velocity=velocity), times, fixes)
    assert measure_errors(fused, truth).max() < 12
    assert fused.heading_offset[-1] == pytest.approx(-2.5, abs=0.25)


@pytest.mark.parametrize("latency", [0, 2])
def test_the_backward_pass_lowers_the_error_and_states_it(latency):
    track, times, fixes, truth = simulate_track(2.0)
    settings = Fusion(gps_latency=latency)
    fused, smoothed = (
        settings.fuse_track(track, times + latency, fixes, smooth=smooth)
        for smooth in (False, True)
    )
    assert compute_rmse(smoothed.position - truth) < 0.75 * compute_rmse(fused.position - truth)
    assert 0.5 < compute_rmse((smoothed.position - truth) / smoothed.sigma) / np.sqrt(2) < 1.5


def test_a_fix_counts_by_its_stated_accuracy():
    track, times, fixes, truth = simulate_track()
    is_poor = abs(times - 100) < 15
    fixes[is_poor] += 6
    unstated = Fusion().fuse_track(track, times, fixes)
    stated = Fusion().fuse_track(track, times, fixes, np.where(is_poor, 40.0, 3.0))
    assert measure_errors(stated, truth)[1100] < 0.5 * measure_errors(unstated, truth)[1100]
    assert stated.sigma[500:].min() > 2  # neighbouring fixes share their error


def test_stale_and_invalid_fixes_are_dropped():
    channels = {
        "gps_x": np.array([900.0, np.nan, 1, 2, 3]),
        "gps_y": np.array([0, np.nan, 0, 0, 0]),
        "gps_accuracy": np.array([1500, np.nan, 5, -1, np.nan]),
    }
    fixes = Fixes.from_recording(nir_nav.Recording("log", np.arange(5.0), channels))
    np.testing.assert_equal((fixes.t, fixes.accuracy), ([2, 4], [5, np.nan]))
    assert fixes.notes[0].startswith("2 of 4 GPS fixes")


def test_bursts_on_real_walks_leave_a_small_error_and_an_honest_sigma(data):
    errors, coverages = [], []
    for path in sorted((data / "walks/loops").iterdir()):
        walk = SyntheticGps().add_fixes(nir_nav.read_recording(path))
        bursts = 100 * ((walk.t - walk.t[0]) % 70 > 50)
        track = nir_nav.run(
            "lif-walk",
            replace(walk, channels=walk.channels | {"gps_x": walk.channels["gps_x"] + bursts}),
        )
        differences = track.position - interpolate_truth(walk, track.t)
        errors.append(compute_rmse(differences))
        coverages.append((abs(differences) < 2 * track.sigma).all(axis=1).mean())
    assert max(errors) < 5
    assert np.mean(coverages) > 0.85


@pytest.mark.parametrize("gps", ["kalman", "smooth"])
@pytest.mark.parametrize(
    "name",
    [
        "phyphox-bicycle",
        "phyphox-car",
        "phyphox-car-bad-first-fix",
        "phyphox-run",
        "phyphox-walk-folder",
        "phyphox-walk-pocket",
        "phyphox-walk-pocket-lockout",
        "sensorlogger-ios",
    ],
)
def test_a_phones_track_stays_near_its_good_fixes(name, gps, data):
    [path] = (path for path in (data / "logs" / name).iterdir() if path.name != "SOURCE.txt")
    recording = nir_nav.read_recording(path)
    track = nir_nav.run("lif-walk", recording, stages=Stages(gps=gps))
    fixes = Fixes.from_recording(recording)
    is_good = (fixes.accuracy < 8) & (fixes.t > track.t[0] + 10)
    position = np.transpose([np.interp(fixes.t, track.t, axis) for axis in track.position.T])
    assert np.quantile(np.linalg.norm(position - fixes.position, axis=1)[is_good], 0.95) < 15
    if "car" in name or "bicycle" in name:
        assert any("not walking" in note for note in track.notes)


def test_gps_switch_refines_reliable_fixes_and_dead_reckons_otherwise():
    t = np.arange(6.0)
    east = np.array([1.0, 0])
    fixes = Fixes(np.array([0.0, 1, 2, 4]), np.array([[0.0, 0], [10, 0], [90, 0], [95, 0]]))
    switched = apply_gps_switch(
        Track(t, t[:, None] * east, 0 * t[:, None] * east), fixes, np.tile(0.5 * east, (5, 1))
    )
    assert switched.position[:, 0].tolist() == [0, 0.5, 10.5, 11.5, 12.5, 95.5]


def test_geodetic_fixes_give_the_same_track_and_georeferenced_files(tmp_path):
    walk = SyntheticGps().add_fixes(nir_nav.simulate_walker(30.0))
    channels = dict(walk.channels)
    east, north = (values - values[0] for values in (channels.pop("gps_x"), channels.pop("gps_y")))
    channels["lat"], channels["lon"], _ = pymap3d.enu2geodetic(east, north, 0, -33.9, 151.2, 0)
    expected = nir_nav.run("l2mu-imu", walk, tmp_path / "track.csv")
    for name in ("track.gpx", "track.geojson"):
        track = nir_nav.run("l2mu-imu", replace(walk, channels=channels), tmp_path / name)
    np.testing.assert_allclose(track.position, expected.position - expected.position[0], atol=1e-3)
    assert (
        (tmp_path / "track.csv")
        .read_text()
        .startswith("t,x,y,vx,vy,sigma_x,sigma_y,heading_offset\n")
    )
    coordinates = json.loads((tmp_path / "track.geojson").read_text())["geometry"]["coordinates"]
    points = ElementTree.parse(tmp_path / "track.gpx").findall(".//{*}trkpt")
    assert coordinates[0] == [151.2, -33.9]
    assert [[float(point.get("lon")), float(point.get("lat"))] for point in points] == coordinates


def test_zero_order_held_fixes_give_the_same_track():
    walk = SyntheticGps().add_fixes(nir_nav.simulate_walker(20.0))
    held_fixes = dict(
        zip(
            ("gps_x", "gps_y"),
            Fixes.from_recording(walk).resample_zero_order_hold(walk.t).T,
            strict=True,
        )
    )
    held_walk = replace(walk, channels=walk.channels | held_fixes)
    np.testing.assert_array_equal(
        nir_nav.run("lif-walk", held_walk).position, nir_nav.run("lif-walk", walk).position
    )


def test_ignored_gps_sets_only_the_start_position(walk):
    with_gps = SyntheticGps().add_fixes(walk)
    track = nir_nav.run("lif-walk", with_gps, stages=Stages(gps="ignore"))
    np.testing.assert_allclose(
        track.position,
        nir_nav.run("lif-walk", walk).position + Fixes.from_recording(with_gps).position[0],
    )
