"""The training loop: truncated backpropagation through time, with validation."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nir_nav.backends.protocol import RunResult
from nir_nav.errors import ModelError, NirnavError, summarize_exception
from nir_nav.nn.network import Network
from nir_nav.nn.quantized import QuantizedLinear
from nir_nav.nn.symmetry import WeightTie, WeightTying
from nir_nav.nn.torch_state import ONEDNN_PRODUCTS, isolate_random_state, use_single_thread
from nir_nav.series import SequenceBatch
from nir_nav.training.checkpoint import ValidationRow
from nir_nav.training.distillation import TeacherEnsemble
from nir_nav.training.optimizer import Soap
from nir_nav.training.pruning import Pruning
from nir_nav.training.task import TrainingTask

# The fractions of a phase in which the learning rate rises from, and falls to, zero.
WARM_UP_FRACTION = 0.02
COOL_DOWN_FRACTION = 0.7
MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Phase:
    """Rounds with their own learning-rate schedule and optimizer state.

    encoder_learning_rate: for parameters below a module named `encoder`, if it differs.
    teachers: trained networks whose mean output replaces the task's targets.
    """

    round_count: int
    learning_rate: float
    encoder_learning_rate: float | None = None
    teachers: Sequence[Network] = ()


@dataclass(frozen=True)
class TrainerSettings:
    """A round draws one batch, and makes one update for each `chunk_step_count` of its steps.

    validation_interval: in rounds; the last round of each phase is validated too.
    input_density: the fraction of the graded input's synapses that pruning keeps.
    max_firing_rate: spikes per step, above which a neuron incurs `firing_penalty`.
    """

    phases: Sequence[Phase]
    batch_size: int
    chunk_step_count: int
    seed: int = 0
    validation_interval: int = 50
    weight_decay: float = 0.0
    input_density: float = 1.0
    max_firing_rate: float = 0.08
    firing_penalty: float = 1.0

    @property
    def round_count(self) -> int:
        return sum(phase.round_count for phase in self.phases)


class Trainer:
    """Each round is seeded by its number, so a resumed run ends with the same weights.

    ties: constraints on the parameters of `model`, which hold after every update.
    """

    def __init__(
        self,
        model: Network,
        task: TrainingTask[Any, Any],
        settings: TrainerSettings,
        *,
        ties: Iterable[WeightTie] = (),
        device: str = "cpu",
    ) -> None:
        self.model = model
        self.task = task
        self.settings = settings
        self.device = _move_to_device(model, device)
        self.history: list[ValidationRow] = []
        self._tying = WeightTying(ties)
        self._tying.initialize_weights()
        self._pruning = Pruning(model, settings.input_density)
        self.optimizer = self._create_optimizer()

    @property
    def completed_round_count(self) -> int:
        """Up to the last validation."""
        return int(self.history[-1]["round"]) if self.history else 0

    def run_rounds(self) -> Iterator[ValidationRow | None]:
        """Train to the last round. After each, yield its validation, or None if it has none."""
        settings = self.settings
        phase_ends = np.cumsum([phase.round_count for phase in settings.phases])
        losses = []
        with self.configure_torch():
            for round_number in range(self.completed_round_count + 1, settings.round_count + 1):
                losses.append(self.train_round(round_number))
                if round_number % settings.validation_interval and round_number not in phase_ends:
                    yield None
                    continue
                row = {"round": round_number, "loss": float(np.mean(losses))}
                self.history.append(row | self._validate_model(round_number))
                losses = []
                yield self.history[-1]

    def train_round(self, round_number: int) -> float:
        """Return the task's mean loss over the round's chunks. Rounds are numbered from 1."""
        settings = self.settings
        phase, phase_round = self._locate_round(round_number)
        if phase_round == 1 and round_number > 1:
            self.optimizer = self._create_optimizer()
        progress = (phase_round - 0.5) / phase.round_count
        rng = np.random.default_rng([settings.seed, phase_round])
        batch = self.task.draw_batch(rng, settings.batch_size)
        chunks = (
            torch.from_numpy(array).to(self.device).split(settings.chunk_step_count)
            for array in (batch.inputs, *batch.targets)
        )
        teachers = TeacherEnsemble(phase.teachers, self.device) if phase.teachers else None
        state = None
        losses = []
        self.model.train()
        with isolate_random_state(int(rng.integers(1 << 62)), str(self.device)):  # for dropout
            for inputs, *chunk_targets in zip(*chunks, strict=True):
                targets: Sequence[Tensor] = chunk_targets
                if teachers:
                    targets = self.task.replace_targets(targets, teachers.predict_chunk(inputs))
                outputs, spikes, state = self.model.forward_sequence(inputs, state)
                loss = self.task.compute_loss(outputs, targets)
                losses.append(loss.item())
                firing_loss = compute_firing_loss(spikes, settings.max_firing_rate)
                self._update_weights(loss + settings.firing_penalty * firing_loss, phase, progress)
        return float(np.cumsum(losses)[-1]) / len(losses)

    @torch.no_grad()
    def run_batch(self, batch: SequenceBatch) -> tuple[RunResult, float]:
        """Run the model in evaluation mode. Return its outputs and its mean firing rate."""
        chunk_step_count = self.settings.chunk_step_count
        inputs = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(series[:]) for series in batch])
        lengths = torch.tensor([len(series) for series in batch])
        masks = (torch.arange(len(inputs))[:, None] < lengths).split(chunk_step_count)
        state = None
        output_chunks = []
        firing_sum = 0.0
        for chunk, mask in zip(inputs.split(chunk_step_count), masks, strict=True):
            outputs, spikes, state = self.model.eval().forward_sequence(
                chunk.to(self.device), state
            )
            output_chunks.append(outputs.double().cpu())
            if spikes:
                firing_sum += float(torch.cat(spikes, dim=-1).mean(-1).cpu()[mask].sum())
        padded = torch.cat(output_chunks).numpy()
        result = RunResult.from_outputs(padded[: len(x), index] for index, x in enumerate(batch))
        return result, firing_sum / int(lengths.sum())

    @contextmanager
    def configure_torch(self) -> Iterator[None]:
        """Set the thread count and the matrix library with which training is fastest."""
        with use_single_thread(), ONEDNN_PRODUCTS if self.device.type == "cpu" else nullcontext():
            yield

    def _locate_round(self, round_number: int) -> tuple[Phase, int]:
        """Return the round's phase, and its number within that phase."""
        for phase in self.settings.phases:
            if round_number <= phase.round_count:
                return phase, round_number
            round_number -= phase.round_count
        raise ValueError(f"round_number exceeds the {self.settings.round_count} rounds")

    def _create_optimizer(self) -> Soap:
        undecayed = self.model.list_undecayed_parameters()
        return Soap(self.model.named_parameters(), self.settings.weight_decay, undecayed)

    def _update_weights(self, loss: Tensor, phase: Phase, progress: float) -> None:
        """progress: the completed fraction of `phase`."""
        self.model.zero_grad()
        loss.backward()
        self._tying.tie_gradients()
        self._pruning.mask_gradients()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRADIENT_NORM)
        if not norm.isfinite():
            return
        factor = min(progress / WARM_UP_FRACTION, (1 - progress) / COOL_DOWN_FRACTION, 1.0)
        encoder_rate = phase.encoder_learning_rate or phase.learning_rate
        self.optimizer.update_parameters(
            lambda name: factor * (encoder_rate if "encoder." in name else phase.learning_rate)
        )
        self._tying.tie_weights()
        self._pruning.prune_weights(progress)
        for module in self.model.modules():
            if isinstance(module, QuantizedLinear):
                module.clip_weights_()

    def _validate_model(self, round_number: int) -> ValidationRow:
        task = self.task
        samples = task.validation_samples
        result, firing_rate = self.run_batch(task.encode_samples(samples))
        error = task.compute_metrics(samples, task.decode_outputs(samples, result))["error"]
        if not math.isfinite(error):
            raise ModelError(
                f"the validation error is {error} after round {round_number}, so training has "
                f"diverged; lower training.learning_rate "
                f"({self.settings.phases[0].learning_rate:g})"
            )
        return {"error": error, "firing_rate": firing_rate}


def compute_firing_loss(spikes: Sequence[Tensor], max_rate: float) -> Tensor | float:
    """Penalize a neuron's mean rate above `max_rate`, and far below it, where it goes silent."""
    if not spikes:
        return 0.0
    rates = torch.cat([layer.mean(dim=(0, 1)) for layer in spikes])
    excess = (rates - max_rate).relu() + (max_rate / 8 - rates).relu()
    return excess.square().mean() / max_rate


def _move_to_device(model: Network, device: str) -> torch.device:
    if device != "cpu" and any(isinstance(module, QuantizedLinear) for module in model.modules()):
        raise NirnavError(
            f"--device is {device!r}, but a quantization-aware network trains in a Numba kernel, "
            f"on the CPU; leave out --device"
        )
    try:
        model.to(device)
        return torch.device(device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise NirnavError(
            f"cannot train on {device!r} ({summarize_exception(error)}); leave out --device"
        ) from error
