"""Takes a mean relative to a pivot, where the mean is subtracted from the very values that it averages.

The mean of equal values is not quite that value once it is rounded, and a layer norm blows the difference up to ±1.
As `pivot + sum(x - pivot) / n` it is exact. The pivot is whichever of the first and the last value is nearer to zero,
so that one outlier cannot spoil the sum.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from metasched.compute.definition import Definition
from metasched.ir.dtype import FLOAT32, INDEX
from metasched.ir.expr import (
    ZERO,
    Access,
    Buffer,
    Expr,
    Op,
    Var,
    as_expr,
    constant,
    op,
    rewrite,
    substitute,
    uncast,
    walk,
)
from metasched.ir.extent import Extent, extent_of
from metasched.ir.symbols import is_uniform


def with_pivots(stages: Sequence[Definition], outputs: Collection[Buffer]) -> tuple[Definition, ...]:
    """The same stages in the same order, since traces know a stage by its place."""
    result = tuple(stages)
    for position, stage in enumerate(stages):
        is_sum = stage.reducer and stage.reducer.name == "sum" and stage.buffer.dtype is FLOAT32
        if is_sum and stage.buffer not in outputs and _centres(result[position], result):
            result = _shifted(result[position], result)
    return result


def _centres(total: Definition, stages: Sequence[Definition]) -> bool:
    """Whether the sum is read only as a mean, and some stage subtracts that from one of its terms."""
    nodes = [node for stage in stages for node in walk(stage.body)]
    reads = sum(isinstance(node, Access) and node.buffer is total.buffer for node in nodes)
    if reads != sum(_is_mean(node, total) for node in nodes):
        return False
    means = {stage.buffer for stage in stages if not stage.reducer and _is_mean(uncast(stage.body), total)}
    for term, subtracted in _differences(nodes):
        is_mean = _is_mean(subtracted, total) or (isinstance(subtracted, Access) and subtracted.buffer in means)
        if is_mean and _is_alike(term, total.body):
            return True
    return False


def _differences(nodes: Sequence[Expr]) -> Iterator[tuple[Expr, Expr]]:
    for node in nodes:
        if isinstance(node, Op) and node.name == "sub":
            yield node.args[0], uncast(node.args[1])


def _is_mean(expr: Expr, total: Definition) -> bool:
    match expr:
        case Op("div", (Access(buffer), count)) if buffer is total.buffer:
            terms = math.prod(axis.extent for axis in total.reduce_axes)
            if isinstance(terms, Extent):
                return (size := uncast(count)).dtype is INDEX and is_uniform(size) and extent_of(size) == terms
            return count == constant(terms, FLOAT32)
    return False


def _is_alike(left: Expr, right: Expr) -> bool:
    """Whether they do the same with the same tensors, at whatever indices."""
    match left, right:
        case Access(), Access():
            return left.buffer is right.buffer
        case Op(), Op():
            return left.name == right.name and all(map(_is_alike, left.args, right.args))
    return left == right or (isinstance(left, Var) and isinstance(right, Var))


def _shifted(total: Definition, stages: Sequence[Definition]) -> tuple[Definition, ...]:
    first = substitute(total.body, dict.fromkeys(total.reduce_axes, ZERO))
    last = substitute(total.body, {axis: as_expr(axis.extent - 1) for axis in total.reduce_axes})
    pivot = op("pivot", first, last)

    def restored(node: Expr) -> Expr | None:
        if not _is_mean(node, total):
            return None
        return substitute(pivot, dict(zip(total.spatial_axes, node.children[0].children))) + node

    def changed(stage: Definition) -> Definition:
        if stage is total:
            return replace(stage, body=stage.body - pivot)
        return replace(stage, body=rewrite(stage.body, restored)) if total.buffer in stage.reads else stage

    return tuple(map(changed, stages))
