"""How the terms of a sum separate into factors, which lets it start before another reduction is finished."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from metasched.compute.definition import Axis, Definition
from metasched.errors import Mismatch
from metasched.ir.dtype import FLOAT32, DType
from metasched.ir.expr import (
    Access,
    Buffer,
    Const,
    Expr,
    Op,
    Var,
    accesses,
    cast,
    is_zero,
    op,
    rewrite,
    substitute,
    uncast,
    variables,
    walk,
)
from metasched.ir.simplify import simplify

_MOST_NODES = 4000
LOWEST = Const(float(np.finfo(np.float32).min), FLOAT32)  # stands in for a maximum that is still -∞


class Rescaling(NamedTuple):
    """Each term of a sum is G(x) · exp(-rate · maximum), and exp(x - maximum) in it is at most 1."""

    maximum: Access
    rate: float
    reads: frozenset[Buffer]  # what G needs

    def factor(self, old_less_new: Expr) -> Expr:
        """What takes a sum from one value of the maximum to another."""
        return op("exp", old_less_new if self.rate == 1 else old_less_new * Const(self.rate, FLOAT32))


@lru_cache(maxsize=256)
def rescaling(total: Definition, stages: tuple[Definition, ...]) -> Rescaling:
    """Against the one maximum among `stages` that its terms read, perhaps through others. Raises `Mismatch`."""
    name, terms = total.buffer.name, _Terms(total, stages)
    if total.reducer_name != "sum" or total.buffer.dtype is not FLOAT32:
        raise Mismatch(f"{name} is no sum of floats")
    body = terms.expanded(total.body)
    maxima = [read for read in accesses(body) if read.buffer in terms.maxima]
    if len(maxima) != 1:
        raise Mismatch(f"the terms of {name} must read one element of one maximum")
    if (rate := terms.rate(body, maxima[0])) is None:
        raise Mismatch(f"the terms of {name} may use their maximum only in a factor exp(x - max(x))")
    return Rescaling(maxima[0], rate, frozenset(read.buffer for read in accesses(body)) - {maxima[0].buffer})


def factored_out(total: Definition, stages: Sequence[Definition]) -> tuple[Expr, Callable[[Expr], Expr]]:
    """The terms without their factors that are the same in all, and what applies those to the sum."""
    terms, outer = _Terms(total, stages), list[tuple[str, Expr]]()

    def is_constant(node: Expr) -> bool:
        return set(total.reduce_axes).isdisjoint(variables(node))

    def without_constants(node: Expr) -> Expr:
        match node:
            case Op("mul", (factor, rest)) if is_constant(factor):
                outer.append(("mul", factor))
                return without_constants(rest)
            case Op("mul" | "div" as name, (rest, factor)) if is_constant(factor):
                outer.append((name, factor))
                return without_constants(rest)
            case Op("mul", factors):
                return op("mul", *map(without_constants, factors))
            case Op("cast", (Op("cast", (wide,), half),)) if half.is_half and wide.dtype is node.dtype is FLOAT32:
                before, rest = len(outer), without_constants(wide)
                if len(outer) > before and uncast(rest).dtype is half:
                    return rest
                if half is DType.BFLOAT16 or terms.is_weight(terms.expanded(rest)):
                    return cast(cast(rest, half), FLOAT32)
                del outer[before:]  # without them, it might leave the range of float16
        return node

    def applied(value: Expr) -> Expr:
        for name, factor in outer:
            value = op(name, value, factor)
        return value

    if total.reducer_name != "sum" or total.buffer.dtype is not FLOAT32:
        raise Mismatch(f"{total.buffer.name} is no sum of floats")
    inner = without_constants(total.body)
    if not outer:
        raise Mismatch(f"the terms of {total.buffer.name} have no common factor that can leave without a loss of range")
    return inner, applied


def written_out(expr: Expr, stages: Iterable[Definition]) -> Expr:
    """With what the elementwise ones among `stages` compute in the place of reads of them. Raises `Mismatch`."""
    elementwise = {stage.buffer: stage for stage in stages if not stage.reducer and _is_plain(stage)}

    def computed(node: Expr) -> Expr | None:
        stage = elementwise.get(node.buffer) if isinstance(node, Access) else None
        return stage.value_at(node) if stage else None

    while any(read.buffer in elementwise for read in accesses(expr)):
        expr = rewrite(expr, computed)
        if any(count > _MOST_NODES for count, _ in enumerate(walk(expr))):
            raise Mismatch("the expression is too long to write out")
    return expr


def _is_plain(stage: Definition) -> bool:
    return all(isinstance(index, Axis) for index in stage.indices)


class _Terms:
    def __init__(self, total: Definition, stages: Sequence[Definition]) -> None:
        self._total, self._stages = total, stages
        self.maxima = {stage.buffer: stage for stage in stages if stage.reducer_name == "max" and _is_plain(stage)}

    def expanded(self, expr: Expr) -> Expr:
        return simplify(written_out(expr, self._stages), self._total.ranges)

    def rate(self, node: Expr, maximum: Access) -> float | None:
        """None if the node does not separate, or might overflow with a maximum that is not yet final."""
        if maximum not in accesses(node):
            return 0
        match node:
            case Op("mul", factors):
                left, right = (self.rate(factor, maximum) for factor in factors)
                return None if left is None or right is None else left + right
            case Op("div", (inner, other)) if maximum not in accesses(other):
                return self.rate(inner, maximum)
            case Op("select", (other, inner, nothing)) if is_zero(nothing) and maximum not in accesses(other):
                return self.rate(inner, maximum)
            case Op("cast", (inner,), dtype) if dtype in (FLOAT32, DType.BFLOAT16):
                return self.rate(inner, maximum)
            case Op("cast", (inner,), DType.FLOAT16) if self.is_weight(inner):
                return self.rate(inner, maximum)
            case Op("exp", (exponent,)):
                return self._slope(exponent)
        return None

    def is_weight(self, node: Expr) -> bool:
        """Whether it is at most 1, and is 1 for some term. Half precision then loses only what does not count."""
        match node:
            case Op("cast", (inner,), dtype) if dtype.is_float:
                return self.is_weight(inner)
            case Op("exp", (exponent,)):
                return self._slope(exponent) is not None
        return False

    def _slope(self, exponent: Expr) -> float | None:
        """c, if it is c · (x - max(x)) with c > 0, and the maximum runs along the sum's own axes."""
        match exponent:
            case Op("mul", (Const(by), inner) | (inner, Const(by))) if by > 0:
                return (slope := self._slope(inner)) and slope * by
            case Op("div", (inner, Const(by))) if by > 0:
                return (slope := self._slope(inner)) and slope / by
            case Op("sub", (term, Access(buffer, indices))) if maximum := self.maxima.get(buffer):
                along = self._total.reduce_axes
                extents = [[axis.extent for axis in axes] for axes in (maximum.reduce_axes, along)]
                places = dict[Var, Expr](zip(variables(*maximum.indices), indices))
                places.update(zip(maximum.reduce_axes, along))
                is_own = extents[0] == extents[1] and set(along).isdisjoint(variables(*indices))
                return 1 if is_own and self.expanded(substitute(maximum.body, places)) == term else None
        return None
