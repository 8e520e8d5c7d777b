"""Tensors, and the functions that define them."""

from __future__ import annotations

import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, overload

from metasched.compute.definition import Axis, Definition, joined
from metasched.compute.size import Size, as_extent
from metasched.compute.value import Operand, Value, as_value, converted
from metasched.errors import DefinitionError
from metasched.ir.affine import affine
from metasched.ir.dtype import BOOL, INDEX, DType, as_dtype
from metasched.ir.expr import MAX_ELEMENTS, MAX_RANK, MAX_SYMBOL, Access, Buffer, Expr, as_expr, substitute, variables
from metasched.ir.extent import Extent
from metasched.ir.loads import clamped
from metasched.ir.printer import print_expr
from metasched.ir.ranges import Ranges, guarded_nodes
from metasched.ir.reducer import Reducer
from metasched.ir.simplify import simplify
from metasched.ir.symbols import symbols_in

Shape = int | Size | Sequence[int | Size]
Axes = Value | Iterable[Value]


@dataclass(frozen=True, eq=False, repr=False)
class Tensor(Buffer):
    """An input, which has no body, or a stage computed from other tensors."""

    axes: tuple[Axis, ...] = field(default=(), compare=False)
    body: Expr | None = field(default=None, compare=False)
    reducer: Reducer | None = field(default=None, compare=False)
    results: Sequence[Tensor] = field(default=(), compare=False)  # all those of its stage
    is_implicit: bool = field(default=False, compare=False)  # a reduction inside an expression
    domain: tuple[int, int] | None = field(default=None, compare=False)  # the least and the greatest of its indices

    def __getitem__(self, key: Operand | tuple[Operand, ...]) -> Value:
        indices = [as_value(index) for index in (key if isinstance(key, tuple) else (key,))]
        if len(indices) != len(self.shape):
            raise DefinitionError(f"{self.name} has {len(self.shape)} dimensions, but got {len(indices)} indices")
        if wrong := [index.dtype for index in indices if index.dtype.is_float or index.dtype is BOOL]:
            raise DefinitionError(f"an index of {self.name} is {wrong[0]}, not an integer; divide with //")
        indices = [converted(index, INDEX) for index in indices]
        element = self.at(*(index.expr for index in indices))
        return Value(clamped(element, *self.domain) if self.domain else element, *indices)

    def __iter__(self) -> NoReturn:
        raise DefinitionError(f"{self.name} is one tensor, not a sequence")

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.shape}, {self.dtype.value!r})"

    @property
    def size(self) -> int:
        return math.prod(map(as_extent, self.shape))

    @property
    def definition(self) -> Definition:
        assert self.body is not None
        return Definition(tuple(self.results), self.axes, self.axes[: len(self.shape)], self.body, self.reducer)


def placeholder(
    shape: Shape, dtype: object = "float32", name: str = "input", *, domain: int | Size | range | None = None
) -> Tensor:
    """An input of a workload. One with a `domain` holds indices, and any outside that are read as its nearest end."""
    kind = as_dtype(dtype)
    ends = None if domain is None else _ends_of(domain, kind, name)
    return Tensor(str(name), checked_shape(shape, name), kind, domain=ends)


def _ends_of(domain: int | Size | range, dtype: DType, name: str) -> tuple[int, int]:
    if dtype.is_float or dtype is BOOL:
        raise DefinitionError(f"{name} is {dtype}, and only integers have a domain")
    if isinstance(domain, range) and domain.step == 1 and -MAX_SYMBOL <= domain.start < domain.stop <= MAX_ELEMENTS:
        return domain.start, domain.stop - 1
    if isinstance(domain, Iterable):
        raise DefinitionError(f"the domain of {name} must be a size, or a range of step 1 that is not empty")
    return 0, as_extent(checked_shape((domain,), f"the domain of {name}")[0]) - 1


def reduce_axis(extent: int | Size, name: str = "r") -> Value:
    """An axis from 0 to `extent - 1` for a reduction to run over."""
    return Value(Axis(str(name), extent=checked_shape((extent,), name)[0], reduces=True))


@overload
def compute(
    shape: Shape, function: Callable[..., Operand], name: str = ..., *, axes: Sequence[str] = ...
) -> Tensor: ...
@overload
def compute(
    shape: Shape, function: Callable[..., tuple[Operand, ...]], name: str = ..., *, axes: Sequence[str] = ...
) -> tuple[Tensor, ...]: ...
def compute(
    shape: Shape, function: Callable[..., Any], name: str = "compute", *, axes: Sequence[str] = ()
) -> Tensor | tuple[Tensor, ...]:
    """The tensor whose element at (i, j, ...) is `function(i, j, ...)`; several, if that is a tuple.

    Its axes are named after the function's parameters, unless `axes` names them.
    """
    name, extents = str(name), checked_shape(shape, name)
    labels = _axis_names(function, len(extents), name)
    own = tuple(Axis(str(label), extent=n) for label, n in zip([*axes, *labels[len(axes) :]], extents))
    try:
        made = function(*map(Value, own))
        values = [as_value(part) for part in (made if isinstance(made, tuple) and made else [made])]
    except (TypeError, IndexError) as error:
        raise DefinitionError(
            f"the function of {name} failed: {error}; it must build one element, such as A[i, j] + 1,"
            " from operators and the functions of metasched"
        ) from error
    bodies = [(converted(value, DType.INT64) if value.dtype is INDEX else value).expr for value in values]
    names = [f"{name}_{number}" for number in range(len(bodies))] if len(bodies) > 1 else [name]
    tensors = _whole_reduction(names, own, bodies) or [
        stage([label], own, [body])[0] for label, body in zip(names, bodies)
    ]
    return tuple(tensors) if isinstance(made, tuple) else tensors[0]


def stage(
    names: Sequence[str],
    axes: Sequence[Axis],
    values: Sequence[Expr],
    reducer: Reducer | None = None,
    is_implicit: bool = False,
) -> list[Tensor]:
    """The results of a new stage, whose spatial axes come first."""
    shape = checked_shape([axis.extent for axis in axes if not axis.reduces], names[0])
    body, results = joined(values), list[Tensor]()
    for name, value in zip(names, values, strict=True):
        results.append(Tensor(name, shape, value.dtype, "global", tuple(axes), body, reducer, results, is_implicit))
    check_definition(results[0].definition, f"ms.{names[0]}" if is_implicit else names[0])
    return results


def reduction(name: str, reducer: Reducer, values: Sequence[Value], over: Sequence[Axis]) -> list[Value]:
    """Makes a stage of a reduction, over the other axes that it depends on, and gives its elements."""
    exprs = [value.expr for value in values]
    free = [var for var in variables(*exprs) if isinstance(var, Axis) and var not in over]
    free.sort(key=lambda var: var.serial)
    own = [Axis(var.name, extent=var.extent) for var in free]
    bodies = [substitute(expr, dict(zip(free, own))) for expr in exprs]
    results = stage([name] * len(bodies), [*own, *over], bodies, reducer, is_implicit=True)
    return [tensor[tuple(map(Value, free))] for tensor in results]


def reduce_axes(axis: Axes, function: str) -> list[Axis]:
    given = [axis] if isinstance(axis, Value) or not isinstance(axis, Iterable) else list(axis)
    over = [a.expr for a in given if isinstance(a, Value) and isinstance(a.expr, Axis) and a.expr.reduces]
    if not over or len(set(over)) != len(given):
        raise DefinitionError(f"ms.{function} needs one or more distinct axes from ms.reduce_axis")
    return over


def _whole_reduction(names: list[str], axes: tuple[Axis, ...], bodies: list[Expr]) -> list[Tensor]:
    """If `bodies` are nothing but results of one reduction, that needs no stage of its own."""
    first = bodies[0]
    if not (isinstance(first, Access) and isinstance(inner := first.buffer, Tensor) and inner.is_implicit):
        return []
    elements: list[Expr] = [tensor.at(*first.indices) for tensor in inner.results]
    if len(set(bodies).intersection(elements)) < len(bodies):
        return []
    labels = [names[bodies.index(x)] if x in bodies else f"{names[0]}_{inner.name}" for x in elements]
    values = [substitute(value, dict(zip(inner.axes, first.indices))) for value in inner.definition.values]
    results = stage(labels, axes + inner.definition.reduce_axes, values, inner.reducer)
    return [results[elements.index(body)] for body in bodies]


def checked_shape(shape: object, name: str) -> tuple[int, ...]:
    extents: list[Any] = list(shape) if isinstance(shape, Iterable) else [shape]
    for extent in map(as_extent, extents):
        if isinstance(extent, bool) or not isinstance(extent, numbers.Integral) or int(extent) < 1:
            raise DefinitionError(f"the sizes of {name} must be positive integers, but one is {extent!r}")
    result: tuple[Any, ...] = tuple(x if isinstance(x, Size | Extent) else int(x) for x in extents)
    if math.prod(map(as_extent, result)) > MAX_ELEMENTS or len(result) > MAX_RANK:
        raise DefinitionError(
            f"{name} of shape {result} is too large for any memory:"
            f" the limits are 2**48 elements and {MAX_RANK} dimensions"
        )
    return result


def _axis_names(function: Callable[..., Any], rank: int, name: str) -> list[str]:
    try:
        bound = inspect.signature(function).bind(*range(rank))
    except (TypeError, ValueError):
        raise DefinitionError(f"the function of {name} must take {rank} indices, one for each dimension") from None
    named = [label for label, given in bound.arguments.items() if isinstance(given, int)]
    return named + ["ijlmnpqstuvwxyzo"[dim] for dim in range(len(named), rank)]


def check_definition(definition: Definition, label: str) -> None:
    """Proves that a stage uses only its own axes and reads only elements that exist."""
    for var in variables(definition.body):
        if var not in definition.axes:
            raise DefinitionError(
                f"{label} uses the axis {var.name}, which is not its own;"
                " a reduce axis must be given to ms.sum, ms.max or ms.min"
            )
    for node, ranges in guarded_nodes(definition.body, definition.ranges):
        if isinstance(node, Access) and ranges.reachable:
            _check_bounds(node, ranges, label)


def _is_inside(index: Expr, extent: int, ranges: Ranges) -> bool:
    return ranges.of_difference(affine(index))[0] >= 0 > ranges.of_difference(affine(index - extent))[1]


def _check_bounds(access: Access, ranges: Ranges, label: str) -> None:
    for dim, (index, extent) in enumerate(zip(access.indices, map(as_extent, access.buffer.shape))):
        # Sizes that were replaced by multiples of others hide their factors until they are simplified.
        if not (_is_inside(index, extent, ranges) or _is_inside(simplify(index, ranges), extent, ranges)):
            low, high = ranges.of_difference(affine(index))
            is_known = max(-low, high) < MAX_SYMBOL // 2 or not symbols_in([index, as_expr(extent)])
            reach = f"runs from {low} to {high}" if is_known else "may be " + ("negative" if low < 0 else "too large")
            raise DefinitionError(
                f"{label} may read {print_expr(access)} out of bounds: index {dim} {reach},"
                f" and the size is {extent}; guard it with ms.where,"
                " or clamp it with ms.minimum and ms.maximum"
            )
