"""Small NIR graphs, and running them on any back end."""

import itertools

import nir
import numpy as np

from nir_nav.api.models import load_model
from nir_nav.backends.protocol import Probes
from nir_nav.deployment.compilation import compile_model
from nir_nav.deployment.execution import create_executable
from nir_nav.frontends.nir.dialects import Dialect

DT = 1e-3


def create_chain(*nodes, inputs, **named_nodes):
    """Return input -> nodes... -> output. A node's name is its keyword, or else its index."""
    members = {
        "input": nir.Input(np.atleast_1d(inputs)),
        **{str(index): node for index, node in enumerate(nodes)},
        **named_nodes,
        "output": nir.Output(np.array([1])),  # a stale shape, as older exporters wrote
    }
    return create_graph(members, list(itertools.pairwise(members)))


def create_graph(nodes, edges):
    return nir.NIRGraph(nodes, edges, type_check=False)


def create_neuron(node_class, shape, **values):
    return node_class(**{key: np.full(shape, value, float) for key, value in values.items()})


def create_lif(shape, **values):
    defaults = {"tau": 4 * DT, "r": 1, "v_leak": 0, "v_threshold": 1, "v_reset": 0}
    return create_neuron(nir.LIF, shape, **defaults | values)


def create_cuba_lif(shape, **values):
    defaults = {
        "tau_syn": 2 * DT,
        "tau_mem": 4 * DT,
        "r": 1,
        "v_leak": 0,
        "v_threshold": 1,
        "w_in": 1,
    }
    return create_neuron(nir.CubaLIF, shape, **defaults | values)


def create_recurrent_graph(seed=0, inputs=4, size=12):
    rng = np.random.default_rng(seed)
    nodes = {
        "input": nir.Input(np.array([inputs])),
        "feed": nir.Affine(rng.normal(0.4, 1, (size, inputs)), rng.normal(0, 0.2, size)),
        "hidden": create_cuba_lif(size),
        "back": nir.Linear(rng.normal(0, 0.5, (size, size))),
        "next": nir.Linear(rng.normal(0.6, 1, (5, size))),
        "last": create_lif(5),
        "output": nir.Output(np.array([5])),
    }
    path = ["input", "feed", "hidden", "next", "last", "output"]
    return create_graph(nodes, [*itertools.pairwise(path), ("hidden", "back"), ("back", "hidden")])


def create_noise(step_count, *shape, seed=0):
    return np.random.default_rng(seed).uniform(-0.5, 2, (step_count, *shape))


def run_backends(model, inputs, backends, precision="fixed", dt=DT):
    """Return, by back end, the Trace with every population's spikes."""
    loaded_model = load_model(
        model,
        dt,
        sample_shape=inputs.shape[1:],
        dialect=Dialect(name="nir"),
        requires_dialect_use=False,
    )
    flat_inputs = inputs.reshape(len(inputs), -1).astype(float)
    program = compile_model(loaded_model, precision, [flat_inputs])
    return {
        name: create_executable(loaded_model, program, name)
        .run_batch([flat_inputs], probes=Probes.SPIKES)
        .traces[0]
        for name in backends
    }


def unpack_rasters(trace):
    return {name: raster.unpack_spikes() for name, raster in trace.spikes.items()}


def assert_same_traces(traces, tolerance=0.0):
    """Assert that all values of `traces` equal the first, in which every population must spike."""
    reference, *other_traces = traces.values()
    expected_spikes = unpack_rasters(reference)
    for name, spikes in expected_spikes.items():
        assert spikes.any(), f"population {name!r} has no spike, so the comparison is vacuous"
    assert reference.output.any()
    for trace in other_traces:
        np.testing.assert_equal(unpack_rasters(trace), expected_spikes)
        np.testing.assert_allclose(trace.output, reference.output, rtol=tolerance, atol=tolerance)


def list_spike_steps(trace):
    return np.flatnonzero(trace.output[:, 0]).tolist()
