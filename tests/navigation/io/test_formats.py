"""Round trips of a simulated log through each format, written with that format's conventions."""

import json
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pymap3d
import pytest
from log_exports import (
    assert_imu_matches,
    assert_log_matches,
    convert_to_ned_frd,
    zip_path,
)
from scipy.spatial.transform import Rotation

import nir_nav
from nir_nav import Log, Reading, read_recording
from nir_nav.errors import DataError
from nir_nav.navigation.estimation.metrics import score_track
from nir_nav.navigation.io.recording import (
    ACCELERATION,
    ANGULAR_RATE,
    GPS,
    ORIENTATION,
    TRUTH,
    WHEELS,
)

IMU = ACCELERATION + ANGULAR_RATE


def test_mapping_converts_names_units_and_conventions(walk, tmp_path):
    attitude = Rotation.from_quat(walk.dense(("qx", "qy", "qz", "qw")))
    linear_acceleration = walk.dense(ACCELERATION) / 9.80665 - attitude.inv().apply([0, 0, 1])
    table = np.column_stack(
        [
            walk.t * 1000,
            linear_acceleration,
            np.degrees(walk.dense(ANGULAR_RATE)),
            attitude.as_quat(),
        ]
    )
    pd.DataFrame(
        table, columns=["Time (ms)", "accX", "ay", "az", *ANGULAR_RATE, *ORIENTATION]
    ).to_csv(tmp_path / "log.csv", index=False)
    (tmp_path / "map.toml").write_text(
        '[columns]\nt = "Time (ms)"\nax = "accX"\n[units]\ntime = "ms"\nacceleration = "g"\n'
        'rate = "deg/s"\ngravity = "removed"\nquaternion = "xyzw"\n'
    )
    reading = Reading.read(tmp_path / "map.toml")
    assert_log_matches(tmp_path / "log.csv", walk, IMU + ORIENTATION, reading)
    np.testing.assert_allclose(
        nir_nav.run("lif-walk", Log(tmp_path / "log.csv", reading)).position,
        nir_nav.run("lif-walk", walk).position,
        atol=1e-6,
    )


def test_missing_orientation_is_estimated_and_needs_rates_in_radians():
    walk = nir_nav.simulate_walker(60.0, seed=4)
    imu_only = replace(walk, channels={name: walk.channels[name] for name in IMU})
    assert score_track(nir_nav.run("lif-walk", imu_only), walk).ate < 2
    in_degrees = replace(
        imu_only,
        channels=imu_only.channels
        | {name: np.degrees(walk.channels[name]) for name in ANGULAR_RATE},
    )
    with pytest.raises(DataError, match="rate=deg/s"):
        nir_nav.run("lif-walk", in_degrees)


def test_magnetometer_determines_the_estimated_heading():
    walk = nir_nav.simulate_walker(20.0, seed=4)
    field = Rotation.from_quat(walk.dense(("qx", "qy", "qz", "qw"))).inv().apply([0, 20, -45])
    walk = replace(
        walk, channels=walk.channels | dict(zip(("mx", "my", "mz"), field.T, strict=True))
    )
    expected, actual = (
        nir_nav.FrontEnd(orientation=source).compute_world_motion(walk)[1]
        for source in ("device", "magnetometer")
    )
    assert np.abs(actual - expected)[250:].mean() < 0.2 * np.abs(expected).mean()


def test_ronin_sequence_is_calibrated_and_aligned_with_the_truth(walk, tmp_path):
    attitude = Rotation.from_quat(walk.dense(("qx", "qy", "qz", "qw")))
    mount = Rotation.from_rotvec([0.1, 0.2, 0.3])
    game_frame = Rotation.from_euler("z", 1.0)

    def convert_to_wxyz(rotation):
        return np.roll(rotation.as_quat(), 1, axis=-1)

    with h5py.File(tmp_path / "data.hdf5", "w") as file:
        file["synced/time"] = walk.t + 500
        file["synced/game_rv"] = convert_to_wxyz(game_frame * attitude)
        file["synced/acce"] = walk.dense(ACCELERATION) / 1.1 + 0.2
        file["synced/gyro_uncalib"] = walk.dense(ANGULAR_RATE) + 0.03
        file["pose/tango_ori"] = convert_to_wxyz(attitude * mount.inv())
        file["pose/tango_pos"] = np.pad(walk.dense(TRUTH), ((0, 0), (0, 1)))
    info = {
        "imu_init_gyro_bias": [0.03] * 3,
        "imu_acce_bias": [0.2] * 3,
        "imu_acce_scale": [1.1] * 3,
    }
    (tmp_path / "info.json").write_text(
        json.dumps(
            info | {"start_calibration": convert_to_wxyz(mount).tolist(), "start_frame": 100}
        )
    )
    trimmed = walk.part(slice(100, None))
    loaded = assert_log_matches(tmp_path, replace(trimmed, t=trimmed.t - 1), IMU + TRUTH)
    assert (
        Rotation.from_quat(loaded.dense(("qx", "qy", "qz", "qw"))) * attitude[100:].inv()
    ).magnitude().max() < 1e-6
    assert not loaded.notes
    (tmp_path / "info.json").write_text(json.dumps(info | {"grv_ori_error": 31.0}))
    archive = zip_path(tmp_path, tmp_path.with_suffix(".zip"))
    assert "31 degrees" in assert_log_matches(archive, walk, IMU).notes[0]


def test_real_ronin_sequence_has_a_plausible_path_length(data):
    track = nir_nav.run("lif-walk", data / "ronin-format/walk")
    assert 5 < np.linalg.norm(track.velocity, axis=1).sum() / 50 < 70


def test_nclt_session_is_converted_from_its_frames_and_units(drive, tmp_path):
    times_us = 1_357_000_000e6 + drive.t * 1e6
    to_forward_right_down = np.array([1, -1, -1])

    def write_sensor(name, *columns, rows=slice(None)):
        np.savetxt(tmp_path / name, np.column_stack([times_us, *columns])[rows], "%.15f", ",")

    zeros = 0 * drive.t
    fix_times, fixes = drive.select_measured(GPS)
    write_sensor(
        "ms25.csv",
        zeros,
        zeros,
        zeros,
        drive.dense(ACCELERATION) * to_forward_right_down,
        drive.dense(ANGULAR_RATE) * to_forward_right_down,
    )
    write_sensor("ms25_euler.csv", zeros, zeros, np.pi / 2 - drive.channels["yaw"])
    write_sensor("wheels.csv", drive.dense(WHEELS))
    write_sensor("groundtruth_2013-01-10.csv", drive.dense(("y", "x")), zeros, zeros, zeros, zeros)
    east, north = (np.nan_to_num(drive.channels[name]) for name in GPS)
    latitude, longitude, _ = pymap3d.enu2geodetic(east, north, 0, 42.293227, -83.709657, 0)
    write_sensor(
        "gps.csv",
        zeros + 3,
        zeros,
        *np.radians([latitude, longitude]),
        zeros,
        zeros,
        zeros,
        rows=np.isin(drive.t, fix_times),
    )
    loaded = assert_log_matches(tmp_path, drive, IMU + WHEELS + TRUTH + ("yaw",))
    np.testing.assert_allclose(loaded.select_measured(GPS)[1], fixes, atol=1e-3)
    assert nir_nav.run("l2mu-rover", tmp_path).origin == (42.293227, -83.709657)


@pytest.mark.parametrize(
    ("truth_directory", "truth_time"),
    [("state_groundtruth_estimate0", "#timestamp"), ("mocap0", "#timestamp [ns]")],
)
def test_euroc_sequence_is_read_from_its_directory_or_imu_file(
    walk, tmp_path, truth_directory, truth_time
):
    time_ns = 1_403_636_579_000_000_000 + (walk.t * 1e9).round().astype(np.int64)
    imu_columns = [f"w_RS_S_{axis} [rad s^-1]" for axis in "xyz"] + [
        f"a_RS_S_{axis} [m s^-2]" for axis in "xyz"
    ]
    for directory, time_column, names, values in (
        ("imu0", "#timestamp [ns]", imu_columns, walk.dense(ANGULAR_RATE + ACCELERATION)),
        (
            truth_directory,
            truth_time,
            [" p_RS_R_x [m]", " p_RS_R_y [m]"],
            walk.dense(TRUTH),
        ),
    ):
        (tmp_path / "mav0" / directory).mkdir(parents=True)
        pd.DataFrame(values, pd.Index(time_ns, name=time_column), names).to_csv(
            tmp_path / "mav0" / directory / "data.csv"
        )
    assert_log_matches(tmp_path, walk, IMU + TRUTH)
    assert_log_matches(tmp_path / "mav0/imu0/data.csv", walk, IMU)
    assert_log_matches(
        zip_path(tmp_path / "mav0", tmp_path / "s.zip", "s/mav0/"), walk, IMU + TRUTH
    )


@pytest.mark.parametrize("phase", [1, 2, 3])
def test_agrobot_phase_is_detected_from_the_header(walk, tmp_path, phase):
    ros_names = [f"field.linear_acceleration.{axis}_RAW" for axis in "xyz"] + [
        f"field.angular_velocity.{axis}" for axis in "xyz"
    ]
    names = {
        1: ["Ax", "Ay", "Az", "Gx", "Gy", "Gz", "X", "Z"],
        2: [*ros_names, "OptiTrackX", "OptiTrackZ"],
        3: [*(name.replace(".", "_") for name in ros_names), "X", "Y"],
    }[phase]
    unit_factors = [1 / 9.80665] * 3 + [180 / np.pi] * 3 + [1, 1] if phase == 1 else 1
    pd.DataFrame(walk.dense(IMU + TRUTH) * unit_factors, columns=names).to_csv(
        tmp_path / "log.csv", index=False
    )
    loaded = assert_log_matches(
        tmp_path / "log.csv", walk, IMU + TRUTH * (phase < 3), Reading("agrobot")
    )
    assert loaded.has_channels(TRUTH) == (phase < 3)


def test_agrobot_pixel_truth_is_scaled_and_blank_end_rows_are_dropped(walk, tmp_path):
    names = [f"field_linear_acceleration_{axis}_RAW" for axis in "xyz"]
    names += [f"field_angular_velocity_{axis}" for axis in "xyz"]
    rows = np.hstack([walk.dense(IMU), walk.dense(TRUTH) * 40])
    rows[-3:, :6] = np.nan
    pd.DataFrame(rows, columns=[*names, "X", "Y"]).to_csv(tmp_path / "log.csv", index=False)
    (tmp_path / "groundTruthScaleFactors.txt").write_text("other_log.csv 7\nlog.csv 40\n")
    expected = walk.part(slice(-3))
    loaded = assert_log_matches(tmp_path / "log.csv", expected, IMU + TRUTH, Reading("agrobot"))
    assert "Dropped 3" in loaded.notes[0]


def test_table_orientation_is_converted_from_ned(walk, tmp_path):
    attitude = convert_to_ned_frd(walk)[2] * Rotation.from_euler("x", np.pi)
    quaternions = dict(zip(ORIENTATION, attitude.as_quat(scalar_first=True).T, strict=True))
    nir_nav.write_recording(replace(walk, channels=walk.channels | quaternions), tmp_path / "a.csv")
    assert_imu_matches(read_recording(tmp_path / "a.csv", Reading(units={"world": "ned"})), walk)


@pytest.mark.parametrize("name", ["x.bag", "data.hdf5", "ms25.csv", "metadata.yaml"])
def test_corrupt_log_raises_data_error(tmp_path, name):
    (tmp_path / name).write_text("nonsense")
    with pytest.raises(DataError):
        read_recording(tmp_path / name if name.endswith("bag") else tmp_path)


def test_inspect_reports_the_parsed_log(nirnav, walk):
    nir_nav.write_recording(replace(walk, t=walk.t * 1000), "log.csv")
    assert "--unit time=ms" in nirnav("inspect", "log.csv")[1]
    status, output, _ = nirnav("inspect", "log.csv", "--unit", "time=ms", "--json", "log.json")
    assert status == 0
    assert json.loads(Path("log.json").read_text())["samples"] == 1201
    assert "12.0 s, at 100 Hz" in output
    assert "lif-walk: can run on it" in output
