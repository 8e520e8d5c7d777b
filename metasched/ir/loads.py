"""Indices and bounds that are loaded from memory. A clamp gives each a range, so no data can lead outside an array."""

import math
from collections.abc import Iterator

from metasched.ir.affine import affine
from metasched.ir.dtype import INDEX, DType
from metasched.ir.expr import Access, Const, Expr, Op, Var, accesses, as_expr, cast, map_children, op, uncast, variables
from metasched.ir.extent import extent_of, is_fixed
from metasched.ir.ranges import Ranges
from metasched.ir.symbols import at_samples, is_uniform

_MOST_NARROW = 2**31 - 1


def clamped(value: Expr, least: int, most: int) -> Expr:
    """An integer as an index. The data is clamped before it is cast, so that a kernel's indices can stay narrow."""
    if value.dtype is INDEX:
        return op("min", op("max", value, least), most)
    wide = cast(value, DType.INT64 if value.dtype is DType.INT64 or most > _MOST_NARROW else DType.INT32)
    top = most if is_fixed(most) else _MOST_NARROW
    index = cast(op("min", op("max", wide, Const(least, wide.dtype)), Const(top, wide.dtype)), INDEX)
    return index if is_fixed(most) else op("min", index, as_expr(most))


def within_bounds(expr: Expr) -> Expr:
    """For loads that leave their conditions, and may then point anywhere. Their values are not used in that case."""
    expr = map_children(expr, within_bounds)
    if not isinstance(expr, Access):
        return expr
    return expr.buffer.at(*(op("max", op("min", x, size - 1), 0) for x, size in zip(expr.indices, expr.buffer.shape)))


def loaded_indices(expr: Expr) -> Iterator[Expr]:
    """Its largest parts that are each an index from one load, with whatever clamps it. Inner ones follow."""
    if is_loaded := _is_loaded(expr):
        yield expr
    for child in accesses(expr)[0].indices if is_loaded else expr.children:
        yield from loaded_indices(child)


def _is_loaded(expr: Expr) -> bool:
    def sources(node: Expr) -> set[Expr]:
        if isinstance(node, Access | Var):
            return {node}
        return {each for child in node.children for each in sources(child)}

    if expr.dtype is not INDEX or not isinstance(expr, Op) or expr.name not in ("min", "max", "cast"):
        return False
    return [isinstance(each, Access) for each in sources(expr)] == [True]


def most_of(count: Expr) -> int:
    """The extent that a loop's count is, or never exceeds if it comes from memory."""
    return extent_of(count if is_uniform(count) else Ranges().highest(affine(count)).expr())


def typical(expr: Expr) -> Expr:
    """For estimates: at the samples of dynamic sizes, and with each loaded index in the middle of its range."""

    def visit(node: Expr) -> Expr:
        if _is_loaded(node):
            return Const(sum(Ranges().of(node)) // 2)
        return Op(node.name, tuple(map(visit, node.args)), node.dtype) if isinstance(node, Op) else node

    return visit(at_samples(expr))


def on_indices(test: Expr, ranges: Ranges | None = None) -> Expr | None:
    """A comparison as one of indices, if it is one or compares an index with a loaded integer.

    That is clamped to just beyond the values of the index, which changes no answer.
    """
    if not (isinstance(test, Op) and test.name in ("lt", "le", "eq", "ne")) or test.args[0].dtype.is_float:
        return None
    if test.args[0].dtype is INDEX:
        return test
    sides = [uncast(side) if side.dtype is DType.INT64 else side for side in test.args]
    loads, indices = [x for x in sides if isinstance(x, Access)], [x for x in sides if x.dtype is INDEX]
    if not (loads and indices) or loads[0].dtype.is_float:
        return None
    low, high = (ranges or Ranges()).of(indices[0])
    bound = clamped(loads[0], max(low - 1, -_MOST_NARROW), min(high + 1, _MOST_NARROW))
    is_near = not ranges or -_MOST_NARROW < low <= high < _MOST_NARROW
    return op(test.name, *(bound if side is loads[0] else side for side in sides)) if is_near else None


def constant_run(expr: Expr, var: Var) -> int:
    """n, if it has one value in each aligned run of n values of the variable. 0 if it has one value in all."""
    if var not in variables(expr):
        return 0
    match expr:
        case Op("floordiv", (inner, Const(by))) if by > 0:
            return _run_of_sum(inner, var, int(by))
        case Op("lt" | "le" as name, (left, right)) if left.dtype is INDEX:
            gap = left - right + int(name == "lt")  # the test is that this is at most 0
            return _run_of_sum(gap - 1 if affine(gap).terms.get(var, 0) > 0 else Const(0) - gap, var, 0)
    return 1 if expr is var else math.gcd(*(constant_run(child, var) for child in expr.children))


def _run_of_sum(total: Expr, var: Var, period: int) -> int:
    """For a function of it that changes only where it passes a multiple of the period, or 0."""
    form = affine(total)
    others = {term: scale for term, scale in form.terms.items() if term is not var}
    runs = [constant_run(term, var) for term in others]
    if var not in form.terms:
        return math.gcd(*runs)
    return math.gcd(period, form.constant, *others.values(), *runs) if form.terms[var] == 1 else 1


def surely_read(expr: Expr) -> list[Access]:
    """What it loads whichever way its conditions go."""
    if isinstance(expr, Op) and expr.name != "address":
        taken = expr.args[:1] if expr.name in ("select", "and", "or") else expr.args
        return [access for arg in taken for access in surely_read(arg)]
    return [expr] if isinstance(expr, Access) else []
