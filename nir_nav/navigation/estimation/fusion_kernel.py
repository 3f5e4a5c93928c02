"""The causal Kalman filter that fuses a model's velocity with GPS.

The state consists of four planar vectors:

    position         m
    gain             a complex factor on the model's velocity, which represents the heading offset
                     to the map and the scale error
    velocity error   m/s, the velocity that the model misses; it decays exponentially
    GPS bias         m, the time-correlated part of the GPS error; it decays exponentially

Representing the heading as a gain instead of an angle keeps the filter linear in its state, so it
converges from any offset, whereas the usual linearization fails beyond about 90 degrees.
"""

from typing import Any

import numpy as np
from numba import njit

from nir_nav.arrays import Array, Floats
from nir_nav.kernels.caching import cached_njit
from nir_nav.navigation.estimation.fusion_monitor import ACCEPT, REJECT, REOPEN_MODEL, judge_fix

# Offsets into the state.
POSITION, GAIN, VELOCITY_ERROR, GPS_BIAS, STATE_SIZE = 0, 2, 4, 6, 8
CONVERGED_GAIN_STD = 0.3  # relative to the gain's magnitude; below it, the direction is known
# A stated accuracy is a radius that holds 68% of fixes, which is this many deviations of an axis.
ACCURACY_PER_STD = 1.5
ACCURACY_TAU = 20.0  # s, over which stated accuracies are averaged
# Once the model has failed, its heading and scale drift as they do in a pocket.
REOPENED_GAIN_STD = 0.3
POCKET_DRIFT = 0.04  # of the gain, per sqrt(s)
POCKET_DRIFT_TAU = 300.0  # s, over which that decays
VEHICLE_ACCELERATION = 1.5  # m/s per sqrt(s), while the GPS is followed
VEHICLE_VELOCITY_TAU = 60.0  # s

ROW_DTYPE = np.dtype(
    [
        ("position", float, 2),
        ("velocity", float, 2),
        ("sigma", float, 2),
        ("shared_sigma", float),  # m, of the error that neighbouring fixes share; not in `sigma`
        ("heading_offset", float),
        ("support", np.float32),  # as in the monitor
        ("follows_gps", bool),
        ("rejects_fixes", bool),
        ("has_reopened", bool),  # the model's covariance, in this row
    ],
    align=True,
)
CONTEXT_DTYPE = np.dtype(
    [
        ("is_carried", bool),
        ("row_count", int),
        ("last_fix_row", int),  # -1 before the first fix
        ("last_fix", complex),
        ("last_model_position", complex),  # at the time of the last fix
        ("velocity_mismatch", float),  # (m/s)^2, moving average between the fixes and the model
        ("has_converged", bool),  # whether the gain's direction is known
        ("base_drift", float),  # of the gain, per sqrt(s), besides the heading's own
        ("pocket_drift", float),  # of the gain, per sqrt(s)
        ("stated_precision", float),  # 1/m^2, moving average; 0 if no fix states its accuracy
    ],
    align=True,
)


@cached_njit()
def run_filter(
    settings_array: Array, dt: float, state: Floats, covariance: Floats, context_array: Array,
    monitor_array: Array, history: Array, t: Floats, velocity: Floats, fixes: Floats, rows: Array,
) -> int:  # fmt: skip
    """Fill `rows`, and return the number of fixes used.

    fixes: (n, 4) time, x, y and stated accuracy or NaN. history: a ring of the model's positions.
    """
    settings = settings_array[0]
    context = context_array[0]
    monitor = monitor_array[0]
    fix_index = 0
    for index in range(len(t)):
        row = context.row_count
        output = rows[index]
        model_velocity = complex(velocity[index, 0], velocity[index, 1])
        used_velocity = 0j if monitor.follows_gps else model_velocity
        if row:
            _predict_state(
                settings, context, monitor.follows_gps, dt, state, covariance, used_velocity
            )
        position = history[(row - 1) % len(history)] + dt * model_velocity
        history[row % len(history)] = position
        while fix_index < len(fixes) and fixes[fix_index, 0] <= t[index] + 1e-6:
            # The fix measures the position of `delay` rows ago.
            delay = (
                min(max(t[index] - fixes[fix_index, 0], 0.0) / dt, 1.0) + settings.gps_latency / dt
            )
            later = history[max(row - int(delay), 0) % len(history)]
            earlier = history[max(row - int(delay) - 1, 0) % len(history)]
            measured_position = later + delay % 1 * (earlier - later)
            action = _apply_fix(
                settings, context, monitor, dt, state, covariance, fixes[fix_index],
                measured_position, position - measured_position,
            )  # fmt: skip
            output.has_reopened |= action == REOPEN_MODEL and not monitor.follows_gps
            fix_index += 1
        gain = _get_complex(state, GAIN)
        fused_velocity = gain * used_velocity + _get_complex(state, VELOCITY_ERROR)
        has_offset = row > 0  # row 0 is the first fix itself
        output.position[0] = state[POSITION] - has_offset * settings.gps_offset_x
        output.position[1] = state[POSITION + 1] - has_offset * settings.gps_offset_y
        output.velocity[0] = fused_velocity.real
        output.velocity[1] = fused_velocity.imag
        for axis in range(2):
            variance = covariance[POSITION + axis, POSITION + axis]
            output.sigma[axis] = settings.sigma_scale * np.sqrt(variance)
        if context.stated_precision:
            output.shared_sigma = context.stated_precision**-0.5
        output.heading_offset = np.arctan2(gain.imag, gain.real)
        output.support = monitor.support
        output.follows_gps = monitor.follows_gps
        output.rejects_fixes = monitor.rejection_duration > 0
        context.row_count += 1
    return fix_index


@njit
def _apply_fix(
    settings: Any, context: Any, monitor: Any, dt: float, state: Floats, covariance: Floats,
    fix_row: Floats, model_position: complex, displacement: complex,
) -> int:  # fmt: skip
    """Return the monitor's action. model_position: at the time that the fix measures."""
    fix = _get_complex(fix_row, 1)
    stated_std = fix_row[3] / ACCURACY_PER_STD
    fix_variance = (stated_std if stated_std > settings.gps_noise else settings.gps_noise) ** 2
    elapsed = max(context.row_count - context.last_fix_row, 1) * dt
    gps_step = fix - context.last_fix
    model_step = model_position - context.last_model_position
    is_first = context.last_fix_row < 0
    context.last_fix_row = context.row_count
    context.last_fix = fix
    context.last_model_position = model_position
    if monitor.follows_gps:
        displacement = 0j
    if is_first:
        monitor.last_variance = fix_variance
    else:
        mismatch = abs((gps_step - _get_complex(state, GAIN) * model_step) / elapsed) ** 2
        weight = 1 - np.exp(-elapsed / settings.wander_tau)
        context.velocity_mismatch += (mismatch - context.velocity_mismatch) * weight
        _add_isotropic_noise(covariance, GPS_BIAS, settings.wander_gain * context.velocity_mismatch)
    measurement = _compute_innovation(state, covariance, fix, displacement, fix_variance)
    innovation = _get_complex(measurement[0], 0)
    action = ACCEPT
    if not is_first:
        variance = (measurement[1][0, 0] + measurement[1][1, 1]) / 2
        action = judge_fix(
            monitor, elapsed, gps_step, model_step, fix_variance, innovation, variance,
            context.is_carried,
        )  # fmt: skip
    if action == REJECT:
        return action
    if action != ACCEPT:
        _reopen_covariance(context, monitor, state, covariance, abs(innovation), action)
        measurement = _compute_innovation(state, covariance, fix, displacement, fix_variance)
    _update_state(settings, state, covariance, measurement)
    if not context.has_converged:
        context.has_converged = _constrain_scale(settings, state, covariance)
    if stated_std > 0:
        weight = min(elapsed / ACCURACY_TAU, 1.0) if context.stated_precision else 1.0
        context.stated_precision += weight * (stated_std**-2 - context.stated_precision)
    return action


@njit(inline="always")
def _get_complex(values: Floats, offset: int) -> complex:
    return complex(values[offset], values[offset + 1])


@njit
def _predict_state(
    settings: Any, context: Any, follows_gps: bool, dt: float, state: Floats, covariance: Floats,
    model_velocity: complex,
) -> None:  # fmt: skip
    error_decay = np.exp(-dt / (VEHICLE_VELOCITY_TAU if follows_gps else settings.velocity_tau))
    bias_decay = np.exp(-dt / settings.gps_bias_tau)
    gain = _get_complex(state, GAIN)
    noise_factor = np.expm1(min(2 * dt / settings.velocity_tau, 4.0))
    velocity = gain * model_velocity
    _add_isotropic_noise(covariance, VELOCITY_ERROR, settings.velocity_noise**2 * noise_factor)
    _add_isotropic_noise(covariance, VELOCITY_ERROR, follows_gps * VEHICLE_ACCELERATION**2 * dt)
    _add_noise(covariance, VELOCITY_ERROR, velocity * settings.along_noise, noise_factor)
    _add_noise(covariance, VELOCITY_ERROR, velocity * 1j * settings.across_noise, noise_factor)
    _add_noise(covariance, GAIN, gain * 1j * settings.heading_drift, dt)
    _add_isotropic_noise(covariance, GAIN, (context.base_drift**2 + context.pocket_drift**2) * dt)
    context.pocket_drift *= 1 - dt / POCKET_DRIFT_TAU
    _apply_transition(state, dt, model_velocity, error_decay, bias_decay)
    for row in range(STATE_SIZE):
        _apply_transition(covariance[row], dt, model_velocity, error_decay, bias_decay)
    for column in range(STATE_SIZE):
        _apply_transition(covariance[:, column], dt, model_velocity, error_decay, bias_decay)
    _add_isotropic_noise(covariance, GPS_BIAS, settings.gps_bias**2 * (1 - bias_decay**2))


@njit(inline="always")
def _add_isotropic_noise(covariance: Floats, offset: int, variance: float) -> None:
    covariance[offset, offset] += variance
    covariance[offset + 1, offset + 1] += variance


@njit(inline="always")
def _apply_transition(
    vector: Floats, dt: float, model_velocity: complex, error_decay: float, bias_decay: float
) -> None:
    """Multiply `vector` by the transition matrix, in place."""
    velocity = _get_complex(vector, GAIN) * model_velocity + _get_complex(vector, VELOCITY_ERROR)
    displacement = dt * velocity
    vector[POSITION] += displacement.real
    vector[POSITION + 1] += displacement.imag
    for axis in range(2):
        vector[VELOCITY_ERROR + axis] *= error_decay
        vector[GPS_BIAS + axis] *= bias_decay


@njit(inline="always")
def _add_noise(covariance: Floats, offset: int, direction: complex, variance: float) -> None:
    covariance[offset, offset] += variance * direction.real**2
    covariance[offset + 1, offset + 1] += variance * direction.imag**2
    covariance[offset, offset + 1] += variance * direction.real * direction.imag
    covariance[offset + 1, offset] += variance * direction.real * direction.imag


@njit
def _compute_innovation(
    state: Floats, covariance: Floats, fix: complex, displacement: complex, fix_variance: float
) -> tuple[Floats, Floats, Floats]:
    """For the measurement `fix` = position - gain * `displacement` + bias + noise, return the
    innovation, its covariance, and its covariance with the state.

    displacement: m, by the model since the time that the fix measures.
    """
    measurement_matrix = np.zeros((2, STATE_SIZE))
    for axis in range(2):
        measurement_matrix[axis, POSITION + axis] = 1.0
        measurement_matrix[axis, GPS_BIAS + axis] = 1.0
        measurement_matrix[axis, GAIN + axis] = -displacement.real
    measurement_matrix[0, GAIN + 1] = displacement.imag
    measurement_matrix[1, GAIN] = -displacement.imag
    innovation = np.array([fix.real, fix.imag]) - measurement_matrix @ state
    cross_covariance = covariance @ measurement_matrix.T
    innovation_covariance = measurement_matrix @ cross_covariance + fix_variance * np.eye(2)
    return innovation, innovation_covariance, cross_covariance


@njit
def _update_state(
    settings: Any, state: Floats, covariance: Floats, measurement: tuple[Floats, Floats, Floats]
) -> None:
    innovation, innovation_covariance, cross_covariance = measurement
    mahalanobis_squared = innovation @ np.linalg.solve(innovation_covariance, innovation)
    inflation = max(mahalanobis_squared / settings.outlier_distance**2, 1.0)
    kalman_gain = cross_covariance @ np.linalg.inv(innovation_covariance * inflation)
    state += kalman_gain @ innovation
    covariance -= kalman_gain @ cross_covariance.T
    covariance[:] = 0.5 * (covariance + covariance.T)


@njit
def _reopen_covariance(
    context: Any, monitor: Any, state: Floats, covariance: Floats, distance: float, action: int
) -> None:
    """distance: m from the filter's position to the fix."""
    _add_isotropic_noise(covariance, POSITION, distance**2)
    if monitor.follows_gps:
        speed = abs(monitor.last_velocity - _get_complex(state, VELOCITY_ERROR))
        _add_isotropic_noise(covariance, VELOCITY_ERROR, speed**2 * (action == REOPEN_MODEL))
    elif action == REOPEN_MODEL:
        _add_isotropic_noise(covariance, GAIN, REOPENED_GAIN_STD**2)
        context.pocket_drift = POCKET_DRIFT
        context.has_converged = True  # the scale is no longer known to be 1


@njit
def _constrain_scale(settings: Any, state: Floats, covariance: Floats) -> bool:
    """Apply the pseudo-measurement |gain| = 1 and return True if the gain's direction is known.

    Only then is that measurement linear in the state.
    """
    gain = _get_complex(state, GAIN)
    gain_variance = covariance[GAIN, GAIN] + covariance[GAIN + 1, GAIN + 1]
    if gain_variance > 2 * (CONVERGED_GAIN_STD * abs(gain)) ** 2:
        return False
    cross_covariance = (covariance[GAIN] * gain.real + covariance[GAIN + 1] * gain.imag) / abs(gain)
    scale_variance = (_get_complex(cross_covariance, GAIN) / gain).real * abs(gain)
    innovation_variance = scale_variance + settings.settled_scale_noise**2
    innovation = 1 - abs(gain)
    state += cross_covariance * innovation / innovation_variance
    covariance -= np.outer(cross_covariance, cross_covariance) / innovation_variance
    return True
