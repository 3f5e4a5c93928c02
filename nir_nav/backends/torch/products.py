"""A projection's weights times a batch of source values, in float64."""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from nir_nav.ir.convolution import Convolution
from nir_nav.ir.program import Projection

MIN_DENSE_DENSITY = 0.1


def create_product(projection: Projection) -> Callable[[Tensor], Tensor]:
    """Return a function from (batch, sources) to (batch, targets).

    If the projection rounds its products, that includes its exponent and its offset.
    """
    if projection.rounds_products:
        return _create_rounded_product(projection)
    if isinstance(projection.weights, Convolution):
        kernel = torch.tensor(projection.weights.kernel, dtype=torch.float64)
        return partial(_convolve_batch, projection.weights, kernel)
    matrix = _convert_matrix(projection.weights)
    return lambda sources: (matrix @ sources.T).T


def _convert_matrix(weights: sparse.csr_matrix) -> Tensor:
    matrix = weights.astype(np.float64)
    if matrix.nnz > MIN_DENSE_DENSITY * matrix.shape[0] * matrix.shape[1]:
        return torch.from_numpy(matrix.toarray())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # that sparse tensors are in beta
        return torch.sparse_csr_tensor(matrix.indptr, matrix.indices, matrix.data, matrix.shape)


def _convolve_batch(convolution: Convolution, kernel: Tensor, sources: Tensor) -> Tensor:
    padding = []  # torch lists the last axis first
    for axis in (1, 0):
        last_position = (convolution.output_shape[1 + axis] - 1) * convolution.stride[axis]
        span = last_position + kernel.shape[2 + axis]
        before = convolution.padding[axis]
        padding += [before, max(span - before - convolution.input_shape[1 + axis], 0)]
    images = functional.pad(sources.reshape(-1, *convolution.input_shape), padding)
    _, height, width = convolution.output_shape
    return torch.conv2d(images, kernel, stride=convolution.stride)[..., :height, :width].flatten(1)


def _create_rounded_product(projection: Projection) -> Callable[[Tensor], Tensor]:
    entries = projection.weights.tocsr().tocoo()
    unit = 2.0**projection.exponent
    rows, columns = (torch.tensor(indices, dtype=torch.int64) for indices in entries.coords)
    weights = torch.tensor(entries.data * unit)
    offset = _round_half_away(torch.tensor(projection.rounding_offset * unit, dtype=torch.float64))

    def compute_sums(sources: Tensor) -> Tensor:
        products = _round_half_away(sources[:, columns] * weights)
        return (
            sources.new_zeros(len(sources), entries.shape[0]).index_add_(1, rows, products) + offset
        )

    return compute_sums


def _round_half_away(values: Tensor) -> Tensor:
    return values.sign() * (values.abs() + 0.5).floor()
