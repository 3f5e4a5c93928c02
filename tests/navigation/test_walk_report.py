"""The report of `run`, a track's distance, and the notes that `run` and `eval` print."""

import re
from dataclasses import replace
from html import unescape

import numpy as np
import pytest

import nir_nav
from nir_nav.errors import NirnavError
from nir_nav.navigation.estimation.gps import Fixes
from nir_nav.navigation.figures import draw_map, draw_timeline
from nir_nav.navigation.io.recording import Recording
from nir_nav.navigation.io.track import Track
from nir_nav.navigation.map_view import MapView
from nir_nav.navigation.odometry import compute_distance, compute_speeds
from nir_nav.navigation.task import NavigationTask
from nir_nav.navigation.walk_report import render_walk

SPEED = 1.5  # m/s
MARKUP = '<img src="x.png"> & <b>{{ 7 * 7 }}</b>'


def create_track(duration=100.0, rate=10):
    """Return a fused track that goes east at SPEED, on a clock that does not start at 0."""
    t = np.arange(round(duration * rate) + 1) / rate
    velocity = np.tile([SPEED, 0.0], (len(t), 1))
    return Track(t + 5000, velocity * t[:, None], velocity, np.full((len(t), 2), 2.0))


def create_fixes(track):
    return Fixes(track.t[::10], track.position[::10].copy())


def render_track(track, name="walk.csv"):
    fixes = create_fixes(track)
    channels = dict(zip(("gps_x", "gps_y"), fixes.position.T, strict=True))
    return render_walk(track, Recording(name, fixes.t, channels), "lif-walk", "native", "fixed")


def parse_statistics(page):
    return dict(re.findall(r"<dt[^>]*>(.*?)</dt><dd[^>]*>(.*?)</dd>", page))


def draw_axes(track, fixes):
    figure = draw_map(track, fixes, MapView.from_track(track, fixes), (5, 5))
    figure.draw_without_rendering()
    return figure.axes[0]


@pytest.fixture
def notes(monkeypatch):
    """Gives every track these notes."""
    notes = ("The first note, 100%s.", "The second note.")
    compute_track = NavigationTask.compute_track
    monkeypatch.setattr(
        NavigationTask,
        "compute_track",
        lambda *arguments: replace(compute_track(*arguments), notes=notes),
    )
    return notes


def test_distance_excludes_position_corrections_and_sway():
    track = create_track()
    track.position[500:] += 300
    track.velocity[:, 1] = np.sin(2 * np.pi * track.t)
    assert compute_distance(track) == pytest.approx(150, abs=0.01)


def test_distance_includes_the_return_path():
    track = create_track()
    track.velocity[501:] *= -2
    assert compute_distance(track) == pytest.approx(75 + 150)
    edges, speeds = compute_speeds(track, 4)
    np.testing.assert_allclose(edges - 5000, [0, 25, 50, 75, 100])
    np.testing.assert_allclose(speeds, [1.5, 1.5, 3, 3])


@pytest.mark.parametrize("has_stale_start", [False, True])
def test_a_stale_first_fix_does_not_scale_the_axes(has_stale_start):
    track = create_track()
    fixes = create_fixes(track)
    fixes.position[0] += 1000
    if has_stale_start:
        track.position[:10] += 1000
        track.sigma[:10] = 1500
    axes = draw_axes(track, fixes)
    left, right = axes.get_xlim()
    assert -30 < left < 0 and 150 < right < 180
    assert np.ptp(axes.get_ylim()) < 200
    assert axes.collections[0].get_widths().max() == pytest.approx(8)
    view = MapView.from_track(track, fixes)
    assert (view.first_row, view.outside_fix_count) == (10 * has_stale_start, 1)
    assert draw_timeline(track, view.first_row, (5, 5)).axes[1].get_ylim()[1] < 5


def test_the_sigma_before_the_first_fix_does_not_cover_the_map_or_scale_the_timeline():
    track = create_track()
    track.sigma[:700] = 1000
    fixes = Fixes(track.t[700::10], track.position[700::10])
    view = MapView.from_track(track, fixes)
    assert view.first_row == 700
    assert -30 < draw_axes(track, fixes).get_xlim()[0] < 0
    assert draw_timeline(track, view.first_row, (5, 5)).axes[1].get_ylim()[1] < 5
    assert "The first 70.0 s, before GPS located" in render_track(track)


def test_a_band_that_would_cover_the_map_is_omitted_and_the_page_says_so():
    track = create_track()
    assert "band is omitted" not in render_track(track)
    track.sigma[400] = 20
    track.sigma[500] = 1000
    band = draw_axes(track, create_fixes(track)).collections[0]
    assert band.get_widths().max() == pytest.approx(80)
    assert "band is omitted" in render_track(track)


def test_the_map_shows_fixes_that_the_track_does_not_follow_and_late_corrections():
    track = create_track()
    fixes = create_fixes(track)
    fixes.position[:, 1] += 500
    track.position[900:, 1] -= 400
    bottom, top = draw_axes(track, fixes).get_ylim()
    assert bottom < -400 and top > 500


def test_fixes_are_grouped_by_stated_accuracy():
    track = create_track()
    accuracy = np.repeat([4.0, 12.0, 60.0, np.nan], [70, 20, 10, 1])
    axes = draw_axes(track, replace(create_fixes(track), accuracy=accuracy))
    counts = {line.get_label(): len(line.get_xdata()) for line in axes.lines}
    expected = {"GPS ±8 m or less": 70, "GPS ±8 to 25 m": 20, "GPS over ±25 m": 10, "GPS": 1}
    assert expected.items() <= counts.items()


def test_the_name_and_notes_stay_text_and_no_resource_is_external():
    page = render_track(replace(create_track(), notes=(f"note {MARKUP}",)), f"name {MARKUP}")
    assert "<b>" not in page
    assert f"<h1>name {MARKUP}</h1>" in unescape(page)
    assert f"<li>note {MARKUP}</li>" in unescape(page)
    assert re.findall(r'(?:src|href)="(?!#)([^,"]*)', page) == ["data:image/png;base64"] * 2


def test_the_page_of_ten_hours_is_small():
    track = create_track(36_000)
    rng = np.random.default_rng(0)
    track.position[:] = np.cumsum(rng.normal(size=track.position.shape), axis=0)
    page = render_track(replace(track, notes=("A gap of 2.0 s splits the walk.",) * 20_000))
    assert len(page) < 400_000
    assert "The first 200 of 20,000" in page
    assert parse_statistics(page) == {
        "distance": "54.00 km",
        "duration": "10 h 0 min",
        "mean speed": "1.50 m/s",
        "GPS fixes": "36,001",
        "median uncertainty": "4.0 m",
    }


def test_a_track_of_two_rows_has_a_page():
    track = replace(create_track(0.1), sigma=None)
    page = render_walk(track, Recording("short", track.t, {}), "lif-walk", "native", "fixed")
    assert parse_statistics(page)["mean speed"] == "1.50 m/s"


@pytest.mark.parametrize("has_gps", [False, True])
def test_run_reports_the_distance_of_a_log_without_truth(nirnav, tmp_path, has_gps):
    walk = nir_nav.simulate_walker(60, seed=1, gps=nir_nav.SyntheticGps() if has_gps else None)
    truth = walk.dense(("x", "y"))[::100]
    expected = np.linalg.norm(np.diff(truth, axis=0), axis=1).sum()
    channels = {name: values for name, values in walk.channels.items() if name not in ("x", "y")}
    nir_nav.write_recording(replace(walk, channels=channels), tmp_path / "walk.csv")
    status, output, _ = nirnav("run", "lif-walk", "walk.csv", "-o", "t.csv", "--report", "w.html")
    assert status == 0
    distance = float(re.search(r"Wrote t.csv: ([\d.]+) m in", output)[1])
    assert distance == pytest.approx(expected, rel=0.15)
    page = (tmp_path / "w.html").read_text()
    statistics = parse_statistics(page)
    assert float(statistics["distance"].removesuffix(" m")) == pytest.approx(distance, abs=0.55)
    assert statistics["duration"] == "1 min 0 s"
    assert ("median uncertainty" in statistics) == has_gps
    assert ("The log has no GPS" in page) != has_gps


def test_the_distance_of_a_phone_export_is_that_of_its_fixes(data, tmp_path):
    [export] = (data / "logs" / "phyphox-walk-pocket").glob("*.zip")
    nir_nav.run("lif-walk", export, report=tmp_path / "walk.html")
    statistics = parse_statistics((tmp_path / "walk.html").read_text())
    # The fixes cover 176 m in chords of 10 s.
    assert float(statistics["distance"].removesuffix(" m")) == pytest.approx(176, rel=0.1)


def test_run_and_eval_print_each_note(nirnav, walk_file, notes):
    _, output, _ = nirnav("run", "lif-walk", walk_file, "-o", "t.csv", "--report", "w.html")
    assert tuple(output.splitlines()[-2:]) == notes
    page = walk_file.with_name("w.html").read_text()
    assert f"<li>{notes[1]}</li>" in page and "<h1>walk.csv</h1>" in page
    _, output, _ = nirnav("eval", "lif-walk", "walk.csv")
    assert output.splitlines()[-2:] == [f"walk.csv: {note}" for note in notes]


@pytest.mark.parametrize(("name", "kind"), [("in.npy", "an array"), ("in.npz", "a data set")])
def test_a_report_is_refused_for_other_inputs(nirnav, tmp_path, name, kind):
    np.save(tmp_path / "in.npy", np.zeros((5, 6)))
    np.savez(tmp_path / "in.npz", inputs=np.zeros((2, 5, 6)))
    status, _, error = nirnav("run", "lif-walk", name, "-o", "out.npz", "--report", "w.html")
    assert status == 2
    assert "cannot write w.html" in error and f"{name} is {kind}; omit --report" in error
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.npy", "in.npz"]


def test_the_report_is_part_of_the_output_transaction(walk_file, tmp_path, monkeypatch):
    out = tmp_path / "track.csv"
    for report in (out, walk_file):
        with pytest.raises(NirnavError, match="is also read"):
            nir_nav.run("lif-walk", walk_file, out, report=report)

    def raise_memory_error(*arguments):
        raise MemoryError

    monkeypatch.setattr("nir_nav.navigation.walk_report.render_walk", raise_memory_error)
    with pytest.raises(MemoryError):
        nir_nav.run("lif-walk", walk_file, out, report=tmp_path / "walk.html")
    assert list(tmp_path.iterdir()) == [walk_file]
