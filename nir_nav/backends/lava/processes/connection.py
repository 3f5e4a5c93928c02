"""Connections and sums that no stock process implements."""

from collections import deque
from typing import Any

import numpy as np
from lava.magma.core.decorator import implements, requires, tag
from lava.magma.core.model.py.model import PyLoihiProcessModel
from lava.magma.core.model.py.ports import PyInPort, PyOutPort
from lava.magma.core.model.py.type import LavaPyType
from lava.magma.core.process.ports.ports import InPort, OutPort
from lava.magma.core.process.process import AbstractProcess
from lava.magma.core.process.variable import Var
from lava.magma.core.resources import CPU
from lava.magma.core.sync.protocols.loihi_protocol import LoihiProtocol
from scipy import sparse


class HostConnection(AbstractProcess):
    """Dense's arithmetic with any delay, including 0. Setting `has_state` to 0 resets it."""

    def __init__(self, *, weights: sparse.csr_matrix, exponent: int, delay: int) -> None:
        super().__init__(weights=weights, exponent=exponent, delay=delay)
        self.s_in = InPort(shape=weights.shape[1:])
        self.a_out = OutPort(shape=weights.shape[:1])
        self.has_state = Var(shape=(1,), init=0)


class _Connection(PyLoihiProcessModel):
    s_in: PyInPort
    a_out: PyOutPort
    has_state: Any = LavaPyType(np.ndarray, np.int32)

    def __init__(self, proc_params: Any) -> None:
        super().__init__(proc_params)
        self._weights = proc_params["weights"]
        self._exponent = proc_params["exponent"]

    def run_spk(self) -> None:
        if not self.has_state[0]:
            self._delay_line = deque([np.zeros(self._weights.shape[0])] * self.proc_params["delay"])
            self.has_state[0] = 1
        if self._delay_line:  # send first, or a cycle would deadlock
            self.a_out.send(self._delay_line.popleft())
            self._delay_line.append(self._apply_weights(self.s_in.recv()))
        else:
            self.a_out.send(self._apply_weights(self.s_in.recv()))

    def _apply_weights(self, values: Any) -> Any:
        total = self._weights @ values
        if not self._exponent:
            return total
        return total << self._exponent if self._exponent > 0 else total >> -self._exponent


@implements(proc=HostConnection, protocol=LoihiProtocol)
@requires(CPU)
@tag("fixed_pt")
class FixedConnection(_Connection):
    s_in = LavaPyType(PyInPort.VEC_DENSE, np.int32)
    a_out = LavaPyType(PyOutPort.VEC_DENSE, np.int32)


@implements(proc=HostConnection, protocol=LoihiProtocol)
@requires(CPU)
@tag("floating_pt")
class FloatConnection(_Connection):
    s_in = LavaPyType(PyInPort.VEC_DENSE, float)
    a_out = LavaPyType(PyOutPort.VEC_DENSE, float)


class HostSum(AbstractProcess):
    """GradedVec with no threshold, in floating point, for which Lava has no model."""

    def __init__(self, *, shape: tuple[int]) -> None:
        super().__init__(shape=shape)
        self.a_in = InPort(shape=shape)
        self.s_out = OutPort(shape=shape)


@implements(proc=HostSum, protocol=LoihiProtocol)
@requires(CPU)
@tag("floating_pt")
class FloatSum(PyLoihiProcessModel):
    a_in = LavaPyType(PyInPort.VEC_DENSE, float)
    s_out = LavaPyType(PyOutPort.VEC_DENSE, float)

    def run_spk(self) -> None:
        self.s_out.send(self.a_in.recv())
