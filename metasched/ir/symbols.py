"""Products of sizes that are known only at run time, in a form that lets equal ones be recognised and divided."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from metasched.ir.affine import NOTHING, Affine, affine, atom
from metasched.ir.dtype import INDEX
from metasched.ir.expr import Const, Expr, Op, Symbol, flattened, rewrite, walk

ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv", "mod")},
    "min": min,
    "max": max,
}


def is_uniform(expr: Expr) -> bool:
    """Whether it is arithmetic on symbols and constants alone, and so has one value in a whole call."""
    if isinstance(expr, Op):
        return expr.name in ARITHMETIC and expr.dtype is INDEX and all(map(is_uniform, expr.args))
    return isinstance(expr, Symbol | Const) and expr.dtype is INDEX


def symbols_in(exprs: Iterable[Expr]) -> list[Symbol]:
    """The distinct ones, in order of appearance."""
    return list(dict.fromkeys(node for expr in exprs for node in walk(expr) if isinstance(node, Symbol)))


def at_samples(expr: Expr) -> Expr:
    """For estimates. What holds there need not hold at other sizes."""
    return rewrite(expr, lambda node: Const(node.sample) if isinstance(node, Symbol) else None)


class Product(NamedTuple):
    """A constant times uniform factors, in a fixed order. A sum among them is not multiplied out."""

    scale: int
    factors: tuple[Expr, ...] = ()

    @staticmethod
    def of(form: Affine) -> "Product":
        """`form` is uniform."""
        if not form.terms:
            return Product(form.constant)
        if len(form.terms) == 1 and not form.constant:
            ((term, scale),) = form.terms.items()
            return Product(scale, _sorted(flattened(term, "mul")))
        scale, ordered = math.gcd(form.constant, *form.terms.values()), _sorted(form.terms)
        return Product(scale, (Affine({x: form.terms[x] // scale for x in ordered}, form.constant // scale).expr(),))

    def times(self, form: Affine) -> Affine:
        if all(map(is_uniform, form.terms)):
            other = Product.of(form)
            return _joined([], [*self.factors, *other.factors]).times(self.scale * other.scale)
        result = _joined([], self.factors).times(form.constant)
        for term, scale in form.terms.items():
            varying, own = split_term(term)
            result = result.plus(_joined(varying, [*own.factors, *self.factors]), scale)
        return result.times(self.scale)

    def over(self, divisor: "Product") -> "Product | None":
        """None unless that divides it at all sizes."""
        rest = list(self.factors)
        for factor in divisor.factors:
            if factor not in rest:
                return None
            rest.remove(factor)
        return None if self.scale % divisor.scale else Product(self.scale // divisor.scale, tuple(rest))

    @property
    def form(self) -> Affine:
        return self.times(Affine({}, 1))


def split_term(term: Expr) -> tuple[list[Expr], Product]:
    """The factors of an atom that vary within a call, and the product of the others."""
    factors = flattened(term, "mul")
    return [x for x in factors if not is_uniform(x)], Product(1, _sorted(filter(is_uniform, factors)))


def _sorted(factors: Iterable[Expr]) -> tuple[Expr, ...]:
    listed = tuple(factors)
    return tuple(sorted(listed, key=repr)) if len(listed) > 1 else listed


def _joined(varying: Sequence[Expr], uniform: Sequence[Expr]) -> Affine:
    factors = [*varying, *_sorted(uniform)]
    if len(factors) > 1:
        return atom(reduce(Expr.__mul__, factors))
    return affine(factors[0]) if factors else NOTHING._replace(constant=1)
