"""A phyphox export: a CSV file for each sensor, or an .xls workbook with a sheet for each."""

import io
from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np
import xlrd

from nir_nav.arrays import Floats
from nir_nav.errors import DataError, summarize_exception
from nir_nav.navigation.io import recording as columns
from nir_nav.navigation.io import table
from nir_nav.navigation.io.log_paths import LogPath, find_path, open_binary
from nir_nav.navigation.io.merging import SensorSeries, merge_sensors
from nir_nav.navigation.io.reading import Reading
from nir_nav.navigation.io.recording import Recording

TIME_COLUMN = {"t": ("Time", "t")}
SENSOR_COLUMNS: dict[str, table.SourceNames] = {
    sensor: {
        name: (f"{quantity} {name[1]}", f"{sensor} {name[1]}", name[1]) for name in channel_names
    }
    for sensor, quantity, channel_names in (
        ("Accelerometer", "Acceleration", columns.ACCELERATION),
        ("Gyroscope", "Rotation", columns.ANGULAR_RATE),
        ("Magnetometer", "Magnetic field", columns.MAGNETIC),
        ("Orientation", "Quaternion", columns.ORIENTATION),
    )
} | {"Location": {"lat": "Latitude", "lon": "Longitude", "gps_accuracy": "Horizontal Accuracy"}}
EVENT_TABLE = "Metadata Time"
EVENT_COLUMNS = {"experiment_time": "experiment time", "system_time": "system time"}
MAX_EVENT_SKEW_S = 0.05  # between the experiment times of a PAUSE and the next START

# Takes a table's name, its columns and the required ones. Returns None if it is absent or empty.
type TableReader = Callable[[str, table.SourceNames, Collection[str]], table.ParsedColumns | None]


def read_recording(path: LogPath, reading: Reading, channels: Sequence[str]) -> Recording:
    read_table: TableReader = (
        partial(_read_csv, path) if path.is_dir() else partial(_read_sheet, path, _open_xls(path))
    )
    resume_times, pause_durations = _read_pauses(read_table)
    offsets = np.concatenate([[0.0], np.cumsum(pause_durations)])

    def read_sensor(sensor: str) -> SensorSeries | None:
        source_names = {**TIME_COLUMN, **SENSOR_COLUMNS[sensor]}
        required_names = [name for name in source_names if name not in columns.GPS_ACCURACY]
        if (parsed := read_table(sensor, source_names, required_names)) is None:
            return None
        values = table.convert_declared_units(path, parsed, reading)
        t = values["t"]
        absent = np.full(len(t), np.nan)
        return SensorSeries(
            t + offsets[np.searchsorted(resume_times, t, side="right")],
            np.column_stack([values.get(name, absent) for name in SENSOR_COLUMNS[sensor]]),
        )

    return merge_sensors(
        str(path),
        reading,
        accelerometer=read_sensor("Accelerometer"),
        gyroscope=read_sensor("Gyroscope"),
        orientation=read_sensor("Orientation"),
        magnetometer=read_sensor("Magnetometer"),
        fixes=read_sensor("Location"),
        notes=[
            f"The recording was paused for {duration:.1f} s at {start:.1f} s; the pause is a gap, "
            f"and later times include it."
            for start, duration in zip(resume_times + offsets[:-1], pause_durations, strict=True)
        ],
    )


def _read_pauses(read_table: TableReader) -> tuple[Floats, Floats]:
    """Return the experiment time at which each pause ended, and its duration, in s.

    The experiment's clock stops during a pause, while the system's clock continues.
    """
    events = read_table(EVENT_TABLE, EVENT_COLUMNS, EVENT_COLUMNS)
    if events is None:
        return np.zeros(0), np.zeros(0)
    experiment_time = events.values["experiment_time"]
    durations = np.diff(events.values["system_time"] - experiment_time)
    is_pause = (np.abs(np.diff(experiment_time)) <= MAX_EVENT_SKEW_S) & (durations > 0)
    return experiment_time[1:][is_pause], durations[is_pause]


def _read_csv(
    directory: LogPath, name: str, source_names: table.SourceNames, required_names: Collection[str]
) -> table.ParsedColumns | None:
    path = find_path(directory, "meta/time.csv" if name == EVENT_TABLE else f"{name}.csv")
    return table.read_sensor_file(path, source_names, required_names)


def _open_xls(path: LogPath) -> xlrd.Book:
    with open_binary(path) as file:
        content = file.read()
    try:
        return xlrd.open_workbook(file_contents=content, logfile=io.StringIO())
    except Exception as error:  # xlrd raises many exception types for a corrupt workbook
        raise DataError(
            f"{path} is not a readable .xls workbook ({summarize_exception(error)}); export the "
            f"experiment again, as Excel or CSV"
        ) from error


def _read_sheet(
    path: LogPath,
    workbook: xlrd.Book,
    name: str,
    source_names: table.SourceNames,
    required_names: Collection[str],
) -> table.ParsedColumns | None:
    sheet = next((sheet for sheet in workbook.sheets() if sheet.name.lower() == name.lower()), None)
    if sheet is None or sheet.nrows < 2:
        return None
    header = [str(cell) for cell in sheet.row_values(0)]
    column_indices = table.find_column_indices(header, source_names)
    if missing := [column for column in required_names if column not in column_indices]:
        raise DataError(
            f"{path}, sheet {name!r}: no column for {missing[0]!r} among {header}; export the "
            f"experiment again"
        )
    values: dict[str, Floats] = {}
    units = {}
    for column, (index, *_) in column_indices.items():
        is_number = np.array(sheet.col_types(index, 1)) == xlrd.XL_CELL_NUMBER
        cells = np.array(sheet.col_values(index, 1), dtype=object)
        values[column] = np.where(is_number, cells, np.nan).astype(np.float64)
        if unit_match := table.BRACKETED_UNIT_PATTERN.search(header[index]):
            units[column] = (unit_match[1], 1)
    return table.ParsedColumns(values, np.arange(2, sheet.nrows + 1), False, units)
