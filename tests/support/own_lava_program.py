"""A user's Lava program around a compiled network, as in docs/loihi2.md."""

import numpy as np
from lava.magma.core.run_conditions import RunSteps
from lava.magma.core.run_configs import Loihi2SimCfg
from lava.proc.io import sink, source

import nir_nav

network = nir_nav.to_lava("model.nir")
inputs = np.load("input.npy")
step_count = len(inputs) + network.latency
input_buffer = source.RingBuffer(data=network.encode(inputs).T)
output_buffer = sink.RingBuffer(shape=network.s_out.shape, buffer=step_count)
input_buffer.s_out.connect(network.s_in)
network.s_out.connect(output_buffer.a_in)
try:
    input_buffer.run(RunSteps(step_count), Loihi2SimCfg(select_tag="fixed_pt"))
    np.save("output.npy", network.decode(output_buffer.data.get().T[network.latency :]))
finally:
    input_buffer.stop()
