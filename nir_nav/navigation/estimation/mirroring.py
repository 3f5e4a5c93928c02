"""Detection of a track that turns the other way than its GPS fixes.

An accelerometer with all signs inverted is consistent with its gyroscope, and mirrors the track.
"""

import numpy as np

from nir_nav.arrays import Array, Floats
from nir_nav.errors import DataError
from nir_nav.navigation.estimation.gps import Fixes
from nir_nav.navigation.io.track import Track

CHORD_DURATION = 12  # s; a turn is the angle between two consecutive chords
MIN_CHORD_LENGTH = 4.0  # m
MAX_LENGTH_RATIO = 2.0  # between a chord of the track and that of the fixes
MAX_FIX_INTERVAL = 3.0  # s
MAX_FIX_ACCURACY = 20.0  # m
MIN_OPPOSED_TURN = 0.4  # of the summed product of sines; one right angle gives about 0.9
MAX_CORRELATION = -0.6  # of those sines


def check_turn_directions(name: str, track: Track, fixes: Fixes) -> None:
    """track: dead-reckoned, without the fixes. name: the recording's."""
    is_usable = np.ones(len(fixes.t), bool)
    if fixes.accuracy is not None:
        is_usable = ~(fixes.accuracy > MAX_FIX_ACCURACY)
    fix_times = fixes.t[is_usable]
    times = np.arange(track.t[0], track.t[-1])
    if len(fix_times) < 2 or len(times) <= 2 * CHORD_DURATION:
        return
    next_indices = np.searchsorted(fix_times, times).clip(1, len(fix_times) - 1)
    has_fix = (
        np.abs(fix_times[[next_indices - 1, next_indices]] - times).max(axis=0) <= MAX_FIX_INTERVAL
    )
    track_chords = _compute_chords(times, track.t, track.position)
    fix_chords = _compute_chords(times, fix_times, fixes.position[is_usable])
    shorter, longer = np.sort(np.abs([track_chords, fix_chords]), axis=0)
    is_valid = (shorter > MIN_CHORD_LENGTH) & (longer < MAX_LENGTH_RATIO * shorter)
    is_valid &= has_fix[:-CHORD_DURATION] & has_fix[CHORD_DURATION:]
    is_compared = is_valid[:-CHORD_DURATION] & is_valid[CHORD_DURATION:]
    track_sines, fix_sines = (
        np.sin(np.angle(chords[CHORD_DURATION:] * chords[:-CHORD_DURATION].conj())) * is_compared
        for chords in (track_chords, fix_chords)
    )
    products = track_sines * fix_sines
    # Where the track is straight, the fixes' turns are noise, which must not dilute the evidence.
    weights = np.abs(track_sines)
    norm = np.sqrt(np.sum(weights * track_sines**2) * np.sum(weights * fix_sines**2))
    if (
        products.sum() / CHORD_DURATION < -MIN_OPPOSED_TURN
        and np.sum(weights * products) < MAX_CORRELATION * norm
    ):
        raise DataError(
            f"{name}: the track turns the opposite way to the GPS fixes, most clearly at t = "
            f"{times[products.argmin() + CHORD_DURATION]:.0f} s, so one of them is mirrored; if az "
            f"reads -9.8 when the device lies face up, pass --unit acceleration=-m/s2 (or omit "
            f"that option, if it was given); otherwise check that the fixes are east, then north"
        )


def _compute_chords(times: Floats, t: Floats, position: Floats) -> Array:
    """Return the displacement over CHORD_DURATION from each of `times`, as x + iy in m."""
    points = np.interp(times, t, position[:, 0] + 1j * position[:, 1])
    return np.asarray(points[CHORD_DURATION:] - points[:-CHORD_DURATION])
