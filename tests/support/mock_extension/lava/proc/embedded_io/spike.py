"""Mocks of the adapters of Intel's extension, which is not public."""

import numpy as np

from nir_nav.backends.lava.processes.host import create_host_process


def _create_adapter(shape, mask):
    def forward_message(model, step):
        model.out.send(model.inp.recv() & mask)

    return create_host_process({"inp": shape[0]}, {"out": shape[0]}, np.int32, forward_message)


def PyToNxAdapter(shape, num_message_bits=0):
    return _create_adapter(shape, -1 if num_message_bits else 1)


def NxToPyAdapter(shape, num_message_bits=0):
    return _create_adapter(shape, (1 << max(num_message_bits, 1)) - 1)
