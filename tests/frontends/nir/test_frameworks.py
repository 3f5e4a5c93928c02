"""Seeded random networks of each framework, exported by its own exporter and run by itself."""

import itertools

import nir
import pytest
import torch
from torch import nn

import nir_nav
from nir_nav.frontends.nir.reader import convert_tensors

STEP_COUNT = 80
SIZES = (6, 10, 4)
SEEDS = range(2)


def draw_inputs(seed):
    """Also seeds torch, for the network's parameters."""
    torch.manual_seed(seed)
    return (torch.rand(STEP_COUNT, SIZES[0]) < 0.4).float()


def draw_uniform(size, low, high):
    return torch.empty(size).uniform_(low, high)


def create_layers(create_neurons, gain=1.0):
    layers = []
    for input_size, size in itertools.pairwise(SIZES):
        linear = nn.Linear(input_size, size)
        linear.weight.data = gain * (3 * linear.weight.data + 1.5 / input_size)
        layers += [linear, create_neurons(size)]
    return layers


def check_graph(graph, inputs, expected, path, seed, **options):
    """The file gives `expected` in float, and every link holds. One seed runs on Lava."""
    nir.write(path, graph)
    expected = expected.detach().numpy()
    assert expected.any()
    result = nir_nav.verify(
        path, inputs.numpy(), expected=expected, backend="native" if seed else "lava-sim", **options
    )
    assert [link.status for link in result.links] == ["passed"] * 4, result.verdict
    return result


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["Leaky", "Synaptic", "RLeaky", "RSynaptic"])
@pytest.mark.parametrize(
    ("reset_mechanism", "reset_delay"),
    [("subtract", True), ("subtract", False), ("zero", True), ("zero", False), ("none", True)],
)
def test_snntorch(kind, reset_mechanism, reset_delay, seed, tmp_path):
    snntorch = pytest.importorskip("snntorch")
    from snntorch.export_nir import export_to_nir

    if (kind, reset_delay) == ("RSynaptic", False):
        pytest.skip("snnTorch itself fails on this combination")
    options = {"reset_mechanism": reset_mechanism, "reset_delay": reset_delay}

    def create_neurons(size):
        parameters = {
            "beta": draw_uniform(size, 0.6, 0.9),
            "threshold": draw_uniform(size, 0.8, 1.5),
        }
        if "Synaptic" in kind:
            parameters["alpha"] = draw_uniform(size, 0.2, 0.6)
        if kind.startswith("R"):
            parameters["linear_features"] = size
        return getattr(snntorch, kind)(**parameters, **options, init_hidden=True)

    inputs = draw_inputs(seed)
    network = nn.Sequential(*create_layers(create_neurons, 0.6))
    expected = torch.cat([network(x[None]) for x in inputs])
    graph = export_to_nir(network, inputs[:1], ignore_dims=[0])
    is_on_lava = (seed, reset_mechanism) == (0, "subtract")
    check_graph(
        graph, inputs, expected, tmp_path / "net.nir", not is_on_lava, dt=1e-3, dialect="snntorch",
        dialect_options=options,
    )  # fmt: skip


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("IAF", {}),
        ("IAF", {"min_v_mem": -0.5, "tau_syn": 3.0}),
        ("IAF", {"spike_fn": "SingleSpike"}),
        ("IAF", {"spike_fn": "MaxSpike", "max_num_spikes_per_bin": 2}),
        ("IAF", {"reset_fn": "MembraneReset"}),
        ("LIF", {}),
        ("LIF", {"norm_input": False, "spike_fn": "SingleSpike"}),
        ("LIF", {"spike_fn": "SingleSpike", "reset_fn": "MembraneReset", "reset_value": -0.25}),
    ],
)
def test_sinabs(kind, options, seed, tmp_path):
    sinabs = pytest.importorskip("sinabs")
    activation = sinabs.activation
    arguments = dict(options)
    if "spike_fn" in options:
        arguments["spike_fn"] = getattr(activation, options["spike_fn"])
    if "max_num_spikes_per_bin" in options:
        arguments["spike_fn"] = activation.MaxSpike(arguments.pop("max_num_spikes_per_bin"))
    if "reset_fn" in options:
        arguments["reset_fn"] = activation.MembraneReset(arguments.pop("reset_value", 0.0))

    def create_neurons(size):
        time_constants = {"tau_mem": draw_uniform(size, 2, 8)} if kind == "LIF" else {}
        thresholds = draw_uniform(size, 0.8, 1.5)
        return getattr(sinabs.layers, kind)(
            **time_constants, spike_threshold=thresholds, **arguments
        )

    inputs = draw_inputs(seed)
    network = nn.Sequential(*create_layers(create_neurons, 4.0))
    expected = network(inputs[None])[0]
    graph = sinabs.to_nir(network, inputs[None])
    check_graph(
        graph, inputs, expected, tmp_path / "net.nir", seed, dt=1, dialect="sinabs",
        dialect_options=options,
    )  # fmt: skip


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("kind", "parameters"),
    [
        ("IFNode", {"v_reset": -0.25}),
        ("LIFNode", {"tau": 3.0}),
        ("LIFNode", {"tau": 4.0, "decay_input": False, "v_reset": 0.25}),
        ("ParametricLIFNode", {"init_tau": 2.5}),
        ("CUBALIFNode", {"v_reset": -0.125}),
    ],
)
def test_spikingjelly(kind, parameters, seed, tmp_path):
    pytest.importorskip("spikingjelly")
    from spikingjelly.activation_based import functional, neuron, nir_exchange

    inputs = draw_inputs(seed)
    network = nn.Sequential(*create_layers(lambda _: getattr(neuron, kind)(**parameters), 2.0))
    expected = torch.cat([network(x[None]) for x in inputs])
    functional.reset_net(network)
    graph = nir_exchange.export_to_nir(network, inputs[:1], dt=1e-3)
    check_graph(
        graph, inputs, expected, tmp_path / "net.nir", seed, dt=1e-3, dialect="spikingjelly"
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LIFTorch", {}),
        ("LIFTorch", {"bias": 0.05, "max_spikes_per_dt": 1}),
        ("LIFNeuronTorch", {}),
        ("ExpSynTorch", {}),
    ],
)
def test_rockpool(kind, options, seed, tmp_path):
    pytest.importorskip("rockpool")
    from rockpool.nn import combinators, modules
    from rockpool.nn.modules.torch.nir import to_nir

    def create_neurons(size):
        keys = {"LIFTorch": ["tau_mem", "tau_syn"], "LIFNeuronTorch": ["tau_mem"]}.get(
            kind, ["tau"]
        )
        time_constants = {key: draw_uniform(size, 0.004, 0.02) for key in keys}
        return getattr(modules, kind)(size, **time_constants, **options, dt=0.002)

    inputs = draw_inputs(seed)
    layers = create_layers(create_neurons, 0.5)
    layers[::2] = [
        modules.LinearTorch(linear.weight.T.shape, linear.weight.detach().T)
        for linear in layers[::2]
    ]
    network = combinators.Sequential(*layers)
    expected = network(inputs[None])[0][0]
    network.reset_state()
    graph = convert_tensors(to_nir(network, inputs[None]))  # or `nir.write` fails on a gradient
    check_graph(
        graph, inputs, expected, tmp_path / "net.nir", seed, dt=0.002, dialect="rockpool",
        dialect_options=options,
    )  # fmt: skip


@pytest.mark.parametrize("kind", ["LIF", "LIFBox"])
def test_norse_with_a_resting_potential_and_a_reset_voltage(kind, tmp_path):
    import norse.torch as norse

    def create_neurons(size):
        values = {"tau_mem_inv": 150.0, "v_leak": 0.2, "v_th": 0.6, "v_reset": -0.3}
        values |= {"tau_syn_inv": 300.0} if kind == "LIF" else {}
        arrays = {key: torch.full((size,), value) for key, value in values.items()}
        return getattr(norse, f"{kind}Cell")(getattr(norse, f"{kind}Parameters")(**arrays))

    inputs = draw_inputs(0)
    network = norse.SequentialState(*create_layers(create_neurons, 3.0))
    state, outputs = None, []
    for x in inputs:
        output, state = network(x[None], state)
        outputs.append(output)
    check_graph(
        norse.to_nir(network, inputs[:1]), inputs, torch.cat(outputs), tmp_path / "net.nir", 1,
        dt=1e-3, dialect="norse", dialect_options={"v_reset": -0.3},
    )  # fmt: skip
