"""A EuRoC or TUM-VI sequence: its directory, its `mav0`, or the IMU's `data.csv`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nir_nav.errors import DataError
from nir_nav.navigation.io import table
from nir_nav.navigation.io.log_paths import LogPath, find_path
from nir_nav.navigation.io.merging import assign_to_samples
from nir_nav.navigation.io.reading import Reading
from nir_nav.navigation.io.recording import TRUTH, Recording

IMU_READING = Reading(
    columns={"t": "timestamp [ns]"}
    | {f"g{axis}": f"w_RS_S_{axis} [rad s^-1]" for axis in "xyz"}
    | {f"a{axis}": f"a_RS_S_{axis} [m s^-2]" for axis in "xyz"},
    units={"time": "ns"},
)
TRUTH_COLUMNS = {"t": "timestamp", "x": "p_RS_R_x [m]", "y": "p_RS_R_y [m]"}


def read_recording(path: LogPath, reading: Reading, channels: Sequence[str]) -> Recording:
    root = find_path(path, "mav0") or path
    imu_path = find_path(root, "imu0/data.csv") if path.is_dir() else path
    if imu_path is None:
        raise DataError(f"{path} has no mav0/imu0/data.csv; pass a EuRoC sequence's directory")
    truth_path = find_path(root, "state_groundtruth_estimate0/data.csv", "mocap0/data.csv")
    recording = table.read_recording(imu_path, reading.merge_over(IMU_READING), channels)
    channel_values = dict(recording.channels)
    if TRUTH[0] in channels and truth_path:
        truth = table.read_columns(truth_path, TRUTH_COLUMNS, TRUTH_COLUMNS).values
        channel_values |= assign_to_samples(
            recording.t, truth["t"] * 1e-9, np.stack([truth["x"], truth["y"]], axis=1), TRUTH
        )
    return replace(recording, name=str(path), channels=channel_values)
