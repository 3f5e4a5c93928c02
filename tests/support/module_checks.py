"""Comparing a converted module with the module itself, called as its author would call it."""

import numpy as np
import torch

import nir_nav
from nir_nav.frontends.torch import exporter


def shorten_delay_check(monkeypatch):
    """The export's search for long delays takes most of the time of a small looping module."""
    monkeypatch.setattr(exporter, "MAX_CHECK_STEP_COUNT", 24)


def to_batch(inputs):
    """Return (steps, 1, ...) in float32."""
    return torch.tensor(inputs, dtype=torch.float32)[:, None]


def call_per_step(module, inputs):
    """Return (steps, outputs) of a module that takes one step and its state."""
    state = None
    outputs = []
    for x in to_batch(inputs):
        output, state = module(x, state)
        outputs.append(output.detach().flatten())
    return torch.stack(outputs).numpy()


def record_graph(deployable, inputs):
    return nir_nav.run(
        deployable, inputs, backend="native", precision="float", record="spikes,voltages"
    )


def run_graph(deployable, inputs):
    """Return the float graph's output in every step, before any read-out."""
    return record_graph(deployable, inputs).outputs[0]


def assert_graph_output(module, inputs, expected):
    """Assert that the float graph outputs `expected`, and return the Deployable."""
    deployable = nir_nav.convert(module, input_shape=inputs.shape[1:])
    expected = np.reshape(torch.as_tensor(expected).detach().numpy(), (len(inputs), -1))
    assert np.ptp(expected), "the output is constant, so the comparison is vacuous"
    np.testing.assert_allclose(run_graph(deployable, inputs), expected, atol=1e-4, rtol=1e-4)
    return deployable


def assert_verified(module, inputs, **options):
    """Assert that `verify` passes, with its source link checked against the module."""
    result = nir_nav.verify(module, inputs, **options)
    assert result.passed, result.failures
    assert {link.name: link.status for link in result.links}["source"] == "passed"
    return result
