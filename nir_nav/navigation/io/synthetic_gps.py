"""GPS fixes generated from a recording's truth."""

from dataclasses import dataclass, replace

import numpy as np

from nir_nav.errors import DataError
from nir_nav.navigation.io import recording as columns
from nir_nav.navigation.io.recording import Recording


@dataclass(frozen=True)
class SyntheticGps:
    """Fixes at `rate` Hz with white `noise` in m per axis, and `outages` of `outage_length` s."""

    rate: float = 1.0
    noise: float = 1.5
    outages: int = 0
    outage_length: float = 20.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not (
            self.rate > 0 and min(self.noise, self.outages, self.outage_length, self.seed) >= 0
        ):
            raise DataError(
                f"synthetic GPS needs a rate above 0 and no negative parameter, but has "
                f"rate={self.rate}, noise={self.noise}, outages={self.outages}, "
                f"outage_length={self.outage_length} and seed={self.seed}"
            )

    def add_fixes(self, recording: Recording) -> Recording:
        """Return `recording` with GPS columns from its truth. No outage drops the first fix."""
        t = recording.t
        rng = np.random.default_rng([self.seed, len(t)])
        truth_times, truth = recording.select_measured(columns.TRUTH)
        period_numbers = np.floor((truth_times - t[0]) * self.rate + 1e-6)
        _, fix_indices = np.unique(period_numbers, return_index=True)
        for start in rng.uniform(t[0], max(t[0], t[-1] - self.outage_length), self.outages):
            times = truth_times[fix_indices]
            fix_indices = fix_indices[(times <= start) | (times > start + self.outage_length)]
        noise = rng.normal(0, self.noise, (len(fix_indices), 2))
        fixes = np.full((len(t), 2), np.nan)
        fixes[np.searchsorted(t, truth_times[fix_indices])] = truth[fix_indices] + noise
        channels = {
            name: values
            for name, values in recording.channels.items()
            if name not in columns.GEODETIC + columns.GPS_ACCURACY
        }
        channels |= zip(columns.GPS, fixes.T, strict=True)
        return replace(recording, channels=channels)
