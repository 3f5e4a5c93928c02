"""Regression tests for defects that users of other Norse, NIR and Lava tools have reported."""

import h5py
import nir
import norse.torch as snn
import numpy as np
import pytest
import torch
from graphs import (
    DT,
    assert_same_traces,
    create_chain,
    create_cuba_lif,
    create_graph,
    create_lif,
    create_neuron,
    create_noise,
    create_recurrent_graph,
    list_spike_steps,
    run_backends,
    unpack_rasters,
)
from norse_models import MODELS

import nir_nav
from nir_nav.artifact.deployable import Deployable
from nir_nav.artifact.metadata import Metadata
from nir_nav.errors import DataError, ModelError
from nir_nav.ir.scales import Scales

BACKENDS = ("torch", "native", "lava-sim")


def attach_unit_scales(model, threshold, input_size=1):
    """Return `model` with an input scale of 1, and `threshold` in registers for population "n"."""
    return Deployable(
        model, Metadata(dt=1, scales=Scales(input=[1] * input_size, thresholds={"n": threshold}))
    )


def write_edited_graph(path, model, **datasets):
    """Write `model` to `path`, with `datasets` of its node "n" replaced, or removed if None."""
    nir.write(path, model)
    with h5py.File(path, "r+") as file:
        for key, values in datasets.items():
            del file[f"node/nodes/n/{key}"]
            if values is not None:
                file[f"node/nodes/n/{key}"] = values
    return path


@pytest.mark.parametrize("precision", ["fixed", "float"])
def test_parameters_of_shape_scalar_1_and_n_compile_identically(precision, tmp_path):
    models = [create_chain(n=create_lif(shape), inputs=3) for shape in [(3,), (), (1,)]]
    models.append(write_edited_graph(tmp_path / "mixed.nir", models[0], tau=4 * DT, r=np.ones(1)))
    assert_same_traces(
        {
            index: run_backends(model, create_noise(40, 3), ["native"], precision)["native"]
            for index, model in enumerate(models)
        }
    )


def test_a_parameter_of_the_wrong_length_is_rejected_with_the_node_name(tmp_path):
    for model in (
        create_chain(n=create_lif(2), inputs=3),
        write_edited_graph(
            tmp_path / "bad.nir", create_chain(n=create_lif(3), inputs=3), r=np.ones(2)
        ),
    ):
        with pytest.raises(ModelError, match=r"node 'n': \w+ has shape \(2,\)"):
            nir_nav.convert(model, dt=DT)


def test_w_in_scales_the_input():
    inputs = create_noise(40, 2)
    unit_gain_model = create_chain(n=create_cuba_lif(2), inputs=2)
    double_gain_model = create_chain(n=create_cuba_lif(2, w_in=2), inputs=2)
    assert_same_traces(
        run_backends(unit_gain_model, 2 * inputs, ["native"], "float")
        | run_backends(double_gain_model, inputs, ["torch"], "float")
    )


@pytest.mark.parametrize(("reset", "expected_steps"), [(None, [3, 7, 11]), (0.2, [3, 6, 9])])
@pytest.mark.parametrize("precision", ["fixed", "float"])
def test_v_reset_is_read_from_a_file_and_defaults_to_zero(
    reset, expected_steps, precision, tmp_path
):
    model = create_chain(n=create_neuron(nir.IF, 1, r=1, v_threshold=1), inputs=1)
    path = write_edited_graph(tmp_path / "old.nir", model, v_reset=reset and np.array([reset]))
    for trace in run_backends(path, np.full((12, 1), 0.3), BACKENDS, precision, dt=1).values():
        assert list_spike_steps(trace) == expected_steps


@pytest.mark.parametrize("precision", ["fixed", "float"])
def test_an_integrator_that_reaches_its_threshold_exactly_fires_a_step_later(precision):
    for trace in run_backends(
        snn.IAFCell(), np.full((40, 1), 0.0625), BACKENDS, precision, dt=None
    ).values():
        assert list_spike_steps(trace) == [16, 33]


def test_batch_norm_is_folded_into_the_weights():
    module = MODELS["batch_norm_1d"][0]().eval()
    [projection] = nir_nav.convert(module).program.projections
    with torch.no_grad():
        folded = (module[1](module[0](torch.eye(5))) - module[1](module[0](torch.zeros(1, 5)))).T
    np.testing.assert_allclose(projection.weights.toarray(), 0.1 * folded, atol=1e-6)


def test_nested_and_flat_recurrent_graphs_agree(tmp_path):
    flat_graph = create_recurrent_graph()
    ports = {"in": nir.Input(np.array([12])), "out": nir.Output(np.array([12]))}
    subgraph = create_graph(
        ports | {name: flat_graph.nodes[name] for name in ("hidden", "back")},
        [("in", "hidden"), ("hidden", "back"), ("back", "hidden"), ("hidden", "out")],
    )
    members = {name: flat_graph.nodes[name] for name in ("feed", "hidden", "next", "last")}
    nir.write(tmp_path / "nested.nir", create_chain(inputs=4, **members | {"hidden": subgraph}))
    expected = unpack_rasters(run_backends(flat_graph, create_noise(60, 4), ["native"])["native"])
    assert expected["last"].any()
    for trace in run_backends(tmp_path / "nested.nir", create_noise(60, 4), BACKENDS).values():
        np.testing.assert_equal(
            unpack_rasters(trace), {"hidden.hidden": expected["hidden"], "last": expected["last"]}
        )


@pytest.mark.parametrize("dt", [0.001, 0.005])
def test_the_first_spike_time_is_independent_of_dt(dt):
    model = create_chain(n=create_lif(1, tau=0.1), inputs=1)
    first_spike_step = list_spike_steps(
        run_backends(model, np.full((round(0.2 / dt), 1), 2.0), ["native"], dt=dt)["native"]
    )[0]
    assert (first_spike_step + 1) * dt == pytest.approx(0.1 * np.log(2), abs=dt)


@pytest.mark.parametrize(("tau_syn", "du"), [(1, 4095), (4096, 0)])
def test_the_extreme_current_decays_agree_on_every_back_end(tau_syn, du):
    model = attach_unit_scales(
        create_chain(
            n=create_cuba_lif(1, tau_syn=tau_syn, tau_mem=4, w_in=tau_syn, r=4, v_threshold=100),
            inputs=1,
        ),
        100,
    )
    assert f"du {du}," in nir_nav.inspect(model).deployment.populations[0].number_format
    assert_same_traces(run_backends(model, np.rint(create_noise(60, 1) * 40), BACKENDS))


def test_a_neuron_fires_only_strictly_above_its_threshold():
    model = attach_unit_scales(
        create_chain(n=create_neuron(nir.IF, 2, r=1, v_threshold=100), inputs=2), 100, input_size=2
    )
    for trace in run_backends(model, np.array([[100, 101], [0, 0]]), BACKENDS).values():
        assert trace.output.tolist() == [[0, 1], [0, 0]]


def test_a_bias_as_large_as_4095_shifted_by_5_does_not_wrap():
    bias = nir.Affine(np.zeros((1, 1)), np.array([(4095 << 5) / 64]))  # in units of synaptic input
    model = attach_unit_scales(
        create_chain(bias, n=create_neuron(nir.IF, 1, r=1, v_threshold=10_000), inputs=1), 10_000
    )
    for trace in run_backends(model, np.zeros((12, 1)), BACKENDS).values():
        assert list_spike_steps(trace) == [4, 9]


def test_all_zero_weights_give_zero_output():
    model = create_chain(nir.Linear(np.zeros((2, 2))), create_lif(2), inputs=2)
    for trace in run_backends(model, create_noise(10, 2), BACKENDS).values():
        np.testing.assert_array_equal(trace.output, np.zeros((10, 2)))


def test_graded_input_keeps_its_sign_and_magnitude():
    inputs = np.array([[5.0], [100], [0], [-20]])
    for trace in run_backends(
        create_chain(nir.Linear(np.array([[3.0]])), inputs=1), inputs, BACKENDS
    ).values():
        np.testing.assert_array_equal(trace.output, 3 * inputs)


def test_input_of_the_wrong_shape_fails_before_the_run(monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    with pytest.raises(DataError, match=r"shape \(4, 30\) but the graph takes \(steps, 4\)"):
        nir_nav.run(create_recurrent_graph(), create_noise(4, 30), dt=DT, backend="lava-sim")


def test_an_asymmetric_kernel_is_not_transposed():
    kernel = np.array([[[[0.0, 1], [0, 0]]]])
    model = create_chain(nir.Conv2d((3, 3), kernel, 1, 0, 1, 1, np.zeros(1)), inputs=(1, 3, 3))
    for trace in run_backends(model, np.arange(9.0).reshape(1, 1, 3, 3), BACKENDS).values():
        assert trace.output.tolist() == [[1, 2, 4, 5]]


def test_an_asymmetric_recurrent_matrix_is_not_transposed():
    model = create_chain(n=create_neuron(nir.IF, 3, r=1, v_threshold=1), inputs=3)
    model.nodes["shift"] = nir.Linear(2 * np.eye(3, k=-1))
    model.edges += [("n", "shift"), ("shift", "n")]
    for trace in run_backends(model, np.diag([2.0, 0, 0]), BACKENDS, dt=1).values():
        np.testing.assert_array_equal(trace.output, np.eye(3))
