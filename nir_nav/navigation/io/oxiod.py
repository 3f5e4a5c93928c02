"""A raw OxIOD sequence: `imuN.csv` from an iPhone, and `viN.csv` from Vicon beside it."""

import glob
from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from nir_nav.navigation.io.log_paths import LogPath, find_path
from nir_nav.navigation.io.merging import SensorSeries, merge_sensors
from nir_nav.navigation.io.reading import Reading
from nir_nav.navigation.io.recording import GRAVITY, TRUTH, Recording
from nir_nav.navigation.io.table import read_headerless_table

IMU_COLUMN_COUNT = 16
VICON_COLUMN_COUNT = 4  # Unix ns, a counter, x, y; the others are not read


def read_recording(path: LogPath, reading: Reading, channels: Sequence[str]) -> Recording:
    rows = read_headerless_table(path, IMU_COLUMN_COUNT)
    rows = rows[np.isfinite(rows[:, :4]).all(axis=1)]
    t = rows[:, 0]
    angles, angular_rate, gravity, user_acceleration, magnetic = np.hsplit(rows[:, 1:], 5)
    # The columns are roll, pitch, yaw. Core Motion applies yaw, then pitch about x, then roll.
    attitude = Rotation.from_euler("ZXY", angles[:, ::-1])
    truth = _read_truth(path) if TRUTH[0] in channels else None
    return merge_sensors(
        str(path),
        reading,
        accelerometer=SensorSeries(t, -(gravity + user_acceleration) * GRAVITY),
        gyroscope=SensorSeries(t, angular_rate),
        orientation=SensorSeries(t, attitude.as_quat(scalar_first=True)),
        magnetometer=SensorSeries(t, magnetic),
        truth=truth,
        notes=["The truth is in Vicon's own frame, so score it with --align."] if truth else [],
    )


def _read_truth(imu_path: LogPath) -> SensorSeries | None:
    suffix = glob.escape(imu_path.name.lower().removeprefix("imu"))
    if (path := find_path(imu_path.parent, f"vi{suffix}")) is None:
        return None
    rows = read_headerless_table(path, VICON_COLUMN_COUNT)
    return SensorSeries(rows[:, 0] * 1e-9, rows[:, 2:])
