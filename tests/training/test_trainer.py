"""The Trainer on a task that has nothing to do with navigation."""

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

import nir_nav
from nir_nav.navigation.models.lif import LIFNetwork, LIFSettings
from nir_nav.tasks.arrays import ArrayTask
from nir_nav.training.task import TrainingBatch
from nir_nav.training.trainer import Phase, Trainer, TrainerSettings

DT = 0.02
SETTINGS = LIFSettings(layers=[{"size": 32, "tau_syn": [0.04], "tau_mem": [0.06]}], tau_readout=0.1)


def create_inputs(rng, *shape):
    """Return two channels that hold each value for 20 steps."""
    return rng.uniform(-1, 1, (5, *shape, 2)).repeat(20, axis=0)


def compute_truth(inputs):
    return lfilter([0.2], [1, -0.8], inputs[..., :1] - inputs[..., 1:], axis=0)


class DifferenceTask(ArrayTask):
    """Follow the low-pass filtered difference of two channels."""

    validation_samples = tuple(create_inputs(np.random.default_rng(seed)) for seed in range(4))

    def draw_batch(self, rng, batch_size):
        inputs = create_inputs(rng, batch_size)
        return TrainingBatch(inputs, [compute_truth(inputs).astype(np.float32)])

    def compute_loss(self, outputs, targets):
        return (outputs - targets[0]).square().mean()

    def replace_targets(self, targets, teacher_outputs):
        return [teacher_outputs]

    def compute_metrics(self, samples, predictions):
        errors = np.array(predictions) - [compute_truth(sample) for sample in samples]
        return {"error": float(np.sqrt(np.square(errors).mean()))}


def train_network(phase, seed):
    torch.manual_seed(seed)
    settings = TrainerSettings([phase], batch_size=16, chunk_step_count=50, max_firing_rate=0.3)
    trainer = Trainer(LIFNetwork(SETTINGS, 2, 1, DT), DifferenceTask(), settings)
    assert len(list(trainer.run_rounds())) == phase.round_count
    return trainer


@pytest.fixture(scope="module")
def trainer():
    return train_network(Phase(120, 0.03), seed=0)


def test_the_network_learns_the_task_and_deploys_with_the_same_error(trainer):
    task = trainer.task
    samples = task.validation_samples
    assert task.compute_metrics(samples, [np.zeros((100, 1))] * 4)["error"] > 0.6
    assert [row["round"] for row in trainer.history] == [50, 100, 120]
    assert trainer.history[-1]["error"] < 0.2
    outputs = [nir_nav.run(trainer.model, sample) for sample in samples]
    error = task.compute_metrics(samples, outputs)["error"]
    assert error == pytest.approx(trainer.history[-1]["error"], abs=1e-6)


def test_a_teacher_replaces_the_task_s_targets(trainer):
    """The teacher is negated, so only a student that follows it has twice the error of silence."""
    teacher = LIFNetwork(SETTINGS, 2, 1, DT)
    teacher.load_state_dict(trainer.model.state_dict())
    teacher.decode.mantissa.data.neg_()
    assert train_network(Phase(120, 0.03, teachers=[teacher]), seed=1).history[-1]["error"] > 1.1
