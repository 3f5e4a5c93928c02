"""A compiled network as a Lava Process, for use in other Lava programs."""

from collections import deque
from typing import Any

import numpy as np
from lava.magma.core.decorator import implements
from lava.magma.core.model.sub.model import AbstractSubProcessModel
from lava.magma.core.process.ports.ports import InPort, OutPort
from lava.magma.core.process.process import AbstractProcess
from lava.magma.core.sync.protocols.loihi_protocol import LoihiProtocol

from nir_nav.arrays import Array, Floats
from nir_nav.backends.lava.conv_sums import check_input_sums
from nir_nav.backends.lava.network import ProcessNetwork
from nir_nav.backends.lava.processes.host import create_host_process
from nir_nav.errors import DataError
from nir_nav.ir.quantized import QuantizedProgram
from nir_nav.kernels.encoding import encode_inputs
from nir_nav.targets.loihi2.layout import create_netlist


class CompiledNetwork(AbstractProcess):
    """Send `encode(x)` to `s_in`; `latency` steps later, `decode` the output of `s_out`.

    Run it with `Loihi2SimCfg(select_tag="fixed_pt")`.
    """

    def __init__(self, program: QuantizedProgram) -> None:
        super().__init__()
        self.program = program
        self.netlist = create_netlist(program)
        self.latency = max(self.netlist.latencies[name] for name in program.outputs)
        self.s_in = InPort(shape=(program.input_size,))
        self.s_out = OutPort(shape=(program.output_size,))

    def encode(self, inputs: Floats) -> Array:
        """Convert (..., inputs) from model units to integers."""
        rows = np.reshape(inputs, (-1, self.program.input_size))
        encoded, clipped_count = encode_inputs(self.program, rows)
        if clipped_count:
            raise DataError(
                f"{clipped_count:,} input values exceed the range that the network was quantized "
                f"for; call to_lava with `calibrate` set to such input, or a larger `input_range`"
            )
        check_input_sums(self.netlist, encoded)
        return encoded.reshape(np.shape(inputs))

    def decode(self, outputs: Array) -> Floats:
        """Convert (..., outputs) from integers to model units."""
        return np.asarray(outputs / self.program.output_scale)


@implements(proc=CompiledNetwork, protocol=LoihiProtocol)
class CompiledNetworkModel(AbstractSubProcessModel):
    """The netlist's processes, and a host process that adds the clock and gathers the output."""

    def __init__(self, proc: CompiledNetwork) -> None:
        netlist = proc.netlist
        output_names = proc.program.outputs
        blocks = sorted({site.block for name in output_names for site in netlist.get_sites(name)})
        depth = netlist.max_input_lag + 1
        input_history = deque([np.zeros(netlist.input_size, np.int32)] * depth, depth)
        initial_outputs = {block: np.zeros(netlist.get_size(block)) for block in blocks}
        output_history = deque([initial_outputs] * proc.latency, proc.latency)

        def exchange_step(model: Any, step: int) -> None:
            input_history.append(model.s_in.recv())
            signal = netlist.create_host_signal(np.array(input_history), step + 1 - depth)
            for port_name, columns in netlist.host_ports.items():
                getattr(model, port_name).send(signal[-1, columns])
            output_history.append({k: getattr(model, f"block{k}").recv() for k in blocks})
            outputs = [np.zeros(proc.program.get_size(name), np.int32) for name in output_names]
            for name, output in zip(output_names, outputs, strict=True):
                block_outputs = output_history[netlist.latencies[name] - 1]
                for site in netlist.get_sites(name):
                    output[site.neurons] = block_outputs[site.block][site.span]
            model.s_out.send(np.concatenate(outputs))

        input_sizes = {"s_in": netlist.input_size}
        input_sizes |= {f"block{block}": netlist.get_size(block) for block in blocks}
        output_sizes = netlist.host_port_sizes | {"s_out": proc.s_out.shape[0]}
        self.host = create_host_process(input_sizes, output_sizes, np.int32, exchange_step)
        network = ProcessNetwork(netlist, self.host)
        for block in blocks:
            network.get_output_port(block).connect(getattr(self.host, f"block{block}"))
        # Lava finds a model's processes among its attributes.
        for index, process in enumerate(network.processes):
            setattr(self, f"process{index}", process)
        proc.s_in.connect(self.host.s_in)
        self.host.s_out.connect(proc.s_out)
