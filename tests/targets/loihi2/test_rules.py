import nir
import numpy as np
import pytest
from graphs import DT, create_chain, create_graph, create_lif, create_noise, create_recurrent_graph
from inexact_model import create_inexact_model

import nir_nav
from nir_nav.ir.scales import Scales
from nir_nav.targets.hardware import Hardware
from nir_nav.targets.loihi2.formats import LOIHI2_HARDWARE


def find_violations(model):
    return {violation.rule: violation for violation in nir_nav.inspect(model, dt=DT).broken_rules}


def get_placements(model):
    populations = nir_nav.inspect(model, dt=DT).deployment.populations
    return {population.name: population.placement for population in populations}


def store_scales(graph, **scales):
    return nir_nav.convert(graph, dt=DT).with_metadata(scales=Scales(**scales))


def store_exact_scales(graph):
    """Return the model in which a weight of 1 / 256 into a default LIF is the integer 4."""
    names = [name for name, node in graph.nodes.items() if isinstance(node, nir.LIF)]
    input_scales = (1,) * int(graph.nodes["input"].input_type["input"][0])
    thresholds = dict.fromkeys(names, 4096)
    return store_scales(graph, input=input_scales, thresholds=thresholds, exact_products=True)


def test_latency_operations_and_energy_of_a_known_network():
    model = create_chain(
        nir.Linear(np.full((4, 2), 8.0)),
        create_lif(4),
        nir.Linear(np.tril(np.ones((3, 4)))),
        create_lif(3),
        inputs=2,
    )
    deployment = nir_nav.inspect(model, dt=DT, input=np.ones((20, 2))).deployment
    assert [
        (population.latency, population.placement) for population in deployment.populations
    ] == [(1, "chip"), (2, "chip")]
    assert deployment.populations[0].firing_rate == 1
    assert (
        deployment.operations.multiply_accumulates,
        deployment.operations.accumulates,
        deployment.operations.dense,
    ) == (8, 6, 20)
    assert deployment.modelled_watts == pytest.approx(14 * 23.6e-12 / DT)


def test_an_ordinary_network_violates_no_rule():
    assert find_violations(create_recurrent_graph()) == {}


def test_a_decay_for_each_neuron_is_placed_on_the_host():
    node = create_lif(20)
    node.tau = np.linspace(2, 20, 20) * DT
    violation = find_violations(create_chain(n=node, inputs=20))["stock processes"]
    assert (
        "population 'n' runs on the host: it has 20 different pairs of decays" in violation.message
    )
    assert not violation.fatal


@pytest.mark.parametrize(("input_count", "rules"), [(32_768, set()), (32_769, {"fan-in"})])
def test_more_inputs_than_a_core_has_axons_violate_the_fan_in_rule(input_count, rules):
    weights = nir.Linear(np.full((2, input_count), 1 / 256))
    model = create_chain(create_lif(input_count), weights, n=create_lif(2), inputs=input_count)
    violations = find_violations(store_exact_scales(model))
    assert set(violations) == rules
    for violation in violations.values():
        assert violation.fatal
        assert (
            "'n' needs 32,769 input axons on its core (limit 32,768, inferred)" in violation.message
        )


@pytest.mark.parametrize(("delay_count", "rules"), [(6, set()), (7, {"memory"})])
def test_more_synapses_than_a_core_stores_violate_the_memory_rule(delay_count, rules):
    """Each of 30,000 axons has a synapse for each delay."""
    size = 30_000
    model = create_chain(source=create_lif(size), n=create_lif(1), inputs=size)
    model.edges.remove(("source", "n"))
    for index in range(delay_count):
        weights, delay = f"weights{index}", f"delay{index}"
        model.nodes[weights] = nir.Linear(np.full((1, size), 1 / 256))
        model.nodes[delay] = nir.Delay(np.array([(1 + index) * DT]))
        model.edges += [("source", weights), (weights, delay), (delay, "n")]
    violations = find_violations(store_exact_scales(model))
    assert set(violations) == rules
    for violation in violations.values():
        assert violation.fatal
        assert "'n' needs about 210,008 bytes" in violation.message
        assert "(limit 196,608, documented)" in violation.message


@pytest.mark.parametrize(("size", "rules"), [(2184, set()), (2185, {"fan-out"})])
def test_output_axons_that_no_split_provides_violate_the_fan_out_rule(size, rules):
    """Each source neuron reaches 120 cores, so that the other 8 hold 273 of them each."""
    nodes = {"input": nir.Input(np.array([size])), "source": create_lif(size, tau=1.5 * DT)}
    nodes |= {"sum": nir.Linear(np.full((1, size), 1))}
    edges = [("input", "source"), ("source", "sum")]
    for index in range(120):
        nodes[f"n{index}"] = create_lif(1, tau=256 / (1 + index) * DT)
        nodes[f"output{index}"] = nir.Output(np.array([1]))
        edges += [("sum", f"n{index}"), (f"n{index}", f"output{index}")]
    violations = find_violations(store_exact_scales(create_graph(nodes, edges)))
    assert set(violations) == rules
    for violation in violations.values():
        assert violation.fatal
        assert "'source' needs 262,200 output axons (limit 32,768, inferred)" in violation.message


@pytest.mark.parametrize(("delay_steps", "rules"), [(62, set()), (63, {"delay"})])
def test_a_delay_over_62_steps_moves_its_target_to_the_host(delay_steps, rules):
    delay = nir.Delay(np.full(2, delay_steps * DT))
    model = create_chain(create_lif(2, r=3), delay, last=create_lif(2, r=5), inputs=2)
    model.edges.append(("0", "last"))
    violations = find_violations(model)
    assert set(violations) == rules
    assert get_placements(model) == {"0": "chip", "last": "host" if rules else "chip"}
    for violation in violations.values():
        assert not violation.fatal
        assert "a delay of 63 steps (limit 62, inferred)" in violation.message


@pytest.mark.parametrize(("exponent", "limit"), [(-9, -8), (-8, None), (7, None), (8, 7)])
def test_an_exponent_out_of_range_moves_its_target_to_the_host(exponent, limit):
    # The input's scale cancels the threshold, so the weight is 202 * 2 ** exponent.
    weights = nir.Linear(np.full((1, 1), 4 * 202 * 2.0**exponent))
    graph = create_chain(weights, n=create_lif(1), inputs=1)
    model = store_scales(graph, input=(1024,), thresholds={"n": 1024})
    result = nir_nav.inspect(model)
    assert [projection.exponent for projection in result.deployment.projections] == [exponent]
    violation = find_violations(model).get("weight exponent")
    assert get_placements(model) == {"n": "chip" if limit is None else "host"}
    if limit is None:
        assert violation is None
    else:
        assert not violation.fatal
        assert f"the exponent {exponent} (limit {limit}, inferred)" in violation.message


def test_rounded_products_that_can_change_spikes_are_reported_until_calibration():
    model = create_inexact_model()
    [violation] = nir_nav.inspect(model).broken_rules
    assert (violation.rule, violation.fatal) == ("rounded products", False)
    assert "'hidden' may spike differently" in violation.message
    assert "convert again with --calibrate" in violation.message
    assert get_placements(model) == {"hidden": "chip"}
    assert find_violations(nir_nav.convert(model, calibrate=create_noise(100, 4))) == {}


def test_a_limit_without_a_source_is_refused():
    data = LOIHI2_HARDWARE.model_dump()
    del data["provenance"]["fan_in_per_core"]
    with pytest.raises(nir_nav.ModelError, match="differ in fan_in_per_core"):
        Hardware.parse_mapping(data, "chip.toml")


def test_130_distinct_decays_violate_the_core_limit():
    layers = [create_lif(1, tau=200 / (1 + index) * DT) for index in range(130)]
    assert (
        "130 cores but Loihi 2 has 128"
        in find_violations(create_chain(*layers, inputs=1))["cores"].message
    )
