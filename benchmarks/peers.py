"""The same networks in other frameworks. A runner is a function of (steps, batch, inputs)."""

import subprocess
import sys
import tempfile
from pathlib import Path

import nir
import norse.torch as norse
import numpy as np
import snntorch
import torch

from nir_nav.ir.neurons import ZeroResetLIF
from nir_nav.ir.program import INPUT
from nir_nav.kernels.encoding import encode_inputs

CONVOLUTIONAL_NODE_COUNT = 13  # of `cnn_sinabs.nir`, which names them by their index
CONVOLUTIONAL_INPUT_SHAPE = (2, 34, 34)
PLAIN_LAVA_TIMEOUT_S = 900


def _to_tensor(values):
    return torch.tensor(values, dtype=torch.float32)


def _append_direct_inputs(x, inputs, input_size):
    """A layer whose `input_size` exceeds the size of `x` also reads the network's `inputs`."""
    return x if x.shape[-1] == input_size else torch.cat([x, inputs], dim=-1)


def _create_norse_parameters(stack):
    return norse.LIFParameters(_to_tensor(1 / stack.tau_syn), _to_tensor(1 / stack.tau_mem))


def create_norse_runner(stack, is_trainable=False):
    """Use stock `LIFRecurrent`. It has no bias, so the bias is the weight of a constant input."""

    def create_weights(values):
        return torch.nn.Parameter(_to_tensor(values)) if is_trainable else _to_tensor(values)

    parameters = _create_norse_parameters(stack)
    layers = torch.nn.ModuleList(
        norse.LIFRecurrent(
            feed.shape[1] + 1,
            len(feed),
            parameters,
            input_weights=create_weights(np.c_[feed, bias]),
            recurrent_weights=create_weights(feedback),
            autapses=True,
            dt=stack.dt,
        )
        for feed, bias, feedback in stack.layers
    )

    def run_sequence(inputs):
        x = inputs
        for layer in layers:
            x = _append_direct_inputs(x, inputs, layer.input_size - 1)
            x = layer(torch.nn.functional.pad(x, (0, 1), value=1.0))[0]
        return x

    return run_sequence


def create_sparse_norse_runner(stack):
    """Use stock `LIFCell` with torch's sparse matrices."""
    cell = norse.LIFCell(_create_norse_parameters(stack), dt=stack.dt)
    layers = [
        (
            _to_tensor(feed).to_sparse_csr(),
            _to_tensor(bias)[:, None],
            _to_tensor(feedback).to_sparse_csr(),
        )
        for feed, bias, feedback in stack.layers
    ]

    def run_sequence(inputs):
        states = [None] * len(layers)
        spikes = [torch.zeros(len(bias), inputs.shape[1]) for _, bias, _ in layers]
        for x in inputs.transpose(1, 2).contiguous():
            for index, (feed, bias, feedback) in enumerate(layers):
                x, states[index] = cell(feed @ x + bias + feedback @ spikes[index], states[index])
                spikes[index] = x
        return x

    return run_sequence


def create_snntorch_runner(stack):
    current_decay = stack.dt / stack.tau_syn
    voltage_decay = stack.dt / stack.tau_mem
    layers = [[_to_tensor(array * voltage_decay) for array in layer] for layer in stack.layers]
    cells = [
        snntorch.Synaptic(1 - current_decay, 1 - voltage_decay, reset_mechanism="zero")
        for _ in layers
    ]

    def run_sequence(inputs):
        x = inputs
        for (feed, bias, feedback), cell in zip(layers, cells, strict=True):
            x = _append_direct_inputs(x, inputs, feed.shape[1])
            activations = torch.nn.functional.linear(x, feed, bias)
            raster = []
            spikes = current = voltage = torch.zeros_like(activations[0])
            for activation in activations:
                input_sum = torch.addmm(activation, spikes, feedback.T)
                spikes, current, voltage = cell(input_sum, current, voltage)
                raster.append(spikes)
            x = torch.stack(raster)
        return x

    return run_sequence


def create_program_runner(program, create_cell):
    """Use one stock cell per population and one dense matrix per projection.

    program: a lowered float Program. create_cell: returns the step function of a ZeroResetLIF.
    """
    layers = []
    for population in program.populations:
        projections = [
            (projection.source, projection.delay, _to_tensor(projection.weights.T.toarray()))
            for projection in program.projections_by_target[population.name]
        ]
        lif = population.neuron if isinstance(population.neuron, ZeroResetLIF) else None
        layers.append((population.name, lif, _to_tensor(population.drive.levels[-1]), projections))

    def run_sequence(inputs):
        cells = {name: create_cell(lif) for name, lif, _, _ in layers if lif}
        values = {name: torch.zeros(inputs.shape[1], len(bias)) for name, _, bias, _ in layers}
        for x in inputs:
            previous_values = {INPUT: x, **values}
            values = {INPUT: x}
            for name, lif, input_sum, projections in layers:
                for source, delay, weights in projections:
                    source_values = (previous_values if delay else values)[source]
                    input_sum = torch.addmm(input_sum, source_values, weights)
                values[name] = cells[name](input_sum) if lif else input_sum
        return values[program.outputs[0]]

    return run_sequence


def create_norse_lif(lif):
    current_decay = _to_tensor(1 - lif.current_decay_factor)
    voltage_decay = _to_tensor(1 - lif.voltage_decay_factor)
    threshold = _to_tensor(lif.threshold) * voltage_decay  # Norse scales the current by this decay
    parameters = norse.LIFParameters(current_decay, voltage_decay, v_th=threshold)
    return _create_step_function(norse.LIFCell(parameters, dt=1))


def create_snntorch_lif(lif):
    parameters = map(
        _to_tensor, (lif.current_decay_factor, lif.voltage_decay_factor, lif.threshold)
    )
    return snntorch.Synaptic(*parameters, reset_mechanism="zero", init_hidden=True)


def create_convolutional_runner(path, create_cell):
    """path: of `cnn_sinabs.nir`. create_cell: returns the step function of an IF node."""
    nodes = nir.read(path).nodes
    layers = []  # None stands for a cell, which each run creates with a new state
    for node in (nodes[str(index)] for index in range(CONVOLUTIONAL_NODE_COUNT)):
        weight = _to_tensor(getattr(node, "weight", 0.0))
        if isinstance(node, nir.Conv2d):
            layers.append(
                lambda x, weight=weight, node=node: torch.conv2d(
                    x, weight, None, tuple(node.stride), tuple(node.padding)
                )
            )
        elif isinstance(node, nir.Affine):
            layers.append(lambda x, weight=weight: x.flatten(1) @ weight.T)
        elif isinstance(node, nir.SumPool2d):
            layers.append(torch.nn.AvgPool2d(2, divisor_override=1))
        elif isinstance(node, nir.IF):
            layers.append(None)

    def run_sequence(inputs):
        step_functions = [layer or create_cell() for layer in layers]
        for x in inputs.reshape(*inputs.shape[:2], *CONVOLUTIONAL_INPUT_SHAPE):
            for step_function in step_functions:
                x = step_function(x)
        return x

    return run_sequence


def create_norse_if():
    return _create_step_function(norse.IAFCell())


def create_snntorch_if():
    return snntorch.Leaky(1.0, reset_mechanism="zero", init_hidden=True)


def _create_step_function(cell):
    """Return a function that keeps the state of a Norse `cell` between calls."""
    state = None

    def run_step(x):
        nonlocal state
        spikes, state = cell(x, state)
        return spikes

    return run_step


def measure_plain_lava_throughputs(program, inputs):
    """Return the steps per second of `plain_lava.py`: stepping alone, and with the output read."""
    populations = program.spiking_populations
    indices = {INPUT: -1} | {population.name: index for index, population in enumerate(populations)}
    arrays = {"inputs": encode_inputs(program, inputs)[0]}
    arrays["neurons"] = [  # Lava's du, dv and vth
        [4095 - lif.current_decay_factor[0], 4096 - lif.voltage_decay_factor[0], lif.threshold[0]]
        for lif in (population.neuron for population in populations)
    ]
    for index, population in enumerate(populations):
        arrays[f"bias{index}"] = population.drive.levels[-1]
    # The plain build has one connection per matrix: its first slice, which is the coarsest.
    projections = {
        (indices[projection.source], indices[projection.target]): projection
        for projection in reversed(program.projections)
        if projection.source in indices and projection.target in indices
    }
    arrays["connections"] = [
        [*endpoints, projection.exponent] for endpoints, projection in projections.items()
    ]
    for index, projection in enumerate(projections.values()):
        arrays[f"weights{index}"] = projection.weights.tocsr().toarray()
    with tempfile.TemporaryDirectory() as directory:
        network_path = Path(directory, "network.npz")
        np.savez(network_path, **arrays)
        command = [sys.executable, Path(__file__).with_name("plain_lava.py"), network_path]
        output = subprocess.check_output(command, timeout=PLAIN_LAVA_TIMEOUT_S)
    return [len(inputs) / float(seconds) for seconds in output.split()]
