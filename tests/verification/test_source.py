"""The source link: the module, or another framework's output, against the float program."""

import json
from pathlib import Path
from xml.etree import ElementTree

import nir
import norse.torch as snn
import numpy as np
import pytest
import torch
from graphs import DT, create_chain, create_neuron, create_noise, create_recurrent_graph
from norse_models import MODELS

import nir_nav
from nir_nav.testing import assert_equivalent

INPUTS = 3 * create_noise(300, 4)


class ChangingNetwork(torch.nn.Module):
    """Equals a static graph during the export's probe; `change` selects how it differs later."""

    def __init__(self, change):
        super().__init__()
        torch.manual_seed(0)
        self.change = change
        self.hidden = torch.nn.Linear(4, 16)
        self.lif = snn.LIFCell()
        self.readout = torch.nn.Linear(16, 2)
        self.li = snn.LICell()

    def forward(self, inputs):
        if self.change == "normalization":
            inputs = inputs / max(1.0, inputs.abs().max().item() / 3)
        state = None
        readout_state = None
        outputs = []
        for step, values in enumerate(inputs):
            if self.change == "reset" and step % 100 == 0:
                state = None
            if self.change == "stimulus window" and step >= 100:
                values = torch.zeros(1, 4)
            if not (self.change == "skipped layer" and step == 1100):
                spikes, state = self.lif(self.hidden(values), state)
            output, readout_state = self.li(self.readout(spikes), readout_state)
            outputs.append(output * (1.001 if self.change == "gain" and step > 200 else 1))
        return torch.stack(outputs)


EXPECTED_MESSAGES = {
    "reset": "population 'lif' first differs at step 10",
    "stimulus window": "population 'lif' first differs at step 10",
    "normalization": "population 'lif' first differs at step",
    "gain": "output 0 first differs at step 201",
}


def get_statuses(result):
    return {link.name: link.status for link in result.links}


@pytest.mark.parametrize("change", EXPECTED_MESSAGES)
def test_a_module_that_changes_after_the_probe_fails_only_the_source_link(change):
    module = ChangingNetwork(change)
    result = nir_nav.verify(module, INPUTS, deployed=nir_nav.convert(module), backend="native")
    assert list(get_statuses(result).values()) == ["failed", "passed", "passed", "passed"]
    assert result.verdict.startswith(f"Not verified: {EXPECTED_MESSAGES[change]}")
    with pytest.raises(AssertionError, match="source link failed"):
        assert_equivalent(module, INPUTS, backend="native")


@pytest.mark.parametrize("change", EXPECTED_MESSAGES)
def test_a_changing_module_is_refused_by_every_function_that_takes_input(change, tmp_path):
    module = ChangingNetwork(change)
    for api_function in (nir_nav.run, nir_nav.on_chip_grid, nir_nav.to_lava):
        with pytest.raises(nir_nav.ModelError, match=EXPECTED_MESSAGES[change]):
            api_function(module, INPUTS)
    with pytest.raises(nir_nav.ModelError, match=EXPECTED_MESSAGES[change]):
        nir_nav.convert(module, tmp_path / "net.nir", calibrate=INPUTS)
    assert not list(tmp_path.iterdir())


def test_a_hook_on_a_stock_module_counts_as_user_code():
    module = MODELS["lif_cells"][0]()

    def drop_large_inputs(layer, arguments):
        return arguments[0] * (arguments[0].abs().max().item() < 5000)

    module[0].register_forward_pre_hook(drop_large_inputs)
    with pytest.raises(nir_nav.ModelError, match="differs from its NIR graph"):
        nir_nav.run(module, 1e4 * create_noise(50, 5), precision="float")


def test_a_layer_that_skips_a_late_step_is_named_in_the_error():
    with pytest.raises(nir_nav.ModelError, match="layer 'lif' made 1,199 steps for 1,200"):
        nir_nav.verify(ChangingNetwork("skipped layer"), create_noise(1200, 4), backend="native")


def test_the_same_module_without_a_change_passes_every_link():
    result = nir_nav.verify(ChangingNetwork(None), INPUTS, backend="native")
    assert set(get_statuses(result).values()) == {"passed"}
    assert "not checked" not in result.verdict
    assert "source link passed: 0 of " in result.verdict


def test_a_tie_decided_by_float64_rounding_is_not_a_difference():
    """The module's 2 x 0.5 equals the threshold, and the graph's is a rounding error above it."""
    module = snn.SequentialState(torch.nn.Linear(1, 2, bias=False), snn.IAFCell())
    module[0].weight.data = torch.tensor([[0.5], [0.3]])
    model = nir_nav.convert(module)
    model.graph.nodes["1"].r *= 1 + 1e-15
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "nir_nav.frontends.torch.exporter.export_module",
            lambda *_: nir_nav.Deployable(model.graph, model.metadata),
        )
        result = nir_nav.verify(module, np.ones(30), backend="native")
    assert result.passed
    assert "with 10 ties at a threshold" in result.links[0].summary


def test_every_report_marks_the_source_link_of_a_graph_as_not_checked(tmp_path):
    paths = {kind: tmp_path / kind for kind in ("report", "json", "junit")}
    result = nir_nav.verify(
        create_recurrent_graph(), create_noise(60, 4), dt=DT, backend="native", **paths
    )
    assert result.passed
    assert result.headline.endswith("; not checked: source")
    statuses = [link["status"] for link in json.loads(paths["json"].read_text())["links"]]
    assert statuses == ["not checked", "passed", "passed", "passed"]
    [skipped] = ElementTree.parse(paths["junit"]).findall(".//testcase[skipped]")
    assert skipped.get("classname") == "nirnav.verify.source"
    assert all(link.summary in paths["report"].read_text() for link in result.links)


def test_float_precision_marks_the_quantization_link_as_not_checked():
    result = nir_nav.verify(ChangingNetwork(None), INPUTS, backend="native", precision="float")
    assert result.headline.endswith("; not checked: quantization and silicon")


@pytest.fixture
def verify_arguments(nirnav):
    """Writes a graph and its module's float32 output (steps, 1, outputs); ends in `--expected`."""
    module = ChangingNetwork(None)
    nir.write("net.nir", nir_nav.convert(module).graph)
    np.save("input.npy", INPUTS)
    output = module(torch.tensor(INPUTS, dtype=torch.float32)[:, None]).detach().numpy()
    np.save("expected.npy", output)
    np.save("late.npy", np.roll(output, 1, axis=0))
    np.save("short.npy", output[1:])
    return [
        "verify",
        "net.nir",
        "input.npy",
        "--dt",
        "0.001",
        "--dialect",
        "nir",
        "--backend",
        "native",
        "--expected",
    ]


def test_an_expected_output_checks_the_source_link_of_a_graph(nirnav, verify_arguments):
    status, stdout, _ = nirnav(*verify_arguments, "expected.npy")
    assert status == 0
    assert "source link passed: 0 of 600 expected outputs differ" in stdout
    status, stdout, _ = nirnav(*verify_arguments, "late.npy")
    assert status == 1
    assert "Not verified: output 0 first differs at step 0" in stdout
    assert nirnav(*verify_arguments, "late.npy", "--spike-tolerance", "1")[0] == 1
    status, stdout, _ = nirnav(*verify_arguments, "late.npy", "--output-tolerance", "10")
    assert (status, "Within tolerance" in stdout) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("short.npy", "has shape (299, 1, 2) but the network's output has shape (300, 2)"),
        ("expected.npy --expected late.npy", "names 2 arrays but the network runs on 1"),
        ("net.nir", "not a .npy array"),
        ("expected.npy --json expected.npy", "also read"),
    ],
)
def test_an_invalid_expected_output_exits_2(arguments, message, nirnav, verify_arguments):
    expected = Path("expected.npy").read_bytes()
    status, _, stderr = nirnav(*verify_arguments, *arguments.split())
    assert (status, message in stderr) == (2, True)
    assert Path("expected.npy").read_bytes() == expected


def test_only_the_spike_tolerance_applies_to_expected_spikes():
    model = create_chain(create_neuron(nir.IF, 1, r=0.3 / DT, v_threshold=1), inputs=1)
    expected = 1.0 * (np.arange(40) % 4 == 3)

    def is_verified(**options):
        return nir_nav.verify(model, np.ones(40), dt=DT, backend="native", **options).passed

    assert is_verified(expected=expected)
    expected[0] = 1
    assert not is_verified(expected=expected, output_tolerance=5)
    assert not is_verified(expected=expected, spike_tolerance=0.05)
    assert is_verified(expected=expected, spike_tolerance=0.1)
