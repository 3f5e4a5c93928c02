"""Checking the chain of links from a model's source to a back end."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from threading import Event
from typing import Any

from nir_nav.backends.protocol import StepCallback
from nir_nav.backends.registry import create_backend
from nir_nav.ir.program import Program
from nir_nav.ir.quantized import QuantizedProgram, is_quantized
from nir_nav.model import Model
from nir_nav.progress import create_progress
from nir_nav.series import SequenceBatch, count_steps
from nir_nav.targets.protocol import Core
from nir_nav.tasks.protocol import (
    Metrics,
    PreparedInput,
    decode_inputs,
    group_by_input,
    join_batches,
    name_sequences,
)
from nir_nav.tasks.supervised import PreparedDataSet
from nir_nav.verification import links
from nir_nav.verification.activity import show_activity
from nir_nav.verification.assumptions import list_assumptions
from nir_nav.verification.comparison import FLOAT_TOLERANCE, Comparison, Side, Tolerance, run_side
from nir_nav.verification.expected import ExpectedOutputs
from nir_nav.verification.quantization import QuantizationResult, assess_quantization
from nir_nav.verification.reference import create_reference, read_thresholds, run_reference
from nir_nav.verification.results import InputResult, Verification
from nir_nav.verification.silicon import SiliconComparison, compare_silicon
from nir_nav.verification.source import compare_source


@dataclass(frozen=True, eq=False)
class Subject:
    """A model, its program in the verified precision, and the inputs as that model takes them."""

    model: Model
    program: Program
    inputs: Sequence[PreparedInput]

    @cached_property
    def batch(self) -> SequenceBatch:
        return join_batches(self.inputs)


@dataclass(frozen=True, eq=False)
class ChainResult:
    """The Verification, and the data behind it for a report.

    predictions: by side, one for each input.
    """

    verification: Verification
    source: Comparison
    execution: Comparison
    quantization: QuantizationResult | None
    predictions: dict[str, list[Any]]


class _CancelledError(Exception):
    pass


def verify_chain(
    subjects: Sequence[Subject],
    quantized_program: QuantizedProgram | None,
    backend: str,
    *,
    expected: ExpectedOutputs | None,
    tolerance: Tolerance,
    quantization_tolerance: float | None,
    progress: bool,
) -> ChainResult:
    """subjects: the original, and then the deployed one if that is another model.

    quantized_program: the original's, if it has one. expected: another framework's outputs.
    """
    original, deployed = subjects[0], subjects[-1]
    float_program = original.model.float_program
    is_fixed_point = is_quantized(original.program)
    description, float_side, reference_side, deployed_side = _run_sides(
        original, deployed, backend, progress
    )
    names = name_sequences(original.inputs)
    source = compare_source(names, float_side, float_program)
    execution = Comparison(
        names, reference_side, deployed_side, 0 if is_fixed_point else FLOAT_TOLERANCE
    )
    predictions = {
        "PyTorch": decode_inputs(original.inputs, reference_side.outputs),
        backend: decode_inputs(deployed.inputs, deployed_side.outputs),
    }
    quantization = None
    if quantized_program:
        with show_activity("checking the quantization", progress):
            quantization = assess_quantization(
                float_program, quantized_program, original.batch, quantization_tolerance
            )
        runs = quantization.runs
        predictions["float" if is_fixed_point else "fixed point"] = decode_inputs(
            original.inputs, runs.float_outputs if is_fixed_point else runs.fixed_outputs
        )
    silicon = _compare_silicon(deployed, names)
    is_on_chip = backend == deployed.model.target.name
    execution_tolerance = tolerance
    if is_on_chip and silicon and silicon.result.output_bound:
        # The reference rounds as the simulator does, and a read-out on the chip may not.
        output_tolerance = tolerance.output + silicon.result.output_bound
        execution_tolerance = replace(tolerance, output=output_tolerance)
    models = [subject.model for subject in subjects]
    programs = [subject.program for subject in subjects]
    checked_links = [
        links.judge_source(original.model, source, expected, tolerance),
        links.judge_quantization(float_program, original.program, quantization),
        links.judge_execution(execution, models, programs, backend, execution_tolerance),
        links.judge_silicon(silicon, tolerance, is_decisive=is_on_chip),
    ]
    # The chip's rounding is a cause of differences in the execution link, so it precedes that.
    checks = [check for checked in checked_links for check in checked.checks]
    checks.sort(key=lambda check: is_on_chip and check.link == "execution")
    input_results = _describe_inputs(original.inputs, execution, predictions)
    verification = Verification(
        passed=not any(checked.link.status == "failed" for checked in checked_links),
        is_exact=all(checked.is_exact for checked in checked_links),
        model=original.model.name,
        deployed=deployed.model.name,
        reference=description,
        backend=backend,
        precision="fixed" if is_fixed_point else "float",
        links=[checked.link for checked in checked_links],
        checks=checks,
        populations=execution.describe_populations(_place_populations(deployed)),
        output=execution.output,
        inputs=input_results,
        scores=_average_metrics(original.inputs, input_results, predictions),
        overflows=quantization.runs.overflows if quantization and is_fixed_point else [],
        quantisation=quantization.cost if quantization else None,
        silicon=silicon.result if silicon else None,
        target=deployed.model.target.hardware,
        core_assignment=_assign_cores(deployed),
        assumptions=list_assumptions(models, original.inputs),
    )
    return ChainResult(verification, source.comparison, execution, quantization, predictions)


def _run_sides(
    original: Subject, deployed: Subject, backend: str, progress: bool
) -> tuple[str, Side, Side, Side]:
    """Return the reference's description, and the runs of PyTorch in float64, of PyTorch in the
    verified precision, and of the back end.

    The back end runs concurrently, since Lava has its own process. A failure cancels the other.
    """
    model = original.model
    executable = create_backend(backend).compile_program(deployed.program)
    cancellation = Event()
    with create_progress(progress) as display, ThreadPoolExecutor(1) as pool:

        def add_progress_bar(label: str) -> StepCallback:
            advance_bar = display.add_bar(label, count_steps(original.batch))

            def on_steps(step_count: int) -> None:
                if cancellation.is_set():
                    raise _CancelledError
                advance_bar(step_count)

            return on_steps

        thresholds = read_thresholds(deployed.model)
        future = pool.submit(
            run_side, "deployed", executable, deployed.batch, thresholds, add_progress_bar(backend),
            # What a chip's voltage register holds in the step of a spike is not documented.
            read_voltages=backend != deployed.model.target.name,
        )  # fmt: skip
        future.add_done_callback(lambda done: cancellation.set() if done.exception() else None)
        try:
            reference = create_reference(model, model.float_program)
            on_steps = add_progress_bar("PyTorch, float64")
            float_side = reference_side = run_reference(model, reference, original.batch, on_steps)
            if is_quantized(original.program):
                reference = create_reference(model, original.program)
                on_steps = add_progress_bar("PyTorch, integers")
                reference_side = run_reference(model, reference, original.batch, on_steps)
            return reference.description, float_side, reference_side, future.result()
        except _CancelledError:
            raise future.exception() or AssertionError() from None
        finally:
            cancellation.set()


def _compare_silicon(subject: Subject, names: Sequence[str]) -> SiliconComparison | None:
    if not is_quantized(subject.program):
        return None
    silicon_program = subject.model.target.apply_silicon_rounding(subject.program)
    thresholds = read_thresholds(subject.model)
    return compare_silicon(names, subject.program, silicon_program, subject.batch, thresholds)


def _place_populations(subject: Subject) -> Mapping[str, str]:
    if is_quantized(subject.program):
        return subject.model.target.place_populations(subject.program)
    return dict.fromkeys(subject.program.populations_by_name, "host")


def _assign_cores(subject: Subject) -> list[Core]:
    program = subject.program
    return subject.model.target.assign_cores(program) if is_quantized(program) else []


def _describe_inputs(
    inputs: Sequence[PreparedInput], execution: Comparison, predictions: Mapping[str, Sequence[Any]]
) -> list[InputResult]:
    difference_counts: list[int] = execution.difference_counts.sum(axis=1).tolist()
    results = []
    for index, counts in enumerate(group_by_input(inputs, difference_counts)):
        prepared = inputs[index]
        metrics = {
            side: side_metrics
            for side, values in predictions.items()
            if (side_metrics := prepared.compute_metrics(values[index]))
        }
        step_count = count_steps(prepared.batch)
        sample_count = len(prepared.batch) if isinstance(prepared, PreparedDataSet) else 1
        results.append(
            InputResult(
                prepared.name, step_count, prepared.is_simulated, sum(counts), metrics, sample_count
            )
        )
    return results


def _average_metrics(
    inputs: Sequence[PreparedInput],
    results: Sequence[InputResult],
    predictions: Mapping[str, Sequence[Any]],
) -> dict[str, Metrics]:
    """Return, by side, the metrics over all inputs that have ground truth."""
    indices = [index for index, result in enumerate(results) if result.scores]
    if len(indices) <= 1:
        return dict(results[indices[0]].scores) if indices else {}
    task = inputs[indices[0]].task
    samples = [inputs[index].sample for index in indices]
    return {
        side: task.compute_metrics(samples, [values[index] for index in indices])
        for side, values in predictions.items()
    }
