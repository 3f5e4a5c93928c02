"""The Reader protocol, the table of log formats, and format detection.

Each format's module is imported on first use, because it may need a library that is slow to import.
"""

import importlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Protocol

from nir_nav.choices import check_choice
from nir_nav.errors import NirnavError
from nir_nav.navigation.io.log_paths import (
    LogPath,
    find_path,
    is_archive,
    list_children,
    open_archive,
    read_head,
)

if TYPE_CHECKING:
    from nir_nav.navigation.io.reading import Reading
    from nir_nav.navigation.io.recording import Recording

DEFAULT_FORMAT = "table"
MAX_WRAPPER_DEPTH = 8  # nested directories that hold only one directory
TABLE_PATTERNS = ("*.csv", "*.tsv", "*.csv.gz", "*.tsv.gz")


class Reader(Protocol):
    @property
    def name(self) -> str:
        """The value of `--format`."""

    def matches_path(self, path: LogPath) -> bool:
        """Whether `path` is one log of this format, judging by names and the start of a file."""

    def read_recording(self, path: LogPath, options: Reading, channels: Sequence[str]) -> Recording:
        """Columns other than `t` and `channels` need not be read."""


@dataclass(frozen=True)
class Signature:
    """Identifies a file. Both parts ignore case.

    path_patterns: globs, of which one must match. head_pattern: a regular expression that the
    start of the file must contain.
    """

    path_patterns: tuple[str, ...] = ()
    head_pattern: str = ""

    def matches_file(self, path: LogPath) -> bool:
        pure_path = PurePath(str(path))
        return any(
            pure_path.match(pattern, case_sensitive=False) for pattern in self.path_patterns
        ) and self._matches_head(path)

    def matches_directory(self, directory: LogPath) -> bool:
        """Whether `directory` contains such a file."""
        paths = (find_path(directory, pattern) for pattern in self.path_patterns)
        return any(path and self._matches_head(path) for path in paths)

    def _matches_head(self, path: LogPath) -> bool:
        if not self.head_pattern:
            return True
        try:
            head = read_head(path)
        except NirnavError:  # the file is an output of this command, such as an earlier report
            return False
        return bool(re.search(self.head_pattern, head, re.IGNORECASE | re.MULTILINE))


@dataclass(frozen=True)
class ModuleReader:
    """Calls `read_recording` of the module `name` in this package.

    file: a log that is one file. marker: a file in a log that is a directory.
    """

    name: str
    file: Signature = Signature()
    marker: Signature = Signature()

    def matches_path(self, path: LogPath) -> bool:
        if path.is_dir():
            return self.marker.matches_directory(path)
        return self.file.matches_file(path)

    def read_recording(self, path: LogPath, options: Reading, channels: Sequence[str]) -> Recording:
        module = importlib.import_module(f"{__package__}.{self.name}")
        recording: Recording = module.read_recording(path, options, channels)
        return recording


def _create_row_pattern(column_count: int) -> str:
    """Match a file with no header whose first row has a Unix time and `column_count` cells."""
    return rf"\A[\s,]*\d{{10}}[\d.]* *(,[^,\n]+){{{column_count - 1}}},?$"


_SENSOR_FILES = ("accelerometer*.csv", "gyroscope*.csv", "location.csv")
# A Vicon file of OxIOD, which belongs to the IMU file beside it.
COMPANION_FILE = Signature(("vi[0-9]*.csv",), _create_row_pattern(9))
# The first that matches a path reads it.
READERS: tuple[Reader, ...] = (
    ModuleReader(
        "phyphox",
        Signature(("*.xls",)),
        Signature((*_SENSOR_FILES, "linear accel*.csv", "raw data.csv"), r"""^[ "']*time ?\(s\)"""),
    ),
    ModuleReader(
        "sensorlogger",
        Signature(("*.json", "*.json.gz"), r'\A\s*\[\s*\{[^{}]*"sensor"\s*:'),
        Signature((*_SENSOR_FILES, "totalacceleration.csv"), "seconds.?elapsed"),
    ),
    ModuleReader(
        "gnsslogger",
        Signature(
            ("*.txt", "*.txt.gz", *TABLE_PATTERNS), r'^"?# ?(Fix|(Uncal)?Accel)"?,"?(Prov|utc)'
        ),
    ),
    ModuleReader("xsens", Signature(TABLE_PATTERNS, r"^[^#\n]*\bSampleTimeFine\b")),
    ModuleReader(
        "xio", Signature(TABLE_PATTERNS, r"^(?=.*\bTime(stamp)? ?\().*Gyroscope X ?\(deg/s")
    ),
    ModuleReader("oxiod", Signature(("imu*.csv",), _create_row_pattern(16))),
    ModuleReader("px4", Signature(("*.ulg",))),
    ModuleReader("ronin", marker=Signature(("data.hdf5",))),
    ModuleReader("nclt", marker=Signature(("ms25.csv",))),
    ModuleReader(
        "euroc", Signature(("imu*/data.csv",)), Signature(("mav0/imu0/data.csv", "imu0/data.csv"))
    ),
    ModuleReader("ros", Signature(("*.bag", "*.db3", "*.mcap")), Signature(("metadata.yaml",))),
    ModuleReader(DEFAULT_FORMAT, Signature(TABLE_PATTERNS)),
    ModuleReader("agrobot"),
)


def list_formats() -> list[str]:
    return [reader.name for reader in READERS]


def get_reader(name: str) -> Reader:
    check_choice("format", name, list_formats())
    return next(reader for reader in READERS if reader.name == name)


def match_format(path: LogPath) -> str | None:
    """Return the format of exactly this file or directory."""
    return next((reader.name for reader in READERS if reader.matches_path(path)), None)


def detect_format(path: Path) -> str | None:
    """Return the format of the log at `path`; for an archive, that of its first log.

    A directory that merely contains tables has none, since a training run does too.
    """
    if is_archive(path) and path.exists():
        return next(map(match_format, find_logs(path)), None)
    if path.is_dir() and len(logs := find_logs(path)) == 1:
        return name if (name := match_format(logs[0])) != DEFAULT_FORMAT else None
    return match_format(path)


def find_logs(path: LogPath) -> list[LogPath]:
    """Return `path` if it is a log, or else the logs in that directory or archive by name."""
    if isinstance(path, Path) and is_archive(path):
        path = open_archive(path)
    for _ in range(MAX_WRAPPER_DEPTH):
        if match_format(path):
            return [path]
        if not path.is_dir():
            break
        children = list_children(path)
        if logs := [log for child in children for log in _find_child_logs(child)]:
            return logs
        directories = [child for child in children if child.is_dir()]
        if len(directories) != 1:
            break
        path = directories[0]
    return []


def _find_child_logs(child: LogPath) -> list[LogPath]:
    """A subdirectory counts only if it is a log, possibly inside directories with one entry."""
    if is_archive(child):
        return find_logs(child)
    if not child.is_dir():
        return [child] if match_format(child) and not COMPANION_FILE.matches_file(child) else []
    for _ in range(MAX_WRAPPER_DEPTH):
        if match_format(child):
            return [child]
        entries = list_children(child)
        if len(entries) != 1 or not entries[0].is_dir():
            break
        child = entries[0]
    return []
