"""Steps in the orientation's yaw that the gyroscope does not show.

A phone that follows its compass corrects its yaw by up to 30 degrees at once, and by more in its
first seconds or in a spike that soon returns. Those are part of a working orientation and are kept.
"""

import numpy as np
from scipy.ndimage import maximum_filter1d, minimum_filter1d
from scipy.spatial.transform import Rotation

from nir_nav.arrays import Array, Floats
from nir_nav.errors import DataError
from nir_nav.navigation.estimation.comparison import (
    SensorComparison,
    compare_sensors,
    read_attitude,
    replace_rows,
)
from nir_nav.navigation.estimation.notes import ESTIMATE_ADVICE, append_notes, format_span
from nir_nav.navigation.io.recording import ORIENTATION, Recording

MIN_JUMP = np.radians(32.0)  # in one block
MIN_REPORTED_JUMP = np.radians(10.0)
SETTLING_DURATION = 2.0  # s at the start, in which a phone aligns to north
PERSISTENCE_DURATION = 8.0  # s on each side of a jump, over which the yaw is compared
MAX_DRIFT_FRACTION = 0.35  # of a jump; with more drift around it, it is part of a spike
NEIGHBOR_COUNT = 2  # blocks on each side of a jump, which must agree with the gyroscope
MIN_SLEW = np.radians(40.0)
SLEW_DURATION = 3.0  # s
MAX_SLEW_RANGE_FRACTION = 0.2  # of a slew: the yaw's range on each side of it


def repair_yaw_jumps(recording: Recording, comparison: SensorComparison) -> Recording:
    """Rotate the orientation after each lasting jump back by that jump."""
    blocks = _find_lasting_jumps(comparison, MIN_JUMP)
    if not len(blocks):
        return recording
    steps = np.zeros(len(recording.t))
    notes = []
    for block in blocks:
        start, stop = comparison.indices[block : block + 2]
        part = recording.part(slice(start, stop + 1))
        sample_steps = compare_sensors(part, stride=1).residual[:, 2]
        sample_steps[np.abs(sample_steps) < 0.2 * np.abs(sample_steps).max()] = 0
        steps[start + 1 : stop + 1] = sample_steps
        notes.append(
            f"The orientation's yaw jumps by {np.degrees(sample_steps.sum()):.0f} degrees at t = "
            f"{part.t[np.abs(sample_steps).argmax() + 1]:.1f} s while the gyroscope shows no such "
            f"turn; the jump was removed."
        )
    attitude = Rotation.from_rotvec(-np.cumsum(steps)[:, None] * [0, 0, 1]) * read_attitude(
        recording
    )
    repaired = replace_rows(
        recording, ORIENTATION, slice(None), attitude.as_quat(scalar_first=True)
    )
    return append_notes(repaired, notes, "removed jumps in yaw")


def report_yaw_corrections(recording: Recording, comparison: SensorComparison) -> Recording:
    """Note the lasting jumps that are too small to be told from a compass's correction."""
    notes = [
        f"The orientation's yaw jumps by {np.degrees(comparison.residual[block, 2]):.0f} degrees "
        f"at t = {comparison.t[block + 1]:.1f} s; the jump was kept, as it may be a compass's "
        f"correction (--orientation estimate ignores it)."
        for block in _find_lasting_jumps(comparison, MIN_REPORTED_JUMP)
    ]
    return append_notes(recording, notes, "kept jumps in yaw")


def check_yaw_slews(recording: Recording, comparison: SensorComparison) -> None:
    """Reject a step that is spread over several blocks, between two spans of steady agreement."""
    yaw = np.concatenate([[0.0], np.cumsum(_compute_yaw_residuals(comparison))])
    slew_length = comparison.count_blocks(SLEW_DURATION)
    side_length = comparison.count_blocks(PERSISTENCE_DURATION / 2)
    starts = np.arange(side_length, len(yaw) - slew_length - side_length)
    stops = starts + slew_length
    size = 2 * side_length + 1
    ranges = maximum_filter1d(yaw, size) - minimum_filter1d(yaw, size)
    side_ranges = np.maximum(ranges[starts - side_length], ranges[stops + side_length])
    steps = np.abs((yaw[stops] - yaw[starts] + np.pi) % (2 * np.pi) - np.pi)
    is_slew = (steps > MIN_SLEW) & (side_ranges < MAX_SLEW_RANGE_FRACTION * steps)
    if is_slew.any():
        index = int(is_slew.argmax())
        span = slice(comparison.indices[starts[index]], comparison.indices[stops[index]] + 1)
        raise DataError(
            f"{recording.locate_sample(span.start)}: the orientation's yaw turns by "
            f"{np.degrees(steps[index]):.0f} degrees more than the gyroscope "
            f"{format_span(recording, span)} (limit {np.degrees(MIN_SLEW):.0f}); {ESTIMATE_ADVICE}"
        )


def _compute_yaw_residuals(comparison: SensorComparison) -> Floats:
    """Return (blocks,) rad, without the steady drift of a gyroscope's bias."""
    residuals = comparison.residual[:, 2]
    return np.asarray(residuals - np.median(residuals))


def _find_lasting_jumps(comparison: SensorComparison, min_jump: float) -> Array:
    """Return the indices of the blocks whose jump is not undone by the yaw's drift around it."""
    residuals = _compute_yaw_residuals(comparison)
    is_jump = np.abs(residuals) > min_jump
    drift = np.concatenate([[0.0], np.cumsum(np.where(is_jump, 0, residuals))])
    length = comparison.count_blocks(PERSISTENCE_DURATION)
    is_jump &= comparison.t[:-1] - comparison.t[0] >= SETTLING_DURATION
    blocks = np.flatnonzero(is_jump)
    drift_steps = [
        np.median(drift[block + 1 : block + 1 + length])
        - np.median(drift[max(block + 1 - length, 0) : block + 1])
        for block in blocks
    ]
    neighbors = (blocks[:, None] + np.arange(-NEIGHBOR_COUNT, NEIGHBOR_COUNT + 1)).clip(
        0, len(residuals) - 1
    )
    nearby_drift = np.abs(np.diff(drift))[neighbors].sum(axis=1)
    max_drift = MAX_DRIFT_FRACTION * np.abs(residuals[blocks])
    return np.asarray(blocks[np.maximum(np.abs(drift_steps), nearby_drift) < max_drift])
