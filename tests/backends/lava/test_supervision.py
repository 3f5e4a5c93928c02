"""Every exit of a run is reported, and leaks no process, shared memory, descriptor or file."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import nir
import numpy as np
import psutil
import pytest
from graphs import DT, create_chain, create_lif, create_noise

import nir_nav
from nir_nav.errors import BackendError

pytestmark = pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="requires /dev/shm")

MODEL = create_chain(create_lif(2, r=3), inputs=2)
TIMEOUT_S = 60  # detects a hang; not a performance requirement
FAULTY_LIF = """
from lava.proc.lif.models import AbstractPyLifModelFixed as Model
run_step = Model.run_spk
Model.run_spk = lambda self: run_step(self) if self.time_step < 5 else 1 / 0
"""
NO_GREENLET = "import sys; sys.modules['greenlet'] = None"


def is_process_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@pytest.fixture
def temporary_directory(tmp_path, monkeypatch):
    directory = tmp_path / "temporary"
    directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(directory))
    monkeypatch.setattr("tempfile.tempdir", str(directory))
    return directory


@pytest.fixture
def forking_interpreter(tmp_path, monkeypatch):
    """A Lava interpreter without greenlet, in which every actor is a process."""
    (tmp_path / "sitecustomize.py").write_text(NO_GREENLET)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


def list_worker_processes(temporary_directory):
    """Every process of a Lava worker has its job directory as its working directory."""
    return [
        process
        for process in psutil.process_iter(["cwd"])
        if (process.info["cwd"] or "").startswith(str(temporary_directory))
        and is_process_alive(process)
    ]


def list_shared_memory(processes):
    return {
        memory_map.path
        for process in processes
        for memory_map in process.memory_maps()
        if memory_map.path.startswith("/dev/shm/psm_")
    }


def start_long_run(directory, shell_prefix=""):
    nir.write(directory / "model.nir", MODEL)
    np.save(directory / "long.npy", create_noise(2_000_000, 2))
    command = f'{shell_prefix} exec "$0" -m nir_nav run model.nir long.npy -o out.npy'
    command += f" --dt {DT} --dialect nir --backend lava-sim"
    return subprocess.Popen(
        ["sh", "-c", command, sys.executable], cwd=directory, stderr=subprocess.PIPE, text=True
    )


def is_stepping(temporary_directory):
    return list_worker_processes(temporary_directory) and any(
        np.load(path)[0] for path in temporary_directory.glob("*/progress.npy")
    )


SIGNAL_CASES = [
    ("command", signal.SIGINT, 130, "stopped: by SIGINT"),
    ("command", signal.SIGTERM, 143, "stopped: by SIGTERM"),
    ("command", signal.SIGKILL, -9, ""),
    ("worker", signal.SIGKILL, 2, "worker was killed by SIGKILL"),
]


@pytest.mark.parametrize(
    ("uses_fork", "recipient", "signal_number", "exit_status", "message"),
    [
        *((uses_fork, *case) for uses_fork in (False, True) for case in SIGNAL_CASES),
        (True, "child", signal.SIGKILL, 2, "one of Lava's processes died"),
    ],
)
def test_a_signal_terminates_the_run_and_releases_its_resources(
    uses_fork, recipient, signal_number, exit_status, message, temporary_directory, request
):
    tmp_path = temporary_directory.parent
    if uses_fork:
        request.getfixturevalue("forking_interpreter")
    with start_long_run(tmp_path) as command:
        try:
            wait_until(lambda: is_stepping(temporary_directory))
            segments = list_shared_memory(list_worker_processes(temporary_directory))
            [worker] = psutil.Process(command.pid).children()
            child = max(worker.children(), key=lambda process: process.pid, default=worker)
            process_ids = {"command": command.pid, "worker": worker.pid, "child": child.pid}
            os.kill(process_ids[recipient], signal_number)
            stderr = command.communicate(timeout=TIMEOUT_S)[1]
        finally:
            command.kill()
    assert (command.returncode, len(stderr.splitlines())) == (exit_status, int(bool(message)))
    assert message in stderr
    wait_until(lambda: not list_worker_processes(temporary_directory))
    assert bool(segments) == uses_fork
    assert not any(map(os.path.exists, segments))
    assert not list(temporary_directory.iterdir())
    assert not list(tmp_path.glob("*out.npy"))


@pytest.mark.usefixtures("forking_interpreter")
def test_lava_s_multiprocessing_infrastructure_gives_the_same_spikes():
    assert nir_nav.verify("lif-walk", nir_nav.simulate_walker(4.0)).passed


@pytest.mark.usefixtures("forking_interpreter")
def test_a_low_limit_on_open_files_is_reported(temporary_directory, tmp_path):
    with start_long_run(tmp_path, "ulimit -n 48;") as command:
        assert "ulimit -n" in command.communicate(timeout=TIMEOUT_S)[1]
    assert command.returncode == 2
    assert not list_worker_processes(temporary_directory)


def test_50_runs_including_a_failure_leak_no_resource(temporary_directory, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAULTY_LIF)
    expected = nir_nav.run(MODEL, create_noise(10, 2), dt=DT)
    test_process = psutil.Process()
    initial_descriptor_count = test_process.num_fds()
    initial_children = test_process.children(recursive=True)
    initial_segments = set(os.listdir("/dev/shm"))
    for index in range(50):
        if index != 25:
            assert (
                nir_nav.run(MODEL, create_noise(10, 2), dt=DT, backend="lava-sim") == expected
            ).all()
            continue
        with monkeypatch.context() as patch:
            patch.setenv("PYTHONPATH", str(tmp_path))
            with pytest.raises(BackendError, match="Lava failed with ZeroDivisionError"):
                nir_nav.run(MODEL, create_noise(10, 2), dt=DT, backend="lava-sim")
    assert test_process.num_fds() == initial_descriptor_count
    assert test_process.children(recursive=True) == initial_children
    wait_until(lambda: set(os.listdir("/dev/shm")) <= initial_segments)
    assert not list_worker_processes(temporary_directory)
    assert not list(temporary_directory.iterdir())


def test_a_worker_that_makes_no_progress_is_stopped(temporary_directory, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(1000)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("nir_nav.backends.lava.supervisor.STALL_TIMEOUT_S", 0.5)
    with pytest.raises(BackendError, match="no progress"):
        nir_nav.run(MODEL, create_noise(10, 2), dt=DT, backend="lava-sim")
    assert not list_worker_processes(temporary_directory)


def test_a_missing_interpreter_is_reported(monkeypatch):
    monkeypatch.setenv("NIRNAV_LAVA_PYTHON", "no-such-python")
    with pytest.raises(BackendError, match=r"no-such-python .* NIRNAV_LAVA_PYTHON"):
        nir_nav.run(MODEL, create_noise(10, 2), dt=DT, backend="lava-sim")
