"""Reading a log of any format, or all the logs in a directory or archive."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nir_nav.errors import DataError
from nir_nav.files import PathLike, register_input
from nir_nav.navigation.io.log_paths import ArchivePath, LogPath, is_archive
from nir_nav.navigation.io.readers import (
    DEFAULT_FORMAT,
    TABLE_PATTERNS,
    Signature,
    find_logs,
    get_reader,
    list_formats,
    match_format,
)
from nir_nav.navigation.io.reading import Log, Reading
from nir_nav.navigation.io.recording import CHANNELS, Recording
from nir_nav.navigation.io.table import UnknownTableError


def read_recording(
    path: PathLike, reading: Reading | None = None, channels: Sequence[str] = CHANNELS
) -> Recording:
    """Read one log. Columns other than `t` and `channels` are ignored."""
    reading = reading or get_reading(path)
    log_paths = _locate_logs(Path(path), reading)
    if len(log_paths) > 1:
        remedy = "unpack it and pass" if is_archive(Path(path)) else "pass the path of"
        raise DataError(
            f"{path} is a directory or archive of {len(log_paths)} recordings; {remedy} one "
            f"recording in it, such as {log_paths[0].name}"
        )
    return _read_logs(log_paths, reading, channels)[0]


def read_recordings(path: PathLike, channels: Sequence[str] = CHANNELS) -> list[Recording]:
    """Read the log at `path`, or the logs in that directory or archive in name order."""
    reading = get_reading(path)
    return _read_logs(_locate_logs(Path(path), reading), reading, channels)


def register_inputs(path: PathLike) -> None:
    """Protect a log and its mapping file from the current command's outputs."""
    register_input(path)
    if mapping_path := get_reading(path).source_path:
        register_input(mapping_path)


def get_reading(path: PathLike) -> Reading:
    return path.reading if isinstance(path, Log) else Reading()


def _locate_logs(path: Path, reading: Reading) -> list[LogPath]:
    if not path.exists():
        raise DataError(f"{path} does not exist; check the path")
    if not path.is_dir() and not is_archive(path):
        return [path]
    if log_paths := find_logs(path):
        return log_paths
    if reading.format not in (None, DEFAULT_FORMAT) and path.is_dir():
        return [path]
    raise DataError(
        f"{path} holds no recordings of a known format ({', '.join(list_formats())}); name the "
        f"directory or archive that they are in"
    )


def _read_logs(
    log_paths: Sequence[LogPath], reading: Reading, channels: Sequence[str]
) -> list[Recording]:
    archives = [path.archive for path in log_paths if isinstance(path, ArchivePath)]
    recordings = []
    for path in log_paths:
        register_inputs(Log(path.archive if isinstance(path, ArchivePath) else path, reading))
        recording = _read_log(path, reading, channels)
        selected = {name: values for name, values in recording.channels.items() if name in channels}
        recording = replace(recording, channels=selected)
        if isinstance(path, ArchivePath) and archives.count(path.archive) == 1:
            recording = replace(recording, name=str(path.archive))
        recordings.append(recording)
    return recordings


def _read_log(path: LogPath, reading: Reading, channels: Sequence[str]) -> Recording:
    detected_format = match_format(path)
    if detected_format == "xsens" and "t" in reading.columns:
        detected_format = DEFAULT_FORMAT  # the user's mapping describes the table
    reader = get_reader(reading.format or detected_format or DEFAULT_FORMAT)
    try:
        return reader.read_recording(path, reading, channels)
    except UnknownTableError as error:
        if reading.format or reading.columns or reader.name != DEFAULT_FORMAT:
            raise
        if Signature(TABLE_PATTERNS).matches_file(path) and (
            export_format := match_format(path.parent)
        ):
            raise DataError(
                f"{path} is one file of a {export_format} log; pass its directory, {path.parent}"
            ) from error
        raise DataError(
            f"{path} is not a log of a known format ({', '.join(list_formats())}); if it is a "
            f"UTF-8 table, give it a header row, or map its names as in --column t=NAME"
        ) from error
