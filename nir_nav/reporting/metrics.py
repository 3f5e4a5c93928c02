"""Formatting a task's metrics, for the terminal and for reports."""

import math
from collections.abc import Sequence

METRIC_LABELS = {"accuracy": "accuracy", "rmse": "RMSE", "mae": "MAE", "r2": "R²"}


def format_metric(key: str, value: float) -> str:
    if math.isnan(value):
        return "n/a"
    return f"{value:.2%}" if key == "accuracy" else f"{value:.4g}"


def list_confusions(matrix: Sequence[Sequence[int]]) -> list[tuple[int, int, int]]:
    """Return (label, predicted class, count) for each error, the most frequent first."""
    cells = [
        (label, predicted, count)
        for label, row in enumerate(matrix)
        for predicted, count in enumerate(row)
        if count and predicted != label
    ]
    return sorted(cells, key=lambda cell: -cell[2])
