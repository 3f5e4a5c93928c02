"""Long runs are computed and stored in chunks, which must not affect any result."""

import tempfile

import numpy as np
import pytest
from graphs import DT, assert_same_traces, create_noise, create_recurrent_graph

import nir_nav
from nir_nav import series
from nir_nav.api.models import load_model
from nir_nav.backends.protocol import Probes
from nir_nav.deployment.compilation import compile_model
from nir_nav.deployment.execution import create_executable
from nir_nav.errors import BackendError
from nir_nav.navigation.estimation.front_end import FrontEnd
from nir_nav.series import CHUNK_STEP_COUNT, SpilledSeries, SpillFile


def test_series_that_share_a_spill_file_return_any_slice(monkeypatch):
    monkeypatch.setattr(series, "SPILL_THRESHOLD_BYTES", 100)
    rng = np.random.default_rng(0)
    spill_file = SpillFile()
    pairs = [
        (
            rng.integers(256, size=(60, row_size), dtype=np.uint8),
            SpilledSeries(spill_file, row_size),
        )
        for row_size in (3, 7)
    ]
    for row_indices in np.split(np.arange(60), [1, 20, 20, 47]):
        for rows, spilled_series in pairs:
            spilled_series.append_rows(rows[row_indices])
    for rows, spilled_series in pairs:
        for start, stop in rng.integers(70, size=(200, 2)):
            np.testing.assert_array_equal(spilled_series[start:stop], rows[start:stop], strict=True)


def test_an_unwritable_spill_file_names_tmpdir(monkeypatch, tmp_path):
    monkeypatch.setattr(series, "SPILL_THRESHOLD_BYTES", 100)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(BackendError, match="TMPDIR"):
        SpillFile().append_bytes(bytes(200))


def test_any_slice_of_the_features_equals_that_of_the_unchunked_features():
    front_end = FrontEnd(bands=(0.1, 2.0))
    walk = nir_nav.simulate_walker(170.0)
    expected_features, heading = front_end.compute_features(
        front_end.compute_world_motion(walk)[1], 0.4
    )
    [frames] = front_end.compute_frames(walk, [0.4])
    np.testing.assert_array_equal(frames.heading, heading)
    for start, stop in (
        (0, None),
        (CHUNK_STEP_COUNT - 1, CHUNK_STEP_COUNT + 1),
        (2 * CHUNK_STEP_COUNT, 10**6),
        (10**6, None),
    ):
        np.testing.assert_array_equal(
            frames.features[start:stop], expected_features[start:stop], strict=True
        )


@pytest.mark.parametrize(
    ("backend", "max_length"),
    [("torch", 2 * CHUNK_STEP_COUNT), ("lava-sim", 4 * CHUNK_STEP_COUNT + 9)],
)
def test_back_ends_agree_across_chunk_boundaries(backend, max_length):
    batch = [
        create_noise(length, 4, seed=length) for length in (CHUNK_STEP_COUNT + 3, max_length, 50)
    ]
    model = load_model(create_recurrent_graph(), DT)
    program = compile_model(model, "fixed", batch)
    executables = [create_executable(model, program, name) for name in ("native", backend)]
    reference, result = (
        executable.run_batch(batch, probes=Probes.SPIKES) for executable in executables
    )
    for expected, trace in zip(reference.traces, result.traces, strict=True):
        assert_same_traces({"native": expected, backend: trace})
    expected_margins, margins = (
        executable.read_voltages(batch[1], {"hidden": CHUNK_STEP_COUNT + 1})["hidden"]
        for executable in executables
    )
    np.testing.assert_allclose(expected_margins, margins)
