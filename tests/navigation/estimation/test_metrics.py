import numpy as np
import pytest
from evo.core import metrics, trajectory, units
from evo.tools import file_interface

from nir_nav import Recording, Track, write_track
from nir_nav.navigation.estimation.geometry import rotate_about_z
from nir_nav.navigation.estimation.metrics import score_track

RATE = 10


def create_track_and_truth(seed=0, sample_count=900):
    rng = np.random.default_rng(seed)
    t = np.arange(sample_count) / RATE
    truth = np.cumsum(np.cumsum(rng.normal(0, 0.01, (sample_count, 2)), axis=0), axis=0)
    position = (
        rotate_about_z(truth + np.cumsum(rng.normal(0, 0.05, (sample_count, 2)), axis=0), 0.4) + 3
    )
    return Track(t, position, 0 * position), Recording(
        "truth", t, {"x": truth[:, 0], "y": truth[:, 1]}
    )


def create_evo_trajectory(t, position):
    identity_quaternions = np.tile([1.0, 0, 0, 0], (len(t), 1))
    return trajectory.PoseTrajectory3D(np.pad(position, ((0, 0), (0, 1))), identity_quaternions, t)


def compute_evo_rmse(metric, truth, estimate):
    metric.process_data((truth, estimate))
    return metric.get_statistic(metrics.StatisticsType.rmse)


@pytest.mark.parametrize("seed", range(3))
def test_every_metric_agrees_with_evo(seed, tmp_path):
    track, recording = create_track_and_truth(seed)
    write_track(track, tmp_path / "track.tum")
    estimate = file_interface.read_tum_trajectory_file(tmp_path / "track.tum")
    truth = create_evo_trajectory(recording.t, recording.dense(("x", "y")))
    scores = score_track(track, recording)
    relation = metrics.PoseRelation.translation_part

    def compute_relative_error(frame_count):
        return compute_evo_rmse(
            metrics.RPE(relation, frame_count, units.Unit.frames, all_pairs=True), truth, estimate
        )

    assert scores.rte == pytest.approx(compute_relative_error(60 * RATE), abs=1e-5)
    assert scores.error_1s == pytest.approx(compute_relative_error(RATE), abs=1e-5)
    assert scores.velocity_error == pytest.approx(compute_relative_error(1) * RATE, abs=1e-4)
    estimate.align(truth)
    assert scores.ate == pytest.approx(
        compute_evo_rmse(metrics.APE(relation), truth, estimate), abs=1e-5
    )


def test_alignment_rotates_and_translates_but_neither_scales_nor_mirrors():
    track, recording = create_track_and_truth()
    truth = recording.dense(("x", "y"))

    def score_aligned(position):
        return score_track(Track(track.t, position, 0 * position), recording, align=True)

    rotated = score_aligned(rotate_about_z(truth, 2.0) + 5)
    assert (rotated.ate, rotated.error_1s, rotated.rotation) == pytest.approx(
        (0, 0, np.degrees(2)), abs=1e-9
    )
    assert score_aligned(truth * 1.2).ate > 1
    assert score_aligned(truth * [1, -1]).ate > 1


def test_gap_in_the_truth_is_excluded_instead_of_interpolated():
    track, recording = create_track_and_truth()
    truth = recording.dense(("x", "y"))
    recording.channels["x"][200:500] = np.nan
    assert score_track(Track(track.t, truth, 0 * truth), recording).ate == pytest.approx(
        0, abs=1e-9
    )


def test_window_longer_than_the_recording_gives_nan():
    assert np.isnan(score_track(*create_track_and_truth(sample_count=100)).rte)
