"""Where Lava comes from: this environment, the user's cache, or another interpreter."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import grimp
import pytest
from graphs import DT, create_noise, create_recurrent_graph
from norse_models import MODELS
from numpy.testing import assert_array_equal

import nir_nav
from nir_nav.api.models import load_model
from nir_nav.backends.lava import installation
from nir_nav.backends.protocol import Probes
from nir_nav.backends.registry import create_backend
from nir_nav.deployment.compilation import quantize_model
from nir_nav.errors import BackendError
from nir_nav.targets.loihi2.layout import create_netlist

REPOSITORY_ROOT = Path(__file__).parents[3]


def run_uv(*arguments, cwd):
    # pyenv pins child processes to the current version through these variables.
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("PYENV_VERSION", "PYENV_DIR")
    }
    command = [sys.executable, "-m", "uv", *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.fixture
def lava_cache(monkeypatch, tmp_path):
    """An empty cache directory, in an environment in which Lava is not found."""
    monkeypatch.setitem(sys.modules, "lava", None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "nirnav" / "packages"


def test_a_failed_install_gives_the_command_and_native_still_runs(lava_cache, monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_NO_CACHE", "1")
    with pytest.raises(BackendError, match=r"cannot install .* --no-deps lava-nc==0\.10\.0`"):
        nir_nav.run(create_recurrent_graph(), create_noise(30, 4), dt=DT, backend="lava-sim")
    assert not list(lava_cache.iterdir())
    assert nir_nav.run(create_recurrent_graph(), create_noise(30, 4), dt=DT).any()


def test_a_cached_install_needs_no_network(lava_cache, monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_NO_CACHE", "1")
    (lava_cache / "lava-nc-0.10.0").mkdir(parents=True)
    assert installation.provide_lava() == lava_cache / "lava-nc-0.10.0"


def test_the_install_pins_the_locked_wheel():
    packages = tomllib.loads((REPOSITORY_ROOT / "uv.lock").read_text())["package"]
    [lava] = (package for package in packages if package["name"] == "lava-nc")
    assert f"lava-nc=={lava['version']}" == installation.LAVA_REQUIREMENT
    assert lava["wheels"][0]["hash"] == f"sha256:{installation.LAVA_WHEEL_SHA256}"


def test_ruff_targets_python_3_10_for_exactly_the_worker_s_imports():
    graph = grimp.build_graph("nir_nav", cache_dir=None)
    modules = {"nir_nav.backends.lava.worker"}
    for _ in range(2):  # a package's __init__ has imports of its own
        modules |= {name for module in modules for name in graph.find_upstream_modules(module)}
        modules |= {name.rpartition(".")[0] for name in modules} - {"nir_nav"}
    settings = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["tool"]["ruff"]
    listed_modules = {
        path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        for path in settings["per-file-target-version"]
    }
    assert listed_modules == modules


@pytest.mark.parametrize("precision", ["fixed", "float"])
def test_the_worker_gives_the_same_output_on_python_3_10(precision, python_3_10, monkeypatch):
    monkeypatch.setenv("NIRNAV_LAVA_PYTHON", python_3_10)
    options = {"dt": DT, "precision": precision}
    expected = nir_nav.run(create_recurrent_graph(), create_noise(60, 4), **options)
    assert expected.any()
    assert_array_equal(
        nir_nav.run(create_recurrent_graph(), create_noise(60, 4), backend="lava-sim", **options),
        expected,
    )


def test_convolutions_and_voltages_are_exact_on_python_3_10(python_3_10, monkeypatch):
    monkeypatch.setenv("NIRNAV_LAVA_PYTHON", python_3_10)
    create_module, shape = MODELS["conv2d_with_pooling"]
    batch = [create_noise(30, *shape).reshape(30, -1)]
    program = quantize_model(load_model(nir_nav.convert(create_module(), input_shape=shape)), batch)
    assert create_netlist(program).convolutions
    [expected], [trace] = (
        create_backend(name)
        .compile_program(program)
        .run_batch(batch, probes=Probes.VOLTAGES)
        .traces
        for name in ("native", "lava-sim")
    )
    assert expected.output.any() and expected.voltages
    for name, waveform in expected.voltages.items():
        assert_array_equal(trace.voltages[name][:], waveform[:])


def test_gated_cells_verify_on_python_3_10(python_3_10, walk, monkeypatch):
    monkeypatch.setenv("NIRNAV_LAVA_PYTHON", python_3_10)
    assert nir_nav.verify("spike-imu", walk.part(slice(600))).failures == []


@pytest.fixture(scope="module")
def python_3_10(tmp_path_factory):
    """An environment with Lava's own pinned dependencies, as Intel's extension has."""
    directory = tmp_path_factory.mktemp("python-3.10")
    (directory / ".python-version").write_text("3.10\n")  # selects it for pyenv's shims too
    if run_uv("venv", "--no-python-downloads", cwd=directory).returncode:
        pytest.skip("Python 3.10 is not installed")
    python = str(directory / ".venv" / "bin" / "python")
    requirements = (installation.LAVA_REQUIREMENT, "greenlet")
    result = run_uv("pip", "install", "--python", python, *requirements, cwd=directory)
    assert result.returncode == 0, result.stderr
    return python
