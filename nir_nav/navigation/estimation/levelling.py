"""An orientation estimate that, unlike a phone's own, preserves low-frequency acceleration.

A phone's filter interprets a sustained acceleration as a tilt, and some leave a large gyroscope
bias. Both mask the change of velocity in a turn. This error-state Kalman filter integrates the
gyroscope. Its measurements are the input orientation and a velocity of zero, with noise variances
that grow with the device's acceleration.
"""

import numpy as np
from numba import njit
from pydantic import PositiveFloat

from nir_nav.arrays import Floats
from nir_nav.kernels.caching import cached_njit
from nir_nav.navigation.io.recording import GRAVITY
from nir_nav.settings import Settings

UPDATE_PERIOD = 0.1  # s between measurement updates
MAX_INTERVAL = 0.06  # s; across a longer interval, the input orientation replaces the gyroscope
MIN_VELOCITY_NOISE = 0.15  # m/s, at zero acceleration
MIN_TILT_NOISE = 0.005  # rad, at zero acceleration
MULTIPLICATIONS_PER_SAMPLE = 50  # a quaternion product and its rotation matrix
# Per period, the covariance prediction and five scalar updates.
MULTIPLICATIONS_PER_SECOND = (374 + 5 * 132) / UPDATE_PERIOD

# Offsets into a sample.
FORCE, RATE, QUATERNION, SAMPLE_SIZE = 0, 3, 6, 10
# Offsets into the state: world-frame attitude error, horizontal velocity and the sensor biases.
ATTITUDE, VELOCITY, RATE_BIAS, FORCE_BIAS, STATE_SIZE = 0, 3, 5, 8, 11
# Offsets into the variances: the process noise of each state, then the settings of these names.
TURNING_DRIFT, VELOCITY_NOISE, TILT_NOISE, HEADING_NOISE = range(STATE_SIZE, STATE_SIZE + 4)
# Offsets into the context, which persists between samples. The integrals restart at each update.
LAST_SAMPLE = 0
LAST_TIME = 10
ORIENTATION = 11
ELAPSED = 15
SQUARED_ACCELERATION_INTEGRAL = 16
SQUARED_RATE_INTEGRAL = 17
ROTATION_INTEGRAL = 18  # of the rotation matrix, row-major
CONTEXT_SIZE = 27

type Quaternion = tuple[float, float, float, float]


class Levelling(Settings):
    """Standard deviations. A drift is over one second; a noise is that of a one-second mean."""

    rate_bias: PositiveFloat = 0.12  # rad/s, initial
    force_bias: PositiveFloat = 0.05  # m/s^2, initial
    tilt_drift: PositiveFloat = 0.002  # rad
    heading_drift: PositiveFloat = 0.008  # rad
    turning_drift: PositiveFloat = 0.001  # additional rad per rad/s
    rate_bias_drift: PositiveFloat = 5e-5  # rad/s
    force_bias_drift: PositiveFloat = 4e-4  # m/s^2
    velocity_noise: PositiveFloat = 1.0  # m/s about zero, per m/s^2 of rms acceleration
    tilt_noise: PositiveFloat = 0.075  # rad in the input tilt, per m/s^2 of rms acceleration
    heading_noise: PositiveFloat = 0.35  # rad in the input heading


class AttitudeFilter:
    def __init__(self, settings: Levelling) -> None:
        initial_stds = [3.0] * 3 + [1.0] * 2 + [settings.rate_bias] * 3 + [settings.force_bias] * 3
        noise_stds = [
            *[settings.tilt_drift] * 2,
            settings.heading_drift,
            *[0.01] * 2,  # m/s, the velocity's drift
            *[settings.rate_bias_drift] * 3,
            *[settings.force_bias_drift] * 3,
            settings.turning_drift,
            settings.velocity_noise,
            settings.tilt_noise,
            settings.heading_noise,
        ]
        self._variances = np.square(noise_stds)
        self._state = np.zeros(STATE_SIZE)
        self._covariance = np.diag(np.square(initial_stds))
        self._context = np.zeros(CONTEXT_SIZE)

    def rotate_to_world(self, t: Floats, samples: Floats) -> Floats:
        """Return (n, 6) acceleration and angular rate, world frame.

        samples: (n, 10) specific force, angular rate and quaternion.
        """
        return _run_filter(
            t, samples, self._variances, self._state, self._covariance, self._context
        )


@cached_njit()
def _run_filter(
    t: Floats,
    samples: Floats,
    variances: Floats,
    state: Floats,
    covariance: Floats,
    context: Floats,
) -> Floats:
    motion = np.empty((len(t), 6))
    orientation = _get_quaternion(context, ORIENTATION)
    for row in range(len(t)):
        sample = samples[row]
        dt = t[row] - context[LAST_TIME]
        # No update occurs between a sample and its duplicate.
        if dt > 0 and context[ELAPSED] > 0.999 * UPDATE_PERIOD:
            _predict_covariance(covariance, context, variances)
            orientation = _update_state(state, covariance, context, variances, orientation)
            context[ELAPSED:] = 0
        if orientation == (0.0, 0.0, 0.0, 0.0):
            orientation = _get_quaternion(sample, QUATERNION)
            dt = 0.0
        elif dt > MAX_INTERVAL:
            last_inverse = _conjugate_quaternion(_get_quaternion(context, LAST_SAMPLE + QUATERNION))
            increment = _multiply_quaternions(last_inverse, _get_quaternion(sample, QUATERNION))
            orientation = _multiply_quaternions(orientation, increment)
            dt = 0.0
        else:
            last_rate = LAST_SAMPLE + RATE
            x = (0.5 * (sample[RATE] + context[last_rate]) - state[RATE_BIAS]) * dt
            y = (0.5 * (sample[RATE + 1] + context[last_rate + 1]) - state[RATE_BIAS + 1]) * dt
            z = (0.5 * (sample[RATE + 2] + context[last_rate + 2]) - state[RATE_BIAS + 2]) * dt
            orientation = _multiply_quaternions(orientation, _convert_rotation_vector(x, y, z))
        rotation = _compute_rotation_matrix(orientation)
        for i in range(3):
            acceleration = -GRAVITY * (i == 2)
            angular_rate = 0.0
            for j in range(3):
                acceleration += rotation[3 * i + j] * (sample[FORCE + j] - state[FORCE_BIAS + j])
                angular_rate += rotation[3 * i + j] * (sample[RATE + j] - state[RATE_BIAS + j])
                context[ROTATION_INTEGRAL + 3 * i + j] += rotation[3 * i + j] * dt
            motion[row, i] = acceleration
            motion[row, RATE + i] = angular_rate
            context[SQUARED_ACCELERATION_INTEGRAL] += acceleration**2 * dt
            context[SQUARED_RATE_INTEGRAL] += angular_rate**2 * dt
        for i in range(2):
            state[VELOCITY + i] += motion[row, i] * dt
        for i in range(SAMPLE_SIZE):
            context[LAST_SAMPLE + i] = sample[i]
        context[LAST_TIME] = t[row]
        context[ELAPSED] += dt
    for i in range(4):
        context[ORIENTATION + i] = orientation[i]
    return motion


@njit
def _predict_covariance(covariance: Floats, context: Floats, variances: Floats) -> None:
    elapsed = context[ELAPSED]
    for _ in range(2):  # multiply by the transition matrix from the left, then transpose
        for k in range(STATE_SIZE):
            covariance[VELOCITY, k] += GRAVITY * elapsed * covariance[ATTITUDE + 1, k]
            covariance[VELOCITY + 1, k] -= GRAVITY * elapsed * covariance[ATTITUDE, k]
            for j in range(3):
                for i in range(3):
                    rotation = context[ROTATION_INTEGRAL + 3 * i + j]
                    covariance[ATTITUDE + i, k] -= rotation * covariance[RATE_BIAS + j, k]
                for i in range(2):
                    rotation = context[ROTATION_INTEGRAL + 3 * i + j]
                    covariance[VELOCITY + i, k] -= rotation * covariance[FORCE_BIAS + j, k]
        for i in range(STATE_SIZE):
            for k in range(i):
                covariance[i, k], covariance[k, i] = covariance[k, i], covariance[i, k]
    turning_variance = variances[TURNING_DRIFT] * context[SQUARED_RATE_INTEGRAL]
    for i in range(STATE_SIZE):
        covariance[i, i] += variances[i] * elapsed + (i < VELOCITY) * turning_variance


@njit
def _update_state(
    state: Floats, covariance: Floats, context: Floats, variances: Floats, orientation: Quaternion
) -> Quaternion:
    """Apply five scalar measurements and return `orientation` corrected by the attitude error."""
    elapsed = context[ELAPSED]
    squared_acceleration = context[SQUARED_ACCELERATION_INTEGRAL]
    velocity_variance = (
        MIN_VELOCITY_NOISE**2 + variances[VELOCITY_NOISE] * squared_acceleration / elapsed
    )
    tilt_variance = MIN_TILT_NOISE**2 + variances[TILT_NOISE] * squared_acceleration / elapsed
    input_orientation = _get_quaternion(context, LAST_SAMPLE + QUATERNION)
    error = _multiply_quaternions(input_orientation, _conjugate_quaternion(orientation))
    vertical = _compute_rotation_matrix(error)[6:]
    heading_error = 2 * np.arctan2(-error[3] if error[0] < 0 else error[3], abs(error[0]))
    cross_covariance = np.empty(STATE_SIZE)
    for index, measurement, variance in (
        (VELOCITY, 0.0, velocity_variance),
        (VELOCITY + 1, 0.0, velocity_variance),
        (ATTITUDE, vertical[1], tilt_variance),
        (ATTITUDE + 1, -vertical[0], tilt_variance),
        (ATTITUDE + 2, heading_error, variances[HEADING_NOISE]),
    ):
        innovation = measurement - state[index]
        innovation_variance = covariance[index, index] + variance / elapsed
        for k in range(STATE_SIZE):
            cross_covariance[k] = covariance[index, k]
        for i in range(STATE_SIZE):
            kalman_gain = cross_covariance[i] / innovation_variance
            state[i] += kalman_gain * innovation
            for k in range(STATE_SIZE):
                covariance[i, k] -= kalman_gain * cross_covariance[k]
    correction = _convert_rotation_vector(state[ATTITUDE], state[ATTITUDE + 1], state[ATTITUDE + 2])
    w, x, y, z = _multiply_quaternions(correction, orientation)
    state[ATTITUDE:VELOCITY] = 0
    norm = np.sqrt(w * w + x * x + y * y + z * z)
    return w / norm, x / norm, y / norm, z / norm


@njit
def _get_quaternion(values: Floats, offset: int) -> Quaternion:
    return values[offset], values[offset + 1], values[offset + 2], values[offset + 3]


@njit
def _conjugate_quaternion(quaternion: Quaternion) -> Quaternion:
    w, x, y, z = quaternion
    return w, -x, -y, -z


@njit
def _multiply_quaternions(a: Quaternion, b: Quaternion) -> Quaternion:
    return (
        a[0] * b[0] - a[1] * b[1] - a[2] * b[2] - a[3] * b[3],
        a[0] * b[1] + a[1] * b[0] + a[2] * b[3] - a[3] * b[2],
        a[0] * b[2] - a[1] * b[3] + a[2] * b[0] + a[3] * b[1],
        a[0] * b[3] + a[1] * b[2] - a[2] * b[1] + a[3] * b[0],
    )


@njit
def _convert_rotation_vector(x: float, y: float, z: float) -> Quaternion:
    """Return its unnormalized quaternion, accurate to the fourth order of the angle."""
    scale = 0.5 + (x * x + y * y + z * z) / 24
    return 1.0, scale * x, scale * y, scale * z


@njit
def _compute_rotation_matrix(quaternion: Quaternion) -> tuple[float, ...]:
    """Return the matrix in row-major order."""
    w, x, y, z = quaternion
    scale = 2 / (w * w + x * x + y * y + z * z)
    return (
        1 - scale * (y * y + z * z), scale * (x * y - w * z), scale * (x * z + w * y),
        scale * (x * y + w * z), 1 - scale * (x * x + z * z), scale * (y * z - w * x),
        scale * (x * z - w * y), scale * (y * z + w * x), 1 - scale * (x * x + y * y),
    )  # fmt: skip
