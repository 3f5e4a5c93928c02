import subprocess
import sys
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
    unpack_rasters,
)

import nir_nav
from nir_nav.api.models import load_model
from nir_nav.backends.protocol import Probes
from nir_nav.deployment.compilation import compile_model, quantize_model
from nir_nav.deployment.execution import create_executable
from nir_nav.frontends.nir.nodes import create_lif_node
from nir_nav.ir.firing import FiringRule
from nir_nav.ir.scales import Scales
from nir_nav.targets.loihi2.layout import create_netlist
from nir_nav.targets.loihi2.netlist import HOST

SUPPORT_DIRECTORY = Path(__file__).parents[2] / "support"


@pytest.mark.parametrize("backend", ["lava-sim", "torch", "native"])
def test_a_batch_gives_the_same_traces_as_separate_runs(backend):
    batch = [create_noise(length, 4, seed=length) for length in (30, 70, 45, 31, 50)]
    model = load_model(create_recurrent_graph(), DT)
    program = compile_model(model, "fixed", batch)
    result = create_executable(model, program, backend).run_batch(batch, probes=Probes.SPIKES)
    reference = create_executable(model, program, "native")
    for inputs, trace in zip(batch, result.traces, strict=True):
        [expected] = reference.run_batch([inputs], probes=Probes.SPIKES).traces
        assert_same_traces({"separate": expected, "batched": trace})


def create_stateful_graph():
    """It has biases, delay buffers, and a connection and neurons that run on the host."""
    rng = np.random.default_rng(0)
    rule = FiringRule(reset_mode="subtract", max_spike_count=3, refractory_step_count=2)
    model = create_recurrent_graph()
    model.nodes |= {
        "delay": nir.Delay(np.full(12, 3 * DT)),
        "long_delay": nir.Delay(np.full(12, 70 * DT)),
        "weights": nir.Affine(rng.normal(0.5, 1, (6, 12)), np.full(6, 0.3)),
        "host": create_lif_node("host", rule, v_threshold=np.ones(6), voltage_decay_factor=0.9),
        "readout": create_neuron(nir.LI, 6, tau=5 * DT, r=1, v_leak=0.2),
        "second": nir.Output(np.array([6])),
    }
    model.edges += [("hidden", "delay"), ("hidden", "long_delay"), ("long_delay", "weights")]
    model.edges += [("delay", "weights"), ("weights", "host"), ("host", "readout")]
    model.edges += [("readout", "second")]
    return model


def create_convolutional_graph():
    rng = np.random.default_rng(0)
    conv = nir.Conv2d(None, rng.normal(1, 1, (2, 1, 2, 2)), 1, 0, 1, 1, np.full(2, 0.2))
    return create_chain(conv, create_lif((2, 3, 3)), inputs=(1, 4, 4))


@pytest.mark.parametrize(
    ("create_model", "precision", "is_stock"),
    [
        (create_stateful_graph, "fixed", False),
        (create_stateful_graph, "float", False),
        (create_stateful_graph, "fixed", True),
        (create_convolutional_graph, "fixed", False),
        (lambda: "spike-imu", "fixed", False),
    ],
)
def test_one_runtime_resets_all_state_between_rounds(
    create_model, precision, is_stock, monkeypatch
):
    monkeypatch.setenv("NIRNAV_LAVA_STOCK", str(int(is_stock)))
    monkeypatch.setattr("nir_nav.backends.lava.backend.MAX_COPY_COUNT", 2)
    commands = []
    start_process = subprocess.Popen
    monkeypatch.setattr(
        "subprocess.Popen",
        lambda command, **options: commands.append(command) or start_process(command, **options),
    )
    graph = create_model()
    model = load_model(graph, None if isinstance(graph, str) else DT)
    size = model.float_program.input_size
    batch = [create_noise(length, size, seed=length) for length in (20, 75, 1, 31, 25)]
    program = compile_model(model, precision, batch)
    probes = Probes.SPIKES | Probes.VOLTAGES
    expected, actual = (
        create_executable(model, program, name).run_batch(batch, probes=probes).traces
        for name in ("native", "lava-sim")
    )
    assert len(commands) == 1
    assert all(raster.count_spikes() for raster in expected[3].spikes.values())
    tolerance = 1e-9 if precision == "float" else 0
    for reference, trace in zip(expected, actual, strict=True):
        np.testing.assert_equal(unpack_rasters(trace), unpack_rasters(reference))
        np.testing.assert_allclose(trace.output, reference.output, tolerance, tolerance)
        for name, waveform in reference.voltages.items():
            np.testing.assert_allclose(trace.voltages[name][:], waveform[:], tolerance, tolerance)


def test_large_sparse_and_delayed_connections_are_exact():
    rng = np.random.default_rng(0)
    weights = [rng.normal(3, 3, (600, 600)) * (rng.random((600, 600)) < 0.005) for _ in range(2)]
    model = create_chain(
        a=create_lif(600, r=3), w=nir.Linear(weights[0]), b=create_lif(600, tau=3 * DT), inputs=600
    )
    model.nodes |= {
        "delay": nir.Delay(np.full(600, 2 * DT)),
        "delayed_weights": nir.Linear(weights[1]),
    }
    model.edges += [("a", "delay"), ("delay", "delayed_weights"), ("delayed_weights", "b")]
    assert_same_traces(run_backends(model, create_noise(15, 600), ["torch", "native", "lava-sim"]))


def test_matrices_of_different_magnitudes_share_two_connections():
    rng = np.random.default_rng(0)
    layers = {"a": create_lif(20, r=3)}
    for k, weight_std in enumerate((0.3, 0.7, 1.5)):
        layers |= {
            f"w{k}": nir.Linear(rng.normal(weight_std / 2, weight_std, (20, 20))),
            f"n{k}": create_lif(20),
        }
    model = create_chain(**layers, inputs=20)
    inputs = create_noise(40, 20)
    scales = Scales(input=(256,) * 20, thresholds=dict.fromkeys(("a", "n0", "n1", "n2"), 1024))
    deployable = nir_nav.convert(model, dt=DT).with_metadata(scales=scales)
    program = quantize_model(load_model(deployable))
    spike_exponents = {
        projection.exponent
        for projection in program.projections
        if program.is_spiking(projection.source)
    }
    assert len(spike_exponents) > 2
    assert sum(connection.source != HOST for connection in create_netlist(program).connections) == 2
    assert_same_traces(run_backends(deployable, inputs, ["native", "lava-sim"], dt=None))


@pytest.mark.parametrize(
    "preamble",
    [
        "pass",
        "import nir_nav",
        "import tqdm; list(tqdm.trange(1, file=open('progress.txt', 'w')))",
        "import multiprocessing; multiprocessing.set_start_method('spawn')",
    ],
)
def test_the_network_is_a_process_in_a_user_s_own_lava_program(preamble, tmp_path):
    model = create_recurrent_graph()
    model.nodes |= {
        "readout": create_neuron(nir.LI, 12, tau=5 * DT, r=-1, v_leak=0.2),
        "second": nir.Output(np.array([12])),
    }
    model.edges += [("feed", "readout"), ("readout", "second")]
    nir_nav.convert(model, tmp_path / "model.nir", dt=DT, calibrate=create_noise(40, 4))
    np.save(tmp_path / "input.npy", create_noise(40, 4))
    program = f"{preamble}\n{(SUPPORT_DIRECTORY / 'own_lava_program.py').read_text()}"
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, result.stderr) == (0, "")
    expected = nir_nav.run(tmp_path / "model.nir", create_noise(40, 4))
    assert expected[:, :5].any()
    np.testing.assert_array_equal(np.load(tmp_path / "output.npy"), expected)


def test_wide_graded_input_is_dense_unless_only_simulated():
    from nir_nav.backends.lava.network import MAX_DENSE_GRADED_ROWS, ProcessNetwork
    from nir_nav.backends.lava.processes.host import create_host_process

    size = MAX_DENSE_GRADED_ROWS + 1
    graph = create_chain(nir.Linear(create_noise(size, 2)), create_lif(size), inputs=2)
    netlist = create_netlist(quantize_model(load_model(graph, DT), [create_noise(9, 2)]))

    def list_process_types(**options):
        host = create_host_process({}, netlist.host_port_sizes, np.int32, print)
        network = ProcessNetwork(netlist, host, **options)
        return {type(process).__name__ for process in network.processes}

    assert list_process_types() == {"LIF", "Dense"}
    assert list_process_types(is_simulated=True) == {"LIF", "Sparse"}
