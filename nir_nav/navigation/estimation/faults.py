"""A carried device's sensors, checked against each other and repaired where that is safe."""

from dataclasses import replace

import numpy as np

from nir_nav.arrays import Array, Floats
from nir_nav.errors import DataError
from nir_nav.navigation.estimation import plausibility, stuck_sensors, yaw_jumps
from nir_nav.navigation.estimation.comparison import (
    SensorComparison,
    compare_sensors,
    iterate_parts,
    replace_rows,
)
from nir_nav.navigation.estimation.notes import ESTIMATE_ADVICE, append_notes, format_span
from nir_nav.navigation.estimation.orientation import estimate_orientation
from nir_nav.navigation.io.recording import (
    ACCELERATION,
    ANGULAR_RATE,
    MAGNETIC,
    ORIENTATION,
    Recording,
)

TILT_WINDOW = 3.0  # s
MAX_WINDOW_TILT = 80.0  # degrees; a phone in a runner's hand reaches 67
GYROSCOPE_WINDOW = 3.0  # s in which the gyroscope must follow the orientation
ORIENTATION_WINDOW = 8.0  # s, the reverse; a phone may hold its orientation repeatedly
MIN_ROTATION_RATE = 0.05  # rad/s, below which a block's rotations are not compared
MIN_ROTATION_RATIO = 0.2  # of one sensor's rotation in a block to the other's
MAX_MISSED_FRACTION = 0.85  # of a window's blocks, in which that ratio may be lower
# For each misplaced order of w, x, y, z in the columns qw, qx, qy, qz, the columns that hold them.
QUATERNION_ORDERS = (("qz", "qw", "qx", "qy"), ("qx", "qy", "qz", "qw"))


def repair_recording(
    recording: Recording, *, uses_orientation: bool, uses_magnetometer: bool
) -> Recording:
    """Return the recording with a usable orientation, and a note for each repair.

    uses_orientation: whether to prefer the log's own orientation to an estimate.
    """
    uses_orientation &= not set(ORIENTATION).isdisjoint(recording.channels)
    for part in iterate_parts(recording):
        plausibility.check_force(part, part.dense(ACCELERATION + ANGULAR_RATE)[:, :3])
        if uses_orientation:
            plausibility.normalize_quaternions(part, part.dense(ORIENTATION))
    stuck_sensors.check_accelerometer(recording)
    if uses_orientation and not stuck_sensors.has_placeholder_orientation(recording):
        recording = _repair_with_orientation(recording)
    else:
        if uses_orientation:
            note = (
                "The log's orientation is a placeholder (the identity), so one was estimated from "
                "the gyroscope and the accelerometer; the track's heading is arbitrary without GPS."
            )
            recording = append_notes(recording, [note])
        recording = _add_estimated_orientation(recording, uses_magnetometer=uses_magnetometer)
    for part in iterate_parts(recording):
        plausibility.check_range(
            part,
            part.dense(ANGULAR_RATE),
            plausibility.MAX_ANGULAR_RATE,
            "an angular rate",
            "rad/s",
        )
    return recording


def _repair_with_orientation(recording: Recording) -> Recording:
    recording = stuck_sensors.repair_gyroscope(recording)
    recording = stuck_sensors.repair_leading_identities(recording)
    recording = stuck_sensors.repair_frozen_orientation(recording)
    comparison = compare_sensors(recording)
    if not plausibility.is_gravity_upward(comparison) and (
        reordered := _reorder_quaternion(recording, comparison)
    ):
        recording = reordered
        comparison = compare_sensors(recording)
    _check_inversion(recording, comparison)
    plausibility.check_gravity(recording, comparison)
    _check_missed_rotation(recording, comparison)
    plausibility.check_angular_rate(recording, comparison)
    _check_tilt(recording, comparison)
    repaired = yaw_jumps.repair_yaw_jumps(recording, comparison)
    if repaired is not recording:
        comparison = compare_sensors(repaired)
    yaw_jumps.check_yaw_slews(repaired, comparison)
    return yaw_jumps.report_yaw_corrections(repaired, comparison)


def _add_estimated_orientation(recording: Recording, *, uses_magnetometer: bool) -> Recording:
    channels = {
        name: values for name, values in recording.channels.items() if name not in ORIENTATION
    }
    recording = stuck_sensors.repair_gyroscope(replace(recording, channels=channels))
    force = recording.dense(ACCELERATION)
    angular_rate = recording.dense(ANGULAR_RATE)
    plausibility.check_gyroscope_unit(recording, force, angular_rate)
    magnetic = recording.dense(MAGNETIC) if uses_magnetometer else None
    quaternions, restart_indices = estimate_orientation(recording.t, force, angular_rate, magnetic)
    recording = replace_rows(recording, ORIENTATION, slice(None), quaternions)
    comparison = compare_sensors(recording)
    plausibility.check_gravity(recording, comparison, is_estimated=True)
    plausibility.check_angular_rate(recording, comparison, is_estimated=True)
    notes = [
        f"Without an orientation, a turn in the gap "
        f"{format_span(recording, slice(index - 1, index + 1))} is unknown; none was assumed, so "
        f"the later track may be rotated."
        for index in restart_indices
        if magnetic is None
    ]
    return append_notes(recording, notes, "gaps with an unknown turn")


def _reorder_quaternion(recording: Recording, comparison: SensorComparison) -> Recording | None:
    """Return the recording with the order of components that both other sensors confirm."""
    if plausibility.is_rotation_confirmed(comparison):
        return None
    for order in QUATERNION_ORDERS:
        columns = {
            name: recording.channels[source]
            for name, source in zip(ORIENTATION, order, strict=True)
        }
        candidate = replace(recording, channels={**recording.channels, **columns})
        candidate_comparison = compare_sensors(candidate)
        if plausibility.is_gravity_upward(candidate_comparison) and (
            plausibility.is_rotation_confirmed(candidate_comparison)
            or not plausibility.has_rotation(candidate_comparison)
        ):
            note = (
                f"The quaternion's components are in the wrong order; w, x, y, z were read from "
                f"{', '.join(order)}, which agrees with gravity and the gyroscope."
            )
            return append_notes(candidate, [note])
    return None


def _check_inversion(recording: Recording, comparison: SensorComparison) -> None:
    """Reject gravity that points down. Its two causes give mirrored tracks and the same data."""
    is_inverted = _compute_window_tilts(comparison) > 180 - plausibility.MAX_TILT
    if not is_inverted.any() or (
        plausibility.has_rotation(comparison) and not plausibility.is_rotation_confirmed(comparison)
    ):
        return
    span = _locate_windows(comparison, is_inverted, TILT_WINDOW)
    remedy = (
        "if az reads -9.8 when the device lies face up, pass --unit acceleration=-m/s2 (or -g); if "
        "it reads +9.8, the orientation's world has z down, so pass --orientation estimate; the "
        "wrong choice mirrors the track"
        if is_inverted.mean() > 0.9
        else "correct the signs of ax, ay, az in those rows, or delete the rows"
    )
    raise DataError(
        f"{recording.locate_sample(span.start)}: rotated by the quaternion into a world with z up, "
        f"ax, ay, az point down {format_span(recording, span)}; {remedy}"
    )


def _check_tilt(recording: Recording, comparison: SensorComparison) -> None:
    tilts = _compute_window_tilts(comparison)
    if tilts.max() > MAX_WINDOW_TILT:
        span = _locate_windows(comparison, tilts > MAX_WINDOW_TILT, TILT_WINDOW)
        raise DataError(
            f"{recording.locate_sample(span.start)}: the orientation's vertical is over "
            f"{MAX_WINDOW_TILT:g} degrees from the accelerometer's {format_span(recording, span)}; "
            f"{ESTIMATE_ADVICE}"
        )


def _check_missed_rotation(recording: Recording, comparison: SensorComparison) -> None:
    """Reject a span of motion in which only one of the gyroscope and the orientation rotates."""
    gyroscope = comparison.gyroscope
    orientation = comparison.orientation
    if span := _find_missed_rotation(comparison, orientation, gyroscope, ORIENTATION_WINDOW):
        raise DataError(
            f"{recording.locate_sample(span.start)}: the orientation shows under a fifth of the "
            f"gyroscope's rotation {format_span(recording, span)}; if gx, gy, gz are in deg/s, "
            f"pass --unit rate=deg/s; otherwise {ESTIMATE_ADVICE}"
        )
    if span := _find_missed_rotation(comparison, gyroscope, orientation, GYROSCOPE_WINDOW):
        raise DataError(
            f"{recording.locate_sample(span.start)}: gx, gy, gz show under a fifth of the "
            f"orientation's rotation {format_span(recording, span)}; if t is not in seconds, pass "
            f"--unit time=...; if they are in rad/s, omit --unit rate=deg/s; otherwise the "
            f"gyroscope failed, so delete those rows or record again"
        )


def _find_missed_rotation(
    comparison: SensorComparison, rotation: Floats, reference: Floats, duration: float
) -> slice | None:
    """Return the first span of motion in which `rotation` stays far smaller than `reference`."""
    length = comparison.count_blocks(duration)
    mean_force = comparison.sum_windows(comparison.force, duration) / length
    mean_square_force = comparison.sum_windows(comparison.force**2, duration) / length
    force_variance = (mean_square_force - mean_force**2).sum(axis=1)
    reference_angle = np.linalg.norm(reference, axis=1)
    is_compared = reference_angle > MIN_ROTATION_RATE * comparison.block_duration
    is_missed = np.linalg.norm(rotation, axis=1) < MIN_ROTATION_RATIO * reference_angle
    compared_count = comparison.sum_windows(1.0 * is_compared, duration)
    missed_count = comparison.sum_windows(1.0 * (is_compared & is_missed), duration)
    is_faulty = (
        (force_variance > stuck_sensors.MIN_MOVING_FORCE_STD**2)
        & (compared_count > length / 2)
        & (missed_count > MAX_MISSED_FRACTION * compared_count)
    )
    return _locate_windows(comparison, is_faulty, duration) if is_faulty.any() else None


def _compute_window_tilts(comparison: SensorComparison) -> Array:
    return plausibility.compute_tilt(comparison.sum_windows(comparison.force, TILT_WINDOW))


def _locate_windows(comparison: SensorComparison, is_faulty: Array, duration: float) -> slice:
    """Return the samples of the first run of faulty windows of `duration` s."""
    first = int(is_faulty.argmax())
    last = first + int(np.append(is_faulty[first:], False).argmin()) - 1
    stop = comparison.indices[last + comparison.count_blocks(duration)] + 1
    return slice(int(comparison.indices[first]), int(stop))
