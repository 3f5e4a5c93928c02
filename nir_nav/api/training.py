"""`train` and `tune`."""

import os
from collections.abc import Sequence
from pathlib import Path

from nir_nav import resources
from nir_nav.errors import ModelError, NirnavError
from nir_nav.files import PathLike, create_directory, output_transaction
from nir_nav.navigation.io.recording import Recording
from nir_nav.navigation.training.data import DataSplit, read_split, split_recordings
from nir_nav.navigation.training.recipe import Recipe
from nir_nav.navigation.training.run import NavigationRun
from nir_nav.progress import create_progress
from nir_nav.training.checkpoint import Checkpoint


def train(
    recipe: PathLike | Recipe | None,
    data: PathLike | Sequence[Recording],
    out: PathLike,
    *,
    start_from: PathLike | None = None,
    rounds: int | None = None,
    device: str = "cpu",
    progress: bool = False,
) -> Path:
    """Train into the directory `out`, or resume the run in it. Return the best checkpoint's path.

    recipe: a zoo name or a TOML file. rounds: replaces the recipe's.
    data: a directory with `train` and `val` in it, or recordings of which some are held out.
    start_from: a zoo name or a checkpoint to fine-tune. Without `recipe`, its own recipe is used,
    with fewer rounds, a lower learning rate and number formats with exact products.
    """
    initial = None
    if start_from is not None:
        initial = Checkpoint.read(resources.resolve_checkpoint_path(start_from), Recipe)
    if recipe is None:
        if initial is None:
            raise NirnavError("name a RECIPE to train, or a model to fine-tune with --from")
        recipe = initial.recipe.derive_fine_tuning_recipe()
    recipe = load_recipe(recipe, rounds)
    run = NavigationRun(recipe, _load_data(data), Path(out), initial=initial, device=device)
    round_count = run.trainer.settings.round_count
    with create_progress(progress) as display:
        if completed := run.trainer.completed_round_count:
            display.print_line(f"resuming after round {completed} of {round_count}")
        advance_bar = display.add_bar("training", round_count, completed)
        for row in run.run_rounds():
            advance_bar(1)
            if row:
                display.print_line(
                    f"round {row['round']:.0f} of {round_count}: loss {row['loss']:.3f}; "
                    f"validation error {row['error']:.3f} m, firing {row['firing_rate']:.1%}"
                )
    return run.directory.best_path


def tune(
    recipe: PathLike | Recipe,
    data: PathLike | Sequence[Recording],
    out: PathLike,
    *,
    trials: int = 30,
    rounds: int | None = None,
    storage: str | None = None,
    progress: bool = False,
) -> Path:
    """Search sizes, decays and thresholds in `trials` trials. Return the best recipe's path.

    The study is stored in `out`, or at the database URL `storage`, which several workers can share.
    """
    try:
        from nir_nav.navigation.training.search import RESULT_FILE_NAMES, RecipeSearch
    except ImportError as error:
        raise NirnavError("`tune` needs Optuna; install nirnav with its `tune` extra") from error
    if trials < 1:
        raise NirnavError(f"--trials is {trials}; a search needs at least 1 trial")
    directory = Path(out)
    with output_transaction(
        *(directory / name for name in RESULT_FILE_NAMES if directory.is_dir())
    ):
        recipe = load_recipe(recipe, rounds)
        search = RecipeSearch(recipe, _load_data(data), create_directory(directory), storage)
        with create_progress(progress) as display:
            for number, error_m in search.run_trials(trials):
                display.print_line(f"trial {number}: validation error {error_m:.3f} m")
        return search.write_results()


def load_recipe(recipe: PathLike | Recipe, rounds: int | None = None) -> Recipe:
    pretrained_models = resources.list_pretrained_models()
    if isinstance(recipe, str) and recipe in pretrained_models:
        recipe = pretrained_models[recipe] / resources.RECIPE_FILE_NAME
    if not isinstance(recipe, Recipe):
        if not Path(recipe).is_file():
            raise ModelError(
                f"there is no recipe {str(recipe)!r}; give a zoo name "
                f"({', '.join(pretrained_models)}) or a TOML file"
            )
        recipe = Recipe.read_file(Path(recipe))
    return recipe if rounds is None else recipe.apply_changes({"training.rounds": rounds})


def _load_data(data: PathLike | Sequence[Recording]) -> DataSplit:
    return read_split(data) if isinstance(data, str | os.PathLike) else split_recordings(list(data))
