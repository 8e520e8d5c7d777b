"""Extents that are known only at run time.

An `Extent` passes for the integer that it is at the sample, so estimates and choices need not know of it. Whatever
decides a result must hold at every size, and these rules see to that:

| Use | Gives |
| --- | --- |
| `+`, `-`, `*`, `//`, `%` with integers | Another extent, or an `int` if that is the same at all sizes |
| `==`, `hash`, truth | What is certain: it equals only the same formula, and may always be other than zero |
| `<`, `>` | The order at the sample or, on a tie, at larger sizes. It is always more than 1, so it is never dropped |
| In an expression | Its formula |
| Floats, `int`, `range`, `math.gcd` | The value at the sample, which only a choice may rest on |
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from metasched.ir.affine import Affine
from metasched.ir.expr import Const, Expr, Formula, Op, Symbol, as_expr, op
from metasched.ir.printer import print_expr
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import canonical
from metasched.ir.symbols import ARITHMETIC, symbols_in

_FAR = 2**20


def _arithmetic(name: str, is_reflected: bool = False) -> Callable[["Extent", Any], Any]:
    def method(self: "Extent", other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        return _applied(name, other, self) if is_reflected else _applied(name, self, other)

    return method


def _order(compare: Callable[[Any, Any], bool]) -> Callable[["Extent", Any], bool]:
    def method(self: "Extent", other: Any) -> bool:
        if isinstance(other, Extent):
            return compare(self._rank, other._rank)
        return compare(2, 1) if other == 1 else compare(self._rank, (other, other))

    return method


class Extent(Formula):
    """Make one with `extent_of`."""

    _key: object
    _rank: tuple[int, int]  # its values at the sample, and far beyond

    def __new__(cls, form: Affine) -> "Extent":
        expr = form.expr()
        here, beyond = (evaluated(expr, {x: x.sample * scale for x in symbols_in([expr])}) for scale in (1, _FAR))
        made = super().__new__(cls, here)
        made.expr, made._key, made._rank = expr, (frozenset(form.terms.items()), form.constant), (here, beyond)
        return made

    @staticmethod
    def of(symbol: Symbol) -> "Extent":
        return Extent(Affine({symbol: 1}))

    def __repr__(self) -> str:
        return print_expr(self.expr)

    def __reduce__(self) -> tuple[Callable[[Expr], int], tuple[Expr]]:
        return extent_of, (self.expr,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Extent) and self._key == other._key

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._key)

    def __bool__(self) -> bool:
        return True

    def __neg__(self) -> int:
        return self * -1  # type: ignore[no-any-return]

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", True)
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv"), _arithmetic("floordiv", True)
    __mod__, __rmod__ = _arithmetic("mod"), _arithmetic("mod", True)
    __lt__, __le__, __gt__, __ge__ = map(_order, (operator.lt, operator.le, operator.gt, operator.ge))


def extent_of(expr: Expr) -> int:
    """The value of an expression of symbols and constants."""
    if isinstance(expr, Const):
        return int(expr.value)
    form = canonical(expr, Ranges())
    return Extent(form) if form.terms else form.constant


@lru_cache(maxsize=1 << 14)
def _applied(name: str, left: int, right: int) -> int:
    return extent_of(op(name, left, right))


def is_fixed(*extents: int) -> bool:
    return not any(isinstance(extent, Extent) for extent in extents)


def at_most(extent: int, limit: float) -> bool:
    """Whether it is so at every size."""
    return extent <= limit if is_fixed(extent) else limit == math.inf


def ceil_div(extent: int, step: int) -> int:
    return (extent + step - 1) // step


def smaller(left: int, right: int) -> int:
    """`min`, at every size."""
    return _applied("min", left, right)


def larger(left: int, right: int) -> int:
    return _applied("max", left, right)


def common_divisor(*extents: int) -> int:
    """`math.gcd`, at every size."""
    forms = [canonical(as_expr(extent), Ranges()) for extent in extents]
    return math.gcd(*(number for form in forms for number in (form.constant, *form.terms.values())))


def evaluated(expr: Expr, values: Mapping[Symbol, Any]) -> Any:
    """The values may be anything that does integer arithmetic."""
    if isinstance(expr, Symbol | Const):
        return values[expr] if isinstance(expr, Symbol) else int(expr.value)
    assert isinstance(expr, Op)
    args = [evaluated(arg, values) for arg in expr.args]
    if expr.name in ("min", "max") and not is_fixed(*args):  # Python's would choose by the sample
        return _applied(expr.name, *args)
    is_undefined = expr.name in ("floordiv", "mod") and type(args[1]) is int and not args[1]
    return 0 if is_undefined else ARITHMETIC[expr.name](*args)


def shape_at(extents: Iterable[int], values: Mapping[Symbol, Any]) -> tuple[Any, ...]:
    return tuple(evaluated(extent.expr, values) if isinstance(extent, Extent) else extent for extent in extents)
