"""The benchmarked networks, as plain arrays from which each framework builds its own model."""

from dataclasses import dataclass, replace

import nir
import numpy as np

import nir_nav
from nir_nav.api.models import get_navigator, load_model
from nir_nav.backends.protocol import Probes
from nir_nav.backends.registry import create_backend

INPUT_STEP_COUNT = 2000
INPUT_SIZE = 6  # of the random networks
BISECTION_COUNT = 7  # of the search for a layer's bias


@dataclass(frozen=True)
class LayerStack:
    """Recurrent LIF layers in Norse's units, each (feed, bias, feedback). inputs: (steps, n).

    model_name: the zoo model that nirnav runs instead, including its readout.
    """

    name: str
    layers: list
    inputs: np.ndarray
    dt: float = 0.02
    tau_syn: float = 0.04
    tau_mem: float = 0.1
    is_sparse: bool = False
    model_name: str | None = None

    def create_model(self):
        if self.model_name:
            return load_model(self.model_name)
        nodes = {"input": nir.Input(np.array(self.inputs.shape[1:]))}
        edges = []
        source = "input"
        lif_parameters = (self.tau_syn, self.tau_mem, 1, 0, 1, 0, self.tau_syn / self.dt)
        for index, (feed, bias, feedback) in enumerate(self.layers):
            nodes[f"feed{index}"] = nir.Affine(feed, bias)
            nodes[f"back{index}"] = nir.Linear(feedback)
            nodes[f"lif{index}"] = nir.CubaLIF(
                *(np.full(len(bias), value, float) for value in lif_parameters)
            )
            edges += [
                (source, f"feed{index}"),
                (f"feed{index}", f"lif{index}"),
                (f"lif{index}", f"back{index}"),
                (f"back{index}", f"lif{index}"),
            ]
            source = f"lif{index}"
        _, last_bias, _ = self.layers[-1]
        nodes["decode"] = nir.Linear(np.resize([1.0, -1, 0.5], (2, len(last_bias))))
        nodes["output"] = nir.Output(np.array([2]))
        graph = nir.NIRGraph(nodes, [*edges, (source, "decode"), ("decode", "output")])
        return load_model(graph, self.dt)


def measure_activity(program, inputs):
    executable = create_backend("native").compile_program(program)
    return executable.run_batch([inputs], probes=Probes.STATISTICS).activity


def measure_firing_rate(program, inputs):
    return 1 - measure_activity(program, inputs).sparsity


def create_random_stack(size, firing_rate, density=1.0):
    """Return three layers with random weights, each biased to fire at about `firing_rate`."""
    rng = np.random.default_rng(size)

    def draw_weights(column_count, gain, density=density):
        weights = rng.normal(0, gain / np.sqrt(column_count * density), (size, column_count))
        return weights * (rng.random(weights.shape) < density)

    is_sparse = density < 1
    inputs = rng.normal(size=(INPUT_STEP_COUNT, INPUT_SIZE))
    stack = LayerStack(f"3 x {size}" + " sparse" * is_sparse, [], inputs, is_sparse=is_sparse)
    for index in range(3):
        feed = draw_weights(size, 2.5) if index else draw_weights(INPUT_SIZE, 1.0, density=1.0)
        feedback = draw_weights(size, 1.0)
        min_bias = -3.0
        max_bias = 3.0
        for _ in range(BISECTION_COUNT):
            bias = (min_bias + max_bias) / 2
            trial = replace(stack, layers=[*stack.layers, (feed, np.full(size, bias), feedback)])
            activity = measure_activity(trial.create_model().float_program, inputs[:100])
            if activity.event_rates[f"lif{index}"].mean() < firing_rate:
                min_bias = bias
            else:
                max_bias = bias
        stack = trial
    return stack


def simulate_recording(model_name, duration_s):
    """Return a recording at 100 Hz with the sensors that the zoo model needs."""
    if model_name == "l2mu-rover":
        return nir_nav.simulate_rover(duration_s, rate=100)
    return nir_nav.simulate_walker(duration_s)


def simulate_features(model_name):
    navigator = get_navigator(load_model(model_name))
    recording = simulate_recording(model_name, INPUT_STEP_COUNT / navigator.front_end.rate)
    return navigator.compute_frames(recording)[0].features[:]


def load_lif_walk_stack():
    model = load_model("lif-walk")
    nodes = model.deployable.graph.nodes
    layers = []
    for index in range(len(model.float_program.spiking_populations)):
        feed = nodes[f"layers.{index}.feed"]
        direct = nodes.get(f"layers.{index}.direct")
        weight = np.hstack([feed.weight, direct.weight]) if direct else feed.weight
        layers.append((weight, feed.bias, nodes[f"layers.{index}.feedback"].weight))
    cell = nodes["layers.0.lif"]
    return LayerStack(
        "lif-walk",
        layers,
        simulate_features("lif-walk"),
        dt=0.02,
        tau_syn=cell.tau_syn[0],
        tau_mem=cell.tau_mem[0],
        model_name="lif-walk",
    )
