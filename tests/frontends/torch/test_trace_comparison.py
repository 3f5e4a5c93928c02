"""The step-by-step comparison decides as `isclose` does on the stacked steps."""

import numpy as np
import pytest

from nir_nav.frontends.torch.trace_comparison import TOLERANCE, TraceComparison


def compare_steps(expected, actual):
    comparison = TraceComparison()
    for values in expected:
        comparison.append_expected(values)
    for values in actual:
        comparison.append_actual(values)
    return comparison


def test_the_first_mismatch_is_that_of_isclose():
    rng = np.random.default_rng(0)
    first_steps = set()
    for _ in range(300):
        expected = rng.normal(size=(8, 5)) * rng.uniform(0, 10, (8, 1))
        absolute_tolerance = TOLERANCE * np.abs(expected).max()
        actual = expected + rng.normal(size=expected.shape) * absolute_tolerance / 2
        is_close = np.isclose(expected, actual, TOLERANCE, absolute_tolerance).all(axis=1)
        first_step = None if is_close.all() else is_close.argmin()
        assert compare_steps(expected, actual).find_first_mismatch() == first_step
        first_steps.add(first_step)
    assert first_steps == {None, *range(8)}


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_non_finite_value_is_detected_on_either_side(value):
    finite = np.ones((4, 3))
    non_finite = finite.copy()
    non_finite[2, 1] = value
    assert compare_steps(finite, non_finite).find_first_mismatch() == 2
    assert compare_steps(finite, non_finite).is_finite
    assert not compare_steps(non_finite, finite).is_finite


@pytest.mark.parametrize("shape", [(3, 3), (5, 3), (4, 1)])
def test_another_step_count_or_size_is_a_mismatch(shape):
    assert compare_steps(np.ones((4, 3)), np.ones(shape)).find_first_mismatch() == 0
