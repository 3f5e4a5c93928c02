"""`evaluate`."""

from collections.abc import Mapping, Sequence
from typing import Any

from nir_nav.api.inputs import Inputs, RawInput, log_readout, prepare_input, read_inputs
from nir_nav.api.models import LOGGER, ModelLike, TargetLike, apply_stages, load_model
from nir_nav.backends.protocol import Probes
from nir_nav.choices import Precision, Readout, Stages
from nir_nav.deployment.data_set_evaluation import (
    DataSetEvaluation,
    check_ground_truth,
    evaluate_data_set,
)
from nir_nav.deployment.execution import ModelRun, run_model
from nir_nav.errors import DataError
from nir_nav.files import PathLike, output_transaction, write_json, write_text
from nir_nav.frontends.nir.dialects import create_dialect
from nir_nav.model import Model
from nir_nav.navigation.evaluation import Evaluation, evaluate_run
from nir_nav.navigation.io.recording import TRUTH, Recording
from nir_nav.navigation.io.synthetic_gps import SyntheticGps
from nir_nav.tasks.data_set import DataSet
from nir_nav.tasks.protocol import PreparedInput, decode_inputs, join_batches
from nir_nav.tasks.supervised import PreparedDataSet
from nir_nav.verification.reference import check_module


def evaluate(
    model: ModelLike,
    data: Inputs,
    *,
    backend: str | None = None,
    precision: Precision | None = None,
    target: TargetLike = None,
    dt: float | None = None,
    input_shape: Sequence[int] | None = None,
    dialect: str | None = None,
    reset: str | None = None,
    dialect_options: Mapping[str, Any] | None = None,
    readout: Readout | None = None,
    stages: Stages = Stages(),
    gps: SyntheticGps | None = None,
    align: bool = False,
    quantization_tolerance: float | None = None,
    report: PathLike | None = None,
    json: PathLike | None = None,
    progress: bool = False,
) -> Evaluation | DataSetEvaluation:
    """Score a network on a data set, or a navigation model on recordings or directories of them.

    readout: how a data set's outputs are reduced over time; replaces the model's own.
    gps: replace each recording's fixes by synthetic ones made from its truth.
    align: rotate each track to fit its truth before scoring it.
    """
    with output_transaction(report, json):
        raw_inputs = [
            _add_truth_gps(raw, gps, align)
            for raw in read_inputs(data, read_truth=True, progress=progress)
        ]
        loaded = load_model(
            model,
            dt,
            input_shape,
            raw_inputs[0].step_shape,
            target=target,
            dialect=create_dialect(dialect, reset, dialect_options),
        )
        loaded = apply_stages(loaded, stages)
        inputs = [prepare_input(loaded, raw, readout) for raw in raw_inputs]
        evaluation: Evaluation | DataSetEvaluation
        if isinstance(prepared := inputs[0], PreparedDataSet):
            check_ground_truth(prepared)
            log_readout(prepared)
            check_module(loaded, inputs, progress)
            evaluation = evaluate_data_set(
                loaded,
                prepared,
                backend or "native",
                precision or "fixed",
                quantization_tolerance=quantization_tolerance,
                progress=progress,
            )
            if report is not None:
                from nir_nav.reporting.page import render_data_set_evaluation

                write_text(report, render_data_set_evaluation(evaluation))
        else:
            check_module(loaded, inputs, progress)
            run = run_model(
                loaded,
                join_batches(inputs),
                backend,
                precision,
                progress=progress,
                probes=Probes.STATISTICS,
                quantization_tolerance=quantization_tolerance,
            )
            evaluation = _evaluate_tracks(loaded, run, inputs, gps, align, report)
        if json is not None:
            write_json(json, evaluation)
        return evaluation


def _evaluate_tracks(
    model: Model,
    run: ModelRun,
    inputs: Sequence[PreparedInput],
    gps: SyntheticGps | None,
    align: bool,
    report: PathLike | None,
) -> Evaluation:
    tracks = decode_inputs(inputs, run.result.outputs)
    for prepared, track in zip(inputs, tracks, strict=True):
        for note in track.notes:
            LOGGER.info("%s: %s", prepared.name, note)
    evaluation = evaluate_run(model, run, inputs, tracks, gps, align=align)
    if report is not None:
        from nir_nav.navigation.reports import render_evaluation

        recordings = (prepared.sample.recording for prepared in inputs)
        write_text(
            report, render_evaluation(evaluation, list(zip(tracks, recordings, strict=True)))
        )
    return evaluation


def _add_truth_gps(raw: RawInput, gps: SyntheticGps | None, align: bool) -> RawInput:
    """Also raises, before the run, if `raw` has no truth."""
    if isinstance(raw.data, DataSet):
        if gps or align:
            raise DataError(f"{raw.name} is a data set; --gps-rate and --align are for recordings")
        return raw
    if not isinstance(raw.data, Recording):
        raise DataError(
            f"`eval` scores recordings that have true positions, and {raw.name} is an array; use "
            f"`run` for it, or give a .npz data set with `inputs` and `labels`"
        )
    raw.data.select_measured(TRUTH)
    return RawInput(raw.name, gps.add_fixes(raw.data)) if gps else raw
