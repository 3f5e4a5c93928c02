import json
import re
from xml.etree import ElementTree

import nir
import numpy as np
import pytest
from graphs import DT, create_chain, create_lif, create_neuron, create_noise, create_recurrent_graph
from norse_models import MODELS

import nir_nav
from nir_nav.backends.lava import exchange
from nir_nav.errors import ModelError
from nir_nav.testing import assert_equivalent


def create_counter(weight):
    """Return a graph whose neuron 1 integrates `weight` per step, and fires above 1."""
    weights = nir.Linear(np.array([[0.5], [weight], [0.125]]))
    return create_chain(
        w=weights,
        count=create_neuron(nir.IF, 3, r=1 / DT, v_threshold=1),
        after=create_lif(3, r=5),
        inputs=1,
    )


@pytest.mark.parametrize("precision", ["fixed", "float"])
@pytest.mark.parametrize("backend", ["lava-sim", "native"])
def test_a_changed_weight_reports_the_first_differing_step_neuron_and_voltages(backend, precision):
    result = nir_nav.verify(
        create_counter(0.25),
        np.ones(20),
        dt=DT,
        deployed=create_counter(0.375),
        backend=backend,
        precision=precision,
    )
    difference = result.populations[0].first_difference
    assert (difference.step, difference.neuron) == (2, 1)
    assert (difference.reference_fired, difference.tie) == (False, False)
    voltages = (difference.reference_voltage, difference.deployed_voltage, difference.threshold)
    assert voltages == pytest.approx((0.75, 1.125, 1))
    assert result.populations[0].different == 8  # steps 4, 9, 14, 19 against 2, 5, 8, 11, 14, 17
    assert result.verdict.startswith(
        "Not verified: population 'count' first differs at step 2, neuron 1"
    )
    assert "'<input>' [0] to 'count' [1]" in result.failures[-1]


def test_the_chunk_size_does_not_change_the_result(walk, monkeypatch):
    short_walk = walk.part(slice(400))
    unchunked = nir_nav.verify("lif-walk", [short_walk, walk.part(slice(250))])
    monkeypatch.setattr("nir_nav.backends.lava.exchange.CHUNK_VALUE_COUNT", 900)
    monkeypatch.setattr("nir_nav.series.iterate_slices.__defaults__", (11,))
    monkeypatch.setattr("nir_nav.series.SPILL_THRESHOLD_BYTES", 500)
    for module in (
        "backends.torch.stepping",
        "backends.native.backend",
        "backends.native.stream",
        "navigation.estimation.front_end",
    ):
        monkeypatch.setattr(f"nir_nav.{module}.CHUNK_STEP_COUNT", 7)
    chunked = nir_nav.verify("lif-walk", [short_walk, walk.part(slice(250))])
    assert chunked.passed and unchunked.quantisation.output_rmse > 0
    assert chunked.populations == unchunked.populations
    assert chunked.quantisation == unchunked.quantisation


def test_the_voltage_of_the_source_module_is_reported():
    module = MODELS["sequence_modules"][0]()
    changed = nir_nav.convert(module)
    changed.graph.nodes["0"].weight[3, 0] += 2
    result = nir_nav.verify(
        module,
        create_noise(40, 5),
        deployed=nir_nav.Deployable(changed.graph, changed.metadata),
        backend="native",
        precision="float",
    )
    difference = result.populations[0].first_difference
    assert (result.reference, difference.neuron) == ("the module as authored", 3)
    assert (difference.reference_voltage > 1, difference.deployed_voltage > 1) == (
        difference.reference_fired,
        not difference.reference_fired,
    )


def test_a_parameter_change_that_alters_no_spike_still_fails():
    result = nir_nav.verify(
        create_counter(0.375), np.ones(20), dt=DT, deployed=create_counter(0.4375), backend="native"
    )
    assert (result.different_spikes, result.passed) == (0, False)
    assert "at step 19 of the array, neuron 1 has voltage 0.75 in PyTorch, 0.875" in result.verdict
    assert "adds 0.375 in the model and 0.4375 as deployed" in result.failures[-1]


def test_a_tie_at_the_threshold_is_reported():
    result = nir_nav.verify(
        create_counter(0.25),
        np.ones(20),
        dt=DT,
        deployed=create_counter(0.25 + 1e-15),
        backend="native",
        precision="float",
    )
    assert result.populations[0].first_difference.tie
    assert "a tie at the threshold" in result.verdict


def test_a_population_that_never_fires_fails():
    with pytest.raises(AssertionError, match="population 'count' never fires"):
        assert_equivalent(create_counter(0.25), np.zeros(20), dt=DT, backend="native")


def test_each_tolerance_applies_only_to_its_own_quantity():
    def find_failed_checks(**tolerances):
        result = nir_nav.verify(
            create_counter(0.25),
            np.ones(20),
            dt=DT,
            deployed=create_counter(0.375),
            backend="native",
            **tolerances,
        )
        return {check.name.split()[0] for check in result.checks if check.failure}

    assert find_failed_checks(spike_tolerance=0.7, output_tolerance=1) == {"parameters"}
    assert "population" in find_failed_checks(spike_tolerance=0.6, output_tolerance=1)
    assert find_failed_checks(spike_tolerance=0.7, output_tolerance=0.9) == {"output", "parameters"}
    assert find_failed_checks(quantization_tolerance=np.inf) == find_failed_checks()


@pytest.mark.parametrize("option", ["spike", "output", "quantization"])
def test_a_changed_stage_fails_under_every_tolerance(option, walk):
    model = nir_nav.convert("l2mu-imu")
    navigator = model.metadata.navigator | {"gps": "ignore"}
    result = nir_nav.verify(
        model,
        walk.part(slice(400)),
        deployed=model.with_metadata(navigator=navigator),
        backend="native",
        **{f"{option}_tolerance": 10},
    )
    assert result.failures == [
        "the stages around the network differ between the model and the graph: gps; convert the "
        "model again"
    ]


def test_a_back_end_difference_within_tolerance_passes_and_is_reported(monkeypatch):
    create_netlist = exchange.create_netlist

    def lower_thresholds(program):
        netlist = create_netlist(program)
        for block in netlist.blocks:
            block.lif_parameters["vth"] = block.lif_parameters["vth"] - 1
        return netlist

    monkeypatch.setattr(exchange, "create_netlist", lower_thresholds)
    result = nir_nav.verify(
        create_counter(0.25), np.ones(20), dt=DT, spike_tolerance=2, output_tolerance=1
    )
    assert result.passed
    assert result.verdict.startswith(f"Within tolerance: {result.different_spikes} of")
    assert result.different_spikes > 0


def test_a_deployed_model_with_other_populations_is_refused():
    with pytest.raises(ModelError, match="is not this model"):
        nir_nav.verify(create_counter(0.25), np.ones(20), dt=DT, deployed=create_recurrent_graph())


def test_the_quantization_error_is_measured_separately():
    result = assert_equivalent(MODELS["Skip"][0](), create_noise(300, 5), backend="native")
    assert 0 < result.quantisation.output_rmse < 0.05 * result.quantisation.output_rms


def test_the_reports_agree_and_escape_population_names(tmp_path):
    name = "<script>alert('$x^$')[bold]\x1b"
    reference, deployed = (
        create_chain(nir.Linear(np.array([[weight]])), **{name: create_lif(1)}, inputs=1)
        for weight in (2.0, 3.0)
    )
    paths = {kind: tmp_path / kind for kind in ("report", "json", "junit")}
    result = nir_nav.verify(
        reference, np.ones(30), dt=DT, deployed=deployed, backend="native", **paths
    )
    html = paths["report"].read_text()
    assert "&lt;script&gt;" in html
    assert "<script" not in html
    assert {link[:22] for link in re.findall(r'(?:src|href)="([^"]*)', html)} == {
        "data:image/png;base64,"
    }
    [population] = json.loads(paths["json"].read_text())["populations"]
    assert (population["name"], population["different"]) == (name, result.different_spikes)
    assert len(ElementTree.parse(paths["junit"]).findall(".//failure")) == len(result.failures) == 3
