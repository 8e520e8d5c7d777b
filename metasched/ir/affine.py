"""Index expressions as sums of scaled atoms. An atom is a variable or anything else that is not linear."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from metasched.ir.expr import Const, Expr, Op, Var, op


class Affine(NamedTuple):
    terms: dict[Expr, int]  # no coefficient is zero
    constant: int = 0

    def plus(self, other: Affine, scale: int = 1) -> Affine:
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            terms[atom] = terms.get(atom, 0) + coefficient * scale
        return Affine({a: c for a, c in terms.items() if c}, self.constant + other.constant * scale)

    def times(self, scale: int) -> Affine:
        return NOTHING.plus(self, scale)

    def divmod(self, divisor: int) -> tuple[Affine, Affine]:
        """(q, r) with self = divisor * q + r, where q takes every term that `divisor` divides."""
        whole = {atom: c // divisor for atom, c in self.terms.items() if c % divisor == 0}
        rest = {atom: c for atom, c in self.terms.items() if c % divisor}
        return Affine(whole, self.constant // divisor), Affine(rest, self.constant % divisor)

    def is_multiple_of(self, divisor: int) -> bool:
        return self.divmod(divisor)[1] == NOTHING

    @property
    def is_linear(self) -> bool:
        return all(isinstance(atom, Var) for atom in self.terms)

    @property
    def only_atom(self) -> Expr | None:
        """The atom, if the whole form is just one atom."""
        if len(self.terms) == 1 and self.constant == 0:
            ((atom, coefficient),) = self.terms.items()
            return atom if coefficient == 1 else None
        return None

    def expr(self) -> Expr:
        """The canonical tree: larger coefficients first, the constant last."""
        result: Expr | None = None
        for atom, coefficient in sorted(self.terms.items(), key=lambda term: -term[1]):
            term = atom if abs(coefficient) == 1 else atom * abs(coefficient)
            if result is None:
                result = term if coefficient > 0 else op("neg", term)
            else:
                result = result + term if coefficient > 0 else result - term
        if result is None:
            return Const(self.constant)
        if self.constant == 0:
            return result
        return result + self.constant if self.constant > 0 else result - -self.constant


NOTHING = Affine({})


def atom(expr: Expr) -> Affine:
    return Affine({expr: 1})


def affine(expr: Expr, of_atom: Callable[[Expr], Affine] = atom) -> Affine:
    """Multiplies out an index expression. `of_atom` gives the form of each part that is not linear."""
    if isinstance(expr, Const):
        return Affine({}, int(expr.value))
    if isinstance(expr, Op):
        if expr.name == "neg":
            return affine(expr.args[0], of_atom).times(-1)
        if expr.name in ("add", "sub", "mul"):
            left, right = affine(expr.args[0], of_atom), affine(expr.args[1], of_atom)
            if expr.name != "mul":
                return left.plus(right, 1 if expr.name == "add" else -1)
            if not right.terms:
                return left.times(right.constant)
            if not left.terms:
                return right.times(left.constant)
    return of_atom(expr)
