"""A navigation model's accuracy and cost. The JSON report has the fields of `Evaluation`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nir_nav.deployment.execution import ModelRun
from nir_nav.deployment.workload import Workload, measure_workload
from nir_nav.model import Model
from nir_nav.navigation.estimation.gps import Fixes
from nir_nav.navigation.estimation.metrics import Scores, average_scores, score_track
from nir_nav.navigation.estimation.navigator import Navigator
from nir_nav.navigation.io.synthetic_gps import SyntheticGps
from nir_nav.navigation.io.track import Track
from nir_nav.navigation.task import NavigationInput
from nir_nav.verification.assumptions import list_assumptions


@dataclass(frozen=True)
class Evaluation:
    """aligned: whether each track was first rotated into its truth's frame.

    held_gps: the mean scores of holding the last fix, if every recording has GPS.
    assumptions: those of the graph's dialect.
    """

    model: str
    backend: str
    precision: str
    simulated: bool
    synthetic_gps: SyntheticGps | None
    aligned: bool
    mean: Scores
    held_gps: Scores | None
    workload: Workload
    recordings: dict[str, Scores]
    assumptions: list[str]


def evaluate_run(
    model: Model,
    run: ModelRun,
    inputs: Sequence[NavigationInput],
    tracks: Sequence[Track],
    synthetic_gps: SyntheticGps | None,
    *,
    align: bool,
) -> Evaluation:
    """run: of `inputs`, with statistics. tracks: its prediction for each."""
    navigator = model.stages
    assert isinstance(navigator, Navigator)
    scores = []
    held_gps_scores = []
    for prepared, track in zip(inputs, tracks, strict=True):
        recording = prepared.sample.recording
        scores.append(score_track(track, recording, align=align))
        if len((fixes := Fixes.from_recording(recording)).t) > 1:
            held_track = replace(track, position=fixes.resample_zero_order_hold(track.t))
            held_gps_scores.append(score_track(held_track, recording, align=align))
    return Evaluation(
        model=model.name,
        backend=run.backend,
        precision=run.precision,
        simulated=any(prepared.is_simulated for prepared in inputs),
        synthetic_gps=synthetic_gps,
        aligned=align,
        mean=average_scores(scores),
        held_gps=average_scores(held_gps_scores) if len(held_gps_scores) == len(inputs) else None,
        workload=measure_workload(
            model,
            run,
            rate_hz=navigator.front_end.rate,
            pass_count=navigator.rotations,
            stage_mac_count=navigator.multiplication_count,
        ),
        recordings={prepared.name: score for prepared, score in zip(inputs, scores, strict=True)},
        assumptions=list_assumptions([model]),
    )
