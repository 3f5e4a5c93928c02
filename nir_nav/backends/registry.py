"""The table of back ends. It imports none of them until one is requested."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from nir_nav.choices import check_choice

if TYPE_CHECKING:
    from nir_nav.backends.protocol import Backend


def _create_native() -> Backend:
    from nir_nav.backends.native.backend import NativeBackend

    return NativeBackend()


def _create_torch() -> Backend:
    from nir_nav.backends.torch.backend import TorchBackend

    return TorchBackend()


def _create_lava(*, on_chip: bool) -> Backend:
    from nir_nav.backends.lava.backend import LavaBackend

    return LavaBackend(on_chip=on_chip)


BACKENDS: dict[str, Callable[[], Backend]] = {
    "native": _create_native,
    "lava-sim": lambda: _create_lava(on_chip=False),
    "torch": _create_torch,
    "loihi2": lambda: _create_lava(on_chip=True),
}


def create_backend(name: str) -> Backend:
    check_choice("backend", name, BACKENDS)
    return BACKENDS[name]()
