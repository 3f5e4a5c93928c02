"""NIR's equations by forward Euler, one node at a time. It shares no code with nirnav."""

import itertools
from dataclasses import dataclass, field

import nir
import numpy as np


@dataclass
class NodeState:
    """input_history: a Delay node's inputs, most recent first."""

    current: np.ndarray | float = 0.0
    voltage: np.ndarray | float = 0.0
    input_history: list = field(default_factory=list)


def simulate_graph(nodes, edges, delayed_edges, inputs, dt):
    """Return every node's output (steps, *shape).

    nodes: in topological order of the undelayed edges. inputs: by Input node.
    delayed_edges: those that carry the previous step's value.
    """
    step_count = len(next(iter(inputs.values())))
    outputs = {name: [] for name in nodes}
    states = {name: NodeState() for name in nodes}
    for step in range(step_count):
        for name, node in nodes.items():
            if isinstance(node, nir.Input):
                outputs[name].append(inputs[name][step])
                continue
            x = np.zeros(node.metadata["input_shape"])
            for source in (source for source, target in edges if target == name):
                source_step = step - ((source, name) in delayed_edges)
                x = x + (outputs[source][source_step] if source_step >= 0 else 0)
            outputs[name].append(step_node(node, x, states[name], dt))
    return {name: np.array(values) for name, values in outputs.items()}


def step_node(node, x, state, dt):
    if isinstance(node, nir.Affine | nir.Linear):
        return node.weight @ x + getattr(node, "bias", 0)
    if isinstance(node, nir.Conv1d | nir.Conv2d):
        y = _apply_kernel(x, node.weight, node.stride, node.padding, node.dilation, node.groups)
        return (y.T + node.bias).T
    if isinstance(node, nir.SumPool2d | nir.AvgPool2d):
        kernel = np.ones((len(x), 1, *node.kernel_size))
        y = _apply_kernel(x, kernel, node.stride, node.padding, 1, len(x))
        return y / (kernel[0].size if isinstance(node, nir.AvgPool2d) else 1)
    if isinstance(node, nir.Delay):
        state.input_history.insert(0, x)
        lags = np.round(node.delay / dt).astype(int)
        history = state.input_history[: lags.max() + 1]
        return sum(values * (lags == lag) for lag, values in enumerate(history))
    stateless_functions = {
        nir.Scale: lambda: node.scale * x,
        nir.Flatten: x.ravel,
        nir.Output: lambda: x,
        nir.Threshold: lambda: 1.0 * (x > node.threshold),
    }
    if type(node) in stateless_functions:
        return stateless_functions[type(node)]()
    return _step_neurons(node, x, state, dt)


def _step_neurons(node, x, state, dt):
    if hasattr(node, "tau_syn"):
        state.current = state.current + dt / node.tau_syn * (node.w_in * x - state.current)
        x = state.current
    if isinstance(node, nir.I | nir.IF):
        voltage = state.voltage + dt * node.r * x
    else:
        tau = node.tau_mem if hasattr(node, "tau_mem") else node.tau
        voltage = state.voltage + dt / tau * (node.v_leak - state.voltage + node.r * x)
    if not hasattr(node, "v_threshold"):
        state.voltage = voltage
        return voltage
    state.voltage = np.where(voltage > node.v_threshold, node.v_reset, voltage)
    return 1.0 * (voltage > node.v_threshold)


def _apply_kernel(x, weight, stride, padding, dilation, group_count):
    stride, padding, dilation = (
        np.broadcast_to(parameter, x.ndim - 1) for parameter in (stride, padding, dilation)
    )
    x = np.pad(x, [(0, 0), *((size, size) for size in padding)])
    receptive_field = dilation * (np.array(weight.shape[2:]) - 1) + 1
    y = np.zeros((len(weight), *((np.array(x.shape[1:]) - receptive_field) // stride + 1)))
    for channel, *indices in itertools.product(*map(range, y.shape)):
        group = np.split(x, group_count)[channel * group_count // len(weight)]
        patch = tuple(
            slice(start, start + extent, spacing)
            for start, extent, spacing in zip(
                indices * stride, receptive_field, dilation, strict=True
            )
        )
        y[(channel, *indices)] = np.sum(group[(slice(None), *patch)] * weight[channel])
    return y
