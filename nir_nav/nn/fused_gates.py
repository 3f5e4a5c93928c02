"""An autograd function that runs a whole sequence through a gated cell in one Numba call.

For training on the CPU. Its results equal those of stepping `GatedCell`, to float32 precision.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nir_nav.ir.gates import Gate
from nir_nav.kernels.gate_training import GateHistory, run_gates_backward, run_gates_forward
from nir_nav.nn.gated import RECURRENT_GRADIENT_SCALE, GatedState, compute_decay_factor


def run_gated_sequence(
    gate: Gate,
    inputs: Tensor,
    previous_output: Tensor,
    state: GatedState | None,
    feedback: Tensor | None = None,
    leak: Tensor | None = None,
    gain: Tensor | None = None,
) -> tuple[Tensor, GatedState]:
    """Return the outputs (steps, batch, size) that follow `previous_output`, and the final state.

    inputs: an LSTM's four gates before its `feedback` (4 * size, size) is added; or, without
    `feedback`, the input of dynamic neurons. leak: before its sigmoid.
    No gradient flows through the state.
    """
    shape = (len(inputs) + 1, *previous_output.shape)
    history = GateHistory(
        gates=np.empty(inputs.shape, np.float32),
        outputs=np.zeros(shape, np.float32),
        cells=np.zeros(shape, np.float32),
        voltages=np.zeros(shape, np.float32),
    )
    history.outputs[0] = previous_output.detach().numpy()
    if state is not None:
        history.cells[0] = state.c.detach().numpy()
        history.voltages[0] = state.v.detach().numpy()
    outputs = _FusedGates.apply(
        inputs,
        inputs.new_zeros(0, 0) if feedback is None else feedback,
        inputs.new_zeros(0, 0, 0) if leak is None else compute_decay_factor(leak, gate),
        inputs.new_ones(shape[-1]) if gain is None else gain,
        gate.levels,
        history,
    )
    state = GatedState(torch.from_numpy(history.cells[-1]), torch.from_numpy(history.voltages[-1]))
    return outputs, state


class _FusedGates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.levels, ctx.history = arguments
        inputs, ctx.feedback, ctx.decay_factors, ctx.gain = (
            tensor.detach().contiguous().numpy() for tensor in tensors
        )
        run_gates_forward(
            inputs, ctx.feedback.T.copy(), ctx.decay_factors, ctx.gain, ctx.levels, ctx.history
        )
        return torch.from_numpy(ctx.history.outputs[1:])

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        grad_output = grad_outputs[0].contiguous().numpy()
        scaled_feedback = ctx.feedback * np.float32(RECURRENT_GRADIENT_SCALE if ctx.levels else 1)
        gradients = run_gates_backward(
            grad_output, scaled_feedback, ctx.decay_factors, ctx.gain, ctx.levels, ctx.history
        )
        grad_inputs, grad_decay_factors, grad_gain = map(torch.from_numpy, gradients)
        previous_outputs = torch.from_numpy(ctx.history.outputs[:-1]).flatten(0, 1)
        grad_feedback = (
            grad_inputs.flatten(0, 1).T @ previous_outputs if ctx.feedback.size else None
        )
        return grad_inputs, grad_feedback, grad_decay_factors, grad_gain, None, None
