"""The options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from nir_nav.backends.registry import BACKENDS
from nir_nav.choices import DialectName, GpsMode, OrientationSource, Precision, Readout
from nir_nav.errors import NirnavError
from nir_nav.navigation.io.readers import list_formats
from nir_nav.targets.registry import DEFAULT_TARGET, TARGETS

if TYPE_CHECKING:
    from nir_nav.navigation.io.reading import Log

    BackendName = str
    LogFormat = str
else:  # Typer lists and checks the choices of a Literal
    BackendName = Literal[*BACKENDS]
    LogFormat = Literal[*list_formats()]

Model = Annotated[
    str,
    Argument(metavar="MODEL", help="A zoo name, a .nir file, a checkpoint, or file.py:function."),
]
Backend = Annotated[BackendName, Option(help="What runs the network.")]
PrecisionOption = Annotated[Precision, Option(help="The chip's integers, or float64.")]
OptionalBackend = Annotated[
    BackendName | None, Option("--backend", help="What runs the network. [default: native]")
]
OptionalPrecision = Annotated[
    Precision | None,
    Option("--precision", help="The chip's integers, or float64. [default: fixed]"),
]
Target = Annotated[
    str | None,
    Option(
        help=f"The chip: {', '.join(TARGETS)}. [default: that of the file's scales, or "
        f"{DEFAULT_TARGET}]"
    ),
]
Rotations = Annotated[
    int | None, Option(help="Average over this many rotated copies of the input.")
]
Smooth = Annotated[
    bool | None, Option("--smooth/--no-smooth", help="The adaptive filter, which looks ahead.")
]
Gps = Annotated[GpsMode | None, Option(help="What to do with GPS fixes. [default: kalman]")]
Orientation = Annotated[
    OrientationSource | None,
    Option(help="Use the log's own orientation, or estimate one from its IMU. [default: log]"),
]
GpsNoise = Annotated[
    float | None, Option(metavar="METRES", help="The noise of a fix on each axis.")
]
QuantizationTolerance = Annotated[
    float | None,
    Option(
        metavar="X",
        help="The relative error that fixed point may cause, such as 0.3; replaces the defaults.",
    ),
]
Report = Annotated[Path | None, Option(help="Write the report as one HTML page.")]
RecipeName = Annotated[str, Argument(metavar="RECIPE", help="A zoo name or a TOML file.")]
Data = Annotated[
    Path, Option(help="Recordings with truth: a directory, with train/ and val/ in it or not.")
]
Rounds = Annotated[int | None, Option(help="Replaces the recipe's number of rounds.")]
TimeStep = Annotated[
    float | None, Option(metavar="SECONDS", help="The time step of a graph from another tool.")
]
InputShape = Annotated[
    str | None, Option(metavar="C,H,W", help="One step's input, if the module does not show it.")
]
DialectOption = Annotated[
    DialectName | None,
    Option(case_sensitive=False, help="The framework that exported the .nir file."),
]
Reset = Annotated[
    Literal["value", "subtract", "none"] | None,
    Option(help="How that graph's neurons reset, if not as the framework's do by default."),
]
DialectOptions = Annotated[
    list[str] | None,
    Option(
        "--dialect-option",
        metavar="[NODE.]KEY=VALUE",
        help="A parameter that the exporter dropped, such as min_v_mem=-1.",
    ),
]
ReadoutOption = Annotated[
    Readout | None,
    Option(
        help="How outputs are reduced over time. [default: the model's own; or sum for spikes and "
        "mean for graded outputs]"
    ),
]
Json = Annotated[Path | None, Option(help="Write the result as JSON.")]
Format = Annotated[LogFormat | None, Option(help="The log's format, if its path does not show it.")]
Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="NAME=LOG_NAME", help="Such as t=time, or imu=/imu/data."),
]
Units = Annotated[
    list[str] | None,
    Option("--unit", metavar="QUANTITY=UNIT", help="Such as time=ms or rate=deg/s."),
]
MappingFile = Annotated[
    Path | None, Option("--mapping", help="A TOML file of the three options above.")
]


def parse_shape(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    sizes = [
        size.strip() for size in text.strip("()[]").replace("x", ",").split(",") if size.strip()
    ]
    if not sizes or not all(size.isdecimal() and int(size) for size in sizes):
        raise NirnavError(f"--input-shape {text!r} is not a list of sizes such as 2,34,34")
    return tuple(map(int, sizes))


def create_logs(
    paths: list[Path],
    format: LogFormat | None,
    columns: list[str] | None,
    units: list[str] | None,
    mapping: Path | None,
) -> list[Log]:
    from nir_nav.navigation.io.reading import Log, Reading

    column_names, unit_names = (
        {key.lower(): value for key, value in _parse_pairs(*arguments).items()}
        for arguments in (("--column", columns, "t=time"), ("--unit", units, "time=ms"))
    )
    reading = Reading(format, column_names, unit_names)
    return [
        Log(path, reading.merge_over(Reading.read(mapping)) if mapping else reading)
        for path in paths
    ]


def parse_dialect_options(texts: list[str] | None) -> dict[str, str]:
    return _parse_pairs("--dialect-option", texts, "min_v_mem=-1")


def _parse_pairs(option: str, texts: list[str] | None, example: str) -> dict[str, str]:
    pairs = {}
    for text in texts or ():
        key, equals, value = text.partition("=")
        if not equals:
            raise NirnavError(f"{option} {text!r} needs an equals sign, as in {option} {example}")
        pairs[key.strip()] = value.strip()
    return pairs
