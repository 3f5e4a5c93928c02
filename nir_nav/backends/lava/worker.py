"""The process in which Lava runs. It leads a process group, so one signal terminates all of it."""

import multiprocessing
import os
import resource
import shutil
import signal
import sys
import threading
from functools import partial
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import numpy as np
from lava.magma.core.run_conditions import RunSteps
from lava.magma.core.run_configs import Loihi2SimCfg

from nir_nav.arrays import Array
from nir_nav.backends.bits import pack_spikes
from nir_nav.backends.lava import chip, patches
from nir_nav.backends.lava.job import Job, map_array, report_failure
from nir_nav.backends.lava.network import ProcessNetwork
from nir_nav.backends.lava.processes.host import create_host_process
from nir_nav.errors import BackendError, NirnavError, summarize_exception
from nir_nav.targets.loihi2.netlist import Netlist

DESCRIPTORS_PER_PROCESS = 20  # 16 measured, plus the channels to adjacent processes
REMAP_INTERVAL_BYTES = 1 << 24  # remapping a file releases its pages
REGISTER_NAMES = ("u", "v")


def run_worker(job_directory: Path) -> None:
    # Sockets go in the job directory, whose absolute path may exceed the limit for a socket.
    multiprocessing.current_process()._config["tempdir"] = "."  # type: ignore[attr-defined]
    threading.Thread(target=_exit_with_parent, args=(job_directory,), daemon=True).start()
    patches.report_actor_exceptions(partial(_abort_job, job_directory))
    try:
        _run_job(job_directory, Job.load_file(job_directory), Netlist.load_files(job_directory))
    except Exception as error:
        _abort_job(job_directory, error)


def _run_job(job_directory: Path, job: Job, netlist: Netlist) -> None:
    if job.on_chip:
        chip.require_extension()
    uses_coroutines = patches.install_speed_patches(
        on_chip=job.on_chip, has_convolutions=bool(netlist.convolutions)
    )
    # A RefPort reads a whole register in one message; the chip's are read with `Var.get`.
    referenced_blocks = [] if job.on_chip else job.register_blocks
    if not uses_coroutines:
        # It ignores SIGTERM, and removes the shared memory once the rest of the group has exited.
        resource_tracker.ensure_running()
        _raise_descriptor_limit(netlist.process_count + 2 * len(referenced_blocks) + 2)
    host = _create_host(job_directory, job, netlist, referenced_blocks)
    bridge = chip.bridge_port if job.on_chip else None
    network = ProcessNetwork(netlist, host, bridge, is_simulated=not job.on_chip)
    for block in job.recorded_blocks:
        network.get_output_port(block).connect(getattr(host, f"block{block}"))
    for block in referenced_blocks:
        for name in REGISTER_NAMES:
            getattr(host, f"{name}{block}").connect_var(getattr(network.blocks[block], name))
    tag = "fixed_pt" if netlist.is_quantized else "floating_pt"
    config = chip.ChipConfig(network.processes) if job.on_chip else Loihi2SimCfg(select_tag=tag)
    host.create_runtime(config)
    if uses_coroutines:
        patches.remove_unused_polling(has_var_ports=bool(referenced_blocks))
    if not job.on_chip:  # Intel's extension starts and stops child processes of its own
        error = BackendError("one of Lava's processes died")
        signal.signal(signal.SIGCHLD, lambda *_: _abort_job(job_directory, error))
    if job.on_chip and job.register_blocks:
        _record_chip_registers(job_directory, job, host, network)
    else:
        _run_first_round(job_directory, job, host, network)
        for step_count in job.round_step_counts[1:]:
            network.reset_state()
            host.run(RunSteps(step_count))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    host.stop()


class _StepFiles:
    """The job's arrays that have a row for each step. Steps must be requested in order."""

    def __init__(self, job_directory: Path, names: list[str]) -> None:
        self._job_directory = job_directory
        self._names = names
        self._arrays: list[Array] = []
        self._remap_step = 0

    def get_arrays(self, step: int) -> list[Array]:
        if step >= self._remap_step:
            self._arrays = [map_array(self._job_directory, name) for name in self._names]
            row_bytes = sum(array[0].nbytes for array in self._arrays)
            self._remap_step = step + REMAP_INTERVAL_BYTES // max(row_bytes, 1)
        return self._arrays


def _create_host(
    job_directory: Path, job: Job, netlist: Netlist, referenced_blocks: list[int]
) -> Any:
    progress = map_array(job_directory, "progress")
    input_sizes = {f"block{block}": netlist.get_size(block) for block in job.recorded_blocks}
    inputs = [(f"block{block}", netlist.blocks[block].is_lif) for block in job.recorded_blocks]
    outputs = list(netlist.host_ports.items())
    files = _StepFiles(job_directory, ["signal", *input_sizes])
    register_files = _StepFiles(job_directory, [f"registers{k}" for k in referenced_blocks])

    def exchange_step(model: Any, step: int) -> None:
        host_signal, *records = files.get_arrays(step)
        for port_name, columns in outputs:
            getattr(model, port_name).send(host_signal[step, columns])
        for (port_name, holds_spikes), record in zip(inputs, records, strict=True):
            values = getattr(model, port_name).recv()
            record[step] = pack_spikes(values) if holds_spikes else values
        progress[0] = step + 1

    def record_registers(model: Any, step: int) -> None:
        for block, record in zip(referenced_blocks, register_files.get_arrays(step), strict=True):
            for index, name in enumerate(REGISTER_NAMES):
                record[step, index] = getattr(model, f"{name}{block}").read()

    reference_sizes = {
        f"{name}{block}": netlist.get_size(block)
        for block in referenced_blocks
        for name in REGISTER_NAMES
    }
    dtype = np.int32 if netlist.is_quantized else float
    return create_host_process(
        input_sizes, netlist.host_port_sizes, dtype, exchange_step, reference_sizes,
        record_registers,
    )  # fmt: skip


def _record_chip_registers(
    job_directory: Path, job: Job, host: Any, network: ProcessNetwork
) -> None:
    """Run one step at a time, because a Var can be read only between runs."""
    files = _StepFiles(job_directory, [f"registers{block}" for block in job.register_blocks])
    for step in range(job.step_count):
        host.run(RunSteps(1))
        for block, record in zip(job.register_blocks, files.get_arrays(step), strict=True):
            record[step] = [getattr(network.blocks[block], name).get() for name in REGISTER_NAMES]


def _run_first_round(job_directory: Path, job: Job, host: Any, network: ProcessNetwork) -> None:
    """Run every step, pausing before and after each snapshot's step to read registers."""
    snapshots = [[np.zeros(network.netlist.get_size(block))] * 3 for _, block in job.snapshots]
    stops = {step + offset for step, _ in job.snapshots for offset in (0, 1)}
    stops.add(job.round_step_counts[0])
    completed_step_count = 0
    for stop in sorted(stops - {0}):
        host.run(RunSteps(stop - completed_step_count))
        completed_step_count = stop
        for registers, (step, block) in zip(snapshots, job.snapshots, strict=True):
            neurons = network.blocks[block]
            if stop == step:
                registers[0] = neurons.v.get()
            elif stop == step + 1:
                registers[1:] = neurons.u.get(), neurons.v.get()
    for index, registers in enumerate(snapshots):
        np.save(job_directory / f"snapshot{index}.npy", registers)


def _raise_descriptor_limit(process_count: int) -> None:
    """Lava hangs without an error when it runs out of file descriptors."""
    required_count = DESCRIPTORS_PER_PROCESS * process_count + 32
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard_limit != resource.RLIM_INFINITY and hard_limit < required_count:
        raise BackendError(
            f"Lava needs about {required_count} open files for this network but the limit is "
            f"{hard_limit}; raise it (ulimit -n {required_count}), or use --backend native"
        )
    new_limit = 2 * required_count
    if soft_limit != resource.RLIM_INFINITY and soft_limit < new_limit:
        if hard_limit != resource.RLIM_INFINITY:
            new_limit = min(new_limit, hard_limit)
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))


def _abort_job(job_directory: Path, error: Exception) -> None:
    if isinstance(error, NirnavError):
        report_failure(job_directory, str(error))
    else:
        report_failure(job_directory, f"Lava failed with {summarize_exception(error)}")
    os.killpg(0, signal.SIGTERM)


def _exit_with_parent(job_directory: Path) -> None:
    """The parent holds the other end of standard input, which closes however the parent exits."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    shutil.rmtree(job_directory, ignore_errors=True)
    os.killpg(0, signal.SIGTERM)
