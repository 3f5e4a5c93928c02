"""Rotation averaging, smoothing, and streaming."""

import numpy as np
import pytest

import nir_nav
from nir_nav import Stages, SyntheticGps
from nir_nav.errors import DataError
from nir_nav.navigation.estimation.smoothing import Smoother, Smoothing


def smooth_velocity(velocity):
    return Smoother(Smoothing(), 200).smooth_velocity(velocity, is_last=True)


def test_smoothing_removes_noise_without_delay():
    t = np.arange(4000) / 200
    clean = np.stack([np.sin(t), np.cos(t)], axis=1)
    noise = np.random.default_rng(0).normal(0, 0.3, clean.shape)
    assert np.std(smooth_velocity(clean + noise) - clean) < 0.2 * np.std(noise)


def test_window_narrows_at_a_step_change():
    step = np.repeat([[0.0, 0], [2, 0]], 2000, axis=0) + np.random.default_rng(0).normal(
        0, 0.02, (4000, 2)
    )
    rise_step_count = np.sum(np.abs(smooth_velocity(step)[:, 0] - 1) < 0.9)
    assert rise_step_count == pytest.approx(
        0.9 * 50, abs=3
    )  # the narrowest window; the widest is 100


def test_rotations_are_seeded_and_inverted_at_the_output(walk):
    single, averaged, repeated = (
        nir_nav.run("lif-walk", walk, stages=Stages(rotations=count)).position
        for count in (1, 3, 3)
    )
    np.testing.assert_array_equal(averaged, repeated)
    assert 0 < np.linalg.norm(averaged[-1] - single[-1]) < 0.2 * np.linalg.norm(single[-1])


@pytest.mark.parametrize("chunk_size", [1, 37])
@pytest.mark.parametrize(
    ("model", "has_gps", "lag"),
    [
        ("lif-walk", False, 0),
        ("l2mu-imu", True, 0),
        ("spike-imu", True, 0.24),
        ("l2mu-rover", True, 0),
    ],
)
def test_a_stream_gives_the_batch_result(model, has_gps, lag, chunk_size, walk):
    log = (
        nir_nav.simulate_rover(60.0, rate=10)
        if model == "l2mu-rover"
        else SyntheticGps().add_fixes(walk)
        if has_gps
        else walk
    )
    stream = nir_nav.Stream(model)
    values = log.dense(stream.channels)
    fixes = log.select_measured(("gps_x", "gps_y")) if has_gps else ((), ())
    tracks = []
    for start in range(0, len(log.t), chunk_size):
        t = log.t[start : start + chunk_size]
        for time, fix in zip(*fixes, strict=True):
            if t[0] <= time <= t[-1]:
                stream.fix(time, *fix)
        tracks.append(stream.push(t, values[start : start + chunk_size]))
    assert stream.lag == lag
    assert max(track.t[-1] for track in tracks if len(track.t)) == pytest.approx(log.t[-1] - lag)
    tracks.append(stream.finish())
    batch = nir_nav.run(model, log)
    for field in ("t", "position", "velocity"):
        np.testing.assert_allclose(
            np.concatenate([getattr(track, field) for track in tracks]),
            getattr(batch, field),
            atol=1e-9,
        )


@pytest.mark.parametrize(("t", "value"), [(0.01, np.nan), (-1.0, 0.0), (5.0, 0.0)])
def test_stream_rejects_an_invalid_sample_and_continues(walk, t, value):
    stream = nir_nav.Stream("lif-walk")
    values = walk.dense(stream.channels)
    stream.push(0.0, values[0])
    with pytest.raises(DataError, match="were ignored"):
        stream.push(t, values[1] + value)
    np.testing.assert_allclose(
        stream.push(walk.t[1:], values[1:]).position, nir_nav.run("lif-walk", walk).position
    )
