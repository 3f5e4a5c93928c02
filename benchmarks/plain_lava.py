"""A network built as in Lava's tutorials, from the .npz file that `peers.py` writes.

Prints the seconds of stepping alone, and of stepping and reading the sink.
"""

import sys
import time

import numpy as np
from lava.magma.core.run_conditions import RunSteps
from lava.magma.core.run_configs import Loihi2SimCfg
from lava.proc.dense.process import Dense
from lava.proc.io import sink, source
from lava.proc.lif.process import LIF
from lava.proc.sparse.process import Sparse

arrays = dict(np.load(sys.argv[1]))
step_count = len(arrays["inputs"])
input_buffer = source.RingBuffer(data=arrays["inputs"].T)
layers = []
for index, (du, dv, vth) in enumerate(arrays["neurons"].tolist()):
    bias = arrays[f"bias{index}"] * 64 * 4096 // (du + 1)  # the steady-state current
    layers.append(LIF(shape=bias.shape, du=du, dv=dv, vth=vth, bias_mant=bias >> 7, bias_exp=7))
for index, (source_index, target_index, exponent) in enumerate(arrays["connections"].tolist()):
    weights = arrays[f"weights{index}"]
    is_from_input = source_index < 0
    process_class = Sparse if np.mean(weights != 0) < 0.1 else Dense
    connection = process_class(
        weights=weights, weight_exp=exponent, num_message_bits=16 if is_from_input else 0
    )
    (input_buffer if is_from_input else layers[source_index]).s_out.connect(connection.s_in)
    connection.a_out.connect(layers[target_index].a_in)
output_buffer = sink.RingBuffer(shape=layers[-1].s_out.shape, buffer=step_count)
layers[-1].s_out.connect(output_buffer.a_in)
try:
    input_buffer.run(RunSteps(1), Loihi2SimCfg(select_tag="fixed_pt"))
    start_time = time.perf_counter()
    input_buffer.run(RunSteps(step_count))
    stepping_end_time = time.perf_counter()
    output_buffer.data.get()
    print(stepping_end_time - start_time, time.perf_counter() - start_time)
finally:
    input_buffer.stop()
