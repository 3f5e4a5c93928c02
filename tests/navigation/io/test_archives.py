"""Finding logs in directories and archives, and the limits on archives."""

import gzip
import zipfile

import log_exports as exports
import pytest

import nir_nav
from nir_nav import read_recording
from nir_nav.errors import DataError
from nir_nav.navigation.io.loading import read_recordings
from nir_nav.navigation.io.readers import list_formats


def test_directory_of_exports_is_read_in_name_order(walk, tmp_path):
    logs = tmp_path / "logs"
    exports.write_phyphox(logs / "a", walk)
    exports.zip_path(logs / "a", logs / "b.zip", "top/")
    exports.write_sensorlogger(logs / "c/inner", walk)
    exports.write_oxiod(logs, walk)
    (logs / "notes.txt").write_text("a walk")
    (logs / "scores.json").write_text("{}")
    names = [recording.name for recording in read_recordings(logs)]
    assert names == [str(logs / name) for name in ("a", "b.zip", "c/inner", "imu1.csv")]


def test_archive_of_several_logs_is_evaluated_but_is_not_one_recording(nirnav, walk, tmp_path):
    (tmp_path / "logs").mkdir()
    for name in "ab":
        nir_nav.write_recording(walk, tmp_path / f"logs/{name}.csv")
    archive = exports.zip_path(tmp_path / "logs", tmp_path / "logs.zip", "logs/")
    assert len(nir_nav.evaluate("lif-walk", archive).recordings) == 2
    with pytest.raises(DataError, match="2 recordings"):
        read_recording(archive)
    for _ in range(2):  # detection must not take the first run's report for an input
        assert nirnav("eval", "lif-walk", "logs", "--json", "logs/scores.json")[0] == 0


def test_output_cannot_overwrite_a_file_of_an_export(nirnav, walk, tmp_path):
    path = exports.write_phyphox(tmp_path / "walk", walk) / "Location.csv"
    content = path.read_bytes()
    assert nirnav("run", "lif-walk", "walk", "-o", "walk/Location.csv")[0] == 2
    assert path.read_bytes() == content


@pytest.mark.parametrize("name", ["photo.jpg", "log.json", "log.csv", "log.txt"])
@pytest.mark.parametrize("is_zipped", [False, True])
def test_unknown_format_is_refused_with_the_list_of_formats(name, is_zipped, tmp_path):
    path = tmp_path / name
    path.write_bytes(bytes(range(256)))
    with pytest.raises(DataError, match=", ".join(list_formats())):
        read_recording(exports.zip_path(path, tmp_path / "a.zip") if is_zipped else path)


@pytest.mark.parametrize("suffix", [".zip", ".csv.gz"])
def test_archive_over_the_size_limit_is_refused(suffix, walk_file, monkeypatch):
    path = walk_file.with_suffix(suffix)
    if suffix == ".zip":
        exports.zip_path(walk_file, path)
    else:
        path.write_bytes(gzip.compress(walk_file.read_bytes()))
    assert len(read_recording(path).t) == 1201
    limit = walk_file.stat().st_size - 1
    monkeypatch.setattr("nir_nav.navigation.io.log_paths.MAX_UNPACKED_BYTE_COUNT", limit)
    with pytest.raises(DataError, match="unpacks to more than the limit"):
        read_recording(path)


def test_member_names_never_reach_the_file_system(walk_file, tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("../outside.csv", walk_file.read_text())
    paths = set(tmp_path.rglob("*"))
    assert len(read_recording("a.zip").t) == 1201
    assert set(tmp_path.rglob("*")) == paths


def test_damaged_or_unsupported_archive_is_refused_for_its_cause(walk_file, tmp_path):
    path = exports.zip_path(walk_file, tmp_path / "a.zip")
    content = path.read_bytes()
    path.write_bytes(content[:5000])
    with pytest.raises(DataError, match="not a complete zip archive"):
        read_recording(path)
    path.write_bytes(content[:100] + bytes(500) + content[600:])
    with pytest.raises(DataError, match="cannot read"):
        read_recording(path)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_BZIP2) as archive:
        archive.write(walk_file, "walk.csv")
    with pytest.raises(DataError, match="other than deflate"):
        read_recording(path)
