"""Random, augmented segments of the training walks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter1d

from nir_nav.arrays import Floats
from nir_nav.errors import DataError
from nir_nav.navigation.estimation.front_end import FrontEnd
from nir_nav.navigation.estimation.gaps import find_gap_steps
from nir_nav.navigation.estimation.geometry import rotate_about_z
from nir_nav.navigation.estimation.resampling import interpolate_truth
from nir_nav.navigation.io.recording import GRAVITY, Recording
from nir_nav.navigation.training.recipe import Augmentation

OVERSAMPLING = 2  # relative to the model's rate, so that resampling for tempo smooths little
SENSOR_NOISE_STD = np.array([0.02] * 3 + [0.003] * 3)  # m/s^2 and rad/s; nonzero input in pauses
# A walk's columns: acceleration (3), angular rate (3) and velocity (2), in the world frame.
ANGULAR_RATE_OFFSET = 3
VELOCITY_OFFSET = 6


@dataclass(frozen=True, eq=False)
class SegmentBatch:
    """features: (steps, batch, inputs). heading: (steps, batch) rad.

    true_outputs: (steps, batch, outputs), in the world frame; NaN where the truth has a gap.
    """

    features: Floats
    heading: Floats
    true_outputs: Floats


def compute_sampling_weights(lengths: Sequence[int], segment_length: float, rate: float) -> Floats:
    """Return probabilities proportional to `lengths`, and 0 for those up to `segment_length`.

    Lengths are in samples at `rate` Hz.
    """
    usable_lengths = np.array(lengths) * (np.array(lengths) > segment_length)
    if not usable_lengths.any():
        raise DataError(
            f"no training recording lasts the {segment_length / rate:.0f} s of one segment (the "
            f"longest lasts {max(lengths, default=0) / rate:.0f} s); record for longer, or lower "
            f"training.chunks in the recipe"
        )
    return np.asarray(usable_lengths / usable_lengths.sum())


class WalkSampler:
    def __init__(
        self,
        recordings: Sequence[Recording],
        front_end: FrontEnd,
        augmentation: Augmentation,
        step_count: int,
    ) -> None:
        self._front_end = front_end
        self._augmentation = augmentation
        self._warm_up_step_count = round(augmentation.lead * front_end.rate)
        self._total_step_count = step_count + self._warm_up_step_count
        oversampled = front_end.model_copy(update={"rate": front_end.rate * OVERSAMPLING})
        self._cumulative_walks = []  # each (samples, 8): cumulative sums of a walk's columns
        for recording in recordings:
            edges, motion = oversampled.compute_world_motion(recording)
            motion_sums = np.concatenate(
                [np.zeros((1, motion.shape[1])), np.cumsum(motion, axis=0)]
            )
            velocity_sums = interpolate_truth(recording, edges) * oversampled.rate
            is_gap = find_gap_steps(recording.t, edges, front_end.longest_gap)
            if is_gap is not None:  # sparse truth is interpolated even where the IMU has a gap
                velocity_sums[1:][is_gap] = np.nan
            self._cumulative_walks.append(np.hstack([motion_sums, velocity_sums]))
        segment_length = step_count * OVERSAMPLING * np.exp(augmentation.tempo) + 2
        self._probabilities = compute_sampling_weights(
            [len(walk) for walk in self._cumulative_walks], segment_length, oversampled.rate
        )

    def draw_batch(self, rng: np.random.Generator, batch_size: int) -> SegmentBatch:
        segments = np.stack([self._draw_segment(rng) for _ in range(batch_size)], axis=1)
        motion, velocity = np.split(segments, [VELOCITY_OFFSET], axis=-1)
        arrays = (*self._front_end.compute_features(motion), velocity)
        return SegmentBatch(*(array[self._warm_up_step_count :] for array in arrays))

    def _draw_segment(self, rng: np.random.Generator) -> Floats:
        """Return the augmented acceleration, angular rate and velocity, as (steps, 8)."""
        limits = self._augmentation
        step_count = self._total_step_count
        walks = self._cumulative_walks
        walk = walks[rng.choice(len(walks), p=self._probabilities)]
        tempo, stride = np.exp(rng.uniform(-1, 1, 2) * [limits.tempo, limits.stride])
        samples_per_step = tempo * OVERSAMPLING
        # Negative if only a part of the warm-up fits in the walk.
        max_start = len(walk) - 2 - step_count * samples_per_step
        start = rng.uniform(min(max_start, 0), max_start)
        edges = np.maximum(start + np.arange(step_count + 1) * samples_per_step, 0)
        indices = edges.astype(int)
        sums = walk[indices] + (edges - indices)[:, None] * (walk[indices + 1] - walk[indices])
        acceleration, angular_rate, velocity = np.split(
            np.diff(sums, axis=0) / samples_per_step, [ANGULAR_RATE_OFFSET, VELOCITY_OFFSET], axis=1
        )
        acceleration *= stride * tempo**2
        acceleration[:, 2] *= stride  # an inverted pendulum's height varies with the stride squared
        angular_rate *= tempo
        velocity *= stride * tempo
        if rng.random() < limits.straightening:
            self._straighten_path(rng, acceleration, angular_rate, velocity)
        if rng.random() < limits.pauses:
            self._insert_pause(rng, acceleration, angular_rate, velocity)
        if rng.random() < 0.5:  # mirror y
            acceleration = acceleration * [1, -1, 1]
            angular_rate = angular_rate * [-1, 1, -1]  # a pseudovector
            velocity = velocity * [1, -1]
        yaw = rng.uniform(0, 2 * np.pi)
        motion = np.hstack([rotate_about_z(acceleration, yaw), rotate_about_z(angular_rate, yaw)])
        tilt_bias = GRAVITY * limits.tilt
        max_biases = [tilt_bias, tilt_bias, limits.acceleration_bias] + [limits.rate_bias] * 3
        motion += rng.uniform(-1, 1, len(max_biases)) * max_biases
        motion += rng.standard_normal(motion.shape) * SENSOR_NOISE_STD * rng.random()
        return np.hstack([motion, rotate_about_z(velocity, yaw)])

    def _straighten_path(
        self, rng: np.random.Generator, acceleration: Floats, angular_rate: Floats, velocity: Floats
    ) -> None:
        """Remove most of the yaw rate and of its centripetal acceleration, in place.

        Truth comes from motion-capture rooms. A network trained only on circular paths learns
        that velocity averages to zero, and underestimates it on a straight path.
        """
        step_rate = self._front_end.rate
        removed_fraction = min(1.0, rng.uniform(0.5, 1.5))
        yaw_rate = -removed_fraction * gaussian_filter1d(angular_rate[:, 2], 0.5 * step_rate)
        yaw = np.cumsum(yaw_rate) / step_rate
        acceleration[:, :2] += yaw_rate[:, None] * rotate_about_z(
            np.nan_to_num(velocity), np.pi / 2
        )
        angular_rate[:, 2] += yaw_rate
        for vectors in (acceleration, angular_rate, velocity):
            vectors[:] = rotate_about_z(vectors, yaw)

    def _insert_pause(
        self, rng: np.random.Generator, acceleration: Floats, angular_rate: Floats, velocity: Floats
    ) -> None:
        """Ramp the motion to zero and back, in place, and add the acceleration of the ramps."""
        t = np.arange(self._total_step_count) / self._front_end.rate
        center = rng.uniform(0, t[-1])
        half_duration = rng.uniform(0.5, max(t[-1] / 3, 0.5))
        ramp_duration = rng.uniform(0.7, 2.0)
        ramp = np.clip((np.abs(t - center) - half_duration) / ramp_duration, 0, 1)
        envelope = (ramp**2 * (3 - 2 * ramp))[:, None]
        acceleration *= envelope
        acceleration[:, :2] += np.gradient(envelope, t, axis=0) * np.nan_to_num(velocity)
        angular_rate *= envelope
        velocity *= envelope
