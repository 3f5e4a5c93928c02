"""Operations on a projection's weights, which are a sparse matrix or a convolution.

Both have `shape`, `nnz`, `tocsr`, `abs` and a product with a vector. Each function here returns a
convolution if the result is one, and otherwise unrolls it.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from nir_nav.arrays import Array, Floats
from nir_nav.ir.convolution import Convolution, ImageShape, compose_convolutions

type Weights = sparse.csr_matrix | Convolution


def get_values(weights: Weights) -> Array:
    """Return the stored values, flat. A convolution stores each shared weight once."""
    return weights.kernel.ravel() if isinstance(weights, Convolution) else np.asarray(weights.data)


def replace_values(weights: Weights, values: Array) -> Weights:
    """Return the same structure with other `values`, in the order of `get_values`."""
    if isinstance(weights, Convolution):
        return replace(weights, kernel=values.reshape(weights.kernel.shape))
    return sparse.csr_matrix((values, weights.indices, weights.indptr), weights.shape)


def locate_values(weights: Weights) -> tuple[Array, Array]:
    """Return each stored value's target and source; for a convolution, its channels' first."""
    if not isinstance(weights, Convolution):
        return np.repeat(np.arange(weights.shape[0]), np.diff(weights.indptr)), weights.indices
    filters, channels = np.indices(weights.kernel.shape)[:2].reshape(2, -1)
    target_count, source_count = weights.shape
    return (
        filters * (target_count // weights.output_shape[0]),
        channels * (source_count // weights.input_shape[0]),
    )


def count_stored_values(weights: Weights) -> int:
    return int(
        np.count_nonzero(weights.kernel) if isinstance(weights, Convolution) else weights.nnz
    )


def sum_by_target(weights: Weights, values: Array) -> Floats:
    """Return (targets,): the sum of `values`, one per stored value, over each target's synapses."""
    return np.asarray(replace_values(weights, values) @ np.ones(weights.shape[1]))


def count_fan_in(weights: Weights) -> Array:
    return sum_by_target(weights, 1.0 * (get_values(weights) != 0)).astype(np.int64)


def count_fan_out(weights: Weights) -> Array:
    if isinstance(weights, Convolution):
        return weights.count_fan_out()
    return np.bincount(weights.indices, minlength=weights.shape[1])


def drop_zeros(weights: Weights) -> Weights:
    """Return `weights`, or a copy of a matrix with sorted indices and no stored zeros."""
    if isinstance(weights, Convolution) or (weights.has_sorted_indices and weights.data.all()):
        return weights
    weights = sparse.csr_matrix(weights, copy=True)
    weights.eliminate_zeros()
    weights.sort_indices()
    return weights


def scale_weights(weights: Weights, target_gains: Floats, source_gains: Floats) -> Weights:
    """Return diag(target_gains) @ weights @ diag(source_gains), in float64."""
    weights = unroll_unless_uniform(weights, target_gains, source_gains)
    targets, sources = locate_values(weights)
    return replace_values(
        weights, get_values(weights) * target_gains[targets] * source_gains[sources]
    )


def unroll_unless_uniform(weights: Weights, by_target: Array, by_source: Array) -> Weights:
    """Weights can be shared only where both vectors are constant within each channel."""
    if isinstance(weights, Convolution) and not (
        _is_uniform(by_target, weights.output_shape) and _is_uniform(by_source, weights.input_shape)
    ):
        return weights.tocsr()
    return weights


def match_structures(left: Weights, right: Weights) -> tuple[Weights, Weights]:
    """Return two convolutions of the same geometry, or else two matrices."""
    are_convolutions = isinstance(left, Convolution) and isinstance(right, Convolution)
    if are_convolutions and left.geometry == right.geometry:
        return left, right
    return left.tocsr(), right.tocsr()


def add_weights(left: Weights, right: Weights) -> Weights:
    left, right = match_structures(left, right)
    if isinstance(left, Convolution):
        return replace(left, kernel=left.kernel + right.kernel)
    return left + right


def subtract_weights(left: Weights, right: Weights) -> Weights:
    return add_weights(left, replace_values(right, -get_values(right)))


def multiply_convolution(left: Weights, right: Weights) -> Convolution | None:
    """Return `left @ right` if it is a convolution; otherwise None, and nothing is unrolled."""
    if isinstance(left, Convolution) and isinstance(right, Convolution):
        return compose_convolutions(left, right)
    if isinstance(left, Convolution):
        gains = _get_channel_gains(right, left.input_shape)
        return None if gains is None else replace(left, kernel=left.kernel * gains[:, None, None])
    if isinstance(right, Convolution):
        gains = _get_channel_gains(left, right.output_shape)
        if gains is not None:
            return replace(right, kernel=right.kernel * gains[:, None, None, None])
    return None


def _get_channel_gains(matrix: sparse.csr_matrix, shape: ImageShape) -> Floats | None:
    """Return (channels,) if `matrix` multiplies each channel by a constant."""
    if matrix.shape[0] != matrix.shape[1]:
        return None
    diagonal = matrix.diagonal()
    if np.count_nonzero(diagonal) != np.count_nonzero(matrix.data) or not _is_uniform(
        diagonal, shape
    ):
        return None
    return np.asarray(diagonal.reshape(shape[0], -1)[:, 0])


def _is_uniform(vector: Array, shape: ImageShape) -> bool:
    channels = vector.reshape(shape[0], -1)
    return bool((channels == channels[:, :1]).all())
