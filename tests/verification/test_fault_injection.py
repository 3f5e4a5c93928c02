"""Injects one seeded fault at a time into each stage; `verify` must fail in that stage's link.

A fault in the exporter is injected after the export's own probe, which would refuse most of them.
"""

import copy
import zlib
from dataclasses import replace

import norse.torch as snn
import numpy as np
import pytest
import torch
from graphs import create_noise
from norse_models import create_linear

import nir_nav
from nir_nav.backends.lava.backend import LavaBackend
from nir_nav.backends.native.backend import NativeBackend
from nir_nav.backends.torch.backend import TorchBackend
from nir_nav.frontends.torch import exporter
from nir_nav.ir.program import Drive
from nir_nav.ir.quantized import is_quantized
from nir_nav.resources import list_pretrained_models, resolve_checkpoint_path
from nir_nav.targets.loihi2.target import Loihi2Target

SIZE = 12
STEP_COUNT = 200
# Multiples of 1/8, so that `counter` often has a voltage equal to its threshold.
INPUTS = np.round(8 * create_noise(STEP_COUNT, SIZE)) / 8


class Network(torch.nn.Module):
    """Square matrices, biases, feedback, a delay, a graded output, and ties at a threshold."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.feed = create_linear(SIZE, SIZE, mean=1)
        self.feedback = create_linear(SIZE, SIZE, False, mean=0)
        self.decode = create_linear(SIZE, 2)
        self.hidden = snn.LIFCell()
        self.counter = snn.IAFCell()
        self.readout = snn.LIBoxCell()

    def forward(self, x, state=None):
        spikes, older_spikes, *states = state or (0 * x, 0 * x, None, None, None)
        counts, states[0] = self.counter(0.5 * x, states[0])
        current = self.feed(x) + self.feedback(older_spikes) + 0.25 * counts
        new_spikes, states[1] = self.hidden(current, states[1])
        output, states[2] = self.readout(self.decode(new_spikes), states[2])
        return output, (new_spikes, spikes, *states)


# Faults in a Program of primitive neurons: the lowered one for the passes, and the
# QuantizedProgram for the quantizer and the back ends.


def change_population(program, name, apply_change):
    populations = (apply_change(p) if p.name == name else p for p in program.populations)
    return replace(program, populations=tuple(populations))


def change_lif(program, name, field, apply_change):
    def change_field(population):
        values = apply_change(getattr(population.neuron, field))
        return replace(population, neuron=replace(population.neuron, **{field: values}))

    return change_population(program, name, change_field)


def change_feedback(program, apply_change):
    projections = (
        apply_change(p) if p.source == p.target == "hidden" else p for p in program.projections
    )
    return replace(program, projections=tuple(projections))


def flip_weight_sign(program, rng):
    index = rng.integers(SIZE)

    def flip_largest_of_row(projection):
        weights = projection.weights.copy()
        row = weights.data[weights.indptr[index] : weights.indptr[index + 1]]
        row[np.abs(row) == np.abs(row).max(initial=0)] *= -1
        return replace(projection, weights=weights)

    return change_feedback(program, flip_largest_of_row)


def negate_weights(program, rng):
    return change_feedback(program, lambda p: replace(p, weights=-p.weights))


def transpose_matrix(program, rng):
    return change_feedback(program, lambda p: replace(p, weights=p.weights.T.tocsr()))


def lengthen_delay(program, rng):
    return change_feedback(program, lambda p: replace(p, delay=p.delay + 1))


def drop_bias(program, rng):
    return change_population(
        program, "hidden", lambda p: replace(p, drive=Drive(p.drive.starts, 0 * p.drive.increments))
    )


def shift_decay(program, rng):
    unit = 1 if is_quantized(program) else 1 / 4096
    return change_lif(program, "hidden", "voltage_decay_factor", lambda factor: factor + unit)


def fire_at_threshold(program, rng):
    """`>=` for `>`: the only voltage of `counter` within `step` below its threshold equals it."""
    step = 1 if is_quantized(program) else 1e-4
    return change_lif(program, "counter", "threshold", lambda threshold: threshold - step)


def double_scale(program, rng):
    if is_quantized(program):
        scales = program.input_scales
        return replace(program, input_scales=scales | {"readout": 2 * scales["readout"]})
    return change_feedback(program, lambda p: replace(p, weights=2 * p.weights))


PROGRAM_FAULTS = [
    flip_weight_sign,
    negate_weights,
    transpose_matrix,
    drop_bias,
    shift_decay,
    fire_at_threshold,
    lengthen_delay,
    double_scale,
]


def patch_result(monkeypatch, owner, function_name, inject_fault):
    function = getattr(owner, function_name)
    monkeypatch.setattr(owner, function_name, lambda *arguments: inject_fault(function(*arguments)))


def patch_backend(monkeypatch, backend_type, inject_fault):
    compile_program = backend_type.compile_program
    monkeypatch.setattr(
        backend_type,
        "compile_program",
        lambda backend, program: compile_program(backend, inject_fault(program)),
    )


def inject_into_passes(monkeypatch, inject_fault):
    patch_result(monkeypatch, Loihi2Target, "lower_program", inject_fault)


def inject_into_quantizer(monkeypatch, inject_fault):
    patch_result(monkeypatch, Loihi2Target, "quantize_program", inject_fault)


def inject_into_native(monkeypatch, inject_fault):
    """Affect only the back end under test; the other links create a NativeExecutable directly."""
    patch_backend(monkeypatch, NativeBackend, inject_fault)


def inject_into_torch(monkeypatch, inject_fault):
    patch_backend(monkeypatch, TorchBackend, inject_fault)


def inject_into_lava(monkeypatch, inject_fault):
    patch_backend(monkeypatch, LavaBackend, inject_fault)


# For each stage: the back end that is verified, and the link that must fail first.
STAGES = {
    inject_into_passes: ("native", "source"),
    inject_into_quantizer: ("native", "quantization"),
    inject_into_native: ("native", "execution"),
    inject_into_torch: ("native", "execution"),
    inject_into_lava: ("lava-sim", "execution"),
}


def get_name(function):
    return function.__name__


def create_rng(request):
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


def find_first_failed_link(result):
    return next((link.name for link in result.links if link.status == "failed"), None)


@pytest.mark.parametrize("backend", ["native", "lava-sim"])
def test_the_network_passes_without_a_fault(backend):
    result = nir_nav.verify(Network(), INPUTS, backend=backend)
    assert result.passed
    assert all(population.firing_rate > 0.05 for population in result.populations)


@pytest.mark.parametrize("fault", PROGRAM_FAULTS, ids=get_name)
@pytest.mark.parametrize("install_fault", STAGES, ids=get_name)
def test_a_fault_in_a_program_is_detected(install_fault, fault, monkeypatch, request):
    backend, link = STAGES[install_fault]
    install_fault(monkeypatch, lambda program: fault(program, create_rng(request)))
    result = nir_nav.verify(Network(), INPUTS, backend=backend)
    assert (result.passed, find_first_failed_link(result)) == (False, link)


# Faults in the NIR graph, as (node, parameter, change).


def flip_largest_of_row(weights, rng):
    row = weights[rng.integers(SIZE)]
    row[np.abs(row).argmax()] *= -1
    return weights


GRAPH_FAULTS = {
    "weight sign": ("feedback", "weight", flip_largest_of_row),
    "transposed matrix": ("feed", "weight", lambda weights, rng: weights.T),
    "dropped bias": ("feed", "bias", lambda bias, rng: 0 * bias),
    "decay off by one": ("hidden", "tau_mem", lambda tau, rng: 1e-3 / (1e-3 / tau - 1 / 4096)),
    ">= for >": ("counter", "v_threshold", lambda threshold, rng: threshold - 1e-4),
    "delay off by one": ("feedback.delay", "delay", lambda delay, rng: delay + 1e-3),
    "wrong scale": ("hidden", "w_in", lambda gain, rng: 2 * gain),
}


def alter_graph(model, name, rng):
    node_name, parameter, apply_change = GRAPH_FAULTS[name]
    graph = copy.deepcopy(model.graph)
    node = graph.nodes[node_name]
    setattr(node, parameter, apply_change(np.array(getattr(node, parameter)), rng))
    return nir_nav.Deployable(graph, model.metadata)


def inject_into_exporter(monkeypatch, inject_fault):
    patch_result(monkeypatch, exporter, "export_module", inject_fault)


@pytest.mark.parametrize("name", GRAPH_FAULTS)
def test_a_fault_in_the_exporter_is_detected(name, monkeypatch, request):
    inject_into_exporter(monkeypatch, lambda model: alter_graph(model, name, create_rng(request)))
    result = nir_nav.verify(Network(), INPUTS, backend="native")
    assert (result.passed, find_first_failed_link(result)) == (False, "source")


@pytest.mark.parametrize("name", [name for name in GRAPH_FAULTS if name != ">= for >"])
def test_a_fault_in_the_deployed_file_is_detected(name, request, tmp_path):
    model = nir_nav.convert(Network(), calibrate=INPUTS)
    alter_graph(model, name, create_rng(request)).write(tmp_path / "net.nir")
    result = nir_nav.verify(Network(), INPUTS, deployed=tmp_path / "net.nir", backend="native")
    assert (result.passed, find_first_failed_link(result)) == (False, "execution")


SKIPPED_STAGES = {
    "correction": lambda navigator: {"correction": None},
    "fusion": lambda navigator: {"gps": "ignore"},
    "levelling": lambda navigator: {"front_end": navigator["front_end"] | {"levelling": None}},
}


@pytest.mark.parametrize("stage", SKIPPED_STAGES)
@pytest.mark.parametrize("link", ["source", "execution"])
def test_a_skipped_navigation_stage_is_detected(link, stage, walk, monkeypatch):
    def skip_stage(model):
        navigator = model.metadata.navigator
        changed = navigator | SKIPPED_STAGES[stage](navigator)
        assert changed != navigator
        return model.with_metadata(navigator=changed)

    weights_path = resolve_checkpoint_path("lif-walk")
    deployed = None
    if link == "source":
        inject_into_exporter(monkeypatch, skip_stage)
    else:
        deployed = skip_stage(nir_nav.convert(list_pretrained_models()["lif-walk"] / "model.nir"))
    result = nir_nav.verify(
        weights_path, walk.part(slice(300)), deployed=deployed, backend="native"
    )
    assert (result.passed, find_first_failed_link(result)) == (False, link)
    assert any(check.name == "stages" and check.failure for check in result.checks)
