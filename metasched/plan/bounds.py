"""Turns a mask into the bounds of its loop, and tells the steps in which it hides nothing."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from metasched.compute.definition import Axis
from metasched.ir.affine import Affine, affine
from metasched.ir.dtype import INDEX
from metasched.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Const,
    Expr,
    Op,
    Var,
    accesses,
    all_of,
    as_expr,
    op,
    substitute,
    variables,
)
from metasched.ir.symbols import is_uniform
from metasched.plan.counters import Counters, axis_value
from metasched.stages.masks import Mask
from metasched.stages.tiles import spans

_FAR = 2**60  # nothing is known of an index that may be larger
_Ends = tuple[Expr, Expr]  # the least value and the greatest


class Bounds(NamedTuple):
    """The first step that counts, and the last. There is always one, which gives a wholly masked row its result."""

    first: Expr
    last: Expr


def bounds_of(masks: Iterable[tuple[Mask, Counters]]) -> Bounds:
    """Each comes with its digits of the loops around theirs. Any one of them can make a step add nothing."""
    first: Expr = ZERO
    last: Expr = Const(_FAR)
    for mask, counters in masks:
        (axis, steps, stride), tile = mask.step, _Tile(mask, counters)
        low, high = tile.reach(_comparisons(mask.condition), axis)
        first = op("max", first, op("min", low // stride, steps - 1))
        last = op("min", op("min", high // stride, steps - 1), last)
    return Bounds(first, op("max", last, first))


def hides_nothing(mask: Mask, counters: Counters) -> Expr:
    """A condition under which all elements of a step's tile count. `counters` has the mask's own digit too."""
    tile = _Tile(mask, counters)
    are_inside = (op("lt", tile.ends_of(axis)[1], axis.extent) for axis in mask.padded)
    return all_of([tile.surely(_comparisons(mask.condition)), *are_inside])


def _comparisons(condition: Expr, holds: bool = True) -> Expr:
    """The same with no `not`, and with each comparison of indices as `x <= 0`."""
    match condition:
        case Const(value):
            return TRUE if value == holds else FALSE
        case Op("not", (inner,)):
            return _comparisons(inner, not holds)
        case Op("and" | "or" as name, parts):
            return op(name if holds else {"and": "or", "or": "and"}[name], *(_comparisons(x, holds) for x in parts))
        case Op("eq" | "ne" as name, (a, b)) if a.dtype is INDEX:
            return _comparisons(op("and", op("le", a, b), op("le", b, a)), holds == (name == "eq"))
        case Op("lt" | "le" as name, (a, b)) if a.dtype is INDEX:
            gap = a - b + int(name == "lt")
            return _at_most_zero(affine(gap if holds else Const(1) - gap))
    return condition if holds else op("not", condition)


def _at_most_zero(gap: Affine) -> Expr:
    """With a comparison for each side of a minimum, a maximum or an absolute value."""
    for term, scale in gap.terms.items():
        if isinstance(term, Op) and term.name in ("min", "max", "abs"):
            sides = (term.args[0], term.args[0] * -1) if term.name == "abs" else term.args
            gaps = (gap.plus(Affine({term: 1}), -scale).plus(affine(side), scale) for side in sides)
            return op("or" if (term.name == "min") == (scale > 0) else "and", *map(_at_most_zero, gaps))
    return op("le", gap.expr(), 0)


class _Tile:
    """The values that a member's axes take in one tile."""

    def __init__(self, mask: Mask, counters: Counters) -> None:
        inner, definition = mask.tile, mask.definition
        outer, reach = [digit for digit in counters if digit not in inner], spans(inner)
        corners = {axis: axis_value(axis, outer, counters) for axis in definition.axes}
        self._ends: Mapping[Expr, _Ends] = {axis: (low, low + reach.get(axis, 0)) for axis, low in corners.items()}
        self._ranges = definition.ranges
        # A load is a bound if the whole tile has the same, and if no padding leads it outside its tensor.
        self._moving = {axis for axis in definition.axes if reach.get(axis) and axis.extent > 1}
        self._corners: dict[Var, Expr] = {axis: op("min", low, axis.extent - 1) for axis, low in corners.items()}

    def ends_of(self, term: Expr) -> _Ends:
        match term:
            case _ if is_uniform(term):
                return term, term
            case Var():
                return self._ends[term]
            case Op("floordiv", (inner, Const(by))) if by > 0:
                low, high = self._ends_of_sum(affine(inner))
                return low // int(by), high // int(by)
            case _ if accesses(term) and self._moving.isdisjoint(variables(term)):
                return (bound := substitute(term, self._corners)), bound
        least, greatest = self._ranges.of(term)
        return Const(least), Const(greatest)

    def _ends_of_sum(self, form: Affine) -> _Ends:
        low: Expr = Const(form.constant)
        high = low
        for term, scale in form.terms.items():
            least, greatest = self.ends_of(term)[:: 1 if scale > 0 else -1]
            low, high = low + least * scale, high + greatest * scale
        return low, high

    def surely(self, condition: Expr) -> Expr:
        match condition:
            case Op("and" | "or" as name, parts):
                return op(name, *map(self.surely, parts))
            case Op("le", (gap, Const(0))) if self._is_known(gap):
                return op("le", self._ends_of_sum(affine(gap))[1], 0)
        return condition if isinstance(condition, Const) else FALSE

    def reach(self, condition: Expr, axis: Axis) -> _Ends:
        """Outside these values of the axis, the condition fails in the whole tile."""
        low, high = ZERO, as_expr(axis.extent - 1)
        match condition:
            case Op("and" | "or" as name, parts):
                lows, highs = zip(*(self.reach(part, axis) for part in parts))
                return op("max" if name == "and" else "min", *lows), op("min" if name == "and" else "max", *highs)
            case Op("le", (gap, Const(0))) if self._is_known(gap):
                form = affine(gap)
                moving = {term: scale for term, scale in form.terms.items() if axis in variables(term)}
                if len(moving) == 1 and (unit := _divisor(next(iter(moving)), axis)):
                    rest, (scale,) = self._ends_of_sum(form.plus(Affine(moving), -1))[0], moving.values()
                    room = (ZERO - rest) // abs(scale)  # for the term, or for its negation
                    return (low, room * unit + (unit - 1)) if scale > 0 else (ZERO - room * unit, high)
        return low, high

    def _is_known(self, gap: Expr) -> bool:
        return gap.dtype is INDEX and max(map(abs, self._ranges.of(gap))) < _FAR


def _divisor(term: Expr, axis: Axis) -> int:
    """n, if the term is the axis divided by n; otherwise 0."""
    match term:
        case Op("floordiv", (inner, Const(by))) if inner is axis and by > 0:
            return int(by)
    return int(term is axis)
