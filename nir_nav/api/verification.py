"""`verify`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from nir_nav.api.expected import read_expected
from nir_nav.api.inputs import Inputs, log_readout, prepare_input, read_inputs
from nir_nav.api.models import ModelLike, TargetLike, check_dialect_use, load_model
from nir_nav.choices import Precision, Readout, check_tolerance
from nir_nav.deployment.subjects import compile_subjects, find_quantized_program
from nir_nav.errors import NirnavError
from nir_nav.files import PathLike, output_transaction, write_json, write_text
from nir_nav.frontends.nir.dialects import Dialect, create_dialect
from nir_nav.navigation.verification import add_track_distance
from nir_nav.reporting.junit import render_junit
from nir_nav.verification.activity import show_activity
from nir_nav.verification.chain import Subject, verify_chain
from nir_nav.verification.comparison import Tolerance
from nir_nav.verification.results import Verification


def verify(
    model: ModelLike,
    input: Inputs,
    *,
    backend: str = "lava-sim",
    precision: Precision = "fixed",
    target: TargetLike = None,
    dt: float | None = None,
    input_shape: Sequence[int] | None = None,
    dialect: str | None = None,
    reset: str | None = None,
    dialect_options: Mapping[str, Any] | None = None,
    deployed: ModelLike | None = None,
    expected: Inputs | None = None,
    readout: Readout | None = None,
    spike_tolerance: float = 0.0,
    output_tolerance: float = 0.0,
    quantization_tolerance: float | None = None,
    report: PathLike | None = None,
    json: PathLike | None = None,
    junit: PathLike | None = None,
    progress: bool = False,
) -> Verification:
    """Check the source, quantization, execution and silicon links from `model` to `backend`.

    deployed: the model that runs on `backend`, if it is not `model` itself.
    expected: the output that another framework computed, (steps, outputs) for each input, or
    (samples, steps, outputs) for a data set; without the steps if a read-out reduced them.
    readout: how outputs are reduced over time; replaces the model's own.
    spike_tolerance: the fraction of each population's spikes that may differ.
    output_tolerance: how far an output may differ, in model units.
    quantization_tolerance: the relative error that fixed point may cause; replaces the defaults.
    """
    if backend == "torch":
        raise NirnavError(
            "`verify` compares PyTorch with another back end; choose lava-sim, native or loihi2"
        )
    check_tolerance("spike", spike_tolerance)
    check_tolerance("output", output_tolerance)
    check_tolerance("quantization", quantization_tolerance)
    with output_transaction(report, json, junit):
        reading = create_dialect(dialect, reset, dialect_options)
        subjects = _load_subjects(
            model, deployed, input, precision, target, dt, input_shape, reading, readout, progress
        )
        chain = verify_chain(
            subjects,
            find_quantized_program(subjects[0]),
            backend,
            expected=None if expected is None else read_expected(expected, subjects[0]),
            tolerance=Tolerance(spike_tolerance, output_tolerance),
            quantization_tolerance=quantization_tolerance,
            progress=progress,
        )
        result = add_track_distance(chain, subjects[0].inputs)
        if report is not None:
            from nir_nav.navigation.reports import render_verification_with_tracks

            chain = replace(chain, verification=result)
            write_text(report, render_verification_with_tracks(chain, subjects[0].inputs))
        if json is not None:
            write_json(json, result)
        if junit is not None:
            write_text(junit, render_junit(result))
        return result


def _load_subjects(
    model: ModelLike,
    deployed: ModelLike | None,
    input: Inputs,
    precision: Precision,
    target: TargetLike,
    dt: float | None,
    input_shape: Sequence[int] | None,
    dialect: Dialect | None,
    readout: Readout | None,
    progress: bool,
) -> list[Subject]:
    raw_inputs = read_inputs(input, read_truth=True, progress=progress)
    load = partial(load_model, target=target, dialect=dialect, requires_dialect_use=False)
    original = load(model, dt, input_shape, raw_inputs[0].step_shape)
    models = [original]
    inputs = [[prepare_input(original, raw, readout) for raw in raw_inputs]]
    log_readout(inputs[0][0])
    if deployed is not None:
        other = load(deployed, original.deployable.metadata.dt)
        if other.target.name != original.target.name:
            raise NirnavError(
                f"{other.name} is for the target {other.target.name!r} and {original.name} for "
                f"{original.target.name!r}; choose one with --target"
            )
        models.append(other)
        has_same_stages = other.stages == original.stages
        inputs.append(
            inputs[0]
            if has_same_stages
            else [prepare_input(other, raw, readout) for raw in raw_inputs]
        )
    check_dialect_use(models, dialect)
    with show_activity("calibrating", progress):
        return compile_subjects(models, inputs, precision)
