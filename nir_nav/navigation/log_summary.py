"""What was read from a log, and which models can run on it. The JSON report has these fields."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.errors import DataError
from nir_nav.navigation.estimation.frames import BaseFrontEnd
from nir_nav.navigation.io.recording import SI_UNITS, Recording

MIN_GAP_INTERVALS = 3.0  # median sampling intervals


@dataclass(frozen=True)
class ChannelInfo:
    """After unit conversion. measured: the number of samples that are not blank."""

    name: str
    unit: str
    measured: int
    low: float
    high: float


@dataclass(frozen=True)
class LogInfo:
    """gaps: the number of intervals of more than three times the median.

    models: for each pretrained spiking model, why it cannot run on this log, or None if it can.
    notes: what reading the log detected or converted.
    """

    name: str
    simulated: bool
    samples: int
    duration: float
    rate: float
    gaps: int
    longest_gap: float
    channels: list[ChannelInfo]
    models: dict[str, str | None]
    notes: list[str]


def summarize_log(recording: Recording, front_ends: Mapping[str, BaseFrontEnd]) -> LogInfo:
    """front_ends: by model name."""
    intervals = np.diff(recording.t)
    median_interval = float(np.median(intervals[intervals > 0])) if intervals.any() else np.nan
    errors = {
        front_end: _find_error(front_end, recording) for front_end in set(front_ends.values())
    }
    return LogInfo(
        name=recording.name,
        simulated=recording.simulated,
        samples=len(recording.t),
        duration=recording.duration,
        rate=1 / median_interval,
        gaps=int(np.sum(intervals > MIN_GAP_INTERVALS * median_interval)),
        longest_gap=float(intervals.max()),
        channels=[_summarize_channel(name, values) for name, values in recording.channels.items()],
        models={name: errors[front_end] for name, front_end in front_ends.items()},
        notes=list(recording.notes),
    )


def _summarize_channel(name: str, values: Floats) -> ChannelInfo:
    measured = values[np.isfinite(values)]
    low, high = (float(measured.min()), float(measured.max())) if measured.size else (np.nan,) * 2
    return ChannelInfo(name, SI_UNITS.get(name, ""), measured.size, low, high)


def _find_error(front_end: BaseFrontEnd, recording: Recording) -> str | None:
    try:
        front_end.compute_frames(recording)
    except DataError as error:
        return str(error)
    return None
