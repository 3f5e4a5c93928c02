"""Correction of a network's velocity by the measured acceleration.

A network estimates walking speed accurately but lags in a turn; integrated acceleration has no lag
but drifts. Complementary filters combine the two, each with its own time constant. Where the
network agrees with the acceleration, as on a steady straight walk, the correction is zero.
"""

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from nir_nav.arrays import Floats
from nir_nav.kernels.caching import cached_njit
from nir_nav.settings import Settings

# Columns of a filter's row; the filtered velocity occupies two.
TAU, SMOOTHING_FACTOR, GAIN, VELOCITY, FILTER_SIZE = 0, 1, 2, 3, 5


class Correction(Settings):
    """gains: for each filter, the fraction of its difference from the network that is added.

    Training fits them on the validation set; until then the tuple is empty.
    """

    taus: tuple[PositiveFloat, ...] = Field((0.25, 0.5, 1, 2, 4, 8), min_length=1, max_length=32)
    gains: tuple[float, ...] = ()

    @model_validator(mode="after")
    def _check_gain_count(self) -> Correction:
        if self.gains and len(self.gains) != len(self.taus):
            raise ValueError(
                f"`gains` has length {len(self.gains)} but `taus` has length {len(self.taus)}; "
                f"set one gain for each tau, or omit `gains`"
            )
        return self


class Corrector:
    def __init__(self, settings: Correction, rate: float) -> None:
        taus = np.array(settings.taus)
        self._filters = np.zeros((len(taus), FILTER_SIZE))
        self._filters[:, TAU] = taus
        self._filters[:, SMOOTHING_FACTOR] = np.minimum(1, 1 / (rate * taus))
        self._filters[:, GAIN] = settings.gains or 0

    def correct_velocity(self, velocity: Floats, acceleration: Floats) -> Floats:
        """Return the corrected velocity. Every array is (steps, 2), world frame."""
        return _correct_velocity(velocity, acceleration, self._filters)


@cached_njit()
def _correct_velocity(velocity: Floats, acceleration: Floats, filters: Floats) -> Floats:
    corrected = velocity.copy()
    for step in range(len(velocity)):
        for index in range(len(filters)):
            tau = filters[index, TAU]
            smoothing_factor = filters[index, SMOOTHING_FACTOR]
            gain = filters[index, GAIN]
            for axis in range(2):
                predicted = velocity[step, axis]
                filtered = filters[index, VELOCITY + axis]
                filtered += smoothing_factor * (
                    predicted + tau * acceleration[step, axis] - filtered
                )
                filters[index, VELOCITY + axis] = filtered
                corrected[step, axis] += gain * (filtered - predicted)
    return corrected
