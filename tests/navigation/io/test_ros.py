"""ROS 1 and ROS 2 bags, written by rosbags."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pymap3d
import pytest
from log_exports import (
    assert_imu_matches,
    assert_log_matches,
    convert_to_ned_frd,
    get_attitude,
    zip_path,
)
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from nir_nav import Reading, read_recording
from nir_nav.errors import DataError
from nir_nav.navigation.io.recording import (
    ACCELERATION,
    ANGULAR_RATE,
    GPS,
    ORIENTATION,
    TRUTH,
    WHEELS,
)

IMU = ACCELERATION + ANGULAR_RATE


def write_bag(path, drive, imu_topics=("/imu",), frame_id="", rate_variance=0.0):
    is_ros1 = path.suffix == ".bag"
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.LATEST)
    serialize_message = store.serialize_ros1 if is_ros1 else store.serialize_cdr

    def create_message(type_name, *values):
        return store.types["{}/msg/{}".format(*type_name.split("/"))](*values)

    def create_vector(*values):
        return create_message("geometry_msgs/Vector3", *values)

    with rosbag1.Writer(path) if is_ros1 else rosbag2.Writer(path, version=8) as bag:
        message_types = dict.fromkeys(imu_topics, "sensor_msgs/msg/Imu") | {
            "/fix": "sensor_msgs/msg/NavSatFix",
            "/odom": "nav_msgs/msg/Odometry",
        }
        connections = {
            topic: bag.add_connection(topic, message_type, typestore=store)
            for topic, message_type in message_types.items()
        }
        for t, row in zip(drive.t, pd.DataFrame(drive.channels).itertuples(), strict=True):
            time_ns = round((1000 + t) * 1e9)
            header = create_message(
                "std_msgs/Header",
                *[0] * is_ros1,
                create_message("builtin_interfaces/Time", *divmod(time_ns, 10**9)),
                frame_id,
            )
            orientation = create_message("geometry_msgs/Quaternion", row.qx, row.qy, row.qz, row.qw)
            covariance = np.zeros(9)
            imu = create_message(
                "sensor_msgs/Imu",
                header,
                orientation,
                covariance,
                create_vector(row.gx, row.gy, row.gz),
                covariance + rate_variance,
                create_vector(row.ax, row.ay, row.az),
                covariance,
            )
            pose = create_message(
                "geometry_msgs/Pose",
                create_message("geometry_msgs/Point", row.x, row.y, 0.0),
                orientation,
            )
            speed = (row.wheel_left + row.wheel_right) / 2
            yaw_rate = (row.wheel_right - row.wheel_left) / 0.5
            twist = create_message(
                "geometry_msgs/TwistWithCovariance",
                create_message(
                    "geometry_msgs/Twist", create_vector(speed, 0, 0), create_vector(0, 0, yaw_rate)
                ),
                np.zeros(36),
            )
            latitude, longitude, _ = pymap3d.enu2geodetic(
                *np.nan_to_num([row.gps_x, row.gps_y]), 0, 48.0, 11.0, 0
            )
            status = create_message("sensor_msgs/NavSatStatus", -1 if np.isnan(row.gps_x) else 0, 1)
            messages = dict.fromkeys(imu_topics, imu) | {
                "/fix": create_message(
                    "sensor_msgs/NavSatFix",
                    header,
                    status,
                    latitude,
                    longitude,
                    0.0,
                    np.diag([9.0, 16, 99]).ravel(),
                    2,
                ),
                "/odom": create_message(
                    "nav_msgs/Odometry",
                    header,
                    "",
                    create_message("geometry_msgs/PoseWithCovariance", pose, np.zeros(36)),
                    twist,
                ),
            }
            for topic, message in messages.items():
                bag.write(
                    connections[topic],
                    time_ns + 5_000_000,
                    serialize_message(message, message_types[topic]),
                )


@pytest.mark.parametrize("name", ["ros1.bag", "ros2"])
def test_ros_bag_is_read_with_truth_only_if_mapped(drive, tmp_path, name):
    write_bag(tmp_path / name, drive)
    loaded = assert_log_matches(tmp_path / name, drive, IMU + ORIENTATION + WHEELS)
    assert not loaded.has_channels(TRUTH)
    assert len(loaded.select_measured(("lat", "lon"))[0]) == 21
    assert loaded.select_measured(("gps_accuracy",))[1].ravel().tolist() == [5.0] * 21
    archive = zip_path(tmp_path / name, tmp_path / "bag.zip", "top/")
    assert_log_matches(archive, drive, IMU + WHEELS)
    assert_log_matches(tmp_path / name, drive, TRUTH, Reading(columns={"truth": "/odom"}))


def write_walk_bag(path, walk, changes, **options):
    """changes: replaces the values of groups of channels."""
    channels = dict.fromkeys(WHEELS, 0 * walk.t) | dict.fromkeys(GPS, np.nan * walk.t)
    channels |= walk.channels
    for names, values in changes.items():
        channels |= zip(names, values.T, strict=True)
    write_bag(path, replace(walk, channels=channels), **options)
    return path


def test_ned_bag_is_converted_if_marked_and_otherwise_refused_with_both_remedies(walk, tmp_path):
    walk = walk.part(slice(300))
    force, rate, attitude = convert_to_ned_frd(walk)
    changes = {
        ACCELERATION: force,
        ANGULAR_RATE: rate,
        ORIENTATION: attitude.as_quat(scalar_first=True),
    }

    def assert_world_motion_matches(loaded):
        for names in (ACCELERATION, ANGULAR_RATE):
            actual, expected = (get_attitude(log).apply(log.dense(names)) for log in (loaded, walk))
            np.testing.assert_allclose(actual, expected, atol=1e-6)

    marked = read_recording(write_walk_bag(tmp_path / "a.bag", walk, changes, frame_id="imu_ned"))
    assert_world_motion_matches(marked)
    assert "north, east, down" in marked.notes[0]
    unmarked = write_walk_bag(tmp_path / "b.bag", walk, changes)
    inverted = write_walk_bag(tmp_path / "c.bag", walk, {ACCELERATION: -walk.dense(ACCELERATION)})
    for path, units in ((unmarked, {"world": "ned"}), (inverted, {"acceleration": "-m/s2"})):
        with pytest.raises(DataError, match=r"--unit world=ned.*--unit acceleration=-m/s2"):
            read_recording(path)
        assert_world_motion_matches(read_recording(path, Reading(units=units)))


def test_bag_quaternion_with_w_first_is_reordered(walk, tmp_path):
    walk = walk.part(slice(500))
    changes = {("qx", "qy", "qz", "qw"): walk.dense(ORIENTATION)}
    path = write_walk_bag(tmp_path / "a.bag", walk, changes)
    detected = read_recording(path)
    assert_imu_matches(detected, walk)
    assert "reordered" in detected.notes[0]
    assert_imu_matches(read_recording(path, Reading(units={"quaternion": "wxyz"})), walk)
    columns = dict(zip(ORIENTATION, "xyzw", strict=True))
    assert_imu_matches(read_recording(path, Reading(columns=columns)), walk)
    with pytest.raises(DataError, match="each of x, y, z, w once"):
        read_recording(path, Reading(columns={"qw": "x"}))


def test_bag_field_marked_as_absent_is_not_read(walk, tmp_path):
    path = write_walk_bag(tmp_path / "a.bag", walk.part(slice(20)), {}, rate_variance=-1.0)
    with pytest.raises(DataError, match="no gyroscope"):
        read_recording(path)


def test_bag_with_two_imu_topics_requires_a_selection(drive, tmp_path):
    write_bag(tmp_path / "two.bag", drive, ("/left", "/right"))
    with pytest.raises(DataError, match="--column imu=TOPIC"):
        read_recording(tmp_path / "two.bag")
    assert_log_matches(tmp_path / "two.bag", drive, IMU, Reading(columns={"imu": "/right"}))
