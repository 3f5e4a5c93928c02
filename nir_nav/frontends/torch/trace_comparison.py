"""Comparing two series of vectors step by step, without storing the steps already compared."""

from collections import deque

import numpy as np

from nir_nav.arrays import Floats

# Relative to each actual value, and again relative to the largest expected magnitude of any step.
TOLERANCE = 1e-7


class TraceComparison:
    """Equivalent to `isclose` on the stacked steps. Either series may be ahead of the other.

    is_finite, has_positive_value: of the expected steps so far.
    """

    def __init__(self) -> None:
        self.is_finite = True
        self.has_positive_value = False
        self._max_magnitude = 0.0
        self._pending_expected: deque[Floats] = deque()
        self._pending_actual: deque[Floats] = deque()
        # By step: the largest error beyond the relative tolerance. The absolute tolerance is known
        # only after the last step.
        self._excess_errors: list[float] = []

    def append_expected(self, values: Floats) -> None:
        extremes = np.array([values.min(), values.max()])
        self.is_finite &= bool(np.isfinite(extremes).all())
        self.has_positive_value |= bool(extremes[1] > 0)
        self._max_magnitude = max(self._max_magnitude, float(np.abs(extremes).max()))
        self._pending_expected.append(values)
        self._compare_pending_step()

    def append_actual(self, values: Floats) -> None:
        self._pending_actual.append(values)
        self._compare_pending_step()

    def find_first_mismatch(self) -> int | None:
        """Return the first step that differs, or 0 if the series differ in length."""
        if self._pending_expected or self._pending_actual:
            return 0
        is_close = np.array(self._excess_errors) <= TOLERANCE * self._max_magnitude
        return None if is_close.all() else int(is_close.argmin())

    def _compare_pending_step(self) -> None:
        if not (self._pending_expected and self._pending_actual):
            return
        expected = self._pending_expected.popleft()
        actual = self._pending_actual.popleft()
        if expected.shape != actual.shape:
            self._excess_errors.append(np.inf)
            return
        with np.errstate(invalid="ignore", over="ignore"):  # NaN and infinity are mismatches
            errors = np.abs(expected - actual)
            errors -= TOLERANCE * np.abs(actual)
        self._excess_errors.append(float(errors.max()))
