"""The process through which the host sends a network's input and receives its output."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from lava.magma.core.decorator import implements, requires
from lava.magma.core.model.py.model import PyLoihiProcessModel
from lava.magma.core.model.py.ports import PyInPort, PyOutPort, PyRefPort
from lava.magma.core.model.py.type import LavaPyType
from lava.magma.core.process.ports.ports import InPort, OutPort, RefPort
from lava.magma.core.process.process import AbstractProcess
from lava.magma.core.resources import CPU
from lava.magma.core.sync.protocols.loihi_protocol import LoihiProtocol

_class_indices = itertools.count()


def create_host_process(
    input_sizes: Mapping[str, int],
    output_sizes: Mapping[str, int],
    dtype: type,
    on_step: Callable[[Any, int], None],
    reference_sizes: Mapping[str, int] | None = None,
    after_step: Callable[[Any, int], None] | None = None,
) -> Any:
    """Return a process with ports of these names and sizes, whose model calls
    `on_step(model, step)`. It has all ports, because each process adds a barrier to every step.

    reference_sizes: of RefPorts, which `after_step` can read once every process has run the step.
    """
    ports = [(name, size, InPort, PyInPort) for name, size in input_sizes.items()]
    ports += [(name, size, OutPort, PyOutPort) for name, size in output_sizes.items()]
    ports += [(name, size, RefPort, PyRefPort) for name, size in (reference_sizes or {}).items()]

    def initialize_process(process: Any) -> None:
        AbstractProcess.__init__(process)
        for name, size, port_class, _ in ports:
            setattr(process, name, port_class(shape=(size,)))

    # Lava reads a model's ports from its class, and looks for that class in the process's module.
    class_name = f"Host{next(_class_indices)}"
    process_class = type(AbstractProcess)(
        class_name, (AbstractProcess,), {"__init__": initialize_process, "__module__": __name__}
    )
    members = {name: LavaPyType(port_class.VEC_DENSE, dtype) for name, _, _, port_class in ports}
    members |= {
        "run_spk": lambda model: on_step(model, model.time_step - 1),
        "__module__": __name__,
    }
    if reference_sizes and after_step:
        members |= {
            "post_guard": lambda model: True,
            "run_post_mgmt": lambda model: after_step(model, model.time_step - 1),
        }
    model_class = type(PyLoihiProcessModel)(f"{class_name}Model", (PyLoihiProcessModel,), members)
    model_class = implements(proc=process_class, protocol=LoihiProtocol)(requires(CPU)(model_class))
    model_class.__module__ = __name__
    globals()[f"{class_name}Model"] = model_class
    return process_class()
