"""A Convolution equals the matrix that it stands for, and stays a Convolution in a Program."""

import nir
import numpy as np
import pytest
import torch
from graphs import DT, assert_same_traces, create_chain, create_lif, create_noise, run_backends
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import nir_nav
from nir_nav.api.models import load_model
from nir_nav.deployment.compilation import quantize_model
from nir_nav.ir.convolution import Convolution, compose_convolutions


def draw_pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def draw_convolutions(draw, input_shape=None):
    input_shape = input_shape or (draw(st.integers(1, 3)), *draw(draw_pairs(1, 9)))
    kernel_size, stride, padding = (draw(draw_pairs(*ends)) for ends in ((1, 3), (1, 3), (0, 2)))
    sizes = (np.array(input_shape[1:]) + 2 * np.array(padding) - kernel_size) // stride + 1
    assume(sizes.min() > 0)
    rng = np.random.default_rng(draw(st.integers(0, 100)))
    kernel = rng.integers(-2, 3, (draw(st.integers(1, 3)), input_shape[0], *kernel_size)) * 1.0
    return Convolution(kernel, input_shape, (len(kernel), *sizes.tolist()), stride, padding)


@given(draw_convolutions())
def test_every_operator_equals_torchs_convolution(convolution):
    basis = torch.eye(convolution.shape[1]).double().reshape(-1, *convolution.input_shape)
    kernel = torch.tensor(convolution.kernel)
    matrix = torch.conv2d(basis, kernel, None, convolution.stride, convolution.padding)
    matrix = matrix.flatten(1).numpy().T
    vector = np.arange(convolution.shape[1])
    assert_array_equal(convolution.tocsr().toarray(), matrix)
    assert_array_equal(convolution @ vector, matrix @ vector)
    assert_array_equal(convolution.count_fan_out(), np.count_nonzero(matrix, axis=0))
    assert convolution.nnz == np.count_nonzero(matrix)


@settings(max_examples=300)
@given(st.data())
def test_a_composition_equals_the_product_of_the_matrices(data):
    inner = data.draw(draw_convolutions())
    outer = data.draw(draw_convolutions(inner.output_shape))
    composition = compose_convolutions(outer, inner)
    if outer.padding == (0, 0):
        assert composition is not None
    if composition is not None:
        assert_allclose(composition.tocsr().toarray(), (outer.tocsr() @ inner.tocsr()).toarray())


def create_network(stride, padding):
    """Graded input into a convolution, and spikes into pooling and another convolution."""
    rng = np.random.default_rng(0)
    size = (10 + 2 * padding - 3) // stride + 1
    return create_chain(
        nir.Conv2d(
            None, rng.normal(0.1, 0.3, (3, 2, 3, 3)), stride, padding, 1, 1, np.full(3, 0.1)
        ),
        create_lif((3, size, size)),
        nir.AvgPool2d(np.array([2, 2]), np.array([2, 2]), np.array([0, 0])),
        nir.Conv2d(None, rng.normal(0.6, 1, (4, 3, 3, 3)), 1, 1, 1, 1, np.zeros(4)),
        create_lif((4, size // 2, size // 2)),
        inputs=(2, 10, 10),
    )


@pytest.mark.parametrize(("stride", "padding"), [(1, 0), (1, 1), (2, 0), (2, 1)])
def test_convolutions_stay_convolutions_where_that_is_exact(stride, padding):
    inputs = create_noise(30, 2, 10, 10)
    model = nir_nav.convert(create_network(stride, padding), dt=DT, calibrate=inputs)
    projections = quantize_model(load_model(model)).projections
    is_kept = {p.target: isinstance(p.weights, Convolution) for p in projections}
    # Pooling drops the last of 5 rows, which one padded convolution would read.
    assert is_kept == {"1": True, "4": (stride, padding) != (2, 1)}
    assert_same_traces(run_backends(model, inputs, ["torch", "native"]))
    assert_same_traces(run_backends(model, inputs, ["torch", "native"], "float"))


def test_a_graph_without_stated_shapes_can_be_written(tmp_path):
    inputs = create_noise(10, 2, 10, 10)
    graph = create_chain(
        nir.Conv2d(None, np.ones((1, 2, 3, 3)), 1, 0, 1, 1, None),
        nir.Flatten(None, 0),
        create_lif(64),
        inputs=(2, 10, 10),
    )
    nir_nav.convert(graph, tmp_path / "net.nir", dt=DT, dialect="nir")
    expected = nir_nav.run(graph, inputs, dt=DT, dialect="nir")
    assert expected.any()
    assert_array_equal(nir_nav.run(tmp_path / "net.nir", inputs), expected)
