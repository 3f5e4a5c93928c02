"""ROS 1 and ROS 2 bags: Imu, NavSatFix and Odometry messages, ordered by header timestamp."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

from nir_nav.errors import DataError, summarize_exception
from nir_nav.navigation.io import recording as columns
from nir_nav.navigation.io import ros_orientation
from nir_nav.navigation.io.conventions import add_gravity, compute_yaw
from nir_nav.navigation.io.log_paths import LogPath, list_children, open_binary
from nir_nav.navigation.io.merging import SensorSeries, merge_sensors, resample_zero_order_hold
from nir_nav.navigation.io.reading import Reading
from nir_nav.navigation.io.recording import Recording

WHEEL_BASE = 0.5  # m; converts Odometry's speed and yaw rate to two wheel speeds
STORAGE_SUFFIXES = (".bag", ".db3", ".mcap")
IMU_QUANTITIES = ("acceleration", "rate")
ABSENT = -1  # as the first element of a covariance, it marks the field as not measured

type MessageDecoder = Callable[[Any], tuple[float, ...]]


class TopicRole(NamedTuple):
    message_type: str
    decode_message: MessageDecoder


def _decode_imu(message: Any) -> tuple[float, ...]:
    """Return the specific force, the angular rate, and the quaternion's fields x, y, z, w."""
    q = message.orientation
    return (
        *_decode_vector(message.linear_acceleration, message.linear_acceleration_covariance[0]),
        *_decode_vector(message.angular_velocity, message.angular_velocity_covariance[0]),
        *((q.x, q.y, q.z, q.w) if message.orientation_covariance[0] != ABSENT else (0, 0, 0, 0)),
    )


def _decode_vector(vector: Any, first_variance: float) -> tuple[float, ...]:
    return (vector.x, vector.y, vector.z) if first_variance != ABSENT else (np.nan,) * 3


def _decode_fix(message: Any) -> tuple[float, ...]:
    """The accuracy is the horizontal RMS error, which is close to the radius that phones state."""
    if message.status.status < 0:
        return (np.nan,) * 3
    variance = message.position_covariance[0] + message.position_covariance[4]
    is_stated = message.position_covariance_type != 0 and variance > 0
    return message.latitude, message.longitude, math.sqrt(variance) if is_stated else np.nan


def _decode_wheel_speeds(message: Any) -> tuple[float, ...]:
    twist = message.twist.twist
    return tuple(twist.linear.x + sign * twist.angular.z * WHEEL_BASE / 2 for sign in (-1, 1))


def _decode_position(message: Any) -> tuple[float, ...]:
    return message.pose.pose.position.x, message.pose.pose.position.y


ROLES = {
    "imu": TopicRole("sensor_msgs/msg/Imu", _decode_imu),
    "fix": TopicRole("sensor_msgs/msg/NavSatFix", _decode_fix),
    "odometry": TopicRole("nav_msgs/msg/Odometry", _decode_wheel_speeds),
    "truth": TopicRole("nav_msgs/msg/Odometry", _decode_position),  # only if mapped explicitly
}


def read_recording(path: LogPath, reading: Reading, channels: Sequence[str]) -> Recording:
    try:
        with (
            _provide_storage(path) as storage_paths,
            AnyReader(storage_paths, default_typestore=get_typestore(Stores.LATEST)) as bag,
        ):
            topics = _select_topics(path, bag, reading)
            frame_id = _read_frame_id(bag, topics["imu"])
            tables = {
                role: _read_topic(bag, topic, ROLES[role].decode_message)
                for role, topic in topics.items()
            }
    except DataError:
        raise
    except Exception as error:  # each storage plugin raises different exception types
        raise DataError(
            f"{path} is not a readable ROS bag ({summarize_exception(error)})"
        ) from error
    recording = _merge_topics(str(path), reading, tables)
    is_gravity_removed = reading.units.get("gravity") == "removed"
    if not recording.has_channels(columns.ORIENTATION):
        if is_gravity_removed:
            raise DataError(f"{path} has no orientation, which `gravity=removed` needs")
        return recording
    if "quaternion" not in reading.units and reading.columns.keys().isdisjoint(columns.ORIENTATION):
        recording = ros_orientation.repair_field_order(recording)
    if is_gravity_removed:
        z_sign = -1 if ros_orientation.get_world_frame(reading, frame_id) == "ned" else 1
        recording = replace(recording, channels=add_gravity(recording.channels, z_sign))
    recording = ros_orientation.convert_world_frame(recording, reading, frame_id)
    yaw = compute_yaw(recording.channels)
    return replace(recording, channels={**recording.channels, "yaw": yaw})


def _merge_topics(name: str, reading: Reading, tables: dict[str, SensorSeries]) -> Recording:
    """Apply the units of `reading` to the Imu's vectors, but none of its conventions."""
    t, imu = tables["imu"]
    force, angular_rate, fields = np.hsplit(imu, [3, 6])
    quaternions = fields[:, ros_orientation.select_quaternion_fields(reading)]
    units = {key: unit for key, unit in reading.units.items() if key in IMU_QUANTITIES}
    recording = merge_sensors(
        name,
        Reading(units=units),
        accelerometer=SensorSeries(t, force),
        gyroscope=SensorSeries(t, angular_rate),
        orientation=SensorSeries(t, quaternions) if quaternions.any() else None,
        fixes=tables.get("fix"),
        truth=tables.get("truth"),
    )
    if "odometry" not in tables:
        return recording
    wheels = resample_zero_order_hold(recording.t, *tables["odometry"], columns.WHEELS)
    return replace(recording, channels={**recording.channels, **wheels})


@contextmanager
def _provide_storage(path: LogPath) -> Iterator[list[Path]]:
    """rosbags reads only real files, so archive members are copied under generated names."""
    if isinstance(path, Path):
        yield [path]
        return
    members = list_children(path) if path.is_dir() else [path]
    with tempfile.TemporaryDirectory(prefix="nirnav-bag-") as directory:
        copies = []
        for index, member in enumerate(members):
            if member.suffix.lower() in STORAGE_SUFFIXES:
                copies.append(Path(directory, f"{index}{member.suffix.lower()}"))
                with open_binary(member) as source, copies[-1].open("wb") as destination:
                    shutil.copyfileobj(source, destination)
        if not copies:
            raise DataError(f"{path} has no uncompressed bag; unpack it and pass the directory")
        yield copies


def _read_frame_id(bag: AnyReader, topic: str) -> str:
    connections = [connection for connection in bag.connections if connection.topic == topic]
    for connection, _, serialized in bag.messages(connections):
        message: Any = bag.deserialize(serialized, connection.msgtype)
        return str(message.header.frame_id)
    return ""


def _select_topics(path: LogPath, bag: AnyReader, reading: Reading) -> dict[str, str]:
    """Return each role's topic: the mapped one, or else the only one of its message type."""
    selected = {}
    for role, (message_type, _) in ROLES.items():
        topics = sorted(
            {
                connection.topic
                for connection in bag.connections
                if connection.msgtype == message_type and connection.msgcount
            }
        )
        if role in reading.columns:
            if reading.columns[role] not in topics:
                raise DataError(
                    f"{path} has no {message_type} topic {reading.columns[role]!r}; it has {topics}"
                )
            selected[role] = reading.columns[role]
        elif role != "truth" and (
            candidates := [topic for topic in topics if topic != reading.columns.get("truth")]
        ):
            if len(candidates) > 1:
                raise DataError(
                    f"{path} has several {message_type} topics, {candidates}; select one with "
                    f"--column {role}=TOPIC"
                )
            selected[role] = candidates[0]
    if "imu" not in selected:
        raise DataError(f"{path} has no sensor_msgs/Imu messages")
    return selected


def _read_topic(bag: AnyReader, topic: str, decode_message: MessageDecoder) -> SensorSeries:
    """Return the sorted times in s, and the decoded values (messages, values)."""
    connections = [connection for connection in bag.connections if connection.topic == topic]
    rows = []
    for connection, receive_time_ns, serialized in bag.messages(connections):
        message: Any = bag.deserialize(serialized, connection.msgtype)
        timestamp = message.header.stamp.sec + message.header.stamp.nanosec * 1e-9
        rows.append((timestamp or receive_time_ns * 1e-9, *decode_message(message)))
    table = np.array(sorted(rows, key=lambda row: row[0]))
    return SensorSeries.from_table(table)
