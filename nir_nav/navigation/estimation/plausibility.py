"""Physical plausibility checks, so that a wrong unit or convention never yields a wrong track."""

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.errors import DataError
from nir_nav.navigation.estimation.comparison import SensorComparison
from nir_nav.navigation.estimation.notes import ESTIMATE_ADVICE
from nir_nav.navigation.io.recording import GRAVITY, Recording

MAX_TILT = 35.0  # degrees between mean specific force and the vertical; running reaches 22
MAX_FORCE = 2000.0  # m/s^2, beyond the range of any navigation accelerometer
MAX_ANGULAR_RATE = 100.0  # rad/s, likewise for a gyroscope
MAX_STATIONARY_ANGULAR_RATE = 4.0  # rad/s; the limit grows by 1 per m/s^2 of acceleration
MIN_COMPARISON_RATE = 0.05  # rad/s rms; below it, noise dominates gyroscope and orientation
MIN_COMPARISON_BLOCK_COUNT = 10
MAX_ROTATION_RATIO = 4.0  # between the gyroscope's rms rotation and the orientation's
MIN_AXIS_COSINE = 0.5  # between their axes of rotation
MAX_BLOCK_RESIDUAL = 0.5  # rad; a few blocks beyond it are jumps, and no evidence of a unit
MAX_SAMPLE_RATE = 1100.0  # Hz; a time unit that implies more is not suggested
TIME_UNITS = {"ms": 1e-3, "us": 1e-6, "ns": 1e-9}


def check_sample_rate(recording: Recording, min_rate: float) -> None:
    """Reject a sample rate below `min_rate` Hz."""
    intervals = np.diff(recording.t)
    median_interval = float(np.median(intervals[intervals > 0])) if intervals.any() else 0.0
    if median_interval <= 1.01 / min_rate:
        return
    remedy = f"record at {min_rate:g} Hz or more"
    for unit, seconds in TIME_UNITS.items():
        if min_rate / 1.01 <= (rate := 1 / (median_interval * seconds)) <= MAX_SAMPLE_RATE:
            remedy = (
                f"if t is in {unit} ({rate:.4g} Hz), pass --unit time={unit}; otherwise {remedy}"
            )
            break
    raise DataError(
        f"{recording.name}: the median sample interval is {median_interval:.3g} s "
        f"({1 / median_interval:.3g} Hz), but the model needs at least {min_rate:g} Hz; {remedy}"
    )


def normalize_quaternions(recording: Recording, quaternions: Floats) -> Floats:
    norms = np.linalg.norm(quaternions, axis=1, keepdims=True)
    invalid_rows = np.flatnonzero(np.abs(norms - 1) > 0.05)
    if invalid_rows.size:
        row = invalid_rows[0]
        raise DataError(
            f"{recording.locate_sample(row)}: the quaternion qw, qx, qy, qz has length "
            f"{norms[row, 0]:.3g}, not 1 (tolerance 0.05); correct it or delete the row"
        )
    return np.asarray(quaternions / norms)


def unwrap_heading(recording: Recording, column_name: str, heading: Floats) -> Floats:
    """Return `heading` without its discontinuities of 2 pi."""
    changes = np.abs((np.diff(heading) + np.pi) % (2 * np.pi) - np.pi)
    if np.ptp(heading) > 4 * np.pi and (jump_fraction := np.mean(changes > 1.0)) > 0.02:
        raise DataError(
            f"{recording.name}: column {column_name!r} changes by more than 1.0 rad in "
            f"{jump_fraction:.1%} of samples (limit 2%); if the unit is degrees, pass --unit "
            f"heading=deg"
        )
    return np.unwrap(heading)


def check_force(recording: Recording, force: Floats) -> None:
    median_norm = float(np.median(np.sqrt(np.einsum("ij,ij->i", force, force))))
    if not 0.5 * GRAVITY < median_norm < 5 * GRAVITY:
        raise DataError(
            f"{recording.name}: ax, ay, az have a median norm of {median_norm:.3g}, outside 0.5 to "
            f"5 times gravity's 9.8 m/s^2; if the unit is g, pass --unit acceleration=g; if "
            f"gravity was subtracted, --unit gravity=removed"
        )
    check_range(recording, force, MAX_FORCE, "an acceleration", "m/s^2")


def check_gyroscope_unit(recording: Recording, force: Floats, angular_rate: Floats) -> None:
    """Reject a rotation too fast for the acceleration, in a log with no orientation to compare."""
    rate_quartile, acceleration_quartile = (
        float(np.quantile(np.linalg.norm(vectors, axis=1), 0.75))
        for vectors in (angular_rate, force - force.mean(axis=0))
    )
    limit = MAX_STATIONARY_ANGULAR_RATE + acceleration_quartile
    if rate_quartile > limit:
        raise DataError(
            f"{recording.name}: the norm of gx, gy, gz has an upper quartile of "
            f"{rate_quartile:.3g} (limit {limit:.3g} rad/s at this acceleration); if the unit is "
            f"deg/s, pass --unit rate=deg/s"
        )


def compute_tilt(force: Floats) -> Floats:
    """Return the degrees between world-frame `force` (..., 3) and the upward vertical."""
    return np.asarray(np.degrees(np.arctan2(np.hypot(force[..., 0], force[..., 1]), force[..., 2])))


def is_gravity_upward(comparison: SensorComparison) -> bool:
    mean_force = comparison.force.mean(axis=0)
    return bool(compute_tilt(mean_force) <= MAX_TILT and mean_force[2] >= 0.5 * GRAVITY)


def check_gravity(
    recording: Recording, comparison: SensorComparison, *, is_estimated: bool = False
) -> None:
    """Require the world-frame specific force to average to gravity, pointing up."""
    if is_gravity_upward(comparison):
        return
    x, y, z = comparison.force.mean(axis=0)
    remedy = (
        "they must include gravity, and share the axes of gx, gy, gz, which must be in rad/s (see "
        "--unit rate=deg/s)"
        if is_estimated
        else "if gravity was subtracted, pass --unit gravity=removed; otherwise qw, qx, qy, qz do "
        f"not rotate the device frame into a world frame with z up, so {ESTIMATE_ADVICE}"
    )
    raise DataError(
        f"{recording.name}: rotated by the {'estimated ' * is_estimated}orientation, ax, ay, az "
        f"average to ({x:.1f}, {y:.1f}, {z:.1f}) instead of (0, 0, 9.8) from t = "
        f"{recording.t[0]:.1f} s on; {remedy}"
    )


def has_rotation(comparison: SensorComparison) -> bool:
    """Whether the device rotates enough for the gyroscope and the orientation to be compared."""
    gyroscope, orientation = _select_rotations(comparison)
    min_rotation = MIN_COMPARISON_RATE * comparison.block_duration
    return len(gyroscope) >= MIN_COMPARISON_BLOCK_COUNT and (
        _compute_rms(orientation) > min_rotation or _compute_rms(gyroscope) > 10 * min_rotation
    )


def is_rotation_confirmed(comparison: SensorComparison) -> bool:
    """Whether the gyroscope and the orientation both rotate, about the same axes."""
    return has_rotation(comparison) and _compute_axis_cosine(comparison) >= MIN_AXIS_COSINE


def check_angular_rate(
    recording: Recording, comparison: SensorComparison, *, is_estimated: bool = False
) -> None:
    """Require the gyroscope to be consistent with the orientation over the whole recording."""
    if not has_rotation(comparison):
        return
    gyroscope, orientation = _select_rotations(comparison)
    rms_ratio = _compute_rms(gyroscope) / max(_compute_rms(orientation), 1e-9)
    if not 1 / MAX_ROTATION_RATIO < rms_ratio < MAX_ROTATION_RATIO:
        raise DataError(
            f"{recording.name}: gx, gy, gz integrate to {rms_ratio:.3g} times the orientation's "
            f"rotation (limits 0.25 to 4); if the unit is deg/s, pass --unit rate=deg/s; if t is "
            f"not in seconds, --unit time=..."
        )
    if (cosine := _compute_axis_cosine(comparison)) < MIN_AXIS_COSINE:
        remedy = (
            "gx, gy, gz must have the axes of ax, ay, az"
            if is_estimated
            else f"if gx, gy, gz have the axes and signs of ax, ay, az, {ESTIMATE_ADVICE}"
        )
        raise DataError(
            f"{recording.name}: gx, gy, gz and the orientation rotate about different axes (median "
            f"cosine {cosine:.2f}, minimum {MIN_AXIS_COSINE:g}); {remedy}"
        )


def _select_rotations(comparison: SensorComparison) -> tuple[Floats, Floats]:
    """Return the gyroscope's and the orientation's rotations, without those of isolated jumps."""
    is_jump = np.abs(comparison.residual[:, 2]) > MAX_BLOCK_RESIDUAL
    is_selected = ~is_jump | (is_jump.mean() > 0.05)
    return comparison.gyroscope[is_selected], comparison.orientation[is_selected]


def _compute_rms(values: Floats) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _compute_axis_cosine(comparison: SensorComparison) -> float:
    """Return the median cosine between the two axes, over the quarter of largest rotations."""
    gyroscope, orientation = _select_rotations(comparison)
    norm_products = np.linalg.norm(gyroscope, axis=1) * np.linalg.norm(orientation, axis=1)
    is_large = norm_products >= np.quantile(norm_products, 0.75)
    dot_products = np.sum(gyroscope * orientation, axis=1)
    return float(np.median(dot_products[is_large] / np.maximum(norm_products[is_large], 1e-12)))


def check_range(
    recording: Recording, values: Floats, limit: float, quantity: str, unit: str
) -> None:
    invalid_rows = np.flatnonzero(np.abs(values).max(axis=1) > limit)
    if invalid_rows.size:
        row = invalid_rows[0]
        raise DataError(
            f"{recording.locate_sample(row)}: {quantity} of {np.abs(values[row]).max():g} exceeds "
            f"any sensor's range (limit {limit:g} {unit}); check the unit, or delete the row"
        )
