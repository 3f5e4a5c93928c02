"""A torch module as an Executable, for comparing it with the programs that were made from it."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from nir_nav.backends.protocol import RunResult
from nir_nav.backends.torch.stepping import MAX_BATCH_SIZE, StepObserver, SteppedExecutable
from nir_nav.frontends.torch.cell_steps import CellStep
from nir_nav.frontends.torch.norse_cells import get_spike_levels
from nir_nav.frontends.torch.runner import ModuleRunner
from nir_nav.series import SequenceBatch


class ModuleExecutable(SteppedExecutable):
    """supports_batches: the module is known to keep the sequences of a batch independent.

    graded_names: of the populations whose spikes are unused, so that the graph has only a voltage.
    """

    def __init__(
        self, runner: ModuleRunner, *, supports_batches: bool, graded_names: Collection[str] = ()
    ) -> None:
        self._graded_names = graded_names
        self._runner = runner
        self.max_batch_size = MAX_BATCH_SIZE if supports_batches else 1

    def run_batch(self, batch: SequenceBatch, **options: Any) -> RunResult:
        if self._runner.fixed_step_count:
            for series in batch:
                self._runner.check_step_count(len(series))
        return super().run_batch(batch, **options)

    def iterate_steps(
        self, chunks: Iterable[Tensor], lengths: Sequence[int], observer: StepObserver
    ) -> Iterator[Tensor]:
        def compute_cell_step(step: CellStep) -> tuple[Tensor, Any]:
            output, state = step.compute_output()
            levels = get_spike_levels(step.cell)
            if levels and step.population not in self._graded_names:
                observer.observe_spikes(
                    step.population, step.step, output.numpy(), levels, step.compute_margins
                )
            return output, state

        inputs = (chunk.reshape(*chunk.shape[:2], *self._runner.input_shape) for chunk in chunks)
        return self._runner.run_steps(inputs, compute_cell_step)
