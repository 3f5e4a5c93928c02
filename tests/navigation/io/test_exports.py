"""The exports of apps and devices: written by the tests, and real samples."""

import json
from functools import partial

import log_exports as exports
import numpy as np
import pytest
from log_exports import assert_fixes_match, assert_imu_matches

import nir_nav
from nir_nav import Reading, read_recording
from nir_nav.errors import DataError
from nir_nav.navigation.io.recording import TRUTH

# The path's name, its writer, whether it has an orientation, and whether it has fixes.
EXPORTS = {
    "phyphox": ("walk", exports.write_phyphox, False, True),
    "phyphox-tab": (
        "walk",
        partial(exports.write_phyphox, sep="\t", has_short_names=True),
        False,
        True,
    ),
    "phyphox-tab-comma": (
        "walk",
        partial(exports.write_phyphox, sep="\t", decimal=","),
        False,
        True,
    ),
    "phyphox-semicolon": ("walk", partial(exports.write_phyphox, sep=";"), False, True),
    "phyphox-semicolon-comma": (
        "walk",
        partial(exports.write_phyphox, sep=";", decimal=","),
        False,
        True,
    ),
    "phyphox-xls": ("walk.xls", exports.write_phyphox_xls, False, True),
    "sensorlogger-ios": ("walk", exports.write_sensorlogger, True, True),
    "sensorlogger-android": (
        "walk",
        partial(exports.write_sensorlogger, platform="android"),
        True,
        True,
    ),
    "sensorlogger-standardised": (
        "walk",
        partial(exports.write_sensorlogger, standardisation="true"),
        False,
        True,
    ),
    "sensorlogger-json": ("walk.json", exports.write_sensorlogger_json, True, True),
    "gnsslogger": ("log.txt", exports.write_gnsslogger, True, True),
    "gnsslogger-calibrated": (
        "log.txt",
        partial(exports.write_gnsslogger, prefix="", has_fix_clock=False),
        True,
        True,
    ),
    "xsens": ("dot.csv", exports.write_xsens, True, False),
    "xsens-free": (
        "dot.csv",
        partial(exports.write_xsens, groups=("Euler", "FreeAcc", "Gyr")),
        True,
        False,
    ),
    "xio": ("walk.csv", exports.write_xio, False, False),
    "oxiod": ("raw", exports.write_oxiod, True, False),
    "px4": ("log.ulg", exports.write_ulog, True, True),
    "px4-integer": ("log.ulg", partial(exports.write_ulog, has_integer_degrees=True), True, True),
}
TEXT_VARIANTS = (
    lambda text: "\ufeff" + text.upper().replace("\n", "\r\n"),
    lambda text: "\n" + text.lower().replace("\n", "\n\n"),
    lambda text: text.replace("\n", "\r"),
)


@pytest.mark.parametrize("export", EXPORTS)
def test_export_is_read_unpacked_zipped_and_respelled(export, walk, tmp_path):
    name, write_export, has_orientation, has_fixes = EXPORTS[export]
    path = write_export(tmp_path / name, walk)

    def assert_export_matches(path):
        loaded = read_recording(path)
        assert_imu_matches(loaded, walk, has_orientation)
        if has_fixes:
            assert_fixes_match(loaded)

    assert_export_matches(path)
    assert_export_matches(exports.zip_path(path, tmp_path / "flat.zip"))
    assert_export_matches(exports.zip_path(path, tmp_path / "nested.ZIP", "My Walk/data/"))
    if path.suffix not in (".xls", ".ulg"):
        files = path.iterdir() if path.is_dir() else [path]
        texts = {file: file.read_text() for file in files}
        for respell_text in TEXT_VARIANTS:
            for file, text in texts.items():
                file.write_bytes(respell_text(text).encode())
            assert_export_matches(path)


def test_phyphox_pause_becomes_a_gap_with_a_note(walk, tmp_path):
    exports.write_phyphox(tmp_path, walk)
    (tmp_path / "meta").mkdir()
    (tmp_path / "meta/time.csv").write_text(
        '"event","experiment time","system time","system time text"\n'
        '"START",0E0,1000.0,"a"\n"PAUSE",5.505E0,1005.505,"b"\n'
        '"START",5.505E0,1035.505,"c"\n"PAUSE",1.2E1,1042.0,"d"\n'
    )
    loaded = read_recording(tmp_path)
    np.testing.assert_allclose(loaded.t, walk.t + 30 * (walk.t > 5.505), atol=1e-6)
    fix_times = exports.FIX_TIMES + 30 * (exports.FIX_TIMES > 5.505)
    np.testing.assert_allclose(loaded.select_measured(("lat",))[0], fix_times, atol=1e-6)
    assert len(loaded.notes) == 1
    assert "paused for 30.0 s at 5.5 s" in loaded.notes[0]


@pytest.mark.parametrize("sensor", ["Gyroscope", "Accelerometer"])
@pytest.mark.parametrize("export", ["phyphox", "sensorlogger-ios"])
def test_export_without_a_sensor_is_refused_for_that(export, sensor, walk, tmp_path):
    EXPORTS[export][1](tmp_path, walk)
    (tmp_path / f"{sensor}.csv").unlink()
    with pytest.raises(DataError, match=f"has no {sensor.lower()} samples"):
        read_recording(tmp_path)


def test_xsens_mode_without_a_gyroscope_is_refused_for_that(walk, tmp_path):
    with pytest.raises(DataError, match="no gyroscope"):
        read_recording(exports.write_xsens(tmp_path / "dot.csv", walk, ("Quat", "FreeAcc")))


@pytest.mark.parametrize("metadata", ["", "platform\nipados", "platform,standardisation\nios,1"])
def test_sensorlogger_with_an_unknown_convention_needs_the_sign(metadata, walk, tmp_path):
    (exports.write_sensorlogger(tmp_path, walk) / "Metadata.csv").write_text(metadata)
    with pytest.raises(DataError, match="--unit acceleration=-m/s2 for an iPhone"):
        read_recording(tmp_path)
    assert_imu_matches(read_recording(tmp_path, Reading(units={"acceleration": "-m/s2"})), walk)


def test_one_file_of_an_export_is_refused_with_its_directory(walk, tmp_path):
    with pytest.raises(DataError, match="one file of a phyphox log; pass its directory"):
        read_recording(exports.write_phyphox(tmp_path, walk) / "Gyroscope.csv")


def test_oxiod_truth_is_read_from_the_vicon_file(walk, tmp_path):
    loaded = read_recording(exports.write_oxiod(tmp_path, walk) / "imu1.csv")
    np.testing.assert_allclose(loaded.dense(TRUTH), walk.dense(TRUTH), atol=1e-6)


def test_table_has_a_column_for_the_accuracy(tmp_path):
    (tmp_path / "log.csv").write_text("t,lat,lon,GPS accuracy (cm)\n0,48,11,250\n1,,,\n")
    accuracy = read_recording(tmp_path / "log.csv").channels["gps_accuracy"]
    np.testing.assert_array_equal(accuracy, [2.5, np.nan])


@pytest.mark.parametrize("export", ["phyphox-xls", "sensorlogger-json", "px4", "gnsslogger"])
def test_export_cut_off_in_its_header_raises_data_error(export, walk, tmp_path):
    name, write_export, *_ = EXPORTS[export]
    path = write_export(tmp_path / name, walk)
    path.write_bytes(path.read_bytes()[:150])
    with pytest.raises(DataError, match=name):
        read_recording(path)


def test_inspect_takes_an_archive_and_reports_its_notes(nirnav, walk, tmp_path):
    exports.zip_path(exports.write_sensorlogger(tmp_path / "walk", walk), tmp_path / "walk.zip")
    assert nirnav("inspect", "walk.zip", "--json", "log.json")[0] == 0
    assert "iOS" in json.loads((tmp_path / "log.json").read_text())["notes"][0]


@pytest.mark.parametrize(
    ("sample", "rate", "duration", "fix_count"),
    [
        ("gnsslogger", 107, 12, 12),
        ("made-phyphox-decimal-comma", 50, 60, 61),
        ("made-phyphox-xls", 50, 60, 61),
        ("phyphox-2hz", 2, 119, 119),
        ("phyphox-run", 402, 75, 76),
        ("phyphox-semicolon", 100, 60, 0),
        ("phyphox-tab", 496, 12, 0),
        ("phyphox-walk-folder", 50, 141, 141),
        ("phyphox-walk-pocket", 101, 120, 121),
        ("px4-ulog", 204, 6.5, 32),
        ("ros1-bag", 102, 20.4, 0),
        ("sensorlogger-android", 58, 60, 0),
        ("sensorlogger-ios", 100, 60, 60),
        ("sensorlogger-json", 10, 8, 3),
    ],
)
def test_real_sample_is_read(data, sample, rate, duration, fix_count):
    loaded = read_recording(data / "logs" / sample)
    assert 1 / np.median(np.diff(loaded.t)) == pytest.approx(rate, rel=0.02)
    assert loaded.duration == pytest.approx(duration, abs=0.5)
    assert np.isfinite(loaded.channels.get("gps_accuracy", [])).sum() == fix_count
    if loaded.has_channels(("qw",)):
        world_force = exports.get_attitude(loaded).apply(loaded.dense(("ax", "ay", "az")))
        np.testing.assert_allclose(world_force.mean(axis=0), [0, 0, 9.8], atol=0.7)


@pytest.mark.parametrize(
    ("sample", "path_length", "end"),
    [("made-ros2-ned", 140, (124, -45)), ("oxiod-raw", 23, None), ("xio-ngimu", 20, (0, 0))],
)
def test_real_sample_gives_its_track(data, sample, path_length, end):
    position = nir_nav.run("lif-walk", data / "logs" / sample).position
    chords = np.linalg.norm(np.diff(position[::50], axis=0), axis=1)
    assert chords.sum() == pytest.approx(path_length, rel=0.06)
    assert end is None or np.linalg.norm(position[-1] - end) < 2


def test_real_xsens_sample_is_refused_for_its_missing_gyroscope(data):
    with pytest.raises(DataError, match="no gyroscope"):
        read_recording(data / "logs/xsens-dot")
