"""A Sensor Logger export: a CSV file for each sensor, or one JSON array of rows."""

import csv
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.errors import DataError, summarize_exception
from nir_nav.navigation.io import table
from nir_nav.navigation.io.log_paths import LogPath, find_path, open_text, read_head
from nir_nav.navigation.io.merging import SensorSeries, add_series, merge_sensors
from nir_nav.navigation.io.reading import Reading
from nir_nav.navigation.io.recording import GRAVITY, ORIENTATION, Recording

TIME_COLUMN = "seconds_elapsed"
AXES = ("x", "y", "z")
FIX_COLUMNS = ("latitude", "longitude", "horizontalAccuracy")


class _Export(Protocol):
    def read_metadata(self) -> dict[str, str]:
        """Return the metadata row, with keys and values in lower case."""

    def read_table(self, sensor: str, names: Sequence[str]) -> Floats | None:
        """Return (rows, len(names)), or None if the sensor has no rows."""


def read_recording(path: LogPath, reading: Reading, channels: Sequence[str]) -> Recording:
    export: _Export = _CsvExport(path) if path.is_dir() else _JsonExport(path)
    metadata = export.read_metadata()
    is_ios = metadata.get("platform") == "ios"
    is_standardised = metadata.get("standardisation") == "true"
    is_convention_known = metadata.get("platform") == "android" or (
        is_ios and metadata.get("standardisation", "false") in ("true", "false")
    )
    notes = []
    accelerometer = _read_motion(export, "TotalAcceleration")
    if accelerometer is None and (accelerometer := _read_force(export, is_ios, is_standardised)):
        if not is_convention_known and "acceleration" not in reading.units:
            raise DataError(
                f"{path} has no Metadata with a known platform and standardisation, which decide "
                f"the accelerometer's sign; pass --unit acceleration=-m/s2 for an iPhone with "
                f"standardisation off, or else --unit acceleration=m/s2"
            )
        if is_convention_known and is_ios and not is_standardised:
            accelerometer = SensorSeries(accelerometer.t, -accelerometer.values)
            notes.append("Converted the acceleration from iOS's sign convention.")
    orientation = _read_motion(export, "Orientation", ORIENTATION)
    if orientation and is_ios and is_standardised:
        orientation = None
        notes.append(
            "The log's orientation is not used, as its convention in a standardised iOS export "
            "depends on the app's version."
        )
    fixes = export.read_table("Location", (TIME_COLUMN, *FIX_COLUMNS))
    return merge_sensors(
        str(path),
        reading,
        accelerometer=accelerometer,
        gyroscope=_read_motion(export, "Gyroscope")
        or _read_motion(export, "GyroscopeUncalibrated"),
        orientation=orientation,
        magnetometer=_read_motion(export, "Magnetometer"),
        fixes=None if fixes is None else SensorSeries.from_table(fixes),
        notes=notes,
    )


def _read_motion(export: _Export, sensor: str, names: Sequence[str] = AXES) -> SensorSeries | None:
    """Rows with a negative time were cached before the recording began, and are dropped."""
    rows = export.read_table(sensor, (TIME_COLUMN, *names))
    if rows is None or not (is_current := ~(rows[:, 0] < 0)).any():
        return None
    return SensorSeries.from_table(rows[is_current])


def _read_force(export: _Export, is_ios: bool, is_standardised: bool) -> SensorSeries | None:
    """Return the acceleration with gravity in m/s^2, with the platform's sign."""
    linear = _read_motion(export, "Accelerometer")
    gravity = _read_motion(export, "Gravity")
    if linear and gravity:
        return add_series(linear, gravity)
    raw = _read_motion(export, "AccelerometerUncalibrated")
    if raw and is_ios and not is_standardised:
        return SensorSeries(raw.t, raw.values * GRAVITY)
    return raw


class _CsvExport:
    def __init__(self, directory: LogPath) -> None:
        self._directory = directory

    def read_metadata(self) -> dict[str, str]:
        path = find_path(self._directory, "Metadata.csv")
        lines = read_head(path).lower().splitlines() if path else []
        for index, line in enumerate(lines):
            if "platform" in line:
                separator = max(",;\t", key=line.count)
                rows = csv.reader(lines[index:], delimiter=separator, skipinitialspace=True)
                header, *records = (row for row in rows if any(map(str.strip, row)))
                cells = zip(header, records[0] if records else [], strict=False)
                return {key.strip(): value.strip() for key, value in cells}
        return {}

    def read_table(self, sensor: str, names: Sequence[str]) -> Floats | None:
        path = find_path(self._directory, f"{sensor}.csv")
        parsed = table.read_sensor_file(path, {name: name for name in names}, names)
        return np.column_stack([parsed.values[name] for name in names]) if parsed else None


class _JsonExport:
    def __init__(self, path: LogPath) -> None:
        self._path = path
        self._rows_by_sensor: dict[str, list[Mapping[str, Any]]] = defaultdict(list)
        with open_text(path) as file:
            text = file.read().lower()
        try:
            for row in json.loads(text):
                self._rows_by_sensor[row["sensor"]].append(row)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise DataError(
                f"{path} is not a complete JSON array of rows with a 'sensor' key "
                f"({summarize_exception(error)}); export the recording again"
            ) from error

    def read_metadata(self) -> dict[str, str]:
        rows = self._rows_by_sensor["metadata"]
        return {key: str(value).lower() for row in rows for key, value in row.items()}

    def read_table(self, sensor: str, names: Sequence[str]) -> Floats | None:
        if not (rows := self._rows_by_sensor[sensor.lower()]):
            return None
        try:
            cells = [[row.get(key, "nan") for row in rows] for key in map(str.lower, names)]
            return np.array(cells, dtype=np.float64).reshape(len(names), len(rows)).T
        except (ValueError, TypeError, OverflowError) as error:
            raise DataError(
                f"{self._path}: a {sensor} row has a value that is not a number "
                f"({summarize_exception(error)}); correct it or delete the row"
            ) from error
