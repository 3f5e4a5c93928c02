"""Creating and connecting Lava's Conv processes."""

from typing import Any

from lava.magma.core.process.process import AbstractProcess

from nir_nav.backends.lava import patches
from nir_nav.targets.loihi2.netlist import ConvKernel


def connect_convolution(
    kernel: ConvKernel, source_port: Any, target_port: Any, message_bits: int, *, is_on_cpu: bool
) -> list[AbstractProcess]:
    """Return the processes between two flat ports.

    Conv's CPU model ignores `weight_exp` and takes any integers, so one process has the summed
    weights. The chip has one process for each exponent.
    """
    from lava.proc.conv.process import Conv  # it imports scipy.signal, which is slow

    patches.widen_conv_parameters()
    parts = [(kernel.weights, 0)]
    if not is_on_cpu:
        parts = list(zip(kernel.mantissas, kernel.exponents, strict=True))
    processes = []
    for weights, exponent in parts:
        process = Conv(
            weight=weights,
            weight_exp=exponent,
            input_shape=tuple(kernel.input_shape),
            padding=tuple(kernel.padding),
            stride=tuple(kernel.stride),
            groups=kernel.group_count,
            num_message_bits=message_bits,
        )
        patches.reshape_port(source_port, process.s_in.shape).connect(process.s_in)
        patches.reshape_port(process.a_out, target_port.shape).connect(target_port)
        processes.append(process)
    return processes
