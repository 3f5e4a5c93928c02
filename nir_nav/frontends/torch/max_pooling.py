"""Max pooling of spikes, which is a population that fires if its window's sum is above 0."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import nir
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nir_nav.errors import ModelError
from nir_nav.frontends.nir.nodes import Shape
from nir_nav.frontends.torch.cell_steps import CellStep, ModuleStack, StepDispatcher
from nir_nav.frontends.torch.operations import ConvertedNode, convert_avg_pool1d, convert_avg_pool2d
from nir_nav.frontends.torch.population import PopulationNodes

THRESHOLD = 0.5  # between no spike and one
AXIS_COUNTS = {"max_pool1d": 1, "max_pool2d": 2, "adaptive_max_pool1d": 1, "adaptive_max_pool2d": 2}


class _Thresholds(NamedTuple):
    v_th: float = THRESHOLD


class MaxPoolingCell(NamedTuple):
    """The window has one entry per spatial axis. p: as in a Norse cell."""

    kernel: Shape
    stride: Shape
    padding: Shape
    p: _Thresholds = _Thresholds()

    def sum_windows(self, x: Tensor) -> Tensor:
        pool = functional.avg_pool1d if len(self.kernel) == 1 else functional.avg_pool2d
        return pool(x, self.kernel, self.stride, self.padding) * int(np.prod(self.kernel))

    def create_sum_node(self, input_shape: Shape) -> ConvertedNode:
        if len(self.kernel) == 2:
            window = self.kernel, self.stride, self.padding
            return convert_avg_pool2d(input_shape, *window, divisor_override=1)
        node, shape = convert_avg_pool1d(input_shape, self.kernel, self.stride, self.padding)
        node.weight = np.ones_like(node.weight)
        return node, shape


def create_threshold_nodes(size: int) -> PopulationNodes:
    return PopulationNodes({"": nir.Threshold(np.full(size, THRESHOLD))}, np.zeros(size))


@dataclass
class _PoolingStep(CellStep):
    def compute_margins(self) -> Tensor:
        return torch.as_tensor(self.cell.sum_windows(self.input) - THRESHOLD)


class MaxPoolingMode(TorchFunctionMode):
    """Dispatches each max pooling as a step of a population.

    sequence_length: a batch of this size holds all steps; None if the module takes one step.
    """

    def __init__(self, module: torch.nn.Module, dispatcher: StepDispatcher) -> None:
        super().__init__()
        self.sequence_length: int | None = None
        self.names: dict[Hashable, str] = {}
        self._name_counts: Counter[str] = Counter()
        self._stack = ModuleStack(module)
        self._dispatcher = dispatcher

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operation = getattr(func, "__name__", "")
        if operation not in AXIS_COUNTS or not args:
            return func(*args, **kwargs)
        x, *options = args
        layer_name = self._stack.name_layer(operation)
        read_window = _read_adaptive_window if "adaptive" in operation else _read_window
        cell = read_window(layer_name, x.shape[-AXIS_COUNTS[operation] :], *options, **kwargs)
        key = (layer_name, x.shape[1:], cell)
        if key not in self.names:
            self._name_counts[layer_name] += 1
            count = self._name_counts[layer_name]
            self.names[key] = f"{layer_name}.{count}" if count > 1 else layer_name
        name = self.names[key]
        self._dispatcher.count_call(name)

        def compute_step(values: Tensor, state: None) -> tuple[Tensor, None]:
            return func(values, *options, **kwargs), None

        def dispatch_step(values: Tensor) -> Tensor:
            population, index = self._dispatcher.start_step(name)
            step = _PoolingStep(population, cell, index, values, (), partial(compute_step, values))
            return self._dispatcher.dispatch_step(step)[0]

        if len(x) == self.sequence_length and x.ndim == AXIS_COUNTS[operation] + 2:
            return torch.cat([dispatch_step(values) for values in x.split(1)])
        return dispatch_step(x)


def _read_window(
    name: str,
    sizes: Shape,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> MaxPoolingCell:
    if ceil_mode or np.any(np.not_equal(dilation, 1)):
        raise ModelError(
            f"layer {name!r} uses ceil_mode={ceil_mode} and dilation={dilation}, which NIR's "
            f"pooling cannot express; set ceil_mode=False and dilation=1"
        )
    kernel, strides, paddings = (
        tuple(np.broadcast_to(values, len(sizes)).tolist())
        for values in (kernel_size, stride or kernel_size, padding)
    )
    return MaxPoolingCell(kernel, strides, paddings)


def _read_adaptive_window(
    name: str, sizes: Shape, output_size: Any, return_indices: bool = False
) -> MaxPoolingCell:
    lengths = np.broadcast_to(np.array(output_size, object), len(sizes))
    output_sizes = [length or size for length, size in zip(lengths, sizes, strict=True)]
    kernel, remainders = np.divmod(sizes, output_sizes)
    if remainders.any():
        raise ModelError(
            f"layer {name!r} uses output_size {output_size} on an input of size {tuple(sizes)}, "
            f"which NIR cannot express; choose an output_size that divides the input size"
        )
    return _read_window(name, sizes, kernel.tolist())
