"""No command replaces a file that it reads, and a failed write leaves no partial file."""

import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import nir
import numpy as np
import pytest
from graphs import create_noise, create_recurrent_graph

import nir_nav
from nir_nav.resources import list_pretrained_models

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
MODEL_SOURCE = """
import norse.torch as snn
import torch
from sizes import HIDDEN_SIZE

def build_module():
    torch.manual_seed(0)
    return snn.LIFRecurrentCell(4, HIDDEN_SIZE)

def load_module():
    module = build_module()
    module.load_state_dict(torch.load("weights.bin"))
    return module
"""


@pytest.fixture
def project(tmp_path, walk, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    for name in ("run", "logs", "session/mav0/imu0", "study"):
        Path(name).mkdir(parents=True)
    Path("net.py").write_text(MODEL_SOURCE)
    Path("sizes.py").write_text("HIDDEN_SIZE = 8")
    Path("weights.bin").write_text("never parsed")
    Path("mapping.txt").write_text('[units]\ntime = "s"\n')
    Path("session/mav0/imu0/data.csv").write_text("never parsed")
    shutil.copy(STORED_DIRECTORY / "version-1.safetensors", "run/weights.safetensors")
    shutil.copy(STORED_DIRECTORY / "version-1.nir", "model.nir")
    shutil.copy(list_pretrained_models()["l2mu-imu"] / "recipe.toml", "study/best.toml")
    nir.write("graph.nir", create_recurrent_graph())
    np.save("input.npy", create_noise(60, 4))
    nir_nav.write_recording(walk, "logs/walk.csv")
    Path("source-link.nir").symlink_to("net.py")
    Path("source-hard-link.nir").hardlink_to("net.py")
    Path("weights-hard-link.nir").hardlink_to("run/weights.safetensors")
    Path("log-link.csv").symlink_to("logs/walk.csv")


def read_tree():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def run_command(command, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    arguments = [sys.executable, "-m", "nir_nav", *command.split()]
    return subprocess.run(arguments, text=True, timeout=300, **options)


VERIFY_COMMAND = "verify graph.nir input.npy --dt 0.001 --dialect nir --backend native"


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    "command",
    [
        "convert net.py:build_module -o net.py",
        "convert net.py:build_module -o sizes.py",
        "convert net.py:load_module -o weights.bin",
        "convert net.py:build_module -o source-link.nir",
        "convert net.py:build_module -o source-hard-link.nir",
        "convert net.py:build_module --calibrate input.npy -o input.npy",
        "convert run -o run/weights.safetensors",
        "convert run -o weights-hard-link.nir",
        "convert model.nir -o ./logs/../model.nir",
        "convert model.nir --calibrate logs -o logs/walk.csv",
        "run lif-walk logs -o logs/walk.csv",
        "run lif-walk logs -o log-link.csv",
        "run lif-walk session -o session/mav0/imu0/data.csv",
        "run graph.nir input.npy --dt 0.001 --dialect nir -o input.npy",
        "inspect logs/walk.csv --mapping mapping.txt --json mapping.txt",
        "inspect model.nir --input logs --json logs/walk.csv",
        "eval model.nir logs --mapping mapping.txt --report mapping.txt",
        f"{VERIFY_COMMAND} --mapping mapping.txt --junit mapping.txt",
        "verify run logs --deployed model.nir --json model.nir",
        "tune study/best.toml --data logs -o study",
    ],
)
def test_an_output_never_replaces_an_input(command, nirnav):
    expected = read_tree()
    status, _, stderr = nirnav(*command.split())
    assert (status, len(stderr.splitlines())) == (2, 1)
    assert "also read" in stderr or "holds a model's source" in stderr
    assert read_tree() == expected


@pytest.mark.usefixtures("project")
def test_an_earlier_output_is_replaced_and_keeps_its_permissions(nirnav):
    path = Path("session/track.csv")
    path.write_text("an earlier track")
    path.chmod(0o600)
    assert nirnav("run", "lif-walk", "logs", "-o", path)[0] == 0
    assert (path.read_text()[:6], path.stat().st_mode & 0o777) == ("t,x,y,", 0o600)


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    "command",
    [
        "convert graph.nir --dt 0.001 --dialect nir -o model.nir",
        "run lif-walk logs -o track.csv",
        f"{VERIFY_COMMAND} --json result.json --report report.html",
    ],
)
def test_a_failed_write_exits_2_and_changes_no_file(command, nirnav):
    assert nirnav(*command.split())[0] == 0  # fills Numba's cache, which the limit would prevent
    Path(command.split()[-1]).write_text("an earlier result")
    expected = read_tree()
    result = run_command(
        command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
    )
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert "File too large" in result.stderr
    assert read_tree() == expected


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="writes to /dev/full")
@pytest.mark.usefixtures("project")
def test_the_outputs_of_a_command_are_written_atomically(nirnav):
    expected = read_tree()
    status, _, stderr = nirnav(*f"{VERIFY_COMMAND} --json result.json --junit /dev/full".split())
    assert (status, read_tree()) == (2, expected)
    assert "No space left" in stderr


@pytest.mark.usefixtures("project")
def test_a_name_at_the_length_limit_is_written_and_a_longer_one_refused(nirnav):
    assert nirnav("run", "lif-walk", "logs", "-o", "a" * 236 + ".csv")[0] == 0
    status, _, stderr = nirnav("run", "lif-walk", "logs", "-o", "a" * 237 + ".csv")
    assert status == 2
    assert "241 bytes (limit 240)" in stderr


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems enforce an encoding")
@pytest.mark.usefixtures("project")
@pytest.mark.filterwarnings("ignore:.*not UTF-8")
def test_a_file_name_in_another_encoding_is_accepted_by_every_report(nirnav):
    name = os.fsdecode(b"caf\xe9.csv")
    shutil.copy("logs/walk.csv", name)
    reports = ("--json", "result.json", "--report", "report.html")
    assert nirnav("eval", "lif-walk", name, *reports)[0] == 0
    assert list(json.loads(Path("result.json").read_text())["recordings"]) == [name]
    options = (*reports, "--junit", "junit.xml", "--backend", "native")
    assert nirnav("verify", "l2mu-imu", name, *options)[0] == 0
    assert json.loads(Path("result.json").read_text())["inputs"][0]["name"] == name
    assert ElementTree.parse("junit.xml").findall(".//testcase")


@pytest.mark.usefixtures("project")
def test_a_closed_pipe_is_not_reported_as_a_failed_verification():
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "w") as pipe:
        assert run_command(VERIFY_COMMAND, stdout=pipe).returncode == 2


@pytest.mark.parametrize("error", [ZeroDivisionError("a defect"), EOFError()])
def test_an_unexpected_error_is_not_reported_as_a_failed_verification(error, nirnav, monkeypatch):
    def raise_error(*arguments, **options):
        raise error

    monkeypatch.setattr("nir_nav.api.verification.read_inputs", raise_error)
    status, _, stderr = nirnav("verify", "lif-walk", "walk.csv")
    assert status == 2
    assert "Traceback (" not in stderr
