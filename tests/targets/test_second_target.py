"""A Target that is defined outside the package works with every command."""

from dataclasses import replace

import nir
import numpy as np
import pytest
import torch
from graphs import DT, create_chain, create_lif, create_neuron, create_noise, create_recurrent_graph
from numpy.testing import assert_array_equal
from shift_target import FORMATS, ShiftTarget

import nir_nav
from nir_nav.api.models import load_model
from nir_nav.backends.protocol import Probes
from nir_nav.backends.registry import create_backend
from nir_nav.deployment.compilation import quantize_model
from nir_nav.ir.program import INPUT
from nir_nav.targets.registry import TARGETS

INPUTS = create_noise(300, 4)


def simulate_hidden_layer(program, inputs):
    """Return the spikes and last voltages of `hidden`, whose time constants are 2 and 4 steps."""
    population = program.populations_by_name["hidden"]
    sources = {"hidden": np.zeros(population.size, int)}
    current = voltage = np.zeros(population.size, int)
    spikes = []
    for step, values in enumerate(inputs):
        sources[INPUT] = np.rint(values * program.input_scales[INPUT]).astype(int)
        activation = population.drive.get_level(step).astype(int)
        for projection in program.projections_by_target["hidden"]:
            total = projection.weights @ sources[projection.source] + projection.rounding_offset
            activation += np.floor(total * 2.0**projection.exponent).astype(int)
        voltage = np.where(sources["hidden"], 0, voltage)
        current = current - (current >> 1) + activation
        voltage = voltage - (voltage >> 2) + current
        assert max(np.abs(current).max(), np.abs(voltage).max()) < 1 << 15
        sources["hidden"] = (voltage > population.neuron.threshold).astype(int)
        spikes.append(sources["hidden"])
    return np.array(spikes), voltage


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_back_end_computes_the_target_s_own_arithmetic(backend):
    program = quantize_model(
        load_model(create_recurrent_graph(), DT, target=ShiftTarget()), [INPUTS]
    )
    mantissas = np.concatenate([projection.weights.data for projection in program.projections])
    assert (mantissas % 2).any() and np.abs(mantissas).max() > 256  # Loihi has neither
    expected_spikes, expected_voltages = simulate_hidden_layer(program, INPUTS)
    assert 0.05 < expected_spikes.mean() < 0.8 and expected_voltages.min() < 0
    executable = create_backend(backend).compile_program(program)
    [trace] = executable.run_batch([INPUTS], probes=Probes.SPIKES).traces
    assert_array_equal(trace.spikes["hidden"].unpack_spikes(), expected_spikes)
    assert_array_equal(
        executable.read_voltages(INPUTS, {"hidden": len(INPUTS) - 1})["hidden"],
        program.compute_margins("hidden", expected_voltages),
    )


@pytest.mark.parametrize("rounding", ["toward_zero", "floor", "ceiling"])
@pytest.mark.parametrize("gain", [1, 40])
def test_native_and_torch_agree_in_every_rounding_mode_and_in_overflow(rounding, gain):
    program = quantize_model(
        load_model(create_recurrent_graph(), DT, target=ShiftTarget()), [INPUTS]
    )
    program = replace(program, formats=replace(FORMATS, decay_rounding=rounding))
    executables = [create_backend(name).compile_program(program) for name in ("native", "torch")]
    native, reference = (x.run_batch([gain * INPUTS], probes=Probes.OVERFLOWS) for x in executables)
    assert native.outputs[0].any() and bool(native.overflows) == (gain > 1)
    assert native.overflows == reference.overflows
    assert_array_equal(native.outputs, reference.outputs)
    assert_array_equal(
        *(x.read_voltages(gain * INPUTS, {"hidden": 299})["hidden"] for x in executables)
    )


def test_verify_checks_all_links_for_the_target():
    graph = create_recurrent_graph()
    expected = nir_nav.run(graph, INPUTS, dt=DT, precision="float")
    result = nir_nav.verify(
        graph, INPUTS, dt=DT, target=ShiftTarget(), backend="native", expected=expected
    )
    assert [link.status for link in result.links] == ["passed"] * 4
    assert [core.neuron_count for core in result.core_assignment] == [8, 8, 1]


def test_inspect_reports_the_target_s_resources_and_rules():
    graph = create_chain(create_lif(9), nir.Delay(np.full(9, 4 * DT)), late=create_lif(9), inputs=9)
    result = nir_nav.inspect(graph, dt=DT, target=ShiftTarget())
    deployment = result.deployment
    assert (result.target.name, deployment.cores, deployment.memory_bytes) == ("Shift 16", 3, 108)
    assert deployment.lava_processes is None
    assert [population.core_indices for population in deployment.populations] == [[0, 1], [1, 2]]
    assert deployment.core_assignment[1].neuron_ranges == {"0": [(8, 9)], "late": [(0, 7)]}
    assert [rule.message for rule in result.broken_rules] == ["'late' has a delay over 3 steps"]
    assert not nir_nav.inspect(graph, dt=DT).broken_rules


def test_a_time_constant_that_no_shift_gives_is_refused():
    graph = create_chain(create_lif(4, tau=5.9 * DT), inputs=4)
    with pytest.raises(nir_nav.ModelError, match=r"time constant of 5\.9 steps.*nearest.* 8 steps"):
        nir_nav.run(graph, INPUTS, dt=DT, target=ShiftTarget())


def test_a_graded_output_stays_near_float():
    readout = create_neuron(nir.LI, 4, tau=4 * DT, r=1, v_leak=0.1)
    graph = create_chain(readout, inputs=4)
    output = nir_nav.run(graph, INPUTS, dt=DT, target=ShiftTarget())
    np.testing.assert_allclose(
        output, nir_nav.run(graph, INPUTS, dt=DT, precision="float"), atol=0.01
    )
    assert (output != nir_nav.run(graph, INPUTS, dt=DT)).any()


def test_lava_refuses_another_target_s_program():
    with pytest.raises(nir_nav.BackendError, match="quantized for another target"):
        nir_nav.run(
            create_recurrent_graph(), INPUTS, dt=DT, target=ShiftTarget(), backend="lava-sim"
        )


def test_a_file_stores_the_target_of_its_scales(tmp_path, monkeypatch):
    path = tmp_path / "net.nir"
    graph = create_chain(create_neuron(nir.LI, 4, tau=4 * DT, r=1, v_leak=0), inputs=4)
    nir_nav.convert(graph, path, dt=DT, calibrate=INPUTS, target=ShiftTarget())
    with pytest.raises(nir_nav.NirnavError, match="no target 'shift16'; choose from loihi2"):
        nir_nav.run(path, INPUTS)
    assert_array_equal(
        nir_nav.run(path, INPUTS, target="loihi2"), nir_nav.run(graph, INPUTS, dt=DT)
    )
    monkeypatch.setitem(TARGETS, "shift16", ShiftTarget)
    assert_array_equal(
        nir_nav.run(path, INPUTS), nir_nav.run(graph, INPUTS, dt=DT, target="shift16")
    )


def test_fine_tuning_computes_in_the_target_s_integers():
    graph = create_chain(create_neuron(nir.LI, 4, tau=4 * DT, r=1, v_leak=0), inputs=4)
    module = nir_nav.on_chip_grid(graph, INPUTS, dt=DT, target=ShiftTarget())
    output = module(torch.tensor(INPUTS)[:, None])[:, 0].detach().numpy()
    assert_array_equal(output, nir_nav.run(module, INPUTS))
    assert nir_nav.convert(module).metadata.target == "shift16"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state_bits": 32}, "state_bits is 32"),
        ({"decay_bits": 16}, "decay_bits is 16"),
        ({"input_shift": 1}, r"activation_bits \+ input_shift is 17"),
        ({"weight_mantissas": range(-9, 10, 3)}, "power of two"),
    ],
)
def test_formats_that_the_back_ends_cannot_compute_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        replace(FORMATS, **change)
