"""Stating a dialect: its options, what is stored and printed, and what is refused."""

import nir
import numpy as np
import pytest
from graphs import create_chain, create_lif, create_neuron, create_noise
from numpy.testing import assert_array_equal

import nir_nav
from nir_nav.errors import NirnavError

INPUTS = create_noise(60, 3)


def create_snntorch_graph():
    """Two Leaky layers with beta 0.75, as snnTorch exports them."""
    weights = np.random.default_rng(0).normal(0.3, 0.3, (2, 3, 3)).astype(np.float32)
    return create_chain(
        a=nir.Linear(weights[0]),
        hidden=create_lif(3, tau=4e-4, r=4),
        b=nir.Linear(weights[1]),
        last=create_lif(3, tau=4e-4, r=4),
        inputs=3,
    )


def run_snntorch_graph(**options):
    graph = create_snntorch_graph()
    return nir_nav.run(
        graph, INPUTS, dt=1e-4, dialect="snntorch", record="spikes", **options
    ).spikes


@pytest.fixture
def files(tmp_path):
    nir.write(tmp_path / "net.nir", create_snntorch_graph())
    np.save(tmp_path / "in.npy", INPUTS)


@pytest.mark.parametrize(
    "arguments",
    [
        ("run", "net.nir", "in.npy", "-o", "out.npy"),
        ("verify", "net.nir", "in.npy", "--backend", "native"),
        ("convert", "net.nir", "-o", "out.nir"),
        ("inspect", "net.nir"),
    ],
)
def test_each_command_needs_the_dialect_and_prints_its_assumptions(arguments, files, nirnav):
    status, _, error = nirnav(*arguments, "--dt", 1e-4)
    assert status == 2
    assert "one of nir, snntorch, sinabs, rockpool, spikingjelly, norse" in error
    assert "The likeliest is snntorch" in error
    status, output, _ = nirnav(*arguments, "--dt", 1e-4, "--dialect", "snnTorch")
    assert status == 0
    assert output.count("reset_mechanism=subtract") == 1
    assert "exporter drops reset_mechanism" in output


def test_convert_stores_the_choice(files, nirnav):
    choice = ["--dialect", "snntorch", "--dialect-option", "reset_delay=false"]
    assert nirnav("convert", "net.nir", "-o", "out.nir", "--dt", 1e-4, *choice)[0] == 0
    status, output, _ = nirnav("run", "out.nir", "in.npy", "-o", "out.npy")
    assert (status, "reset_delay=False" in output) == (0, True)
    expected = run_snntorch_graph(dialect_options={"reset_delay": False})["last"][0]
    assert_array_equal(np.load("out.npy"), expected)
    assert not np.array_equal(expected, run_snntorch_graph()["last"][0])
    assert isinstance(nir.read("out.nir", type_check=False).nodes["last"], nir.LIF)
    assert nirnav("inspect", "out.nir", *choice)[0] == 0
    status, _, error = nirnav("inspect", "out.nir", "--dialect", "sinabs")
    assert (status, "was converted with --dialect snntorch" in error) == (2, True)


def test_a_graph_in_memory_needs_a_dialect_only_if_an_exporter_is_recognized():
    with pytest.raises(NirnavError, match="The likeliest is snntorch"):
        nir_nav.convert(create_snntorch_graph(), dt=1e-4)
    graph = create_chain(create_lif(3), inputs=3)
    assert_array_equal(
        nir_nav.run(graph, INPUTS, dt=1e-3), nir_nav.run(graph, INPUTS, dt=1e-3, dialect="nir")
    )


def test_an_option_can_name_one_node():
    default, changed = (
        run_snntorch_graph(),
        run_snntorch_graph(dialect_options={"last.reset_mechanism": "none"}),
    )
    assert_array_equal(changed["hidden"], default["hidden"])
    assert changed["last"].sum() > default["last"].sum()


@pytest.mark.parametrize(
    ("dialect", "options", "placement"),
    [
        ("snntorch", {}, "chip"),
        ("snntorch", {"reset": "value"}, "chip"),
        ("spikingjelly", {}, "chip"),
        ("spikingjelly", {"reset": "subtract"}, "chip"),
        ("sinabs", {"dialect_options": {"spike_fn": "single"}, "reset": "value"}, "chip"),
        ("snntorch", {"dialect_options": {"reset_delay": False}}, "host"),
        ("sinabs", {}, "host"),
    ],
)
def test_a_population_is_on_the_chip_where_stock_processes_allow(dialect, options, placement):
    inspection = nir_nav.inspect(
        create_snntorch_graph(), input=INPUTS, dt=1e-4, dialect=dialect, **options
    )
    assert {population.placement for population in inspection.deployment.populations} == {placement}


@pytest.mark.parametrize("backend", ["native", "torch", "lava-sim"])
@pytest.mark.parametrize("precision", ["fixed", "float"])
def test_a_voltage_on_the_threshold_fires_if_the_comparison_is_inclusive(backend, precision):
    graph = create_chain(
        nir.Linear(np.eye(1) / 4), create_neuron(nir.IF, 1, r=1, v_threshold=1), inputs=1
    )
    output = nir_nav.run(
        graph, np.ones((9, 1)), dt=1, dialect="spikingjelly", backend=backend, precision=precision
    )
    assert np.flatnonzero(output).tolist() == [3, 7]


@pytest.mark.parametrize("backend", ["native", "torch", "lava-sim"])
def test_a_neuron_fires_hundreds_of_spikes_in_a_step(backend):
    neurons = create_neuron(nir.IF, 1, r=1, v_threshold=1)
    graph = create_chain(a=neurons, weight=nir.Linear(np.eye(1) / 4), b=neurons, inputs=1)
    inputs = np.array([[300.0], [0], [2], [2]])
    record = nir_nav.run(graph, inputs, dt=1, dialect="sinabs", backend=backend, record="spikes")
    assert record.spikes["a"].ravel().tolist() == [300, 0, 2, 2]
    assert record.spikes["b"].ravel().tolist() == [75, 0, 0, 1]


def test_a_dialects_graph_survives_to_norse_and_fine_tuning(tmp_path):
    import torch

    options = {"dt": 1e-4, "dialect": "snntorch"}
    expected = nir_nav.run(create_snntorch_graph(), INPUTS, precision="float", **options)
    nir_nav.convert(nir_nav.to_norse(create_snntorch_graph(), **options), tmp_path / "net.nir")
    assert_array_equal(nir_nav.run(tmp_path / "net.nir", INPUTS, precision="float"), expected)
    with pytest.raises(AssertionError):  # other readers fail, and do not misread the neurons
        nir.read(tmp_path / "net.nir")
    module = nir_nav.on_chip_grid(create_snntorch_graph(), INPUTS, **options)
    output = module(torch.tensor(INPUTS)[:, None])
    output.sum().backward()
    assert all(parameter.grad.any() for parameter in module.parameters())
    assert_array_equal(nir_nav.run(nir_nav.convert(module), INPUTS), output[:, 0].detach())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dialect": "brian"}, "there is no dialect 'brian'; choose from nir, snntorch"),
        ({"reset": "value"}, "need --dialect"),
        (
            {"dialect": "sinabs", "reset": "none"},
            "has no --reset none; choose from value, subtract",
        ),
        ({"dialect": "sinabs", "dialect_options": {"min_vmem": 1}}, "did you mean min_v_mem"),
        ({"dialect": "sinabs", "dialect_options": {"min_v_mem": "low"}}, "min_v_mem: .*number"),
        ({"dialect": "sinabs", "dialect_options": {"min_v_mem": 0.5}}, "minimum voltage"),
        ({"dialect": "sinabs", "dialect_options": {"x.min_v_mem": -1}}, "no neuron node 'x'"),
        (
            {
                "dialect": "snntorch",
                "reset": "value",
                "dialect_options": {"reset_mechanism": "none"},
            },
            "contradicts",
        ),
        ({"dialect": "spikingjelly", "dt": 1e-5}, "give --dt 0.0001"),
        ({"dialect": "rockpool"}, "not what Rockpool exports at a step of 0.0001 s; give --dt"),
    ],
)
def test_an_invalid_choice_is_refused_by_name(options, message):
    with pytest.raises(NirnavError, match=message):
        nir_nav.convert(create_snntorch_graph(), **{"dt": 1e-4} | options)


def test_a_model_that_states_its_neurons_refuses_a_dialect():
    with pytest.raises(NirnavError, match="lif-walk states its neurons"):
        nir_nav.inspect("lif-walk", dialect="sinabs")
