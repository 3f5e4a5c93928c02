"""NIRNAV_RANDOM_GRAPHS sets how many graphs are drawn."""

import os

import numpy as np
import pytest
from graphs import DT, assert_same_traces, run_backends, unpack_rasters
from random_graphs import RandomGraph, merge_graphs

from nir_nav.artifact.deployable import Deployable
from nir_nav.artifact.metadata import Metadata

BACKENDS = ("torch", "native", "lava-sim")
GRAPHS_PER_RUNTIME = 4  # a Lava runtime takes longer to start than to run
FIRST_SEEDS = range(0, int(os.environ.get("NIRNAV_RANDOM_GRAPHS", 36)), GRAPHS_PER_RUNTIME)


def draw_model(first_seed):
    """Return a model, its input, and the output and spikes that Euler's method gives."""
    graphs = [RandomGraph(first_seed + offset) for offset in range(GRAPHS_PER_RUNTIME)]
    graph, delayed_edges, inputs, output, spikes = merge_graphs(graphs)
    return Deployable(graph, Metadata(dt=DT, delayed_edges=delayed_edges)), inputs, output, spikes


@pytest.mark.parametrize("first_seed", FIRST_SEEDS)
def test_fixed_point_is_identical_on_every_back_end(first_seed):
    model, inputs, _, spikes = draw_model(first_seed)
    traces = run_backends(model, inputs, BACKENDS)
    assert_same_traces(traces)
    assert traces["native"].spikes.keys() == spikes.keys()


@pytest.mark.parametrize("first_seed", FIRST_SEEDS)
def test_floating_point_is_forward_euler_on_every_back_end(first_seed):
    model, inputs, output, spikes = draw_model(first_seed)
    for name, trace in run_backends(model, inputs, BACKENDS, "float").items():
        np.testing.assert_equal(unpack_rasters(trace), spikes, err_msg=name)
        np.testing.assert_allclose(trace.output, output, rtol=1e-9, atol=1e-9, err_msg=name)


# Version 1 gives the input fractional weights. Integer ones share 16 bits with the input.
@pytest.mark.parametrize(("version", "max_missed_fraction"), [(1, 0.02), (2, 0.035)])
def test_fixed_point_misses_few_floating_point_spikes(version, max_missed_fraction):
    missed_spike_count = 0
    spike_count = 0
    for first_seed in range(0, 60, GRAPHS_PER_RUNTIME):
        model, inputs, _, spikes = draw_model(first_seed)
        model = model.with_metadata(version=version)
        quantized_spikes = unpack_rasters(run_backends(model, inputs, ["native"])["native"])
        missed_spike_count += sum(np.sum(quantized_spikes[name] < spikes[name]) for name in spikes)
        spike_count += sum(np.sum(raster) for raster in spikes.values())
    assert missed_spike_count / spike_count < max_missed_fraction
