import json
import subprocess
import sys
from pathlib import Path

import h5py
import nir
import numpy as np
import pytest
from graphs import create_noise, create_recurrent_graph, run_backends

from nir_nav import simulate_walker, write_recording
from nir_nav.api.models import get_navigator, load_model

MODEL_SOURCE = """
import norse.torch as snn
import torch

def build_module():
    torch.manual_seed(0)
    return snn.SequentialState(snn.LIFRecurrentCell(4, 9), snn.LILinearCell(9, 2))

def build_with_optimizer():
    torch.optim.Adam(build_module().parameters()).step()
    return build_module()

def raise_error():
    raise RuntimeError("no weights")

def return_number():
    return 3
"""


def test_a_converted_model_writes_the_same_track_on_every_back_end(nirnav, walk_file):
    assert nirnav("convert", "lif-walk", "-o", "walk.nir")[0] == 0
    assert isinstance(nir.read("walk.nir").nodes["layers.0.lif"], nir.CubaLIF)
    for backend in ("lava-sim", "native", "torch"):
        assert (
            nirnav("run", "walk.nir", walk_file, "--backend", backend, "-o", f"{backend}.csv")[0]
            == 0
        )
    track = Path("native.csv").read_text()
    assert track.startswith("t,x,y,vx,vy\n0.000000,0.000000,0.000000,")
    assert len(track.splitlines()) == 602
    assert Path("lava-sim.csv").read_text() == Path("torch.csv").read_text() == track


def test_the_demo_verifies_and_has_a_low_trajectory_error(nirnav):
    status, stdout, _ = nirnav("demo")
    assert status == 0
    assert "Verified: 0 of" in stdout
    assert "simulated" in Path("nirnav-demo/report.html").read_text()
    assert json.loads(Path("nirnav-demo/report.json").read_text())["scores"]["lava-sim"]["ate"] < 2


def test_a_changed_weight_exits_1_and_names_the_synapse(nirnav, walk, walk_file):
    nirnav("convert", "lif-walk", "-o", "walk.nir")
    features = get_navigator(load_model("lif-walk")).compute_frames(walk)[0].features[:]
    rasters = run_backends("lif-walk", features, ["native"], dt=None)["native"].spikes
    # The neuron with the most spikes in each layer.
    source, target = (raster.unpack_spikes().sum(0).argmax() for raster in rasters.values())
    with h5py.File("walk.nir", "r+") as file:
        file["node/nodes/layers.1.feed/weight"][target, source] += 1
    status, stdout, _ = nirnav("verify", "lif-walk", walk_file, "--deployed", "walk.nir")
    assert status == 1
    assert "Not verified: population 'layers.1.lif' first differs at step" in stdout
    assert f"from 'layers.0.lif' [{source}] to 'layers.1.lif' [{target}]" in stdout


def test_a_user_module_converts_runs_verifies_and_inspects(nirnav):
    Path("net.py").write_text(MODEL_SOURCE)
    np.save("in.npy", create_noise(50, 4))
    assert (
        nirnav("convert", "net.py:build_module", "-o", "net.nir", "--calibrate", "in.npy")[0] == 0
    )
    assert nirnav("run", "net.nir", "in.npy", "-o", "out.npy")[0] == 0
    assert np.load("out.npy").shape == (50, 2)
    assert nirnav("verify", "net.py:build_module", "in.npy", "--deployed", "net.nir")[0] == 0
    assert "(previous step)" in nirnav("inspect", "net.nir")[1]


def test_run_does_not_read_the_ground_truth(nirnav, walk_file):
    title, header, *rows = walk_file.read_text().splitlines()
    Path("invalid-truth.csv").write_text(
        "\n".join([title, header, *(row.rsplit(",", 2)[0] + ",?,?" for row in rows)])
    )
    nirnav("run", "lif-walk", walk_file, "-o", "a.tum")
    nirnav("run", "lif-walk", "invalid-truth.csv", "-o", "b.tum")
    assert Path("a.tum").read_text() == Path("b.tum").read_text()


def test_eval_scores_a_directory(nirnav, walk_file):
    status, stdout, _ = nirnav("eval", "lif-walk", walk_file.parent, "--json", "scores.json")
    mean = json.loads(Path("scores.json").read_text())["mean"]
    assert (status, mean["rte"]) == (0, None)
    assert f"{mean['error_1s']:.3f}" in stdout
    assert "simulated" in stdout


def test_a_native_run_imports_neither_torch_nor_lava(walk_file):
    script = "import sys, nir_nav; nir_nav.run('lif-walk', sys.argv[1]);"
    script += "print({'torch', 'lava'} & set(sys.modules))"
    assert (
        subprocess.check_output([sys.executable, "-c", script, walk_file], text=True) == "set()\n"
    )


@pytest.fixture
def invalid_files(walk_file, tmp_path):
    lines = walk_file.read_text().splitlines(keepends=True)
    cells = lines[9].split(",")
    files = {
        "no-gz.csv": "".join(lines).replace("gz,", "other,"),
        "no-truth.csv": "".join(lines).replace(",x,y", ",a,b"),
        "nan.csv": "".join([*lines[:9], ",".join([cells[0], "NaN", *cells[2:]]), *lines[10:]]),
        "backwards.csv": "".join(lines + lines[2:]),
        "text.nir": "not HDF5",
        "text.npy": "not an array",
        "text.safetensors": "not a checkpoint",
        "net.py": MODEL_SOURCE,
        "out.csv": "an earlier result",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    nir.write(tmp_path / "foreign.nir", create_recurrent_graph())
    (tmp_path / "cut.nir").write_bytes((tmp_path / "foreign.nir").read_bytes()[:5000])
    np.save(tmp_path / "in.npy", create_noise(9, 4))
    np.save(tmp_path / "nan.npy", np.full((9, 4), np.nan))
    np.save(tmp_path / "objects.npy", np.array([{}]))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run lif-walk missing.csv -o out.csv", "missing.csv does not exist"),
        ("run lif-walk no-gz.csv -o out.csv", "no column 'gz'"),
        ("run lif-walk nan.csv -o out.csv", "nan.csv, line 10, column 'ax'"),
        ("run lif-walk backwards.csv -o out.csv", "line 1204, column 't': time runs backwards"),
        ("run lif-walk walk.csv -o walk.csv", "also read"),
        ("run lif-walk walk.csv -o missing/out.csv", "directory missing does not exist"),
        ("run lif-walk walk.csv -o out.xlsx", "end the name in .csv"),
        ("run lif-walk walk.csv -o out.csv --dt 0.5", "own step of 0.02 s"),
        ("run lif-walk walk.csv -o out.csv --backend loihi2", "Intel's Loihi extension"),
        ("run lif-wlak walk.csv -o out.csv", "give a zoo name"),
        ("run missing.nir walk.csv -o out.csv", "missing.nir does not exist"),
        ("run text.nir walk.csv -o out.csv", "text.nir is not a NIR file, or is damaged"),
        ("run cut.nir walk.csv -o out.csv", "cut.nir is not a NIR file, or is damaged"),
        ("run text.safetensors walk.csv -o out.csv", "not a checkpoint"),
        ("run model.pt walk.csv -o out.csv", "would run code"),
        ("run foreign.nir in.npy -o out.npy", "--dt"),
        ("run foreign.nir in.npy -o out.npy --dt -1 --dialect nir", "greater than 0"),
        ("run foreign.nir walk.csv -o out.csv --dt 0.001 --dialect nir", "no front end"),
        (
            "run foreign.nir nan.npy -o out.npy --dt 0.001 --dialect nir",
            "NaN or infinity at step 0",
        ),
        ("run foreign.nir text.npy -o out.npy --dt 0.001 --dialect nir", "not a .npy array"),
        ("run foreign.nir objects.npy -o out.npy --dt 0.001 --dialect nir", "not a .npy array"),
        ("convert net.py:missing -o out.nir", "no function 'missing'"),
        ("convert net.py:raise_error -o out.nir", "RuntimeError: no weights"),
        ("convert net.py:return_number -o out.nir", "must be a torch.nn.Module"),
        ("convert net.py:build_module -o out.nir --input-shape two", "not a list of sizes"),
        ("verify lif-walk walk.csv --backend torch", "another back end"),
        ("verify lif-walk walk.csv --report out.csv --json out.csv", "also read or written"),
        ("eval lif-walk no-truth.csv --json out.json", "no column 'x', 'y'"),
        ("inspect lif-walk --target loihi3", "choose from loihi2"),
        ("train lif-walk --data walk.csv -o run", "no training recording lasts"),
        ("train --data walk.csv -o run", "name a RECIPE"),
        ("run lif-walk walk.csv -o out.gpx", "no geographic origin"),
        ("run lif-walk walk.csv -o out.csv --unit time=days", "choose from s, ms"),
        ("run lif-walk walk.csv -o out.csv --column time", "needs an equals sign"),
        ("run lif-walk walk.csv -o out.csv --column ax=accel", "column 'accel'"),
        ("run lif-walk walk.csv -o out.csv --mapping text.nir", "cannot read the mapping"),
        ("run lif-walk walk.csv -o out.csv --rotations 0", "rotations"),
        ("run l2mu-rover walk.csv -o out.csv", "no column 'yaw'"),
        ("run ronin-tcn walk.csv -o out.csv --backend native", "does not spike"),
        ("convert ronin-tcn -o out.nir", "does not spike"),
    ],
)
def test_invalid_input_exits_2_with_one_error_line_and_changes_no_file(
    nirnav, invalid_files, command, message
):
    expected = {path: path.read_bytes() for path in Path().iterdir()}
    status, stdout, stderr = nirnav(*command.split())
    assert (status, stdout, len(stderr.splitlines())) == (2, "", 1)
    assert message in stderr
    assert {
        path: path.read_bytes() for path in Path().iterdir() if path.name != "__pycache__"
    } == expected


@pytest.mark.parametrize(
    "command",
    [
        "verify net.py:build_module input.npy --report report.html",
        "convert net.py:build_with_optimizer -o net.nir",
        "eval spike-imu walk.csv --gps-rate 1 --report scores.html",
        "train --from lif-walk --data logs -o run --rounds 1",
    ],
)
def test_a_normal_run_shows_no_warning(command, tmp_path):
    (tmp_path / "net.py").write_text(MODEL_SOURCE)
    np.save(tmp_path / "input.npy", np.random.default_rng(0).random((100, 4)))
    (tmp_path / "logs").mkdir()
    for path in ("walk.csv", "logs/walk.csv"):
        write_recording(simulate_walker(60.0), tmp_path / path)
    result = subprocess.run(
        [sys.executable, "-m", "nir_nav", *command.split()],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0
    assert all(line.startswith("round ") for line in result.stderr.splitlines())
