"""Telling the outputs among a module's return values from its state."""

import inspect
import sys
from annotationlib import Format
from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from nir_nav.errors import ModelError
from nir_nav.frontends.torch.cell_steps import iterate_state_tensors
from nir_nav.frontends.torch.symbolic import COPYING_OPERATIONS, REARRANGING_OPERATIONS

type KeyPath = tuple[Any, ...]  # the indices and keys that lead to one return value


class OutputSelection(NamedTuple):
    """paths: of the outputs, in order. notes: tell the user of the other return values."""

    paths: list[KeyPath]
    notes: list[str]

    def get_outputs(self, result: Any) -> list[Tensor]:
        return [reduce(getitem, path, result) for path in self.paths]


class StateTracker(TorchFunctionMode):
    """Follows the tensors of the cells' states through copying and stacking."""

    def __init__(self) -> None:
        super().__init__()
        self.state_types: set[type] = set()
        self.descriptions: Any = WeakIdKeyDictionary()

    def record_step(self, population: str, output: Tensor, state: Any) -> None:
        self.state_types.add(type(state))
        for key, tensor in iterate_state_tensors(state):
            if tensor is not output:
                self.descriptions[tensor] = f"the state {key!r} of layer {population!r}"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "").strip("_")
        if name == "setitem":
            self._copy_description(args[-1], args[0])
        elif args and (name in COPYING_OPERATIONS or name in REARRANGING_OPERATIONS):
            self._copy_description(args[0], result)
        return result

    def _copy_description(self, sources: Any, target: Any) -> None:
        descriptions = {
            self.descriptions.get(source) if isinstance(source, Tensor) else None
            for source in tree_leaves(sources)
        }
        if isinstance(target, Tensor) and len(descriptions) == 1 and None not in descriptions:
            self.descriptions[target] = descriptions.pop()


def list_parameters(module: torch.nn.Module) -> list[inspect.Parameter]:
    """Annotations are not evaluated: they may name what only a type checker imports."""
    signature = inspect.signature(module.forward, annotation_format=Format.FORWARDREF)
    return list(signature.parameters.values())


def is_required(parameter: inspect.Parameter) -> bool:
    """A state parameter without a default starts as None."""
    is_positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    return is_positional and parameter.default is parameter.empty


def count_state_parameters(parameters: list[inspect.Parameter]) -> int:
    """parameters: of `forward`, after the input. One with a flag or text as default is an
    option.
    """
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return sys.maxsize
    return sum(
        parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        and not isinstance(parameter.default, bool | str)
        for parameter in parameters
    )


def count_state_items(result: Any, state_parameter_count: int) -> int:
    """Return how many of the last return values are the state that `forward` takes back."""
    return min(state_parameter_count, len(result) - 1) if isinstance(result, tuple | list) else 0


def select_outputs(
    result: Any, state_count: int, tracker: StateTracker, sequence_length: int | None
) -> OutputSelection:
    """state_count: from `count_state_items`. sequence_length: None if `result` is of one step."""
    outputs: list[KeyPath] = []
    state_paths: list[KeyPath] = []
    omissions: dict[KeyPath, str] = {}
    for path, value in _iterate_values(result, (), tuple(tracker.state_types)):
        is_tensor = isinstance(value, Tensor)
        is_sequence = is_tensor and value.ndim > 1 and len(value) == sequence_length
        if state_count and path[0] >= len(result) - state_count and not is_sequence:
            continue
        if not is_tensor:
            omissions[path] = f"a value of type {type(value).__name__}"
        elif not value.ndim or not value.is_floating_point():
            omissions[path] = f"a {value.dtype} tensor of shape {tuple(value.shape)}"
        elif value in tracker.descriptions:
            omissions[path] = f"{tracker.descriptions[value]} (return it alone to deploy it)"
            state_paths.append(path)
        else:
            outputs.append(path)
    if not outputs:
        outputs = state_paths
    if not outputs:
        raise ModelError(
            f"the module returns {next(iter(omissions.values()), 'only state')}; it must return "
            f"floating-point tensors with a batch axis, and then its state"
        )
    notes = [
        f"{describe_path(path)} is not an output of the graph: it is {description}"
        for path, description in omissions.items()
        if path not in outputs
    ]
    if len(outputs) > 1:
        names = ", ".join(map(describe_path, outputs))
        notes.append(f"the graph's output is the concatenation of {names}, each flattened")
    return OutputSelection(outputs, notes)


def describe_path(path: KeyPath) -> str:
    return "the module's result" + "".join(f"[{key!r}]" for key in path)


def _iterate_values(
    value: Any, path: KeyPath, state_types: tuple[type, ...]
) -> Iterator[tuple[KeyPath, Any]]:
    """Yield every value in nested containers, except None and the states of cells."""
    if value is None or isinstance(value, state_types):
        return
    if not isinstance(value, Mapping | tuple | list):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from _iterate_values(item, (*path, key), state_types)
