"""The gyroscope, the orientation and the accelerometer, compared over short blocks of samples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy.spatial.transform import Rotation

from nir_nav.arrays import Array, Floats
from nir_nav.kernels.caching import cached_njit
from nir_nav.navigation.estimation.geometry import rotate_by_quaternions
from nir_nav.navigation.io.recording import ACCELERATION, ANGULAR_RATE, ORIENTATION, Recording
from nir_nav.series import iterate_slices

BLOCK_DURATION = 0.1  # s
MAX_BLOCK_SAMPLE_COUNT = 20  # timestamps in minutes must not lengthen a block
CHUNK_BLOCK_COUNT = 10_000  # processed at once, which bounds the memory
CHUNK_SAMPLE_COUNT = 400_000  # likewise
MAX_INTERVAL = 0.1  # s; the gyroscope's integral over a longer interval is unknown


@dataclass(frozen=True, eq=False)
class SensorComparison:
    """Rotations are (blocks, 3) rotation vectors in rad, and zero in a block that has a gap.

    indices, t: (blocks + 1,) the samples that bound the blocks, and their times.
    gyroscope, orientation: the rotation that each measures, device frame.
    residual: the orientation's rotation beyond the gyroscope's, world frame.
    force: (blocks, 3) m/s^2, the mean specific force, world frame.
    """

    indices: Array
    t: Floats
    gyroscope: Floats
    orientation: Floats
    residual: Floats
    force: Floats

    @cached_property
    def block_duration(self) -> float:
        return max(float(np.median(np.diff(self.t))), 1e-9)

    def count_blocks(self, duration: float) -> int:
        """Return the number of blocks in `duration` s: at least one, and at most all."""
        return int(np.clip(round(duration / self.block_duration), 1, len(self.residual)))

    def sum_windows(self, values: Floats, duration: float) -> Floats:
        """Return the sums of `values` (blocks, ...) over `duration` s from each block on.

        There is one sum for each window that fits, or one of all blocks if none does.
        """
        length = self.count_blocks(duration)
        sums = np.cumsum(np.concatenate([np.zeros_like(values[:1]), values]), axis=0)
        return np.asarray(sums[length:] - sums[:-length])


def iterate_parts(recording: Recording) -> Iterator[Recording]:
    """Yield consecutive parts of similar length, so that a long log is never copied whole."""
    part_count = len(recording.t) // CHUNK_SAMPLE_COUNT + 1
    bounds = np.linspace(0, len(recording.t), part_count + 1).astype(int)
    return (recording.part(slice(start, stop)) for start, stop in pairwise(bounds))


def read_attitude(recording: Recording) -> Rotation:
    return Rotation.from_quat(recording.dense(ORIENTATION), scalar_first=True)


def replace_rows(
    recording: Recording, names: Sequence[str], rows: slice | Array, values: Floats
) -> Recording:
    """Return a copy with `values` (rows, len(names)) in those channels, which may be new."""
    channels = dict(recording.channels)
    for name, column in zip(names, values.T, strict=True):
        channels[name] = np.array(channels.get(name, np.zeros(len(recording.t))), np.float64)
        channels[name][rows] = column
    return replace(recording, channels=channels)


def compare_sensors(recording: Recording, stride: int | None = None) -> SensorComparison:
    """stride: the samples in a block; by default those of BLOCK_DURATION."""
    t = recording.t
    intervals = np.diff(t)
    mean_interval = max(np.minimum(intervals, np.quantile(intervals, 0.99)).mean(), 1e-9)
    max_stride = min(MAX_BLOCK_SAMPLE_COUNT, len(intervals))
    stride = stride or int(np.clip(round(BLOCK_DURATION / mean_interval), 1, max_stride))
    max_interval = max(MAX_INTERVAL, 2 * mean_interval)
    indices = np.arange(0, len(t), stride)
    chunks = [
        _compare_chunk(
            recording.part(slice(blocks.start * stride, blocks.stop * stride + 1)),
            stride,
            max_interval,
        )
        for blocks in iterate_slices(len(indices) - 1, CHUNK_BLOCK_COUNT)
    ]
    return SensorComparison(indices, t[indices], *map(np.concatenate, zip(*chunks, strict=True)))


def _compare_chunk(recording: Recording, stride: int, max_interval: float) -> tuple[Floats, ...]:
    quaternions = recording.dense(ORIENTATION)
    block_count = (len(recording.t) - 1) // stride
    rows = slice(block_count * stride)
    force = rotate_by_quaternions(recording.dense(ACCELERATION), quaternions)
    mean_force = force[rows].reshape(block_count, stride, 3).mean(axis=1)
    attitude = Rotation.from_quat(quaternions[::stride], scalar_first=True)
    increments = integrate_gyroscope(recording.t, recording.dense(ANGULAR_RATE))[::stride]
    integral = Rotation.from_quat(increments, scalar_first=True)
    gyroscope = integral[:-1].inv() * integral[1:]
    orientation = attitude[:-1].inv() * attitude[1:]
    residual = attitude[1:] * (attitude[:-1] * gyroscope).inv()
    is_gapless = np.diff(recording.t)[rows].reshape(block_count, stride).max(axis=1) <= max_interval
    rotations = (gyroscope, orientation, residual)
    return *(rotation.as_rotvec() * is_gapless[:, None] for rotation in rotations), mean_force


@cached_njit()
def integrate_gyroscope(t: Floats, angular_rate: Floats) -> Floats:
    """Return (n, 4) w, x, y, z: from each sample's device frame to the first sample's."""
    quaternions = np.zeros((len(t), 4))
    quaternions[0, 0] = 1.0
    for row in range(1, len(t)):
        half_step = 0.25 * (t[row] - t[row - 1])
        b = (angular_rate[row, 0] + angular_rate[row - 1, 0]) * half_step
        c = (angular_rate[row, 1] + angular_rate[row - 1, 1]) * half_step
        d = (angular_rate[row, 2] + angular_rate[row - 1, 2]) * half_step
        half_angle = max(np.sqrt(b * b + c * c + d * d), 1e-12)
        a = np.cos(half_angle)
        scale = np.sin(half_angle) / half_angle
        w, x, y, z = quaternions[row - 1]
        quaternions[row, 0] = w * a - scale * (x * b + y * c + z * d)
        quaternions[row, 1] = x * a + scale * (w * b + y * d - z * c)
        quaternions[row, 2] = y * a + scale * (w * c + z * b - x * d)
        quaternions[row, 3] = z * a + scale * (w * d + x * c - y * b)
    return quaternions
