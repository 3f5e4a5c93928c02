"""Merging sensors that have separate timestamps into one Recording."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nir_nav.arrays import Array, Floats
from nir_nav.errors import DataError
from nir_nav.navigation.io import recording as columns
from nir_nav.navigation.io.reading import Reading
from nir_nav.navigation.io.recording import Recording

MAX_MEASUREMENT_AGE_S = 1.0  # an older measurement is discarded
MAX_REORDERING_S = 1.0  # a larger step backwards is a clock reset
MIN_GAP_S = 0.1  # a shorter interval is always interpolated
MIN_GAP_INTERVALS = 3.0  # median sampling intervals
MAX_UPSAMPLED_INTERVAL_S = 0.0404  # a sensor slower than 25 Hz is not upsampled
MAX_ORIENTATION_TRIM_S = 1.0  # of IMU samples that may be dropped for lack of an orientation


class SensorSeries(NamedTuple):
    """t: (rows,) s. values: (rows, channels), in canonical units and column order."""

    t: Floats
    values: Floats

    @classmethod
    def from_table(cls, table: Floats) -> SensorSeries:
        """table: (rows, 1 + channels), with the time first."""
        return cls(table[:, 0], table[:, 1:])

    def select_rows(self, rows: Array | slice) -> SensorSeries:
        return SensorSeries(self.t[rows], self.values[rows])


def merge_sensors(
    name: str,
    reading: Reading,
    *,
    accelerometer: SensorSeries | None,
    gyroscope: SensorSeries | None,
    orientation: SensorSeries | None = None,
    magnetometer: SensorSeries | None = None,
    fixes: SensorSeries | None = None,
    truth: SensorSeries | None = None,
    notes: Sequence[str] = (),
) -> Recording:
    """Interpolate the sensors to the sample times of the accelerometer or of the gyroscope.

    A gap in either of those two remains a gap in `t`. `reading.units` applies to the result.
    fixes: latitude, longitude and stated accuracy.
    """
    notes = list(notes)
    gyroscope = _require_sensor(name, "gyroscope", gyroscope, notes)
    accelerometer = _require_sensor(name, "accelerometer", accelerometer, notes)
    t = _select_sample_times(name, accelerometer, gyroscope, notes)
    values: dict[str, Floats] = {}
    if orientation := _clean_series(name, "orientation", orientation, notes):
        t, values = _merge_orientation(t, orientation, notes)
    values = (
        _interpolate_series(t, accelerometer, columns.ACCELERATION)
        | _interpolate_series(t, gyroscope, columns.ANGULAR_RATE)
        | values
    )
    if magnetometer:
        values |= resample_zero_order_hold(t, *magnetometer, columns.MAGNETIC)
    if fixes:
        is_current = _is_current(t, fixes.t)
        if dropped_count := np.count_nonzero(~is_current & (fixes.t < t[-1])):
            notes.append(
                f"Ignored {dropped_count} of {len(fixes.t)} GPS fixes, which are from before the "
                f"first IMU sample or from a gap."
            )
        values |= assign_fixes(t, *fixes.select_rows(is_current))
    if truth:
        values |= assign_to_samples(t, *truth.select_rows(_is_current(t, truth.t)), columns.TRUTH)
    values = reading.convert_to_canonical({"t": t} | values)
    return Recording(name, values.pop("t"), values, notes=tuple(notes))


def add_series(base: SensorSeries, addend: SensorSeries) -> SensorSeries | None:
    """Return the sum at the times of `base` that `addend` covers; None if it spans no time."""
    addend = SensorSeries(*_sort_finite_rows(*addend))
    if len(addend.t) < 2 or not np.ptp(addend.t):
        return None
    base = base.select_rows(_is_covered(base.t, addend.t))
    interpolated = [np.interp(base.t, addend.t, values) for values in addend.values.T]
    return SensorSeries(base.t, base.values + np.column_stack(interpolated))


def assign_fixes(t: Floats, source_times: Floats, fixes: Floats) -> dict[str, Floats]:
    """fixes: (rows, 3) latitude, longitude and accuracy in m.

    An accuracy of 0 or NaN is not stated, and a negative one marks an invalid fix.
    """
    accuracy = np.nan_to_num(fixes[:, 2], posinf=-1)
    is_valid = (accuracy >= 0) & fixes[:, :2].any(axis=1)
    table = np.column_stack([fixes[:, :2], accuracy])[is_valid]
    values = assign_to_samples(
        t, source_times[is_valid], table, columns.GEODETIC + columns.GPS_ACCURACY
    )
    (name,) = columns.GPS_ACCURACY
    if values and ((stated := values.pop(name)) > 0).any():
        values[name] = np.where(stated > 0, stated, np.nan)
    return values


def resample_zero_order_hold(
    t: Floats, source_times: Floats, values: Floats, names: Sequence[str]
) -> dict[str, Floats]:
    """Return the latest row of `values` at each time in `t`, so that resampling is causal."""
    source_times, values = _sort_finite_rows(source_times, values)
    if not len(source_times):
        return {}
    latest = np.maximum(np.searchsorted(source_times, t, side="right") - 1, 0)
    is_recent = np.abs(t - source_times[latest]) <= MAX_MEASUREMENT_AGE_S
    table = np.where(is_recent[:, None], values[latest], np.nan)
    return dict(zip(names, table.T, strict=True))


def assign_to_samples(
    t: Floats, source_times: Floats, values: Floats, names: Sequence[str]
) -> dict[str, Floats]:
    """Assign each row of `values` to the first sample at or after its time; the others are NaN."""
    source_times, values = _sort_finite_rows(source_times, values)
    in_range = (source_times >= t[0] - MAX_MEASUREMENT_AGE_S) & (source_times <= t[-1])
    table = np.full((len(t), len(names)), np.nan)
    table[np.searchsorted(t, source_times[in_range] - 1e-6)] = values[in_range]
    return dict(zip(names, table.T, strict=True)) if in_range.any() else {}


def _require_sensor(
    name: str, sensor: str, series: SensorSeries | None, notes: list[str]
) -> SensorSeries:
    if series := _clean_series(name, sensor, series, notes):
        return series
    raise DataError(
        f"{name} has no {sensor} samples; record again with both the gyroscope and the "
        f"accelerometer (gravity included) enabled"
    )


def _clean_series(
    name: str, sensor: str, series: SensorSeries | None, notes: list[str]
) -> SensorSeries | None:
    """Return the complete rows in time order, or None if they span no time."""
    if series is None:
        return None
    times = series.t[np.isfinite(series.t)]
    if (reset_indices := np.flatnonzero(np.diff(times) < -MAX_REORDERING_S)).size:
        index = reset_indices[0]
        raise DataError(
            f"{name}: the {sensor}'s time runs backwards, from {times[index]:.3f} to "
            f"{times[index + 1]:.3f} s; split the log where the clock was reset"
        )
    cleaned = SensorSeries(*_sort_finite_rows(*series))
    if len(cleaned.t) < 2 or cleaned.t[0] == cleaned.t[-1]:
        return None
    if dropped_count := len(series.t) - len(cleaned.t):
        notes.append(f"Dropped {dropped_count} of {len(series.t)} {sensor} rows with no value.")
    return cleaned


def _select_sample_times(
    name: str, accelerometer: SensorSeries, gyroscope: SensorSeries, notes: list[str]
) -> Floats:
    """Return the faster sensor's times at which the slower one was also recording."""
    faster, slower = sorted((gyroscope.t, accelerometer.t), key=_compute_median_interval)
    if _compute_median_interval(slower) > MAX_UPSAMPLED_INTERVAL_S:
        faster, slower = slower, faster  # so that the recording shows the limiting rate
    t: Floats = faster[_is_covered(faster, slower)]
    ranges = (
        f"accelerometer covers {accelerometer.t[0]:.1f} to {accelerometer.t[-1]:.1f} s and the "
        f"gyroscope {gyroscope.t[0]:.1f} to {gyroscope.t[-1]:.1f} s"
    )
    if len(t) < 2:
        raise DataError(f"{name}: the {ranges}, with no overlap; use the files of one recording")
    if max(np.ptp(faster), np.ptp(slower)) - np.ptp(t) > MAX_MEASUREMENT_AGE_S:
        notes.append(f"The {ranges}; only the overlap is used.")
    return t


def _merge_orientation(
    t: Floats, orientation: SensorSeries, notes: list[str]
) -> tuple[Floats, dict[str, Floats]]:
    """Return `t`, trimmed to the orientation's range, and the quaternions; none if incomplete."""
    orientation = orientation.select_rows(orientation.values.any(axis=1))
    if len(orientation.t) < 2 or not np.ptp(orientation.t):
        notes.append("The log's orientation has no measured values, so it is not used.")
        return t, {}
    interval = _compute_median_interval(t)
    orientation_interval = _compute_median_interval(orientation.t)
    if orientation_interval > max(MAX_UPSAMPLED_INTERVAL_S, 1.5 * interval):
        notes.append(
            f"The log's orientation has only {1 / orientation_interval:.3g} samples a second, so "
            f"it is not used."
        )
        return t, {}
    is_covered = _is_covered(t, orientation.t)
    missing_duration = np.count_nonzero(~is_covered) * interval
    # An isolated sample may be dropped; a longer dropout would become a gap that the IMU lacks.
    interior_duration = np.count_nonzero(~np.trim_zeros(is_covered)) * interval
    if (
        missing_duration > MAX_ORIENTATION_TRIM_S
        or interior_duration > MIN_GAP_S
        or np.count_nonzero(is_covered) < 2
    ):
        notes.append(
            f"The log's orientation is missing for {missing_duration:.1f} s, so it is not used."
        )
        return t, {}
    t = t[is_covered]
    quaternions = orientation.values.copy()
    # q and -q are the same rotation, and interpolation needs consecutive rows in one hemisphere.
    is_flipped = np.einsum("ij,ij->i", quaternions[1:], quaternions[:-1]) < 0
    quaternions[1:] *= np.cumprod(np.where(is_flipped, -1.0, 1.0))[:, None]
    return t, _interpolate_series(t, SensorSeries(orientation.t, quaternions), columns.ORIENTATION)


def _interpolate_series(t: Floats, series: SensorSeries, names: Sequence[str]) -> dict[str, Floats]:
    if np.array_equal(t, series.t):  # keeps rows with repeated timestamps distinct
        return dict(zip(names, series.values.T, strict=True))
    return {
        name: np.interp(t, series.t, values)
        for name, values in zip(names, series.values.T, strict=True)
    }


def _compute_median_interval(times: Floats) -> float:
    intervals = np.diff(times)
    return float(np.median(intervals[intervals > 0]))


def _is_covered(t: Floats, source_times: Floats) -> Array:
    """Whether each time is on a source sample, or between two that no gap separates."""
    max_interval = max(MIN_GAP_S, MIN_GAP_INTERVALS * _compute_median_interval(source_times))
    padded = np.concatenate([[-np.inf], source_times, [np.inf]])
    previous = np.searchsorted(source_times, t, side="right")
    return np.asarray((padded[previous] == t) | (np.diff(padded)[previous] <= max_interval))


def _is_current(t: Floats, source_times: Floats) -> Array:
    """Whether a sample follows each source time within MAX_MEASUREMENT_AGE_S."""
    next_times = np.append(t, np.inf)[np.searchsorted(t, source_times - 1e-6)]
    return np.asarray(next_times - source_times <= MAX_MEASUREMENT_AGE_S)


def _sort_finite_rows(times: Floats, values: Floats) -> tuple[Floats, Floats]:
    finite_indices = np.flatnonzero(np.isfinite(times) & np.isfinite(values).all(axis=1))
    order = finite_indices[np.argsort(times[finite_indices], kind="stable")]
    return times[order], values[order]
