"""Tracing a module for a few steps, to record each layer's sources and their delays.

Symbolic tracing cannot follow `if state is None` or a loop over time, which is how Norse code is
written, so this traces real tensors.
"""

import math
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from nir_nav.errors import ModelError
from nir_nav.frontends.nir.nodes import Shape
from nir_nav.frontends.torch import symbolic
from nir_nav.frontends.torch.cell_steps import CellStep, ModuleStack, iterate_state_tensors
from nir_nav.frontends.torch.norse_cells import get_spike_levels
from nir_nav.frontends.torch.operations import CONVERTERS, ConvertedNode
from nir_nav.frontends.torch.runner import ModuleRunner
from nir_nav.frontends.torch.snntorch_cells import SnnTorchCell
from nir_nav.frontends.torch.symbolic import Expression, Opaque, Value

# These also compute weights, so they count as layers only if an operand is traced.
MATRIX_PRODUCTS = {"matmul", "mm"}
DROPOUT_OPERATIONS = {"dropout", "dropout1d", "dropout2d", "alpha_dropout"}
INPUT_LAYER_INDEX = 0
# Of a sum that repeats its elements; a recurrence in plain tensors may double them in every step.
MAX_TERM_COUNT = 1 << 12


@dataclass
class LayerCall:
    """One step of a layer. Its output elements have consecutive IDs from `first_id`."""

    input: Value
    input_shape: Shape  # with the batch axis
    first_id: int
    output_shape: Shape


@dataclass
class TracedLayer:
    """An operation (`build_node`), a population (`first_step`), the voltage of the population with
    the same name (`is_voltage`), or else the input.

    calls: one per step, up to the last; fewer if the layer was skipped in the first steps.
    is_static: its output is the same in every step, and may have been computed only once.
    """

    name: str
    calls: list[LayerCall] = field(default_factory=list)
    build_node: Callable[[Shape], ConvertedNode] | None = None
    first_step: CellStep | None = None
    is_voltage: bool = False
    is_static: bool = False


class ModuleTrace(NamedTuple):
    """layers: the input first. output: of the last step.

    retains_early_values: the module still holds values of its first steps, which it may yet read.
    """

    layers: list[TracedLayer]
    output: Value
    retains_early_values: bool


def trace_module(runner: ModuleRunner, step_count: int) -> ModuleTrace:
    tracer = _Tracer()
    inputs = torch.zeros(step_count, 1, *runner.input_shape, dtype=torch.float64)
    input_call = tracer.record_call(inputs, symbolic.create_constant(0), (step_count,))
    is_static = runner.calling_convention == "static"
    tracer.layers["input"] = TracedLayer("input", [input_call])
    with tracer:
        *_, last_output = runner.run_steps([inputs], tracer.trace_cell_step, tracer.install_hooks)
    layers = [
        instance
        for layer in tracer.layers.values()
        for instance in _split_layer(layer, step_count, is_static)
    ]
    layers[INPUT_LAYER_INDEX].is_static = is_static
    retains_early_values = not runner.runs_all_steps and tracer.retains_outputs(
        call for layer in layers for call in layer.calls[:2]
    )
    output = tracer.get_value(last_output)
    tracer.release_tensors()
    return ModuleTrace(layers, output, retains_early_values)


def _split_layer(layer: TracedLayer, step_count: int, has_static_input: bool) -> list[TracedLayer]:
    """Return layers with one call per step.

    An operation may be applied to all steps at once, and more than once per step.
    """
    calls = layer.calls
    if layer.first_step or layer.is_voltage:
        return [layer]
    is_per_step = len(calls) >= max(step_count // 2, 2)
    takes_all_steps = all(call.input_shape[:1] == (step_count,) for call in calls)
    if has_static_input and not (is_per_step or takes_all_steps):
        return [TracedLayer(layer.name, [call], layer.build_node, is_static=True) for call in calls]
    if takes_all_steps and not is_per_step:
        call_groups = [[_select_step(call, step) for step in range(step_count)] for call in calls]
    else:
        calls_per_step = math.ceil(len(calls) / step_count)
        call_groups = [calls[index::calls_per_step] for index in range(calls_per_step)]
    return [TracedLayer(layer.name, group, layer.build_node) for group in call_groups]


def _select_step(call: LayerCall, step: int) -> LayerCall:
    value = call.input
    if isinstance(value, Expression) and value.constant.ndim:
        value = value.map_parts(lambda part: part[step : step + 1])
    first_id = call.first_id + step * math.prod(call.output_shape[1:])
    return LayerCall(value, (1, *call.input_shape[1:]), first_id, (1, *call.output_shape[1:]))


class _Tracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # By `id(tensor)`. An entry is removed when its tensor is freed, before the key is reused.
        self.values: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        self.layers: dict[Hashable, TracedLayer] = {}
        self.module_stack = ModuleStack(torch.nn.Identity())
        self.first_ids = [0]  # of each call; ID 0 refers to no element
        self.is_nonnegative = [True]  # of each call's output
        self.next_id = 1
        self.module_attributes: list[dict[str, Any]] = []
        self.last_result: Any = None

    def install_hooks(self, module: torch.nn.Module) -> None:
        """Track which submodule is running, and what `module` stores and returns."""
        self.module_stack = ModuleStack(module)
        self.module_attributes = [vars(submodule) for submodule in module.modules()]
        module.register_forward_hook(lambda _, __, result: setattr(self, "last_result", result))

    def retains_outputs(self, calls: Iterable[LayerCall]) -> bool:
        """Return whether the module's attributes or last result depend on an output of `calls`."""
        is_call_output = torch.zeros(self.next_id, dtype=torch.bool)
        for call in calls:
            is_call_output[call.first_id : call.first_id + math.prod(call.output_shape)] = True
        leaves = tree_leaves([self.last_result, self.module_attributes])
        values = (self.get_value(leaf) for leaf in leaves if id(leaf) in self.values)
        terms = (term for value in values if isinstance(value, Expression) for term in value.terms)
        return any(is_call_output[ids.long()].any() for ids, _ in terms)

    def get_value(self, tensor: Any) -> Value:
        entry = self.values.get(id(tensor))
        return entry[1] if entry else symbolic.create_constant(tensor)

    def set_value(self, tensor: Tensor, value: Value) -> None:
        key = id(tensor)
        self.values[key] = weakref.ref(tensor, lambda _: self.values.pop(key, None)), value

    def release_tensors(self) -> None:
        """The hooks put the tracer in a reference cycle, which would keep its tensors allocated."""
        self.values.clear()
        self.layers.clear()
        self.last_result = None

    def record_call(
        self, output: Tensor, input_value: Value, input_shape: Shape, is_nonnegative: bool = False
    ) -> LayerCall:
        """Assign new IDs to the elements of `output`."""
        call = LayerCall(input_value, input_shape, self.next_id, tuple(output.shape))
        self.first_ids.append(self.next_id)
        self.is_nonnegative.append(is_nonnegative)
        self.next_id += output.numel()
        self.set_value(output, symbolic.create_elements(call.first_id, output.shape))
        return call

    def trace_cell_step(self, step: CellStep) -> tuple[Tensor, Any]:
        output, state = step.compute_output()
        for key, tensor in iterate_state_tensors(state):
            cause = f"the state {key!r} of layer {step.population!r}"
            self.set_value(tensor, Opaque(cause))
        layer = self.layers.setdefault(
            ("cell", step.population), TracedLayer(step.population, first_step=step)
        )
        value = self.get_value(step.input)
        is_spiking = get_spike_levels(step.cell) > 0
        layer.calls.append(self.record_call(output, value, tuple(step.input.shape), is_spiking))
        if isinstance(step.cell, SnnTorchCell):
            voltage_layer = self.layers.setdefault(
                ("voltage", step.population), TracedLayer(step.population, is_voltage=True)
            )
            voltage_layer.calls.append(self.record_call(state.mem, symbolic.create_constant(0), ()))
        return output, state

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").strip("_")
        traced_operands = [leaf for leaf in tree_leaves((args, kwargs)) if id(leaf) in self.values]
        if name == "bool" and traced_operands:
            raise ModelError(
                f"{self._describe_location()} branches on its data, which NIR cannot express; "
                f"move the condition outside the module"
            )
        if (
            name in CONVERTERS
            and (traced_operands or name not in MATRIX_PRODUCTS)
            and all(operand is args[0] for operand in traced_operands)
        ):
            return self._trace_layer_call(name, func, args, kwargs)
        if not traced_operands or name in symbolic.SHAPE_ONLY_OPERATIONS:
            return func(*args, **kwargs)
        value = self._evaluate_operation(name, func, args, kwargs, traced_operands)
        result = func(*args, **kwargs)
        tensors = [
            leaf
            for leaf in tree_leaves(args[0] if name == "setitem" else result)
            if isinstance(leaf, Tensor)
        ]
        if any(not tensor.is_floating_point() for tensor in tensors):
            value = Opaque(f"`{name}` with a non-float result in {self._describe_location()}")
        for index, tensor in enumerate(tensors):
            self.set_value(tensor, value[index] if isinstance(value, list) else value)
        return result

    def _trace_layer_call(self, name: str, func: Any, args: Any, kwargs: Any) -> Tensor:
        result: Tensor = func(*args, **kwargs)
        # One `forward` may call an operation with different parameters or options, such as two
        # poolings. Other tensors may be recomputed in each step, so their identity is ignored.
        argument_keys = [
            id(leaf) if isinstance(leaf, Tensor) else repr(leaf)
            for leaf in tree_leaves((args[1:], kwargs))
            if isinstance(leaf, torch.nn.Parameter) or not isinstance(leaf, Tensor)
        ]
        layer_name = self.module_stack.name_layer(name)
        layer = self.layers.setdefault(
            (layer_name, name, *argument_keys),
            TracedLayer(
                layer_name, build_node=lambda shape: CONVERTERS[name](shape, *args[1:], **kwargs)
            ),
        )
        value = self.get_value(args[0])
        is_nonnegative = "pool" in name and self._is_nonnegative(value)
        layer.calls.append(self.record_call(result, value, tuple(args[0].shape), is_nonnegative))
        return result

    def _evaluate_operation(
        self, name: str, func: Any, args: Any, kwargs: Any, traced_operands: list[Tensor]
    ) -> Value | list[Expression]:
        if name in symbolic.COPYING_OPERATIONS | {"view_as", "reshape_as", "expand_as"}:
            traced_operands = traced_operands[:1] if traced_operands[0] is args[0] else []
        for tensor in traced_operands:
            if isinstance(value := self.get_value(tensor), Opaque):
                return value
        if name in DROPOUT_OPERATIONS and not kwargs.get("training", True):
            return self.get_value(args[0])
        if name == "relu" and self._is_nonnegative(value := self.get_value(traced_operands[0])):
            return value
        if name == "get" and func.__self__.__name__ in ("data", "T", "mT"):  # a property
            name = "view"
        get_expression: Any = self.get_value
        result = (
            symbolic.evaluate_operation(name, func, args, kwargs, get_expression) if args else None
        )
        term_count = len(result.terms) if isinstance(result, Expression) else 0
        if isinstance(result, Expression) and (
            term_count > MAX_TERM_COUNT and term_count * result.constant.numel() > self.next_id
        ):
            return Opaque(f"a running sum of {term_count:,} terms in {self._describe_location()}")
        return Opaque(f"`{name}` in {self._describe_location()}") if result is None else result

    def _is_nonnegative(self, value: Value) -> bool:
        """Return whether `value` is a sum of spikes with no negative factor or constant."""
        if isinstance(value, Opaque) or (value.constant < 0).any():
            return False
        first_ids = torch.tensor(self.first_ids, dtype=torch.float64)
        is_nonnegative = torch.tensor(self.is_nonnegative)
        return all(
            (factors >= 0).all()
            and is_nonnegative[torch.searchsorted(first_ids, ids.unique(), right=True) - 1].all()
            for ids, factors in value.terms
        )

    def _describe_location(self) -> str:
        return self.module_stack.describe_location()
