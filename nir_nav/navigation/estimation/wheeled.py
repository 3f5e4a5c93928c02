"""The front end for a vehicle with a compass, and optionally wheel speeds and an optical gyro."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np
from numba import njit
from pydantic import Field, PositiveFloat

from nir_nav.arrays import Floats
from nir_nav.errors import DataError, ModelError
from nir_nav.kernels.caching import cached_njit
from nir_nav.navigation.estimation import plausibility
from nir_nav.navigation.estimation.frames import BaseFrontEnd, Frames, FrameStream
from nir_nav.navigation.estimation.gaps import check_total_gap, find_gap_steps, report_gaps
from nir_nav.navigation.estimation.geometry import rotate_rows_about_z
from nir_nav.navigation.estimation.resampling import Resampler, compute_step_edges
from nir_nav.navigation.io.recording import GYRO_YAW, WHEELS, YAW, Recording

Sensors = Literal["imu", "imu+wheels", "imu+wheels+gyro"]

MAX_SPEED = 70.0  # m/s
DRIFT_TAUS = (3.0, 12.0)  # s over which the compass is compared with each other heading source
AX, AY, GZ, COMPASS_INDEX, LEFT_WHEEL, RIGHT_WHEEL, OPTICAL_GYRO = range(7)  # channel indices
IMU_SOURCE, WHEEL_SOURCE, OPTICAL_SOURCE, SOURCE_COUNT = range(4)  # heading sources
MAX_FEATURE = 6.0  # magnitude at which every feature is clipped
REFINEMENT_UNIT = 4.0  # m for an output of 1


class WheeledFrontEnd(BaseFrontEnd):
    """The network works in the vehicle's frame, set by the compass, and has no position input.

    With wheels, its output corrects their calibrated odometry; without, it is the velocity.
    With `refines`, a second pair of outputs is what must be added to the previous row's GPS fix,
    beyond that odometry, to reach the current position.
    """

    longest_gap: ClassVar[float] = 5.0

    kind: Literal["wheeled"] = "wheeled"
    rate: float = Field(8.0, ge=1, le=1000)
    steps_a_row: int = Field(8, ge=1)  # network steps per track row
    sensors: Sensors = "imu+wheels"
    refines: bool = False
    wheel_scale: PositiveFloat = 1.0  # true speed divided by the mean wheel speed
    wheel_base: PositiveFloat = 0.5  # m: the wheel speed difference divided by the yaw rate
    yaw_offset: float = 0.0  # rad from the compass to the direction of travel

    @property
    def channels(self) -> tuple[str, ...]:
        extra_sensor_count = self.sensors.count("+")
        return (
            "ax",
            "ay",
            "gz",
            *YAW,
            *WHEELS * (extra_sensor_count > 0),
            *GYRO_YAW * (extra_sensor_count > 1),
        )

    @property
    def input_size(self) -> int:
        return 6 + len(DRIFT_TAUS) + (3 + len(DRIFT_TAUS)) * self.sensors.count("+")

    @property
    def output_size(self) -> int:
        return 2 + 2 * self.refines

    @property
    def row_rate(self) -> float:
        return self.rate / self.steps_a_row

    @property
    def velocity_unit(self) -> float:
        """m/s for an output of 1."""
        return 1.5 if self.sensors == "imu" else 0.4

    @property
    def output_units(self) -> Floats:
        return np.repeat([self.velocity_unit, REFINEMENT_UNIT], 2)[: self.output_size]

    def compute_frames(self, recording: Recording, yaws: Sequence[float] = (0.0,)) -> list[Frames]:
        if any(yaws):
            raise ModelError(
                f"rotations is {len(yaws)}, but a wheeled model works in the vehicle's frame and "
                f"supports only 1; omit the rotations"
            )
        edges, readings = self.resample_readings(recording)
        features, heading, odometry = self.compute_features(readings)
        is_gap = find_gap_steps(recording.t, edges[:: self.steps_a_row], self.longest_gap)
        notes = report_gaps(recording, self.longest_gap).notes
        return [Frames(edges, features, heading, odometry, is_gap=is_gap, notes=notes)]

    def resample_readings(self, recording: Recording) -> tuple[Floats, Floats]:
        """Return the step edges, and each step's mean of `channels` with headings unwrapped."""
        values = recording.dense(self.channels)
        plausibility.check_sample_rate(recording, self.row_rate)
        check_total_gap(recording, self.longest_gap)
        for column, name in enumerate(self.channels):
            if name in YAW + GYRO_YAW:
                values[:, column] = plausibility.unwrap_heading(recording, name, values[:, column])
        plausibility.check_range(recording, values[:, GZ : GZ + 1], 10.0, "a yaw rate", "rad/s")
        if self.sensors != "imu":
            wheel_speeds = values[:, LEFT_WHEEL : RIGHT_WHEEL + 1]
            plausibility.check_range(recording, wheel_speeds, MAX_SPEED, "a wheel speed", "m/s")
        edges = compute_step_edges(recording, self.rate)
        edges = edges[: len(edges) - (len(edges) - 1) % self.steps_a_row]
        if len(edges) < 2:
            raise DataError(
                f"{recording.name} lasts {recording.duration:g} s, less than one row of the track "
                f"({1 / self.row_rate:g} s); use a longer recording"
            )
        readings = Resampler(self.rate, len(self.channels)).resample_chunk(recording.t, values)
        return edges, readings[: len(edges) - 1]

    def create_frame_stream(self, yaws: Sequence[float]) -> FrameStream:
        channel_count = len(self.channels)
        steps_per_row = self.steps_a_row
        parameters = self._pack_parameters()
        resampler = Resampler(self.rate, channel_count)
        last_readings, drift_rates = self._create_state(1)
        pending: Floats = np.zeros((0, channel_count))
        last_sample = np.full(channel_count, np.nan)

        def compute_chunk_frames(t: Floats, values: Floats) -> list[Frames]:
            nonlocal pending
            readings = resampler.resample_chunk(t, _unwrap_headings(values, last_sample))
            if not len(readings):
                return []
            readings = np.concatenate([pending, readings])
            step_count = len(readings) - len(readings) % steps_per_row
            pending = readings[step_count:]
            if not step_count:
                return []
            edges = resampler.get_last_edges(len(readings))[: step_count + 1]
            arrays = _compute_features(
                readings[:step_count], last_readings, drift_rates, *parameters
            )
            return [Frames(edges, *arrays)]

        return compute_chunk_frames

    def compute_features(self, readings: Floats) -> tuple[Floats, ...]:
        """Return the features, heading and odometry for `readings` (steps, ..., channels)."""
        rows = np.ascontiguousarray(readings).reshape(-1, readings.shape[-1])
        last_readings, drift_rates = self._create_state(len(rows) // len(readings))
        arrays = _compute_features(rows, last_readings, drift_rates, *self._pack_parameters())
        return tuple(array.reshape(readings.shape[:-1] + array.shape[1:]) for array in arrays)

    def compute_velocity(self, frames: Frames, output: Floats) -> Floats:
        return self._correct_odometry(frames, 1.0, output[:, :2] * self.velocity_unit)

    def compute_refinement(self, frames: Frames, output: Floats) -> Floats:
        """Return (rows - 1, 2) m from each row's GPS fix to the position at the next row."""
        return self._correct_odometry(frames, 1 / self.row_rate, output[:, 2:] * REFINEMENT_UNIT)

    def _correct_odometry(self, frames: Frames, duration: float, correction: Floats) -> Floats:
        """Return each row's odometry over `duration` s plus a vehicle-frame `correction`."""
        assert frames.odometry is not None
        steps = frames.odometry * duration + rotate_rows_about_z(correction, frames.heading)
        return np.asarray(steps.reshape(-1, self.steps_a_row, 2).sum(axis=1) / self.steps_a_row)

    def _create_state(self, batch_size: int) -> tuple[Floats, Floats]:
        """Return the last readings, and the filtered drift rates of each heading source."""
        last_readings = np.full((batch_size, len(self.channels)), np.nan)
        return last_readings, np.zeros((batch_size, SOURCE_COUNT, len(DRIFT_TAUS)))

    def _pack_parameters(self) -> tuple[int, float, float, float, float]:
        return self.input_size, self.rate, self.wheel_scale, self.wheel_base, self.yaw_offset


@cached_njit()
def _unwrap_headings(values: Floats, last_sample: Floats) -> Floats:
    """Return `values` with its headings continuous from `last_sample`, which is updated."""
    values = values.copy()
    for sample in values:
        for channel in (COMPASS_INDEX, OPTICAL_GYRO):
            if channel < len(sample):
                if not np.isnan(last_sample[channel]):
                    revolutions = np.rint((sample[channel] - last_sample[channel]) / (2 * np.pi))
                    sample[channel] -= 2 * np.pi * revolutions
                last_sample[channel] = sample[channel]
    return values


@cached_njit()
def _compute_features(
    readings: Floats, last_readings: Floats, drift_rates: Floats,
    feature_count: int, rate: float, wheel_scale: float, wheel_base: float, yaw_offset: float,
) -> tuple[Floats, Floats, Floats]:  # fmt: skip
    """Return features, headings and odometry. readings: (steps * batch, channels), step-major."""
    features = np.empty((len(readings), feature_count))
    odometry = np.empty((len(readings), 2))
    headings = readings[:, COMPASS_INDEX] + yaw_offset
    for row, reading in enumerate(readings):
        output = features[row]
        last_reading = last_readings[row % len(last_readings)]
        drifts = drift_rates[row % len(last_readings)]
        derivatives = reading * 0 if np.isnan(last_reading[0]) else (reading - last_reading) * rate
        cos = np.cos(headings[row])
        sin = np.sin(headings[row])
        compass_rate = derivatives[COMPASS_INDEX]
        speed = 0.0
        yaw_rate = reading[GZ]
        imu_features = (reading[AX], 2 * reading[AY], 3 * yaw_rate, cos, sin, 3 * compass_rate)
        offset = _write_clipped(output, 0, imu_features)
        drift_rate = yaw_rate - compass_rate
        offset = _write_drift(output, offset, drifts[IMU_SOURCE], drift_rate, rate, 0.9)
        if len(reading) > RIGHT_WHEEL:
            speed = wheel_scale * (reading[LEFT_WHEEL] + reading[RIGHT_WHEEL]) / 2
            acceleration = wheel_scale * (derivatives[LEFT_WHEEL] + derivatives[RIGHT_WHEEL])
            yaw_rate = (reading[RIGHT_WHEEL] - reading[LEFT_WHEEL]) / wheel_base
            drift_rate = yaw_rate - compass_rate
            offset = _write_clipped(output, offset, (speed, acceleration, 3 * yaw_rate))
            offset = _write_drift(output, offset, drifts[WHEEL_SOURCE], drift_rate, rate, 3.0)
        if len(reading) > OPTICAL_GYRO:
            yaw_rate = derivatives[OPTICAL_GYRO]
            drift_rate = yaw_rate - compass_rate
            offset = _write_clipped(
                output, offset, (3 * yaw_rate, 10 * drift_rate, yaw_rate * speed)
            )
            _write_drift(output, offset, drifts[OPTICAL_SOURCE], drift_rate, rate, 3.0)
        odometry[row, 0] = speed * cos
        odometry[row, 1] = speed * sin
        for channel in range(len(reading)):
            last_reading[channel] = reading[channel]
    return features, headings, odometry


@njit
def _write_clipped(output: Floats, offset: int, values: tuple[float, ...]) -> int:
    """Write `values` at `offset` and return the next offset."""
    for index, value in enumerate(values):
        output[offset + index] = min(max(value, -MAX_FEATURE), MAX_FEATURE)
    return offset + len(values)


@njit
def _write_drift(
    output: Floats, offset: int, filtered_rates: Floats, drift_rate: float, rate: float, gain: float
) -> int:
    """Write a source's recent drift in rad for each of DRIFT_TAUS, and return the next offset.

    drift_rate: rad/s, the source's yaw rate minus the compass's.
    """
    for index, tau in enumerate(DRIFT_TAUS):
        filtered_rates[index] += min(1.0, 1 / (tau * rate)) * (drift_rate - filtered_rates[index])
        offset = _write_clipped(output, offset, (gain * tau * filtered_rates[index],))
    return offset
