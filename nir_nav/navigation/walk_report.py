"""The report of `run`: one track, without truth."""

import os
from dataclasses import dataclass

import numpy as np

from nir_nav.navigation.estimation.gps import Fixes
from nir_nav.navigation.figures import draw_map, draw_timeline
from nir_nav.navigation.io.recording import Recording
from nir_nav.navigation.io.track import Track
from nir_nav.navigation.map_view import MapView
from nir_nav.navigation.odometry import compute_distance
from nir_nav.navigation.reports import TEMPLATE_DIRECTORY
from nir_nav.reporting.figures import encode_data_url
from nir_nav.reporting.page import MAX_LISTED_ROWS, render_template

FIGURE_SIZE = (4.8, 5.0)  # inches; two fit side by side, and one is legible on a phone


@dataclass(frozen=True)
class _Walk:
    """is_band_partial: some rows have a sigma that is too large to draw."""

    name: str
    model: str
    backend: str
    precision: str
    is_simulated: bool
    is_fused: bool
    fix_count: int
    is_band_partial: bool


def render_walk(
    track: Track, recording: Recording, model_name: str, backend: str, precision: str
) -> str:
    fixes = Fixes.from_recording(recording)
    view = MapView.from_track(track, fixes)
    walk = _Walk(
        name=_shorten_path(recording.name),
        model=model_name,
        backend=backend,
        precision=precision,
        is_simulated=recording.simulated,
        is_fused=track.sigma is not None,
        fix_count=len(fixes.t),
        is_band_partial=track.sigma is not None
        and bool(track.sigma[view.first_row :].max() > view.max_sigma),
    )
    return render_template(
        TEMPLATE_DIRECTORY / "walk.html",
        result=walk,
        view=view,
        statistics=_format_statistics(track, fixes),
        notes=track.notes,
        max_note_count=MAX_LISTED_ROWS,
        map_figure=encode_data_url(draw_map(track, fixes, view, FIGURE_SIZE)),
        timeline_figure=encode_data_url(draw_timeline(track, view.first_row, FIGURE_SIZE)),
    )


def _shorten_path(name: str) -> str:
    """Return a log's file name without its directories, or `name` if it is not a path."""
    return os.path.basename(os.path.abspath(name)) if os.path.exists(name) else name


def _format_statistics(track: Track, fixes: Fixes) -> dict[str, str]:
    distance = compute_distance(track)
    duration = float(track.t[-1] - track.t[0])
    statistics = {
        "distance": f"{distance:.0f} m" if distance < 1000 else f"{distance / 1000:,.2f} km",
        "duration": _format_duration(duration),
        "mean speed": f"{distance / duration:.2f} m/s",
        "GPS fixes": f"{len(fixes.t):,}",
    }
    if track.sigma is not None:
        statistics["median uncertainty"] = f"{2 * np.median(track.sigma.max(axis=1)):,.1f} m"
    return statistics


def _format_duration(duration: float) -> str:
    minutes, seconds = divmod(round(duration), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
