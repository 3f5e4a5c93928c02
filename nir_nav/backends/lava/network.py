"""Building the Lava processes of a Netlist, for the simulator and for the chip."""

from collections.abc import Callable
from typing import Any

import numpy as np
from lava.magma.core.process.process import AbstractProcess
from lava.proc.dense.process import DelayDense, Dense
from lava.proc.graded.process import GradedVec
from lava.proc.lif.process import LIF
from lava.proc.sparse.process import DelaySparse, Sparse
from lava.utils.weightutils import SignMode
from scipy import sparse

from nir_nav.backends.lava.conv_process import connect_convolution
from nir_nav.backends.lava.processes.connection import HostConnection, HostSum
from nir_nav.backends.lava.processes.neurons import HostNeurons, ProgrammableNeurons
from nir_nav.ir.firing import FiringRule
from nir_nav.ir.gates import Gate, GatedNeurons
from nir_nav.targets.loihi2.netlist import (
    HOST,
    MAX_CHIP_DELAY,
    Block,
    Connection,
    Netlist,
    get_host_port_name,
)

MAX_DENSE_WEIGHTS = 1 << 18  # up to this size, or above 25% density, Dense is faster than Sparse
MAX_DENSE_GRADED_ROWS = 256  # in simulation only: numpy's integer matrix product is slow
MESSAGE_BITS = 24  # of a graded spike
# Every Var that holds state between steps: of neurons, of connections, and of nirnav's processes.
STATE_VAR_NAMES = ("u", "v", "a_buff", "a_buf", "has_state")

# Takes an output port, whether its process is on the chip, and its message width in bits (0 for
# spikes). Returns a port with the same messages on the other side of the chip's boundary.
Bridge = Callable[[Any, bool, int], Any]


class ProcessNetwork:
    """The processes of `netlist`, with input from `host`, which has the netlist's `host_ports`.

    bridge: None in simulation. is_simulated: processes may be chosen for numpy's speed.
    processes: each process, and whether it belongs on the chip.
    """

    def __init__(
        self,
        netlist: Netlist,
        host: AbstractProcess,
        bridge: Bridge | None = None,
        *,
        is_simulated: bool = False,
    ) -> None:
        self.netlist = netlist
        self._host = host
        self._bridge = bridge
        self._is_simulated = is_simulated
        self._bridged_ports: dict[int, Any] = {}
        self.blocks = [_create_neurons(block, netlist.is_quantized) for block in netlist.blocks]
        self.processes = {
            process: block.on_chip
            for process, block in zip(self.blocks, netlist.blocks, strict=True)
        }
        for connection in netlist.connections:
            process = self._create_connection(connection)
            port = self.get_output_port(connection.source, to_chip=connection.on_chip)
            port.connect(process.s_in)
            process.a_out.connect(self.blocks[connection.target].a_in)
            self.processes[process] = connection.on_chip
        for convolution in netlist.convolutions:
            processes = connect_convolution(
                convolution.kernel,
                self.get_output_port(convolution.source, to_chip=convolution.on_chip),
                self.blocks[convolution.target].a_in,
                self._get_message_bits(convolution.source),
                is_on_cpu=bridge is None or not convolution.on_chip,
            )
            self.processes |= dict.fromkeys(processes, convolution.on_chip)

    def get_output_port(self, block: int, *, to_chip: bool = False) -> Any:
        """Return a port with `block`'s output, for a receiver on the chip or on the host."""
        is_host = block <= HOST
        port = (
            getattr(self._host, get_host_port_name(block)) if is_host else self.blocks[block].s_out
        )
        on_chip = not is_host and self.netlist.blocks[block].on_chip
        if self._bridge is None or on_chip == to_chip:
            return port
        if block not in self._bridged_ports:
            self._bridged_ports[block] = self._bridge(port, on_chip, self._get_message_bits(block))
        return self._bridged_ports[block]

    def reset_state(self) -> None:
        """Return every process to its state before the first step. Call it between runs."""
        for process in self.processes:
            for name in STATE_VAR_NAMES:
                if (variable := getattr(process, name, None)) is not None:
                    variable.set(np.zeros(variable.shape))

    def _get_message_bits(self, block: int) -> int:
        return 0 if block > HOST and self.netlist.blocks[block].is_lif else MESSAGE_BITS

    def _create_connection(self, connection: Connection) -> AbstractProcess:
        target = self.netlist.blocks[connection.target]
        shape = (target.input_count, self.netlist.get_size(connection.source))
        values = connection.values.astype(np.int32 if self.netlist.is_quantized else float)
        weights = sparse.csr_matrix((values, (connection.rows, connection.columns)), shape)
        if target.gate or not 1 <= connection.delay <= MAX_CHIP_DELAY:
            return HostConnection(
                weights=weights, exponent=connection.exponent, delay=connection.delay
            )
        # Without a sign mode Lava infers one from the weights, and interprets them differently.
        options = {
            "num_message_bits": self._get_message_bits(connection.source),
            "weight_exp": connection.exponent,
            "sign_mode": SignMode.MIXED,
        }
        extra_delay = connection.delay - 1
        entry_count = shape[0] * shape[1]
        has_graded_integers = self.netlist.is_quantized and options["num_message_bits"]
        is_slow = self._is_simulated and has_graded_integers and shape[0] > MAX_DENSE_GRADED_ROWS
        is_small = entry_count * connection.delay <= MAX_DENSE_WEIGHTS
        if not is_slow and (is_small or weights.nnz > entry_count / 4):
            if not extra_delay:
                return Dense(weights=weights.toarray(), **options)
            return DelayDense(weights=weights.toarray(), delays=extra_delay, **options)
        if not extra_delay:
            return Sparse(weights=weights, **options)
        delays = (weights != 0).astype(int) * extra_delay
        return DelaySparse(weights=weights, delays=delays, **options)


def _create_neurons(block: Block, is_quantized: bool) -> AbstractProcess:
    shape = (block.size,)
    if block.gate:
        cells = GatedNeurons(Gate(*block.gate), is_quantized=is_quantized)
        return HostNeurons(neurons=cells, size=block.size, input_count=block.input_count)
    if block.firing:
        rule, rows = block.firing
        neurons = ProgrammableNeurons(FiringRule(*rule), rows, is_quantized=is_quantized)
        return HostNeurons(neurons=neurons, size=block.size, input_count=block.size)
    if block.lif_parameters is None:
        return GradedVec(shape=shape, vth=0) if is_quantized else HostSum(shape=shape)
    parameters = {
        name: values.item() if values.size == 1 else values
        for name, values in block.lif_parameters.items()
    }
    return LIF(shape=shape, **parameters)
