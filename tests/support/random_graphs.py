"""Seeded random graphs of every NIR node, with skips, cycles, fan-in and several ports."""

import euler
import nir
import numpy as np
from graphs import DT, create_graph

STEP_COUNT = 40
MAX_ATTEMPT_COUNT = 100
SPIKING_KINDS = ("CubaLIF", "LIF", "IF", "Threshold")
NEURON_KINDS = (*SPIKING_KINDS, "CubaLIF", "LIF", "CubaLI", "LI", "I")


class RandomGraph:
    """Redrawn until every spiking population's firing rate is between 0.02 and 0.9."""

    def __init__(self, seed):
        self.prefix = f"g{seed:04}_"
        for attempt in range(MAX_ATTEMPT_COUNT):
            self.rng = np.random.default_rng([seed, attempt])
            self.nodes = {}
            self.edges = []
            self.delayed_edges = set()
            self.shapes = {}
            self.inputs = {}
            self._build_graph()
            self.outputs = euler.simulate_graph(
                self.nodes, self.edges, self.delayed_edges, self.inputs, DT
            )
            self.spiking_names = [name for name in self.nodes if self._is_spiking(name)]
            firing_rates = [self.outputs[name].mean() for name in self.spiking_names]
            if firing_rates and all(0.02 < rate < 0.9 for rate in firing_rates):
                return
        raise AssertionError(
            f"seed {seed} gave no graph with all firing rates in (0.02, 0.9) in "
            f"{MAX_ATTEMPT_COUNT} attempts; use another seed"
        )

    def _is_spiking(self, name):
        return type(self.nodes[name]).__name__ in SPIKING_KINDS

    def _build_graph(self):
        rng = self.rng
        input_branches = [self._add_input_branch() for _ in range(rng.integers(1, 3))]
        populations = []
        for _ in range(rng.integers(1, 4)):
            size = int(rng.integers(2, 14))
            sources = [populations[-1]] if populations else list(input_branches)
            if populations and rng.random() < 0.5:  # a skip connection
                sources.append(rng.choice(input_branches + populations[:-1]))
            projections = [self._add_projection(source, size) for source in sources]
            populations.append(self._add_neurons((size,), projections))
        for index, source in enumerate(populations):
            if self._is_spiking(source) and rng.random() < 0.6:
                target = populations[rng.integers(0, index + 1)]
                feedback = self._add_weights(source, self.shapes[target][0], 0.0, is_delayed=True)
                self.edges.append((feedback, target))
        for source in [
            populations[-1],
            *populations[: rng.integers(0, 2) * (len(populations) > 1)],
        ]:
            readout = self._add_projection(source, 2) if rng.random() < 0.4 else source
            self._add_node(nir.Output(np.array(self.shapes[readout])), [readout])

    def _add_input_branch(self):
        rng = self.rng
        spatial_rank = rng.choice([0, 0, 0, 1, 2])
        shape = (int(rng.integers(1, 6)),) if spatial_rank == 0 else (2, 6, 5)[: spatial_rank + 1]
        name = self._add_node(nir.Input(np.array(shape)), [], shape)
        is_binary = rng.random() < 0.4
        self.inputs[name] = (
            1.0 * (rng.random((STEP_COUNT, *shape)) < 0.5)
            if is_binary
            else rng.uniform(-0.5, 1.5, (STEP_COUNT, *shape))
        )
        if spatial_rank == 0:
            return name
        group_count = int(rng.integers(1, 3))
        weight = rng.normal(0.4, 0.6, (2, 2 // group_count, *rng.integers(1, 4, spatial_rank)))
        convolution_class = nir.Conv1d if spatial_rank == 1 else nir.Conv2d
        stride = int(rng.integers(1, 3))
        padding = int(rng.integers(0, 2))
        dilation = int(rng.integers(1, 3))
        bias = rng.normal(0, 0.2, 2)
        name = self._add_node(
            convolution_class(None, weight, stride, padding, dilation, group_count, bias), [name]
        )
        if rng.random() < 0.5:
            name = self._add_neurons(self.shapes[name], [name])
        if spatial_rank == 2 and rng.random() < 0.7:
            pooling_class = rng.choice([nir.SumPool2d, nir.AvgPool2d])
            pooling = pooling_class(np.array([2, 2]), np.array([2, 1]), np.array([1, 1]))
            name = self._add_node(pooling, [name])
        return self._add_node(nir.Flatten(None, 0), [name])

    def _add_projection(self, source, size):
        rng = self.rng
        name = self._add_weights(source, size, 1.5)
        if rng.random() < 0.25:
            name = self._add_node(nir.Scale(rng.uniform(0.5, 2, size)), [name])
        if rng.random() < 0.25:
            lags = rng.choice([0, 3], size) if rng.random() < 0.5 else np.full(size, 2)
            name = self._add_node(nir.Delay(lags * DT), [name])
        return name

    def _add_weights(self, source, size, mean, is_delayed=False):
        fan_in = self.shapes[source][0]
        weight = self.rng.normal(2 * mean / fan_in, 1.5 / np.sqrt(fan_in), (size, fan_in))
        node = (
            nir.Affine(weight, self.rng.normal(0, 0.4, size))
            if self.rng.random() < 0.6
            else nir.Linear(weight)
        )
        name = self._add_node(node, [source])
        if is_delayed:  # evaluated first, since it reads only the previous step
            self.delayed_edges.add((source, name))
            self.nodes = {name: self.nodes.pop(name), **self.nodes}
        return name

    def _add_neurons(self, shape, sources):
        rng = self.rng
        kind = str(rng.choice(NEURON_KINDS))

        def draw_parameter(low, high, distinct_counts=(1, 1, 2, 100)):
            return rng.choice(rng.uniform(low, high, rng.choice(distinct_counts)), shape)

        # Each pair of decays is a Lava process; above 8 pairs, they share one process on the host.
        probabilities = [0.8, 0.1, 0.1] if np.prod(shape) > 9 else [0.9, 0.1, 0]
        decay_count = rng.choice([1, 2, 100], p=probabilities)

        parameters = {"r": draw_parameter(0.5, 2) / (5 * DT if kind in ("I", "IF") else 1)}
        if kind in SPIKING_KINDS:
            parameters["v_threshold"] = draw_parameter(0.5, 1.5)
            parameters["v_reset"] = draw_parameter(-0.4, 0.3) * rng.integers(2)
        if "L" in kind:
            tau_name = "tau_mem" if "Cuba" in kind else "tau"
            parameters[tau_name] = draw_parameter(1, 12, [decay_count]) * DT
            parameters["v_leak"] = draw_parameter(-0.3, 0.3) * rng.integers(2)
        if "Cuba" in kind:
            parameters["tau_syn"] = draw_parameter(1, 6, [1]) * DT
            parameters["w_in"] = draw_parameter(0.5, 2)
        if kind == "Threshold":
            parameters = {"threshold": draw_parameter(-0.3, 1.5)}
        return self._add_node(getattr(nir, kind)(**parameters), sources)

    def _add_node(self, node, sources, shape=None):
        name = f"{self.prefix}{len(self.nodes):02}"
        if sources:
            input_shape = self.shapes[sources[0]]
            node.metadata["input_shape"] = input_shape
            shape = np.shape(euler.step_node(node, np.zeros(input_shape), euler.NodeState(), DT))
        self.nodes[name] = node
        self.shapes[name] = shape
        self.edges += [(str(source), name) for source in sources]
        return name


def merge_graphs(graphs):
    """Return the union of `graphs`, its delayed edges, its input, and the output and spikes that
    Euler's method gives.
    """
    nodes = {name: node for graph in graphs for name, node in graph.nodes.items()}
    outputs = {
        name: values.reshape(STEP_COUNT, -1)
        for graph in graphs
        for name, values in graph.outputs.items()
    }

    def concatenate_ports(port_class):
        names = [name for name in sorted(nodes) if isinstance(nodes[name], port_class)]
        return np.hstack([outputs[name] for name in names])

    return (
        create_graph(nodes, [edge for graph in graphs for edge in graph.edges]),
        tuple(edge for graph in graphs for edge in graph.delayed_edges),
        concatenate_ports(nir.Input),
        concatenate_ports(nir.Output),
        {name: outputs[name] for graph in graphs for name in graph.spiking_names},
    )
