"""The report of `eval`, and the tracks in the report of `verify`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.navigation.estimation.metrics import align_to_truth, compute_drifts
from nir_nav.navigation.estimation.resampling import interpolate_truth
from nir_nav.navigation.evaluation import Evaluation
from nir_nav.navigation.figures import draw_tracks
from nir_nav.navigation.io.recording import Recording
from nir_nav.navigation.io.track import Track
from nir_nav.navigation.task import NavigationSample
from nir_nav.reporting.figures import draw_distributions, encode_data_url
from nir_nav.reporting.page import render_template, render_verification
from nir_nav.tasks.protocol import PreparedInput
from nir_nav.verification.chain import ChainResult

TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
MAX_TRACK_FIGURES = 8  # so that a page's size does not grow with the run
MAX_DRAWN_ROWS = 20_000


def render_verification_with_tracks(chain: ChainResult, inputs: Sequence[PreparedInput]) -> str:
    results = chain.verification.inputs
    worst_first = sorted(range(len(inputs)), key=lambda index: -results[index].different)
    track_figures = []
    for index in worst_first[:MAX_TRACK_FIGURES]:
        if isinstance(sample := inputs[index].sample, NavigationSample):
            tracks = {
                side: predictions[index].decimate_rows(MAX_DRAWN_ROWS)
                for side, predictions in chain.predictions.items()
            }
            url = _draw_sides(tracks, sample.recording if results[index].scores else None)
            track_figures.append((results[index], url))
    template_path = TEMPLATE_DIRECTORY / "tracks.html"
    return render_verification(chain, template_path, track_figures=track_figures)


def render_evaluation(evaluation: Evaluation, pairs: Sequence[tuple[Track, Recording]]) -> str:
    """pairs: each evaluated recording with its track."""
    scores = evaluation.recordings
    worst_names = sorted(scores, key=lambda name: -scores[name].ate)[:MAX_TRACK_FIGURES]
    track_figures = {}
    distances = []
    drifts = []
    for track, recording in pairs:
        truth = interpolate_truth(recording, track.t)
        aligned = align_to_truth(track.position, truth)[0]
        drawn = track.position if evaluation.held_gps else aligned
        error = (aligned if evaluation.aligned else track.position) - truth
        distances.append(np.linalg.norm(drawn - truth, axis=1))
        drifts.append(np.linalg.norm(compute_drifts(track.t, error, 1.0), axis=1))
        if recording.name in worst_names:
            figure = draw_tracks(track.t, {"track": drawn}, truth)
            track_figures[recording.name] = encode_data_url(figure)
    errors: dict[str, dict[str, Floats]] = {
        "position error (m)": {"": np.concatenate(distances)},
        "error over 1 s (m)": {"": np.concatenate(drifts)},
    }
    rows = [*scores.items(), ("mean", evaluation.mean)]
    if evaluation.held_gps:
        rows.append(("held GPS", evaluation.held_gps))
    return render_template(
        TEMPLATE_DIRECTORY / "evaluation.html",
        result=evaluation,
        rows=rows,
        track_figures=list(track_figures.items()),
        distribution_figure=encode_data_url(draw_distributions(errors)),
    )


def _draw_sides(tracks: Mapping[str, Track], recording: Recording | None) -> str:
    """recording: with the truth to which each track is aligned, if there is any."""
    t = next(iter(tracks.values())).t
    positions = {side: track.position for side, track in tracks.items()}
    truth = None
    if recording:
        truth = interpolate_truth(recording, t)
        positions = {side: align_to_truth(values, truth)[0] for side, values in positions.items()}
    return encode_data_url(draw_tracks(t, positions, truth))
