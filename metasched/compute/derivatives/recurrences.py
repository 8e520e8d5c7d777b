"""The gradient of a scan's terms is a scan from the other end. A user's reducer is differentiated as a scan."""

import math
from collections.abc import Sequence
from itertools import product

from metasched.compute.definition import Axis, Definition
from metasched.compute.derivatives.fields import Field, new_stage
from metasched.compute.derivatives.slopes import NOUGHT, ONE, guarded, slopes, times, total
from metasched.compute.size import as_extent
from metasched.ir.dtype import FLOAT32
from metasched.ir.expr import Expr, Var, op, ravel, substitute, unravel
from metasched.ir.reducer import Reducer, sums_reducer

Matrix = list[list[Expr]]


def through_reduction(stage: Definition, gradients: Sequence[Expr]) -> list[Expr]:
    """The gradients of its terms from those of its results, all over its own axes. It is the end of a scan."""
    assert stage.reducer
    extents = [as_extent(axis.extent) for axis in stage.reduce_axes]
    axes = [*stage.spatial_axes, place := Axis("place", extent=math.prod(extents))]
    terms = [substitute(x, dict(zip(stage.reduce_axes, unravel(place, extents)))) for x in stage.values]
    running = _scan("running", axes, place, terms, stage.reducer)
    at_end = [Field(axes, guarded([op("eq", place, place.extent - 1)], each)) for each in gradients]
    own = through_scan(running, [each.at(*running.spatial_axes) for each in at_end])
    return [Field(running.spatial_axes, x).at(*stage.spatial_axes, ravel(stage.reduce_axes, extents)) for x in own]


def through_scan(stage: Definition, gradients: Sequence[Expr]) -> list[Expr]:
    """The gradients of its terms from those of its results, all over its spatial axes."""
    assert stage.scan and stage.reducer
    (axis, terms), axes, reducer = stage.scan, stage.spatial_axes, stage.reducer
    last = as_extent(axis.extent) - 1

    def moved(expr: Expr, to: Expr) -> Expr:
        return substitute(expr, {axis: to})

    def from_the_end(values: Sequence[Expr], by: Reducer) -> list[Expr]:
        mirror = op("sub", last, axis)
        totals = _scan("carried", axes, axis, [moved(value, mirror) for value in values], by)
        return [moved(each.at(*axes), mirror) for each in totals.buffers]

    if reducer.is_sums:
        return from_the_end(gradients, sums_reducer([FLOAT32] * len(gradients)))
    before = [moved(result.at(*axes), axis - 1) for result in stage.buffers]
    by_left, by_right = (_transposed_slopes(reducer, side, [*before, *terms]) for side in (reducer.left, reducer.right))
    steps = [guarded([op("lt", axis, last)], moved(slope, axis + 1)) for row in by_left for slope in row]
    totals = from_the_end([*steps, *gradients], _linear_recurrence(len(terms)))[len(steps) :]
    return [op("select", op("le", 1, axis), _dot(row, totals), first) for row, first in zip(by_right, totals)]


def _scan(name: str, axes: Sequence[Axis], axis: Axis, terms: Sequence[Expr], reducer: Reducer) -> Definition:
    along = Axis("r", extent=axis.extent, reduces=True)
    values = [
        op("select", op("le", along, axis), substitute(x, {axis: along}), y) for x, y in zip(terms, reducer.identity)
    ]
    return new_stage([name] * len(values), [*axes, along], values, reducer)[0].definition


def _transposed_slopes(reducer: Reducer, side: Sequence[Var], arguments: Sequence[Expr]) -> Matrix:
    """A row for each argument of that side, and a column for each result."""

    def slope(result: Expr, by: Var) -> Expr:
        found = total(guarded(use.guards, x) for use, x in slopes(result, lambda x: x is by).items())
        return substitute(found, dict(zip((*reducer.left, *reducer.right), arguments)))

    return [[slope(result, argument) for result in reducer.results] for argument in side]


def _dot(left: Sequence[Expr], right: Sequence[Expr]) -> Expr:
    return total(times(a, b) for a, b in zip(left, right) if a != NOUGHT)


def _linear_recurrence(size: int) -> Reducer:
    """Composes steps x ↦ M·x + v. It has the elements of M, and then those of v."""
    left, right = (tuple(Var(f"{side}{n}", FLOAT32) for n in range(size * size + size)) for side in "ab")
    rows, columns = [right[n * size :][:size] for n in range(size)], [left[n:-size:size] for n in range(size)]
    matrix = [_dot(row, column) for row, column in product(rows, columns)]
    vector = [_dot(row, left[-size:]) + own for row, own in zip(rows, right[-size:])]
    identity = [ONE if row == column else NOUGHT for row, column in product(range(size), repeat=2)]
    return Reducer(left, right, (*matrix, *vector), (*identity, *[NOUGHT] * size))
