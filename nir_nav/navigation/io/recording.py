"""A sensor log in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nir_nav.arrays import Array, Floats
from nir_nav.errors import DataError

GRAVITY = 9.80665  # m/s^2

ACCELERATION = ("ax", "ay", "az")  # specific force, m/s^2, device frame, gravity included
ANGULAR_RATE = ("gx", "gy", "gz")  # rad/s, device frame
ORIENTATION = ("qw", "qx", "qy", "qz")  # device to world
MAGNETIC = ("mx", "my", "mz")  # uT, device frame
YAW = ("yaw",)  # rad, anticlockwise from x
GYRO_YAW = ("gyro_yaw",)  # rad, the same from an optical gyro, up to a constant
WHEELS = ("wheel_left", "wheel_right")  # m/s
GPS = ("gps_x", "gps_y")  # m
GEODETIC = ("lat", "lon")  # degrees, WGS 84; an alternative to GPS
GPS_ACCURACY = ("gps_accuracy",)  # m, the horizontal accuracy that a fix states
TRUTH = ("x", "y")  # m
SI_UNITS = {
    name: unit
    for names, unit in (
        (ACCELERATION, "m/s^2"), (ANGULAR_RATE, "rad/s"), (ORIENTATION, ""), (MAGNETIC, "uT"),
        (YAW + GYRO_YAW, "rad"), (WHEELS, "m/s"), (GPS, "m"), (GEODETIC, "degrees"), (TRUTH, "m"),
        (GPS_ACCURACY, "m"),
    )
    for name in names
}  # fmt: skip
CHANNELS = tuple(SI_UNITS)
SENSORS = tuple(name for name in CHANNELS if name not in TRUTH)


@dataclass(frozen=True, eq=False)
class Recording:
    """Channels sampled on one clock, in SI units. NaN marks a missing measurement.

    t: (samples,) seconds, never decreasing.
    channels: column name to (samples,).
    lines: (samples,) each sample's line number in its file, for error messages.
    origin: the latitude and longitude of gps_x = gps_y = 0, in degrees, if they are known.
    notes: what reading the log detected or repaired, each as a sentence for the user.
    """

    name: str
    t: Floats
    channels: Mapping[str, Floats]
    simulated: bool = False
    lines: Array | None = None
    origin: tuple[float, float] | None = None
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if len(self.t) < 2:
            raise DataError(f"{self.name} has {len(self.t)} samples; a recording needs at least 2")
        for name, values in self.channels.items():
            if np.shape(values) != np.shape(self.t):
                raise DataError(
                    f"{self.name}: channel {name!r} has shape {np.shape(values)} "
                    f"but t has shape {np.shape(self.t)}"
                )
        self._check_finite("t", self.t)
        decrease_indices = np.flatnonzero(np.diff(self.t) < 0)
        if decrease_indices.size:
            index = decrease_indices[0] + 1
            raise DataError(
                f"{self.locate_sample(index)}, column 't': time runs backwards, from "
                f"{self.t[index - 1]} to {self.t[index]}; sort the rows, or split the log where "
                f"the clock was reset"
            )

    @property
    def duration(self) -> float:
        return float(self.t[-1] - self.t[0])

    def locate_sample(self, index: int) -> str:
        if self.lines is None:
            return f"{self.name}, sample {index}"
        return f"{self.name}, line {self.lines[index]}"

    def part(self, samples: slice) -> Recording:
        channels = {name: values[samples] for name, values in self.channels.items()}
        lines = None if self.lines is None else self.lines[samples]
        return replace(self, t=self.t[samples], channels=channels, lines=lines)

    def has_channels(self, names: Sequence[str]) -> bool:
        return all(name in self.channels for name in names)

    def dense(self, names: Sequence[str]) -> Floats:
        """Return the channels as (samples, len(names)). Raise DataError if a value is missing."""
        values = self._stack_channels(names)
        for name in names:
            self._check_finite(name, self.channels[name])
        return values

    def select_measured(self, names: Sequence[str]) -> tuple[Floats, Floats]:
        """Return the times at which all of `names` were measured, and the values at those times."""
        values = self._stack_channels(names)
        is_measured = np.isfinite(values).all(axis=1)
        return self.t[is_measured], values[is_measured]

    def _stack_channels(self, names: Sequence[str]) -> Floats:
        missing = [name for name in names if name not in self.channels]
        if missing:
            raise DataError(
                f"{self.name} has no column {', '.join(map(repr, missing))}; "
                f"the required columns are {', '.join(names)} (map other names with "
                f"--column {missing[0]}=NAME)"
            )
        return np.stack([self.channels[name] for name in names], axis=1, dtype=np.float64)

    def _check_finite(self, name: str, values: Floats) -> None:
        indices = np.flatnonzero(~np.isfinite(values))
        if indices.size:
            raise DataError(
                f"{self.locate_sample(indices[0])}, column {name!r}: the value is blank, NaN or "
                f"infinite ({indices.size} in this column); fill it in or delete the row"
            )
