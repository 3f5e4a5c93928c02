"""A PX4 ULog. Its body frame is forward, right, down, and its world frame is north, east, down."""

import io
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace

import numpy as np
from pyulog import ULog

from nir_nav.arrays import Array
from nir_nav.errors import DataError, summarize_exception
from nir_nav.navigation.io.conventions import compute_yaw, convert_frd_to_flu, convert_ned_to_enu
from nir_nav.navigation.io.log_paths import LogPath, open_binary
from nir_nav.navigation.io.merging import SensorSeries, merge_sensors
from nir_nav.navigation.io.reading import Reading
from nir_nav.navigation.io.recording import ORIENTATION, Recording

TOPICS = ("sensor_combined", "vehicle_attitude", "vehicle_gps_position")
MIN_FIX_TYPE = 2  # below it the receiver has no position

type Topic = Mapping[str, Array]  # by field name


def read_recording(path: LogPath, reading: Reading, channels: Sequence[str]) -> Recording:
    topics, is_corrupt = _read_topics(path)
    if "sensor_combined" not in topics:
        raise DataError(
            f"{path} has no sensor_combined messages, which hold the accelerometer and gyroscope; "
            f"record again with the default set in SDLOG_PROFILE"
        )
    imu, attitude, gps = map(topics.get, TOPICS)
    try:
        recording = merge_sensors(
            str(path),
            reading,
            accelerometer=_read_vector(imu, "accelerometer_m_s2", 3),
            gyroscope=_read_vector(imu, "gyro_rad", 3),
            orientation=_read_vector(attitude, "q", 4),
            fixes=_read_fixes(gps) if gps else None,
            notes=["Skipped corrupt messages in the ULog."] if is_corrupt else [],
        )
    except KeyError as error:
        raise DataError(
            f"{path} lacks the field {error} of PX4's messages; export its sensors as a table"
        ) from error
    values = convert_frd_to_flu(recording.channels)
    if recording.has_channels(ORIENTATION):
        values = convert_ned_to_enu(values)
        values["yaw"] = compute_yaw(values)
    return replace(recording, channels=values)


def _read_topics(path: LogPath) -> tuple[dict[str, Topic], bool]:
    """Return the first instance of each of TOPICS, and whether the file has corrupt messages."""
    with open_binary(path) as file:
        content = io.BytesIO(file.read())  # pyulog seeks, which is slow in a compressed member
    try:
        with redirect_stdout(io.StringIO()):  # pyulog prints its warnings
            log = ULog(content, list(TOPICS))
    except Exception as error:  # pyulog raises many exception types for a corrupt file
        raise DataError(
            f"{path} is not a readable ULog ({summarize_exception(error)}); download it again"
        ) from error
    instances = sorted(log.data_list, key=lambda topic: topic.multi_id, reverse=True)
    return {topic.name: topic.data for topic in instances}, bool(log.file_corruption)


def _read_vector(topic: Topic | None, field: str, size: int) -> SensorSeries | None:
    if topic is None:
        return None
    values = np.stack([topic[f"{field}[{index}]"] for index in range(size)], 1, dtype=np.float64)
    return SensorSeries(topic["timestamp"] * 1e-6, values)


def _read_fixes(topic: Topic) -> SensorSeries:
    if "latitude_deg" in topic:
        position = [topic["latitude_deg"], topic["longitude_deg"]]
    else:
        position = [topic["lat"] * 1e-7, topic["lon"] * 1e-7]
    fixes = SensorSeries(topic["timestamp"] * 1e-6, np.column_stack([*position, topic["eph"]]))
    return fixes.select_rows(topic["fix_type"] >= MIN_FIX_TYPE)
