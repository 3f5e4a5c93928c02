"""Reading data sets, and running them with the state reset for each sample."""

import gc
import tracemalloc

import numpy as np
import pytest
import torch
from graphs import DT, create_noise, create_recurrent_graph
from torch.utils.data import DataLoader, TensorDataset

import nir_nav
from nir_nav.api.inputs import read_inputs
from nir_nav.api.models import load_model
from nir_nav.backends.batching import run_in_blocks
from nir_nav.backends.native.backend import NativeExecutable
from nir_nav.backends.protocol import Probes
from nir_nav.deployment.compilation import quantize_model

INPUTS = create_noise(12, 30, 4)
LENGTHS = np.array([30, 9, 1, 22, 30, 17, 5, 28, 13, 30, 8, 19])
LABELS = np.arange(12) % 5
SAMPLES = [steps[:length] for steps, length in zip(INPUTS, LENGTHS, strict=True)]
ARRAYS = {"inputs": INPUTS, "labels": LABELS, "lengths": LENGTHS}


@pytest.fixture(scope="module")
def model():
    return nir_nav.convert(create_recurrent_graph(), dt=DT, calibrate=ARRAYS)


class MapStyleDataSet:
    """As Tonic's: it has no `__iter__`, and does not raise IndexError past its end."""

    def __len__(self):
        return len(SAMPLES)

    def __getitem__(self, index):
        return SAMPLES[index % 12], int(LABELS[index % 12])


class TimeFirstCollation:
    batch_first = False

    def __call__(self, items):
        inputs, labels, lengths = torch.utils.data.default_collate(items)
        return inputs.transpose(0, 1), labels, lengths


def save_npz(directory, save=np.savez, **changes):
    save(directory / "data.npz", **ARRAYS | changes)
    return directory / "data.npz"


def save_files(directory, **arrays):
    for name, values in arrays.items():
        np.save(directory / f"{name}.npy", values)
    return directory


def create_loader(**options):
    return DataLoader(TensorDataset(*map(torch.tensor, (INPUTS, LABELS, LENGTHS))), **options)


SOURCES = {
    "npz": save_npz,
    "compressed npz": lambda path: save_npz(path, np.savez_compressed),
    "Fortran order": lambda path: save_npz(path, inputs=np.asfortranarray(INPUTS)),
    "NaN as padding": lambda path: save_npz(
        path, inputs=np.where((np.arange(30) < LENGTHS[:, None])[..., None], INPUTS, np.nan)
    ),
    "numpy.load": lambda path: np.load(save_npz(path)),
    "directory of arrays": lambda path: save_files(path, **ARRAYS),
    "directory of samples": lambda path: save_files(
        path, labels=LABELS, **{f"s{index}": steps for index, steps in enumerate(SAMPLES)}
    ),
    "list of pairs": lambda _: list(zip(SAMPLES, LABELS, strict=True)),
    "generator": lambda _: ((x.tolist(), int(y)) for x, y in zip(SAMPLES, LABELS, strict=True)),
    "map-style": lambda _: MapStyleDataSet(),
    "DataLoader": lambda _: create_loader(batch_size=5),
    "DataLoader's iterator": lambda _: iter(create_loader(batch_size=11)),
    "DataLoader without batches": lambda _: create_loader(batch_size=None),
    "time-first DataLoader": lambda _: create_loader(batch_size=5, collate_fn=TimeFirstCollation()),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_same_samples(source, tmp_path):
    [raw] = read_inputs(SOURCES[source](tmp_path), read_truth=True)
    np.testing.assert_equal([series[:] for series in raw.data.inputs.batch], SAMPLES)
    np.testing.assert_array_equal(raw.data.labels, LABELS)


@pytest.mark.parametrize(("names", "labels"), [(["2", "10"], [10, 2]), (["dog", "cat"], [0, 1])])
def test_subdirectories_are_classes(names, labels, tmp_path):
    for name, steps in zip(names, SAMPLES, strict=False):
        (tmp_path / name).mkdir()
        save_files(tmp_path / name, sample=steps)
    [raw] = read_inputs(tmp_path, read_truth=True)
    assert raw.data.labels.tolist() == labels
    assert raw.data.inputs.lengths.tolist() == [9, 30]


def test_lists_of_arrays_stay_separate_inputs():
    for inputs in (SAMPLES[:2], tuple(SAMPLES[:2]), [SAMPLES[0][:2].tolist()] * 2):
        assert [raw.name for raw in read_inputs(inputs, read_truth=True)] == ["the array"] * 2


@pytest.mark.parametrize("backend", ["native", "torch", "lava-sim"])
def test_each_sample_runs_as_it_does_alone(backend, model, nirnav, tmp_path, monkeypatch):
    monkeypatch.setattr("nir_nav.backends.batching.BLOCK_SEQUENCE_COUNT", 5)
    monkeypatch.setattr("nir_nav.backends.lava.backend.MAX_COPY_COUNT", 5)
    model.write(tmp_path / "model.nir")
    options = ["-o", "out.npz", "--backend", backend, "--record", "spikes,voltages"]
    status, output, _ = nirnav("run", "model.nir", save_npz(tmp_path), *options)
    assert status == 0
    assert "sum of the output over time (by default" in output and "12 samples" in output
    arrays = np.load("out.npz")
    assert arrays["outputs"].shape == (12, 30, 5) and arrays["outputs"].any()
    np.testing.assert_array_equal(arrays["lengths"], LENGTHS)
    np.testing.assert_array_equal(arrays["predictions"], arrays["outputs"].sum(axis=1))
    for index, steps in enumerate(SAMPLES):
        alone = nir_nav.run(model, steps, record="spikes,voltages", quantization_tolerance=9)
        for key, expected in (
            ("outputs", alone.outputs),
            ("spikes/hidden", alone.spikes["hidden"]),
            ("voltages/last", alone.voltages["last"]),
        ):
            np.testing.assert_array_equal(arrays[key][index, : len(steps)], expected[0])
            assert not arrays[key][index, len(steps) :].any()


def test_blocks_give_the_statistics_and_scales_of_one_batch(model, monkeypatch):
    executable = NativeExecutable(quantize_model(load_model(model)))
    batch = [
        *SAMPLES[:5],
        *[np.zeros((3, 4))] * 5,
        900 * SAMPLES[0],
        *SAMPLES[5:],
        900 * SAMPLES[1],
    ]
    probes = Probes.STATISTICS | Probes.OVERFLOWS
    expected = executable.run_batch(batch, probes=probes)
    expected_cost = nir_nav.verify(model, ARRAYS, backend="native").quantisation
    monkeypatch.setattr("nir_nav.backends.batching.BLOCK_SEQUENCE_COUNT", 5)
    actual = run_in_blocks(executable, batch, probes)
    assert expected.overflows and set(actual.overflows) == set(expected.overflows)
    np.testing.assert_equal(vars(actual.ranges), vars(expected.ranges))
    assert actual.activity.sparsity == pytest.approx(expected.activity.sparsity)
    assert actual.activity.membrane_updates == pytest.approx(expected.activity.membrane_updates)
    for name, rates in expected.activity.event_rates.items():
        np.testing.assert_allclose(actual.activity.event_rates[name], rates)
    converted = nir_nav.convert(create_recurrent_graph(), dt=DT, calibrate=MapStyleDataSet())
    assert converted.metadata.scales == model.metadata.scales
    cost = nir_nav.verify(model, ARRAYS, backend="native").quantisation
    assert cost.population_errors == pytest.approx(expected_cost.population_errors)
    assert cost.spikes_moved == expected_cost.spikes_moved


def test_inspection_and_fine_tuning_take_a_data_set(model):
    graph = create_recurrent_graph()
    inspections = [nir_nav.inspect(graph, dt=DT, input=x) for x in (MapStyleDataSet(), SAMPLES)]
    assert inspections[0].deployment.populations == inspections[1].deployment.populations
    modules = [nir_nav.on_chip_grid(graph, x, dt=DT) for x in (MapStyleDataSet(), SAMPLES)]
    assert len({repr(nir_nav.convert(module).metadata.scales) for module in modules}) == 1


@pytest.mark.parametrize("command", ["run", "evaluate"])
def test_memory_does_not_grow_with_the_samples(command, model, monkeypatch):
    monkeypatch.setattr("nir_nav.backends.batching.BLOCK_SEQUENCE_COUNT", 8)
    monkeypatch.setattr("os.process_cpu_count", lambda: 1)
    peaks = []
    for sample_count in (16, 16, 96):  # the first fills caches
        samples = ((create_noise(40, 4, seed=seed), 0) for seed in range(sample_count))
        gc.collect()
        tracemalloc.start()
        getattr(nir_nav, command)(model, samples)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    input_bytes = create_noise(40, 4).nbytes
    assert (peaks[2] - peaks[1]) / 80 < input_bytes / 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": LABELS[:-1]}, "`labels` of data.npz has shape (11,) but there are 12 samples"),
        ({"labels": LABELS + 0.5}, "`labels` of data.npz holds float64 but must be integer"),
        ({"labels": LABELS.astype(str)}, "must be integer class indices"),
        ({"labels": np.eye(5)[LABELS]}, "take argmax(1)"),
        ({"labels": LABELS + 1}, "out of range: sample 4 has 5 but model.nir has 5 outputs"),
        ({"labels": LABELS - 1}, "out of range: sample 0 has -1"),
        ({"labels": LABELS.astype(object)}, "does not unpickle"),
        ({"labels": None}, "has no `labels` or `targets`"),
        ({"targets": LABELS}, "has both `labels` and `targets`"),
        ({"labels": None, "targets": np.ones((12, 3))}, "are 3 floats each but model.nir has 5"),
        ({"labels": None, "targets": np.ones((3, 5))}, "`targets` of data.npz has shape (3, 5)"),
        ({"labels": None, "targets": np.ones((12, 7, 5))}, "but its input has 30 steps"),
        ({"lengths": LENGTHS + 1}, "`lengths` of data.npz is 31 for sample 0"),
        ({"lengths": LENGTHS - 1}, "`lengths` of data.npz is 0 for sample 2"),
        ({"lengths": LENGTHS / 1}, "`lengths` of data.npz holds float64"),
        (
            {"inputs": INPUTS[..., :3]},
            "have shape (12, 30, 3) but model.nir takes (samples, steps, 4)",
        ),
        ({"inputs": INPUTS[:0]}, "it must be (samples, steps, ...)"),
        ({"inputs": INPUTS * np.nan}, "sample 0 of data.npz holds NaN or infinity at step 0"),
        ({"inputs": None, "x": INPUTS}, "has no array `inputs` (it has labels, lengths, x)"),
    ],
)
def test_a_bad_file_is_refused_by_name(changes, message, model, nirnav, tmp_path):
    model.write(tmp_path / "model.nir")
    np.savez("data.npz", **{k: v for k, v in (ARRAYS | changes).items() if v is not None})
    status, _, errors = nirnav("eval", "model.nir", "data.npz", "--json", "result.json")
    assert status == 2 and message in errors
    assert not (tmp_path / "result.json").exists()


def test_a_truncated_file_is_refused(model, tmp_path):
    path = save_npz(tmp_path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(nir_nav.DataError, match=r"is not a \.npz file"):
        nir_nav.run(model, path)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "has no sample"),
        ([(SAMPLES[0], "cat")], "the label of sample 0"),
        (
            [(SAMPLES[0], 1), (SAMPLES[1], 1.0)],
            "has a float target but the first sample has a class",
        ),
        ([(SAMPLES[0], 1), (SAMPLES[1][:, :3], 1)], r"sample 1 .* has shape \(9, 3\)"),
        ([(np.zeros(4, [("t", int), ("x", int)]), 1)], "ToFrame"),
    ],
)
def test_a_bad_iterable_is_refused_by_name(samples, message, model):
    with pytest.raises(nir_nav.DataError, match=message):
        nir_nav.evaluate(model, iter(samples))
