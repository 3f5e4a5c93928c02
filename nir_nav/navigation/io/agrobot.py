"""The Agrobot data set's CSV files, which are sampled at 100 Hz and have no time column."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.errors import DataError
from nir_nav.navigation.io import table
from nir_nav.navigation.io.log_paths import LogPath, find_path, open_text
from nir_nav.navigation.io.reading import Reading
from nir_nav.navigation.io.recording import ACCELERATION, ANGULAR_RATE, TRUTH, Recording

SAMPLE_RATE_HZ = 100.0
SCALE_FILE = "groundTruthScaleFactors.txt"  # a line for each log: its name, and pixels per metre
_ROS_COLUMNS = (
    {f"a{axis}": f"field.linear_acceleration.{axis}_RAW" for axis in "xyz"}
    | {f"g{axis}": f"field.angular_velocity.{axis}" for axis in "xyz"}
    | {f"m{axis}": f"field.magnetic_field.{axis}" for axis in "xyz"}
    | {"lat": "field.latitude_GPS", "lon": "field.longitude_GPS"}
)
PHASE_READINGS = (
    Reading(
        columns={f"{sensor}{axis}": f"{sensor.upper()}{axis}" for sensor in "agm" for axis in "xyz"}
        | {"x": "X", "y": "Z"},
        units={"acceleration": "g", "rate": "deg/s"},
    ),
    Reading(columns=_ROS_COLUMNS | {"x": "OptiTrackX", "y": "OptiTrackZ"}),
    # The truth of phase 3 is in pixels, so it is read only with SCALE_FILE.
    Reading(
        columns={name: source_name.replace(".", "_") for name, source_name in _ROS_COLUMNS.items()}
    ),
)


def read_recording(path: LogPath, reading: Reading, channels: Sequence[str]) -> Recording:
    for phase_defaults in PHASE_READINGS:
        phase_reading = reading.merge_over(phase_defaults)
        source_names = {
            name: source_name
            for name, source_name in phase_reading.columns.items()
            if name in channels
        }
        try:
            parsed = table.read_columns(path, source_names, ["ax", "gx"])
        except table.HeaderError:
            continue
        values = phase_reading.convert_to_canonical(parsed.values)
        if "x" not in source_names and "x" in channels:
            values |= _read_pixel_truth(path)
        recording = Recording(
            str(path),
            np.arange(len(parsed.line_numbers)) / SAMPLE_RATE_HZ,
            values,
            lines=parsed.line_numbers,
        )
        return _trim_blank_rows(recording)
    raise DataError(
        f"{path}: the header matches none of Agrobot's three phases; omit --format, and map the "
        f"columns with --column"
    )


def _read_pixel_truth(path: LogPath) -> dict[str, Floats]:
    """Return phase 3's truth in m, if SCALE_FILE beside or above the log has its scale."""
    scale_path = find_path(path.parent, SCALE_FILE) or find_path(path.parent.parent, SCALE_FILE)
    if scale_path is None:
        return {}
    with open_text(scale_path) as file:
        scales = [
            int(word)
            for words in map(str.split, file)
            if any(word.strip(":,").rpartition("/")[2] == path.name for word in words)
            for word in words
            if word.isdecimal() and int(word)
        ]
    if len(scales) != 1:
        return {}
    pixels = table.read_columns(path, {name: name for name in TRUTH}, TRUTH).values
    return {name: values / scales[0] for name, values in pixels.items()}


def _trim_blank_rows(recording: Recording) -> Recording:
    """Drop the rows at both ends in which the IMU was not yet, or no longer, recording."""
    imu = [recording.channels.get(name, recording.t) for name in ACCELERATION + ANGULAR_RATE]
    complete_indices = np.flatnonzero(np.isfinite(imu).all(axis=0))
    if not complete_indices.size:
        return recording
    trimmed = recording.part(slice(complete_indices[0], complete_indices[-1] + 1))
    if not (dropped_count := len(recording.t) - len(trimmed.t)):
        return recording
    return replace(trimmed, notes=(f"Dropped {dropped_count} end rows with no IMU values.",))
