"""The task of a network that takes and returns arrays in model units."""

from collections.abc import Sequence

from nir_nav.arrays import Floats
from nir_nav.backends.protocol import RunResult
from nir_nav.choices import Readout
from nir_nav.series import SequenceBatch
from nir_nav.tasks.protocol import Metrics
from nir_nav.tasks.readout import apply_readout


class ArrayTask:
    """A sample is (steps, *input shape), and its prediction is (steps, outputs), or (outputs,)
    with a `readout`.
    """

    def __init__(self, readout: Readout | None = None) -> None:
        self.readout = readout

    def encode_samples(self, samples: Sequence[Floats]) -> SequenceBatch:
        return [sample.reshape(len(sample), -1) for sample in samples]

    def decode_outputs(self, samples: Sequence[Floats], result: RunResult) -> list[Floats]:
        return [apply_readout(self.readout, output) for output in result.outputs]

    def compute_metrics(self, samples: Sequence[Floats], predictions: Sequence[Floats]) -> Metrics:
        """An array has no ground truth."""
        return {}
