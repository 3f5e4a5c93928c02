"""A sensor fault gives the clean track with a note, or an error with its time and a true remedy."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import nir_nav
from nir_nav import FrontEnd, Navigator, Recording, Stages, SyntheticGps
from nir_nav.errors import DataError, ModelError
from nir_nav.navigation.estimation.comparison import read_attitude, replace_rows
from nir_nav.navigation.estimation.faults import repair_recording
from nir_nav.navigation.io.recording import ACCELERATION, ANGULAR_RATE, ORIENTATION
from nir_nav.navigation.training.recipe import Augmentation
from nir_nav.navigation.training.segments import WalkSampler

FRONT_END = FrontEnd(levelling={})
ESTIMATE = Stages(orientation="estimate")
IDENTITY = [1.0, 0.0, 0.0, 0.0]


@pytest.fixture(scope="module")
def clean():
    return nir_nav.simulate_walker(60.0, seed=1)


@pytest.fixture(scope="module")
def turn_time(clean):
    """The start of the second of fastest turning, between 15 s and 40 s."""
    yaw_rate = FRONT_END.compute_world_motion(clean)[1][750:2000, 5]
    return round(15 + np.abs(np.convolve(yaw_rate, np.ones(50), "valid")).argmax() / 50, 1)


def hold_channels(log, names, start, stop, value=None, noise=0.0):
    """Set `names` from `start` to `stop` s to `value`, by default the first of that span."""
    rows = slice(*np.searchsorted(log.t, [start, stop]))
    values = log.dense(names)[rows]
    values[:] = values[0] if value is None else value
    values += noise * np.random.default_rng(0).standard_normal(values.shape)
    return replace_rows(log, names, rows, values)


def rotate_world(log, rotation_vectors):
    attitude = Rotation.from_rotvec(rotation_vectors) * read_attitude(log)
    return replace_rows(log, ORIENTATION, slice(None), attitude.as_quat(scalar_first=True))


def add_yaw_step(log, time, degrees, duration=1e-6):
    yaw = np.radians(degrees) * np.clip((log.t - time) / duration, 0, 1)
    return rotate_world(log, yaw[:, None] * [0, 0, 1])


def scale_channels(log, names, factor):
    return replace_rows(log, names, slice(None), log.dense(names) * factor)


def drop_orientation(log):
    channels = {name: values for name, values in log.channels.items() if name not in ORIENTATION}
    return replace(log, channels=channels)


def select_rows(log, rows):
    return Recording(log.name, log.t[rows], {name: v[rows] for name, v in log.channels.items()})


def delete_span(log, start, stop):
    return select_rows(log, (log.t <= start) | (log.t >= stop))


def compute_track(log, clean):
    """Return the track of a network that is exact on `clean`, so only the front end can err."""
    navigator = Navigator(front_end=FRONT_END)
    [clean_frames] = navigator.compute_frames(clean)
    edges = clean_frames.edges
    truth = np.interp(edges, clean.t, clean.channels["x"] + 1j * clean.channels["y"])
    output = np.diff(truth) * FRONT_END.rate * np.exp(-1j * clean_frames.heading)
    outputs = [np.stack([output.real, output.imag], axis=1)]
    return navigator.compute_track(log, navigator.compute_frames(log), outputs)


def compute_max_distance(track, reference):
    return np.linalg.norm(track.position - reference.position, axis=1).max()


REPAIRED_FAULTS = {
    "brief freeze": (
        lambda log, t: hold_channels(log, ORIENTATION, t, t + 1),
        "frozen from t = {}",
    ),
    "freeze": (lambda log, t: hold_channels(log, ORIENTATION, t, t + 8), "frozen from t = {}"),
    "jump": (lambda log, t: add_yaw_step(log, t, 40), "jumps by 40 degrees at t = {}"),
    "half turn": (lambda log, t: add_yaw_step(log, t, -175), "jumps by -175 degrees at t = {}"),
    "jump and return": (
        lambda log, t: add_yaw_step(add_yaw_step(log, t, 90), t + 3, -90),
        "jumps by 90 degrees at t = {}",
    ),
    "zero gyroscope": (
        lambda log, t: hold_channels(log, ANGULAR_RATE, t, t + 2, 0.0),
        "gyroscope is stuck from t = {}",
    ),
    "leading identities": (
        lambda log, t: hold_channels(log, ORIENTATION, 0, 0.5, IDENTITY),
        "(the identity) until t = 0.50 s",
    ),
    "scalar last": (
        lambda log, t: replace_rows(
            log, ORIENTATION, slice(None), np.roll(log.dense(ORIENTATION), -1, 1)
        ),
        "read from qz, qw, qx, qy",
    ),
    "scalar second": (
        lambda log, t: replace_rows(
            log, ORIENTATION, slice(None), np.roll(log.dense(ORIENTATION), 1, 1)
        ),
        "read from qx, qy, qz, qw",
    ),
}


@pytest.mark.parametrize("name", REPAIRED_FAULTS)
def test_repaired_fault_gives_the_clean_track_and_a_note(clean, turn_time, name):
    add_fault, expected_note = REPAIRED_FAULTS[name]
    log = add_fault(clean, turn_time)
    track = compute_track(log, clean)
    assert compute_max_distance(track, compute_track(clean, clean)) < 0.1
    assert expected_note.format(turn_time) in track.notes[0]
    motion, clean_motion = (FRONT_END.compute_world_motion(each)[1] for each in (log, clean))
    np.testing.assert_allclose(motion, clean_motion, atol=0.1)


def test_clean_log_is_unchanged(clean):
    assert repair_recording(clean, uses_orientation=True, uses_magnetometer=False) is clean


def test_small_yaw_jump_is_kept_and_reported(clean):
    log = add_yaw_step(clean, 20, 25)
    repaired = repair_recording(log, uses_orientation=True, uses_magnetometer=False)
    np.testing.assert_array_equal(repaired.dense(ORIENTATION), log.dense(ORIENTATION))
    [note] = repaired.notes
    assert "25 degrees at t = 20.1 s; the jump was kept" in note


def test_notes_follow_the_recordings_own_and_are_bounded(clean):
    log = replace(clean, notes=("From the reader.",))
    for time in range(5, 55, 5):
        log = add_yaw_step(log, time, 60)
    notes = compute_track(log, clean).notes
    assert notes[0] == "From the reader."
    assert len(notes) == 7
    assert "10 removed jumps" in notes[-1]


@pytest.fixture(scope="module")
def estimated_track(clean):
    return nir_nav.run("lif-walk", drop_orientation(clean))


@pytest.mark.parametrize(
    ("add_fault", "message"),
    [
        (lambda log: hold_channels(log, ORIENTATION, 0, 99), "frozen from t = 0.0 s to 60.0 s"),
        (lambda log: hold_channels(log, ORIENTATION, 30, 99), "frozen from t = 30.0 s"),
        (lambda log: hold_channels(log, ORIENTATION, 20, 40), "frozen from t = 20.0 s to 40.0 s"),
        (
            lambda log: hold_channels(log, ORIENTATION, 20, 40, noise=1e-4),
            r"from t = 1[89]\.\d s to 4[01]\.\d s",
        ),
        (
            lambda log: add_yaw_step(log, 30, 90, duration=2),
            r"more than the gyroscope from t = 2\d",
        ),
        (
            lambda log: rotate_world(log, np.tile([np.pi, 0, 0], (len(log.t), 1))),
            "world has z down",
        ),
        (
            lambda log: rotate_world(log, (np.abs(log.t - 30) < 4)[:, None] * [1.8, 0, 0]),
            r"vertical is over 80 degrees .* from t = 2\d",
        ),
    ],
)
def test_unusable_orientation_is_refused_with_advice_that_works(
    clean, estimated_track, add_fault, message
):
    log = add_fault(clean)
    with pytest.raises(DataError, match=f"{message}.*pass --orientation estimate"):
        nir_nav.run("lif-walk", log)
    track = nir_nav.run("lif-walk", log, stages=ESTIMATE)
    np.testing.assert_array_equal(track.position, estimated_track.position)


def test_placeholder_orientation_is_replaced_by_the_estimate(clean, estimated_track):
    track = nir_nav.run("lif-walk", hold_channels(clean, ORIENTATION, 0, 99, IDENTITY))
    np.testing.assert_array_equal(track.position, estimated_track.position)
    assert "placeholder" in track.notes[0]


@pytest.mark.parametrize(
    ("add_fault", "message"),
    [
        (
            lambda log: hold_channels(log, ANGULAR_RATE, 20, 30, 0.0),
            "gz are stuck at 0, 0, 0 from t = 20.0 s",
        ),
        (
            lambda log: drop_orientation(hold_channels(log, ANGULAR_RATE, 20, 30, 0.0)),
            "stuck at 0, 0, 0 from t = 20.0 s",
        ),
        (
            lambda log: hold_channels(log, ANGULAR_RATE, 20, 30, 0.0, 0.003),
            r"under a fifth .* from t = (19|20)\.\d s",
        ),
        (
            lambda log: hold_channels(log, ACCELERATION, 20, 30),
            "az are stuck at .* from t = 20.0 s",
        ),
        (
            lambda log: scale_channels(
                log, ACCELERATION, np.where(np.abs(log.t - 25) < 5, -1, 1)[:, None]
            ),
            r"point down from t = 1\d",
        ),
    ],
)
def test_failed_span_is_refused_and_deleting_its_rows_works(clean, add_fault, message):
    log = add_fault(clean)
    with pytest.raises(DataError, match=f"{message}.*delete th.* rows"):
        FRONT_END.compute_frames(log)
    [frames] = FRONT_END.compute_frames(delete_span(log, 19.9, 30.1))
    assert "gap of 10.2 s" in frames.notes[0]


@pytest.mark.parametrize("select_channels", [lambda log: log, drop_orientation])
def test_gyroscope_of_zeros_is_refused(clean, select_channels):
    with pytest.raises(DataError, match=r"stuck at 0, 0, 0 from t = 0.0 s to 60.0 s.*record again"):
        FRONT_END.compute_frames(select_channels(scale_channels(clean, ANGULAR_RATE, 0)))


def test_device_at_rest_with_constant_readings_is_accepted():
    t = np.arange(2000) / 100
    values = [0.0, 0.0, 9.8, 0.0, 0.0, 0.0, 0.6, 0.0, 0.0, 0.8]
    names = ACCELERATION + ANGULAR_RATE + ORIENTATION
    channels = {name: np.full(len(t), value) for name, value in zip(names, values, strict=True)}
    assert not FRONT_END.compute_frames(Recording("at rest", t, channels))[0].notes


@pytest.mark.parametrize(
    ("select_channels", "message"),
    [
        (lambda log: log, "point down from t = 0.0 s"),
        (
            lambda log: SyntheticGps().add_fixes(drop_orientation(log)),
            r"opposite way .* at t = \d+ s",
        ),
    ],
    ids=["orientation", "gps"],
)
def test_inverted_accelerometer_is_refused_with_advice_that_works(
    clean, tmp_path, select_channels, message
):
    log = select_channels(clean)
    nir_nav.write_recording(log, tmp_path / "clean.csv")
    nir_nav.write_recording(scale_channels(log, ACCELERATION, -1), tmp_path / "inverted.csv")
    with pytest.raises(DataError, match=f"{message}.*--unit acceleration=-m/s2"):
        nir_nav.run("lif-walk", tmp_path / "inverted.csv")
    reading = nir_nav.Reading(units={"acceleration": "-m/s2"})
    track = nir_nav.run("lif-walk", nir_nav.Log(tmp_path / "inverted.csv", reading))
    assert compute_max_distance(track, nir_nav.run("lif-walk", tmp_path / "clean.csv")) < 1e-6


@pytest.mark.parametrize("stride", [10, 50])
def test_slow_log_is_refused_with_advice_to_record_faster(clean, stride):
    with pytest.raises(DataError, match="record at 25 Hz or more") as error:
        FRONT_END.compute_frames(select_rows(clean, slice(None, None, stride)))
    assert "--unit" not in str(error.value)


@pytest.mark.parametrize(("unit", "factor"), [("ms", 1e3), ("us", 1e6), ("ns", 1e9)])
def test_wrong_time_unit_is_refused_with_the_right_unit(clean, unit, factor):
    with pytest.raises(DataError, match=rf"\(100 Hz\), pass --unit time={unit};"):
        FRONT_END.compute_frames(replace(clean, t=clean.t * factor))


def test_track_stands_still_in_a_gap_and_keeps_its_heading_after_it(clean, turn_time):
    start, stop = turn_time - 3, turn_time + 4
    reference = compute_track(clean, clean)
    track = compute_track(delete_span(clean, start, stop), clean)
    np.testing.assert_array_equal(track.t, reference.t)
    is_gap = (track.t > start + 0.03) & (track.t < stop)
    assert not track.velocity[is_gap].any()
    is_outside = (track.t < start) | (track.t > stop + 1)
    np.testing.assert_allclose(
        track.velocity[is_outside], reference.velocity[is_outside], atol=0.05
    )
    [note] = track.notes
    assert f"gap of 7.0 s from t = {start:.1f} s to {stop:.1f} s" in note


def test_estimated_orientation_keeps_its_yaw_across_a_gap(clean):
    log = drop_orientation(select_rows(clean, np.r_[:2000, 2500, 3000:6000]))
    [frames] = FrontEnd().compute_frames(log)
    assert np.ptp(frames.heading[1020:1490]) < 0.1
    assert sum("none was assumed" in note for note in frames.notes) == 2


def test_rover_stands_still_in_a_gap():
    log = delete_span(nir_nav.simulate_rover(60.0, gps=None), 20, 30)
    track = nir_nav.run("l2mu-rover", log)
    assert not track.velocity[21:31].any()
    assert track.velocity[31:].any()
    assert "gap of 10.0 s" in track.notes[0]


def test_training_has_no_target_in_a_gap(clean):
    has_truth = np.arange(len(clean.t)) % 1000 == 0  # sparse, so it is interpolated across the gap
    truth = np.where(has_truth[:, None], clean.dense(("x", "y")), np.nan)
    log = delete_span(replace_rows(clean, ("x", "y"), slice(None), truth), 22, 28)
    augmentation = Augmentation(tempo=0, lead=0, pauses=0)
    batch = WalkSampler([log], FRONT_END, augmentation, 2900).draw_batch(
        np.random.default_rng(0), 1
    )
    assert np.isfinite(batch.features).all()
    assert np.isnan(batch.true_outputs[:, 0, 0]).sum() == pytest.approx(300, abs=3)


def test_orientation_option_selects_the_source_and_needs_a_walker():
    estimating = Navigator().apply_stages(ESTIMATE)
    assert estimating.front_end.orientation == "vqf"
    assert estimating.apply_stages(Stages(orientation="log")) == Navigator()
    with pytest.raises(ModelError, match="applies to a walker's model"):
        Navigator(front_end={"kind": "wheeled"}).apply_stages(ESTIMATE)


@pytest.mark.parametrize(
    "name",
    [
        "loops/oxiod-large-scale-floor1-8",  # a lasting jump of 30 degrees
        "train/tyrex-s1-iphone4s-dist-backpocket",  # aligns to north after 1.2 s
        "train/tyrex-s2-nexus5-dist-ar",  # spikes
        "train/tyrex-s1-nexus5-dist-texting",  # whole revolutions
        "train/oxiod-trolley-data1-7",  # a constant orientation at rest
    ],
)
def test_real_phone_with_a_disturbed_compass_is_unchanged(data, name):
    log = nir_nav.read_recording(data / "walks" / f"{name}.csv.gz")
    repaired = repair_recording(log, uses_orientation=True, uses_magnetometer=False)
    assert repaired.channels is log.channels
