"""Cycles, limits, and invalid graphs."""

import h5py
import nir
import numpy as np
import pytest
from graphs import (
    DT,
    assert_same_traces,
    create_chain,
    create_graph,
    create_lif,
    create_neuron,
    create_noise,
    create_recurrent_graph,
    run_backends,
)

import nir_nav
from nir_nav.errors import ModelError

BACKENDS = ("torch", "native", "lava-sim")


def create_cycle():
    """Return a graph of two mutually connected populations."""
    model = create_chain(
        a=create_lif(2, r=3), feedforward=nir.Linear(5 * np.eye(2)), b=create_lif(2), inputs=2
    )
    model.nodes["back"] = nir.Linear(-np.ones((2, 2)))
    model.edges += [("b", "back"), ("back", "a")]
    return model


def find_delayed_edges(model):
    return {
        (source, node.name)
        for node in nir_nav.inspect(model, dt=DT).nodes
        for source in node.delayed
    }


@pytest.mark.parametrize("seed", range(4))
def test_an_imported_cycle_is_delayed_on_its_back_edge_for_any_node_order(seed):
    model = create_cycle()
    rng = np.random.default_rng(seed)
    nodes = {name: model.nodes[name] for name in rng.permutation(list(model.nodes)).tolist()}
    assert find_delayed_edges(
        create_graph(nodes, [tuple(edge) for edge in rng.permutation(model.edges).tolist()])
    ) == {("b", "back")}


def test_a_cycle_with_a_delay_node_gets_no_second_delay():
    model = create_cycle()
    model.nodes["back"] = nir.Delay(np.full(2, 2 * DT))
    assert find_delayed_edges(model) == set()
    assert {
        population.placement for population in nir_nav.inspect(model, dt=DT).deployment.populations
    } == {"chip"}
    assert_same_traces(run_backends(model, create_noise(40, 2), BACKENDS))


def test_a_cycle_with_too_few_delays_runs_on_the_host_and_is_reported():
    result = nir_nav.inspect(create_cycle(), dt=DT)
    assert {population.placement for population in result.deployment.populations} == {"host"}
    assert "more connections than delays" in result.broken_rules[0].message
    assert_same_traces(run_backends(create_cycle(), create_noise(40, 2), BACKENDS))


@pytest.mark.parametrize(("delay_steps", "placement"), [(62, "chip"), (63, "host"), (64, "host")])
def test_a_delay_beyond_the_chip_limit_runs_on_the_host(delay_steps, placement):
    model = create_chain(
        create_lif(2, r=3),
        nir.Delay(np.full(2, delay_steps * DT)),
        last=create_lif(2, r=5),
        inputs=2,
    )
    model.edges.append(("0", "last"))
    assert nir_nav.inspect(model, dt=DT).deployment.populations[-1].placement == placement
    assert_same_traces(run_backends(model, create_noise(90, 2), BACKENDS))


def test_a_cycle_without_neurons_computes_a_linear_recurrence():
    model = create_chain(sum=nir.Scale(np.ones(1)), inputs=1)
    model.nodes |= {"delay": nir.Delay(np.array([DT])), "half": nir.Scale(np.array([0.5]))}
    model.edges += [("sum", "delay"), ("delay", "half"), ("half", "sum")]
    for trace in run_backends(model, np.eye(4, 1), BACKENDS, "float").values():
        assert trace.output[:, 0].tolist() == [1, 0.5, 0.25, 0.125]


def add_edge(model, edge, **nodes):
    return create_graph(model.nodes | nodes, [*model.edges, edge])


def create_nested_graph(depth):
    return create_chain(create_nested_graph(depth - 1) if depth else create_lif(1), inputs=1)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (add_edge(create_cycle(), ("b", "nowhere")), "names the node 'nowhere'"),
        (add_edge(create_cycle(), ("b", "back")), "listed twice"),
        (add_edge(create_cycle(), ("b", "input")), "into the Input node"),
        (add_edge(create_cycle(), ("back", "back")), "back -> back has no delay"),
        (
            add_edge(create_cycle(), ("stray", "a"), stray=create_lif(2)),
            "no path leads from an Input to node 'stray'",
        ),
        (add_edge(create_recurrent_graph(), ("input", "last")), "node 'last'|node 'output'"),
        (create_chain(w=nir.Linear(np.ones((2, 3))), inputs=2), r"node 'w' takes \(3,\)"),
        (
            create_chain(w=nir.Linear(np.full((2, 2), np.nan)), inputs=2),
            "node 'w': weight holds NaN",
        ),
        (
            create_chain(d=nir.Delay(np.array([1.5 * DT])), inputs=1),
            "node 'd': .* not a whole number",
        ),
        (create_chain(n=create_lif(1, tau=DT / 10), inputs=1), "node 'n': tau .* unstable"),
        (
            create_chain(n=create_lif(1, v_reset=2), inputs=1),
            "node 'n': neuron 0 has its threshold",
        ),
        (create_nested_graph(20), "levels of nesting"),
        (create_chain(*[nir.Scale(np.ones(1))] * 3000, inputs=1), "nodes but nirnav takes at most"),
        (create_chain(create_lif(()), inputs=(10**6, 10**6)), "1,000,000,000,000 values"),
        (create_chain(nir.Delay(np.array([1e6])), inputs=1), "steps of delay"),
        (
            create_chain(
                nir.Conv2d(None, np.ones((1, 1, 99, 99)), 1, 0, 1, 1, np.zeros(1)),
                nir.Scale(np.linspace(1, 2, 901**2).reshape(1, 901, 901)),  # prevents sharing
                inputs=(1, 999, 999),
            ),
            "weights but",
        ),
    ],
)
def test_an_invalid_graph_is_rejected_with_its_cause(model, message):
    with pytest.raises(ModelError, match=message):
        nir_nav.convert(model, dt=DT)


def test_a_missing_dt_is_rejected():
    with pytest.raises(ModelError, match="--dt"):
        nir_nav.convert(create_cycle())


def test_a_small_file_that_decompresses_to_terabytes_is_rejected_before_reading(tmp_path):
    nir.write(tmp_path / "large.nir", create_cycle())
    with h5py.File(tmp_path / "large.nir", "r+") as file:
        del file["node/nodes/back/weight"]
        file.create_dataset("node/nodes/back/weight", (10**6, 10**6), float, chunks=(100, 100))
    with pytest.raises(ModelError, match="stored values"):
        nir_nav.convert(tmp_path / "large.nir", dt=DT)


def test_a_file_that_contains_itself_is_rejected(tmp_path):
    nir.write(tmp_path / "loop.nir", create_chain(create_neuron(nir.I, 1, r=1), inputs=1))
    with h5py.File(tmp_path / "loop.nir", "r+") as file:
        file["node/nodes/again"] = file["node"]
    with pytest.raises(ModelError, match="levels of nesting"):
        nir_nav.convert(tmp_path / "loop.nir", dt=DT)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_parameters_may_be_tensors_that_require_a_gradient(dtype, tmp_path):
    import torch

    tensor_graph = create_recurrent_graph()
    array_graph = create_recurrent_graph()
    for name, node in tensor_graph.nodes.items():
        for key, values in vars(node).items():
            if isinstance(values, np.ndarray):
                tensor = torch.tensor(values, dtype=getattr(torch, dtype), requires_grad=True)
                setattr(node, key, tensor)
                setattr(array_graph.nodes[name], key, tensor.detach().double().numpy())
    nested_graph = create_chain(tensor_graph, inputs=4)
    expected = nir_nav.run(array_graph, create_noise(50, 4), dt=DT, precision="float")
    assert expected.any()
    nir_nav.convert(nested_graph, tmp_path / "model.nir", dt=DT)
    for model in (nested_graph, tmp_path / "model.nir"):
        output = nir_nav.run(model, create_noise(50, 4), dt=DT, precision="float")
        np.testing.assert_array_equal(output, expected)
    assert nir_nav.verify(tensor_graph, create_noise(50, 4), dt=DT, backend="native").passed
    assert tensor_graph.nodes["feed"].weight.requires_grad


@pytest.mark.parametrize("step_shape", [(2, 4, 6), (48,), (2, 24), (1, 2, 4, 6), (2, 2, 2, 6)])
def test_an_input_may_merge_or_split_adjacent_axes(step_shape):
    model = create_chain(create_lif((2, 4, 6), r=3), inputs=[2, 4, 6])
    inputs = create_noise(20, 2, 4, 6)
    output = nir_nav.run(model, inputs.reshape(20, *step_shape), dt=DT)
    np.testing.assert_array_equal(output, nir_nav.run(model, inputs, dt=DT))


@pytest.mark.parametrize("step_shape", [(4, 6, 2), (2, 6, 4), (24, 2)])
def test_an_input_with_its_axes_in_another_order_is_rejected(step_shape):
    model = create_chain(create_lif((2, 4, 6)), inputs=[2, 4, 6])
    with pytest.raises(nir_nav.NirnavError, match=r"takes \(2, 4, 6\); transpose"):
        nir_nav.run(model, create_noise(20, *step_shape), dt=DT)
