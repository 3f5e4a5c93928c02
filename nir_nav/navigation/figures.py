"""Figures of tracks. As in `reporting.figures`, no user text goes into one."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection
from matplotlib.figure import Figure

from nir_nav.arrays import Array, Floats
from nir_nav.files import PathLike, write_atomically
from nir_nav.navigation.estimation.gps import Fixes
from nir_nav.navigation.io.recording import Recording
from nir_nav.navigation.io.track import Track
from nir_nav.navigation.map_view import MapView
from nir_nav.navigation.odometry import compute_speeds
from nir_nav.reporting.figures import (
    BLUE,
    DPI,
    GRAY,
    LINE_STYLES,
    ORANGE,
    RED,
    TEXT_COLOR,
    label_axes,
)

MAX_LINE_POINTS = 3000
MAX_MAP_POINTS = 20_000
MAX_SPEED_WINDOWS = 400
BAND_COLOR = "#cfe0fc"
GOOD_ACCURACY_M = 8.0
POOR_ACCURACY_M = 25.0


def draw_tracks(t: Floats, positions: Mapping[str, Floats], truth: Floats | None) -> Figure:
    """Draw each (n, 2) track from above, and its distance from `truth` over time."""
    figure = Figure(figsize=(10.5, 4.2), layout="constrained")
    rows = _select_rows(0, len(t), MAX_LINE_POINTS)
    map_axes, error_axes = figure.subplots(1, 2)
    first = next(iter(positions.values()))
    if truth is not None:
        map_axes.plot(
            *truth[rows].T, color=GRAY, linewidth=5, label="truth", solid_capstyle="round"
        )
    baseline = first if truth is None else truth
    for (label, position), style in zip(positions.items(), LINE_STYLES, strict=False):
        map_axes.plot(*position[rows].T, label=label, **style)
        error_axes.plot(t[rows] - t[0], np.linalg.norm(position - baseline, axis=1)[rows], **style)
    map_axes.plot(*first[0], "o", color=TEXT_COLOR, label="start")
    map_axes.set_aspect("equal", adjustable="datalim")
    map_axes.legend(frameon=False, fontsize=9)
    label_axes(map_axes, "x (m)", "y (m)")
    error_label = "distance from the first track (m)" if truth is None else "position error (m)"
    label_axes(error_axes, "time (s)", error_label)
    error_axes.set_ylim(bottom=0)
    return figure


def plot_track(track: Track, recording: Recording, path: PathLike) -> None:
    """Write the track from above, over the recording's GPS fixes."""
    fixes = Fixes.from_recording(recording)
    label = "track (simulated data)" if recording.simulated else "track"
    figure = draw_map(track, fixes, MapView.from_track(track, fixes), (7, 6), label)
    with write_atomically(path) as staged_path:
        figure.savefig(staged_path, dpi=DPI)


def draw_map(
    track: Track, fixes: Fixes, view: MapView, size: tuple[float, float], label: str = "track"
) -> Figure:
    """Draw the track from above, with its uncertainty and the fixes. size: in inches."""
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    position = track.position[_select_rows(view.first_row, len(track.t), MAX_MAP_POINTS)]
    axes.plot(*position.T, color=BLUE, linewidth=1.4, label=label, zorder=3)
    if view.unlocated_duration:
        initial_rows = _select_rows(0, view.first_row + 1, MAX_LINE_POINTS)
        axes.plot(*track.position[initial_rows].T, ":", color=GRAY, label="not yet located")
    if track.sigma is not None:
        rows = _select_rows(view.first_row, len(track.t), MAX_LINE_POINTS)
        rows = rows[track.sigma[rows].max(axis=1) <= view.max_sigma]
        _draw_uncertainty(axes, track.position[rows], track.sigma[rows])
    axes.plot(*position[0], "o", color=TEXT_COLOR, label="start", zorder=5)
    axes.plot(*position[-1], "s", color=TEXT_COLOR, markerfacecolor="white", label="end", zorder=4)
    _draw_fixes(axes, fixes)
    axes.ignore_existing_data_limits = True
    axes.update_datalim(view.corners)
    axes.autoscale_view()
    axes.set_aspect("equal", adjustable="datalim")
    axes.locator_params(nbins=6)
    figure.legend(
        frameon=False,
        fontsize=9,
        ncols=3,
        columnspacing=1,
        handletextpad=0.8,
        loc="outside lower center",
    )
    label_axes(axes, *(("east (m)", "north (m)") if track.origin else ("x (m)", "y (m)")))
    return figure


def draw_timeline(track: Track, first_row: int, size: tuple[float, float]) -> Figure:
    """Draw the speed over time and, from `first_row` on, the uncertainty of a fused track."""
    figure = Figure(figsize=size, layout="constrained")
    panel_count = 1 if track.sigma is None else 2
    panels = figure.subplots(panel_count, sharex=True, squeeze=False)[:, 0]
    duration = track.t[-1] - track.t[0]
    unit, unit_s = ("s", 1) if duration < 600 else ("min", 60) if duration < 10_800 else ("h", 3600)
    edges, speeds = compute_speeds(track, MAX_SPEED_WINDOWS)
    panels[0].stairs(
        speeds, (edges - track.t[0]) / unit_s, baseline=None, color=BLUE, linewidth=1.4
    )
    label_axes(panels[0], "", "speed (m/s)")
    panels[0].set_ylim(0, max(1.1 * speeds.max(), 1.0))
    if track.sigma is not None:
        # The maximum of each interval, so that a short peak in a long track is visible.
        rows = _select_rows(first_row, len(track.t), MAX_SPEED_WINDOWS)
        bounds = 2 * np.maximum.reduceat(track.sigma.max(axis=1), rows)
        times = (track.t[rows] - track.t[0]) / unit_s
        panels[1].fill_between(times, bounds, color=BAND_COLOR)
        panels[1].plot(times, bounds, color=BLUE, linewidth=1.0)
        label_axes(panels[1], "", "position uncertainty (m)")
        panels[1].set_ylim(bottom=0)
    panels[-1].set(xlabel=f"time ({unit})", xlim=(0, duration / unit_s))
    figure.align_ylabels()
    return figure


def _select_rows(start: int, stop: int, max_count: int) -> Array:
    """Return at most `max_count` evenly spaced indices, from `start` to `stop` - 1 inclusive."""
    return np.linspace(start, stop - 1, min(stop - start, max_count)).round().astype(int)


def _draw_uncertainty(axes: Axes, position: Floats, sigma: Floats) -> None:
    """Draw opaque ellipses with semi-axes of 2 `sigma`, whose union is a band."""
    widths, heights = 4 * sigma.T
    ellipses = EllipseCollection(
        widths, heights, 0, units="xy", offsets=position, offset_transform=axes.transData
    )
    ellipses.set(color=BAND_COLOR, zorder=1, rasterized=True)
    axes.add_collection(ellipses, autolim=False)
    axes.plot([], [], color=BAND_COLOR, linewidth=8, solid_capstyle="butt", label="uncertainty")


def _draw_fixes(axes: Axes, fixes: Fixes) -> None:
    accuracy = np.full(len(fixes.t), np.nan) if fixes.accuracy is None else fixes.accuracy
    is_good = accuracy <= GOOD_ACCURACY_M
    is_poor = accuracy > POOR_ACCURACY_M
    is_unknown = np.isnan(accuracy)
    is_fair = ~(is_good | is_poor | is_unknown)
    for is_selected, label, marker, color, size in (
        (is_unknown, "GPS", "o", ORANGE, 2.5),
        (is_good, f"GPS ±{GOOD_ACCURACY_M:g} m or less", "o", ORANGE, 2.5),
        (is_fair, f"GPS ±{GOOD_ACCURACY_M:g} to {POOR_ACCURACY_M:g} m", "o", GRAY, 4),
        (is_poor, f"GPS over ±{POOR_ACCURACY_M:g} m", "x", RED, 5),
    ):
        if len(position := fixes.position[is_selected]):
            rows = _select_rows(0, len(position), MAX_MAP_POINTS)
            axes.plot(*position[rows].T, marker, color=color, markersize=size, label=label)
