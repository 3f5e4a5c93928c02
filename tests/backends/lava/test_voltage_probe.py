"""`Probes.VOLTAGES` on Lava gives the voltages that `native` computes."""

from pathlib import Path

import nir
import numpy as np
import pytest
from graphs import DT, create_neuron, create_noise, create_recurrent_graph
from norse_models import MODELS
from numpy.testing import assert_allclose, assert_array_equal

import nir_nav
from nir_nav.api.models import load_model
from nir_nav.backends.lava import exchange
from nir_nav.backends.protocol import Probes
from nir_nav.backends.registry import create_backend
from nir_nav.deployment.compilation import compile_model
from nir_nav.ir.gates import Gate

MOCK_DIRECTORY = Path(__file__).parents[2] / "support" / "mock_extension"
TOLERANCES = {"fixed": 0.0, "float": 1e-9}


def compile_recurrent_graph(precision, batch):
    """In fixed point, `hidden` is split over two blocks. `readout` is graded."""
    graph = create_recurrent_graph()
    graph.nodes["hidden"].tau_mem[::3] *= 2
    graph.nodes |= {
        "readout": create_neuron(nir.LI, 5, tau=4 * DT, r=-1, v_leak=0.2),
        "second": nir.Output(np.array([5])),
    }
    graph.edges += [("last", "readout"), ("readout", "second")]
    return compile_model(load_model(graph, DT), precision, batch)


def record_traces(program, batch, backend, probes=Probes.VOLTAGES):
    return create_backend(backend).compile_program(program).run_batch(batch, probes=probes).traces


def assert_voltages_equal_native(program, batch, backend="lava-sim", tolerance=0.0):
    expected_traces = record_traces(program, batch, "native", Probes.VOLTAGES | Probes.SPIKES)
    traces = record_traces(program, batch, backend)
    for inputs, expected, trace in zip(batch, expected_traces, traces, strict=True):
        assert any(raster.count_spikes() for raster in expected.spikes.values())
        assert trace.voltages.keys() == expected.voltages.keys() >= expected.spikes.keys()
        for name, waveform in expected.voltages.items():
            assert len(trace.voltages[name]) == len(inputs) and waveform[:].any()
            assert_allclose(trace.voltages[name][:], waveform[:], rtol=0, atol=tolerance)


@pytest.mark.parametrize("is_stock", [False, True], ids=["patched", "stock"])
@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_batch_read_in_several_chunks_equals_native(precision, is_stock, monkeypatch):
    monkeypatch.setenv("NIRNAV_LAVA_STOCK", str(int(is_stock)))
    monkeypatch.setattr(exchange, "CHUNK_VALUE_COUNT", 200)
    batch = [create_noise(length, 4, seed=length) for length in (30, 41, 25, 33, 37)]
    program = compile_recurrent_graph(precision, batch)
    assert_voltages_equal_native(program, batch, tolerance=TOLERANCES[precision])


@pytest.mark.parametrize("name", ["conv2d_with_pooling", "subtractive_reset"])
def test_reordered_neurons_and_subtractive_resets_equal_native(name):
    create_module, shape = MODELS[name]
    batch = [create_noise(40, *shape, seed=seed).reshape(40, -1) for seed in range(3)]
    model = load_model(nir_nav.convert(create_module(), input_shape=shape))
    assert_voltages_equal_native(compile_model(model, "fixed", batch), batch)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_gated_cells_equal_native(precision):
    program = compile_model(load_model("spike-imu"), precision)
    assert any(isinstance(p.neuron, Gate) for p in program.spiking_populations)
    batch = [create_noise(25, program.input_size, seed=seed) for seed in range(3)]
    assert_voltages_equal_native(program, batch, tolerance=TOLERANCES[precision])


def test_a_mock_chip_s_registers_equal_native(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(MOCK_DIRECTORY))
    batch = [create_noise(25, 4)]
    program = compile_model(load_model(create_recurrent_graph(), DT), "fixed", batch)
    assert_voltages_equal_native(program, batch, "loihi2")


def test_the_voltages_come_from_lava_s_processes(monkeypatch):
    """A decay that is changed only in the netlist changes the record from the second step on."""
    batch = [create_noise(25, 4) + 1]
    program = compile_recurrent_graph("fixed", batch)
    create_netlist = exchange.create_netlist

    def create_leakier_netlist(program):
        netlist = create_netlist(program)
        for site in netlist.get_sites("hidden"):
            netlist.blocks[site.block].lif_parameters["dv"] += 200
        return netlist

    monkeypatch.setattr(exchange, "create_netlist", create_leakier_netlist)
    expected, actual = (
        record_traces(program, batch, name)[0].voltages["hidden"][:]
        for name in ("native", "lava-sim")
    )
    assert_array_equal(actual[0], expected[0])
    assert (actual[1] != expected[1]).any()


def test_a_run_without_the_probe_has_no_voltages():
    batch = [create_noise(10, 4)]
    program = compile_recurrent_graph("fixed", batch)
    assert record_traces(program, batch, "lava-sim", Probes.SPIKES)[0].voltages == {}
