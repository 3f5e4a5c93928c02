"""Resampling from a recording's timestamps to a model's steps."""

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.errors import DataError
from nir_nav.kernels.caching import cached_njit
from nir_nav.navigation.io.recording import TRUTH, Recording

STEP_TOLERANCE = 1e-4  # of a step, by which a rounded timestamp may precede the step's end
MAX_TRUTH_GAP = 0.25  # s, or 1.5 sampling intervals of the truth if that is more
START_TIME, ELAPSED, STEP_COUNT = 0, 1, 2  # indices into a resampler's clock
LAST_VALUE, STEP_INTEGRAL = 0, 1  # rows of its state


def compute_step_edges(recording: Recording, rate: float) -> Floats:
    """Return (steps + 1,) recording times; step k covers edges[k] to edges[k + 1]."""
    step_count = int(recording.duration * rate + STEP_TOLERANCE)
    if step_count < 1:
        raise DataError(
            f"{recording.name} lasts {recording.duration:g} s, less than one step of the model "
            f"({1 / rate:g} s); t must be in seconds"
        )
    return np.asarray(recording.t[0] + np.arange(step_count + 1) / rate)


class Resampler:
    """The mean over each step of the linearly interpolated samples.

    Unlike decimation, this preserves the signal's integral and does not alias, at any rate and
    with any jitter. The first step starts at the first sample.
    """

    def __init__(self, rate: float, channel_count: int) -> None:
        self._rate = float(rate)
        self._clock = np.zeros(3)
        self._clock[START_TIME] = np.nan
        self._state = np.zeros((2, channel_count))

    def resample_chunk(self, t: Floats, values: Floats) -> Floats:
        """Return (steps, channels) for the steps that these samples complete."""
        return _compute_step_means(t, values, self._rate, self._clock, self._state)

    def get_last_edges(self, step_count: int) -> Floats:
        return _compute_last_edges(self._clock, step_count, self._rate)


@cached_njit()
def _compute_last_edges(clock: Floats, step_count: int, rate: float) -> Floats:
    steps = np.arange(clock[STEP_COUNT] - step_count, clock[STEP_COUNT] + 1)
    edges: Floats = clock[START_TIME] + steps / rate
    return edges


@cached_njit()
def _compute_step_means(
    t: Floats, values: Floats, rate: float, clock: Floats, state: Floats
) -> Floats:
    if np.isnan(clock[START_TIME]):
        clock[START_TIME] = t[0]
        state[LAST_VALUE] = values[0]
    first_step = int(clock[STEP_COUNT])
    stop_step = int((t[-1] - clock[START_TIME]) * rate + STEP_TOLERANCE)
    means = np.empty((stop_step - first_step, values.shape[1]))
    for sample in range(len(t)):
        time = t[sample] - clock[START_TIME]
        while True:
            completes_step = int(time * rate + STEP_TOLERANCE) > clock[STEP_COUNT]
            end_time = min(time, (clock[STEP_COUNT] + 1) / rate) if completes_step else time
            duration = end_time - clock[ELAPSED]
            fraction = duration / (time - clock[ELAPSED]) if time > clock[ELAPSED] else 1.0
            for channel in range(values.shape[1]):
                start_value = state[LAST_VALUE, channel]
                end_value = start_value + fraction * (values[sample, channel] - start_value)
                state[LAST_VALUE, channel] = end_value
                state[STEP_INTEGRAL, channel] += duration * 0.5 * (start_value + end_value)
                if completes_step:
                    row = int(clock[STEP_COUNT]) - first_step
                    means[row, channel] = state[STEP_INTEGRAL, channel] * rate
                    state[STEP_INTEGRAL, channel] = 0.0
            clock[ELAPSED] = end_time
            if not completes_step:
                break
            clock[STEP_COUNT] += 1
    return means


def interpolate_truth(recording: Recording, times: Floats) -> Floats:
    """Return (len(times), 2) m; NaN where the truth has a gap."""
    t, position = recording.select_measured(TRUTH)
    if len(t) < 2:
        raise DataError(
            f"{recording.name} has no true positions: columns x and y have values in {len(t)} "
            f"rows, and at least 2 are required"
        )
    values = np.stack([np.interp(times, t, position[:, axis]) for axis in (0, 1)], axis=1)
    next_indices = np.clip(np.searchsorted(t, times), 1, len(t) - 1)
    next_times = t[next_indices]
    previous_times = t[next_indices - 1]
    max_gap = max(MAX_TRUTH_GAP, 1.5 * float(np.median(np.diff(t))))
    is_interpolated = (next_times - previous_times <= max_gap) & (times >= t[0]) & (times <= t[-1])
    is_on_sample = np.minimum(np.abs(next_times - times), np.abs(previous_times - times)) < 1e-6
    values[~(is_interpolated | is_on_sample)] = np.nan
    return values
