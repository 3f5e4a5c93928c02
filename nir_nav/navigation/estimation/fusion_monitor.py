"""Deciding, for each fix, whether the GPS or the model is at fault when they disagree.

A fault of the GPS begins with a jump, which no carrier could make. A fault of the model builds up
from fix to fix. The first is waited out, and the second reopens the filter's covariance, so that
neither can lock the GPS out.
"""

from typing import Any

import numpy as np
from numba import njit

# What the filter does with a fix.
ACCEPT, REJECT, REOPEN_POSITION, REOPEN_MODEL = range(4)

OUTLIER_SIGMAS = 4.0
JUMP_SIGMAS = 5.0  # of the difference between two fixes
MAX_SPEED_CHANGE = 3.0  # m/s from one interval between fixes to the next
MAX_REJECTION_DURATION = 30.0  # s
REJECTION_PER_SUPPORT = 3.0  # s of rejection that a second of agreeing fixes justifies
BIAS_TAU = 4.0  # s, over which innovations are averaged
BIAS_CHI_SQUARED = 16.0  # 2 degrees of freedom; chance exceeds it once in 3,000 fixes
SPEED_TAU = 5.0  # s, over which the speeds of the GPS and the model are averaged
MAX_SPEED_RATIO = 2.0  # of the GPS to the model, for a carrier that walks
MIN_EXCESS_SPEED = 1.5  # m/s beyond that ratio
MIN_RIDING_DURATION = 2.5  # s, after which the model is set aside
MIN_WALKING_SPEED = 0.5  # m/s
MIN_WALKING_DURATION = 10.0  # s, after which the model is used again

MONITOR_DTYPE = np.dtype(
    [
        ("last_variance", float),  # m^2 per axis, of the previous fix
        ("last_velocity", complex),  # m/s, between the previous two fixes
        ("steady_count", int),  # consecutive intervals at the same velocity
        ("gps_velocity", complex),  # m/s, moving average without the jumps
        ("model_speed", float),  # m/s, moving average
        ("bias", complex),  # moving average of the innovations, in standard deviations
        ("bias_variance", float),  # of each axis of `bias`, if the filter is right
        ("support", float),  # s of fixes that agree with the filter's position
        ("rejection_duration", float),  # s since the jump; 0 while fixes are accepted
        ("last_shift", complex),  # m, by which the filter last gave in to a jump
        ("earlier_support", float),  # s, of the position before that
        ("other_mode_duration", float),  # s of evidence against `follows_gps`
        ("follows_gps", bool),  # the carrier is not walking, so the model is not used
    ],
    align=True,
)


@njit
def judge_fix(
    monitor: Any, elapsed: float, gps_step: complex, model_step: complex, fix_variance: float,
    innovation: complex, innovation_variance: float, is_carried: bool,
) -> int:  # fmt: skip
    """Return what to do with a fix that follows the previous one by `elapsed` s.

    gps_step, model_step: the displacements in that time. Variances are per axis.
    is_carried: the model is a walker's, which fails in a pocket or a vehicle. Odometry does not.
    """
    tolerance = JUMP_SIGMAS * np.sqrt(fix_variance + monitor.last_variance)
    tolerance += MAX_SPEED_CHANGE * elapsed
    monitor.last_variance = fix_variance
    is_jump = _detect_jump(monitor, elapsed, gps_step, model_step, tolerance)
    # Among scattered fixes, a step is short by chance.
    shows_motion = monitor.steady_count >= 2 if monitor.rejection_duration else not is_jump
    if is_carried and shows_motion:
        was_following = monitor.follows_gps
        _classify_motion(monitor, elapsed, gps_step, model_step, fix_variance)
        if monitor.follows_gps != was_following:
            _accept_fix(monitor, elapsed, REOPEN_MODEL)
            return REOPEN_MODEL
    is_outlier = abs(innovation) ** 2 > OUTLIER_SIGMAS**2 * innovation_variance
    if is_outlier and (is_jump or monitor.rejection_duration):
        limit = min(REJECTION_PER_SUPPORT * monitor.support, MAX_REJECTION_DURATION)
        is_return = abs(innovation + monitor.last_shift) < 2 * tolerance
        undoes_shift = is_return and monitor.earlier_support > monitor.support
        if not undoes_shift and (is_jump or monitor.rejection_duration <= limit):
            monitor.rejection_duration += min(elapsed, 1.0) if is_jump else elapsed
            return REJECT
        support = monitor.rejection_duration + undoes_shift * monitor.earlier_support
        monitor.last_shift = innovation
        monitor.earlier_support = monitor.support
        monitor.support = support
        _accept_fix(monitor, elapsed, REOPEN_POSITION)
        return REOPEN_POSITION
    weight = min(elapsed / BIAS_TAU, 1.0)
    monitor.bias += weight * (innovation / np.sqrt(innovation_variance) - monitor.bias)
    monitor.bias_variance = (1 - weight) ** 2 * monitor.bias_variance + weight**2
    # Fixes that come faster than one a second are not independent.
    variance = monitor.bias_variance / min(elapsed, 1.0)
    is_biased = is_carried and abs(monitor.bias) ** 2 > BIAS_CHI_SQUARED * variance
    action = REOPEN_MODEL if is_biased else ACCEPT
    _accept_fix(monitor, elapsed, action)
    return action


@njit
def _detect_jump(
    monitor: Any, elapsed: float, gps_step: complex, model_step: complex, tolerance: float
) -> bool:
    """A step is no jump if the model explains its length, or if it repeats the two before it."""
    is_steady = abs(gps_step - monitor.last_velocity * elapsed) < tolerance
    monitor.steady_count = monitor.steady_count + 1 if is_steady else 0
    monitor.last_velocity = gps_step / elapsed
    is_explained = abs(gps_step) < MAX_SPEED_RATIO * abs(model_step) + tolerance
    return not (is_explained or monitor.steady_count >= 2)


@njit
def _classify_motion(
    monitor: Any, elapsed: float, gps_step: complex, model_step: complex, fix_variance: float
) -> None:
    weight = 1 - np.exp(-elapsed / SPEED_TAU)
    monitor.gps_velocity += weight * (gps_step / elapsed - monitor.gps_velocity)
    monitor.model_speed += weight * (abs(model_step) / elapsed - monitor.model_speed)
    max_walking_speed = MAX_SPEED_RATIO * monitor.model_speed
    margin = max(MIN_EXCESS_SPEED, 3 * np.sqrt(fix_variance) / SPEED_TAU)
    speed = abs(monitor.gps_velocity)
    if monitor.follows_gps:
        is_other_mode = speed < max_walking_speed and monitor.model_speed > MIN_WALKING_SPEED
    else:  # one long step raises the average for a while, so each step must be fast too
        is_other_mode = min(speed, abs(gps_step) / elapsed) > max_walking_speed + margin
    monitor.other_mode_duration = monitor.other_mode_duration + elapsed if is_other_mode else 0.0
    if monitor.other_mode_duration >= (
        MIN_WALKING_DURATION if monitor.follows_gps else MIN_RIDING_DURATION
    ):
        monitor.follows_gps = not monitor.follows_gps
        monitor.other_mode_duration = 0.0


@njit
def _accept_fix(monitor: Any, elapsed: float, action: int) -> None:
    monitor.support += min(elapsed, 1.0)
    monitor.rejection_duration = 0.0
    if action != ACCEPT:
        monitor.bias = 0
        monitor.bias_variance = 0.0
