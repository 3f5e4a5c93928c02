"""The hardware path, on the mock of Intel's extension in `support/mock_extension`."""

from pathlib import Path

import nir
import numpy as np
import pytest
from graphs import (
    DT,
    assert_same_traces,
    create_chain,
    create_lif,
    create_neuron,
    create_noise,
    create_recurrent_graph,
    run_backends,
)
from inexact_model import create_inexact_model

import nir_nav
from nir_nav.api.models import load_model
from nir_nav.backends.registry import create_backend
from nir_nav.deployment.compilation import quantize_model
from nir_nav.errors import BackendError

MOCK_DIRECTORY = Path(__file__).parents[2] / "support" / "mock_extension"


@pytest.fixture
def read_selections(monkeypatch, tmp_path):
    """Install the mock chip. The result returns the names of the selected models, by process."""
    log_path = tmp_path / "selections.txt"
    monkeypatch.setenv("PYTHONPATH", str(MOCK_DIRECTORY))
    monkeypatch.setenv("MOCK_CHIP_LOG", str(log_path))

    def read_log():
        selections = {}
        for process, model in map(str.split, log_path.read_text().splitlines()):
            if not process.removeprefix("Host").isdigit():  # adapters, and the host's input
                selections.setdefault(process, set()).add(model)
        return selections

    return read_log


def create_graph_with_readout():
    model = create_recurrent_graph()
    model.nodes["readout"] = create_neuron(nir.LI, 5, tau=4 * DT, r=1, v_leak=0)
    model.edges.remove(("last", "output"))
    model.edges += [("last", "readout"), ("readout", "output")]
    return model


def test_loihi2_without_intel_s_extension_names_the_missing_package():
    with pytest.raises(BackendError, match="Intel's Loihi extension"):
        nir_nav.run(create_recurrent_graph(), create_noise(10, 4), dt=DT, backend="loihi2")


@pytest.mark.usefixtures("read_selections")
@pytest.mark.parametrize("process", ["LIF", "GradedVec"])  # with two Python models, and with one
def test_loihi2_refuses_to_run_a_process_on_the_cpu(monkeypatch, process):
    monkeypatch.setenv("MOCK_CHIP_UNSUPPORTED", process)
    with pytest.raises(BackendError, match=f"no chip model for {process}, so Lava would run it"):
        nir_nav.run(create_graph_with_readout(), create_noise(10, 4), dt=DT, backend="loihi2")


def test_every_on_chip_process_gets_its_untagged_chip_model(read_selections):
    rng = np.random.default_rng(0)
    weights = [rng.normal(3, 3, (600, 600)) * (rng.random((600, 600)) < 0.005) for _ in range(2)]
    model = create_chain(
        a=create_lif(600, r=3),
        w=nir.Linear(weights[0]),
        b=create_lif(600, tau=3 * DT),
        pool=nir.Linear(rng.normal(0.2, 0.1, (3, 600))),
        c=create_lif(3, tau=2 * DT),
        sum=nir.Linear(np.ones((1, 3))),
        inputs=600,
    )
    model.nodes |= {
        "wide_delay": nir.Delay(np.full(600, 2 * DT)),
        "delayed_weights": nir.Linear(weights[1]),
        "narrow_delay": nir.Delay(np.full(3, 2 * DT)),
    }
    model.edges += [
        ("a", "wide_delay"),
        ("wide_delay", "delayed_weights"),
        ("delayed_weights", "b"),
    ]
    model.edges += [("c", "narrow_delay"), ("narrow_delay", "sum")]
    assert_same_traces(run_backends(model, create_noise(15, 600), ["native", "loihi2"]))
    processes = ("LIF", "GradedVec", "Dense", "DelayDense", "Sparse", "DelaySparse")
    assert read_selections() == {process: {f"NcModel{process}"} for process in processes}


def test_convolutions_get_the_chip_model_which_applies_their_exponents(read_selections):
    rng = np.random.default_rng(0)

    def create_convolution(shape, mean):
        return nir.Conv2d((6, 6), rng.normal(mean, 0.5, shape), 1, 1, 1, 1, np.zeros(shape[0]))

    model = create_chain(
        create_convolution((3, 2, 3, 3), 0.2),
        create_lif((3, 6, 6)),
        create_convolution((2, 3, 3, 3), 0.4),
        create_lif((2, 6, 6)),
        inputs=(2, 6, 6),
    )
    assert_same_traces(run_backends(model, create_noise(20, 2, 6, 6), ["native", "loihi2"]))
    assert read_selections() == {"LIF": {"NcModelLIF"}, "Conv": {"NcModelConv"}}


def test_host_processes_get_fixed_point_models_and_exact_values_from_the_chip(read_selections):
    """Negative graded values leave the chip, for the output and for a population on the host."""
    host_node = create_lif(12, r=-3)
    host_node.tau = np.linspace(2, 9, 12) * DT
    model = create_chain(nir.Scale(-np.ones(12)), host_node, create_lif(12, r=5), inputs=12)
    model.nodes["second"] = nir.Output(np.array([12]))
    model.edges.append(("0", "second"))
    with pytest.warns(UserWarning, match="population '1' runs on the host"):
        traces = run_backends(model, create_noise(30, 12), ["native", "loihi2"])
    assert traces["loihi2"].output.min() < 0
    assert_same_traces(traces)
    assert read_selections() == {
        "LIF": {"NcModelLIF", "PyLifModelBitAcc"},
        "Dense": {"NcModelDense", "PyDenseModelBitAcc"},
        "GradedVec": {"NcModelGradedVec"},
    }


def test_loihi2_refuses_a_network_that_violates_a_fatal_rule():
    layers = [create_lif(1, tau=200 / (1 + index) * DT, r=300) for index in range(130)]
    model = nir_nav.convert(create_chain(*layers, inputs=1), dt=DT)
    program = quantize_model(load_model(model))
    with pytest.raises(BackendError, match="130 cores but Loihi 2 has 128"):
        create_backend("loihi2").compile_program(program)


@pytest.mark.usefixtures("read_selections")
def test_verify_passes_on_the_chip_for_a_calibrated_model():
    inputs = create_noise(300, 4)
    model = nir_nav.convert(create_graph_with_readout(), dt=DT, calibrate=inputs)
    result = nir_nav.verify(model, inputs, backend="loihi2")
    assert result.passed and result.links[-1].status == "passed"
    assert result.different_spikes == 0 and all(p.spikes for p in result.populations)
    # The leaky read-out rounds its products, on the mock as on `native`.
    assert 0 < result.output.largest_difference <= result.silicon.output_bound
    assert result.output.largest_difference == result.silicon.largest_output_difference


@pytest.mark.usefixtures("read_selections")
def test_verify_fails_on_the_chip_by_the_silicon_link_for_inexact_stored_scales():
    inputs = create_noise(300, 4)
    model = create_inexact_model()
    assert nir_nav.verify(model, inputs, backend="native").passed
    with pytest.warns(UserWarning, match="'hidden' may spike differently on the chip"):
        result = nir_nav.verify(model, inputs, backend="loihi2")
    assert not result.passed and result.links[-1].status == "failed"
    assert result.different_spikes == result.silicon.different_spikes > 0
    assert "the chip rounds products into 'hidden'" in result.headline
