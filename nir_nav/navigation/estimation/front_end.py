"""The gravity-aligned front end, for a device that is carried in any orientation."""

from collections.abc import Callable, Sequence
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field, PositiveFloat

from nir_nav.arrays import Floats
from nir_nav.kernels.caching import cached_njit
from nir_nav.navigation.estimation import levelling, plausibility
from nir_nav.navigation.estimation.comparison import iterate_parts
from nir_nav.navigation.estimation.faults import repair_recording
from nir_nav.navigation.estimation.frames import BaseFrontEnd, Frames, FrameStream
from nir_nav.navigation.estimation.gaps import (
    YAW_RATE,
    GapFiller,
    check_total_gap,
    find_gap_steps,
    report_gaps,
)
from nir_nav.navigation.estimation.geometry import rotate_by_quaternions, rotate_rows_about_z
from nir_nav.navigation.estimation.levelling import QUATERNION, AttitudeFilter, Levelling
from nir_nav.navigation.estimation.resampling import Resampler, compute_step_edges
from nir_nav.navigation.io.recording import (
    ACCELERATION,
    ANGULAR_RATE,
    GRAVITY,
    ORIENTATION,
    Recording,
)
from nir_nav.series import CHUNK_STEP_COUNT, iterate_slices

# The filter state has a row for the heading, then a low-pass and a band-pass row for each band.
HEADING_ROW, FIRST_BAND_ROW = 0, 1
INTEGRATED_YAW, SMOOTHED_YAW = 0, 1  # columns of the heading row


class FrontEnd(BaseFrontEnd):
    """Linear acceleration and angular rate, in a level frame that rotates with the carrier.

    The frame's heading is the smoothed integral of the yaw rate. For any orientation of the
    device, the direction of walking then changes slowly in this frame, so the network can
    integrate over many strides and need not learn to rotate its state.
    """

    longest_gap: ClassVar[float] = 1.0

    kind: Literal["gravity-aligned"] = "gravity-aligned"
    rate: float = Field(50.0, ge=1, le=1000)  # Hz
    acceleration_unit: PositiveFloat = 2.0  # m/s^2 for an input of 1
    angular_rate_unit: PositiveFloat = 1.0  # rad/s for an input of 1
    heading_tau: PositiveFloat = 0.2  # s
    knee: PositiveFloat = 2.0  # inputs are compressed above this magnitude
    bands: tuple[PositiveFloat, ...] = ()  # s; each adds the motion band-passed at that time scale
    # "device": the log's orientation if it has one, otherwise VQF's. The others always use VQF,
    # without and with mx, my, mz.
    orientation: Literal["device", "vqf", "magnetometer"] = "device"
    levelling: Levelling | None = None  # stabilizes that orientation with the gyroscope

    @property
    def channels(self) -> tuple[str, ...]:
        return ACCELERATION + ANGULAR_RATE + ORIENTATION

    @property
    def input_size(self) -> int:
        return 6 * (1 + len(self.bands))

    def count_multiplications(self, rotations: int) -> float:
        """Count two samples per step rotated by a quaternion (15 per vector) and averaged, and two
        filters per band; then per rotation, every vector rotated (4) and compressed (8), and the
        output.
        """
        attitude_count = (
            2 * levelling.MULTIPLICATIONS_PER_SAMPLE
            + levelling.MULTIPLICATIONS_PER_SECOND / self.rate
        )
        shared_count = (
            2 * (2 * 15 + 6) + 12 * len(self.bands) + (attitude_count if self.levelling else 0)
        )
        return shared_count + rotations * (4 * self.input_size + 4)

    def compute_frames(self, recording: Recording, yaws: Sequence[float] = (0.0,)) -> list[Frames]:
        recording = self._repair_recording(recording)
        edges, motion = self._resample_world_motion(recording)
        is_gap = find_gap_steps(recording.t, edges, self.longest_gap)
        features_by_yaw = (_LazyFeatures(self, motion, yaw) for yaw in yaws)
        return [
            Frames(
                edges,
                features,
                features.heading,
                acceleration=motion[:, :2],
                is_gap=is_gap,
                notes=recording.notes,
            )
            for features in features_by_yaw
        ]

    def compute_velocity(self, frames: Frames, output: Floats) -> Floats:
        return rotate_rows_about_z(output, frames.heading)

    def compute_world_motion(self, recording: Recording) -> tuple[Floats, Floats]:
        """Return the step edges, and (steps, 6) acceleration in m/s^2 and angular rate in rad/s,
        world frame.
        """
        return self._resample_world_motion(self._repair_recording(recording))

    def _repair_recording(self, recording: Recording) -> Recording:
        plausibility.check_sample_rate(recording, min_rate=self.rate / 2)
        check_total_gap(recording, self.longest_gap)
        compute_step_edges(recording, self.rate)  # rejects a recording too short to be checked
        return repair_recording(
            report_gaps(recording, self.longest_gap),
            uses_orientation=self.orientation == "device",
            uses_magnetometer=self.orientation == "magnetometer",
        )

    def _resample_world_motion(self, recording: Recording) -> tuple[Floats, Floats]:
        compute_motion = self._create_motion_stream(Resampler(self.rate, 6))
        motion = [compute_motion(part.t, _read_samples(part)) for part in iterate_parts(recording)]
        return compute_step_edges(recording, self.rate), np.concatenate(motion)

    def _create_motion_stream(self, resampler: Resampler) -> Callable[[Floats, Floats], Floats]:
        """Return a function from each chunk's times and `channels` to the motion of its steps."""
        rotate_to_world = (
            AttitudeFilter(self.levelling).rotate_to_world if self.levelling else _rotate_to_world
        )
        gap_filler = GapFiller()
        return lambda t, samples: resampler.resample_chunk(
            *gap_filler.fill_gaps(t, rotate_to_world(t, samples), samples[:, QUATERNION:])
        )

    def compute_features(self, motion: Floats, yaw: float = 0.0) -> tuple[Floats, Floats]:
        """Return the features and the heading (steps, ...) for world motion (steps, ..., 6)."""
        batch = np.ascontiguousarray(motion).reshape(len(motion), -1, 6)
        state = self._create_state(batch.shape[1])
        features, heading = _compute_features(batch, state, yaw, *self._pack_parameters())
        return features.reshape(*motion.shape[:-1], -1), heading.reshape(motion.shape[:-1])

    def create_frame_stream(self, yaws: Sequence[float]) -> FrameStream:
        resampler = Resampler(self.rate, 6)
        parameters = self._pack_parameters()
        compute_motion = self._create_motion_stream(resampler)
        states = [self._create_state(1) for _ in yaws]

        def compute_chunk_frames(t: Floats, values: Floats) -> list[Frames]:
            motion = compute_motion(t, values)
            if not len(motion):
                return []
            edges = resampler.get_last_edges(len(motion))
            acceleration = motion[:, :2].copy()
            frames = []
            for state, yaw in zip(states, yaws, strict=True):
                features, heading = _compute_features(
                    motion.reshape(-1, 1, 6), state, yaw, *parameters
                )
                frames.append(
                    Frames(edges, features[:, 0], heading[:, 0], acceleration=acceleration)
                )
            return frames

        return compute_chunk_frames

    def _create_state(self, batch_size: int) -> Floats:
        return np.zeros((batch_size, FIRST_BAND_ROW + 2 * len(self.bands), 6))

    def _pack_parameters(self) -> tuple[Floats, Floats]:
        scalars = (
            self.rate,
            self.heading_tau,
            self.acceleration_unit,
            self.angular_rate_unit,
            self.knee,
        )
        return np.array(scalars), np.array(self.bands, dtype=np.float64)


class _LazyFeatures:
    """A Series that is computed on access, from the filter state at the start of each chunk.

    Stored in full, it would be several times the size of the motion, for each rotation.
    """

    def __init__(self, front_end: FrontEnd, motion: Floats, yaw: float) -> None:
        self._motion = motion[:, None]
        self._yaw = yaw
        self._parameters = front_end._pack_parameters()
        self._chunk_states = []
        self.heading = np.empty(len(motion))
        state = front_end._create_state(1)
        for steps in iterate_slices(len(motion), CHUNK_STEP_COUNT):
            self._chunk_states.append(state.copy())
            _, heading = _filter_motion(self._motion[steps], state, yaw, *self._parameters)
            self.heading[steps] = heading[:, 0]

    def __len__(self) -> int:
        return len(self._motion)

    def __getitem__(self, steps: slice) -> Floats:
        start, stop, _ = steps.indices(len(self))
        chunk_index = min(start // CHUNK_STEP_COUNT, len(self._chunk_states) - 1)
        chunk_start = chunk_index * CHUNK_STEP_COUNT
        motion = self._motion[chunk_start:stop]
        state = self._chunk_states[chunk_index].copy()
        features, _ = _compute_features(motion, state, self._yaw, *self._parameters)
        return features[start - chunk_start :, 0]


def _read_samples(recording: Recording) -> Floats:
    quaternions = plausibility.normalize_quaternions(recording, recording.dense(ORIENTATION))
    return np.hstack([recording.dense(ACCELERATION + ANGULAR_RATE), quaternions])


@cached_njit()
def _rotate_to_world(t: Floats, samples: Floats) -> Floats:
    """As `AttitudeFilter.rotate_to_world`, but by each sample's own quaternion."""
    motion = rotate_by_quaternions(samples[:, :QUATERNION], samples[:, QUATERNION:])
    motion[:, 2] -= GRAVITY
    return motion


@cached_njit(nogil=True)
def _filter_motion(
    motion: Floats, state: Floats, yaw: float, scalars: Floats, bands: Floats
) -> tuple[Floats, Floats]:
    """Return `motion` (steps, batch, 6) with its bands appended, world frame, and the heading."""
    step_count, batch_size = motion.shape[:2]
    rate, heading_tau = scalars[:2]
    features = np.empty((step_count, batch_size, 6 * (1 + len(bands))))
    heading = np.empty((step_count, batch_size))
    for step in range(step_count):
        for batch_index in range(batch_size):
            integrated_yaw = (
                state[batch_index, HEADING_ROW, INTEGRATED_YAW]
                + motion[step, batch_index, YAW_RATE] / rate
            )
            smoothed_yaw = state[batch_index, HEADING_ROW, SMOOTHED_YAW]
            smoothed_yaw += min(1.0, 1 / (rate * heading_tau)) * (integrated_yaw - smoothed_yaw)
            state[batch_index, HEADING_ROW, INTEGRATED_YAW] = integrated_yaw
            state[batch_index, HEADING_ROW, SMOOTHED_YAW] = smoothed_yaw
            heading[step, batch_index] = yaw + smoothed_yaw
            for channel in range(6):
                features[step, batch_index, channel] = motion[step, batch_index, channel]
            for band in range(len(bands)):
                smoothing_factor = min(1.0, 1 / (rate * bands[band]))
                low_pass_row = FIRST_BAND_ROW + 2 * band
                band_pass_row = low_pass_row + 1
                gain = max(2.0, 4 * bands[band])  # restores about the motion's amplitude
                for channel in range(6):
                    value = motion[step, batch_index, channel]
                    low_pass = state[batch_index, low_pass_row, channel]
                    band_pass = state[batch_index, band_pass_row, channel]
                    low_pass += smoothing_factor / 2 * (value - low_pass)
                    band_pass += smoothing_factor * (value - low_pass - band_pass)
                    state[batch_index, low_pass_row, channel] = low_pass
                    state[batch_index, band_pass_row, channel] = band_pass
                    features[step, batch_index, 6 * band + 6 + channel] = band_pass * gain
    return features, heading


@cached_njit(nogil=True)
def _compute_features(
    motion: Floats, state: Floats, yaw: float, scalars: Floats, bands: Floats
) -> tuple[Floats, Floats]:
    """As `_filter_motion`, but rotated into the heading's frame and in the network's units."""
    features, heading = _filter_motion(motion, state, yaw, scalars, bands)
    acceleration_unit, angular_rate_unit, knee = scalars[2:]
    for step in range(len(motion)):
        for batch_index in range(motion.shape[1]):
            vectors = features[step, batch_index]
            angle = heading[step, batch_index]
            cos = np.cos(angle)
            sin = np.sin(angle)
            for offset in range(0, len(vectors), 3):
                x = vectors[offset]
                y = vectors[offset + 1]
                z = vectors[offset + 2]
                unit = angular_rate_unit if offset % 6 else acceleration_unit
                # Compress the norm logarithmically: running has 30 times a slow walk's amplitude.
                norm = max(np.sqrt(x * x + y * y + z * z) / (unit * knee), 1e-6)
                gain = np.log(norm + np.sqrt(norm * norm + 1)) / (norm * unit)
                vectors[offset] = gain * (cos * x + sin * y)
                vectors[offset + 1] = gain * (cos * y - sin * x)
                vectors[offset + 2] = gain * z
    return features, heading
