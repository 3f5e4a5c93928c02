"""Seeded, simulated recordings of a walker and of a wheeled robot.

Every sensor is derived from one generated trajectory, so the sensors agree with each other and
with the truth, up to the added bias and noise.
"""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation

from nir_nav.arrays import Floats
from nir_nav.navigation.io import recording as columns
from nir_nav.navigation.io.recording import GRAVITY, Recording
from nir_nav.navigation.io.synthetic_gps import SyntheticGps

MIN_GRID_RATE_HZ = 200.0  # of the grid on which the trajectory is differentiated
GRID_MARGIN = 2  # points before the first sample and after the last, for central differences
WHEEL_BASE = 0.5  # m


@dataclass(frozen=True)
class SensorErrors:
    """Standard deviations of a constant bias per axis, and of white noise per sample."""

    acceleration_bias: float = 0.03  # m/s^2
    acceleration_noise: float = 0.03
    rate_bias: float = 0.001  # rad/s
    rate_noise: float = 0.003
    wheel_scale: float = 0.03  # relative
    wheel_noise: float = 0.02  # m/s
    yaw_bias: float = 0.08  # rad, of the compass
    yaw_noise: float = 0.02


NO_SENSOR_ERRORS = SensorErrors(0, 0, 0, 0, 0, 0, 0, 0)


def simulate_walker(
    duration: float = 60.0,
    *,
    seed: int = 0,
    rate: float = 100.0,
    errors: SensorErrors = SensorErrors(),
    gps: SyntheticGps | None = None,
) -> Recording:
    """Simulate a pedestrian in corridors with corners, who holds a phone in front of the body.

    The gait is an inverted pendulum: the body is slowest where it is highest, and sways laterally
    at half the step rate. The amplitudes are typical of hand-held phones.
    """
    rng = np.random.default_rng([seed, 0])
    grid = _TimeGrid(duration, rate)
    speed, heading, position = _generate_route(
        rng, grid, cruise_speed=rng.uniform(0.85, 1.05), leg_duration_range=(6.0, 14.0)
    )
    cadence = 1.0 + 0.7 * speed + 0.03 * grid.draw_smooth_noise(rng, 1.0)  # steps per second
    phase = 2 * np.pi * grid.integrate_signal(cadence)
    amplitude = speed * (1 + 0.1 * grid.draw_smooth_noise(rng, 1.0))
    forward = 0.0065 * np.sin(phase)
    left = 0.018 * np.sin(phase / 2) + 0.005 * grid.draw_smooth_noise(rng, 0.25)
    up = -0.012 * np.cos(phase) - 0.0004 * np.cos(2 * phase)
    body_offset = np.stack([forward, left, up], axis=1)  # m
    position += Rotation.from_euler("z", heading[:, None]).apply(body_offset * amplitude[:, None])
    phone_angles = rng.uniform([-np.pi, -0.2, 0.2], [np.pi, 0.2, 0.8])  # yaw, pitch and roll
    oscillation = np.stack(
        [0.05 * np.cos(phase / 2), 0.008 * np.sin(phase), 0.012 * np.cos(phase / 2)], axis=1
    )
    oscillation += 0.02 * np.stack([grid.draw_smooth_noise(rng, 0.2) for _ in range(3)], axis=1)
    angles = phone_angles + oscillation * amplitude[:, None] + heading[:, None] * [1, 0, 0]
    channels = _simulate_imu(rng, grid, position, Rotation.from_euler("ZYX", angles), errors)
    return _create_recording(f"simulated walker {seed}", grid, channels, gps)


def simulate_rover(
    duration: float = 120.0,
    *,
    seed: int = 0,
    rate: float = 100.0,
    errors: SensorErrors = SensorErrors(),
    gps: SyntheticGps | None = SyntheticGps(outages=1),
) -> Recording:
    """Simulate a differential-drive robot on level ground, with a compass and an optical gyro."""
    rng = np.random.default_rng([seed, 1])
    grid = _TimeGrid(duration, rate)
    speed, heading, position = _generate_route(
        rng, grid, cruise_speed=rng.uniform(1.0, 1.5), leg_duration_range=(10.0, 40.0)
    )
    attitude = Rotation.from_euler("z", heading[:, None])
    channels = _simulate_imu(rng, grid, position, attitude, errors)
    speed_offset = np.gradient(heading, grid.dt) * WHEEL_BASE / 2
    wheel_speeds = (speed - speed_offset, speed + speed_offset)
    wheel_scale = 1 + rng.normal(0, errors.wheel_scale)
    for name, wheel_speed in zip(columns.WHEELS, wheel_speeds, strict=True):
        channels[name] = rng.normal(
            grid.sample_signal(wheel_speed) * wheel_scale, errors.wheel_noise
        )
    true_yaw = grid.sample_signal(heading)
    yaw = rng.normal(true_yaw + rng.normal(0, errors.yaw_bias), errors.yaw_noise)
    channels["yaw"] = np.arctan2(np.sin(yaw), np.cos(yaw))
    gyro_drift = rng.normal(0, errors.rate_bias / 100) * grid.sample_times
    channels["gyro_yaw"] = true_yaw - heading[0] + gyro_drift
    return _create_recording(f"simulated rover {seed}", grid, channels, gps)


class _TimeGrid:
    """An oversampled grid with a margin at each end, and the recording's samples on it."""

    def __init__(self, duration: float, rate: float) -> None:
        oversampling = int(np.ceil(MIN_GRID_RATE_HZ / rate))
        sample_count = round(duration * rate) + 1
        self.dt = 1 / (rate * oversampling)
        self.sample_indices = GRID_MARGIN + oversampling * np.arange(sample_count)
        self.sample_times = np.arange(sample_count) / rate
        self.point_count = int(self.sample_indices[-1]) + 1 + GRID_MARGIN

    def sample_signal(self, values: Floats) -> Floats:
        return values[self.sample_indices]

    def integrate_signal(self, values: Floats) -> Floats:
        return np.asarray((np.cumsum(values, axis=0) - values / 2) * self.dt)

    def smooth_signal(self, values: Floats, sigma_s: float) -> Floats:
        return np.asarray(gaussian_filter1d(values, sigma_s / self.dt, truncate=6, mode="nearest"))

    def draw_smooth_noise(self, rng: np.random.Generator, sigma_s: float) -> Floats:
        """Return noise of unit variance, with a correlation time of about `sigma_s`."""
        sigma = sigma_s / self.dt
        white_noise = rng.standard_normal(self.point_count)
        noise = gaussian_filter1d(white_noise, sigma, truncate=6, mode="wrap")
        return np.asarray(noise * np.sqrt(2 * np.sqrt(np.pi) * sigma))


def _generate_route(
    rng: np.random.Generator,
    grid: _TimeGrid,
    cruise_speed: float,
    leg_duration_range: tuple[float, float],
) -> tuple[Floats, Floats, Floats]:
    """Return speed, heading and position (n, 3) along straight legs, starting from rest.

    cruise_speed: m/s. leg_duration_range: s.
    """
    t = np.arange(grid.point_count) * grid.dt
    turn_count = int(t[-1] / leg_duration_range[0]) + 1
    turn_times = np.cumsum(rng.uniform(*leg_duration_range, turn_count))
    turn_angles = rng.choice([np.pi / 2, -np.pi / 2, np.pi / 4], turn_count, p=[0.6, 0.2, 0.2])
    leg_headings = rng.uniform(-np.pi, np.pi) + np.concatenate([[0], np.cumsum(turn_angles)])
    heading = grid.smooth_signal(leg_headings[np.searchsorted(turn_times, t)], 0.6)
    start_ramp = grid.smooth_signal(1.0 * (t > 1.5), 0.35)
    speed = cruise_speed * start_ramp * (1 + 0.05 * grid.draw_smooth_noise(rng, 2.0))
    velocity = speed[:, None] * np.stack([np.cos(heading), np.sin(heading), 0 * heading], axis=1)
    return speed, heading, grid.integrate_signal(velocity)


def _simulate_imu(
    rng: np.random.Generator,
    grid: _TimeGrid,
    position: Floats,
    attitude: Rotation,
    errors: SensorErrors,
) -> dict[str, Floats]:
    """Return the inertial, orientation and truth channels at the grid's samples."""
    index = grid.sample_indices
    acceleration = (position[index + 1] - 2 * position[index] + position[index - 1]) / grid.dt**2
    force = attitude[index].inv().apply(acceleration + np.array([0, 0, GRAVITY]))
    angular_rate = (attitude[index - 1].inv() * attitude[index + 1]).as_rotvec() / (2 * grid.dt)
    force = rng.normal(
        force + rng.normal(0, errors.acceleration_bias, 3), errors.acceleration_noise
    )
    angular_rate = rng.normal(angular_rate + rng.normal(0, errors.rate_bias, 3), errors.rate_noise)
    quaternions = np.roll(attitude[index].as_quat(), 1, axis=1)
    truth = position[index, :2] - position[index[0], :2]
    table = np.hstack([force, angular_rate, quaternions, truth])
    names = columns.ACCELERATION + columns.ANGULAR_RATE + columns.ORIENTATION + columns.TRUTH
    return dict(zip(names, table.T, strict=True))


def _create_recording(
    name: str, grid: _TimeGrid, channels: dict[str, Floats], gps: SyntheticGps | None
) -> Recording:
    recording = Recording(name, grid.sample_times, channels, simulated=True)
    return gps.add_fixes(recording) if gps else recording
