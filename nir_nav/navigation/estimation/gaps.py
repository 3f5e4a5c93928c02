"""Substitutes for the samples that are missing from a carried device's log.

Linear interpolation across a gap would extend one instant of a stride over all of it, and so add a
spurious change of velocity and heading. Here the motion ramps to zero from both ends, except for
the constant yaw rate that takes the heading from the orientation before the gap to the one after.
In a gap that is too long to bridge, the track stands still.
"""

import numpy as np

from nir_nav.arrays import Array, Floats
from nir_nav.errors import DataError
from nir_nav.navigation.estimation.notes import append_notes, format_span
from nir_nav.navigation.io.recording import Recording

RAMP_DURATION = 0.14  # s; an interval of up to twice this is interpolated linearly
YAW_RATE = 5  # column of the world motion
MAX_TOTAL_GAP = 3600.0  # s; every gap is filled with steps, so this bounds the memory


def check_total_gap(recording: Recording, max_bridged_gap: float) -> None:
    intervals = np.diff(recording.t)
    if (total := intervals[intervals > max_bridged_gap].sum()) > MAX_TOTAL_GAP:
        index = int(intervals.argmax())
        raise DataError(
            f"{recording.locate_sample(index + 1)}, column 't': a gap of {intervals[index]:g} s "
            f"after t = {recording.t[index]:.1f} s; the gaps total {total:g} s (limit "
            f"{MAX_TOTAL_GAP:g} s); correct the timestamp if it is wrong, or split the log there"
        )


def report_gaps(recording: Recording, max_bridged_gap: float) -> Recording:
    """Return the recording with a note for each gap of over `max_bridged_gap` s."""
    intervals = np.diff(recording.t)
    notes = [
        f"The log has a gap of {intervals[index]:.1f} s "
        f"{format_span(recording, slice(index, index + 2))}; without GPS the track stands still "
        f"there, so the distance covered in the gap is missing."
        for index in np.flatnonzero(intervals > max_bridged_gap)
    ]
    return append_notes(recording, notes, "gaps")


def find_gap_steps(t: Floats, edges: Floats, max_bridged_gap: float) -> Array | None:
    """Return (len(edges) - 1,): whether each step's centre is in a longer gap; None if none is."""
    is_gap = np.diff(t) > max_bridged_gap
    if not is_gap.any():
        return None
    intervals = np.searchsorted(t, (edges[:-1] + edges[1:]) / 2) - 1
    return np.asarray(is_gap[intervals.clip(0, len(is_gap) - 1)])


class GapFiller:
    def __init__(self) -> None:
        self._last_time = np.nan
        self._last_yaw_rate = 0.0
        self._last_quaternion = np.zeros(4)

    def fill_gaps(self, t: Floats, motion: Floats, quaternions: Floats) -> tuple[Floats, Floats]:
        """Return `t` and the world `motion` (n, 6) with two samples inserted into each gap."""
        is_gapless = t[-1] - self._last_time <= 2 * RAMP_DURATION
        filled = (t, motion) if is_gapless else self._insert_samples(t, motion, quaternions)
        self._last_time = t[-1]
        self._last_yaw_rate = motion[-1, YAW_RATE]
        self._last_quaternion = quaternions[-1].copy()
        return filled

    def _insert_samples(
        self, t: Floats, motion: Floats, quaternions: Floats
    ) -> tuple[Floats, Floats]:
        intervals = np.diff(t, prepend=self._last_time)
        ends = np.flatnonzero(intervals > 2 * RAMP_DURATION)
        if not ends.size:
            return t, motion
        durations = intervals[ends]
        start_yaw_rates = motion[ends - 1, YAW_RATE]
        start_quaternions = quaternions[ends - 1]
        if ends[0] == 0:
            start_yaw_rates[0] = self._last_yaw_rate
            start_quaternions[0] = self._last_quaternion
        ramp_yaws = RAMP_DURATION / 2 * (start_yaw_rates + motion[ends, YAW_RATE])
        total_yaws = compute_yaw_change(start_quaternions, quaternions[ends])
        gap_motion = np.zeros((len(ends), 6))
        gap_motion[:, YAW_RATE] = (total_yaws - ramp_yaws) / (durations - RAMP_DURATION)
        times = np.stack(
            [t[ends] - durations + RAMP_DURATION, t[ends] - RAMP_DURATION], axis=1
        ).ravel()
        indices = ends.repeat(2)
        return np.insert(t, indices, times), np.insert(
            motion, indices, gap_motion.repeat(2, 0), axis=0
        )


def compute_yaw_change(start: Floats, end: Floats) -> Floats:
    """Return the rotation about the vertical between quaternions (n, 4), in rad within ±pi."""
    w, x, y, z = start.T
    a, b, c, d = end.T
    angle: Floats = np.angle(
        (w * a + x * b + y * c + z * d + 1j * (w * d + x * c - y * b - z * a)) ** 2
    )
    return angle
