"""The chip's rounding, and the formats under which it equals the simulator's."""

from dataclasses import replace
from pathlib import Path

import nir
import numpy as np
import pytest
from graphs import DT, create_chain, create_lif, create_neuron, create_noise, create_recurrent_graph
from norse_models import MODELS
from numpy.testing import assert_array_equal
from random_graphs import RandomGraph, merge_graphs
from scipy import sparse

import nir_nav
from nir_nav.api.models import load_model
from nir_nav.artifact.metadata import Metadata
from nir_nav.backends.protocol import Probes
from nir_nav.backends.registry import create_backend
from nir_nav.deployment.compilation import quantize_model
from nir_nav.ir.neurons import GradedSum
from nir_nav.ir.program import INPUT, Drive, Population
from nir_nav.ir.quantized import QuantizedProgram, QuantizedProjection
from nir_nav.targets.loihi2.formats import LOIHI2_FORMATS
from nir_nav.targets.registry import create_target

# Measured on a Loihi 2, in Lava's Tutorial01-Fixed_point_dot_product: Dense(weight_exp=-7) into
# GradedVec. The first three neurons receive W1 x1, and the last three W1 x1 + W2 x2.
W1 = np.array([[102, 114, 102, 102], [114, 102, -128, -128], [-90, -64, -52, -38]])
W2 = np.array([[38, 0, 76, -64], [-64, -26, 102, 88], [50, -128, -52, -90]])
CHIP_INPUTS = np.outer([1.0, 4, 16, 64, 256], [40, 30, 20, 10, 50, -50, 20, -20])
CHIP_OUTPUTS = np.transpose(
    [
        [83, 331, 1321, 5280, 21120],
        [30, 119, 473, 1890, 7560],
        [-54, -218, -868, -3470, -13880],
        [120, 478, 1909, 7630, 30520],
        [17, 69, 271, 1080, 4320],
        [22, 83, 340, 1360, 5440],
    ]
)
TARGET = create_target("loihi2")
STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


def create_tutorial_program():
    zeros = np.zeros_like(W1)
    matrices = [np.block([[W1, zeros], [W1, zeros]]), np.block([[zeros, zeros], [zeros, W2]])]
    drive = Drive(np.array([0]), np.zeros((1, 6), np.int64))
    return QuantizedProgram(
        dt=DT,
        input_size=8,
        populations=(Population("sum", 6, GradedSum(), drive),),
        projections=tuple(
            QuantizedProjection(INPUT, "sum", sparse.csr_matrix(matrix), 0, exponent=-7)
            for matrix in matrices
        ),
        outputs=("sum",),
        formats=LOIHI2_FORMATS,
        input_scales={INPUT: np.ones(8), "sum": np.ones(6)},
    )


def run_program(program, inputs, backend):
    executable = create_backend(backend).compile_program(program)
    return executable.run_batch([inputs], probes=Probes.SPIKES).traces[0]


def draw_model(seed):
    graph, delayed_edges, inputs, output, _ = merge_graphs([RandomGraph(seed)])
    return nir_nav.Deployable(graph, Metadata(dt=DT, delayed_edges=delayed_edges)), inputs, output


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_the_chips_rounding_gives_the_30_measured_values(backend):
    program = TARGET.apply_silicon_rounding(create_tutorial_program())
    assert_array_equal(run_program(program, CHIP_INPUTS, backend).output, CHIP_OUTPUTS)


@pytest.mark.parametrize("backend", ["torch", "native", "lava-sim"])
def test_the_simulators_rounding_gives_13_of_them(backend):
    output = run_program(create_tutorial_program(), CHIP_INPUTS, backend).output
    assert np.sum(output == CHIP_OUTPUTS) == 13


@pytest.mark.parametrize("seed", range(12))
def test_torch_and_native_agree_under_the_chips_rounding(seed):
    model, inputs, _ = draw_model(seed)
    program = quantize_model(load_model(model.with_metadata(version=1)), [inputs])
    projections = (
        replace(p, weights=p.weights.tocsr(), rounds_products=program.is_rounded(p))
        for p in program.projections
    )
    program = replace(program, projections=tuple(projections))
    expected, actual = (run_program(program, inputs, backend) for backend in ("torch", "native"))
    assert_array_equal(actual.output, expected.output)
    for name, raster in expected.spikes.items():
        assert_array_equal(actual.spikes[name].unpack_spikes(), raster.unpack_spikes())


def test_rounded_products_are_reported_and_converting_again_removes_them():
    paths = [STORED_DIRECTORY / name for name in ("version-1.nir", "walk.csv.gz")]
    result = nir_nav.verify(*paths, backend="native")
    assert result.passed
    assert result.silicon.different_spikes > 0
    assert (result.links[-1].name, result.links[-1].status) == ("silicon", "warning")
    assert "convert again with --calibrate" in result.verdict

    converted = nir_nav.convert(paths[0], calibrate=paths[1])
    result = nir_nav.verify(converted, paths[1], backend="native")
    assert (result.links[-1].status, result.silicon.different_spikes) == ("passed", 0)
    assert {population.placement for population in result.populations} == {"chip"}


def test_a_leaky_read_out_stays_within_its_bound():
    rng = np.random.default_rng(0)
    graph = create_chain(
        nir.Linear(rng.normal(0.3, 0.5, (16, 8))),
        create_lif(16),
        nir.Linear(rng.normal(0, 1, (3, 16))),
        readout=create_neuron(nir.LI, 3, tau=8 * DT, r=1, v_leak=0),
        inputs=8,
    )
    result = nir_nav.verify(graph, create_noise(2000, 8), dt=DT, backend="native")
    silicon = result.silicon
    assert (silicon.rounded_populations, silicon.different_spikes) == (["readout"], 0)
    assert 0 < silicon.largest_output_difference <= silicon.output_bound
    assert silicon.output_bound < 0.01 * result.quantisation.output_rms


def test_95_percent_of_200_random_graphs_are_equal_and_the_rest_are_reported():
    equal_count = 0
    for seed in range(1000, 1200):
        model, inputs, output = draw_model(seed)
        result = nir_nav.verify(model, inputs, expected=output, backend="native")
        # Every product on the chip is rounded here, whatever the target says that it need round.
        program = quantize_model(load_model(model), [inputs])
        placements = TARGET.place_populations(program)
        projections = tuple(
            replace(
                p,
                weights=p.weights.tocsr(),
                rounds_products=placements[p.target] == "chip" and p.exponent < 0,
            )
            for p in program.projections
        )
        simulated = run_program(program, inputs, "native")
        on_chip = run_program(replace(program, projections=projections), inputs, "native")
        difference_count = sum(
            raster.count_differences(on_chip.spikes[name]).sum()
            for name, raster in simulated.spikes.items()
        )
        assert result.silicon.different_spikes == difference_count, seed
        assert (result.links[-1].status == "passed") == (difference_count == 0), seed
        if result.silicon.output_bound is not None:
            assert abs(simulated.output - on_chip.output).max() <= result.silicon.output_bound, seed
        equal_count += all(link.status == "passed" for link in result.links)
    assert equal_count >= 190


def test_a_read_out_takes_finer_weights_before_the_spiking_layer_does():
    inputs = create_noise(1000, 5)
    model = nir_nav.convert(MODELS["recurrent_cell"][0](), calibrate=inputs)
    assert model.metadata.scales.fine_readouts
    populations = nir_nav.inspect(model).deployment.populations
    assert [population.placement for population in populations] == ["chip", "host", "host"]


def test_only_a_channel_of_integers_is_left_unscaled():
    inputs = create_noise(100, 4)
    inputs[:, 0] = inputs[:, 0] > 1
    inputs[:, 1] = 0
    scales = nir_nav.convert(create_recurrent_graph(), dt=DT, calibrate=inputs).metadata.scales
    assert scales.input[0] == 1
    assert min(scales.input[1:]) > 1
