"""A recording's GPS fixes in meters, and the L2MU paper's GPS switch."""

from dataclasses import dataclass, replace

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.errors import DataError
from nir_nav.navigation.io.recording import GEODETIC, GPS, GPS_ACCURACY, Recording
from nir_nav.navigation.io.track import Track

MAX_JUMP = 20.0  # m between fixes, beyond which the paper discards a fix
MAX_ACCURACY = 100.0  # m; a fix that states more is stale or from a cell tower


@dataclass(frozen=True, eq=False)
class Fixes:
    """t: (n,) s. position: (n, 2) m east and north. origin: latitude and longitude of (0, 0).

    accuracy: (n,) m as each fix states it, or NaN; None if the recording has none.
    """

    t: Floats
    position: Floats
    origin: tuple[float, float] | None = None
    accuracy: Floats | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def from_recording(cls, recording: Recording) -> Fixes:
        """Return the fixes, without those that a logger repeats or that state a useless
        accuracy.
        """
        for names in (GPS, GEODETIC):
            has_columns = not set(names).isdisjoint(recording.channels)
            if has_columns and (fixes := cls._read_columns(recording, names)):
                return fixes
        return cls(np.zeros(0), np.zeros((0, 2)))

    @classmethod
    def _read_columns(cls, recording: Recording, names: tuple[str, str]) -> Fixes | None:
        """Return None if the columns hold no fix."""
        t, values = recording.select_measured(names)
        is_used = np.diff(values, axis=0, prepend=np.nan).any(axis=1)
        if names == GEODETIC:
            is_used &= values.any(axis=1)  # many receivers write 0, 0 until they have a fix
        fix_count = int(is_used.sum())
        accuracy = None
        if recording.has_channels(GPS_ACCURACY):
            is_measured = np.isfinite([recording.channels[name] for name in names]).all(0)
            accuracy = np.asarray(recording.channels[GPS_ACCURACY[0]], float)[is_measured]
            is_used &= ~(accuracy < 0)  # iOS marks an invalid fix so
            if (is_accurate := is_used & ~(accuracy > MAX_ACCURACY)).any():
                is_used = is_accurate
            accuracy = np.where(accuracy > 0, accuracy, np.nan)[is_used]
        if not is_used.any():
            return None
        fixes = (
            cls(t[is_used], values[is_used], recording.origin)
            if names == GPS
            else cls._project_geodetic(recording, t[is_used], values[is_used])
        )
        dropped_count = fix_count - len(fixes.t)
        note = (
            f"{dropped_count} of {fix_count} GPS fixes are invalid or state an accuracy worse than "
            f"{MAX_ACCURACY:g} m, and were not used."
        )
        return replace(fixes, accuracy=accuracy, notes=(note,) if dropped_count else ())

    @classmethod
    def _project_geodetic(cls, recording: Recording, t: Floats, degrees: Floats) -> Fixes:
        """Project latitude and longitude onto the tangent plane at the first fix."""
        import pymap3d

        is_out_of_range = (np.abs(degrees) > [90, 360]).any(axis=1)
        if is_out_of_range.any():
            latitude, longitude = degrees[is_out_of_range.argmax()]
            raise DataError(
                f"{recording.name}: a fix has lat {latitude:g} and lon {longitude:g} (limits 90 "
                f"and 360 in magnitude); lat and lon must be in degrees"
            )
        east, north, _ = pymap3d.geodetic2enu(*degrees.T, 0, *degrees[0], 0)
        return cls(t, np.stack([east, north], axis=1), (float(degrees[0, 0]), float(degrees[0, 1])))

    def resample_zero_order_hold(self, times: Floats) -> Floats:
        """Return (len(times), 2): the latest fix at each time, or the first fix before it."""
        return self.position[np.maximum(np.searchsorted(self.t, times + 1e-6) - 1, 0)]

    def select_reliable(self, times: Floats) -> Floats:
        """Return (len(times), 2): the fix since the previous time; NaN if none or an outlier."""
        indices = np.searchsorted(self.t, times + 1e-6) - 1
        jumps = np.linalg.norm(np.diff(self.position, axis=0, prepend=self.position[:1]), axis=1)
        jumps[np.diff(self.t, prepend=self.t[0]) > 5 * (times[1] - times[0])] = 0  # after an outage
        is_reliable = (np.diff(indices, prepend=-1) > 0) & (jumps[indices] <= MAX_JUMP)
        return np.where(is_reliable[:, None], self.position[indices], np.nan)


def apply_gps_switch(track: Track, fixes: Fixes, refinement: Floats) -> Track:
    """Refine the previous row's fix if it is reliable, else dead-reckon from the last estimate."""
    refined = np.concatenate([track.position[:1], fixes.select_reliable(track.t)[:-1] + refinement])
    anchors = np.maximum.accumulate(np.where(np.isnan(refined[:, 0]), 0, np.arange(len(refined))))
    return replace(track, position=refined[anchors] + track.position - track.position[anchors])
