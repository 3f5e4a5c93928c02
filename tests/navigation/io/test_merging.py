"""Merging sensors that have separate timestamps."""

import numpy as np
import pytest

from nir_nav import Reading
from nir_nav.errors import DataError
from nir_nav.navigation.io.merging import SensorSeries, merge_sensors
from nir_nav.navigation.io.recording import ACCELERATION, ANGULAR_RATE, ORIENTATION


def create_ramp(rate, start=0.0, stop=10.0, gap=(0, 0)):
    t = np.arange(start, stop, 1 / rate)
    t = t[(t <= gap[0]) | (t >= gap[1])]
    return SensorSeries(t, np.outer(t, [1, 2, 3]))


def create_orientation(t):
    """A steady turn, with every second quaternion negated."""
    quaternions = np.column_stack([np.cos(t / 2), 0 * t, 0 * t, np.sin(t / 2)])
    return SensorSeries(t, quaternions * (-1) ** np.arange(len(t))[:, None])


def merge_ramps(**sensors):
    defaults = {"accelerometer": create_ramp(100), "gyroscope": create_ramp(50, start=0.003)}
    return merge_sensors("log", Reading(), **defaults | sensors)


def test_slower_sensors_are_interpolated_to_the_faster_clock():
    merged = merge_ramps(orientation=create_orientation(np.arange(0.007, 10, 0.02)))
    np.testing.assert_allclose(np.diff(merged.t), 0.01)
    for names in (ACCELERATION, ANGULAR_RATE):
        np.testing.assert_allclose(merged.dense(names), np.outer(merged.t, [1, 2, 3]))
    np.testing.assert_allclose(merged.channels["qz"], np.sin(merged.t / 2), atol=1e-4)
    assert not merged.notes


@pytest.mark.parametrize("sensor", ["accelerometer", "gyroscope"])
@pytest.mark.parametrize("rate", [40, 200])
def test_gap_in_either_sensor_remains_a_gap(sensor, rate):
    merged = merge_ramps(**{sensor: create_ramp(rate, gap=(4, 6))})
    assert np.diff(merged.t).max() == pytest.approx(2, abs=0.06)


def test_slow_gyroscope_is_not_upsampled():
    np.testing.assert_allclose(np.diff(merge_ramps(gyroscope=create_ramp(5)).t), 0.2)


@pytest.mark.parametrize(
    "series", [create_ramp(5), create_ramp(100, gap=(4, 4.5)), create_ramp(100, stop=5)]
)
def test_incomplete_orientation_is_dropped_and_costs_no_samples(series):
    merged = merge_ramps(orientation=create_orientation(series.t))
    assert not merged.has_channels(ORIENTATION)
    np.testing.assert_array_equal(merged.t, merge_ramps().t)
    assert "orientation" in merged.notes[0]


def test_fix_keeps_its_position_without_an_accuracy_but_not_when_stale():
    fixes = SensorSeries(
        np.array([1, 2, 4.5]), np.array([[48, 11, 3], [49, 11, np.nan], [50, 11, 3]])
    )
    merged = merge_ramps(gyroscope=create_ramp(50, gap=(4, 6)), fixes=fixes)
    assert merged.select_measured(("lat",))[1].ravel().tolist() == [48, 49]
    assert merged.select_measured(("gps_accuracy",))[1].ravel().tolist() == [3]
    assert "Ignored 1 of 3 GPS fixes" in merged.notes[0]


def test_partial_overlap_is_noted_and_none_is_refused():
    assert "only the overlap" in merge_ramps(gyroscope=create_ramp(50, stop=5)).notes[0]
    with pytest.raises(DataError, match="no overlap"):
        merge_ramps(gyroscope=create_ramp(50, 20, 30))


def test_clock_reset_is_refused():
    t, values = create_ramp(50)
    with pytest.raises(DataError, match="gyroscope's time runs backwards"):
        merge_ramps(gyroscope=SensorSeries(t % 5, values))
