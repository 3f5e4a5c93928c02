"""Random, augmented segments of a ground vehicle's training drives."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import gaussian_filter1d

from nir_nav.arrays import Floats
from nir_nav.navigation.estimation.gps import Fixes
from nir_nav.navigation.estimation.resampling import interpolate_truth
from nir_nav.navigation.estimation.wheeled import COMPASS_INDEX, WheeledFrontEnd
from nir_nav.navigation.io.recording import Recording
from nir_nav.navigation.training.recipe import Augmentation
from nir_nav.navigation.training.segments import SegmentBatch, compute_sampling_weights

MAX_IMU_BIASES = (0.5, 0.4, 0.02)  # of the first channels: m/s^2 in ax and ay, rad/s in gz
TARGET_COLUMN_COUNT = 4  # the true velocity (2) and the displacement from the last fix (2)


class DriveSampler:
    """Drives are not rotated or mirrored, because a compass's error depends on the heading."""

    def __init__(
        self,
        recordings: Sequence[Recording],
        front_end: WheeledFrontEnd,
        augmentation: Augmentation,
        step_count: int,
    ) -> None:
        self._front_end = front_end
        self._augmentation = augmentation
        self._step_count = step_count
        self._drives = [self._build_table(recording) for recording in recordings]
        self._probabilities = compute_sampling_weights(
            [len(drive) for drive in self._drives], step_count, front_end.rate
        )

    def draw_batch(self, rng: np.random.Generator, batch_size: int) -> SegmentBatch:
        front_end = self._front_end
        segments = np.stack([self._draw_segment(rng) for _ in range(batch_size)], axis=1)
        readings, targets = np.split(segments, [-TARGET_COLUMN_COUNT], axis=-1)
        features, heading, odometry = front_end.compute_features(readings)
        row_duration = front_end.steps_a_row / front_end.rate
        true_outputs = targets - np.concatenate([odometry, odometry * row_duration], axis=-1)
        return SegmentBatch(
            features, heading, true_outputs[..., : front_end.output_size] / front_end.output_units
        )

    def _build_table(self, recording: Recording) -> Floats:
        """Return the readings and the targets, as (steps, channels + TARGET_COLUMN_COUNT)."""
        front_end = self._front_end
        edges, readings = front_end.resample_readings(recording)
        truth = interpolate_truth(recording, edges)
        fixes = Fixes.from_recording(recording)
        rows = slice(None, None, front_end.steps_a_row)
        last_fixes = fixes.select_reliable(edges[rows])[:-1] if len(fixes.t) else np.nan
        displacement = truth[rows][1:] - last_fixes
        velocity = np.diff(truth, axis=0) * front_end.rate
        return np.hstack([readings, velocity, displacement.repeat(front_end.steps_a_row, axis=0)])

    def _draw_segment(self, rng: np.random.Generator) -> Floats:
        drive = self._drives[rng.choice(len(self._drives), p=self._probabilities)]
        start = rng.integers(len(drive) - self._step_count)
        segment = drive[start : start + self._step_count].copy()
        imu_channel_count = len(MAX_IMU_BIASES)
        segment[:, :imu_channel_count] += rng.uniform(-1, 1, imu_channel_count) * MAX_IMU_BIASES
        if rng.random() < self._augmentation.disturbances:
            segment[:, COMPASS_INDEX] += self._draw_compass_disturbance(rng)
        return segment

    def _draw_compass_disturbance(self, rng: np.random.Generator) -> Floats:
        """Return a temporary heading error, as nearby steel causes: (steps,) rad."""
        step_rate = self._front_end.rate
        center = rng.integers(self._step_count)
        half_width = rng.uniform(2, 15) * step_rate
        amplitude = rng.normal(0, 0.5)
        sigma = rng.uniform(0.5, 3) * step_rate
        is_disturbed = np.abs(np.arange(self._step_count) - center) < half_width
        return np.asarray(amplitude * gaussian_filter1d(1.0 * is_disturbed, sigma))
