"""Classification and regression, and a data set bound to one of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nir_nav.arrays import Array, Floats
from nir_nav.backends.protocol import RunResult
from nir_nav.choices import Readout
from nir_nav.errors import DataError
from nir_nav.series import LazySequence, SequenceBatch, map_lazily
from nir_nav.tasks.data_set import DataSet, Sample
from nir_nav.tasks.protocol import Metrics, PreparedInput
from nir_nav.tasks.readout import ReadoutChoice, apply_readout


@dataclass(frozen=True)
class ReadoutTask:
    """A prediction is (outputs,), the output reduced over time; (steps, outputs) without
    readout.
    """

    readout: Readout | None

    def encode_samples(self, samples: Sequence[Sample]) -> SequenceBatch:
        return map_lazily(lambda sample: sample.inputs, samples)

    def decode_outputs(self, samples: Sequence[Sample], result: RunResult) -> list[Floats]:
        return [apply_readout(self.readout, output) for output in result.outputs]

    def compute_metrics(self, samples: Sequence[Sample], predictions: Sequence[Floats]) -> Metrics:
        return {}


class ClassificationTask(ReadoutTask):
    """A prediction has a score for each class."""

    def compute_metrics(self, samples: Sequence[Sample], predictions: Sequence[Floats]) -> Metrics:
        pairs = zip(samples, select_classes(predictions), strict=True)
        correct_count = sum(sample.label == int(index) for sample, index in pairs)
        return {"accuracy": correct_count / len(samples)}


class RegressionTask(ReadoutTask):
    def compute_metrics(self, samples: Sequence[Sample], predictions: Sequence[Floats]) -> Metrics:
        """Errors are over all values. r2 is the mean over the outputs whose target varies."""
        row_count = 0
        origin = None  # subtracted from the targets, so that a large mean does not cancel digits
        sums: Floats = np.zeros(1)
        for sample, prediction in zip(samples, predictions, strict=True):
            assert sample.target is not None
            target = sample.target[:]
            origin = target[0] if origin is None else origin
            errors = prediction - target
            shifted = target - origin
            sums = sums + np.sum([np.abs(errors), errors**2, shifted, shifted**2], axis=1)
            row_count += len(target)
        absolute_errors, squared_errors, means, mean_squares = sums / row_count
        variances = mean_squares - means**2
        ratios = squared_errors[variances > 0] / variances[variances > 0]
        return {
            "rmse": math.sqrt(squared_errors.mean()),
            "mae": float(absolute_errors.mean()),
            "r2": 1 - float(ratios.mean()) if len(ratios) else math.nan,
        }


def select_classes(predictions: Sequence[Floats]) -> Array:
    """Return (samples,): the index of the highest score; of equal scores, the lowest index."""
    return np.fromiter((scores.argmax() for scores in predictions), np.int64)


@dataclass(frozen=True, eq=False)
class PreparedDataSet(PreparedInput):
    """`sample` is the DataSet, and a prediction is the lazy sequence of those of its samples."""

    sample: DataSet
    readout: ReadoutChoice | None = None

    @cached_property
    def batch(self) -> SequenceBatch:
        return self.task.encode_samples(self.sample.samples)

    def decode_outputs(self, outputs: Sequence[Floats]) -> Sequence[Floats]:
        samples = self.sample.samples

        def decode_sample(index: int) -> Floats:
            result = RunResult.from_outputs([outputs[index]])
            prediction: Floats = self.task.decode_outputs([samples[index]], result)[0]
            return prediction

        return LazySequence(len(samples), decode_sample)

    def compute_metrics(self, prediction: Sequence[Floats]) -> Metrics:
        return self.task.compute_metrics(self.sample.samples, prediction)

    def name_sequences(self) -> Sequence[str]:
        return LazySequence(len(self.batch), lambda index: f"sample {index} of {self.name}")


def prepare_data_set(
    data_set: DataSet, readout: ReadoutChoice, model_name: str, output_size: int
) -> PreparedDataSet:
    """Select the task by the data set's ground truth, and check that against `output_size`."""
    name = data_set.name
    task = ReadoutTask(readout.name)
    if data_set.labels is not None:
        _check_labels(name, data_set.labels, model_name, output_size)
        task = ClassificationTask(readout.name)
    elif data_set.targets is not None:
        if (target_size := math.prod(data_set.targets.step_shape)) != output_size:
            raise DataError(
                f"the targets of {name} are {target_size:,} floats each but {model_name} has "
                f"{output_size:,} outputs; give one for each output, or integer class labels"
            )
        if data_set.has_step_targets:
            if readout.origin == "given":
                raise DataError(
                    f"{name} has targets for each step, so nothing is reduced; leave out --readout"
                )
            return PreparedDataSet(name, RegressionTask(None), data_set)
        task = RegressionTask(readout.name)
    return PreparedDataSet(name, task, data_set, readout=readout)


def _check_labels(name: str, labels: Array, model_name: str, output_size: int) -> None:
    if output_size < 2:
        raise DataError(
            f"{name} has class labels but {model_name} has one output; a classifier needs one for "
            f"each class, and a regression takes float `targets`"
        )
    for index in np.flatnonzero((labels < 0) | (labels >= output_size)):
        raise DataError(
            f"the labels of {name} are out of range: sample {index} has {labels[index]} but "
            f"{model_name} has {output_size:,} outputs; number the classes from 0 to "
            f"{output_size - 1}"
        )
