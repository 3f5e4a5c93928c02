"""What the Trainer needs from a task, besides encoding, decoding and metrics."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from nir_nav.arrays import Floats
from nir_nav.tasks.protocol import Task


class TrainingBatch(NamedTuple):
    """inputs: (steps, batch, inputs). targets: arrays (steps, batch, ...) for the loss."""

    inputs: Floats
    targets: Sequence[Floats]


class TrainingTask[Sample, Prediction](Task[Sample, Prediction], Protocol):
    """Its metrics include "error", by which the best checkpoint is selected."""

    @property
    def validation_samples(self) -> Sequence[Sample]: ...

    def draw_batch(self, rng: np.random.Generator, batch_size: int) -> TrainingBatch: ...

    def compute_loss(self, outputs: Tensor, targets: Sequence[Tensor]) -> Tensor:
        """outputs: (steps, batch, outputs), for one chunk of a batch. targets: of that chunk."""

    def replace_targets(
        self, targets: Sequence[Tensor], teacher_outputs: Tensor
    ) -> Sequence[Tensor]:
        """Return the targets under which `teacher_outputs` has no loss, for distillation."""
