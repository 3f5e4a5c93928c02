"""Searching the sizes, time constants and thresholds of a recipe's network."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import FrozenTrial

from nir_nav.files import write_atomically, write_text
from nir_nav.navigation.training.data import DataSplit
from nir_nav.navigation.training.recipe import Recipe
from nir_nav.navigation.training.run import create_trainer
from nir_nav.navigation.training.task import NavigationTrainingTask
from nir_nav.nn.symmetry import GROUP_ORDER
from nir_nav.reporting.figures import DPI
from nir_nav.training.search import Search

RESULT_FILE_NAMES = ("best.toml", "trials.csv", "heat-map.png")
SIZE_KEYS = ("size", "hidden", "channels", "features", "local")
SIZE_FACTORS = (0.25, 0.5, 1, 2)
LEGENDRE_ORDERS = (2, 4, 6, 8)
MAX_RATIO = 3.0  # between a searched time constant or threshold and the recipe's


class RecipeSearch:
    """The space is centered on the recipe's own values, which are the first trial."""

    def __init__(
        self, recipe: Recipe, data: DataSplit, output_directory: Path, storage_url: str | None
    ) -> None:
        self._recipe = recipe
        self._data = data
        self._output_directory = output_directory
        lengths = [len(recording.t) for recordings in data for recording in recordings]
        identity = recipe.model_dump_json(exclude_defaults=True) + str(lengths)
        self._search = Search(identity, data.compute_hash(), output_directory, storage_url)

    def run_trials(self, trial_count: int) -> Iterator[tuple[int, float]]:
        values = dict(_iterate_leaves("network", self._recipe.network.model_dump(mode="json")))
        space = {
            key: distribution
            for key, value in values.items()
            if (distribution := _create_distribution(key, value, 1 / self._recipe.front_end.rate))
        }
        first_parameters = {key: values[key] for key in space}
        return self._search.run_trials(space, first_parameters, self._train_trial, trial_count)

    def write_results(self) -> Path:
        """Write RESULT_FILE_NAMES, the heat map only for an L2MU. Return the best recipe's path."""
        recipe_path, table_path, heat_map_path = (
            self._output_directory / name for name in RESULT_FILE_NAMES
        )
        write_text(table_path, self._search.format_trials_csv())
        write_text(
            recipe_path, self._recipe.apply_changes(self._search.study.best_params).to_toml()
        )
        if self._recipe.network.kind == "l2mu":
            with write_atomically(heat_map_path) as staged_path:
                _draw_heat_map(self._search.list_completed_trials()).savefig(staged_path, dpi=DPI)
        return recipe_path

    def _train_trial(self, parameters: dict[str, Any]) -> float:
        recipe = self._recipe.apply_changes(parameters | {"distillation": None})
        trainer = create_trainer(recipe, NavigationTrainingTask(recipe, self._data))
        return min(row["error"] for row in trainer.run_rounds() if row)


def _iterate_leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for part, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _iterate_leaves(f"{key}.{part}", child)
    else:
        yield key, value


def _create_distribution(key: str, value: Any, dt: float) -> BaseDistribution | None:
    """Return None for a key that is not searched."""
    name = next(part for part in reversed(key.split(".")) if not part.isdecimal())
    if name in SIZE_KEYS:
        sizes = {
            max(1, round(value * factor / GROUP_ORDER)) * GROUP_ORDER for factor in SIZE_FACTORS
        }
        return CategoricalDistribution(sorted({value, *sizes}))
    if name == "order":
        return CategoricalDistribution(sorted({value, *LEGENDRE_ORDERS}))
    bounds = {
        "tau_syn": (dt, 1000 * dt),
        "tau_mem": (1.1 * dt, 1000 * dt),
        "tau_readout": (dt, 100 * dt),
        "threshold": (0.1, 10),
        "theta": (1, 1000),
    }
    if name not in bounds:
        return None
    low, high = np.clip([value / MAX_RATIO, value * MAX_RATIO], *bounds[name]).tolist()
    return FloatDistribution(min(low, value), max(high, value), log=True)


def _draw_heat_map(trials: Sequence[FrozenTrial]) -> Figure:
    """Draw the validation error by hidden and memory size, averaged over the other settings."""
    hidden_sizes, rows = np.unique(
        [t.params["network.hidden"] for t in trials], return_inverse=True
    )
    memory_sizes, columns = np.unique(
        [t.params["network.channels"] for t in trials], return_inverse=True
    )
    sums, counts = np.zeros((2, len(hidden_sizes), len(memory_sizes)))
    np.add.at(sums, (rows, columns), np.array([trial.value for trial in trials], float))
    np.add.at(counts, (rows, columns), 1)
    means = np.ma.array(sums) / counts
    figure = Figure(figsize=(6, 4.5), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(means, "viridis_r", origin="lower")
    figure.colorbar(image, label="mean validation error (m)")
    for row, column in np.argwhere(counts):
        label = f"{means[row, column]:.2f}\n({counts[row, column]:.0f})"
        axes.text(
            column, row, label, ha="center", va="center", bbox={"color": "white", "alpha": 0.7}
        )
    axes.set_xticks(range(len(memory_sizes)), [f"{size:g}" for size in memory_sizes])
    axes.set_yticks(range(len(hidden_sizes)), [f"{size:g}" for size in hidden_sizes])
    title = f"{len(trials)} trials (count in brackets)"
    axes.set(xlabel="memory channels", ylabel="hidden neurons", title=title)
    return figure
