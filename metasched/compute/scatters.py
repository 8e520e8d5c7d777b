"""Scatters, as ordinary stages: each element of the result looks for the terms that go to it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from metasched.compute import reductions
from metasched.compute.definition import Axis
from metasched.compute.functions import cast, where
from metasched.compute.size import as_extent
from metasched.compute.tensor import Shape, Tensor, checked_shape, compute, reduce_axis
from metasched.compute.value import Operand, Value, arithmetic_dtype, as_value, converted
from metasched.errors import DefinitionError
from metasched.ir.dtype import BOOL, INDEX, DType
from metasched.ir.expr import Expr, Var, all_of, op, ravel, substitute, unravel
from metasched.ir.extent import at_most
from metasched.ir.loads import clamped


def scatter(
    base: Tensor,
    shape: Shape,
    function: Callable[..., tuple[Any, Operand]],
    name: str = "scatter",
    *,
    add: bool = False,
) -> Tensor:
    """`base` with some elements replaced or, with `add`, added to. `function(i, j, ...)` gives a place and a value.

    It is called for all indices of `shape`. A place outside `base` is passed over. Of several values that replace one
    element, the last stays.
    """
    if not isinstance(base, Tensor):
        raise DefinitionError(f"ms.scatter starts from a tensor, not from {base!r:.80}")
    sources = [reduce_axis(extent, f"t{dim}") for dim, extent in enumerate(checked_shape(shape, name))]
    try:
        place, given = function(*sources)
    except (TypeError, IndexError, ValueError, DefinitionError) as error:
        raise DefinitionError(
            f"the function of {name} failed: {error}; it must give a place and a value, such as (rows[i], j), A[i, j]"
        ) from error
    scattered = Scattering(base.shape, sources, place if isinstance(place, tuple | list) else [place], name)
    return scattered.onto(lambda *index: base[index], base.dtype, as_value(given), add)


class Scattering:
    """Terms over the axes `sources`, each with its place in a tensor of `shape`."""

    def __init__(self, shape: Sequence[int], sources: Sequence[Value], place: Sequence[Operand], name: str) -> None:
        indices = list(map(as_value, place))
        if len(indices) != len(shape) or any(x.dtype.is_float or x.dtype is BOOL for x in indices):
            raise DefinitionError(f"a place in {name} must be {len(shape)} integers")
        self._shape, self._name = shape, name
        self._place = [
            x.expr if x.dtype is INDEX else clamped(x.expr, -1, as_extent(n)) for x, n in zip(indices, shape)
        ]
        axes = [x.expr for x in sources if isinstance(x.expr, Axis)]
        # An axis that is a whole dimension of the result stays one.
        self._kept = {x: self._place.index(x) for x in axes if (x, x.extent) in zip(self._place, shape)}
        self._kept = {x: dim for x, dim in self._kept.items() if shape[dim] == x.extent}
        self._others = [x for x in axes if x not in self._kept] or [Axis("t", reduces=True)]

    def onto(self, base: Callable[..., Value], dtype: DType, term: Value, add: bool) -> Tensor:
        def element(*index: Value) -> Value:
            return self._added(base(*index), index, term, dtype) if add else self._replaced(base(*index), index, term)

        if add and term.dtype.is_float and not dtype.is_float:
            raise DefinitionError(f"{self._name} adds floats to integers; cast them")
        term = term if add else cast(term, dtype)
        return compute(self._shape, element, self._name)

    def _at(self, index: Sequence[Value], expr: Expr) -> Expr:
        return substitute(expr, {axis: index[dim].expr for axis, dim in self._kept.items()})

    def _reduced(self, reduction: Callable[..., Value], index: Sequence[Value], term: Value, nothing: float) -> Value:
        scattered = (pair for dim, pair in enumerate(zip(index, self._place)) if dim not in self._kept.values())
        lands = all_of(op("eq", here.expr, self._at(index, there)) for here, there in scattered)
        return reduction(
            where(Value(lands), Value(self._at(index, term.expr)), nothing), list(map(Value, self._others))
        )

    def _added(self, old: Value, index: Sequence[Value], term: Value, dtype: DType) -> Value:
        wide = converted(term, arithmetic_dtype(term, old))
        return cast(old + self._reduced(reductions.sum, index, wide, 0), dtype)

    def _replaced(self, old: Value, index: Sequence[Value], term: Value) -> Value:
        extents = [as_extent(axis.extent) for axis in self._others]
        is_few = at_most(count := math.prod(extents), 2**31 - 1) or len(extents) == 1
        number = cast(Value(ravel(self._others, extents)), dtype := DType.INT32 if is_few else DType.INT64)
        last = self._reduced(reductions.max, index, number, dtype.limits[0])
        own: dict[Var, Expr] = dict(zip(self._others, unravel(clamped(last.expr, 0, count - 1), extents)))
        return where(last >= 0, Value(substitute(self._at(index, term.expr), own)), old)
