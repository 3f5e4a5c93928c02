"""Options that map a log's column names and units to nirnav's canonical ones."""

import math
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from nir_nav.arrays import Floats
from nir_nav.errors import DataError, summarize_exception
from nir_nav.files import PathLike
from nir_nav.navigation.io import recording as columns
from nir_nav.navigation.io.conventions import add_gravity, convert_ned_to_enu
from nir_nav.navigation.io.readers import get_reader
from nir_nav.navigation.io.recording import GRAVITY

TOPIC_ROLES = ("imu", "fix", "odometry", "truth")  # to which a ROS bag's topics can be mapped
RADIANS_PER_DEGREE = math.pi / 180

# For each quantity: its columns, and the factor from each accepted unit to the canonical unit.
UNITS: dict[str, tuple[tuple[str, ...], dict[str, float]]] = {
    "time": (("t",), {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60}),
    "acceleration": (
        columns.ACCELERATION,
        {"m/s2": 1, "g": GRAVITY, "mg": GRAVITY / 1000, "-m/s2": -1, "-g": -GRAVITY},
    ),
    "rate": (columns.ANGULAR_RATE, {"rad/s": 1, "deg/s": RADIANS_PER_DEGREE}),
    "heading": (columns.YAW + columns.GYRO_YAW, {"rad": 1, "deg": RADIANS_PER_DEGREE}),
    "speed": (columns.WHEELS, {"m/s": 1, "km/h": 1 / 3.6}),
    "position": (columns.GPS + columns.TRUTH, {"m": 1, "cm": 0.01, "mm": 0.001}),
    "accuracy": (columns.GPS_ACCURACY, {"m": 1, "cm": 0.01, "mm": 0.001}),
    "geodetic": (columns.GEODETIC, {"deg": 1, "rad": 1 / RADIANS_PER_DEGREE}),
}
# Regular-expression substitutions that normalize a unit's spelling, applied in this order.
UNIT_SUBSTITUTIONS = {
    r"[\s^*.·]": "",
    "μ": "u",
    "°|degrees?": "deg",
    "radians?": "rad",
    "^dps$": "deg/s",
    "milli": "m",
    "micro": "u",
    "nano": "n",
    "met(er|re)s?": "m",
    "sec(ond)?s?": "s",
    "(?<=.)s-2$|/s/s$": "/s2",
    "(?<=.)s-1$": "/s",
}
NO_UNIT_PATTERN = re.compile(r"-*|\d+|[xyz]")  # as in `accel[0]` or `Gyro (X)`
CONVENTIONS = {
    "gravity": ("included", "removed"),
    "quaternion": ("wxyz", "xyzw"),
    "world": ("enu", "ned"),
}


@dataclass(frozen=True)
class Reading:
    """How to read a log.

    format: None detects it from the path.
    columns: canonical column name to the log's; for a bag, one of TOPIC_ROLES to its topic.
    units: a quantity of UNITS to the log's unit; also `gravity`, `world` (the orientation's
    frame) and `quaternion` (the order of the components in the four columns, or in a bag's fields).
    source_path: the mapping file, which no output may overwrite.
    """

    format: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    units: Mapping[str, str] = field(default_factory=dict)
    source_path: Path | None = field(default=None, compare=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.format is not None:
            get_reader(self.format)
        for name in self.columns.keys() - {"t", *columns.CHANNELS, *TOPIC_ROLES}:
            raise DataError(
                f"nirnav has no column {name!r}; put nirnav's name first and the log's second, as "
                f"in --column t=time"
            )
        choices = {quantity: tuple(units) for quantity, (_, units) in UNITS.items()} | CONVENTIONS
        for quantity, unit in self.units.items():
            if quantity not in choices:
                raise DataError(
                    f"cannot set a unit for the unknown quantity {quantity!r}; choose from "
                    f"{', '.join(choices)}"
                )
            if unit not in choices[quantity]:
                raise DataError(
                    f"{quantity} cannot be {unit!r}; choose from {', '.join(choices[quantity])}"
                )

    @classmethod
    def read(cls, path: PathLike) -> Reading:
        """Read a TOML mapping file with `format`, `[columns]` and `[units]`."""
        try:
            settings = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
            reading = cls(**settings, source_path=Path(path).absolute())
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise DataError(
                f"cannot read the mapping {path}: {summarize_exception(error)}"
            ) from error
        return replace(reading, columns={key: str(value) for key, value in reading.columns.items()})

    def merge_over(self, base: Reading) -> Reading:
        """Return `base`, overridden by the options that are set here."""
        return Reading(
            self.format or base.format,
            {**base.columns, **self.columns},
            {**base.units, **self.units},
            source_path=self.source_path or base.source_path,
        )

    def resolve_unit_factor(self, column: str, declared_unit: str, location: str) -> float:
        """Return the factor from a file's `declared_unit` to the canonical unit of `column`.

        It is 1 if `units` overrides the file. location: the file and line, for error messages.
        """
        unit = declared_unit.lower()
        for pattern, replacement in UNIT_SUBSTITUTIONS.items():
            unit = re.sub(pattern, replacement, unit)
        if NO_UNIT_PATTERN.fullmatch(unit):
            return 1
        for quantity, (names, factors) in UNITS.items():
            if column in names and quantity not in self.units:
                if unit not in factors:
                    raise DataError(
                        f"{location}, column {column!r}: {declared_unit[:40]!r} is not a known "
                        f"unit of {quantity}; pass --unit {quantity}=UNIT with one of "
                        f"{', '.join(factors)}"
                    )
                return factors[unit]
        return 1

    def convert_to_canonical(self, values: Mapping[str, Floats]) -> dict[str, Floats]:
        """Apply `units`: scale to SI, order quaternions as wxyz in ENU, and include gravity."""
        converted = dict(values)
        for quantity, (names, factors) in UNITS.items():
            if quantity in self.units:
                converted |= {
                    name: values[name] * factors[self.units[quantity]]
                    for name in names
                    if name in values
                }
        is_scalar_last = self.units.get("quaternion") == "xyzw"
        is_gravity_removed = self.units.get("gravity") == "removed"
        is_ned = self.units.get("world") == "ned"
        has_orientation = all(name in values for name in columns.ORIENTATION)
        if (is_scalar_last or is_gravity_removed or is_ned) and not has_orientation:
            raise DataError(
                "`quaternion=xyzw`, `world=ned` and `gravity=removed` need the columns qw, qx, qy "
                "and qz; map them with --column, or omit the option"
            )
        if is_scalar_last:
            converted |= zip(
                ("qx", "qy", "qz", "qw"),
                (values[name] for name in columns.ORIENTATION),
                strict=True,
            )
        if is_ned:
            converted = convert_ned_to_enu(converted)
        return add_gravity(converted) if is_gravity_removed else converted


@dataclass(frozen=True)
class Log:
    """A path with its reading options. It is accepted wherever a recording's path is."""

    path: PathLike
    reading: Reading

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__
