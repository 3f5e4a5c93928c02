"""Symbolic evaluation of the operations between layers: sums, constant factors and reshaping.

Every element that a layer outputs has an ID, and each tensor is shadowed by an affine expression
in those elements. An operation that only rearranges elements is applied to the IDs too.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

REARRANGING_OPERATIONS = {
    "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze",
    "permute", "transpose", "t", "movedim", "swapaxes", "expand", "expand_as", "repeat", "flip",
    "roll", "narrow", "select", "index_select", "getitem", "unbind", "split", "chunk",
    "cat", "concat", "concatenate", "stack", "hstack", "repeat_interleave", "tile",
}  # fmt: skip
COPYING_OPERATIONS = {
    "clone",
    "detach",
    "contiguous",
    "to",
    "type",
    "type_as",
    "float",
    "double",
    "cpu",
    "requires_grad",
}
SHAPE_ONLY_OPERATIONS = {
    "zeros_like",
    "ones_like",
    "full_like",
    "empty_like",
    "new_zeros",
    "new_ones",
    "new_full",
    "new_empty",
}


@dataclass(frozen=True)
class Expression:
    """constant + the sum over `terms` of factors * element[ids], all of the tensor's shape.

    Each term is (ids, factors). ID 0 refers to no element. Parts are never modified in place, and
    a uniform one may be a broadcast scalar, which takes no memory.
    """

    terms: tuple[tuple[Tensor, Tensor], ...]
    constant: Tensor

    def map_parts(self, transform: Callable[[Tensor], Tensor]) -> Expression:
        terms = tuple((transform(ids), transform(factors)) for ids, factors in self.terms)
        return Expression(terms, transform(self.constant))

    def __add__(self, other: Expression) -> Expression:
        constant = self.constant + other.constant
        terms: dict[Hashable, tuple[Tensor, Tensor]] = {}  # by the memory of their IDs
        for ids, factors in self.terms + other.terms:
            key = (ids.data_ptr(), ids.shape, ids.stride())
            terms[key] = ids, terms[key][1] + factors if key in terms else factors
        return Expression(tuple(terms.values()), constant).map_parts(
            lambda part: part.expand_as(constant)
        )

    def __mul__(self, factor: Tensor | float) -> Expression:
        constant = self.constant * factor
        terms = tuple((ids.expand_as(constant), factors * factor) for ids, factors in self.terms)
        return Expression(terms, constant)

    def list_parts(self, term_count: int) -> list[Tensor]:
        """Return the constant, then IDs and factors alternately, zero-padded to `term_count`."""
        padding = [_broadcast_scalar(0, self.constant.shape)] * (2 * (term_count - len(self.terms)))
        return [self.constant, *(part for term in self.terms for part in term), *padding]

    @classmethod
    def from_parts(cls, parts: Any) -> Expression:
        return cls(tuple(zip(parts[1::2], parts[2::2], strict=True)), parts[0])


@dataclass(frozen=True)
class Opaque:
    """The result of an operation that NIR cannot express; an error only if a layer reads it."""

    cause: str


type Value = Expression | Opaque


def create_constant(value: Any) -> Expression:
    return Expression((), torch.as_tensor(value, dtype=torch.float64).clone())


def create_elements(first_id: int, shape: torch.Size) -> Expression:
    """Return the expression of a layer's output, whose elements have consecutive IDs."""
    ids = torch.arange(first_id, first_id + shape.numel(), dtype=torch.float64).reshape(shape)
    return Expression(((ids, _broadcast_scalar(1, shape)),), _broadcast_scalar(0, shape))


def evaluate_operation(
    name: str,
    func: Callable[..., Any],
    args: Any,
    kwargs: Any,
    get_expression: Callable[[Any], Expression],
) -> Expression | list[Expression] | None:
    """Return the expression for each result of the operation, or None if it is not supported."""
    if name in COPYING_OPERATIONS:
        return get_expression(args[0])
    if name in REARRANGING_OPERATIONS:
        return _rearrange_elements(func, args, kwargs, get_expression)
    if name in ("setitem", "copy"):
        return _assign_elements(
            get_expression(args[0]), args[1] if name == "setitem" else ..., get_expression(args[-1])
        )
    if name in ("sum", "mean"):
        return _reduce_axes(get_expression(args[0]), name == "mean", *args[1:], **kwargs)
    if name == "neg":
        return get_expression(args[0]) * -1.0
    if len(args) != 2 or kwargs.keys() - {"alpha"}:
        return None
    left, right = map(get_expression, args)
    if name in ("add", "radd", "iadd", "sub", "isub"):
        factor: float = kwargs.get("alpha", 1)
        return left + right * (-factor if "sub" in name else factor)
    if name == "rsub":
        return right + left * -1.0
    if name in ("mul", "rmul", "imul") and not (left.terms and right.terms):
        return left * right.constant if left.terms else right * left.constant
    if name in ("div", "truediv", "itruediv", "idiv") and not right.terms:
        return left * (1 / right.constant)
    return None


def _broadcast_scalar(value: float, shape: torch.Size) -> Tensor:
    return torch.tensor(value, dtype=torch.float64).expand(shape)


def _get_broadcast_scalar(part: Tensor) -> float | None:
    """Return the value that all elements of `part` share in memory, or None."""
    strides = (stride for stride, size in zip(part.stride(), part.shape, strict=True) if size > 1)
    return None if any(strides) or not part.numel() else float(part[(0,) * part.ndim])


def _rearrange_elements(
    func: Callable[..., Any], args: Any, kwargs: Any, get_expression: Callable[[Any], Expression]
) -> Expression | list[Expression]:
    takes_sequence = isinstance(args[0], list | tuple)
    sources = [get_expression(tensor) for tensor in (args[0] if takes_sequence else args[:1])]
    term_count = max(len(source.terms) for source in sources)

    def rearrange_parts(parts: tuple[Tensor, ...]) -> Any:
        scalar, *other_scalars = set(map(_get_broadcast_scalar, parts))
        if not takes_sequence:
            return func(parts[0].contiguous() if scalar is None else parts[0], *args[1:], **kwargs)
        joined = func(parts, *args[1:], **kwargs)
        return (
            joined if scalar is None or other_scalars else _broadcast_scalar(scalar, joined.shape)
        )

    results = [
        rearrange_parts(parts)
        for parts in zip(*(source.list_parts(term_count) for source in sources), strict=True)
    ]
    if isinstance(results[0], Tensor):
        return Expression.from_parts(results)
    return [Expression.from_parts(parts) for parts in zip(*results, strict=True)]


def _assign_elements(target: Expression, index: Any, source: Expression) -> Expression:
    term_count = max(len(target.terms), len(source.terms))
    parts = [part.contiguous().clone() for part in target.list_parts(term_count)]
    for part, source_part in zip(parts, source.list_parts(term_count), strict=True):
        part[index] = source_part
    return Expression.from_parts(parts)


def _reduce_axes(
    value: Expression, is_mean: bool, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Expression | None:
    dim = kwargs.get("axis", dim)
    if dim is None:
        return None
    axes = dim if isinstance(dim, tuple | list) else [dim]
    for axis in sorted((axis % value.constant.ndim for axis in axes), reverse=True):
        size = value.constant.shape[axis]
        slices = zip(
            *(
                part.split(1, axis) if keepdim else part.unbind(axis)
                for part in value.list_parts(len(value.terms))
            ),
            strict=True,
        )
        summands = [Expression.from_parts(parts) for parts in slices]
        value = Expression(
            tuple(term for summand in summands for term in summand.terms),
            reduce(torch.add, (summand.constant for summand in summands)),
        )
        if is_mean:
            value *= 1 / size
    return value
