"""Norse cells whose forward pass is the chip's integer arithmetic, in plain torch operations.

They take and return model units, like the stock cells that they extend, and hold no integers:
every scale is a power of two, so each register's value is an exact float. Gradients pass
straight through each rounding. With `is_quantized` false they are the stock cells.
"""

import math
from collections.abc import Iterator
from typing import Any

import norse.torch as norse
import torch
from norse.torch.functional.leaky_integrator_box import LIBoxParameters, LIBoxState
from norse.torch.functional.threshold import threshold
from torch import Tensor

from nir_nav.errors import ModelError
from nir_nav.ir.formats import IntegerFormats
from nir_nav.nn.integer_arithmetic import apply_straight_through, round_input, step_lif_registers
from nir_nav.nn.symmetry import GroupAction, WeightTie

SURROGATE_HEIGHT = 0.25  # of Norse's "triangle" surrogate gradient
THRESHOLD_SCALE = 2048  # register units of synaptic input for one threshold
BIAS_UNIT = 1 / 8  # thresholds per step, for a trained offset of 1


class QuantizationAware(torch.nn.Module):
    """A module that computes in the chip's integer formats while `is_quantized` is true."""

    is_quantized = True


def set_quantized(module: torch.nn.Module, is_quantized: bool) -> None:
    for submodule in module.modules():
        if isinstance(submodule, QuantizationAware):
            submodule.is_quantized = is_quantized


class QuantizedLIFCell(norse.LIFCell, QuantizationAware):
    """A `LIFCell` with threshold 1 and reset 0, and time constants rounded to `formats`.

    tau_syn, tau_mem: (neurons,) s. scale: the threshold in units of synaptic input.
    As in Norse's recurrent cells, no gradient flows through the reset.
    """

    p: Any

    def __init__(
        self,
        tau_syn: Tensor,
        tau_mem: Tensor,
        dt: float,
        formats: IntegerFormats,
        scale: int = THRESHOLD_SCALE,
        surrogate_height: float = SURROGATE_HEIGHT,
    ) -> None:
        decay_unit = formats.decay_unit
        current_decay_factor, voltage_decay_factor = (
            ((1 - dt / tau.double()) * decay_unit).round().int() for tau in (tau_syn, tau_mem)
        )
        for name, factors, allowed_factors in (
            ("tau_syn", current_decay_factor, formats.current_decay_factors),
            ("tau_mem", voltage_decay_factor, formats.voltage_decay_factors),
        ):
            for factor in factors.unique().tolist():
                if factor == decay_unit or factor not in allowed_factors:
                    raise ModelError(
                        f"{name} rounds to a decay factor of {factor}/{decay_unit}, which the chip "
                        f"cannot represent; time constants must lie between one step ({dt:g} s; "
                        f"tau_mem above it) and {decay_unit} steps"
                    )
        current_leak = 1 - current_decay_factor.double() / decay_unit
        voltage_leak = 1 - voltage_decay_factor.double() / decay_unit
        parameters = norse.LIFParameters(
            current_leak / dt, voltage_leak / dt, method="triangle", alpha=surrogate_height
        )
        super().__init__(parameters, dt=dt)
        self.current_decay_factor = current_decay_factor
        self.voltage_decay_factor = voltage_decay_factor
        self.scale = scale
        self.surrogate_height = surrogate_height
        self.formats = formats
        self.gain = voltage_leak * scale  # register units per unit of the cell's input
        # Slow neurons integrate more steps of input, so each step must add less.
        self.input_gain = float((current_leak * voltage_leak.sqrt()).max())
        self.weight_range = max(2 * self.input_gain, 1 / 16)  # for the incoming weights

    def set_scale(self, scale: int) -> None:
        self.gain = self.gain * (scale / self.scale)
        self.scale = scale

    def forward(
        self, input_tensor: Tensor, state: norse.LIFFeedForwardState | None = None
    ) -> tuple[Tensor, norse.LIFFeedForwardState]:
        """When quantized, the state's `i` is the chip's current, in thresholds per step."""
        if not self.is_quantized:
            return super().forward(input_tensor, state)  # type: ignore[no-any-return]
        activation = input_tensor.double() * self.gain
        activation = apply_straight_through(activation, activation.round())
        state_scale = self.scale << self.formats.input_shift
        if state is None:
            current = voltage = activation * 0
        else:
            current = state.i * state_scale
            voltage = state.v * state_scale
        decay_unit = self.formats.decay_unit
        current, voltage, *_ = step_lif_registers(
            current * (self.current_decay_factor.double() / decay_unit),
            voltage * (self.voltage_decay_factor.double() / decay_unit),
            activation,
            self.formats,
        )
        spikes = threshold(voltage / state_scale - self.p.v_th, self.p.method, self.p.alpha)
        state = norse.LIFFeedForwardState(
            v=voltage / state_scale * (1 - spikes.detach()), i=current / state_scale
        )
        return spikes.to(input_tensor.dtype), state


class QuantizedLIBoxCell(norse.LIBoxCell, QuantizationAware):
    """A leaky read-out as stock processes run it: v = floor(decay_factor * v) + input.

    scale: register units for an output of 1.
    """

    def __init__(
        self, size: int, tau: float, dt: float, formats: IntegerFormats, scale: int = 2**16
    ) -> None:
        # The decay factor is one weight of the self-projection, so it has a weight's resolution.
        leak_unit = formats.max_weight_magnitude // formats.weight_step
        decay_factor = round((1 - dt / tau) * leak_unit) / leak_unit
        if not 0 <= decay_factor < 1:
            raise ModelError(
                f"the read-out's time constant must lie between 1 and {leak_unit} steps of "
                f"{dt:g} s, but is {tau:g} s; set it between {dt:g} and {leak_unit * dt:g} s"
            )
        leak = torch.full((size,), 1 - decay_factor, dtype=torch.float64)
        super().__init__(LIBoxParameters(tau_mem_inv=leak / dt), dt=dt)
        self.decay_factor = decay_factor
        self.scale = scale
        self.formats = formats
        self.gain = leak * scale

    def forward(
        self, input_tensor: Tensor, state: LIBoxState | None = None
    ) -> tuple[Tensor, LIBoxState]:
        if not self.is_quantized:
            return super().forward(input_tensor, state)  # type: ignore[no-any-return]
        activation = input_tensor.double() * self.gain
        decayed = activation * 0 if state is None else state.v * self.scale * self.decay_factor
        voltage = (
            apply_straight_through(decayed, decayed.floor())
            + apply_straight_through(activation, activation.round())
        ) / self.scale
        return voltage.to(input_tensor.dtype), LIBoxState(voltage)


class QuantizedLinear(QuantizationAware):
    """A linear layer into `cell` whose weights are 8-bit mantissas with one exponent.

    weight_range: the approximate maximum that one weight adds to the cell per step, in thresholds.
    input_scale: for real-valued input, the register units of an input of 1; None for spikes.
    mask: (neurons, inputs), 0 where there is no synapse.
    `mantissa` holds the weights as fractions of `full_scale`, so one learning rate suits all, and
    its meaning in model units is the same in every format that `set_formats` selects.
    """

    def __init__(
        self,
        input_count: int,
        cell: QuantizedLIFCell | QuantizedLIBoxCell,
        weight_range: float,
        *,
        bias: bool = False,
        input_scale: int | None = None,
        init_std: float = 0.1,
        mask: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.gain = cell.gain
        self.scale = cell.scale
        self.has_spiking_target = isinstance(cell, QuantizedLIFCell)
        self.input_scale = input_scale
        self.formats = cell.formats
        magnitude = self.formats.max_weight_magnitude
        self.exponent = round(math.log2(weight_range * cell.scale / magnitude / (input_scale or 1)))
        if input_scale is None:  # a smaller exponent would floor the sum of spikes
            self.exponent = max(self.exponent, self.formats.min_exact_exponent)
        self.full_scale = magnitude * 2.0**self.exponent  # in register units
        self.mask = mask
        self.mantissa = torch.nn.Parameter(init_std * torch.randn(len(cell.gain), input_count))
        self.offset = torch.nn.Parameter(torch.zeros(len(cell.gain))) if bias else None
        self.frozen_registers: tuple[Tensor, Tensor | None] | None = None
        self.frozen_affine: tuple[Tensor, Tensor | None] | None = None

    @classmethod
    def create_frozen(
        cls, weights: Tensor, cell: QuantizedLIFCell, bias: Tensor | None = None
    ) -> QuantizedLinear:
        """Return a layer with fixed `weights` and a trainable `bias`, in thresholds per step."""
        weight_range = 2.0 ** math.ceil(math.log2(float(weights.abs().max())))
        layer = cls(weights.shape[1], cell, weight_range)
        full_scale = layer.full_scale / cell.scale
        layer.mantissa = torch.nn.Parameter((weights / full_scale).float(), requires_grad=False)
        layer.offset = None if bias is None else torch.nn.Parameter(bias.float() / BIAS_UNIT)
        return layer

    def set_formats(self, threshold_scale: int, input_scale: int, *, exact_products: bool) -> None:
        """Change a spiking target's scale and a real-valued input's, each to a power of two.

        exact_products: use an exponent that the chip accepts and at which every weight is an
        integer, even if the weights then have fewer significant bits.
        """
        if self.has_spiking_target:
            self.gain = self.gain * (threshold_scale / self.scale)
            self.full_scale *= threshold_scale / self.scale
            self.scale = threshold_scale
        if self.input_scale:
            self.full_scale *= self.input_scale / input_scale
            self.input_scale = input_scale
        formats = self.formats
        self.exponent = round(math.log2(self.full_scale / formats.max_weight_magnitude))
        if exact_products or not self.input_scale:
            self.exponent = max(self.exponent, formats.min_exact_exponent)
        if exact_products:
            self.exponent = min(self.exponent, formats.weight_exponents[-1])

    def iterate_ties(
        self, output_action: GroupAction, input_action: GroupAction
    ) -> Iterator[WeightTie]:
        yield self.mantissa, output_action * input_action
        yield self.offset, output_action

    def freeze_weights(self) -> None:
        """Round the weights once, for a copy that is used only for inference."""
        self.frozen_registers = self.compute_registers()
        self.frozen_affine = self.compute_affine()

    def compute_registers(self) -> tuple[Tensor, Tensor | None]:
        """Return the weights, per spike or register unit of input, and bias in register units."""
        if self.frozen_registers:
            return self.frozen_registers
        weights = self.mantissa * (self.full_scale / 2.0**self.exponent)
        if self.mask is not None:
            weights = weights * self.mask
        weight_step = self.formats.weight_step
        rounded = (weight_step * (weights / weight_step).round()).clamp(
            self.formats.min_weight, self.formats.max_weight
        )
        weights = apply_straight_through(weights, rounded) * 2.0**self.exponent
        if self.offset is None:
            return weights, None
        bias = self.offset * (self.scale * BIAS_UNIT)
        return weights, apply_straight_through(bias, bias.round())

    def compute_affine(self) -> tuple[Tensor, Tensor | None]:
        """Return the weight and bias of the equivalent `torch.nn.Linear`, in float64."""
        if self.frozen_affine:
            return self.frozen_affine
        weights, bias = self.compute_registers()
        weight = weights.double() * (self.input_scale or 1) / self.gain[:, None]
        return weight, None if bias is None else bias.double() / self.gain

    def compute_activation(self, x: Tensor) -> Tensor:
        """Return the cell's synaptic input in register units."""
        weights, bias = self.compute_registers()
        if self.input_scale is None:
            total = torch.nn.functional.linear(x, weights.to(x.dtype))
        else:
            total = torch.nn.functional.linear(self.encode_input(x), weights.double())
            total = self.round_input_sum_(total)
        return total if bias is None else total + bias

    def encode_input(self, x: Tensor) -> Tensor:
        """Return real-valued `x` as the host sends it, in float64: float32 would round its sums."""
        x = x.double() * (self.input_scale or 1)
        if not self.is_quantized:
            return x
        return round_input(x, self.formats)

    def round_input_sum_(self, total: Tensor) -> Tensor:
        """Round a weighted sum of encoded input in place, with a straight-through gradient."""
        if self.is_quantized:
            total.detach().add_(0.5).floor_()
        return total

    def forward(self, x: Tensor) -> Tensor:
        if self.is_quantized:
            return (self.compute_activation(x) / self.gain).to(x.dtype)
        return torch.nn.functional.linear(x.double(), *self.compute_affine()).to(x.dtype)

    @torch.no_grad()
    def clip_weights_(self) -> None:
        """Clamp `mantissa` to its range, within which an update can still change the weight."""
        self.mantissa.clamp_(-1, 1)
