"""A GnssLogger text file. A row starts with its type, and a `# Type,...` line names its columns."""

import csv
import io
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from nir_nav.arrays import Floats
from nir_nav.errors import DataError, summarize_exception
from nir_nav.navigation.io.log_paths import LogPath, open_text
from nir_nav.navigation.io.merging import SensorSeries, merge_sensors
from nir_nav.navigation.io.reading import Reading
from nir_nav.navigation.io.recording import Recording

# Row types and column names are in lower case, as the whole file is converted to it.
CLOCK_COLUMN = "elapsedrealtimenanos"
# For each sensor's row type: the suffix of its columns, and the prefix of its bias columns.
SENSOR_TYPES = {
    "accel": ("mps2", "bias"),
    "gyro": ("radpersec", "drift"),
    "mag": ("microt", "bias"),
}
ROW_TYPES = {*SENSOR_TYPES, *(f"uncal{name}" for name in SENSOR_TYPES), "gamerotationvector", "fix"}
FIX_COLUMNS = ("latitudedegrees", "longitudedegrees", "accuracymeters")
PROVIDERS = ("gps", "flp", "fused", "nlp", "network")  # in order of preference
MIN_PROVIDER_SHARE = 0.5  # of the fix count of the provider that has the most


def read_recording(path: LogPath, reading: Reading, channels: Sequence[str]) -> Recording:
    log = _TypedRows(path)
    notes: list[str] = []
    return merge_sensors(
        str(path),
        reading,
        accelerometer=_read_sensor(log, "accel"),
        gyroscope=_read_sensor(log, "gyro"),
        orientation=_read_orientation(log),
        magnetometer=_read_sensor(log, "mag"),
        fixes=_read_fixes(log, notes),
        notes=notes,
    )


class _TypedRows:
    """The file's rows of ROW_TYPES, grouped by type."""

    def __init__(self, path: LogPath) -> None:
        self._path = path
        self.headers: dict[str, list[str]] = {}
        self.lines: dict[str, list[str]] = defaultdict(list)
        with open_text(path) as file:
            lines = file.read().lower().replace('"', "").split("\n")
        for line in lines:
            self.lines[line.partition(",")[0]].append(line)
        for first_cell, typed_lines in self.lines.items():
            if first_cell.startswith("#") and (row_type := first_cell.strip("# ")) in ROW_TYPES:
                cells = typed_lines[0].rstrip(", ").split(",")
                self.headers[row_type] = [cell.strip() for cell in cells]
        last_type = lines[-1].partition(",")[0]
        if lines[-1].count(",") + 1 < len(self.headers.get(last_type, ())):
            self.lines[last_type].pop()  # truncated

    def has_column(self, row_type: str, name: str) -> bool:
        return name in self.headers.get(row_type, ())

    def parse_columns(self, row_type: str, names: Sequence[str]) -> Floats:
        """Return (rows, len(names))."""
        indices = [self.get_column_index(row_type, name) for name in names]
        try:
            table = pd.read_csv(
                io.BytesIO("\n".join(self.lines[row_type]).encode()),
                header=None,
                usecols=indices,
                dtype=np.float64,
                quoting=csv.QUOTE_NONE,
                skipinitialspace=True,
            )
        except ValueError as error:
            raise DataError(
                f"{self._path}: a row of type {row_type!r} does not match its header "
                f"({summarize_exception(error)}); correct it or delete the row"
            ) from error
        return np.asarray(table[indices], dtype=np.float64)

    def get_column_index(self, row_type: str, name: str) -> int:
        if not self.has_column(row_type, name):
            raise DataError(
                f"{self._path}: no `# {row_type},...` header line names the column {name!r}; keep "
                f"the file's header, and record with GnssLogger 3 or later"
            )
        return self.headers[row_type].index(name)


def _read_sensor(log: _TypedRows, sensor: str) -> SensorSeries | None:
    """Prefer the uncalibrated rows, less their stated bias, unless the others are far more."""
    suffix, bias_prefix = SENSOR_TYPES[sensor]
    row_type = f"uncal{sensor}"
    if 2 * len(log.lines[row_type]) < len(log.lines[sensor]):
        row_type = sensor
    if not log.lines[row_type]:
        return None
    names = [f"{row_type}{axis}{suffix}" for axis in "xyz"]
    bias_names = [f"{bias_prefix}{axis}{suffix}" for axis in "xyz"]
    has_bias = log.has_column(row_type, bias_names[0])
    table = log.parse_columns(row_type, [CLOCK_COLUMN, *names, *bias_names * has_bias])
    bias = np.nan_to_num(table[:, 4:]) if has_bias else 0.0
    return SensorSeries(table[:, 0] * 1e-9, table[:, 1:4] - bias)


def _read_orientation(log: _TypedRows) -> SensorSeries | None:
    """Identity rows at the start precede the filter's first estimate, and are dropped."""
    if not log.lines["gamerotationvector"]:
        return None
    table = log.parse_columns("gamerotationvector", [CLOCK_COLUMN, *"wxyz"])
    has_started = np.logical_or.accumulate(table[:, 2:].any(axis=1))
    return SensorSeries(table[:, 0] * 1e-9, table[:, 1:]).select_rows(has_started)


def _read_fixes(log: _TypedRows, notes: list[str]) -> SensorSeries | None:
    """Return the fixes of one provider, since the providers' positions differ systematically."""
    if not log.lines["fix"]:
        return None
    index = log.get_column_index("fix", "provider")
    providers = np.array(["".join(line.split(",")[index : index + 1]) for line in log.lines["fix"]])
    counts = {name: np.count_nonzero(providers == name) for name in (*PROVIDERS, *providers)}
    min_count = MIN_PROVIDER_SHARE * max(counts.values())
    provider = next(name for name, count in counts.items() if count >= min_count)
    if counts[provider] < len(providers):
        notes.append(
            f"Used the {counts[provider]} fixes of the provider {provider.upper()}, and ignored "
            f"{len(providers) - counts[provider]} of other providers."
        )
    if log.has_column("fix", CLOCK_COLUMN):
        t = log.parse_columns("fix", [CLOCK_COLUMN])[:, 0] * 1e-9
    else:
        t = log.parse_columns("fix", ["unixtimemillis"])[:, 0] * 1e-3 - _compute_boot_time(log)
    return SensorSeries(t, log.parse_columns("fix", FIX_COLUMNS)).select_rows(providers == provider)


def _compute_boot_time(log: _TypedRows) -> float:
    """Return the Unix time in s at which CLOCK_COLUMN was 0; NaN without gyroscope rows."""
    for row_type in ("uncalgyro", "gyro"):
        if log.lines[row_type]:
            clocks = log.parse_columns(row_type, ["utctimemillis", CLOCK_COLUMN])
            return float(np.nanmedian(clocks[:, 0] * 1e-3 - clocks[:, 1] * 1e-9))
    return np.nan
