"""Conversions from other frame conventions. Each maps canonical column names to (samples,)."""

import math
from collections.abc import Mapping

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.navigation.io.recording import ACCELERATION, GRAVITY, ORIENTATION


def convert_ned_to_enu(values: Mapping[str, Floats]) -> dict[str, Floats]:
    """Change the orientation's world frame from north, east, down to east, north, up."""
    w, x, y, z = (values[name] * math.sqrt(0.5) for name in ORIENTATION)
    return {**values, "qw": -x - y, "qx": w + z, "qy": w - z, "qz": y - x}


def convert_frd_to_flu(values: Mapping[str, Floats]) -> dict[str, Floats]:
    """Change the device frame from forward, right, down to forward, left, up."""
    converted = dict(values)
    converted |= {name: -values[name] for name in ("ay", "az", "gy", "gz") if name in values}
    if "qw" in values:
        w, x, y, z = (values[name] for name in ORIENTATION)
        converted |= {"qw": -x, "qx": w, "qy": z, "qz": -y}
    return converted


def compute_vertical(values: Mapping[str, Floats]) -> tuple[Floats, Floats, Floats]:
    """Return the world's z axis in the device frame."""
    w, x, y, z = (values[name] for name in ORIENTATION)
    return 2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)


def add_gravity(values: Mapping[str, Floats], z_sign: int = 1) -> dict[str, Floats]:
    """Turn linear acceleration into specific force. z_sign: -1 if the world's z points down."""
    return dict(values) | {
        name: values[name] + z_sign * GRAVITY * component
        for name, component in zip(ACCELERATION, compute_vertical(values), strict=True)
        if name in values
    }


def compute_yaw(values: Mapping[str, Floats]) -> Floats:
    """Return the direction of the device's x axis in rad, anticlockwise from the world's."""
    w, x, y, z = (values[name] for name in ORIENTATION)
    return np.asarray(np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z)))
