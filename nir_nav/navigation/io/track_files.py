"""Writing a track in the format that the file's suffix selects."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.errors import NirnavError
from nir_nav.files import PathLike, write_atomically
from nir_nav.navigation.io.track import Track

CHUNK_ROW_COUNT = 10_000  # formatted at a time


def write_track(track: Track, path: PathLike) -> None:
    """Write `.csv` or `.tum`; for a track with a geographic origin, also `.gpx` or `.geojson`."""
    chunks = FORMATTERS[check_track_suffix(path)](track)
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        file.writelines(chunks)


def check_track_suffix(path: PathLike) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in FORMATTERS:
        raise NirnavError(
            f"cannot write a track to {path}: the suffix {suffix!r} is not supported; end the name "
            f"in {', '.join(FORMATTERS)}"
        )
    return suffix


def _format_rows(row_format: str, *columns: Floats) -> Iterator[str]:
    table = np.column_stack(columns)
    for chunk in np.array_split(table, len(table) // CHUNK_ROW_COUNT + 1):
        yield row_format * len(chunk) % tuple(chunk.ravel().tolist())


def _format_csv(track: Track) -> Iterator[str]:
    names = ["t", "x", "y", "vx", "vy"]
    columns = [track.t, track.position, track.velocity]
    if track.sigma is not None and track.heading_offset is not None:
        names += ["sigma_x", "sigma_y", "heading_offset"]
        columns += [track.sigma, track.heading_offset]
    yield ",".join(names) + "\n"
    yield from _format_rows(",".join(["%.6f"] * len(names)) + "\n", *columns)


def _format_tum(track: Track) -> Iterator[str]:
    """Yield rows of t x y z qx qy qz qw, with z = 0 and the identity rotation."""
    yield from _format_rows("%.6f %.6f %.6f 0 0 0 0 1\n", track.t, track.position)


def _format_gpx(track: Track) -> Iterator[str]:
    yield '<?xml version="1.0" encoding="UTF-8"?>\n'
    yield '<gpx version="1.1" creator="nirnav" xmlns="http://www.topografix.com/GPX/1/1">\n'
    yield "<trk><trkseg>\n"
    yield from _format_rows('<trkpt lat="%.8f" lon="%.8f"/>\n', *_convert_to_geodetic(track))
    yield "</trkseg></trk>\n</gpx>\n"


def _format_geojson(track: Track) -> Iterator[str]:
    latitude, longitude = _convert_to_geodetic(track)
    geometry = {
        "type": "LineString",
        "coordinates": np.column_stack([longitude, latitude]).round(8).tolist(),
    }
    properties = {"start": float(track.t[0]), "end": float(track.t[-1])}
    yield json.dumps({"type": "Feature", "properties": properties, "geometry": geometry}) + "\n"


def _convert_to_geodetic(track: Track) -> tuple[Floats, Floats]:
    if track.origin is None:
        raise NirnavError(
            "the track has no geographic origin, because the recording has no "
            "fix in the columns lat and lon; write .csv or .tum"
        )
    import pymap3d

    latitude, longitude, _ = pymap3d.enu2geodetic(*track.position.T, 0, *track.origin, 0)
    return latitude, longitude


FORMATTERS: dict[str, Callable[[Track], Iterator[str]]] = {
    ".csv": _format_csv,
    ".tum": _format_tum,
    ".gpx": _format_gpx,
    ".geojson": _format_geojson,
}
