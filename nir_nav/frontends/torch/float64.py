"""Running a float32 module in float64, without modifying it."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


class Float64Mode(TorchFunctionMode):
    """Replaces the float32 tensors that a module creates by float64 ones, and sets `has_cast`.

    A mode is local to its thread, whereas torch's default dtype is shared by the whole process.
    """

    has_cast = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not (isinstance(result, Tensor) and result.dtype == torch.float32):
            return result
        self.has_cast = True
        if func in (Tensor.float, Tensor.to, Tensor.type):
            return args[0].double()
        if not any(isinstance(argument, Tensor) for argument in tree_leaves((args, kwargs))):
            result = func(*args, **kwargs | {"dtype": kwargs.get("dtype") or torch.float64})
        return result.double()


def copy_as_float64(module: torch.nn.Module) -> torch.nn.Module:
    """`Module.double` skips Norse's parameters, which are plain attributes, and `deepcopy`
    rejects non-leaf tensors.
    """
    memo: dict[int, Any] = {}
    for submodule in module.modules():
        for value in tree_leaves(vars(submodule)):
            if isinstance(value, Tensor):
                detached = value.detach().to(
                    "cpu", torch.float64 if value.is_floating_point() else None, copy=True
                )
                is_parameter = isinstance(value, torch.nn.Parameter)
                memo[id(value)] = (
                    torch.nn.Parameter(detached, requires_grad=False) if is_parameter else detached
                )
    return copy.deepcopy(module, memo)
