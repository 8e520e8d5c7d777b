"""Cuts a product's results into classes, within each of which a quotient or a remainder of an axis is constant.

A grouped or a transposed convolution is then a few plain matrix products, which the reference hands to BLAS.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from metasched.compute.definition import Axis, Definition
from metasched.ir.dtype import INDEX, DType
from metasched.ir.evaluate import Points, evaluate
from metasched.ir.expr import Buffer, Const, Expr, Op, Var, cast, rewrite, substitute, variables, walk

Spans = Mapping[Axis, range]
_LEAST_CLASS = 4  # smaller ones would take longer to go through than they save


def classes_of(factors: Sequence[Expr], spans: Spans) -> tuple[Axis, list[slice]] | None:
    """An axis that both factors have, and the parts into which one division cuts its span."""
    shared = set.intersection(*(set(variables(factor)) for factor in factors))
    for axis, values in filter(None, (_division(node, spans) for factor in factors for node in walk(factor))):
        if axis in shared and len(distinct := np.unique(values)) * _LEAST_CLASS <= len(values):
            members = [np.flatnonzero(values == value) for value in distinct]
            parts = [slice(x[0], x[-1] + 1, x[1] - x[0] if len(x) > 1 else 1) for x in members]
            if all(np.array_equal(np.arange(len(values))[part], x) for part, x in zip(parts, members)):
                return axis, parts
    return None


def within_class(factor: Expr, spans: Spans) -> Expr:
    """With constants for the divisions that give just one value."""

    def settled(node: Expr) -> Expr | None:
        found = _division(node, spans)
        return Const(int(found[1][0])) if found and np.ptp(found[1]) == 0 else None

    return rewrite(factor, settled)


def for_members(stage: Definition, key: Expr, value: int, count: int) -> tuple[Definition, dict[Var, Buffer]]:
    """The stage for so many rows that have one value of its key, and the tables that list them along each axis."""
    member, tables = Axis("member", extent=count), {x: Buffer(x.name, (count,), DType.INT64) for x in variables(key)}
    body = rewrite(stage.body, lambda node: Const(value) if node == key else None)
    body = substitute(body, {axis: cast(table.at(member), INDEX) for axis, table in tables.items()})
    return replace(stage, axes=(member, *(axis for axis in stage.axes if axis not in tables)), body=body), tables


def _division(node: Expr, spans: Spans) -> tuple[Axis, Points] | None:
    """If it divides what depends on one spatial axis alone: that axis, and its results."""
    match node, variables(node) if isinstance(node, Op) and node.name in ("floordiv", "mod") else ():
        case Op(args=(_, Const(size))), [Axis(reduces=False) as axis] if size > 0:
            values = evaluate(node, {axis: np.array(spans[axis])})
            return None if values is None else (axis, values)
    return None
