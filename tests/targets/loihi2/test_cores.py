"""The assignment of neurons to cores, against a recount on the unrolled matrices."""

import json
from collections import Counter

import nir
import numpy as np
import pytest
from graphs import DT, create_chain, create_lif, create_noise, create_recurrent_graph

import nir_nav
from nir_nav.api.models import load_model
from nir_nav.cli.summaries import show_inspection
from nir_nav.deployment.compilation import quantize_model
from nir_nav.ir.convolution import Convolution
from nir_nav.ir.program import INPUT
from nir_nav.ir.scales import Scales
from nir_nav.targets.loihi2.target import Loihi2Target


def create_target(**limits):
    target = Loihi2Target()
    hardware = target.hardware
    target.hardware = hardware.model_copy(
        update={"limits": hardware.limits.model_copy(update=limits)}
    )
    return target


def create_convolution(kernel, image_shape, stride=1, padding=0, group_count=1):
    return nir.Conv2d(image_shape, kernel, stride, padding, 1, group_count, np.zeros(len(kernel)))


def create_mixed_program():
    """Return convolutions, sparse and recurrent matrices, two decays and a host population."""
    rng = np.random.default_rng(0)

    def draw_weights(*shape, density):
        return rng.uniform(0.2, 0.6, shape) * (rng.random(shape) < density)

    recurrent_node = create_lif(60)
    recurrent_node.tau = np.tile([3, 3, 5], 20) * DT
    host_node = create_lif(12)
    host_node.tau = np.linspace(2, 9, 12) * DT
    graph = create_chain(
        first_kernel=create_convolution(draw_weights(4, 2, 3, 2, density=0.7), (9, 11), 1, 1),
        first=create_lif((4, 9, 12)),
        second_kernel=create_convolution(
            draw_weights(6, 2, 3, 3, density=0.7), (9, 12), (2, 1), (0, 1), 2
        ),
        second=create_lif((6, 4, 12)),
        flatten=nir.Flatten({"input": np.array([6, 4, 12])}, 0),
        feed=nir.Linear(draw_weights(60, 288, density=0.05)),
        recurrent=recurrent_node,
        next=nir.Linear(draw_weights(12, 60, density=0.1)),
        host=host_node,
        inputs=(2, 9, 11),
    )
    graph.nodes["back"] = nir.Linear(-draw_weights(60, 60, density=0.1))
    graph.edges += [("recurrent", "back"), ("back", "recurrent")]
    return quantize_model(load_model(graph, DT))


def list_neurons(core):
    return [
        (name, index)
        for name, ranges in core.neuron_ranges.items()
        for start, stop in ranges
        for index in range(start, stop)
    ]


@pytest.mark.parametrize(
    "limits",
    [
        {"neurons_per_core": 50},
        {"bytes_per_core": 500},
        {"bytes_per_core": 150, "cores": 1000},
        {"fan_in_per_core": 60},
        {"fan_out_per_core": 40},
        {
            "neurons_per_core": 40,
            "bytes_per_core": 600,
            "fan_in_per_core": 90,
            "fan_out_per_core": 120,
        },
    ],
)
def test_each_neuron_is_on_one_core_within_all_limits(limits):
    program = create_mixed_program()
    assert sum(isinstance(p.weights, Convolution) for p in program.projections) >= 2
    target = create_target(**limits)
    cores = target.assign_cores(program)
    assert len(cores) > len(Loihi2Target().assign_cores(program))
    assert [violation.rule for violation in target.check_rules(program)] == ["stock processes"]
    assert Counter(neuron for core in cores for neuron in list_neurons(core)) == {
        (p.name, index): 1
        for p in program.populations
        if p.name != "host"
        for index in range(p.size)
    }
    matrices = {
        projection: projection.weights.tocsr().toarray() for projection in program.projections
    }

    def find_sources(neurons):
        return {
            (projection.source, column)
            for name, index in neurons
            for projection in program.projections_by_target[name]
            for column in np.flatnonzero(matrices[projection][index]).tolist()
        }

    sources = [find_sources(list_neurons(core)) for core in cores]
    host_sources = find_sources(("host", index) for index in range(12))
    fan_outs = Counter(neuron for neurons in (*sources, host_sources) for neuron in neurons)
    assert any(source == INPUT for source, _ in fan_outs)
    capacity = target.hardware.limits
    for core, core_sources in zip(cores, sources, strict=True):
        neurons = list_neurons(core)
        assert core.neuron_count == len(neurons) <= capacity.neurons_per_core
        assert core.fan_in == len(core_sources) <= capacity.fan_in_per_core
        assert core.fan_out == sum(fan_outs[neuron] for neuron in neurons)
        assert core.fan_out <= capacity.fan_out_per_core
        assert 8 * len(neurons) < core.memory_bytes <= capacity.bytes_per_core
        populations = program.populations_by_name
        assert len({populations[n].neuron.voltage_decay_factor[index] for n, index in neurons}) == 1


def test_a_dense_layer_is_split_where_a_core_s_memory_is_full():
    """A neuron takes 8 + 1,000 bytes, so that 195 fit in 196,608."""
    graph = create_chain(nir.Linear(np.full((400, 1000), 1 / 256)), n=create_lif(400), inputs=1000)
    scales = Scales(input=(1,) * 1000, thresholds={"n": 4096}, exact_products=True)
    model = nir_nav.convert(graph, dt=DT).with_metadata(scales=scales)
    cores = nir_nav.inspect(model).deployment.core_assignment
    assert [(core.neuron_ranges["n"], core.memory_bytes, core.fan_in) for core in cores] == [
        ([(0, 195)], 196_560, 1000),
        ([(195, 390)], 196_560, 1000),
        ([(390, 400)], 10_080, 1000),
    ]


def test_a_large_convolution_is_split_into_bands_without_unrolling(monkeypatch):
    graph = create_chain(
        create_convolution(np.full((16, 2, 3, 3), 0.25), (128, 128), padding=1),
        create_lif((16, 128, 128)),
        create_convolution(np.full((32, 16, 6, 6), 0.02), (128, 128), stride=2, padding=2),
        create_lif((32, 64, 64), tau=3 * DT),
        inputs=(2, 128, 128),
    )
    program = quantize_model(load_model(graph, DT))
    monkeypatch.delattr(Convolution, "tocsr")
    target = Loihi2Target()
    cores = target.assign_cores(program)
    assert target.check_rules(program) == []
    assert [core.neuron_count for core in cores] == [8192] * 48
    core = cores[33]  # rows 4 to 7 of each channel, which read 12 rows of the first layer
    assert core.neuron_ranges == {"3": [(4096 * c + 256, 4096 * c + 512) for c in range(32)]}
    assert (core.fan_in, core.memory_bytes) == (16 * 12 * 128, 8 * 8192 + 32 * 16 * 6 * 6)


def test_a_kernel_larger_than_a_core_is_split_by_filter():
    """A core stores 85 filters, so splitting 126 filters by pixel alone would take 24 cores."""
    graph = create_chain(
        create_lif((256, 6, 6)),
        create_convolution(np.full((126, 256, 3, 3), 3 / 1024), (6, 6)),
        create_lif((126, 4, 4), tau=3 * DT),
        inputs=(256, 6, 6),
    )
    scales = Scales(input=(1,) * 9216, thresholds={"0": 4096, "2": 4096}, exact_products=True)
    program = quantize_model(load_model(nir_nav.convert(graph, dt=DT).with_metadata(scales=scales)))
    target = Loihi2Target()
    assert target.check_rules(program) == []
    assert sum("2" in core.neuron_ranges for core in target.assign_cores(program)) == 3


def test_inspect_shows_the_cores_of_each_population(tmp_path, capsys):
    graph = create_chain(wide=create_lif(20_000), inputs=20_000)
    show_inspection(nir_nav.inspect(graph, dt=DT, json=tmp_path / "inspection.json"))
    output = " ".join(capsys.readouterr().out.split())
    assert "wide 20,000 chip 0-2 " in output
    assert "8,192 input axons (limit 32,768, inferred)" in output
    report = json.loads((tmp_path / "inspection.json").read_text())
    assert report["target"]["provenance"]["cores"]["status"] == "documented"
    assert report["deployment"]["cores"] == 3
    assert report["deployment"]["core_assignment"][2] == {
        "index": 2,
        "neuron_ranges": {"wide": [[16_384, 20_000]]},
        "neuron_count": 3616,
        "memory_bytes": 3616 * (8 + 3),
        "fan_in": 3616,
        "fan_out": 3616,
    }


@pytest.mark.parametrize("precision", ["fixed", "float"])
def test_verify_reports_the_cores_of_a_fixed_point_program(tmp_path, precision):
    nir_nav.verify(
        create_recurrent_graph(),
        create_noise(100, 4),
        dt=DT,
        target=create_target(neurons_per_core=8),
        backend="native",
        precision=precision,
        report=tmp_path / "report.html",
        json=tmp_path / "report.json",
    )
    cores = json.loads((tmp_path / "report.json").read_text())["core_assignment"]
    expected = [{"hidden": [[0, 8]]}, {"hidden": [[8, 12]]}, {"last": [[0, 5]]}]
    assert [core["neuron_ranges"] for core in cores] == (expected if precision == "fixed" else [])
    assert ("hidden: 8-11" in (tmp_path / "report.html").read_text()) == (precision == "fixed")
