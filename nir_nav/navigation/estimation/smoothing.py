"""Spike-IMU's adaptive multi-scale smoothing filter (AMSF), equations 7 to 9 of that paper."""

import numpy as np
from numba import njit
from pydantic import Field, PositiveFloat

from nir_nav.arrays import Array, Floats
from nir_nav.kernels.caching import cached_njit
from nir_nav.settings import Settings

MIN_MEDIAN_STEP = 0.01  # relative change of a running median per step
MIN_MEDIAN = 1e-6  # m/s
STD_MEDIAN, TREND_MEDIAN, LAST_MEAN_X, LAST_MEAN_Y, STATE_SIZE = range(5)  # columns, for each scale


class Smoothing(Settings):
    """A centered moving average that narrows where the velocity is changing.

    The defaults are the paper's 50, 80 and 100 samples at 200 Hz, in seconds.
    """

    narrowest: PositiveFloat = 0.25
    widest: float = Field(0.5, gt=0, le=60)
    scales: tuple[PositiveFloat, ...] = Field((0.25, 0.4, 0.5), min_length=1)


class Smoother:
    """Returns each step's velocity with a delay of `lag` steps, and the remainder at the end."""

    def __init__(self, settings: Smoothing, rate: float) -> None:
        scales = np.array(settings.scales)
        self._window_bounds = np.array([settings.narrowest, settings.widest]) * rate
        self._half_widths = np.rint(scales * rate / 2).astype(np.int64)
        self._weights = 1 / scales / np.sum(1 / scales)
        self._state = np.zeros((len(scales), STATE_SIZE))
        self._buffer: Floats = np.zeros((0, 2))
        self._next_index = 0  # of the first buffered step that has not been returned
        self._output_count = 0
        self.lag = int(max(*self._half_widths, *np.rint(self._window_bounds / 2)))

    def smooth_velocity(self, velocity: Floats, *, is_last: bool = False) -> Floats:
        buffer = np.concatenate([self._buffer, velocity])
        stop = len(buffer) if is_last else max(self._next_index, len(buffer) - self.lag)
        smoothed = _smooth_velocity(
            buffer, self._next_index, stop, self._output_count,
            self._window_bounds, self._half_widths, self._weights, self._state,
        )  # fmt: skip
        discard_count = max(0, stop - self.lag)
        self._buffer = buffer[discard_count:]
        self._next_index = stop - discard_count
        self._output_count += len(smoothed)
        return smoothed


@cached_njit()
def _smooth_velocity(
    velocity: Floats,
    start: int,
    stop: int,
    output_count: int,
    window_bounds: Floats,
    half_widths: Array,
    weights: Floats,
    state: Floats,
) -> Floats:
    """Smooth both axes with the same window, so that the filter is rotation-equivariant."""
    min_window, max_window = window_bounds
    smoothed = np.empty((stop - start, 2))
    for step in range(start, stop):
        variability = 0.0
        median_step = max(MIN_MEDIAN_STEP, 1 / np.sqrt(output_count + step - start + 1))
        for scale in range(len(half_widths)):
            mean_x, mean_y, std = _compute_moments(velocity, step, half_widths[scale])
            trend = np.hypot(mean_x - state[scale, LAST_MEAN_X], mean_y - state[scale, LAST_MEAN_Y])
            state[scale, LAST_MEAN_X] = mean_x
            state[scale, LAST_MEAN_Y] = mean_y
            for column, value, exponent in ((STD_MEDIAN, std, 2), (TREND_MEDIAN, trend, 1)):
                # Scaled up and down by equal factors, the estimate converges to the median.
                median = max(state[scale, column] or value, MIN_MEDIAN)
                factor = 1 + median_step
                state[scale, column] = median * factor if value > median else median / factor
                variability += weights[scale] * (value / median) ** exponent
        window = min_window + (max_window - min_window) / (1 + variability)
        mean_x, mean_y, _ = _compute_moments(velocity, step, int(np.rint(window / 2)))
        smoothed[step - start, 0] = mean_x
        smoothed[step - start, 1] = mean_y
    return smoothed


@njit(inline="always")
def _compute_moments(velocity: Floats, step: int, half_width: int) -> tuple[float, float, float]:
    """Return the mean x, the mean y and the standard deviation of the window around `step`."""
    sum_x = 0.0
    sum_y = 0.0
    sum_of_squares = 0.0
    start = max(step - half_width, 0)
    stop = min(step + half_width + 1, len(velocity))
    for row in range(start, stop):
        sum_x += velocity[row, 0]
        sum_y += velocity[row, 1]
        sum_of_squares += velocity[row, 0] ** 2 + velocity[row, 1] ** 2
    mean_x = sum_x / (stop - start)
    mean_y = sum_y / (stop - start)
    variance = sum_of_squares / (stop - start) - mean_x * mean_x - mean_y * mean_y
    return mean_x, mean_y, np.sqrt(max(variance, 0.0))
