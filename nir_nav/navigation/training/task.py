"""The navigation task as the Trainer sees it."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nir_nav.arrays import Floats
from nir_nav.errors import DataError
from nir_nav.navigation.estimation.front_end import FrontEnd
from nir_nav.navigation.estimation.metrics import compute_displacement_error
from nir_nav.navigation.estimation.resampling import interpolate_truth
from nir_nav.navigation.io.recording import Recording
from nir_nav.navigation.io.track import Track
from nir_nav.navigation.task import NavigationSample, NavigationTask
from nir_nav.navigation.training import losses
from nir_nav.navigation.training.data import DataSplit
from nir_nav.navigation.training.drives import DriveSampler
from nir_nav.navigation.training.recipe import Recipe
from nir_nav.navigation.training.segments import WalkSampler
from nir_nav.tasks.protocol import Metrics
from nir_nav.training.task import TrainingBatch


class NavigationTrainingTask(NavigationTask):
    """Targets are the heading (steps, batch) and the true outputs in the world frame.

    Predictions are dead-reckoned by the network alone, because the other stages cost time and do
    not change which checkpoint is best.
    """

    def __init__(self, recipe: Recipe, data: DataSplit) -> None:
        without_stages = {"rotations": 1, "correction": None, "smoothing": None}
        super().__init__(recipe.navigator.model_copy(update=without_stages))
        self._schedule = recipe.training
        front_end = recipe.front_end
        step_count = recipe.chunk_step_count * recipe.training.chunks
        self._sampler = (
            WalkSampler(data.training, front_end, recipe.augmentation, step_count)
            if isinstance(front_end, FrontEnd)
            else DriveSampler(data.training, front_end, recipe.augmentation, step_count)
        )
        self.validation_samples = [self.create_sample(recording) for recording in data.validation]
        self._scorable_samples = set(filter(self._is_scorable, self.validation_samples))
        if not self._scorable_samples:
            longest = max((recording.duration for recording in data.validation), default=0)
            raise DataError(
                f"no validation recording has true positions {self._schedule.validation_window:g} "
                f"s apart (the recipe's training.validation_window; the longest lasts "
                f"{longest:.3g} s); put a longer recording in val/, or shorten that window"
            )

    def create_sample(self, recording: Recording) -> NavigationSample:
        return NavigationSample(recording, self.navigator.compute_frames(recording))

    def draw_batch(self, rng: np.random.Generator, batch_size: int) -> TrainingBatch:
        batch = self._sampler.draw_batch(rng, batch_size)
        targets = [batch.heading.astype(np.float32), batch.true_outputs.astype(np.float32)]
        return TrainingBatch(batch.features, targets)

    def compute_loss(self, outputs: Tensor, targets: Sequence[Tensor]) -> Tensor:
        schedule = self._schedule
        rate = self.navigator.front_end.rate
        heading, true_outputs = targets
        terms = [
            losses.compute_composite_loss(error, schedule.velocity_weight, rate, schedule.sequence)
            if schedule.loss == "composite"
            else losses.compute_window_loss(error, schedule.windows, rate)
            for error in losses.compute_world_errors(outputs, heading, true_outputs)
        ]
        return sum(terms[1:], terms[0])

    def replace_targets(
        self, targets: Sequence[Tensor], teacher_outputs: Tensor
    ) -> Sequence[Tensor]:
        """Gaps in the truth remain gaps."""
        heading, true_outputs = targets
        errors = losses.compute_world_errors(teacher_outputs, heading, true_outputs)
        return heading, true_outputs + torch.cat(errors, dim=-1)

    def compute_track(self, sample: NavigationSample, outputs: Sequence[Floats]) -> Track:
        return self.navigator.dead_reckon(sample.frames, outputs)

    def compute_metrics(
        self, samples: Sequence[NavigationSample], predictions: Sequence[Track]
    ) -> Metrics:
        errors = [
            self._compute_error(
                track.t, track.position - interpolate_truth(sample.recording, track.t)
            )
            for sample, track in zip(samples, predictions, strict=True)
            if sample in self._scorable_samples
        ]
        return {"error": float(np.mean(errors))}

    def _is_scorable(self, sample: NavigationSample) -> bool:
        """Whether it has truth at both ends of some validation window."""
        edges = sample.frames[0].edges
        return math.isfinite(self._compute_error(edges, interpolate_truth(sample.recording, edges)))

    def _compute_error(self, t: Floats, position_error: Floats) -> float:
        return compute_displacement_error(t, position_error, self._schedule.validation_window)
