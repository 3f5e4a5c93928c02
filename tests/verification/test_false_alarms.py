"""Every correct conversion passes the default limits. `test_zoo.py` covers the zoo's models."""

import os

import pytest
from graphs import DT, create_noise
from norse_models import MODELS
from random_graphs import RandomGraph, merge_graphs

import nir_nav
from nir_nav.artifact.deployable import Deployable
from nir_nav.artifact.metadata import Metadata

GRAPH_COUNT = max(200, int(os.environ.get("NIRNAV_RANDOM_GRAPHS", 0)))
BATCH_SIZE = 20


@pytest.mark.parametrize("first_seed", range(0, GRAPH_COUNT, BATCH_SIZE))
def test_random_graphs_pass_every_link(first_seed):
    """The expected output is an independent simulator's. Lava runs each batch's first graph."""
    failures = {}
    for seed in range(first_seed, first_seed + BATCH_SIZE):
        graph, delayed_edges, inputs, expected, _ = merge_graphs([RandomGraph(seed)])
        model = Deployable(graph, Metadata(dt=DT, delayed_edges=delayed_edges))
        backend = "lava-sim" if seed == first_seed else "native"
        result = nir_nav.verify(model, inputs, expected=expected, backend=backend)
        if any(link.status != "passed" for link in result.links):
            failures[seed] = result.verdict
    assert failures == {}


@pytest.mark.parametrize("name", MODELS)
def test_norse_modules_pass_every_link(name):
    build_module, input_shape = MODELS[name]
    result = nir_nav.verify(build_module(), create_noise(200, *input_shape), backend="native")
    assert [link.status for link in result.links] == ["passed"] * 4, result.verdict
