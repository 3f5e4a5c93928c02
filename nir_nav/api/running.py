"""`run`."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nir_nav.api.inputs import (
    InputLike,
    RawInput,
    get_readout,
    log_readout,
    prepare_input,
    read_inputs,
)
from nir_nav.api.models import LOGGER, ModelLike, TargetLike, apply_stages, load_model
from nir_nav.arrays import Floats
from nir_nav.backends.protocol import Probes
from nir_nav.choices import Precision, Readout, Stages
from nir_nav.deployment.execution import run_model
from nir_nav.deployment.records import RunRecord, create_record, parse_probes
from nir_nav.errors import DataError, NirnavError
from nir_nav.files import PathLike, output_transaction, write_atomically, write_text
from nir_nav.frontends.nir.dialects import create_dialect
from nir_nav.navigation.io.recording import Recording
from nir_nav.navigation.io.track import Track
from nir_nav.navigation.io.track_files import check_track_suffix, write_track
from nir_nav.tasks.data_set import DataSet
from nir_nav.verification.reference import check_module

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def run(
    model: ModelLike,
    input: InputLike,
    out: PathLike | None = None,
    *,
    backend: str | None = None,
    precision: Precision | None = None,
    target: TargetLike = None,
    dt: float | None = None,
    input_shape: Sequence[int] | None = None,
    dialect: str | None = None,
    reset: str | None = None,
    dialect_options: Mapping[str, Any] | None = None,
    stages: Stages = Stages(),
    quantization_tolerance: float | None = None,
    plot: PathLike | None = None,
    report: PathLike | None = None,
    readout: Readout | None = None,
    record: str | Collection[str] | None = None,
    progress: bool = False,
) -> Track | Floats | RunRecord:
    """Return a Track for a recording, (steps, outputs) for an array (steps, inputs), and a
    RunRecord for a data set.

    The default is `native` in fixed point, or `torch` in float for a model that does not spike.
    quantization_tolerance: the relative error that fixed point may cause; replaces the defaults.
    plot: a .png, .svg or .pdf file in which to draw the track.
    report: an HTML page with the track, its distance and speed, and its notes. It needs no truth.
    readout: how outputs are reduced over time; replaces the model's own. With either, the result
    for an array is (outputs,).
    record: `spikes`, `voltages` or both. The result is then a RunRecord, and `out` a .npz.
    """
    probes = Probes.NONE if record is None else parse_probes(record)
    with output_transaction(out, plot, report):
        raw, *others = read_inputs(input, read_truth=False, progress=progress)
        if others:
            raise DataError(
                f"{input} holds {len(others) + 1} recordings but `run` takes one; name it, or use "
                f"`eval`"
            )
        _check_output_paths(raw, out, plot, report, probes)
        loaded = load_model(
            model,
            dt,
            input_shape,
            raw.step_shape,
            target=target,
            dialect=create_dialect(dialect, reset, dialect_options),
        )
        loaded = apply_stages(loaded, stages)
        prepared = prepare_input(loaded, raw, readout)
        log_readout(prepared)
        is_data_set = isinstance(raw.data, DataSet)
        del raw  # releases a recording's sensor channels
        check_module(loaded, [prepared], progress)
        model_run = run_model(
            loaded,
            prepared.batch,
            backend,
            precision,
            progress=progress,
            probes=probes,
            quantization_tolerance=quantization_tolerance,
        )
        prediction: Any = None if is_data_set else prepared.decode_outputs(model_run.result.outputs)
        returns_record = is_data_set or record is not None
        run_record = None
        if returns_record or _is_npz(out):
            run_record = create_record(loaded, model_run.result, prediction, get_readout(prepared))
        if out is not None and run_record:
            run_record.write_npz(out, _list_track_arrays(prediction))
        elif out is not None:
            _write_prediction(prediction, out)
        if isinstance(prediction, Track):
            for note in prediction.notes:
                LOGGER.info("%s", note)
            recording = prepared.sample.recording
            if plot is not None:
                from nir_nav.navigation.figures import plot_track

                plot_track(prediction, recording, plot)
            if report is not None:
                from nir_nav.navigation.walk_report import render_walk

                page = render_walk(
                    prediction, recording, loaded.name, model_run.backend, model_run.precision
                )
                write_text(report, page)
        return run_record if run_record and returns_record else prediction


def _check_output_paths(
    raw: RawInput,
    out: PathLike | None,
    plot: PathLike | None,
    report: PathLike | None,
    probes: Probes,
) -> None:
    is_array = raw.step_shape is not None
    if out is not None and not _is_npz(out):
        if probes:
            raise NirnavError(f"cannot write spikes or voltages to {out}; end the name in .npz")
        if isinstance(raw.data, DataSet):
            raise NirnavError(f"cannot write a data set's outputs to {out}; end the name in .npz")
        if not is_array:
            check_track_suffix(out)
        elif Path(out).suffix.lower() != ".npy":
            raise NirnavError(f"cannot write an array to {out}; end the name in .npy or .npz")
    if plot is not None and (is_array or Path(plot).suffix.lower() not in PLOT_SUFFIXES):
        raise NirnavError(
            f"cannot draw {plot}: a plot is of a recording's track, in a .png, .svg or .pdf"
        )
    if report is not None and not isinstance(raw.data, Recording):
        kind = "a data set" if isinstance(raw.data, DataSet) else "an array"
        raise NirnavError(
            f"cannot write {report}: the report of `run` is of a recording's track, and "
            f"{raw.name} is {kind}; omit --report, or use `verify --report`"
        )


def _is_npz(path: PathLike | None) -> bool:
    return path is not None and Path(path).suffix.lower() == ".npz"


def _list_track_arrays(prediction: Track | Floats) -> dict[str, Floats]:
    fields = vars(prediction) if isinstance(prediction, Track) else {}
    return {
        f"track/{key}": np.asarray(value)
        for key, value in fields.items()
        if value is not None and key != "notes"
    }


def _write_prediction(prediction: Track | Floats, path: PathLike) -> None:
    if isinstance(prediction, Track):
        write_track(prediction, path)
    else:
        with write_atomically(path) as staged_path, staged_path.open("wb") as file:
            np.save(file, prediction)
