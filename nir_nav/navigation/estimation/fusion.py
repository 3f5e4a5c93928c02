"""Fusion of any model's velocity with GPS: its settings, a causal pass, and a backward one."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, NonNegativeFloat, PositiveFloat

from nir_nav.arrays import Array, Floats
from nir_nav.navigation.estimation import fusion_kernel as kernel
from nir_nav.navigation.estimation.fusion_monitor import MONITOR_DTYPE
from nir_nav.navigation.io.track import Track
from nir_nav.settings import Settings

INITIAL_POSITION_STD = 1e3  # m, before the first fix
CARRIED_DRIFT = 0.02  # per sqrt(s), of a walking model's heading in rad and of its scale
CONFLICT_SIGMAS = 6.0  # between the two passes; beyond it, one of them has followed false fixes
MIN_NOTED_DURATION = 2.0  # s
MAX_NOTED_INTERVALS = 5


class Fusion(Settings):
    """Noises are standard deviations per axis. The defaults suit a pedestrian with a phone."""

    velocity_noise: NonNegativeFloat = 0.1  # m/s, at any speed
    along_noise: NonNegativeFloat = 0.15  # as a fraction of the speed
    across_noise: NonNegativeFloat = 0.15
    velocity_tau: PositiveFloat = 2.0  # s, correlation time of the velocity error
    heading_noise: NonNegativeFloat = 1.0  # of the initial gain; 1 means any heading
    scale_noise: NonNegativeFloat = 1.0
    settled_scale_noise: PositiveFloat = 0.1  # of the gain's magnitude, once its direction is known
    heading_drift: NonNegativeFloat = 0.003  # rad/sqrt(s)
    gps_noise: PositiveFloat = 1.5  # m, independent between fixes; a stated accuracy may raise it
    gps_bias: NonNegativeFloat = 0.0  # m, correlated between fixes
    gps_bias_tau: PositiveFloat = 60.0  # s
    gps_latency: float = Field(0.0, ge=0, le=600)  # s by which a fix is delayed
    outlier_distance: PositiveFloat = 3.5  # standard deviations; a fix beyond it is down-weighted
    # GPS bias variance added per (m/s)^2 of mismatch between the GPS and model velocities.
    wander_gain: NonNegativeFloat = 0.0
    wander_tau: PositiveFloat = 10.0  # s over which that mismatch is averaged
    gps_offset_x: float = 0.0  # m, mean offset of this receiver's fixes from the map
    gps_offset_y: float = 0.0
    sigma_scale: PositiveFloat = 1.0  # calibrates the reported standard deviations to real errors

    def fuse_track(
        self,
        track: Track,
        fix_times: Floats,
        fixes: Floats,
        accuracies: Floats | None = None,
        *,
        smooth: bool = False,
        is_carried: bool = True,
    ) -> Track:
        """Return the fused track. Unless `smooth`, each row uses only the fixes up to its time.

        is_carried: the model is a walker's, and is set aside where it contradicts the GPS.
        """
        dt = float(track.t[1] - track.t[0])
        stated = np.full(len(fixes), np.nan) if accuracies is None else accuracies
        fix_rows = np.column_stack([fix_times, fixes, stated])
        forward_filter = FusionFilter(self, dt, fixes[0], is_carried=is_carried)
        rows = forward_filter.compute_rows(track, fix_rows)
        if smooth:
            rows = _combine_passes(self, rows, _run_backward(self, track, fix_rows, is_carried))
        return replace(
            _create_track(track, rows), notes=track.notes + _describe_rows(track.t, rows)
        )


SETTINGS_DTYPE = np.dtype([(name, np.float64) for name in Fusion.model_fields])


class FusionFilter:
    """Takes a dead-reckoned track in chunks, each with the fixes received so far."""

    def __init__(
        self, settings: Fusion, dt: float, start_position: Floats, *, is_carried: bool
    ) -> None:
        self._settings = np.array([tuple(settings.model_dump().values())], SETTINGS_DTYPE)
        self._dt = dt
        self._start_position = start_position
        self._state = np.zeros(kernel.STATE_SIZE)
        self._state[kernel.GAIN] = 1.0
        initial_stds = [
            *[INITIAL_POSITION_STD] * 2,
            settings.scale_noise,
            settings.heading_noise,
            *[settings.velocity_noise] * 2,
            *[settings.gps_bias] * 2,
        ]
        self._covariance = np.diag(np.square(initial_stds))
        self._context = np.zeros(1, kernel.CONTEXT_DTYPE)
        self._context["last_fix_row"] = -1
        self._context["is_carried"] = is_carried
        self._context["base_drift"] = CARRIED_DRIFT if is_carried else 0.0
        self._monitor = np.zeros(1, MONITOR_DTYPE)
        self._history = np.zeros(int(settings.gps_latency / dt) + 3, complex)
        self._pending_fixes = np.zeros((0, 4))

    def fuse_rows(self, track: Track, fixes: ArrayLike) -> Track:
        """fixes: (n, 4) time, x, y, and the stated accuracy or NaN."""
        return _create_track(track, self.compute_rows(track, fixes))

    def compute_rows(self, track: Track, fixes: ArrayLike) -> Array:
        """As `fuse_rows`, with the fields of `kernel.ROW_DTYPE`."""
        if np.size(fixes):
            relative_fixes = np.asarray(fixes) - [0, *self._start_position, 0]
            self._pending_fixes = np.concatenate([self._pending_fixes, relative_fixes])
        rows = np.zeros(len(track.t), kernel.ROW_DTYPE)
        used_fix_count = kernel.run_filter(
            self._settings, self._dt, self._state, self._covariance, self._context, self._monitor,
            self._history, track.t, track.velocity, self._pending_fixes, rows,
        )  # fmt: skip
        self._pending_fixes = self._pending_fixes[used_fix_count:]
        rows["position"] += self._start_position
        return rows


def _create_track(track: Track, rows: Array) -> Track:
    # No filter can average away an error that all its fixes share.
    sigma = np.hypot(rows["sigma"], rows["shared_sigma"][:, None])
    position, velocity, heading = (
        rows[key].copy() for key in ("position", "velocity", "heading_offset")
    )
    return Track(track.t, position, velocity, sigma, heading, track.origin, track.notes)


def _run_backward(settings: Fusion, track: Track, fix_rows: Floats, is_carried: bool) -> Array:
    """Return the rows of the same filter in reversed time, in the track's order."""
    dt = float(track.t[1] - track.t[0])
    velocity = np.concatenate([np.zeros((1, 2)), -track.velocity[:0:-1]])
    reversed_fixes = fix_rows[::-1] * [-1, 1, 1, 1] + [settings.gps_latency, 0, 0, 0]
    undelayed = settings.model_copy(update={"gps_latency": 0.0})
    backward_filter = FusionFilter(undelayed, dt, reversed_fixes[0, 1:3], is_carried=is_carried)
    reversed_track = Track(-track.t[::-1], track.position[::-1], velocity)
    rows = backward_filter.compute_rows(reversed_track, reversed_fixes)[::-1]
    rows["velocity"] = -np.roll(rows["velocity"], 1, axis=0)  # of the step that ends in each row
    return rows


def _combine_passes(settings: Fusion, forward: Array, backward: Array) -> Array:
    """Weight each pass by its precision; where they conflict, take the one with more support."""
    forward_variance, backward_variance = (
        np.square(r["sigma"]).mean(1) for r in (forward, backward)
    )
    total_variance = forward_variance + backward_variance
    weight = forward_variance / total_variance  # of the backward pass
    distance = np.linalg.norm(backward["position"] - forward["position"], axis=1)
    has_conflict = distance > CONFLICT_SIGMAS * np.sqrt(total_variance)
    weight[has_conflict] = (backward["support"] > forward["support"])[has_conflict]
    rows = np.where(weight > 0.5, backward, forward)
    for key in ("position", "velocity"):
        rows[key] = forward[key] + weight[:, None] * (backward[key] - forward[key])
    rows["velocity"][0] = 0
    if not settings.gps_bias:  # or the passes' errors are not independent
        sigma = np.sqrt(forward_variance * backward_variance / total_variance)
        rows["sigma"] = np.where(has_conflict[:, None], rows["sigma"], sigma[:, None])
    rows["has_reopened"] = forward["has_reopened"]
    rows["follows_gps"] = forward["follows_gps"] | backward["follows_gps"]
    return rows


def _describe_rows(t: Floats, rows: Array) -> tuple[str, ...]:
    notes = []
    if intervals := _list_intervals(t, rows["follows_gps"]):
        notes.append(
            f"The carrier is not walking at {intervals}: the GPS moves much faster than the model, "
            f"so the track follows the GPS alone there."
        )
    if intervals := _list_intervals(t, rows["rejects_fixes"]):
        notes.append(
            f"The GPS jumps away from the track at {intervals}; those fixes were not used."
        )
    times = t[rows["has_reopened"]] - t[0]
    if len(times) > 1:
        notes.append(
            f"The model's heading or scale drifts against the GPS, {len(times)} times from "
            f"{times[0]:.0f} s on, so the track relies more on the GPS."
        )
    return tuple(notes)


def _list_intervals(t: Floats, is_set: Array) -> str:
    """Describe the runs of `is_set`, in seconds from the start; empty if there is none."""
    edges = np.flatnonzero(np.diff(is_set, prepend=False, append=False)).reshape(-1, 2)
    times = t[edges - np.arange(2)] - t[0]
    times = times[times[:, 1] - times[:, 0] >= MIN_NOTED_DURATION]
    listed = ", ".join(
        f"{start:.0f} to {stop:.0f} s" for start, stop in times[:MAX_NOTED_INTERVALS]
    )
    other_count = len(times) - MAX_NOTED_INTERVALS
    return listed + (f" and {other_count} more times" if other_count > 0 else "")
