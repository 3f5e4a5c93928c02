"""Running a model, and refusing a result that overflow or coarse scales have made wrong."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import nir_nav
from nir_nav.backends.batching import BatchResult, run_in_blocks
from nir_nav.backends.native.backend import NativeExecutable
from nir_nav.backends.protocol import (
    RECORDED_PROBES,
    Executable,
    Overflow,
    Probes,
    StepCallback,
    check_probes,
)
from nir_nav.backends.registry import create_backend
from nir_nav.choices import Precision, check_tolerance
from nir_nav.deployment.compilation import compile_model
from nir_nav.errors import DataError, OverflowWarning
from nir_nav.ir.program import Program
from nir_nav.ir.quantized import QuantizedProgram, is_quantized
from nir_nav.model import Model
from nir_nav.progress import create_progress
from nir_nav.series import SequenceBatch, count_steps
from nir_nav.verification.calibration import check_precision
from nir_nav.verification.reference import create_reference


@dataclass(frozen=True, eq=False)
class ModelRun:
    """program: None for a network that does not spike."""

    backend: str
    precision: Precision
    program: Program | None
    result: BatchResult


def run_model(
    model: Model,
    batch: SequenceBatch,
    backend: str | None,
    precision: Precision | None,
    *,
    progress: bool = False,
    probes: Probes = Probes.NONE,
    quantization_tolerance: float | None = None,
) -> ModelRun:
    """The default is `native` in fixed point, or `torch` in float if the model does not spike."""
    check_tolerance("quantization", quantization_tolerance)
    with create_progress(progress) as display:
        on_steps = display.add_bar("running", count_steps(batch))
        is_dense = model.artifact is None and backend in (None, "torch") and precision != "fixed"
        if is_dense and model.load_source and not probes & RECORDED_PROBES:
            from nir_nav.backends.torch.dense import run_dense_network

            run = run_dense_network(model.load_source().module, batch, on_steps)
            return ModelRun("torch", "float", None, BatchResult.from_run(run))
        backend = backend or "native"
        precision = precision or "fixed"
        program = compile_model(model, precision, batch)
        if is_quantized(program):
            probes |= Probes.OVERFLOWS
        executable = create_executable(model, program, backend, probes)
        result = _run_checked(
            model, program, executable, batch, probes, quantization_tolerance, on_steps
        )
    return ModelRun(backend, precision, program, result)


def create_executable(
    model: Model, program: Program, backend: str, probes: Probes = Probes.NONE
) -> Executable:
    """On `torch`, the model's own module runs if it computes `program`, and no voltage is
    probed.
    """
    if backend == "torch" and Probes.VOLTAGES not in probes:
        return create_reference(model, program).executable
    return create_backend(backend).compile_program(program)


def check_quantized_program(
    model: Model, program: QuantizedProgram, batch: SequenceBatch, tolerance: float | None = None
) -> None:
    """Raise DataError if `program` overflows on `batch`, or fails the quantization link."""
    result = run_in_blocks(NativeExecutable(program), batch, Probes.OVERFLOWS)
    _check_result(model, program, batch, result, tolerance)


def check_overflows(model_name: str, overflows: Sequence[Overflow]) -> None:
    for overflow in overflows:
        if overflow.is_fatal:
            raise DataError(
                f"{overflow}: the input is larger than {model_name} was quantized for; check its "
                f"units, convert again with --calibrate on it, or use --precision float"
            )


def _run_checked(
    model: Model,
    program: Program,
    executable: Executable,
    batch: SequenceBatch,
    probes: Probes,
    tolerance: float | None,
    on_steps: StepCallback,
) -> BatchResult:
    """If `executable` lacks a probe, `native` provides it first, since it computes the same."""
    recorded = probes & RECORDED_PROBES
    check_probes(executable, recorded, None)
    has_probes = probes in executable.available_probes
    if has_probes:
        result = run_in_blocks(executable, batch, probes, on_steps)
    else:
        result = run_in_blocks(NativeExecutable(program), batch, probes & ~recorded)
    if is_quantized(program):
        _check_result(model, program, batch, result, tolerance)
    if has_probes:
        return result
    deployed = run_in_blocks(executable, batch, recorded, on_steps)
    return replace(result, traces=deployed.traces, outputs=deployed.outputs)


def _check_result(
    model: Model,
    program: QuantizedProgram,
    batch: SequenceBatch,
    result: BatchResult,
    tolerance: float | None,
) -> None:
    check_overflows(model.name, result.overflows)
    check_precision(model.float_program, program, batch, result, tolerance)
    for overflow in result.overflows:
        warnings.warn(
            f"{overflow}, and was held at its limit; the result is within tolerance of float",
            OverflowWarning,
            skip_file_prefixes=(os.path.dirname(nir_nav.__file__),),
            stacklevel=2,
        )
