"""How the terms of a sum separate into factors, which lets it start before another reduction is finished."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from metasched.compute.definition import Axis, Definition
from metasched.errors import Mismatch
from metasched.ir.dtype import FLOAT32, LARGEST_FLOAT, DType
from metasched.ir.expr import (
    Access,
    Buffer,
    Const,
    Expr,
    Op,
    Var,
    accesses,
    cast,
    constant,
    is_zero,
    op,
    rewrite,
    substitute,
    uncast,
    variables,
    walk,
    zero,
)
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import simplify

_MOST_NODES = 4000
LOWEST = Const(-LARGEST_FLOAT[FLOAT32], FLOAT32)  # stands in for a maximum that is still -∞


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
            case Op("select", (test, nothing, rest)) if is_constant(test) and is_zero(nothing):
                outer.append(("select", test))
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
        for name, factor in reversed(outer):
            value = op(name, factor, zero(FLOAT32), value) if name == "select" else op(name, value, factor)
        return value

    if total.reducer_name != "sum" or total.buffer.dtype is not FLOAT32:
        raise Mismatch(f"{total.buffer.name} is no sum of floats")
    inner = without_constants(total.body)
    if not outer:
        raise Mismatch(f"the terms of {total.buffer.name} have no common factor that can leave without a loss of range")
    return inner, applied


def distributed(total: Definition, stages: Sequence[Definition]) -> tuple[str, list[Expr]]:
    """For terms (a ± b) · v: which of the two it is, and a · v and b · v. Raises `Mismatch`.

    A cast of a ± b to half precision goes to each, if each is a weight but for factors that can leave the sum.
    """
    match total.body if total.reducer_name == "sum" else None:
        case Op("mul", (Op("cast", (Op("cast", (Op("add" | "sub" as name, parts),), half),)), other)) if half.is_half:
            bodies = [cast(cast(part, half), FLOAT32) * other for part in parts]
            for body in bodies:
                factored_out(replace(total, body=body), stages)
            return name, bodies
        case Op("mul", (Op("add" | "sub" as name, parts), other)) if other.dtype is FLOAT32:
            return name, [part * other for part in parts]
    raise Mismatch(f"the first factor of {total.buffer.name} is no sum or difference")


def has_rounded_factor(total: Definition, stages: Sequence[Definition]) -> bool:
    """Whether its terms have a cast to half precision that a factor might be moved across. Raises `Mismatch`."""

    def is_rounded(node: Expr) -> bool:
        if not isinstance(node, Op) or node.name not in ("cast", "mul", "div", "select", "add", "sub"):
            return False
        return (node.name == "cast" and node.dtype.is_half) or any(map(is_rounded, node.args))

    return is_rounded(written_out(total.body, stages))


def without_scale(expr: Expr) -> tuple[Expr, float]:
    """x and c, where the expression is c · x for a finite c > 0. Masks of 0 and -∞ are the same at any scale."""
    match expr:
        case Op("mul", (Const(by), inner) | (inner, Const(by))) if 0 < by < math.inf:
            rest, scale = without_scale(inner)
            return rest, scale * by
        case Op("div", (inner, Const(by))) if 0 < by < math.inf:
            rest, scale = without_scale(inner)
            return rest, scale / by
        case Op("select" | "add" as name, args) if len(free := [x for x in args[-2:] if not _is_mask(x)]) == 1:
            rest, scale = without_scale(free[0])
            return op(name, *(rest if arg is free[0] else arg for arg in args)), scale
    return expr, 1


def _is_mask(expr: Expr) -> bool:
    if isinstance(expr, Op) and expr.name in ("select", "cast"):
        return all(map(_is_mask, expr.args[-2:]))
    return isinstance(expr, Const) and expr.value in (0, -math.inf)


def with_common_scale(node: Expr) -> Expr | None:
    """c · (x - y) for c · x - c · y."""
    if not (isinstance(node, Op) and node.name == "sub" and node.dtype is FLOAT32):
        return None
    (left, scale), (right, other) = map(without_scale, node.args)
    factor = constant(scale, FLOAT32)
    return (left - right) * factor if scale != 1 and factor == constant(other, FLOAT32) else None


def exponent_of(node: Expr, maximum: Access) -> tuple[Expr, float] | None:
    """x and c, if it is exp(c · (x - maximum))."""
    match without_scale(node.args[0]) if isinstance(node, Op) and node.name == "exp" else None:
        case Op("sub", (term, most)), scale if most == maximum and maximum not in accesses(term):
            return term, scale
    return None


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
    def __init__(self, total: Definition, stages: Sequence[Definition], ranges: Ranges | None = None) -> None:
        self._total, self._stages, self._ranges = total, stages, ranges or total.ranges
        self.maxima = {stage.buffer: stage for stage in stages if stage.reducer_name == "max" and _is_plain(stage)}

    def expanded(self, expr: Expr) -> Expr:
        return simplify(written_out(expr, self._stages), self._ranges)

    def _where(self, condition: Expr) -> "_Terms":
        return _Terms(self._total, self._stages, self._ranges.assuming(condition))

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
                return self._where(other).rate(inner, maximum)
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
