"""A network's accuracy or error on a data set. The JSON report has the fields of these classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nir_nav.arrays import Array, Floats
from nir_nav.backends.batching import BatchResult, run_in_blocks
from nir_nav.backends.native.backend import NativeExecutable
from nir_nav.backends.protocol import Executable, Overflow, Probes
from nir_nav.choices import Precision, Readout, check_tolerance
from nir_nav.deployment.compilation import compile_model
from nir_nav.deployment.execution import ModelRun, create_executable
from nir_nav.deployment.workload import Workload, measure_workload
from nir_nav.errors import DataError
from nir_nav.frontends.nir import nodes
from nir_nav.ir.quantized import is_quantized
from nir_nav.model import Model
from nir_nav.progress import create_progress
from nir_nav.series import count_steps
from nir_nav.tasks.protocol import Metrics
from nir_nav.tasks.supervised import PreparedDataSet, select_classes
from nir_nav.verification.activity import show_activity
from nir_nav.verification.assumptions import list_assumptions
from nir_nav.verification.calibration import check_precision


@dataclass(frozen=True)
class ChangedSample:
    """classes: by side, the predicted class."""

    index: int
    label: int
    classes: dict[str, int]


@dataclass(frozen=True)
class DataSetEvaluation:
    """scores: by side: `float`, `integer` unless the precision is float, and the back end's name.

    accuracy: on the back end; None for a regression. readout: None if every step has a target.
    scales: their origin; None in float.
    changed_samples: those whose class is not the same on all sides.
    confusion_matrix: the back end's sample counts, by label and then by predicted class.
    tied_samples: the number whose highest score on the back end belongs to several classes.
    connection_sparsity: the fraction of the graph's weights that are zero.
    """

    model: str
    data: str
    backend: str
    precision: Precision
    task: Literal["classification", "regression"]
    readout: Readout | None
    samples: int
    steps: int
    scales: str | None
    assumptions: list[str]
    accuracy: float | None
    scores: dict[str, Metrics]
    changed_samples: list[ChangedSample]
    confusion_matrix: list[list[int]] | None
    tied_samples: int
    overflows: list[Overflow]
    connection_sparsity: float
    workload: Workload

    @property
    def notes(self) -> list[str]:
        """What qualifies the scores."""
        notes = [f"Scales are {self.scales}."] if self.scales else []
        for overflow in self.overflows:
            remedy = "; convert again with --calibrate on input of this range" * overflow.is_fatal
            notes.append(f"Overflow: {overflow}{remedy}.")
        if self.tied_samples:
            notes.append(
                f"In {self.tied_samples:,} samples several classes share the highest score; the "
                f"lowest index is predicted."
            )
        return notes


def check_ground_truth(prepared: PreparedDataSet) -> None:
    if prepared.sample.labels is None and prepared.sample.targets is None:
        raise DataError(
            f"{prepared.name} has no `labels` or `targets` to score against; add them, or use `run`"
        )


def evaluate_data_set(
    model: Model,
    prepared: PreparedDataSet,
    backend: str,
    precision: Precision,
    *,
    quantization_tolerance: float | None,
    progress: bool,
) -> DataSetEvaluation:
    """The scores measure what quantization costs, so only `quantization_tolerance` refuses it."""
    check_tolerance("quantization", quantization_tolerance)
    batch = prepared.batch
    step_count = count_steps(batch)
    with show_activity("calibrating", progress):
        program = compile_model(model, precision, batch)
    executable = None if backend == "native" else create_executable(model, program, backend)
    with create_progress(progress) as display:

        def run_side(label: str, runner: Executable, probes: Probes = Probes.NONE) -> BatchResult:
            return run_in_blocks(runner, batch, probes, display.add_bar(label, step_count))

        results = {}
        scales = None
        if is_quantized(program):
            results["float"] = run_side("float", NativeExecutable(model.float_program))
            scales = "stored with the model" if model.scales else "calibrated on this data set"
        side = "integer" if results else "float"
        probes = Probes.STATISTICS | Probes.OVERFLOWS
        results[side] = native = run_side(side, NativeExecutable(program), probes)
        if is_quantized(program) and quantization_tolerance is not None:
            check_precision(model.float_program, program, batch, native, quantization_tolerance)
        results[backend] = run_side(backend, executable) if executable else native
    predictions = {side: prepared.decode_outputs(run.outputs) for side, run in results.items()}
    scores = {side: prepared.compute_metrics(values) for side, values in predictions.items()}
    labels = prepared.sample.labels
    changed_samples: list[ChangedSample] = []
    confusion_matrix = None
    tie_count = 0
    if labels is not None:
        classes = {side: select_classes(values) for side, values in predictions.items()}
        changed_samples = _list_changed_samples(labels, classes)
        counts = np.zeros((program.output_size, program.output_size), int)
        np.add.at(counts, (labels, classes[backend]), 1)
        confusion_matrix = counts.tolist()
        tie_count = _count_ties(predictions[backend])
    run = ModelRun("native", precision, program, native)
    return DataSetEvaluation(
        model=model.name,
        data=prepared.name,
        backend=backend,
        precision=precision,
        task="regression" if labels is None else "classification",
        readout=prepared.readout.name if prepared.readout else None,
        samples=len(batch),
        steps=step_count,
        scales=scales,
        assumptions=list_assumptions([model], [prepared]),
        accuracy=scores[backend].get("accuracy"),
        scores=scores,
        changed_samples=changed_samples,
        confusion_matrix=confusion_matrix,
        tied_samples=tie_count,
        overflows=native.overflows,
        connection_sparsity=_measure_connection_sparsity(model),
        workload=measure_workload(
            model, run, rate_hz=1 / program.dt, pass_count=1, stage_mac_count=0
        ),
    )


def _list_changed_samples(labels: Array, classes: Mapping[str, Array]) -> list[ChangedSample]:
    is_changed = np.ptp(list(classes.values()), axis=0) > 0
    return [
        ChangedSample(index, int(labels[index]), {k: int(v[index]) for k, v in classes.items()})
        for index in np.flatnonzero(is_changed).tolist()
    ]


def _count_ties(predictions: Sequence[Floats]) -> int:
    return sum(int(np.count_nonzero(scores == scores.max()) > 1) for scores in predictions)


def _measure_connection_sparsity(model: Model) -> float:
    weights = [
        node.weight
        for node in model.deployable.flat_graph.nodes.values()
        if isinstance(node, (*nodes.MATRICES, *nodes.CONVOLUTIONS))
    ]
    weight_count = sum(np.size(matrix) for matrix in weights)
    return 1 - int(sum(map(np.count_nonzero, weights))) / weight_count if weight_count else 0.0
