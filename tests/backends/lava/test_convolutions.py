"""Convolutions on Lava's Conv process, and the cases in which they are unrolled."""

import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import nir
import numpy as np
import pytest
from graphs import DT, assert_same_traces, create_chain, create_lif, create_neuron, create_noise
from numpy.testing import assert_array_equal

import nir_nav
from nir_nav.api.models import load_model
from nir_nav.backends.lava.conv_sums import convolve_image
from nir_nav.backends.lava.embedded import CompiledNetwork
from nir_nav.backends.lava.network import ProcessNetwork
from nir_nav.backends.lava.processes.host import create_host_process
from nir_nav.backends.protocol import Probes
from nir_nav.backends.registry import create_backend
from nir_nav.deployment.compilation import compile_model
from nir_nav.errors import DataError
from nir_nav.ir.convolution import Convolution
from nir_nav.ir.program import INPUT
from nir_nav.targets.loihi2.convolutions import replicate_program
from nir_nav.targets.loihi2.layout import create_netlist

SUPPORT_DIRECTORY = Path(__file__).parents[2] / "support"
STEP_COUNT = 20


def create_conv(filters, channels, *kernel_size, stride=1, padding=0, dilation=1, groups=1, bias=0):
    rng = np.random.default_rng(0)
    shape = (filters, channels // groups, *kernel_size)
    weights = rng.normal(6, 12, shape) / np.prod(shape[1:])
    node_class = nir.Conv2d if len(kernel_size) == 2 else nir.Conv1d
    return node_class(
        None, weights, stride, padding, dilation, groups, rng.normal(0, bias, filters)
    )


def create_pooling(size):
    return nir.SumPool2d(np.array([size] * 2), np.array([size] * 2), np.array([0, 0]))


def compile_graph(graph, precision="fixed"):
    """Return the program, and the input on which it is calibrated."""
    model = load_model(graph, DT)
    inputs = create_noise(STEP_COUNT, model.float_program.input_size)
    return compile_model(model, precision, [inputs]), inputs


def create_two_layer_graph():
    """A convolution of the input, and one of pooled spikes. Both have a bias."""
    return create_chain(
        create_conv(4, 2, 3, 2, padding=(1, 0), bias=0.3),
        create_lif((4, 8, 6)),
        create_pooling(2),
        create_conv(3, 4, 3, 3, padding=1, bias=0.3),
        create_lif((3, 4, 3)),
        inputs=(2, 8, 7),
    )


def build_processes(program, bridge=None):
    netlist = create_netlist(program)
    host = create_host_process({}, netlist.host_port_sizes, np.int32, print)
    return list(ProcessNetwork(netlist, host, bridge).processes)


def list_convs(program, bridge=None):
    return [p for p in build_processes(program, bridge) if type(p).__name__ == "Conv"]


def assert_equal_to_native(program, batch, backend="lava-sim"):
    expected, actual = (
        create_backend(name).compile_program(program).run_batch(batch, probes=Probes.SPIKES).traces
        for name in ("native", backend)
    )
    for expected_trace, trace in zip(expected, actual, strict=True):
        assert_same_traces({"native": expected_trace, backend: trace})


@pytest.fixture
def forbid_unrolling(monkeypatch):
    def install_guard():
        monkeypatch.setattr(
            Convolution, "tocsr", lambda _: pytest.fail("a convolution is unrolled")
        )

    return install_guard


# Each case: the input's shape, the nodes, the output's shape, and Conv's groups.
GEOMETRIES = {
    "stride and padding": (
        (2, 9, 12), [create_conv(3, 2, 3, 4, stride=(2, 3), padding=(1, 2))], (3, 5, 5), 1,
    ),
    "dilation": ((2, 8, 9), [create_conv(3, 2, 2, 3, dilation=(3, 2), padding=1)], (3, 7, 7), 1),
    "groups": ((4, 5, 6), [create_conv(6, 4, 3, 3, groups=2)], (6, 3, 4), 2),
    "asymmetric padding": ((2, 5, 6), [create_conv(3, 2, 2, 4, padding="same")], (3, 5, 6), 1),
    "1-D beyond int8": ((2, 130), [create_conv(3, 2, 5, stride=2, padding=2)], (3, 65), 1),
    "pooling after": ((2, 7, 9), [create_conv(3, 2, 3, 3), create_pooling(2)], (3, 2, 3), 1),
    "pooling": ((3, 5, 7), [create_pooling(2), nir.Scale(np.full((3, 2, 3), 3))], (3, 2, 3), 3),
}  # fmt: skip


@pytest.mark.parametrize(
    ("geometry", "is_stock"),
    [(name, False) for name in GEOMETRIES] + [("groups", True), ("1-D beyond int8", True)],
)
def test_a_geometry_is_exact_on_conv(geometry, is_stock, monkeypatch, forbid_unrolling):
    """The same nodes take the graded input and spikes."""
    input_shape, nodes, output_shape, group_count = GEOMETRIES[geometry]
    graph = create_chain(*nodes, first=create_lif(output_shape), inputs=input_shape)
    spiking_graph = create_chain(
        create_lif(input_shape, r=3), *nodes, create_lif(output_shape), inputs=input_shape
    )
    graph.nodes |= {f"s{name}": node for name, node in spiking_graph.nodes.items()}
    del graph.nodes["sinput"]
    graph.edges += [("input" if a == "input" else f"s{a}", f"s{b}") for a, b in spiking_graph.edges]
    program, inputs = compile_graph(graph)
    forbid_unrolling()
    convs = list_convs(program)
    assert sorted(conv.num_message_bits.init for conv in convs) == [0, 24]
    assert [conv.groups.init for conv in convs] == [group_count] * 2
    monkeypatch.setenv("NIRNAV_LAVA_STOCK", str(int(is_stock)))
    assert_equal_to_native(program, [inputs])


@pytest.mark.parametrize("seed", range(40))
def test_any_geometry_gives_the_ir_s_sums_in_stock_and_patched_conv(seed):
    """The output's shape is drawn freely, so the padding after each axis may have any sign."""
    from lava.proc.conv.utils import conv_scipy

    rng = np.random.default_rng(seed)
    program, _ = compile_graph(
        create_chain(create_conv(1, 1, 1, 1), create_lif((1, 4, 6)), inputs=(1, 4, 6))
    )
    shapes = [(1, 4, 6), (2, 3, 4), (2, 6, 2), (4, 2, 3), (3, 1, 8)]
    input_shape, output_shape = (shapes[index] for index in rng.integers(len(shapes), size=2))
    kernel = 2 * rng.integers(1, 128, (output_shape[0], input_shape[0], *rng.integers(1, 5, 2)))
    stride, padding = map(tuple, rng.integers([[1], [0]], 4, (2, 2)).tolist())
    weights = Convolution(kernel, input_shape, output_shape, stride, padding)
    projection = replace(program.projections[0], weights=weights, exponent=0)
    netlist = create_netlist(replace(program, projections=(projection,)))
    [conv] = (connection.kernel for connection in netlist.convolutions)
    inputs = rng.integers(-999, 999, (1, 24))
    image = netlist.create_host_signal(inputs)[0].reshape(conv.input_shape)
    expected = (weights @ inputs[0])[netlist.sites[0].neurons].reshape(output_shape[::-1])
    options = (conv.stride, conv.padding)
    assert_array_equal(convolve_image(image, conv.weights, *options), expected)
    stock = conv_scipy(
        image, conv.weights, conv.weights.shape[1:3], *options, (1, 1), conv.group_count
    )
    assert_array_equal(stock, expected)


def test_the_copies_of_a_batch_are_groups(forbid_unrolling):
    program, inputs = compile_graph(create_two_layer_graph())
    forbid_unrolling()
    assert [conv.groups.init for conv in list_convs(replicate_program(program, 3))] == [3, 3]
    assert_equal_to_native(program, [inputs[start:] for start in range(7)])


def create_delayed_input_graph():
    graph = create_two_layer_graph()
    graph.nodes |= {
        "delay": nir.Delay(np.full((2, 8, 7), 2 * DT)),
        "delayed": create_conv(4, 2, 1, 2),
        "readout_weights": create_conv(2, 3, 2, 2),
        "readout": create_neuron(nir.LI, (2, 3, 2), tau=4 * DT, r=1, v_leak=0),
        "second": nir.Output(np.array([2, 3, 2])),
    }
    graph.edges += [("input", "delay"), ("delay", "delayed"), ("delayed", "1")]
    graph.edges += [("4", "readout_weights"), ("readout_weights", "readout"), ("readout", "second")]
    return graph


def test_a_delayed_input_and_a_graded_read_out_are_exact_on_conv():
    program, inputs = compile_graph(create_delayed_input_graph())
    assert len(list_convs(program)) == 4
    assert sorted(image.lag for image in create_netlist(program).input_images) == [0, 2]
    assert_equal_to_native(program, [inputs])


def test_convolutions_run_in_a_user_s_own_lava_program(tmp_path):
    inputs = create_noise(STEP_COUNT, 2, 8, 7)
    path = tmp_path / "model.nir"
    graph = create_delayed_input_graph()
    for name, shape in {
        "0": (8, 7),
        "delayed": (8, 7),
        "3": (4, 3),
        "readout_weights": (4, 3),
    }.items():
        graph.nodes[name].input_shape = shape  # a file must have it
    nir_nav.convert(graph, path, dt=DT, calibrate=inputs)
    assert len(nir_nav.to_lava(path).netlist.convolutions) == 4
    np.save(tmp_path / "input.npy", inputs.reshape(STEP_COUNT, -1))
    command = [sys.executable, SUPPORT_DIRECTORY / "own_lava_program.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    expected = nir_nav.run(path, inputs)
    assert expected[:, :36].any() and expected[:, 36:].any()
    assert_array_equal(np.load(tmp_path / "output.npy"), expected)


def create_two_exponent_program():
    """Each convolution is two parallel projections, with exponents that are not 0."""
    program, inputs = compile_graph(create_two_layer_graph())
    projections = []
    for projection in {p.source: p for p in reversed(program.projections)}.values():
        kernel = projection.weights.kernel
        refinement = replace(projection.weights, kernel=np.flip(kernel) // 8 * 2)
        coarse = replace(projection.weights, kernel=kernel // 4 * 2)
        projections += [
            replace(projection, weights=coarse, exponent=max(projection.exponent + 1, 1)),
            replace(projection, weights=refinement, exponent=-1),
        ]
    return replace(program, projections=tuple(reversed(projections))), inputs


def test_parallel_projections_merge_in_simulation_and_keep_their_exponents_on_the_chip():
    program, inputs = create_two_exponent_program()
    assert [conv.weight_exp.init for conv in list_convs(program)] == [0, 0]
    chip_convs = list_convs(program, bridge=lambda port, *_: port)
    exponents = Counter(conv.weight_exp.init for conv in chip_convs)
    assert exponents == Counter(projection.exponent for projection in program.projections)
    assert all(np.isin(conv.weight.init, range(-256, 256, 2)).all() for conv in chip_convs)
    assert (
        len(build_processes(program, lambda port, *_: port))
        == create_netlist(program).process_count
    )
    assert_equal_to_native(program, [inputs])


def test_convolutions_are_exact_through_the_adapters_of_a_mock_chip(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT_DIRECTORY / "mock_extension"))
    monkeypatch.setenv("MOCK_CHIP_LOG", str(tmp_path / "models.txt"))
    program, inputs = create_two_exponent_program()
    assert_equal_to_native(program, [inputs], "loihi2")
    assert (tmp_path / "models.txt").read_text().count("Conv NcModelConv") == 4


def create_float_case():
    return compile_graph(create_two_layer_graph(), "float")


def create_rounded_case():
    program, inputs = compile_graph(create_two_layer_graph())
    projections = [replace(p, exponent=-2) if p.source == INPUT else p for p in program.projections]
    return replace(program, projections=tuple(projections)), inputs * 2.0 ** (
        program.projections[0].exponent + 2
    )


def create_delayed_case():
    """The direct path sets the target's latency, so the convolution takes three steps."""
    shape = (2, 4, 5)
    graph = create_chain(create_lif(shape, r=3), create_lif(shape, r=3), inputs=shape)
    graph.nodes |= {
        "delay": nir.Delay(np.full(shape, 2 * DT)),
        "conv": create_conv(2, 2, 3, 3, padding=1),
    }
    graph.edges += [("0", "delay"), ("delay", "conv"), ("conv", "1")]
    return compile_graph(graph)


def create_split_population_case():
    graph = create_two_layer_graph()
    graph.nodes["4"].tau[0] *= 2
    return compile_graph(graph)


def create_graded_source_case():
    integrator = create_neuron(nir.LI, (2, 4, 5), tau=2 * DT, r=1, v_leak=0)
    return compile_graph(
        create_chain(integrator, create_conv(2, 2, 3, 3), create_lif((2, 2, 3)), inputs=(2, 4, 5))
    )


def create_conflicting_order_case():
    """A population is written as one image and read as another, of the same size."""
    program, inputs = compile_graph(create_two_layer_graph())
    shapes = {"input_shape": (4, 6, 8), "output_shape": (3, 3, 4)}
    projections = [
        p if p.source == INPUT else replace(p, weights=replace(abs(p.weights), **shapes))
        for p in program.projections
    ]
    return replace(program, projections=tuple(projections)), inputs


def create_long_kernel_case():
    return compile_graph(create_chain(create_conv(2, 1, 128), create_lif((2, 5)), inputs=(1, 132)))


@pytest.mark.parametrize(
    ("create_case", "expected_conv_count"),
    [
        (create_float_case, 0),
        (create_rounded_case, 1),
        (create_delayed_case, 0),
        (create_split_population_case, 1),
        (create_graded_source_case, 0),
        (create_conflicting_order_case, 1),
        (create_long_kernel_case, 0),
    ],
)
def test_what_conv_cannot_compute_is_unrolled(create_case, expected_conv_count):
    program, inputs = create_case()
    convolutions = [p for p in program.projections if isinstance(p.weights, Convolution)]
    assert len({(p.source, p.target) for p in convolutions}) > expected_conv_count
    assert len(list_convs(program)) == expected_conv_count
    assert_equal_to_native(program, [inputs, inputs[3:], inputs[5:]])


@pytest.mark.parametrize(("exponent", "expected_conv_count"), [(8, 2), (9, 1)])
def test_spikes_whose_sum_may_exceed_24_bits_are_unrolled(exponent, expected_conv_count):
    program, _ = compile_graph(create_two_layer_graph())
    first, last = program.projections[0], program.projections[-1]
    weights = replace(
        last.weights, kernel=np.full((3, 4, 6, 6), 128)
    )  # a filter sums to 1.1 * 2 ** 14
    projections = (first, replace(last, weights=weights, exponent=exponent))
    assert len(list_convs(replace(program, projections=projections))) == expected_conv_count


def test_graded_values_are_unrolled_even_with_integer_weights():
    program, _ = create_graded_source_case()
    projections = tuple(replace(projection, exponent=0) for projection in program.projections)
    assert not list_convs(replace(program, projections=projections))


def test_input_is_refused_only_if_a_sum_exceeds_24_bits():
    program, _ = compile_graph(
        create_chain(create_conv(1, 1, 2), create_lif((1, 1)), inputs=(1, 2))
    )
    weights = replace(program.projections[0].weights, kernel=np.full((1, 1, 1, 2), 128))
    projection = replace(program.projections[0], weights=weights, exponent=2)
    program = replace(program, projections=(projection,))
    cancelling, largest, excessive = np.array([[[30000, -30000]], [[8192, 8191]], [[8192, 8192]]])
    scale = program.get_input_scale(INPUT)
    network = CompiledNetwork(program)
    assert_array_equal(network.encode(cancelling / scale), cancelling)
    assert_array_equal(network.encode(largest / scale), largest)
    message = "sums to 8,388,608 register units but Lava's Conv holds at most 8,388,607"
    with pytest.raises(DataError, match=message):
        network.encode(excessive / scale)
    with pytest.raises(DataError, match=message):
        create_backend("lava-sim").compile_program(program).run_batch([excessive / scale])
