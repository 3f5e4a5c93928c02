"""The Task protocol, and samples bound to their task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Protocol

from nir_nav.arrays import Floats
from nir_nav.backends.protocol import RunResult
from nir_nav.series import SequenceBatch

type Metrics = Mapping[str, float]


class Task[Sample, Prediction](Protocol):
    def encode_samples(self, samples: Sequence[Sample]) -> SequenceBatch:
        """Return the network's inputs, sample by sample. A sample may have several sequences."""

    def decode_outputs(self, samples: Sequence[Sample], result: RunResult) -> list[Prediction]:
        """result: of the batch that `encode_samples` returned for `samples`."""

    def compute_metrics(
        self, samples: Sequence[Sample], predictions: Sequence[Prediction]
    ) -> Metrics:
        """Return means over the samples that have ground truth; nothing if none has."""


@dataclass(frozen=True, eq=False)
class PreparedInput[Sample = Any, Prediction = Any]:
    """One named input of a command. One call may mix the inputs of several tasks."""

    name: str
    task: Task[Sample, Prediction]
    sample: Sample
    is_simulated: bool = False

    @cached_property
    def batch(self) -> SequenceBatch:
        return self.task.encode_samples([self.sample])

    def decode_outputs(self, outputs: Sequence[Floats]) -> Prediction:
        """outputs: one for each sequence of `batch`."""
        return self.task.decode_outputs([self.sample], RunResult.from_outputs(outputs))[0]

    def compute_metrics(self, prediction: Prediction) -> Metrics:
        return self.task.compute_metrics([self.sample], [prediction])

    def name_sequences(self) -> Sequence[str]:
        if len(self.batch) == 1:
            return [self.name]
        return [f"{self.name} (rotation {index + 1})" for index in range(len(self.batch))]


def join_batches(inputs: Sequence[PreparedInput]) -> SequenceBatch:
    """A single input's batch is not copied, because it may be a lazy sequence."""
    if len(inputs) == 1:
        return inputs[0].batch
    return [series for prepared in inputs for series in prepared.batch]


def group_by_input[T](inputs: Sequence[PreparedInput], items: Sequence[T]) -> list[Sequence[T]]:
    """Split `items`, which has one for each sequence of `join_batches(inputs)`."""
    if len(inputs) == 1:
        return [items]
    remaining = iter(items)
    return [list(islice(remaining, len(prepared.batch))) for prepared in inputs]


def decode_inputs(inputs: Sequence[PreparedInput], outputs: Sequence[Floats]) -> list[Any]:
    """Return each input's prediction. outputs: one for each sequence of `join_batches(inputs)`."""
    groups = group_by_input(inputs, outputs)
    return [prepared.decode_outputs(group) for prepared, group in zip(inputs, groups, strict=True)]


def name_sequences(inputs: Sequence[PreparedInput]) -> Sequence[str]:
    """Return a distinct name for each sequence of `join_batches(inputs)`."""
    if len(inputs) == 1:
        return inputs[0].name_sequences()
    return make_names_distinct([name for prepared in inputs for name in prepared.name_sequences()])


def make_names_distinct(names: list[str]) -> list[str]:
    if len(set(names)) == len(names):
        return names
    return [f"{name} {index + 1}" for index, name in enumerate(names)]
