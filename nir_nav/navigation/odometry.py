"""A track's distance and speed, from its velocity. GPS corrections move only its position."""

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.navigation.io.track import Track

# About one stride, so that the body's sway and the model's noise do not count as distance.
CHORD_DURATION_S = 1.0


def compute_displacements(track: Track) -> Floats:
    """Return (n, 2) m: the velocity's integral over the step that ends at each row."""
    return track.velocity * np.diff(track.t, prepend=track.t[0])[:, None]


def compute_odometry(track: Track) -> tuple[Floats, Floats]:
    """Return evenly spaced times in s, and the distance in m that is covered up to each."""
    chord_count = max(round((track.t[-1] - track.t[0]) / CHORD_DURATION_S), 1)
    times = np.linspace(track.t[0], track.t[-1], chord_count + 1)
    path = np.cumsum(compute_displacements(track), axis=0)
    chords = [np.diff(np.interp(times, track.t, values), prepend=0.0) for values in path.T]
    return times, np.cumsum(np.hypot(chords[0], chords[1]))


def compute_distance(track: Track) -> float:
    """Return the length of the path in m."""
    return float(compute_odometry(track)[1][-1])


def compute_speeds(track: Track, max_window_count: int) -> tuple[Floats, Floats]:
    """Return the edges (windows + 1,) s of equal windows, and the mean speed in m/s in each."""
    times, distances = compute_odometry(track)
    edges = np.linspace(times[0], times[-1], min(len(times) - 1, max_window_count) + 1)
    return edges, np.diff(np.interp(edges, times, distances)) / np.diff(edges)
