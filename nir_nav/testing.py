"""Assertions for users' own test suites."""

from typing import Any

from nir_nav.api.inputs import Inputs
from nir_nav.api.models import ModelLike
from nir_nav.api.verification import verify
from nir_nav.verification.results import Verification


def assert_equivalent(model: ModelLike, input: Inputs, **options: Any) -> Verification:
    """Raise AssertionError with the first difference, unless `verify` passes with these options."""
    __tracebackhide__ = True
    result = verify(model, input, **options)
    if not result.passed:
        raise AssertionError("\n".join([result.verdict, *result.failures[1:]]))
    return result
