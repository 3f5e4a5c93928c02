"""An Xsens or Movella DOT export. The measurement mode decides which columns it has."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from nir_nav.arrays import Floats
from nir_nav.errors import DataError
from nir_nav.navigation.io import table
from nir_nav.navigation.io.log_paths import LogPath
from nir_nav.navigation.io.merging import SensorSeries, merge_sensors
from nir_nav.navigation.io.reading import Reading
from nir_nav.navigation.io.recording import GRAVITY, Recording

TIME_COLUMN = "SampleTimeFine"  # us
CLOCK_PERIOD_US = 2**32
COLUMN_GROUPS = {"Acc": "XYZ", "Gyr": "XYZ", "FreeAcc": "XYZ", "Euler": "XYZ", "Quat": "WXYZ"}


def read_recording(path: LogPath, reading: Reading, channels: Sequence[str]) -> Recording:
    names = [f"{group}_{axis}" for group, axes in COLUMN_GROUPS.items() for axis in axes]
    source_names = {name: name for name in (TIME_COLUMN, "PacketCounter", *names)}
    values = table.read_columns(path, source_names, [TIME_COLUMN]).values
    is_timed = np.isfinite(values[TIME_COLUMN])
    t = np.unwrap(values[TIME_COLUMN][is_timed], period=CLOCK_PERIOD_US) * 1e-6
    groups = {
        group: np.column_stack([values[f"{group}_{axis}"][is_timed] for axis in axes])
        for group, axes in COLUMN_GROUPS.items()
        if all(f"{group}_{axis}" in values for axis in axes)
    }
    if "Gyr" not in groups:
        raise DataError(
            f"{path} has no gyroscope columns (Gyr_X, Gyr_Y, Gyr_Z), as its measurement mode omits "
            f"them; record again in a mode with angular velocity, such as Custom Mode 5"
        )
    quaternions = _get_quaternions(groups)
    force = groups.get("Acc")
    notes = []
    if force is None and "FreeAcc" in groups and quaternions is not None:
        force = _convert_free_acceleration(groups["FreeAcc"], quaternions)
        notes.append("Converted FreeAcc to the sensor's frame, and added gravity.")
    return merge_sensors(
        str(path),
        reading,
        # The first packet of a recording has zeros.
        accelerometer=None if force is None else SensorSeries(t, force).select_rows(force.any(1)),
        gyroscope=SensorSeries(t, np.radians(groups["Gyr"])),
        orientation=None if quaternions is None else SensorSeries(t, quaternions),
        notes=notes,
    )


def _get_quaternions(groups: Mapping[str, Floats]) -> Floats | None:
    if "Quat" in groups or "Euler" not in groups:
        return groups.get("Quat")
    is_finite = np.isfinite(groups["Euler"]).all(axis=1, keepdims=True)
    attitude = Rotation.from_euler("xyz", np.where(is_finite, groups["Euler"], 0), degrees=True)
    return np.where(is_finite, attitude.as_quat(scalar_first=True), np.nan)


def _convert_free_acceleration(free_acceleration: Floats, quaternions: Floats) -> Floats:
    """Return the specific force in the sensor frame. free_acceleration: in the earth frame."""
    is_valid = np.isfinite(quaternions).all(axis=1) & quaternions.any(axis=1)
    attitude = Rotation.from_quat(np.where(is_valid[:, None], quaternions, 1), scalar_first=True)
    force = attitude.apply(np.add(free_acceleration, [0, 0, GRAVITY]), inverse=True)
    return np.where(is_valid[:, None], force, np.nan)
