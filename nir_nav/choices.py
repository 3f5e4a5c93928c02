"""Option types and checks that the command line and the API share.

It imports nothing heavy, so that `--help` is fast.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from nir_nav.errors import NirnavError

DialectName = Literal["nir", "snntorch", "sinabs", "rockpool", "spikingjelly", "norse"]
Readout = Literal["max", "sum", "mean", "last"]
Precision = Literal["fixed", "float"]
GpsMode = Literal["kalman", "smooth", "switch", "ignore"]
OrientationSource = Literal["log", "estimate"]


@dataclass(frozen=True)
class Stages:
    """Overrides of the stages around a navigation model's network. None keeps the model's own.

    rotations: the number of rotated copies of the input whose velocities are averaged.
    smooth: whether the adaptive filter runs.
    gps: how fixes are used.
    gps_noise: the standard deviation of a fix, in m per axis, that the Kalman filter assumes.
    orientation: `estimate` ignores the log's own orientation.
    """

    rotations: int | None = None
    smooth: bool | None = None
    gps: GpsMode | None = None
    gps_noise: float | None = None
    orientation: OrientationSource | None = None


def check_tolerance(name: str, value: float | None) -> None:
    if value is not None and not value >= 0:
        raise NirnavError(f"--{name}-tolerance is {value}; it must be 0 or more")


def check_choice(parameter: str, value: object, choices: Collection[str]) -> None:
    if not (isinstance(value, str) and value in choices):
        raise NirnavError(f"there is no {parameter} {value!r}; choose from {', '.join(choices)}")
