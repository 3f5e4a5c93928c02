import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import nir_nav

torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The directory of real recordings and other tools' graphs, which cannot be distributed."""
    data_directory = Path(os.environ.get("NIRNAV_DATA", "no such directory"))
    if not data_directory.is_dir():
        pytest.skip("NIRNAV_DATA does not name a directory")
    return data_directory.resolve()


@pytest.fixture(scope="session")
def walk():
    return nir_nav.simulate_walker(12.0, seed=3)


@pytest.fixture(scope="module")
def drive():
    return nir_nav.simulate_rover(20.0, rate=20, gps=nir_nav.SyntheticGps())


@pytest.fixture
def walk_file(walk, tmp_path):
    nir_nav.write_recording(walk, tmp_path / "walk.csv")
    return tmp_path / "walk.csv"


@pytest.fixture
def nirnav(capsys, monkeypatch, tmp_path):
    """Runs the CLI in this process, in `tmp_path`, and returns (exit status, stdout, stderr)."""
    from nir_nav.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run_cli(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, *capsys.readouterr()

    return run_cli
