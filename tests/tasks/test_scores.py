"""Read-outs over time, and the scores of `eval` and `verify` on a data set."""

import json
from dataclasses import replace
from pathlib import Path

import nir
import numpy as np
import pytest
from graphs import DT, create_chain, create_lif, create_neuron, create_noise
from sklearn import metrics

import nir_nav

INPUTS = create_noise(60, 16, 4) * np.random.default_rng(1).normal(1, 1, (60, 1, 4))
LABELS = np.arange(60) % 3
REDUCTIONS = {"max": np.max, "sum": np.sum, "mean": np.mean, "last": lambda x, axis: x[:, -1]}


def create_classifier():
    rng = np.random.default_rng(0)
    return create_chain(
        nir.Linear(rng.normal(0.5, 2, (20, 4))),
        create_lif(20),
        nir.Linear(rng.normal(0, 1, (3, 20))),
        create_neuron(nir.LI, 3, tau=4 * DT, r=1, v_leak=0),
        inputs=4,
    )


@pytest.fixture(scope="module")
def model():
    return nir_nav.convert(create_classifier(), dt=DT, calibrate={"inputs": INPUTS})


def run_separately(model, precision):
    options = {"precision": precision, "quantization_tolerance": 9}
    return np.array([nir_nav.run(model, steps, **options) for steps in INPUTS])


@pytest.fixture(scope="module")
def outputs(model):
    return run_separately(model, "fixed")


@pytest.mark.parametrize("readout", REDUCTIONS)
def test_a_stored_readout_reduces_arrays_and_data_sets(readout, model, outputs, tmp_path):
    nir_nav.convert(model, tmp_path / "model.nir", readout=readout)
    expected = REDUCTIONS[readout](outputs, axis=1)
    record = nir_nav.run(tmp_path / "model.nir", {"inputs": INPUTS})
    np.testing.assert_allclose(record.predictions, expected)
    np.testing.assert_array_equal(record.outputs, outputs)
    np.testing.assert_allclose(nir_nav.run(tmp_path / "model.nir", INPUTS[0]), expected[0])
    replaced = nir_nav.run(tmp_path / "model.nir", INPUTS[0], readout="last")
    np.testing.assert_array_equal(replaced, outputs[0, -1])


def test_classification_scores_equal_scikit_learn_s(model, nirnav, tmp_path):
    thresholds = dict.fromkeys(model.metadata.scales.thresholds, 8)
    scales = replace(model.metadata.scales, thresholds=thresholds)
    coarse_model = model.with_metadata(scales=scales)
    coarse_model.write(tmp_path / "model.nir")
    float_classes, integer_classes = (
        run_separately(coarse_model, precision).mean(axis=1).argmax(axis=1)
        for precision in ("float", "fixed")
    )
    np.savez("<b>.npz", inputs=INPUTS, labels=float_classes)
    options = ["--backend", "lava-sim", "--json", "result.json", "--report", "result.html"]
    status, output, _ = nirnav("eval", "model.nir", "<b>.npz", *options)
    assert status == 0
    result = json.loads(Path("result.json").read_text())
    accuracy = metrics.accuracy_score(float_classes, integer_classes)
    assert accuracy < 1
    assert result["scores"] == {
        "float": {"accuracy": 1},
        "integer": {"accuracy": accuracy},
        "lava-sim": {"accuracy": accuracy},
    }
    changed_indices = np.flatnonzero(float_classes != integer_classes).tolist()
    assert [sample["index"] for sample in result["changed_samples"]] == changed_indices
    confusion_matrix = metrics.confusion_matrix(float_classes, integer_classes, labels=range(3))
    assert result["confusion_matrix"] == confusion_matrix.tolist()
    page = Path("result.html").read_text()
    assert "<b>" not in page
    for text in (f"{accuracy:.2%}", "mean of the output", "Confusion matrix", "effective ACs"):
        assert text in output and text in page


def test_operations_are_counted_from_the_spikes(model):
    data = {"inputs": INPUTS, "labels": LABELS}
    spikes = nir_nav.run(model, data, record="spikes", precision="float").spikes["1"]
    result = nir_nav.evaluate(model, data, precision="float")
    assert list(result.scores) == ["float", "native"]
    assert result.workload.activation_sparsity == pytest.approx(1 - spikes.mean())
    assert result.workload.operations.accumulates == pytest.approx(spikes.mean() * 20 * 3)


@pytest.mark.parametrize("has_step_targets", [False, True])
def test_regression_scores_equal_scikit_learn_s(has_step_targets, model, outputs, tmp_path):
    predictions = outputs if has_step_targets else outputs.mean(axis=1)
    targets = predictions + np.random.default_rng(0).normal(0, 0.3, predictions.shape)
    pair = targets.reshape(-1, 3), predictions.reshape(-1, 3)
    expected = {
        "rmse": metrics.mean_squared_error(*pair) ** 0.5,
        "mae": metrics.mean_absolute_error(*pair),
        "r2": metrics.r2_score(*pair),
    }
    for data in ({"inputs": INPUTS, "targets": targets}, zip(INPUTS, targets, strict=True)):
        result = nir_nav.evaluate(model, data, report=tmp_path / "result.html")
        assert result.scores["integer"] == pytest.approx(expected)
        assert (result.task, result.accuracy) == ("regression", None)
    assert f"{expected['rmse']:.4g}" in (tmp_path / "result.html").read_text()


def test_verify_reports_accuracy_and_names_the_sample_that_differs(model, outputs, nirnav):
    model.write("model.nir")
    np.savez("data.npz", inputs=INPUTS, labels=LABELS)
    assert nirnav("run", "model.nir", "data.npz", "-o", "float.npz", "--precision", "float")[0] == 0
    arguments = ["verify", "model.nir", "data.npz", "--backend", "native", "--expected"]
    status, output, _ = nirnav(*arguments, "float.npz", "--report", "report.html")
    accuracy = np.mean(outputs.mean(axis=1).argmax(axis=1) == LABELS)
    assert status == 0 and "60 samples of data.npz" in output and len(output.splitlines()) < 30
    assert f"{accuracy:.2%}" in output and f"{accuracy:.2%}" in Path("report.html").read_text()
    for key, index, message in (
        ("outputs", (41, 7, 2), "output 2 first differs at step 7"),
        ("predictions", (41, 2), "output 2 differs after the read-out `mean`"),
    ):
        expected = np.load("float.npz")[key]
        np.save("expected.npy", expected)
        assert nirnav(*arguments, "expected.npy")[0] == 0
        expected[index] += 0.01
        np.save("expected.npy", expected)
        status, output, _ = nirnav(*arguments, "expected.npy")
        assert status == 1 and message in output and "sample 41 of expected.npy" in output
    np.save("expected.npy", outputs[:, 1:])
    status, _, errors = nirnav(*arguments, "expected.npy")
    assert status == 2 and "has shape (60, 15, 3)" in errors


def test_reports_state_the_dialect_s_assumptions(nirnav):
    graph = create_classifier()
    graph.nodes["output"] = nir.Output(np.array([3]))
    nir.write("foreign.nir", graph)
    np.savez("data.npz", inputs=INPUTS[:5], labels=LABELS[:5])
    options = ["--dt", DT, "--dialect", "nir", "--json", "result.json"]
    for arguments in (
        ["inspect", "foreign.nir", "--input", "data.npz"],
        ["eval", "foreign.nir", "data.npz", "--report", "eval.html"],
        ["verify", "foreign.nir", "data.npz", "--report", "verify.html", "--backend", "native"],
    ):
        assert nirnav(*arguments, *options)[0] == 0
        assumptions = json.loads(Path("result.json").read_text())["assumptions"]
        assert assumptions[0].startswith("Dialect nir: ")
    assert all("Dialect nir: " in Path(name).read_text() for name in ("eval.html", "verify.html"))
