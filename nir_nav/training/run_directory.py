"""A training run's directory: its recipe and checkpoints, and the checks before resuming it."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from nir_nav.arrays import Array
from nir_nav.errors import ModelError, NirnavError
from nir_nav.files import create_directory, write_text
from nir_nav.resources import RECIPE_FILE_NAME, WEIGHTS_FILE_NAME
from nir_nav.training.checkpoint import Checkpoint, Provenance, ValidationRow
from nir_nav.training.recipe import BaseRecipe
from nir_nav.training.trainer import Trainer

LAST_FILE_NAME = "last.safetensors"


class RunDirectory[RecipeType: BaseRecipe]:
    """best_path: the checkpoint with the lowest validation error. last_path: the one to resume.

    resolve_recipe: given a recipe and the stored run's, returns what the first means for that run,
    which may predate a change of defaults. The attribute `recipe` is the result.
    """

    def __init__(
        self,
        path: Path,
        recipe: RecipeType,
        provenance: Provenance,
        resolve_recipe: Callable[[RecipeType, RecipeType], RecipeType] = lambda recipe, _: recipe,
    ) -> None:
        self.path = path
        self._resolve_recipe = resolve_recipe
        self.provenance = provenance
        self.best_path = path / WEIGHTS_FILE_NAME
        self.last_path = path / LAST_FILE_NAME
        if self.best_path.exists() and not self.last_path.exists():
            raise NirnavError(
                f"{path} holds trained weights but no run to resume; choose another output "
                f"directory"
            )
        if self.last_path.exists():
            recipe = resolve_recipe(recipe, Checkpoint.read(self.last_path, type(recipe)).recipe)
        self.recipe = recipe

    def restore_trainer(self, trainer: Trainer) -> None:
        """Load the last checkpoint, if there is one."""
        if not self.last_path.exists():
            return
        checkpoint = Checkpoint.read(self.last_path, type(self.recipe))
        self._check_resumable(checkpoint, trainer.settings.round_count)
        self.provenance = checkpoint.provenance or self.provenance
        trainer.model.load_state_dict(checkpoint.weights)
        trainer.optimizer.state = {
            name: tensor.to(trainer.device, copy=True)
            for name, tensor in checkpoint.optimizer_state.items()
        }
        trainer.history = checkpoint.history

    def run_trainer(self, trainer: Trainer) -> Iterator[ValidationRow | None]:
        """As `trainer.run_rounds`, with checkpoints written after each validation."""
        create_directory(self.path)
        for row in trainer.run_rounds():
            if row:
                self._save_checkpoints(trainer)
            yield row

    def _save_checkpoints(self, trainer: Trainer) -> None:
        if not (recipe_path := self._find_recipe_path(self.recipe)).exists():
            write_text(recipe_path, self.recipe.to_toml())
        *earlier_rows, row = trainer.history
        weights = trainer.model.state_dict()
        checkpoint = Checkpoint(self.recipe, weights, trainer.history, provenance=self.provenance)
        # A comparison that is false for NaN, which a stored history may hold.
        if not any(earlier["error"] <= row["error"] for earlier in earlier_rows):
            checkpoint.write(self.best_path)
        replace(checkpoint, optimizer_state=trainer.optimizer.state).write(self.last_path)

    def _find_recipe_path(self, recipe: RecipeType) -> Path:
        """Return the file that holds `recipe`, or else the first unused name for it.

        A file with any other content may be the user's own, so it is never replaced.
        """
        numbered_names = (f"resolved-recipe-{number}.toml" for number in itertools.count(2))
        for name in itertools.chain([RECIPE_FILE_NAME, "resolved-recipe.toml"], numbered_names):
            path = self.path / name
            with suppress(ModelError):
                if (
                    not path.exists(follow_symlinks=False)
                    or self._resolve_recipe(recipe.read_file(path), recipe) == recipe
                ):
                    break
        return path

    def _check_resumable(self, checkpoint: Checkpoint[RecipeType], round_count: int) -> None:
        """Refuse a checkpoint that does not come from this recipe, data and initial model."""
        path = self.path
        remedy = f"choose another output directory (to fine-tune these weights, add --from {path})"
        if checkpoint.recipe != self.recipe:
            raise ModelError(
                f"{path} holds a run of a different recipe; resume it with "
                f"{self._find_recipe_path(checkpoint.recipe)}, or {remedy}"
            )
        stored = checkpoint.provenance
        if stored is None:
            if checkpoint.history[-1]["round"] >= round_count:
                raise ModelError(
                    f"{path} holds a finished run that does not record its data; use it as it is, "
                    f"or {remedy}"
                )
        elif stored.data_sha256 != self.provenance.data_sha256:
            raise ModelError(f"{path} holds a run on different data; give its data, or {remedy}")
        elif self.provenance.initial_weights_sha256 not in (None, stored.initial_weights_sha256):
            raise ModelError(
                f"{path} holds a run that did not start from the model in --from; leave out "
                f"--from and name its recipe to resume it, or choose another output directory"
            )


def hash_weights(weights: Mapping[str, torch.Tensor]) -> str:
    return hash_arrays((name, weights[name].numpy()) for name in sorted(weights))


def hash_arrays(named_arrays: Iterable[tuple[str, Array]]) -> str:
    digest = hashlib.sha256()
    for name, values in named_arrays:
        digest.update(f"{name}{values.shape}".encode())
        digest.update(np.ascontiguousarray(values, np.float64))
    return digest.hexdigest()
