"""Neurons that no stock process computes: gated cells, and LIF neurons of any firing rule."""

import copy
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

from nir_nav.arrays import Array
from nir_nav.ir.firing import FiringNeurons, FiringRule
from nir_nav.ir.gates import GatedNeurons

INPUT_GAIN = 1 << 6  # as in Lava's fixed-point LIF
STATE_LIMIT = 1 << 23


class ProgrammableNeurons:
    """The registers of Lava's LIF with any FiringRule. Integers are held exactly in float64.

    parameters: (6, size) the current's and the voltage's decay factor, as fractions, and then the
    parameters of `FiringNeurons`. cell: the current, by the name that gated cells give it.
    """

    def __init__(self, rule: FiringRule, parameters: Array, *, is_quantized: bool) -> None:
        self._current_factor, self._voltage_factor = parameters[:2]
        self._firing = FiringNeurons(rule, parameters[2:], is_quantized=is_quantized)
        self._is_quantized = is_quantized
        self.cell = self.voltage = np.zeros(parameters.shape[1])

    def advance_step(self, inputs: Array) -> Array:
        voltage, pending_reset = self._firing.reset_voltage(self.voltage)
        current = self.cell * self._current_factor
        voltage = voltage * self._voltage_factor
        if self._is_quantized:
            current = np.trunc(current) + INPUT_GAIN * inputs.astype(float)
            wrap_count = 1 * (current > STATE_LIMIT) - (current <= -STATE_LIMIT)
            self.cell = current - 2 * STATE_LIMIT * wrap_count
            voltage = np.clip(np.trunc(voltage) + self.cell, 1 - STATE_LIMIT, STATE_LIMIT - 1)
        else:
            self.cell = current + inputs
            voltage = voltage + self.cell
        spike_counts, self.voltage = self._firing.fire_spikes(voltage - pending_reset)
        return np.asarray(spike_counts, np.int32 if self._is_quantized else float)


class HostNeurons(AbstractProcess):
    """`u` is the current or an LSTM's cell state, and `v` the voltage before any reset.

    Setting `has_state` to 0 restores `neurons` as they were given.
    """

    def __init__(
        self, *, neurons: "GatedNeurons | ProgrammableNeurons", size: int, input_count: int
    ) -> None:
        super().__init__(neurons=neurons)
        self.a_in = InPort(shape=(input_count,))
        self.s_out = OutPort(shape=(size,))
        self.u = Var(shape=(size,), init=0)
        self.v = Var(shape=(size,), init=0)
        self.has_state = Var(shape=(1,), init=0)


class _Neurons(PyLoihiProcessModel):
    a_in: Any
    s_out: Any
    u: Any = LavaPyType(np.ndarray, float)
    v: Any = LavaPyType(np.ndarray, float)
    has_state: Any = LavaPyType(np.ndarray, np.int32)

    def run_spk(self) -> None:
        if not self.has_state[0]:
            self._neurons = copy.deepcopy(self.proc_params["neurons"])
            self.has_state[0] = 1
        neurons = self._neurons
        self.s_out.send(neurons.advance_step(self.a_in.recv()))
        self.u[:] = neurons.cell
        self.v[:] = neurons.voltage


@implements(proc=HostNeurons, protocol=LoihiProtocol)
@requires(CPU)
@tag("fixed_pt")
class FixedNeurons(_Neurons):
    a_in = LavaPyType(PyInPort.VEC_DENSE, np.int32)
    s_out = LavaPyType(PyOutPort.VEC_DENSE, np.int32)


@implements(proc=HostNeurons, protocol=LoihiProtocol)
@requires(CPU)
@tag("floating_pt")
class FloatNeurons(_Neurons):
    a_in = LavaPyType(PyInPort.VEC_DENSE, float)
    s_out = LavaPyType(PyOutPort.VEC_DENSE, float)
