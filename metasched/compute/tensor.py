"""Tensors, and the functions that define them."""

from __future__ import annotations

import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from metasched.compute.definition import Axis, Definition
from metasched.compute.value import Operand, Value, arithmetic_dtype, as_value, converted
from metasched.errors import DefinitionError
from metasched.ir.dtype import BOOL, INDEX, DType, as_dtype
from metasched.ir.expr import Access, Buffer, Expr, substitute, variables
from metasched.ir.printer import print_expr
from metasched.ir.ranges import Ranges, guarded_nodes

MAX_ELEMENTS, MAX_RANK = 2**48, 16
Shape = int | Sequence[int]
Axes = Value | Iterable[Value]


@dataclass(frozen=True, eq=False, repr=False)
class Tensor(Buffer):
    """An input, which has no body, or a stage computed from other tensors."""

    axes: tuple[Axis, ...] = ()
    body: Expr | None = None
    reducer: str | None = None
    is_implicit: bool = False  # a reduction inside an expression, which the user has not named

    def __getitem__(self, key: Operand | tuple[Operand, ...]) -> Value:
        indices = [as_value(index) for index in (key if isinstance(key, tuple) else (key,))]
        if len(indices) != len(self.shape):
            raise DefinitionError(f"{self.name} has {len(self.shape)} dimensions, but got {len(indices)} indices")
        if wrong := [index.dtype for index in indices if index.dtype.is_float or index.dtype is BOOL]:
            raise DefinitionError(f"an index of {self.name} is {wrong[0]}, not an integer; divide with //")
        indices = [converted(index, INDEX) for index in indices]
        return Value(self.at(*(index.expr for index in indices)), *indices)

    def __iter__(self) -> NoReturn:
        raise DefinitionError(f"{self.name} is one tensor, not a sequence")

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.shape}, {self.dtype.value!r})"

    @property
    def definition(self) -> Definition:
        assert self.body is not None
        return Definition(self, self.axes, self.axes[: len(self.shape)], self.body, self.reducer)


def placeholder(shape: Shape, dtype: object = "float32", name: str = "input") -> Tensor:
    """An input of a workload."""
    return Tensor(str(name), _shape(shape, name), as_dtype(dtype))


def reduce_axis(extent: int, name: str = "r") -> Value:
    """An axis from 0 to `extent - 1` for `sum`, `max` or `min` to run over."""
    return Value(Axis(str(name), extent=_shape((extent,), name)[0], reduces=True))


def compute(shape: Shape, function: Callable[..., Operand], name: str = "compute") -> Tensor:
    """The tensor whose element at (i, j, ...) is `function(i, j, ...)`."""
    name, extents = str(name), _shape(shape, name)
    axes = tuple(Axis(label, extent=n) for label, n in zip(_axis_names(function, len(extents), name), extents))
    try:
        value = as_value(function(*map(Value, axes)))
    except (TypeError, IndexError) as error:
        raise DefinitionError(
            f"the function of {name} failed: {error}; it must build one element, such as A[i, j] + 1,"
            " from operators and the functions of metasched"
        ) from error
    if value.dtype is INDEX:
        value = converted(value, DType.INT64)
    body, reducer = value.expr, None
    if isinstance(body, Access) and isinstance(inner := body.buffer, Tensor) and inner.is_implicit:
        # The reduction is the whole expression, so it needs no stage of its own.
        assert inner.body is not None
        axes += inner.axes[len(inner.shape) :]
        body, reducer = substitute(inner.body, dict(zip(inner.axes, body.indices))), inner.reducer
    tensor = Tensor(name, extents, value.dtype, axes=axes, body=body, reducer=reducer)
    _check(tensor, name)
    return tensor


def reduction(reducer: str, operand: Operand, axis: Axes) -> Value:
    """Makes a stage of a reduction, over the other axes that it depends on, and gives its element."""
    given = [axis] if isinstance(axis, Value) or not isinstance(axis, Iterable) else list(axis)
    over = [a.expr for a in given if isinstance(a, Value) and isinstance(a.expr, Axis) and a.expr.reduces]
    if not over or len(set(over)) != len(given):
        raise DefinitionError(f"ms.{reducer} needs one or more distinct axes from ms.reduce_axis")
    value = as_value(operand)
    dtype = arithmetic_dtype(value)
    body = converted(value, DType.INT64 if dtype is INDEX else dtype).expr
    free = [var for var in variables(body) if isinstance(var, Axis) and var not in over]
    free.sort(key=lambda var: var.serial)
    own = [Axis(var.name, extent=var.extent) for var in free]
    body = substitute(body, dict(zip(free, own)))
    shape = _shape([var.extent for var in free], reducer)
    tensor = Tensor(reducer, shape, body.dtype, axes=(*own, *over), body=body, reducer=reducer, is_implicit=True)
    _check(tensor, f"ms.{reducer}")
    return tensor[tuple(map(Value, free))]


def _shape(shape: object, name: str) -> tuple[int, ...]:
    extents: list[Any] = list(shape) if isinstance(shape, Iterable) else [shape]
    for extent in extents:
        if isinstance(extent, bool) or not isinstance(extent, numbers.Integral) or int(extent) < 1:
            raise DefinitionError(f"the sizes of {name} must be positive integers, but one is {extent!r}")
    result = tuple(map(int, extents))
    if math.prod(result) > MAX_ELEMENTS or len(result) > MAX_RANK:
        raise DefinitionError(
            f"{name} of shape {result} is too large for any memory:"
            f" the limits are 2**48 elements and {MAX_RANK} dimensions"
        )
    return result


def _axis_names(function: Callable[..., Operand], rank: int, name: str) -> list[str]:
    try:
        bound = inspect.signature(function).bind(*range(rank))
    except (TypeError, ValueError):
        raise DefinitionError(f"the function of {name} must take {rank} indices, one for each dimension") from None
    named = [label for label, given in bound.arguments.items() if isinstance(given, int)]
    return named + ["ijlmnpqstuvwxyzo"[dim] for dim in range(len(named), rank)]


def _check(tensor: Tensor, label: str) -> None:
    """Proves that a stage uses only its own axes and reads only elements that exist."""
    definition = tensor.definition
    for var in variables(definition.body):
        if var not in definition.axes:
            raise DefinitionError(
                f"{label} uses the axis {var.name}, which is not its own;"
                " a reduce axis must be given to ms.sum, ms.max or ms.min"
            )
    for node, ranges in guarded_nodes(definition.body, definition.ranges):
        if isinstance(node, Access) and ranges.reachable:
            _check_bounds(node, ranges, label)


def _check_bounds(access: Access, ranges: Ranges, label: str) -> None:
    for dim, (index, extent) in enumerate(zip(access.indices, access.buffer.shape)):
        low, high = ranges.of(index)
        if low < 0 or high >= extent:
            raise DefinitionError(
                f"{label} may read {print_expr(access)} out of bounds: index {dim} runs from {low} to {high},"
                f" and the size is {extent}; guard it with ms.where,"
                " or clamp it with ms.minimum and ms.maximum"
            )
