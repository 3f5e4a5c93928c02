"""Recovering the output of every step from a module that reduces it over time."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from nir_nav.choices import Readout
from nir_nav.errors import ModelError
from nir_nav.frontends.torch.cell_steps import iterate_state_tensors
from nir_nav.frontends.torch.symbolic import COPYING_OPERATIONS, SHAPE_ONLY_OPERATIONS

AXIS_REDUCTIONS: dict[str, Readout] = {"max": "max", "amax": "max", "sum": "sum", "mean": "mean"}
# Of two operands, as a loop applies them to an accumulator.
RUNNING_REDUCTIONS: dict[str, Readout] = {
    **dict.fromkeys(("add", "radd", "iadd"), "sum"),
    **dict.fromkeys(("max", "maximum"), "max"),
}
ORDER_PRESERVING = COPYING_OPERATIONS | {"view", "reshape", "flatten", "squeeze", "unsqueeze"}
CONSTANTS = SHAPE_ONLY_OPERATIONS | {"zeros", "ones", "full"}
MULTIPLICATIONS = {"mul", "rmul", "imul"}
DIVISIONS = {"div", "truediv", "itruediv", "idiv"}
NORMALIZATIONS = {"softmax", "log_softmax"}  # they keep the order of the classes


@dataclass(eq=False)
class _Call:
    """operands: the calls that produced its first two arguments. value: a copy of `result`, which
    may be modified later. origin: orders the calls by the step that their values come from.
    """

    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    operands: list[_Call | None]
    result: Tensor
    value: Tensor
    origin: int

    def get_axis(self) -> Any:
        default = self.args[1] if len(self.args) > 1 else None
        axis = self.kwargs.get("dim", self.kwargs.get("axis", default))
        return axis[0] if isinstance(axis, tuple | list) and len(axis) == 1 else axis


class Reduction(NamedTuple):
    """steps: the values that were reduced. normalization: the name of one that followed, or ''."""

    readout: Readout
    steps: Sequence[Tensor]
    normalization: str = ""


class ReadoutRecorder(TorchFunctionMode):
    """Records each operation whose result has one of `sizes`, which are those of the outputs."""

    def __init__(self, sizes: Collection[int]) -> None:
        super().__init__()
        self._sizes = sizes
        self._call_count = 0
        self._producers: dict[int, _Call] = {}  # by `id(result)`; the call keeps it allocated
        self._histories: dict[Hashable, list[_Call]] = defaultdict(list)

    def record_step(self, population: str, output: Tensor, state: Any) -> None:
        for key, tensor in (*iterate_state_tensors(state), ("output", output)):
            self._record_call(f"{population} ({key})", (), {}, tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "").strip("_")
        for tensor in result if isinstance(result, tuple) else (result,):
            self._record_call(name, args, kwargs, tensor)
        return result

    def find_reduction(self, output: Tensor, step_count: int, readout: Readout | None) -> Reduction:
        """readout: if it is known; on a short input, it cannot be told from the operations."""
        call = self._producers.get(id(output))
        normalization = ""
        if call and call.name in NORMALIZATIONS and call.operands[0]:
            axis = call.get_axis()
            if isinstance(axis, int) and output.shape[axis] == output.numel():
                normalization = call.name
                call = call.operands[0]
        return self._resolve_call(call, step_count, readout)._replace(normalization=normalization)

    def _record_call(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        is_float = isinstance(result, Tensor) and result.is_floating_point()
        if not (is_float and result.numel() in self._sizes):
            return
        operands = [self._producers.get(id(argument)) for argument in args[:2]]
        self._call_count += 1
        origin = self._call_count
        if name in CONSTANTS:
            origin = 0
        elif name in RUNNING_REDUCTIONS or name in ORDER_PRESERVING:
            origin = max((operand.origin for operand in operands if operand), default=origin)
        call = _Call(name, args, kwargs, operands, result, result.clone(), origin)
        self._producers[id(result)] = call
        self._histories[name, result.shape].append(call)

    def _resolve_call(
        self, call: _Call | None, step_count: int, readout: Readout | None
    ) -> Reduction:
        reduction = (
            None
            if call is None
            else (
                _match_axis_reduction(call, step_count)
                or _match_last_index(call, step_count)
                or _match_running_reduction(call, step_count, readout)
                or self._match_rescaling(call, step_count, readout)
                or self._match_last_call(call, step_count)
            )
        )
        if reduction is None:
            source = f"the result of `{call.name}`" if call else "a tensor"
            raise ModelError(
                f"for {step_count} steps the module returns {source}, which is not the maximum, "
                f"sum, mean or last value of all steps; return one of those, with every layer "
                f"before it, or every step, time first"
            )
        return reduction

    def _match_rescaling(
        self, call: _Call, step_count: int, readout: Readout | None
    ) -> Reduction | None:
        operand = call.operands[0] if call.operands else None
        if operand and call.name in ORDER_PRESERVING:
            return self._resolve_call(operand, step_count, readout)
        if not operand or call.name not in MULTIPLICATIONS | DIVISIONS or call.kwargs:
            return None
        factor = call.args[1]
        if not isinstance(factor, int | float) or factor <= 0:
            return None
        reduction = self._resolve_call(operand, step_count, readout)
        is_division = call.name in DIVISIONS
        is_mean = factor == (step_count if is_division else 1 / step_count)
        if reduction.readout == "sum" and is_mean and readout in (None, "mean"):
            return reduction._replace(readout="mean")
        steps = [step / factor if is_division else step * factor for step in reduction.steps]
        return reduction._replace(steps=steps)

    def _match_last_call(self, call: _Call, step_count: int) -> Reduction | None:
        """Match a value of the last iteration of a loop over time."""
        history = self._histories[call.name, call.result.shape]
        calls_per_step, remainder = divmod(len(history), step_count)
        if remainder:
            return None
        calls = history[history.index(call) % calls_per_step :: calls_per_step]
        return Reduction("last", [item.value for item in calls]) if calls[-1] is call else None


def _match_axis_reduction(call: _Call, step_count: int) -> Reduction | None:
    if call.name not in AXIS_REDUCTIONS or not isinstance(axis := call.get_axis(), int):
        return None
    return _unbind_steps(AXIS_REDUCTIONS[call.name], call, axis, step_count)


def _match_last_index(call: _Call, step_count: int) -> Reduction | None:
    if call.name != "getitem":
        return None
    indices = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
    for axis, index in enumerate(indices):
        if isinstance(index, int) and index in (-1, step_count - 1):
            return _unbind_steps("last", call, axis, step_count)
        if not isinstance(index, slice):
            break
    return None


def _unbind_steps(readout: Readout, call: _Call, axis: int, step_count: int) -> Reduction | None:
    values = call.args[0]
    if values.shape[axis] != step_count or values.numel() != step_count * call.result.numel():
        return None
    return Reduction(readout, values.unbind(axis))


def _match_running_reduction(
    call: _Call, step_count: int, readout: Readout | None
) -> Reduction | None:
    kind = RUNNING_REDUCTIONS.get(call.name)
    if kind is None or readout == "last":
        return None
    steps: list[Tensor] = []
    while len(steps) < step_count - 1:
        operands = [operand for operand in call.operands if operand]
        if RUNNING_REDUCTIONS.get(call.name) != kind or call.kwargs or len(operands) != 2:
            return None
        call, term = sorted(operands, key=lambda operand: operand.origin)
        steps.append(term.value)
    return Reduction(kind, [call.value, *reversed(steps)])
