"""The table of targets. It imports none of them until one is requested."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from nir_nav.choices import check_choice

if TYPE_CHECKING:
    from nir_nav.targets.protocol import Target

DEFAULT_TARGET = "loihi2"  # also that of every file whose metadata names none


def _create_loihi2() -> Target:
    from nir_nav.targets.loihi2.target import Loihi2Target

    return Loihi2Target()


TARGETS: dict[str, Callable[[], Target]] = {"loihi2": _create_loihi2}


def create_target(name: str) -> Target:
    check_choice("target", name, TARGETS)
    return TARGETS[name]()
