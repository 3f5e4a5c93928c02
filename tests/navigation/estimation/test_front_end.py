from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from nir_nav import FrontEnd, Navigator, Recording, SyntheticGps, simulate_walker
from nir_nav.errors import DataError
from nir_nav.navigation.estimation.resampling import STEP_TOLERANCE, Resampler
from nir_nav.navigation.io.recording import ACCELERATION, ANGULAR_RATE, ORIENTATION
from nir_nav.navigation.io.simulator import NO_SENSOR_ERRORS

FRONT_END = FrontEnd(bands=(0.25,))
FILTERED_FRONT_END = FrontEnd(bands=(0.25,), levelling={})
parametrize_front_ends = pytest.mark.parametrize(
    "front_end", [FRONT_END, FILTERED_FRONT_END], ids=["plain", "levelled"]
)


def replace_channels(recording, names, values):
    return replace(
        recording, channels={**recording.channels, **dict(zip(names, values.T, strict=True))}
    )


def select_rows(recording, index):
    return Recording(
        "subset",
        recording.t[index],
        {name: values[index] for name, values in recording.channels.items()},
    )


@parametrize_front_ends
def test_features_are_invariant_to_the_mounting_orientation(front_end, walk):
    mount = Rotation.from_rotvec([0.3, -2.0, 1.1])
    attitude = Rotation.from_quat(np.roll(walk.dense(ORIENTATION), -1, axis=1)) * mount
    remounted = replace_channels(walk, ORIENTATION, np.roll(attitude.as_quat(), 1, axis=1))
    for names in (ACCELERATION, ANGULAR_RATE):
        remounted = replace_channels(remounted, names, mount.inv().apply(walk.dense(names)))
    np.testing.assert_allclose(
        front_end.compute_frames(remounted)[0].features[:],
        front_end.compute_frames(walk)[0].features[:],
        atol=1e-9,
    )


@parametrize_front_ends
def test_features_are_causal(front_end, walk):
    prefix = front_end.compute_frames(select_rows(walk, slice(601)))[0].features[:]
    assert len(prefix) == 300
    np.testing.assert_allclose(prefix, front_end.compute_frames(walk)[0].features[:300], atol=1e-12)


@parametrize_front_ends
def test_duplicate_rows_do_not_change_the_features(front_end, walk):
    repeated = select_rows(walk, np.sort(np.r_[np.arange(len(walk.t)), 50, 700, len(walk.t) - 1]))
    np.testing.assert_allclose(
        front_end.compute_frames(repeated)[0].features[:],
        front_end.compute_frames(walk)[0].features[:],
        atol=1e-9,
    )


@given(st.integers(0, 1000), st.floats(20, 1000), st.floats(0, 1.7e9))
@example(230, 20.0, 0.0)  # has a sample within STEP_TOLERANCE before an edge
def test_resampled_ramp_has_exact_means_at_any_rate_and_jitter(seed, rate, start):
    t = start + np.cumsum(np.random.default_rng(seed).uniform(0.1, 1.9, 200) / rate)
    dt = (t[-1] - t[0]) / 8.5
    resampler = Resampler(8.5 / (t[-1] - t[0]), 1)
    means = np.concatenate(
        [
            resampler.resample_chunk(chunk, (chunk - t[0])[:, None])
            for chunk in np.array_split(t, 30)
        ]
    )
    # A sample within STEP_TOLERANCE before an edge ends that step at its own time.
    elapsed = t - t[0]
    edges = np.arange(9) * dt
    edges = np.minimum(edges, elapsed[np.searchsorted(elapsed, edges - STEP_TOLERANCE * dt)])
    np.testing.assert_allclose(means[:, 0], np.diff(edges**2) / (2 * dt), atol=1e-9)


def test_track_uses_recording_timestamps_and_starts_at_the_first_fix(walk):
    log = SyntheticGps().add_fixes(replace(walk, t=walk.t + 1000))
    navigator = Navigator(front_end=FRONT_END, gps="ignore")
    track = navigator.compute_track(log, navigator.compute_frames(log), [np.ones((600, 2))])
    np.testing.assert_allclose(track.t[[0, 1, -1]], [1000, 1000.02, 1012])
    np.testing.assert_array_equal(track.position[0], log.select_measured(("gps_x", "gps_y"))[1][0])


@pytest.mark.parametrize(
    ("corrupt_log", "message"),
    [
        (lambda log: replace(log, t=log.t * 1000), "--unit time=ms"),
        (lambda log: replace(log, t=log.t / 60), "--unit time="),
        (
            lambda log: replace(log, t=log.t + 1e9 * (log.t > 6)),
            "sample 601, column 't': a gap of 1e",
        ),
        (
            lambda log: replace_channels(log, ACCELERATION, log.dense(ACCELERATION) / 9.81),
            "--unit acceleration=g",
        ),
        (lambda log: replace_channels(log, ACCELERATION, -log.dense(ACCELERATION)), "z up"),
        (
            lambda log: replace_channels(log, ANGULAR_RATE, np.degrees(log.dense(ANGULAR_RATE))),
            "--unit rate=deg/s",
        ),
        (
            lambda log: replace_channels(
                log, ORIENTATION, log.dense(ORIENTATION) * [1, -1, -1, -1]
            ),
            "--orientation estimate",
        ),
        (
            lambda log: replace_channels(log, ORIENTATION, 0 * log.dense(ORIENTATION)),
            "length 0, not 1",
        ),
        (
            lambda log: replace_channels(log, ["gx"], np.where(log.t == 1, np.nan, 0)[:, None]),
            "sample 100, column 'gx'",
        ),
    ],
)
def test_wrong_unit_or_convention_is_rejected(walk, corrupt_log, message):
    with pytest.raises(DataError, match=message):
        FRONT_END.compute_frames(corrupt_log(walk))


@parametrize_front_ends
def test_chunked_log_gives_the_same_features(front_end, walk, monkeypatch):
    [unchunked] = front_end.compute_frames(walk)
    monkeypatch.setattr("nir_nav.navigation.estimation.comparison.CHUNK_SAMPLE_COUNT", 500)
    monkeypatch.setattr("nir_nav.navigation.estimation.comparison.CHUNK_BLOCK_COUNT", 50)
    np.testing.assert_array_equal(
        front_end.compute_frames(walk)[0].features[:], unchunked.features[:]
    )


@pytest.fixture(scope="module")
def noiseless_walk():
    return simulate_walker(90.0, errors=NO_SENSOR_ERRORS)


def compute_motion_errors(front_end, log, noiseless_walk, start_time=30):
    """Return the RMS errors of acceleration and angular rate, in 1 s means to remove the gait."""
    errors = (
        front_end.compute_world_motion(log)[1] - FRONT_END.compute_world_motion(noiseless_walk)[1]
    )
    means = errors[50 * start_time :].reshape(-1, 50, 6).mean(axis=1)
    return [np.sqrt(np.mean(vectors**2)) for vectors in np.split(means, 2, axis=1)]


def rotate_world_frame(log, rotation_vectors):
    attitude = Rotation.from_rotvec(rotation_vectors) * Rotation.from_quat(
        np.roll(log.dense(ORIENTATION), -1, 1)
    )
    return replace_channels(log, ORIENTATION, np.roll(attitude.as_quat(), 1, axis=1))


def test_attitude_filter_removes_oscillating_tilt_and_gyroscope_bias(noiseless_walk):
    log = rotate_world_frame(
        noiseless_walk, 0.08 * np.sin(1.5 * noiseless_walk.t)[:, None] * [1, 0, 0]
    )
    log = replace_channels(
        log, ANGULAR_RATE, log.dense(ANGULAR_RATE) + np.array([0.09, -0.02, 0.03])
    )
    unfiltered_errors = compute_motion_errors(FRONT_END, log, noiseless_walk)
    filtered_errors = compute_motion_errors(FILTERED_FRONT_END, log, noiseless_walk)
    assert filtered_errors[0] < 0.5 * unfiltered_errors[0]
    assert filtered_errors[1] < 0.1 * unfiltered_errors[1]


def test_attitude_filter_stays_accurate_across_a_gap_in_a_turn(noiseless_walk):
    peak_index = (
        np.abs(FRONT_END.compute_world_motion(noiseless_walk)[1][:, 5])[500:1500].argmax() * 2
        + 1000
    )
    log = select_rows(noiseless_walk, np.abs(np.arange(len(noiseless_walk.t)) - peak_index) > 45)
    gap_index = int(np.diff(log.t).argmax())
    log.channels["gx"][gap_index] += 3  # an impulse, which must not be extrapolated across the gap
    start_time = int(log.t[gap_index]) + 2
    assert compute_motion_errors(FILTERED_FRONT_END, log, noiseless_walk, start_time)[0] < 0.1


def test_filled_gap_adds_no_acceleration_and_preserves_the_yaw_change(noiseless_walk):
    reference = FRONT_END.compute_world_motion(noiseless_walk)[1]
    step = 500 + np.abs(np.convolve(reference[500:4000, 5], np.ones(45), "valid")).argmax()
    dropped_indices = np.r_[2 * step + 1 : 2 * step + 90]
    log = select_rows(noiseless_walk, np.delete(np.arange(len(noiseless_walk.t)), dropped_indices))
    for name in ("ax", "gz"):
        log.channels[name][2 * step] += 3  # interpolated linearly, this adds 1.35 m/s and rad
    for name in ORIENTATION:
        log.channels[name][2 * step + 1 :] *= -1  # the same orientation
    filled = FRONT_END.compute_world_motion(log)[1]
    assert not filled[step + 8 : step + 37, :5].any()
    yaw_change, expected_yaw_change = (
        motion[step - 5 : step + 50, 5].sum() / 50 for motion in (filled, reference)
    )
    assert abs(expected_yaw_change) > 0.3
    assert yaw_change == pytest.approx(expected_yaw_change, abs=0.04)


@parametrize_front_ends
@pytest.mark.parametrize("chunk_size", [1, 7, 400])
def test_gap_filling_is_independent_of_the_chunk_size(front_end, walk, chunk_size):
    log = select_rows(walk, np.r_[:200, 250, 330:529, 600:900])
    compute_frames = front_end.create_frame_stream([0.0])
    samples = log.dense(front_end.channels)
    chunks = [
        compute_frames(log.t[start : start + chunk_size], samples[start : start + chunk_size])
        for start in range(0, 700, chunk_size)
    ]
    np.testing.assert_allclose(
        np.concatenate([frames.features for chunk in chunks for frames in chunk]),
        front_end.compute_frames(log)[0].features[:],
        atol=1e-9,
    )


def test_gap_during_fast_rotation_is_reported_without_an_orientation(walk):
    def compute_frames_with_gap(log, names):
        log = replace(log, channels={name: log.channels[name] for name in names})
        return FRONT_END.compute_frames(select_rows(log, np.r_[:600, 680 : len(log.t)]))[0]

    oscillation = 2.5 * np.sin(6 * walk.t)[:, None] * [0, 1, 0]
    oscillating_log = replace_channels(walk, ANGULAR_RATE, walk.dense(ANGULAR_RATE) + oscillation)
    [note] = compute_frames_with_gap(oscillating_log, ACCELERATION + ANGULAR_RATE).notes
    assert "a turn in the gap from t = 6.0 s to 6.8 s is unknown" in note
    frames = compute_frames_with_gap(walk, ACCELERATION + ANGULAR_RATE)
    assert len(frames.features) == 600
    assert not frames.notes


@pytest.mark.parametrize("angle", [2.0, np.pi])
def test_attitude_filter_converges_after_a_step_in_the_input_heading(noiseless_walk, angle):
    stepped_log, constant_log = (
        rotate_world_frame(noiseless_walk, angle * is_rotated[:, None] * [0, 0, 1])
        for is_rotated in (noiseless_walk.t > 1, noiseless_walk.t > -1)
    )
    actual = FILTERED_FRONT_END.compute_world_motion(stepped_log)[1][-1000:, :3]
    expected = FILTERED_FRONT_END.compute_world_motion(constant_log)[1][-1000:, :3]
    assert np.std(actual - expected) < 0.2 * np.std(expected[:, :2])
