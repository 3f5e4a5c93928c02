"""A raw session of the NCLT data set: a directory of CSV files without headers.

NCLT's body frame is forward, right, down, and its world frame is north, east, down.
"""

from collections.abc import Sequence

import numpy as np
import pymap3d

from nir_nav.arrays import Floats
from nir_nav.errors import DataError
from nir_nav.navigation.io import recording as columns
from nir_nav.navigation.io.log_paths import LogPath, find_path
from nir_nav.navigation.io.merging import assign_to_samples, resample_zero_order_hold
from nir_nav.navigation.io.reading import Reading
from nir_nav.navigation.io.recording import Recording
from nir_nav.navigation.io.table import read_headerless_table

ORIGIN = (42.293227, -83.709657)  # latitude and longitude, degrees
TO_FORWARD_LEFT_UP = np.array([1, -1, -1] * 3)
MICROTESLA_PER_GAUSS = 100.0
MIN_FIX_MODE = 2  # below it the receiver has no position


def read_recording(path: LogPath, reading: Reading, channels: Sequence[str]) -> Recording:
    def read_sensor(file_pattern: str, value_count: int) -> tuple[Floats, Floats]:
        """Return the times in s and the values (rows, value_count); no rows without the file."""
        file = find_path(path, file_pattern)
        column_count = value_count + 1
        table = read_headerless_table(file, column_count) if file else np.zeros((0, column_count))
        return table[:, 0] * 1e-6, table[:, 1:]

    t, imu = read_sensor("ms25.csv", 9)
    if len(t) < 2:
        raise DataError(
            f"{path} is not an NCLT session: ms25.csv is missing or has fewer than 2 samples"
        )
    imu = imu * TO_FORWARD_LEFT_UP * np.repeat([MICROTESLA_PER_GAUSS, 1, 1], 3)
    values = dict(
        zip(columns.MAGNETIC + columns.ACCELERATION + columns.ANGULAR_RATE, imu.T, strict=True)
    )
    times, euler_angles = read_sensor("ms25_euler.csv", 3)
    values |= resample_zero_order_hold(t, times, np.pi / 2 - euler_angles[:, 2:], columns.YAW)
    values |= resample_zero_order_hold(t, *read_sensor("wheels.csv", 2), columns.WHEELS)
    times, heading = read_sensor("kvh.csv", 1)
    values |= resample_zero_order_hold(t, times, -heading, columns.GYRO_YAW)
    required = [values[name] for name in columns.YAW + columns.WHEELS if name in values]
    complete_indices = np.flatnonzero(np.isfinite([t, *required]).all(axis=0))
    times, gps = read_sensor("gps.csv", 4)  # fix mode, satellite count, latitude, longitude
    has_fix = gps[:, 0] >= MIN_FIX_MODE
    east, north, _ = pymap3d.geodetic2enu(*np.degrees(gps[has_fix, 2:4]).T, 0, *ORIGIN, 0)
    values |= assign_to_samples(t, times[has_fix], np.stack([east, north], axis=1), columns.GPS)
    if columns.TRUTH[0] in channels:
        times, truth = read_sensor("groundtruth*.csv", 2)
        values |= assign_to_samples(t, times, truth[:, ::-1], columns.TRUTH)
    if not complete_indices.size:
        raise DataError(
            f"{path}: the time ranges of ms25.csv, ms25_euler.csv and wheels.csv do not overlap; "
            f"use the files of a single session"
        )
    recording = Recording(str(path), t, values, origin=ORIGIN)
    return recording.part(slice(complete_indices[0], complete_indices[-1] + 1))
