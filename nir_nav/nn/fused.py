"""Autograd functions that run a whole sequence through a cell in one Numba call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nir_nav.arrays import Array
from nir_nav.ir.formats import IntegerFormats
from nir_nav.kernels import arithmetic
from nir_nav.kernels.intrinsics import copy_aligned
from nir_nav.kernels.lif_training import (
    CHUNK_ROW_COUNT,
    LifState,
    multiply_spikes,
    pack_strips,
    pad_to_tiles,
    run_leaky_integrator,
    run_lif_backward,
    run_lif_forward,
    sum_outer_products,
)
from nir_nav.nn.quantized import QuantizedLIBoxCell, QuantizedLIFCell, QuantizedLinear


class _LifLayer(NamedTuple):
    """group_bounds: the indices that delimit the groups of neurons that update sequentially."""

    decay_factors: Array  # (2, neurons) for current and voltage, in units of 1 / decay_unit
    formats: IntegerFormats
    scale: int
    surrogate_height: float
    group_bounds: Array
    state: LifState


def run_lif_sequence(
    cells: Sequence[QuantizedLIFCell],
    activation: Tensor,
    feedback: Tensor | None,
    state: LifState | None = None,
    *,
    is_sequential: bool = False,
) -> tuple[Tensor, LifState]:
    """Return the concatenated cells' spikes (steps, batch, neurons), equal to those of stepping.

    activation: (steps, batch, neurons) and feedback: (targets, sources), both in register units.
    Feedback carries the previous step's spikes; if `is_sequential`, feedback to a later cell
    carries the current step's.
    """
    shape = activation.shape[1:]
    neuron_count = shape[1]
    [(scale, surrogate_height)] = {(cell.scale, cell.surrogate_height) for cell in cells}
    if feedback is None:
        feedback = torch.zeros(neuron_count, 0)
    if state is None:
        dtype = np.int32 if cells[0].is_quantized else feedback.detach().numpy().dtype
        state = LifState(np.zeros(shape, dtype), np.zeros(shape, dtype), np.zeros(shape))
    decay_factors = np.hstack(
        [
            np.stack([cell.current_decay_factor.numpy(), cell.voltage_decay_factor.numpy()])
            for cell in cells
        ]
    )
    group_sizes = [len(cell.gain) for cell in cells] if is_sequential else [neuron_count]
    group_bounds = np.cumsum([0, *group_sizes]).astype(np.uint64)
    state = LifState(state.current.copy(), state.voltage.copy(), state.spikes)
    layer = _LifLayer(decay_factors, cells[0].formats, scale, surrogate_height, group_bounds, state)
    spikes = _FusedLIF.apply(activation.to(feedback.dtype), feedback, layer)
    return spikes, state._replace(spikes=spikes[-1].detach().numpy().copy())


def run_linear_sequence(layer: QuantizedLinear, inputs: Tensor) -> Tensor:
    """Return `layer.compute_activation` of (steps, batch, sources), skipping zero spikes."""
    weights, bias = layer.compute_registers()
    bias = weights.new_zeros(len(weights)) if bias is None else bias
    if layer.input_scale:
        activation: Tensor = _InputProduct.apply(layer.encode_input(inputs), weights, bias, layer)
    else:
        activation = _SpikeProduct.apply(inputs, weights, bias)
    return activation


def run_leak_sequence(
    cell: QuantizedLIBoxCell, activation: Tensor, state: Array | None = None
) -> tuple[Tensor, Array]:
    """Return the read-out's values (steps, batch, outputs), for `activation` in register units."""
    state = np.zeros(activation.shape[1:]) if state is None else state.copy()
    return _FusedLeak.apply(activation, cell, state) / cell.scale, state


class _FusedLIF(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: Tensor, feedback: Tensor, layer: _LifLayer) -> Tensor:
        inputs = activation.detach().contiguous().numpy()
        formats = layer.formats
        register_type = layer.state.current.dtype.type
        ctx.decay_factors = (layer.decay_factors / formats.decay_unit).astype(inputs.dtype)
        ctx.group_bounds = layer.group_bounds
        ctx.initial_spikes = layer.state.spikes.astype(inputs.dtype)
        ctx.surrogate_gradients = np.empty_like(inputs)
        if register_type is np.int32:
            decay_factors = arithmetic.widen_decay_factors(layer.decay_factors, formats)
            threshold = layer.scale << formats.input_shift
        else:
            decay_factors = ctx.decay_factors
            threshold = layer.scale
        spikes = np.empty_like(inputs)
        run_lif_forward(
            inputs,
            copy_aligned(pad_to_tiles(feedback.detach().numpy().T.astype(register_type))),
            decay_factors,
            arithmetic.create_register_format(formats),
            layer.group_bounds,
            register_type(threshold),
            inputs.dtype.type(layer.surrogate_height / layer.scale),
            layer.state._replace(spikes=ctx.initial_spikes),
            spikes,
            ctx.surrogate_gradients,
        )
        output = torch.from_numpy(spikes)
        ctx.save_for_backward(output, feedback)
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        output, feedback = ctx.saved_tensors
        spikes = output.detach().numpy()
        weights = feedback.detach().contiguous().numpy()
        grad_inputs = torch.empty_like(output).numpy()  # unlike numpy, torch aligns it to the cache
        run_lif_backward(
            grad_outputs[0].contiguous().numpy(),
            spikes,
            ctx.surrogate_gradients,
            pack_strips(weights),
            ctx.decay_factors,
            ctx.group_bounds,
            grad_inputs,
        )
        if not weights.size:
            return torch.from_numpy(grad_inputs), None, None
        grad_later_steps = _compute_weight_gradient(spikes[:-1], grad_inputs[1:])
        grad_first_step = _compute_weight_gradient(ctx.initial_spikes[None], grad_inputs[:1])
        grad_feedback = grad_later_steps + grad_first_step
        if len(ctx.group_bounds) > 2:
            groups = torch.from_numpy(
                np.searchsorted(ctx.group_bounds, np.arange(len(weights)), side="right")
            )
            grad_undelayed = _compute_weight_gradient(spikes, grad_inputs)
            grad_feedback = torch.where(groups[:, None] > groups, grad_undelayed, grad_feedback)
        return torch.from_numpy(grad_inputs), grad_feedback, None


class _SpikeProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spikes: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(spikes, weights)
        rows = spikes.detach().flatten(0, 1).numpy()
        matrix = copy_aligned(pad_to_tiles(weights.detach().numpy().T))
        total = multiply_spikes(rows, matrix, bias.detach().numpy())
        return torch.from_numpy(total.reshape(*spikes.shape[:2], -1))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, ...]:
        spikes, weights = ctx.saved_tensors
        grad_output = grad_outputs[0].contiguous()
        return (
            grad_output @ weights,
            _compute_weight_gradient(spikes.detach().numpy(), grad_output.numpy()),
            grad_output.sum((0, 1)),
        )


class _InputProduct(torch.autograd.Function):
    """Only the sum needs float64, so it is computed in chunks that fit in the cache."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weights: Tensor, bias: Tensor, layer: QuantizedLinear
    ) -> Tensor:
        ctx.rows = inputs.flatten(0, 1)
        matrix = weights.double().T
        total = weights.new_empty(len(ctx.rows), len(weights))
        for input_chunk, output_chunk in zip(
            ctx.rows.split(CHUNK_ROW_COUNT), total.split(CHUNK_ROW_COUNT), strict=True
        ):
            output_chunk.copy_(layer.round_input_sum_(input_chunk @ matrix)).add_(bias)
        return total.view(*inputs.shape[:2], -1)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        grad_output = grad_outputs[0].flatten(0, 1)
        return None, grad_output.T @ ctx.rows.to(grad_output.dtype), grad_output.sum(0), None


class _FusedLeak(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: Tensor, cell: QuantizedLIBoxCell, state: Array) -> Tensor:
        ctx.decay_factor = cell.decay_factor
        inputs = activation.detach().contiguous().numpy()
        values = run_leaky_integrator(inputs, cell.decay_factor, cell.is_quantized, state)
        return torch.from_numpy(values)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        grad_reversed = grad_outputs[0].flip(0).contiguous().numpy()
        state = np.zeros(grad_reversed.shape[1:])
        grad_inputs = run_leaky_integrator(grad_reversed, ctx.decay_factor, False, state)
        return torch.from_numpy(grad_inputs).flip(0), None, None


def _compute_weight_gradient(spikes: Array, gradients: Array) -> Tensor:
    """Return (targets, sources): `gradients` times `spikes`, summed over steps and the batch."""
    target_count = gradients.shape[-1]
    total = sum_outer_products(
        spikes.reshape(-1, spikes.shape[-1]), pad_to_tiles(gradients.reshape(-1, target_count))
    )
    return torch.from_numpy(total[:, :target_count]).T
