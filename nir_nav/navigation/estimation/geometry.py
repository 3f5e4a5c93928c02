"""Rotations of arrays of vectors."""

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.kernels.caching import cached_njit


def rotate_about_z(vectors: Floats, angle: Floats | float) -> Floats:
    """Rotate (..., 2 or 3) vectors counterclockwise about the vertical by `angle` (...) rad."""
    shape = np.shape(vectors)
    rows = np.array(vectors, np.float64, order="C").reshape(-1, shape[-1])
    angles = np.full(shape[:-1], angle, np.float64).ravel()
    return rotate_rows_about_z(rows, angles).reshape(shape)


@cached_njit()
def rotate_rows_about_z(vectors: Floats, angles: Floats) -> Floats:
    """As `rotate_about_z` for (n, 2 or 3) and (n,), with a fraction of the call overhead."""
    rotated = vectors.copy()
    for row, angle in enumerate(angles):
        x = vectors[row, 0]
        y = vectors[row, 1]
        cos = np.cos(angle)
        sin = np.sin(angle)
        rotated[row, 0] = cos * x - sin * y
        rotated[row, 1] = sin * x + cos * y
    return rotated


@cached_njit()
def rotate_by_quaternions(vectors: Floats, quaternions: Floats) -> Floats:
    """Rotate each vector of (n, 3 * k) by its row's quaternion: w, x, y, z, of any norm."""
    rotated = np.empty(vectors.shape)
    for row in range(len(vectors)):
        w = quaternions[row, 0]
        x = quaternions[row, 1]
        y = quaternions[row, 2]
        z = quaternions[row, 3]
        scale = 2 / (w * w + x * x + y * y + z * z)
        for offset in range(0, vectors.shape[1], 3):
            vector_x = vectors[row, offset]
            vector_y = vectors[row, offset + 1]
            vector_z = vectors[row, offset + 2]
            cross_x = scale * (y * vector_z - z * vector_y)
            cross_y = scale * (z * vector_x - x * vector_z)
            cross_z = scale * (x * vector_y - y * vector_x)
            rotated[row, offset] = vector_x + w * cross_x + y * cross_z - z * cross_y
            rotated[row, offset + 1] = vector_y + w * cross_y + z * cross_x - x * cross_z
            rotated[row, offset + 2] = vector_z + w * cross_z + x * cross_y - y * cross_x
    return rotated
