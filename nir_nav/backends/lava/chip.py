"""What running on Loihi 2 adds to the simulator's network. It has never been run on a board."""

import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from lava.magma.core import run_configs
from lava.magma.core.model.py.model import AbstractPyProcessModel
from lava.magma.core.process.process import AbstractProcess
from lava.utils import loihi

from nir_nav.backends.lava.network import MESSAGE_BITS
from nir_nav.backends.lava.processes.host import create_host_process
from nir_nav.errors import BackendError

ADAPTER_MODULE = "lava.proc.embedded_io.spike"


def require_extension() -> None:
    if not loihi.is_installed():
        raise BackendError(
            "--backend loihi2 needs Intel's Loihi extension for Lava (lava-loihi), which Intel "
            "gives to members of its research community, and it is not installed. Point "
            "NIRNAV_LAVA_PYTHON at an interpreter that has it, or use --backend lava-sim"
        )


def bridge_port(port: Any, from_chip: bool, message_bits: int) -> Any:
    adapters = importlib.import_module(ADAPTER_MODULE)
    adapter_class = adapters.NxToPyAdapter if from_chip else adapters.PyToNxAdapter
    options = {"num_message_bits": message_bits} if message_bits else {}
    adapter = adapter_class(shape=port.shape, **options)
    port.connect(adapter.inp)
    if not (from_chip and message_bits):
        return adapter.out
    size = port.shape[0]
    extender = create_host_process({"inp": size}, {"out": size}, np.int32, _sign_extend)
    adapter.out.connect(extender.inp)
    return extender.out


def _sign_extend(model: Any, step: int) -> None:
    """A graded spike leaves the chip as 24 bits in a 32-bit word."""
    sign_bit = 1 << (MESSAGE_BITS - 1)
    model.out.send(((model.inp.recv() + sign_bit) & (2 * sign_bit - 1)) - sign_bit)


class ChipConfig(run_configs.Loihi2HwCfg):
    """Selects a model for each process according to its placement.

    Chip models are selected without a tag, as in Intel's tutorials, because a tag discards every
    untagged model. `Loihi2HwCfg` alone would silently give a process that has no chip model its
    first Python model, which computes in floating point.

    on_chip: the network's processes. Adapters and the host's own process are not in it.
    """

    def __init__(self, on_chip: Mapping[AbstractProcess, bool]) -> None:
        super().__init__()
        self.on_chip = on_chip
        self._host_config = run_configs.Loihi2SimCfg(select_tag="fixed_pt")

    def select(self, process: AbstractProcess, proc_models: list[type]) -> type:
        on_chip = self.on_chip.get(process)
        if on_chip is not False:
            model: type = super().select(process, proc_models)
            if not issubclass(model, AbstractPyProcessModel):
                return model
            if on_chip:
                raise BackendError(
                    f"the installed extension has no chip model for {type(process).__name__}, so "
                    f"Lava would run it on the CPU as {model.__name__}; use --backend lava-sim"
                )
        model = self._host_config.select(process, proc_models)
        return model
