"""An x-io table (NGIMU, x-IMU3), whose header states its units."""

from collections.abc import Sequence

from nir_nav.navigation.io import table
from nir_nav.navigation.io.log_paths import LogPath
from nir_nav.navigation.io.reading import Reading
from nir_nav.navigation.io.recording import Recording

SOURCE_NAMES: table.SourceNames = (
    {"t": ("Time", "Timestamp")}
    | {f"a{axis}": (f"Accelerometer {axis}",) for axis in "xyz"}
    | {f"g{axis}": (f"Gyroscope {axis}",) for axis in "xyz"}
    | {f"m{axis}": (f"Magnetometer {axis} (uT)",) for axis in "xyz"}
)


def read_recording(path: LogPath, reading: Reading, channels: Sequence[str]) -> Recording:
    return table.read_recording(path, reading, channels, SOURCE_NAMES)
