"""An estimated path in the plane."""

from dataclasses import dataclass

from nir_nav.arrays import Floats


@dataclass(frozen=True, eq=False)
class Track:
    """t: (n,) s, recording time. position: (n, 2) m. velocity: (n, 2) m/s, world frame.

    `velocity[k]` is the mean over the step that ends at `t[k]`; the first row is at rest.
    A track that was fused with GPS also has sigma: (n, 2) m, the position's standard deviations,
    and heading_offset: (n,) rad, from the model's world frame to the map frame.
    origin: the latitude and longitude of (0, 0) in degrees, if the recording has them.
    notes: what was detected or repaired in the recording, each as a sentence for the user.
    """

    t: Floats
    position: Floats
    velocity: Floats
    sigma: Floats | None = None
    heading_offset: Floats | None = None
    origin: tuple[float, float] | None = None
    notes: tuple[str, ...] = ()

    def decimate_rows(self, max_row_count: int) -> Track:
        """Return at most `max_row_count` evenly spaced rows, for plotting."""
        rows = slice(None, None, len(self.t) // max_row_count + 1)
        return Track(self.t[rows].copy(), self.position[rows].copy(), self.velocity[rows].copy())
