"""The derivatives of one expression by the floats that it reads."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from metasched.errors import NoDerivative
from metasched.ir.dtype import FLOAT32
from metasched.ir.expr import Const, Expr, Op, cast, constant, is_zero, op, zero

ONE, MINUS_ONE, NOUGHT = Const(1.0, FLOAT32), Const(-1.0, FLOAT32), zero(FLOAT32)
_HALF = Const(0.5, FLOAT32)


class Use(NamedTuple):
    source: Expr  # a read, or an argument of a reducer
    guards: tuple[Expr, ...] = ()  # the conditions under which it counts, the outermost first


def slopes(expr: Expr, is_source: Callable[[Expr], bool]) -> dict[Use, Expr]:
    """Each is float32, and may be evaluated only under its guards, as the branch that it comes from is."""
    if not expr.dtype.is_float:
        return {}
    if is_source(expr):
        return {Use(expr): ONE}
    found: dict[Use, Expr] = {}
    for inner, guards, outer in _chain_rule(expr) if isinstance(expr, Op) else ():
        for (source, own), slope in slopes(inner, is_source).items():
            use = Use(source, (*guards, *own))
            found[use] = plus(found.get(use, NOUGHT), times(outer, slope))
    return found


def guarded(guards: Sequence[Expr], value: Expr) -> Expr:
    return reduce(lambda inner, test: op("select", test, inner, zero(value.dtype)), reversed(guards), value)


def plus(left: Expr, right: Expr) -> Expr:
    if is_zero(left) or is_zero(right):
        return right if is_zero(left) else left
    return left - right.args[0] if isinstance(right, Op) and right.name == "neg" else left + right


def total(terms: Iterable[Expr]) -> Expr:
    return reduce(plus, [NOUGHT, *terms])


def times(left: Expr, right: Expr) -> Expr:
    for factor, other in (left, right), (right, left):
        if factor in (ONE, MINUS_ONE):
            return other if factor == ONE else _negated(other)
    return left * right


def _negated(value: Expr) -> Expr:
    if isinstance(value, Const):
        return Const(-value.value, FLOAT32)
    return value.args[0] if isinstance(value, Op) and value.name == "neg" else op("neg", value)


def _chain_rule(node: Op) -> Iterator[tuple[Expr, tuple[Expr, ...], Expr]]:
    """Each part that it depends on, the condition for that, and its derivative by that part."""
    match node.name, node.args:
        case "select", (test, taken, other):
            yield from ((taken, (test,), ONE), (other, (op("not", test),), ONE))
        case "div", (top, Op("add", (Const(1), Op("exp", (power,))) | (Op("exp", (power,)), Const(1))) as bottom):
            # A sigmoid. By the plain rules, its slope would be 0 · ∞ once the exponential overflows.
            share = op("div", ONE, bottom)
            yield from ((top, (), share), (power, (), node * (share - ONE)))
        case _:
            yield from ((part, (), slope) for part, slope in zip(node.args, _partials(node)))


def _partials(node: Op) -> Sequence[Expr]:
    x, y = (cast(part, FLOAT32) for part in (node.args[0], node.args[-1]))
    match node.name:
        case "floor" | "ceil" | "round":
            return ()
        case "cast" | "add":
            return ONE, ONE
        case "neg" | "sub":
            return (MINUS_ONE,) if node.name == "neg" else (ONE, MINUS_ONE)
        case "mul":
            return y, x
        case "div":
            return op("div", ONE, y), _negated(op("div", node, y))
        case "max":
            return _share(y, x, node.args[1]), _share(x, y, node.args[0])
        case "min":
            return _share(x, y, node.args[1]), _share(y, x, node.args[0])
        case "pow":
            by_base = op("select", op("eq", y, NOUGHT), NOUGHT, y * op("pow", x, y - ONE))
            return by_base, op("select", op("eq", x, NOUGHT), NOUGHT, node * op("log", x))
        case name if name in _OF_FUNCTIONS:
            return (_OF_FUNCTIONS[name](x, node),)
    raise NoDerivative(f"the operation {node.name} has no derivative")


def _share(below: Expr, above: Expr, rival: Expr) -> Expr:
    """At a tie two values share the gradient. A constant takes it all, as the zero of a ReLU does."""
    at_tie = NOUGHT if isinstance(rival, Const) else op("select", op("eq", below, above), _HALF, NOUGHT)
    return op("select", op("lt", below, above), ONE, at_tie)


_OF_FUNCTIONS: dict[str, Callable[[Expr, Expr], Expr]] = {  # of the argument and the result
    "abs": lambda x, _: _share(NOUGHT, x, NOUGHT) - _share(x, NOUGHT, NOUGHT),
    "exp": lambda _, y: y,
    "log": lambda x, _: op("div", ONE, x),
    "sqrt": lambda _, y: op("div", _HALF, y),
    "tanh": lambda _, y: ONE - y * y,
    "erf": lambda x, _: op("exp", op("neg", x * x)) * constant(2 / math.sqrt(math.pi), FLOAT32),
    "sin": lambda x, _: op("cos", x),
    "cos": lambda x, _: op("neg", op("sin", x)),
}
