"""The conventions of a bag's quaternion: the order of its fields, and its world frame."""

from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from nir_nav.arrays import Floats
from nir_nav.errors import DataError
from nir_nav.navigation.io import conventions
from nir_nav.navigation.io.reading import Reading
from nir_nav.navigation.io.recording import ACCELERATION, ANGULAR_RATE, ORIENTATION, Recording

FIELD_ORDER = "xyzw"  # of geometry_msgs/Quaternion
MIN_VERTICAL_COSINE = 0.8  # between the specific force and an axis that counts as vertical
MAX_RESIDUAL_RATIO = 0.5  # of the gyroscope residuals of the reordered and the stated quaternion
COMPARISON_WINDOW_S = 0.1


def select_quaternion_fields(reading: Reading) -> list[int]:
    """Return the index in FIELD_ORDER of the field that holds each of w, x, y and z."""
    order = reading.units.get("quaternion", FIELD_ORDER)
    fields = [
        reading.columns.get(name, FIELD_ORDER[order.index(name[1])]).removeprefix("orientation.")
        for name in ORIENTATION
    ]
    if sorted(fields) != sorted(FIELD_ORDER):
        raise DataError(
            f"qw, qx, qy, qz are mapped to the fields {', '.join(fields)}, but a bag needs each of "
            f"x, y, z, w once; if the driver wrote w first, pass only --unit quaternion=wxyz"
        )
    return [FIELD_ORDER.index(field) for field in fields]


def repair_field_order(recording: Recording) -> Recording:
    """Reorder a quaternion that was written w first, if gravity and the gyroscope both show it."""
    stated = recording.dense(ORIENTATION)
    reordered_channels = dict(zip(ORIENTATION, np.roll(stated, -1, axis=1).T, strict=True))
    note = "The driver wrote the quaternion's w into the field x; its components were reordered."
    reordered = replace(
        recording,
        channels={**recording.channels, **reordered_channels},
        notes=(*recording.notes, note),
    )
    is_reordered_better = abs(
        _compute_vertical_cosine(reordered)
    ) > MIN_VERTICAL_COSINE and _compute_residual(
        reordered
    ) < MAX_RESIDUAL_RATIO * _compute_residual(recording)
    return reordered if is_reordered_better else recording


def get_world_frame(reading: Reading, frame_id: str) -> str:
    """REP 145 marks north, east, down by a `frame_id` that ends in `_ned`."""
    return reading.units.get("world", "ned" if frame_id.lower().endswith("_ned") else "enu")


def convert_world_frame(recording: Recording, reading: Reading, frame_id: str) -> Recording:
    """Return the recording in east, north, up."""
    world = get_world_frame(reading, frame_id)
    upward_cosine = _compute_vertical_cosine(recording) * (-1 if world == "ned" else 1)
    if upward_cosine < -MIN_VERTICAL_COSINE and "world" not in reading.units:
        # The two causes give mirror images of the track, and the IMU cannot tell them apart.
        other_world = "enu" if world == "ned" else "ned"
        raise DataError(
            f"{recording.name}: gravity has the wrong sign for the {world.upper()} world that "
            f"frame_id {frame_id[:40]!r} implies; if the orientation's world is "
            f"{other_world.upper()}, pass --unit world={other_world}; if the accelerometer reads "
            f"negative along the axis that points up, --unit acceleration=-m/s2"
        )
    if world == "enu":
        return recording
    values = conventions.convert_ned_to_enu(recording.channels)
    if np.median(values["az"]) < 0:  # the rover models expect z up
        values = conventions.convert_frd_to_flu(values)
    note = "Converted the orientation from north, east, down to east, north, up."
    return replace(recording, channels=values, notes=(*recording.notes, note))


def _compute_vertical_cosine(recording: Recording) -> float:
    """Return the median cosine between the specific force and the orientation's world z axis."""
    force = recording.dense(ACCELERATION)
    vertical = np.column_stack(conventions.compute_vertical(recording.channels))
    norms = np.maximum(np.linalg.norm(force, axis=1), 1e-9)
    return float(np.median(np.sum(force * vertical, axis=1) / norms))


def _compute_residual(recording: Recording) -> float:
    """Return the mean angle in rad between the gyroscope's and the orientation's increments."""
    t = recording.t
    indices = np.flatnonzero(np.diff((t - t[0]) // COMPARISON_WINDOW_S, prepend=-1))
    quaternions = recording.dense(ORIENTATION)[indices]
    if len(indices) < 2 or not quaternions.any(axis=1).all():
        return np.nan
    rate = recording.dense(ANGULAR_RATE)
    angles: Floats = np.zeros_like(rate)
    angles[1:] = np.cumsum(0.5 * (rate[1:] + rate[:-1]) * np.diff(t)[:, None], axis=0)
    attitude = Rotation.from_quat(quaternions, scalar_first=True)
    increments = (attitude[:-1].inv() * attitude[1:]).as_rotvec()
    return float(np.linalg.norm(increments - np.diff(angles[indices], axis=0), axis=1).mean())
