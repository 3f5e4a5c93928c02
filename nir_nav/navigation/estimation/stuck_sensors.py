"""Spans in which a sensor repeats one value while the device moves, and their repair."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from nir_nav.arrays import Floats
from nir_nav.errors import DataError
from nir_nav.navigation.estimation.comparison import (
    MAX_INTERVAL,
    compare_sensors,
    integrate_gyroscope,
    read_attitude,
    replace_rows,
)
from nir_nav.navigation.estimation.notes import ESTIMATE_ADVICE, append_notes, format_span
from nir_nav.navigation.io.recording import ACCELERATION, ANGULAR_RATE, ORIENTATION, Recording

MIN_STUCK_DURATION = 0.1  # s; a working gyroscope repeats a value for up to 0.06 s
MIN_FROZEN_DURATION = 0.3  # s; a slow orientation may be held between its samples
MIN_SUSTAINED_DURATION = 1.0  # s; a longer span is a fault whenever the device moves
MIN_MOVING_RATE_STD = 0.03  # rad/s
MIN_MOVING_FORCE_STD = 0.3  # m/s^2
MIN_MOVING_RATE = 0.3  # rad/s; a rate below it may be the bias of a device at rest
MIN_MISSED_GYROSCOPE_ANGLE = np.radians(3.0)
MIN_MISSED_ORIENTATION_ANGLE = np.radians(15.0)
MAX_DERIVED_DURATION = 2.5  # s in total, for which the orientation may replace the gyroscope
MAX_BRIDGED_DURATION = 10.0  # s for which the gyroscope may replace the orientation
MAX_HELD_DURATION = 3.0  # s; phones in use hold their orientation for up to 2.5 s
MAX_CLOSURE_ERROR = np.radians(5.0)  # between the integrated gyroscope and a resumed orientation
MAX_HELD_CLOSURE_ERROR = np.radians(20.0)  # the same, after at most MAX_HELD_DURATION


def find_constant_spans(
    recording: Recording, names: Sequence[str], min_duration: float
) -> list[slice]:
    """Return the runs of samples in which all of `names` are constant for `min_duration` s."""
    t = recording.t
    is_repeated = np.diff(t) <= MIN_FROZEN_DURATION  # a gap ends a run
    for name in names:
        is_repeated &= np.diff(recording.channels[name]) == 0
    bounds = np.flatnonzero(np.diff(is_repeated, prepend=False, append=False)).reshape(-1, 2)
    is_long = t[bounds[:, 1]] - t[bounds[:, 0]] >= min_duration
    return [slice(int(first), int(last) + 1) for first, last in bounds[is_long]]


def check_accelerometer(recording: Recording) -> None:
    for span in find_constant_spans(recording, ACCELERATION, MIN_FROZEN_DURATION):
        part = recording.part(span)
        is_fast = np.linalg.norm(part.dense(ANGULAR_RATE), axis=1).mean() > MIN_MOVING_RATE
        if is_fast or (part.duration >= MIN_SUSTAINED_DURATION and _is_rotating(recording, span)):
            raise _create_stuck_error(recording, span, ACCELERATION, "gx, gy, gz show a rotation")


def repair_gyroscope(recording: Recording) -> Recording:
    """Derive a stuck gyroscope's rates from the orientation, if the recording has one."""
    derived_duration = 0.0
    repairs = []
    for span in find_constant_spans(recording, ANGULAR_RATE, MIN_STUCK_DURATION):
        part = recording.part(span)
        derived_rate = _derive_angular_rate(part) if part.has_channels(ORIENTATION) else None
        if derived_rate is not None and _is_rotation_missed(part, derived_rate):
            derived_duration += part.duration
            if derived_duration > MAX_DERIVED_DURATION:
                raise _create_stuck_error(recording, span, ANGULAR_RATE, "the orientation rotates")
            repairs.append((span, derived_rate))
        elif _is_moving(recording, span):
            raise _create_stuck_error(recording, span, ANGULAR_RATE, "the device moves")
    notes = [
        f"The gyroscope is stuck {format_span(recording, span)}; its rates there were derived from "
        f"the orientation."
        for span, _ in repairs
    ]
    recording = _replace_spans(recording, ANGULAR_RATE, repairs)
    return append_notes(recording, notes, "spans of a stuck gyroscope")


def _is_rotation_missed(part: Recording, derived_rate: Floats) -> bool:
    missed_rate = np.linalg.norm((derived_rate - part.dense(ANGULAR_RATE)).mean(axis=0))
    return bool(missed_rate * part.duration > MIN_MISSED_GYROSCOPE_ANGLE) or (
        part.duration >= MIN_SUSTAINED_DURATION and _compute_std(derived_rate) > MIN_MOVING_RATE_STD
    )


def _is_moving(recording: Recording, span: slice) -> bool:
    """Whether the device accelerates in `span`, or the gyroscope's value jumps at both its ends."""
    part = recording.part(span)
    if part.duration >= MIN_SUSTAINED_DURATION:
        return _compute_std(part.dense(ACCELERATION)) > MIN_MOVING_FORCE_STD
    if part.has_channels(ORIENTATION):
        return False  # the orientation confirms the gyroscope
    rates = recording.part(slice(max(span.start - 1, 0), span.stop + 1)).dense(ANGULAR_RATE)
    return bool(np.linalg.norm(rates[[0, -1]] - rates[1], axis=1).min() > MIN_MOVING_RATE)


def count_leading_identities(recording: Recording) -> int:
    """Return the number of first samples whose quaternion is a logger's placeholder."""
    is_identity = np.ones(len(recording.t), bool)
    for name in ORIENTATION[1:]:
        is_identity &= recording.channels[name] == 0
    return len(is_identity) if is_identity.all() else int(is_identity.argmin())


def has_placeholder_orientation(recording: Recording) -> bool:
    """Whether the orientation is the identity throughout, or for too long to be bridged."""
    count = count_leading_identities(recording)
    if count < len(recording.t) and recording.t[count] - recording.t[0] <= MAX_BRIDGED_DURATION:
        return False
    return count == len(recording.t) or (count > 1 and _is_rotating(recording, slice(0, count)))


def repair_leading_identities(recording: Recording) -> Recording:
    """Replace the placeholders by integrating the gyroscope back from the first orientation."""
    count = count_leading_identities(recording)
    if not count:
        return recording
    part = recording.part(slice(count + 1))
    first_attitude = read_attitude(part)[-1]
    if first_attitude.magnitude() < MAX_CLOSURE_ERROR:
        return recording  # an orientation that is relative to the device's first
    integral = _integrate_rotation(part, _estimate_rate_bias(recording))
    attitude = first_attitude * integral[-1].inv() * integral[:-1]
    note = (
        f"The orientation is a placeholder (the identity) until t = {part.t[-1]:.2f} s; it was "
        f"estimated from the gyroscope there."
    )
    repaired = replace_rows(
        recording, ORIENTATION, slice(count), attitude.as_quat(scalar_first=True)
    )
    return append_notes(repaired, [note])


def repair_frozen_orientation(recording: Recording) -> Recording:
    """Bridge each frozen span with the gyroscope, if the orientation resumes where that leads."""
    spans = find_constant_spans(recording, ORIENTATION, MIN_FROZEN_DURATION)
    spans = [span for span in spans if _is_frozen(recording, span)]
    if not spans:
        return recording
    rate_bias = _estimate_rate_bias(recording)
    repairs = []
    notes = []
    for span in spans:
        is_brief = recording.part(span).duration <= MAX_HELD_DURATION
        max_error = MAX_HELD_CLOSURE_ERROR if is_brief else MAX_CLOSURE_ERROR
        quaternions = _bridge_orientation(recording, span, rate_bias, max_error)
        fault = f"orientation is frozen {format_span(recording, span)} while the gyroscope rotates"
        if quaternions is not None:
            repairs.append((span, quaternions))
            notes.append(f"The {fault}; it was estimated from the gyroscope there.")
        elif is_brief:
            notes.append(f"The {fault}; it was kept (--orientation estimate ignores it).")
        else:
            raise DataError(
                f"{recording.locate_sample(span.start)}: the {fault}; {ESTIMATE_ADVICE}"
            )
    recording = _replace_spans(recording, ORIENTATION, repairs)
    return append_notes(recording, notes, "spans of a frozen orientation")


def _is_frozen(recording: Recording, span: slice) -> bool:
    part = recording.part(span)
    angular_rate = part.dense(ANGULAR_RATE)
    if _compute_std(angular_rate) <= MIN_MOVING_RATE_STD:
        return bool(np.linalg.norm(angular_rate.mean(axis=0)) > MIN_MOVING_RATE)
    half_cosine = np.abs(integrate_gyroscope(part.t, angular_rate)[:, 0]).min()
    is_missed = half_cosine < np.cos(MIN_MISSED_ORIENTATION_ANGLE / 2)
    return part.duration > MAX_HELD_DURATION or bool(is_missed)


def _bridge_orientation(
    recording: Recording, span: slice, rate_bias: Floats, max_error: float
) -> Floats | None:
    """Return the quaternions of `span`, or None if the gyroscope does not connect its two ends."""
    # The first frozen sample may be wrong already, so the bridge starts one sample earlier.
    start = max(span.start - 1, 0)
    part = recording.part(slice(start, span.stop + 1))
    if part.duration > MAX_BRIDGED_DURATION or np.diff(part.t).max() > MAX_INTERVAL:
        return None
    attitude = read_attitude(part)
    integrated = attitude[0] * _integrate_rotation(part, rate_bias)
    closure_error = (attitude[-1] * integrated[-1].inv()).as_rotvec()
    if span.stop == len(recording.t):
        if part.duration > MAX_HELD_DURATION:
            return None
        closure_error = np.zeros(3)
    if np.linalg.norm(closure_error) > max_error:
        return None
    fractions = (part.t - part.t[0]) / part.duration
    bridged = Rotation.from_rotvec(fractions[:, None] * closure_error) * integrated
    return np.asarray(bridged.as_quat(scalar_first=True)[span.start - start : span.stop - start])


def _replace_spans(
    recording: Recording, names: Sequence[str], repairs: Sequence[tuple[slice, Floats]]
) -> Recording:
    if not repairs:
        return recording
    spans, values = zip(*repairs, strict=True)
    return replace_rows(recording, names, np.r_[spans], np.concatenate(values))


def _is_rotating(recording: Recording, span: slice) -> bool:
    return _compute_std(recording.part(span).dense(ANGULAR_RATE)) > MIN_MOVING_RATE_STD


def _compute_std(vectors: Floats) -> float:
    return float(np.sqrt(vectors.var(axis=0).sum()))


def _estimate_rate_bias(recording: Recording) -> Floats:
    """Return (3,) rad/s, by which the gyroscope exceeds the orientation where that changes."""
    comparison = compare_sensors(recording)
    is_live = np.linalg.norm(comparison.orientation, axis=1) > 1e-9
    differences = (comparison.gyroscope - comparison.orientation)[is_live]
    if not len(differences):
        return np.zeros(3)
    return np.asarray(np.median(differences, axis=0) / comparison.block_duration)


def _integrate_rotation(recording: Recording, rate_bias: Floats) -> Rotation:
    quaternions = integrate_gyroscope(recording.t, recording.dense(ANGULAR_RATE) - rate_bias)
    return Rotation.from_quat(quaternions, scalar_first=True)


def _derive_angular_rate(recording: Recording) -> Floats:
    """Return (samples, 3) rad/s, device frame: the orientation's central differences."""
    t = recording.t
    attitude = read_attitude(recording)
    before = np.maximum(np.searchsorted(t, t, side="left") - 1, 0)
    after = np.minimum(np.searchsorted(t, t, side="right"), len(t) - 1)
    rotations = (attitude[before].inv() * attitude[after]).as_rotvec()
    return np.asarray(rotations / (t[after] - t[before])[:, None])


def _create_stuck_error(
    recording: Recording, span: slice, names: Sequence[str], evidence: str
) -> DataError:
    values = ", ".join(f"{recording.channels[name][span.start] + 0:g}" for name in names)
    remedy = (
        "record again with that sensor enabled"
        if span.stop - span.start > len(recording.t) / 2
        else "delete those rows, which leaves a gap, or record again"
    )
    return DataError(
        f"{recording.locate_sample(span.start)}: {', '.join(names)} are stuck at {values} "
        f"{format_span(recording, span)} while {evidence}; {remedy}"
    )
