"""The reductions of definitions: the built-in ones, and those that users make with `reducer`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from metasched.compute.definition import Axis
from metasched.compute.functions import cast, where
from metasched.compute.laws import check_reducer
from metasched.compute.size import Size, as_extent
from metasched.compute.tensor import Axes, reduce_axes, reduction
from metasched.compute.value import Operand, Value, arithmetic_dtype, as_value, converted
from metasched.errors import DefinitionError
from metasched.ir.dtype import BOOL, INDEX, DType
from metasched.ir.expr import Const, Var, constant, op, ravel, variables
from metasched.ir.extent import at_most
from metasched.ir.reducer import Reducer, built_in_reducer


def sum(value: Operand, axis: Axes) -> Value:
    """The sum over one reduce axis or several, accumulated in float32 or in 32 bits or more."""
    return _built_in("sum", value, axis)


def max(value: Operand, axis: Axes) -> Value:
    """The greatest value over one reduce axis or several."""
    return _built_in("max", value, axis)


def min(value: Operand, axis: Axes) -> Value:
    """The least value over one reduce axis or several."""
    return _built_in("min", value, axis)


def argmax(value: Operand, axis: Axes) -> Value:
    """Where the first NaN is, or else the first greatest value, as int64. Several axes count as one, row-major."""
    return _position("argmax", value, axis)


def argmin(value: Operand, axis: Axes) -> Value:
    """Where the first NaN is, or else the first least value, as int64. Several axes count as one, row-major."""
    return _position("argmin", value, axis)


@dataclass(frozen=True)
class reducer:
    """A reduction of your own, called as `sum` is. It takes and gives a tuple if `identity` is one.

    `combine(a, b)` must be commutative and associative, and leave `a` as it is if `b` is the identity.
    """

    combine: Callable[[Any, Any], Any]
    identity: float | Sequence[float]
    name: str = "reducer"

    def __call__(self, value: Operand | Sequence[Operand], axis: Axes) -> Any:
        made, values = self._checked(value, is_ordered=False)
        results = reduction(str(self.name), made, values, reduce_axes(axis, str(self.name)))
        return tuple(results) if isinstance(self.identity, Sequence) else results[0]

    def _checked(self, value: Operand | Sequence[Operand], is_ordered: bool) -> tuple[Reducer, list[Value]]:
        name, identity = str(self.name), _parts(self.identity)
        values = [as_value(part) for part in _parts(value)]
        if not values or len(values) != len(identity):
            raise DefinitionError(f"{name} has an identity of {len(identity)} values, but got {len(values)} to reduce")
        values = [value if value.dtype is BOOL else _widened(value) for value in values]
        made = self._for_dtypes([value.dtype for value in values])
        check_reducer(made, [value.expr for value in values], name, is_ordered)
        return made, values

    def _for_dtypes(self, dtypes: list[DType]) -> Reducer:
        left, right = (tuple(Var(f"{side}{n}", dtype) for n, dtype in enumerate(dtypes)) for side in "ab")
        sides = [tuple(map(Value, x)) if isinstance(self.identity, Sequence) else Value(x[0]) for x in (left, right)]
        try:
            results = [as_value(part) for part in _parts(self.combine(*sides))]
        except (TypeError, ValueError, IndexError) as error:
            raise DefinitionError(
                f"the function of {self.name} failed: {error}; it takes two partial results"
            ) from error
        if len(results) != len(dtypes):
            raise DefinitionError(f"the function of {self.name} must give {len(dtypes)} values, not {len(results)}")
        for result, dtype in zip(results, dtypes):
            if result.dtype.is_float and not dtype.is_float:
                raise DefinitionError(f"{self.name} makes a float of an operand that is {dtype}; cast the operand")
        exprs = tuple(cast(result, dtype).expr for result, dtype in zip(results, dtypes))
        return Reducer(left, right, exprs, tuple(map(self._start, _parts(self.identity), dtypes)))

    def _start(self, given: object, dtype: DType) -> Const:
        number = as_value(given).expr
        if isinstance(number, Const) and math.isinf(number.value):  # for an integer, the end of its range
            return Const(constant(dtype.limits[number.value > 0], dtype).value, dtype)
        if not isinstance(number, Const) or not (dtype.is_float or constant(number.value, dtype).value == number.value):
            raise DefinitionError(f"the identity of {self.name} must be a number of the dtype {dtype}")
        return constant(number.value, dtype)


def scan(function: Callable[[Value], Any], axis: Value, by: Callable[..., Any] = sum) -> Any:
    """The reduction of `function(r)` for r from 0 up to and including `axis`, which is an index of the stage.

    `by` is `sum`, `max`, `min` or a `reducer`, which takes the terms in order and so need not be commutative.
    """
    if not (isinstance(axis, Value) and isinstance(axis.expr, Axis) and not axis.expr.reduces):
        raise DefinitionError("ms.scan runs up to one of the indices that ms.compute gives its function")
    along = Axis("r", extent=axis.expr.extent, reduces=True)
    if isinstance(by, reducer):
        made, values = by._checked(function(Value(along)), is_ordered=True)
    elif by in (sum, max, min):
        values = [_widened(as_value(function(Value(along))))]
        made = built_in_reducer(by.__name__, values[0].dtype)
    else:
        raise DefinitionError(f"ms.scan reduces by ms.sum, ms.max, ms.min or an ms.reducer, not by {by!r:.80}")
    if axis.expr in variables(*(value.expr for value in values)):
        raise DefinitionError(f"the terms of a scan cannot depend on {axis.expr.name}, up to which it runs")
    terms = [
        Value(op("select", op("le", along, axis.expr), x.expr, start), x) for x, start in zip(values, made.identity)
    ]
    results = reduction("scan", made, terms, [along])
    return tuple(results) if isinstance(by, reducer) and isinstance(by.identity, Sequence) else results[0]


def _parts(given: object) -> list[Any]:
    return list(given) if isinstance(given, tuple | list) else [given]


def _widened(value: Value) -> Value:
    dtype = arithmetic_dtype(value)
    return converted(value, DType.INT64 if dtype is INDEX else dtype)


def _built_in(name: str, operand: Operand, axis: Axes) -> Value:
    value = _widened(as_value(operand))
    return reduction(name, built_in_reducer(name, value.dtype), [value], reduce_axes(axis, name))[0]


def _position(name: str, operand: Operand, axis: Axes) -> Value:
    over, value = reduce_axes(axis, name), _widened(as_value(operand))
    extents = [as_extent(each.extent) for each in over]
    position = Value(over[0] if len(over) == 1 else ravel(over, extents))

    def combine(a: tuple[Value, Value], b: tuple[Value, Value]) -> tuple[Value, Value]:
        beats, ties = a[0] > b[0] if name == "argmax" else a[0] < b[0], a[0] == b[0]
        wins = beats | (ties & (a[1] < b[1]))
        if value.dtype.is_float:
            wins = wins | ((a[0] != a[0]) & ((b[0] == b[0]) | (a[1] < b[1])))
        return where(wins, a[0], b[0]), where(wins, a[1], b[1])

    worst = -math.inf if name == "argmax" else math.inf
    is_short = (len(over) == 1 and isinstance(over[0].extent, Size)) or at_most(math.prod(extents), 2**31 - 1)
    narrow = cast(position, DType.INT32 if is_short else DType.INT64)
    return cast(reducer(combine, (worst, math.inf), name)((value, narrow), list(map(Value, over)))[1], DType.INT64)
