"""A navigation model on samples as they arrive."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from nir_nav.arrays import Floats
from nir_nav.backends.native.stream import NativeStream, PackedProgram, collect_overflows
from nir_nav.backends.protocol import Overflow
from nir_nav.errors import DataError
from nir_nav.ir.program import Program
from nir_nav.kernels.caching import cached_njit
from nir_nav.navigation.estimation.frames import Frames
from nir_nav.navigation.estimation.fusion import FusionFilter
from nir_nav.navigation.estimation.navigator import DeadReckoner, Navigator
from nir_nav.navigation.io.track import Track

EMPTY_TRACK = Track(np.zeros(0), np.zeros((0, 2)), np.zeros((0, 2)))


class TrackStream:
    """Keeps its state between calls, and returns the same rows as a batch run on `native`.

    channels: the order of a sample's values.
    lag: s by which rows trail the samples, beyond the step in progress; 0 without smoothing.
    """

    def __init__(
        self,
        navigator: Navigator,
        program: Program,
        on_fatal_overflow: Callable[[list[Overflow]], None],
    ) -> None:
        packed = PackedProgram(program)
        self._navigator = navigator
        self._on_fatal_overflow = on_fatal_overflow
        self._networks = [NativeStream(packed) for _ in navigator.yaws]
        self._compute_frames = navigator.front_end.create_frame_stream(navigator.yaws)
        self._reckoner = DeadReckoner(navigator, math.nan)
        self._filter: FusionFilter | None = None
        self._fixes: list[Sequence[float]] = []
        self._last_time = math.nan
        self._max_gap = navigator.front_end.longest_gap
        self.channels = navigator.front_end.channels
        smoother = self._reckoner.smoother
        self.lag = smoother.lag / self._reckoner.rate if smoother else 0.0

    def push(self, t: ArrayLike, values: ArrayLike) -> Track:
        """Add one sample, or times (n,) with values (n, channels). Return the completed rows."""
        t = np.array(t, np.float64, ndmin=1)
        values = np.array(values, np.float64, order="C", ndmin=2)
        if t.ndim != 1 or values.shape != (len(t), len(self.channels)):
            raise DataError(
                f"t has shape {t.shape} and values {values.shape}, but each sample needs one time "
                f"and the values {', '.join(self.channels)}"
            )
        if not len(t):
            return EMPTY_TRACK
        if not _are_samples_valid(self._last_time, t, values, self._max_gap):
            raise DataError(
                f"a sample after t = {self._last_time} holds NaN, runs backwards in time or "
                f"follows a gap of over {self._max_gap:g} s; these samples were ignored (after a "
                f"gap, start a new Stream)"
            )
        if math.isnan(self._last_time):
            self._reckoner.start_time = float(t[0])
        self._last_time = float(t[-1])
        frames = self._compute_frames(t, values)
        return self._compute_rows(frames) if frames else EMPTY_TRACK

    def fix(self, t: float, x: float, y: float, accuracy: float = math.nan) -> None:
        """Add a GPS fix and its stated accuracy in metres, before the sample of the same time."""
        if not math.isfinite(t + x + y):
            raise DataError(f"the fix t={t}, x={x}, y={y} holds NaN or infinity; leave it out")
        if self._navigator.gps == "kalman":
            if self._filter is None:
                step = 1 / self._reckoner.rate
                self._filter = FusionFilter(
                    self._navigator.fusion,
                    step,
                    np.array([x, y]),
                    is_carried=self._navigator.is_carried,
                )
            self._fixes.append((t, x, y, accuracy))

    def finish(self) -> Track:
        """Return the rows that smoothing has delayed."""
        return self._compute_rows([], is_last=True) if self._reckoner.row_count else EMPTY_TRACK

    def _compute_rows(self, frames: Sequence[Frames], *, is_last: bool = False) -> Track:
        outputs = [
            network.run_chunk(rotation.features[:])
            for network, rotation in zip(self._networks, frames, strict=False)
        ]
        for network in self._networks:
            if network.has_fatal_overflow:
                self._on_fatal_overflow(collect_overflows([network]))
        track = self._reckoner.append_outputs(frames, outputs, is_last=is_last)
        if self._filter is None:
            return track
        fixes, self._fixes = self._fixes, []
        return self._filter.fuse_rows(track, fixes)


@cached_njit()
def _are_samples_valid(last_time: float, t: Floats, values: Floats, max_gap: float) -> bool:
    for time in t:
        if not np.isfinite(time) or time < last_time or time - last_time > max_gap:
            return False
        last_time = time
    return bool(np.isfinite(values.sum()))
