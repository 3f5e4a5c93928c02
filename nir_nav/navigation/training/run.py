"""One training run of a recipe: the network first, and then the filters around it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from nir_nav.errors import ModelError
from nir_nav.navigation.estimation.correction import Correction
from nir_nav.navigation.estimation.front_end import FrontEnd
from nir_nav.navigation.estimation.fusion import Fusion
from nir_nav.navigation.estimation.gps import Fixes
from nir_nav.navigation.estimation.navigator import Navigator
from nir_nav.navigation.io.synthetic_gps import SyntheticGps
from nir_nav.navigation.io.track import Track
from nir_nav.navigation.models.motion_symmetry import create_motion_action
from nir_nav.navigation.task import NavigationSample
from nir_nav.navigation.training.correction_fitting import fit_correction
from nir_nav.navigation.training.data import DataSplit
from nir_nav.navigation.training.fusion_fitting import fit_fusion
from nir_nav.navigation.training.recipe import Recipe
from nir_nav.navigation.training.task import NavigationTrainingTask
from nir_nav.nn.network import Network
from nir_nav.nn.torch_state import isolate_random_state
from nir_nav.resources import resolve_checkpoint_path
from nir_nav.settings import Settings
from nir_nav.training.checkpoint import Checkpoint, Provenance, ValidationRow
from nir_nav.training.run_directory import RunDirectory, hash_weights
from nir_nav.training.trainer import Phase, Trainer, TrainerSettings


class NavigationRun:
    """Resumes the run in `output_directory`, if there is one. initial: weights to fine-tune."""

    def __init__(
        self,
        recipe: Recipe,
        data: DataSplit,
        output_directory: Path,
        *,
        initial: Checkpoint[Recipe] | None = None,
        device: str = "cpu",
    ) -> None:
        self._data = data
        provenance = Provenance(
            data_sha256=data.compute_hash(),
            initial_weights_sha256=hash_weights(initial.weights) if initial else None,
        )
        self.directory = RunDirectory(output_directory, recipe, provenance, Recipe.resolve_for_run)
        recipe = self.directory.recipe
        self._recipe = recipe
        self._task = NavigationTrainingTask(recipe, data)
        self.trainer = create_trainer(recipe, self._task, device)
        if initial:
            # Weights are stored in model units, so they load into any number formats.
            source = initial.recipe.replace_formats(recipe.number_formats)
            if (source.network, source.front_end) != (recipe.network, recipe.front_end):
                raise ModelError(
                    "the model in --from has another network or front end than the recipe; use its "
                    "own recipe"
                )
            self.trainer.model.load_state_dict(initial.weights)
        self.directory.restore_trainer(self.trainer)

    def run_rounds(self) -> Iterator[ValidationRow | None]:
        """As `Trainer.run_rounds`. After the last, the best checkpoint gets fitted filters."""
        yield from self.directory.run_trainer(self.trainer)
        if self._recipe.correction or self._recipe.training.fit_fusion:
            with self.trainer.configure_torch():
                self._fit_filters()

    def _fit_filters(self) -> None:
        recipe = self._recipe
        best = Checkpoint.read(self.directory.best_path, Recipe)
        self.trainer.model.load_state_dict(best.weights)
        fitted: dict[str, Settings] = {}
        if recipe.correction:
            fitted["correction"] = self._fit_correction(recipe.correction)
        if recipe.training.fit_fusion:
            fitted["fusion"] = self._fit_fusion(self._task.navigator.model_copy(update=fitted))
        replace(best, recipe=recipe.model_copy(update=fitted)).write(self.directory.best_path)

    def _fit_correction(self, correction: Correction) -> Correction:
        samples = self._task.validation_samples
        tracks = self._dead_reckon(samples, self._task.navigator)
        runs = [
            (sample.recording, track, acceleration)
            for sample, track in zip(samples, tracks, strict=True)
            if (acceleration := sample.frames[0].acceleration) is not None
        ]
        recipe = self._recipe
        return fit_correction(correction, recipe.training.windows, recipe.front_end.rate, runs)

    def _fit_fusion(self, navigator: Navigator) -> Fusion:
        """Use all real fixes, which are scarce; without any, synthetic ones on validation."""
        training, validation = self._data
        recordings = [
            recording
            for recording in (*training, *validation)
            if len(Fixes.from_recording(recording).t) > 1
        ]
        recordings = recordings or [SyntheticGps().add_fixes(recording) for recording in validation]
        tracks = self._dead_reckon(list(map(self._task.create_sample, recordings)), navigator)
        return fit_fusion(
            self._recipe.fusion,
            self._recipe.training.fit_fusion,
            tracks,
            recordings,
            is_carried=navigator.is_carried,
        )

    def _dead_reckon(
        self, samples: Sequence[NavigationSample], navigator: Navigator
    ) -> list[Track]:
        result, _ = self.trainer.run_batch(self._task.encode_samples(samples))
        return [
            navigator.dead_reckon(sample.frames, [output])
            for sample, output in zip(samples, result.outputs, strict=True)
        ]


def create_trainer(recipe: Recipe, task: NavigationTrainingTask, device: str = "cpu") -> Trainer:
    schedule = recipe.training
    with isolate_random_state(schedule.seed):
        network = recipe.build_network()
    phases = [Phase(schedule.rounds, schedule.learning_rate, schedule.encoder_learning_rate)]
    if distillation := recipe.distillation:
        round_count = int(distillation.share * schedule.rounds)
        teachers = [_load_teacher(name, recipe) for name in distillation.teachers]
        phases.append(Phase(round_count, distillation.learning_rate, teachers=teachers))
    settings = TrainerSettings(
        phases=phases,
        batch_size=schedule.batch,
        chunk_step_count=recipe.chunk_step_count,
        seed=schedule.seed,
        validation_interval=schedule.validate_every,
        weight_decay=schedule.weight_decay,
        input_density=schedule.input_density,
        max_firing_rate=schedule.firing_rate,
        firing_penalty=schedule.firing_penalty,
    )
    is_symmetric = isinstance(recipe.front_end, FrontEnd) and schedule.symmetric
    ties = (
        network.iterate_ties(create_motion_action(recipe.front_end.input_size))
        if is_symmetric
        else ()
    )
    return Trainer(network, task, settings, ties=ties, device=device)


def _load_teacher(name: str, student: Recipe) -> Network:
    checkpoint = Checkpoint.read(resolve_checkpoint_path(name), Recipe)
    if checkpoint.recipe.front_end != student.front_end:
        raise ModelError(
            f"the teacher {name} has another front end than the recipe; name other `teachers`, or "
            f"delete the recipe's [distillation]"
        )
    return checkpoint.load_network()
