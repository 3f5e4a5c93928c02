"""Starting and monitoring Lava workers, and releasing their resources however they exit."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import nir_nav
from nir_nav.backends.lava.installation import LAVA_REQUIREMENT, provide_lava
from nir_nav.backends.lava.job import map_array, read_failure
from nir_nav.errors import BackendError

STALL_TIMEOUT_S = 120.0  # without a completed step, start-up included
TERMINATION_TIMEOUT_S = 3.0  # between SIGTERM and SIGKILL

# Makes this package importable by another interpreter without adding its site-packages directory,
# whose extension modules were built for this interpreter, to `sys.path`.
BOOTSTRAP = """
import importlib.util, pathlib, sys
_, package_path, *lava_paths, job_directory = sys.argv
sys.path += lava_paths
spec = importlib.util.spec_from_file_location("nir_nav", package_path)
sys.modules["nir_nav"] = importlib.util.module_from_spec(spec)
from nir_nav.backends.lava.worker import run_worker
run_worker(pathlib.Path(job_directory))
"""


class Worker:
    """A context manager that runs the job in `job_directory`, pinned to `core` if given."""

    def __init__(self, job_directory: Path, command: list[str], core: int | None) -> None:
        self.job_directory = job_directory
        self.completed_step_count = 0
        self._progress = map_array(job_directory, "progress")
        self._last_progress_time = time.monotonic()
        thread_limits = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        try:
            with (job_directory / "log.txt").open("w") as log:
                self.process = subprocess.Popen(
                    [*command, str(job_directory)],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    cwd=job_directory,
                    env=os.environ | thread_limits,
                    start_new_session=True,
                )
        except OSError as error:
            raise BackendError(
                f"cannot start {command[0]} for Lava: {error.strerror}; check NIRNAV_LAVA_PYTHON "
                f"and the limit on open files"
            ) from error
        if core is not None:
            with suppress(OSError):
                os.sched_setaffinity(self.process.pid, {core})

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *exception: object) -> None:
        self._signal_group(signal.SIGTERM)
        self._signal_group(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(TERMINATION_TIMEOUT_S)
            self._wait_for_group()
        self._signal_group(signal.SIGKILL)
        self.process.wait()
        assert self.process.stdin is not None
        self.process.stdin.close()

    def poll_completion(self) -> bool:
        """Update `completed_step_count`; raise BackendError if the worker failed or stalled."""
        exit_status = self.process.poll()
        now = time.monotonic()
        if self._progress[0] > self.completed_step_count:
            self.completed_step_count = int(self._progress[0])
            self._last_progress_time = now
        if exit_status:
            raise BackendError(read_failure(self.job_directory) or self._describe_exit(exit_status))
        if now - self._last_progress_time > STALL_TIMEOUT_S:
            raise BackendError(
                f"Lava made no progress for {STALL_TIMEOUT_S:g} s, at step "
                f"{self.completed_step_count}, and was stopped; retry, or use --backend native"
            )
        return exit_status == 0

    def _describe_exit(self, exit_status: int) -> str:
        if exit_status < 0:
            signal_name = signal.Signals(-exit_status).name
            return f"the Lava worker was killed by {signal_name}; check the available memory"
        log = (self.job_directory / "log.txt").read_text(errors="replace")
        cause = log.strip().rpartition("\n")[2] or f"exit status {exit_status}"
        return (
            f"the Lava worker stopped ({cause}); if NIRNAV_LAVA_PYTHON is set, it must name Python "
            f"3.10 or later with {LAVA_REQUIREMENT}"
        )

    def _signal_group(self, signal_number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal_number)

    def _wait_for_group(self) -> None:
        """The pipe breaks once every process that inherited it has exited, the tracker included."""
        assert self.process.stdin is not None
        deadline = time.monotonic() + TERMINATION_TIMEOUT_S
        with suppress(BrokenPipeError):
            while time.monotonic() < deadline:
                os.write(self.process.stdin.fileno(), b".")
                time.sleep(0.005)


def create_worker_command() -> list[str]:
    """Return the worker's command line, without its last argument: the job directory."""
    if interpreter := os.environ.get("NIRNAV_LAVA_PYTHON"):
        interpreter = os.path.abspath(shutil.which(interpreter) or interpreter)
        return [interpreter, "-c", BOOTSTRAP, nir_nav.__file__]
    return [sys.executable, "-c", BOOTSTRAP, nir_nav.__file__, str(provide_lava())]
