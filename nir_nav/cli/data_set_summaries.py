"""A data set's scores and a run's workload, for the terminal."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from nir_nav.cli.terminal import print_line, print_table
from nir_nav.reporting.metrics import METRIC_LABELS, format_metric, list_confusions

if TYPE_CHECKING:
    from nir_nav.deployment.data_set_evaluation import DataSetEvaluation
    from nir_nav.deployment.workload import Workload
    from nir_nav.tasks.protocol import Metrics

MAX_CONFUSION_CLASSES = 12  # a larger matrix does not fit a terminal
MAX_LISTED_ROWS = 10


def show_data_set_evaluation(result: DataSetEvaluation) -> None:
    print_line(
        f"{result.model} on {result.backend}, {result.precision} precision, {result.samples:,} "
        f"samples of {result.data} ({result.steps:,} steps)"
    )
    show_metrics(result.scores)
    if result.confusion_matrix:
        _show_changed_samples(result)
        _show_confusions(result.backend, result.confusion_matrix)
    for note in result.notes:
        print_line(note)
    show_workload(result.workload)
    operations = result.workload.operations
    step_count = result.steps / result.samples
    print_line(
        f"A sample: {operations.accumulates * step_count:,.0f} effective ACs, "
        f"{operations.multiply_accumulates * step_count:,.0f} effective MACs, "
        f"{operations.dense * step_count:,.0f} dense operations. Connection sparsity "
        f"{result.connection_sparsity:.3f}."
    )


def show_metrics(scores: Mapping[str, Metrics]) -> None:
    keys = list(next(iter(scores.values())))
    print_table(
        ("network", *(f">{METRIC_LABELS.get(key, key)}" for key in keys)),
        ((side, *(format_metric(key, row[key]) for key in keys)) for side, row in scores.items()),
    )


def show_workload(workload: Workload) -> None:
    operations = workload.operations
    print_line(
        f"Parameters {workload.parameters:,}; footprint {workload.footprint / 1e6:.3f} MB; "
        f"activation sparsity {workload.activation_sparsity:.3f}."
    )
    print_line(
        f"A step: {workload.membrane_updates:,.0f} membrane updates, {operations.accumulates:,.0f} "
        f"effective ACs, {operations.multiply_accumulates:,.0f} effective MACs, "
        f"{operations.dense:,} dense operations."
    )


def _show_changed_samples(result: DataSetEvaluation) -> None:
    changed = result.changed_samples
    remainder = f"; the first {MAX_LISTED_ROWS} follow, and --json lists all"
    print_line(
        f"{len(changed):,} of {result.samples:,} samples changed class"
        f"{remainder * (len(changed) > MAX_LISTED_ROWS)}."
    )
    if changed:
        print_table(
            (">sample", ">label", *(f">{side}" for side in result.scores)),
            ((str(x.index), x.label, *x.classes.values()) for x in changed[:MAX_LISTED_ROWS]),
        )


def _show_confusions(backend: str, matrix: list[list[int]]) -> None:
    if len(matrix) <= MAX_CONFUSION_CLASSES:
        print_line(f"Confusion matrix on {backend}, with a column for each predicted class:")
        print_table(
            ("label", *(f">{index}" for index in range(len(matrix)))),
            ((label, *row) for label, row in enumerate(matrix)),
        )
    elif confusions := list_confusions(matrix):
        print_line(f"The most frequent errors on {backend}; --json has the confusion matrix:")
        print_table((">label", ">predicted", ">samples"), confusions[:MAX_LISTED_ROWS])
