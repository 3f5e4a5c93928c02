"""The Backend and Executable of `lava-sim` and `loihi2`, which run in worker processes."""

import math
import os
import tempfile
import time
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nir_nav.arrays import Array, Floats
from nir_nav.backends.lava.exchange import JobExchange
from nir_nav.backends.lava.supervisor import Worker, create_worker_command
from nir_nav.backends.protocol import (
    Probes,
    RunResult,
    State,
    StepCallback,
    Trace,
    check_probes,
    ignore_steps,
)
from nir_nav.errors import BackendError
from nir_nav.ir.program import Program
from nir_nav.ir.quantized import is_quantized
from nir_nav.series import LazySequence, SequenceBatch, Series, SpillFile
from nir_nav.targets.loihi2.convolutions import MAX_CONV_PARAMETER, list_convolutions
from nir_nav.targets.loihi2.formats import check_formats
from nir_nav.targets.loihi2.target import Loihi2Target

MAX_REPLICATED_SIZE = 1 << 22  # neurons and synapses per runtime, up to which copies are faster
MAX_COPY_COUNT = 32  # beyond it, the overhead of a step is negligible
# Starting a further runtime pays off for each multiple of either.
STEPS_PER_RUNTIME = 256  # of the longest sequence
WORK_PER_RUNTIME = 1 << 32  # neurons and synapses, times the steps of all sequences
POLL_INTERVAL_S = 0.02


@dataclass(frozen=True)
class LavaBackend:
    on_chip: bool = False

    def compile_program(self, program: Program) -> LavaExecutable:
        target = Loihi2Target()
        if is_quantized(program):
            check_formats(program.formats)
            for violation in target.check_rules(program) if self.on_chip else ():
                if violation.fatal:
                    raise BackendError(violation.message)
                warnings.warn(violation.message, stacklevel=4)
        elif self.on_chip:
            raise BackendError("Loihi 2 computes in fixed point; leave out --precision float")
        else:
            program = target.lower_program(program)
        return LavaExecutable(program, on_chip=self.on_chip)


class LavaExecutable:
    """Stock processes count no overflows. Voltages from the chip assume that, as in Lava's CPU
    model, the register holds 0 after a spike; that is not documented.
    """

    def __init__(self, program: Program, *, on_chip: bool) -> None:
        self._program = program
        self._on_chip = on_chip
        self.available_probes = Probes.SPIKES | Probes.VOLTAGES

    def run_batch(
        self,
        batch: SequenceBatch,
        *,
        probes: Probes = Probes.NONE,
        state: State | None = None,
        on_steps: StepCallback = ignore_steps,
    ) -> RunResult:
        check_probes(self, probes, state)
        return RunResult(list(self.iterate_traces(batch, probes, on_steps)))

    def iterate_traces(
        self, batch: SequenceBatch, probes: Probes, on_steps: StepCallback
    ) -> Generator[Trace]:
        """Yield each sequence's trace, in order, once all have run.

        The chip has a runtime for each sequence, because resetting its accumulators from the host
        is not documented.
        """
        check_probes(self, probes, None)
        spill_file = SpillFile(is_on_disk=len(batch) > MAX_COPY_COUNT)
        for sequences in ([series] for series in batch) if self._on_chip else [batch]:
            yield from self._run_rounds(sequences, probes, on_steps, spill_file)

    def _run_rounds(
        self, batch: SequenceBatch, probes: Probes, on_steps: StepCallback, spill_file: SpillFile
    ) -> Iterator[Trace]:
        """Deal the sequences, longest first, to the runtimes, so that those of a round have
        similar lengths.
        """
        cores = [None] if self._on_chip else _list_cores()
        lengths = np.fromiter(map(len, batch), np.int64)
        useful_count = max(
            int(lengths.max()) // STEPS_PER_RUNTIME,
            int(lengths.sum()) * self._count_elements() // WORK_PER_RUNTIME,
        )
        runtime_count = max(1, min(len(cores), len(batch), useful_count))
        longest_first = np.argsort(-lengths, kind="stable")
        with ExitStack() as stack:
            exchanges = []
            for runtime_index in range(runtime_count):
                sequences = _select_sequences(batch, longest_first[runtime_index::runtime_count])
                exchange = JobExchange(
                    self._program,
                    sequences,
                    stack.enter_context(_create_job_directory()),
                    on_chip=self._on_chip,
                    copy_count=self._choose_copy_count(len(sequences)),
                    record_spikes=Probes.SPIKES in probes,
                    record_voltages=Probes.VOLTAGES in probes,
                )
                exchanges.append(exchange)
            _run_workers(exchanges, cores, on_steps)
            for rank in np.argsort(longest_first):
                index, runtime_index = divmod(int(rank), runtime_count)
                yield exchanges[runtime_index].read_trace(index, spill_file)

    def read_voltages(self, inputs: Series, steps: Mapping[str, int]) -> dict[str, Floats]:
        with _create_job_directory() as job_directory:
            exchange = JobExchange(
                self._program, [inputs], job_directory, on_chip=self._on_chip, snapshot_steps=steps
            )
            _run_workers([exchange], _list_cores(), ignore_steps)
            return exchange.read_voltages()

    def _count_elements(self) -> int:
        """Count neurons and synapses."""
        neuron_count = sum(population.size for population in self._program.populations)
        return neuron_count + sum(int(p.weights.nnz) for p in self._program.projections)

    def _choose_copy_count(self, sequence_count: int) -> int:
        """Return the fewest copies that need no more rounds than the most that are allowed."""
        copy_count = min(MAX_COPY_COUNT, MAX_REPLICATED_SIZE // self._count_elements())
        if kernel_size := sum(p.weights.kernel.size for p in list_convolutions(self._program)):
            # Copies are groups, and a kernel stores the zeros between its groups.
            max_group_count = math.isqrt(MAX_REPLICATED_SIZE // kernel_size)
            copy_count = min(copy_count, max_group_count, MAX_CONV_PARAMETER)
        return math.ceil(sequence_count / math.ceil(sequence_count / max(1, copy_count)))


def _select_sequences(batch: SequenceBatch, indices: Array) -> SequenceBatch:
    return LazySequence(len(indices), lambda index: batch[int(indices[index])])


def _run_workers(
    exchanges: Sequence[JobExchange], cores: Sequence[int | None], on_steps: StepCallback
) -> None:
    command = create_worker_command()
    # Workers are pinned only if there is one for every core; migration then only costs time.
    cores = cores if len(exchanges) == len(cores) else [None] * len(exchanges)
    reported_step_count = 0
    with ExitStack() as stack:
        workers = [
            stack.enter_context(Worker(exchange.job_directory, command, core))
            for exchange, core in zip(exchanges, cores, strict=True)
        ]
        while True:
            are_complete = [worker.poll_completion() for worker in workers]
            step_count = sum(
                exchange.count_model_steps(worker.completed_step_count)
                for exchange, worker in zip(exchanges, workers, strict=True)
            )
            on_steps(step_count - reported_step_count)
            reported_step_count = step_count
            if all(are_complete):
                return
            time.sleep(POLL_INTERVAL_S)


def _list_cores() -> list[int | None]:
    if not hasattr(os, "sched_getaffinity"):
        return [None] * max(1, (os.cpu_count() or 1) // 2)
    return [*os.sched_getaffinity(0)]


@contextmanager
def _create_job_directory() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="nirnav-", ignore_cleanup_errors=True) as path:
            yield Path(path)
    except OSError as error:
        raise BackendError(
            f"cannot exchange files with the Lava worker: {error.strerror}; check the space in "
            f"{tempfile.gettempdir()} and the limit on open files"
        ) from error
