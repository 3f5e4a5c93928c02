"""The kernel's weight layouts, overflow counts and state, compared with the torch back end."""

import numpy as np
import pytest
from graphs import DT, create_noise, create_recurrent_graph, unpack_rasters
from scipy import sparse

from nir_nav.api.models import load_model
from nir_nav.backends.native.backend import NativeExecutable
from nir_nav.backends.protocol import Overflow, Probes
from nir_nav.backends.torch.backend import TorchExecutable
from nir_nav.deployment.compilation import compile_model
from nir_nav.errors import BackendError
from nir_nav.ir.firing import FiringRule
from nir_nav.ir.gates import Gate
from nir_nav.ir.neurons import GradedSum, ZeroResetLIF
from nir_nav.ir.program import INPUT, Drive, Population, count_inputs
from nir_nav.ir.quantized import QuantizedProgram, QuantizedProjection
from nir_nav.targets.loihi2.formats import LOIHI2_FORMATS


def create_population(name, size, neuron=None, bias=0):
    neuron = neuron or GradedSum()
    drive = Drive(np.zeros(1, int), np.full((1, count_inputs(size, neuron)), bias, np.int32))
    return Population(name, size, neuron, drive)


def create_lif_population(name, size, current_decay_factor=2000, voltage_decay_factor=3500, bias=0):
    neuron = ZeroResetLIF(
        np.full(size, current_decay_factor, np.int32),
        np.full(size, voltage_decay_factor, np.int32),
        threshold=np.full(size, 300, np.int32),
        voltage_offset=np.zeros(size),
        rule=FiringRule(),
    )
    return create_population(name, size, neuron, bias)


def create_weights(target_count, source_count, density=1.0, zero_row_count=0):
    rng = np.random.default_rng(target_count)
    matrix = 2 * rng.integers(-128, 128, (target_count, source_count), np.int32)
    matrix[:zero_row_count] = 0
    return sparse.csr_matrix(matrix * (rng.random(matrix.shape) < density))


def create_program(input_size, populations, projections):
    """Return a program whose scales are all 1 and whose output is every population's."""
    scales = {population.name: np.ones(population.input_count) for population in populations}
    return QuantizedProgram(
        dt=1.0,
        input_size=input_size,
        populations=populations,
        projections=projections,
        outputs=tuple(population.name for population in populations),
        formats=LOIHI2_FORMATS,
        input_scales={INPUT: np.ones(input_size), **scales},
    )


def create_single_population_program(population, exponent=-1):
    """Each input reaches one port with a weight of 2 ** (exponent + 1)."""
    size = population.input_count
    weights = sparse.csr_matrix(2 * np.eye(size, dtype=np.int32))
    projection = QuantizedProjection(INPUT, population.name, weights, 0, exponent)
    return create_program(size, (population,), (projection,))


def compare_with_torch(program, batch):
    """Assert equal outputs and overflows. Return the native tables and the overflows."""
    executable = NativeExecutable(program)
    result = executable.run_batch(batch, probes=Probes.OVERFLOWS)
    reference = TorchExecutable(program).run_batch(batch, probes=Probes.OVERFLOWS)
    for output, expected in zip(result.outputs, reference.outputs, strict=True):
        np.testing.assert_array_equal(output, expected)
    assert np.concatenate(result.outputs)[:, -program.populations[-1].size :].any()
    assert result.overflows == reference.overflows
    return executable.packed.tables, result.overflows


@pytest.mark.parametrize("density", [1.0, 0.02])
@pytest.mark.parametrize("zero_row_count", [0, 71])
def test_graded_values_below_and_above_16_bits_are_exact(density, zero_row_count):
    """The relay doubles its input, so that only some steps fit the 16-bit multiplication."""
    inputs = np.random.default_rng(0).integers(-1, 2, (60, 7)) * np.arange(16_354, 16_414)[:, None]
    doubling_weights = sparse.csr_matrix(2 * np.eye(7, dtype=np.int32))
    output_weights = create_weights(150, 7, density, zero_row_count)
    program = create_program(
        7,
        (create_population("relay", 7), create_population("out", 150)),
        (
            QuantizedProjection(INPUT, "relay", doubling_weights, delay=0),
            QuantizedProjection("relay", "out", output_weights, delay=1, exponent=-5),
        ),
    )
    tables, overflows = compare_with_torch(program, [inputs * 1.0])
    assert tables.projections["is_paired"].tolist() == [True, density == 1]
    assert not overflows


def test_a_connection_sum_above_32_bits_is_counted():
    weights = sparse.csr_matrix(np.full((3, 301), 254, np.int32))
    projection = QuantizedProjection(INPUT, "out", weights, delay=0, exponent=-12)
    program = create_program(301, (create_population("out", 3),), (projection,))
    _, overflows = compare_with_torch(program, [np.full((2, 301), 32_000.0)])
    assert overflows == [Overflow("out", "connection sum", 6)]


@pytest.mark.parametrize(
    ("size", "density", "exponent", "expected_dtypes"),
    [
        (203, 1.0, 0, ("uint16", "int16")),
        (203, 0.02, 0, ("uint16", "int16")),
        (203, 0.02, 9, ("uint16", "int32")),
        (66_000, 0.02, 0, ("uint32", "int16")),
    ],
)
def test_spike_projections_are_exact_in_every_storage_type(
    size, density, exponent, expected_dtypes
):
    program = create_program(
        3,
        (create_lif_population("lif", 21), create_population("out", size)),
        (
            QuantizedProjection(INPUT, "lif", create_weights(21, 3), 0, -3),
            QuantizedProjection("lif", "out", create_weights(size, 21, density, 5), 2, exponent),
        ),
    )
    inputs = np.random.default_rng(0).integers(-20, 20, (30, 3)) * 1.0
    tables, _ = compare_with_torch(program, [inputs])
    assert (tables.sparse_targets.dtype.name, tables.sparse_weights.dtype.name) == expected_dtypes


@pytest.mark.parametrize("lengths", [(60,), (25, 60, 1, 40)], ids=["single", "unequal"])
@pytest.mark.parametrize(
    ("population", "exponent", "magnitude", "expected_registers"),
    [
        pytest.param(create_population("n", 2), -1, 40_000, {"value"}, id="clipped input"),
        pytest.param(create_lif_population("n", 2, 0, 1), 0, 20_000, {"input sum"}, id="LIF sum"),
        pytest.param(create_population("n", 2), 8, 20_000, {"input sum"}, id="graded sum"),
        pytest.param(
            create_population("n", 2, Gate("relu")), 8, 20_000, {"input sum"}, id="gate sum"
        ),
        pytest.param(create_lif_population("n", 2, 4095, 1), -1, 20_000, {"current"}, id="current"),
        pytest.param(create_lif_population("n", 2, 0, 4096), -1, 20_000, {"voltage"}, id="voltage"),
        pytest.param(
            create_lif_population("n", 2, 4095, 4096),
            0,
            40_000,
            {"value", "input sum", "current", "voltage"},
            id="all",
        ),
    ],
)
def test_torch_counts_the_same_overflows(
    population, exponent, magnitude, expected_registers, lengths
):
    rng = np.random.default_rng(0)
    batch = [np.rint(rng.uniform(0.5, 1, (n, 2)) * [magnitude, -magnitude]) for n in lengths]
    _, overflows = compare_with_torch(create_single_population_program(population, exponent), batch)
    assert {overflow.register for overflow in overflows} == expected_registers


@pytest.mark.parametrize(
    ("population", "exponent", "values", "expected"),
    [
        (create_population("n", 2), -1, (-32_768, 32_767), []),
        (create_population("n", 2), -1, (-32_769, 32_768), [Overflow("input", "value", 2)]),
        (create_lif_population("n", 2, bias=1), -1, (-32_768, 32_766), []),
        (create_lif_population("n", 2, bias=1), -1, (0, 32_767), [Overflow("n", "input sum", 1)]),
        (create_lif_population("n", 2), 0, (-16_384, 16_383), []),
        (
            create_lif_population("n", 2, bias=-1),
            -1,
            (-32_768, 32_767),
            [Overflow("n", "input sum", 1)],
        ),
    ],
)
def test_overflow_starts_exactly_at_the_16_bit_limits(population, exponent, values, expected):
    program = create_single_population_program(population, exponent)
    assert compare_with_torch(program, [np.array([values], float)])[1] == expected


def test_steps_after_the_end_of_a_short_sequence_count_no_overflow():
    """Torch pads a batch with zeros, on which this bias alone would overflow the registers."""
    program = create_single_population_program(create_lif_population("n", 2, 4095, 4096, -20_000))
    bias_cancelling_inputs = np.full((60, 2), 20_001.0)
    assert compare_with_torch(program, [bias_cancelling_inputs])[1] == []
    assert compare_with_torch(program, [bias_cancelling_inputs, np.zeros((2, 2))])[1] == []
    assert compare_with_torch(program, [bias_cancelling_inputs, np.zeros((60, 2))])[1] != []


def run_in_segments(executable, batch, split_steps, probes):
    """Return the result of each segment, each run from the previous one's state."""
    results = []
    state = None
    for segment in zip(*(np.split(inputs, split_steps) for inputs in batch), strict=True):
        results.append(executable.run_batch(segment, probes=probes | Probes.STATE, state=state))
        state = results[-1].state
    return results


@pytest.mark.parametrize("precision", ["fixed", "float"])
def test_continuing_from_a_state_equals_the_unsplit_run(precision):
    batch = [create_noise(step_count, 4, seed=step_count) for step_count in (70, 30)]
    program = compile_model(load_model(create_recurrent_graph(), DT), precision, batch)
    executable = NativeExecutable(program)
    unsplit = executable.run_batch(batch, probes=Probes.SPIKES)
    # The third segment is empty, as is the last segment of the second sequence.
    results = run_in_segments(executable, batch, [1, 17, 17, 45], Probes.SPIKES)
    for index, expected in enumerate(unsplit.traces):
        traces = [result.traces[index] for result in results]
        assert expected.output.any()
        np.testing.assert_array_equal(
            np.vstack([trace.output for trace in traces]), expected.output
        )
        for name, spikes in unpack_rasters(expected).items():
            segments = [trace.spikes[name].unpack_spikes() for trace in traces]
            np.testing.assert_array_equal(np.vstack(segments), spikes, err_msg=name)
    restarted = executable.run_batch([batch[0][17:]])
    assert not np.array_equal(restarted.outputs[0], unsplit.outputs[0][17:])


def test_a_state_carries_delayed_values_the_drive_s_step_and_overflow_counts():
    drive = Drive(np.array([0, 12]), np.array([[0, 0, 0], [7, -7, 1]], np.int32))
    program = create_program(
        3,
        (create_lif_population("lif", 21), Population("out", 3, GradedSum(), drive)),
        (
            QuantizedProjection(INPUT, "lif", create_weights(21, 3), delay=2),
            QuantizedProjection("lif", "out", create_weights(3, 21), delay=5),
        ),
    )
    batch = [np.random.default_rng(0).integers(-200, 200, (30, 3)) * 1.0]
    executable = NativeExecutable(program)
    unsplit = executable.run_batch(batch, probes=Probes.OVERFLOWS)
    results = run_in_segments(executable, batch, [3, 10, 11, 20], Probes.OVERFLOWS)
    np.testing.assert_array_equal(
        np.vstack([result.outputs[0] for result in results]), unsplit.outputs[0]
    )
    assert unsplit.overflows
    assert results[-1].overflows == unsplit.overflows


def test_a_state_is_rejected_for_another_batch_size_or_back_end():
    program = create_single_population_program(create_population("n", 2))
    batch = [np.ones((3, 2))]
    executable = NativeExecutable(program)
    state = executable.run_batch(batch, probes=Probes.STATE).state
    with pytest.raises(ValueError, match="state has 1 sequences but batch has 2"):
        executable.run_batch(batch * 2, state=state)
    with pytest.raises(BackendError, match="no probe STATE"):
        TorchExecutable(program).run_batch(batch, state=state)
