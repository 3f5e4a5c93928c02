"""A RoNIN sequence: a directory with `data.hdf5` and `info.json`."""

import io
import json
from collections.abc import Sequence

import h5py
import numpy as np
from scipy.spatial.transform import Rotation

from nir_nav.arrays import Floats
from nir_nav.errors import DataError, summarize_exception
from nir_nav.navigation.io import recording as columns
from nir_nav.navigation.io.log_paths import LogPath, find_path, open_binary, open_text
from nir_nav.navigation.io.reading import Reading
from nir_nav.navigation.io.recording import Recording

MAX_ORIENTATION_ERROR = 20.0  # degrees; from here RoNIN's training selects another orientation


def read_recording(path: LogPath, reading: Reading, channels: Sequence[str]) -> Recording:
    """Calibrate as RoNIN's loader does. With truth, the orientation is in the truth's frame."""
    info_path = find_path(path, "info.json")
    data_path = find_path(path, "data.hdf5")
    try:
        if info_path is None or data_path is None:
            raise FileNotFoundError("a file is missing")
        with open_text(info_path) as info_file:
            info = json.load(info_file)
        with open_binary(data_path) as data_file:
            content = io.BytesIO(data_file.read())  # seeking in a compressed member is slow
        with h5py.File(content, "r") as file:
            synced = {
                key: file["synced"][key][()]
                for key in ("time", "gyro_uncalib", "acce", "game_rv", "magnet")
                if key in file["synced"]
            }
            pose = {key: values[()] for key, values in file.get("pose", {}).items()}
        force = (synced["acce"] - info.get("imu_acce_bias", 0.0)) * info.get("imu_acce_scale", 1.0)
        attitude = _create_rotation(synced["game_rv"])
        if "tango_ori" in pose and "start_calibration" in info:
            calibration = _create_rotation(info["start_calibration"])
            initial_attitude = _create_rotation(pose["tango_ori"][0]) * calibration
            attitude = initial_attitude * attitude[0].inv() * attitude
        channel_groups = {
            columns.ACCELERATION: force,
            columns.ANGULAR_RATE: synced["gyro_uncalib"] - info["imu_init_gyro_bias"],
            columns.ORIENTATION: np.roll(attitude.as_quat(), 1, axis=1),
            columns.MAGNETIC: synced.get("magnet"),
            columns.TRUTH: pose.get("tango_pos"),
        }
        channel_values = {
            name: values[:, axis]
            for names, values in channel_groups.items()
            if values is not None
            for axis, name in enumerate(names)
        }
        notes: tuple[str, ...] = ()
        if (drift := info.get("grv_ori_error", 0.0)) >= MAX_ORIENTATION_ERROR:
            notes = (f"By info.json, the log's orientation is {drift:.0f} degrees off at its end.",)
        recording = Recording(str(path), synced["time"], channel_values, notes=notes)
        return recording.part(slice(info.get("start_frame", 0), None))
    except (OSError, KeyError, ValueError, TypeError, IndexError, AttributeError) as error:
        raise DataError(
            f"{path} is not a complete RoNIN directory with data.hdf5 and info.json "
            f"({summarize_exception(error)})"
        ) from error


def _create_rotation(wxyz_quaternions: Floats) -> Rotation:
    return Rotation.from_quat(np.roll(wxyz_quaternions, -1, axis=-1))
