"""Files of each format version. Every later release must load them and give the same track."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors.numpy import save_file

import nir_nav
from nir_nav.artifact.metadata import FORMAT_VERSION
from nir_nav.errors import ModelError

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize(
    "name",
    ["version-1.nir", "version-1.safetensors", "version-1-levelled.nir", "version-2.safetensors"],
)
def test_a_stored_file_reproduces_its_stored_track(name):
    expected = np.loadtxt(
        STORED_DIRECTORY / f"{Path(name).stem}-track.csv", delimiter=",", skiprows=1
    )
    track = nir_nav.run(STORED_DIRECTORY / name, STORED_DIRECTORY / "walk.csv.gz")
    assert expected[:, 1:].any()
    np.testing.assert_allclose(np.c_[track.t, track.position, track.velocity], expected, atol=1e-6)


@pytest.mark.parametrize(("version", "input_scale"), [(1, 1024), (2, 32)])
def test_a_stored_checkpoint_keeps_its_number_formats(version, input_scale):
    scales = nir_nav.convert(STORED_DIRECTORY / f"version-{version}.safetensors").metadata.scales
    assert (set(scales.input), set(scales.thresholds.values())) == ({input_scale}, {2048})


def test_a_checkpoint_from_a_newer_release_is_rejected(tmp_path):
    save_file({}, tmp_path / "new.safetensors", {"nirnav": json.dumps({"version": 3})})
    with pytest.raises(ModelError, match=r"a newer nirnav \(format version 3, limit 2\)"):
        nir_nav.convert(tmp_path / "new.safetensors")


def test_a_file_from_a_newer_release_is_rejected(tmp_path):
    shutil.copy(STORED_DIRECTORY / "version-1.nir", tmp_path / "new.nir")
    with h5py.File(tmp_path / "new.nir", "r+") as file:
        file["node/metadata/nirnav"][()] = json.dumps({"version": FORMAT_VERSION + 1, "dt": 1})
    with pytest.raises(ModelError, match="a newer nirnav"):
        nir_nav.convert(tmp_path / "new.nir")
