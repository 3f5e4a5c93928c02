"""The part of the plane that a map of a track shows."""

from dataclasses import dataclass

import numpy as np

from nir_nav.arrays import Array, Floats
from nir_nav.navigation.estimation.gps import Fixes
from nir_nav.navigation.io.track import Track
from nir_nav.navigation.odometry import compute_displacements

# A correction above this size, this early, means that the track started at a stale fix.
STALE_CORRECTION_M = 100.0
STALE_PERIOD_S = 60.0
LOCATED_SIGMA_M = 25.0  # a larger sigma at the start means that GPS has not located the track
FIX_QUANTILE = 0.05  # the fraction of fixes on each side that may be outside the view
FIX_MARGIN = 0.25  # of the view's size; it is extended to the fixes within this margin
MIN_MARGIN_M = 1.0


@dataclass(frozen=True, eq=False)
class MapView:
    """first_row: the first row that GPS has located, after any stale start; 0 without fusion.

    unlocated_duration: s before `first_row`, rounded to 0.1 s.
    corners: (2, 2) m, the lower left and the upper right.
    max_sigma: m; the ellipse of a larger sigma would cover the map, and is not drawn.
    """

    first_row: int
    unlocated_duration: float
    corners: Floats
    outside_fix_count: int
    max_sigma: float

    @classmethod
    def from_track(cls, track: Track, fixes: Fixes) -> MapView:
        """Fit the track and most fixes, so that a few distant fixes do not determine the scale."""
        first_row = corrected_row = _find_corrected_row(track)
        position = track.position[corrected_row:]
        margin = MIN_MARGIN_M
        if track.sigma is not None:
            sigma = track.sigma[corrected_row:].max(axis=1)
            first_row += int(np.argmax(sigma <= max(LOCATED_SIGMA_M, 2 * float(sigma.min()))))
            margin = max(margin, 2 * float(np.median(track.sigma[first_row:])))
        corners = _compute_corners(position - margin, position + margin)
        ordered = np.sort(fixes.position[fixes.t >= track.t[max(corrected_row - 1, 0)]], axis=0)
        trim_count = int(np.ceil(FIX_QUANTILE * len(ordered)))
        corners = _compute_corners(corners, ordered[trim_count : len(ordered) - trim_count])
        size = float(np.ptp(corners, axis=0).max())
        is_near = _are_inside(fixes.position, corners, FIX_MARGIN * size)
        corners = _compute_corners(corners, fixes.position[is_near])
        max_sigma = max(LOCATED_SIGMA_M, size / 2)
        unlocated_duration = round(float(track.t[first_row] - track.t[0]), 1)
        return cls(
            first_row, unlocated_duration, corners, int(np.count_nonzero(~is_near)), max_sigma
        )


def _find_corrected_row(track: Track) -> int:
    """Return the row at which a stale start is corrected, or 0."""
    steps = np.diff(track.position, axis=0, prepend=track.position[:1])
    corrections = np.linalg.norm(steps - compute_displacements(track), axis=1)
    elapsed = track.t - track.t[0]
    is_early = elapsed <= min(STALE_PERIOD_S, elapsed[-1] / 2)
    return int(np.flatnonzero(is_early & (corrections > STALE_CORRECTION_M)).max(initial=0))


def _compute_corners(*point_sets: Floats) -> Floats:
    points = np.concatenate(point_sets)
    return np.stack([points.min(axis=0), points.max(axis=0)])


def _are_inside(points: Floats, corners: Floats, margin: float) -> Array:
    return np.all((points >= corners[0] - margin) & (points <= corners[1] + margin), axis=1)
