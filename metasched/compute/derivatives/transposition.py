"""Turns a read around: which iterations of a stage read a given element?

The indices give equations, and each is solved for an axis where it can be. The other axes are summed over.
An equation that cannot be solved stays a condition, which is right at any cost; with a load in it, that is a scatter.
"""

from collections.abc import Sequence
from typing import NamedTuple

from metasched.compute.definition import Axis
from metasched.compute.size import as_extent
from metasched.ir.affine import Affine, affine, atom
from metasched.ir.dtype import INDEX
from metasched.ir.expr import (
    MAX_SYMBOL,
    Const,
    Expr,
    Op,
    Var,
    accesses,
    flattened,
    op,
    rewrite,
    substitute,
    variables,
)
from metasched.ir.extent import extent_of
from metasched.ir.loads import on_indices
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import simplify


class Readers(NamedTuple):
    """All is in terms of the element's own axes, and of `over`."""

    over: list[Axis]
    values: dict[Var, Expr]  # of the reader's axes
    guards: list[Expr]  # the outermost first


def readers_of(element: Sequence[Axis], place: Sequence[Expr], axes: Sequence[Axis], guards: Sequence[Expr]) -> Readers:
    """The values of `axes` at which `place` is the element, and the guards hold."""
    system = _System(element, axes)
    gaps = [system.with_digits(substitute(index, system.values)) - axis for index, axis in zip(place, element)]
    for gap in (*(each for each in gaps if not accesses(each)), *system.digit_gaps):
        system.solve(gap)
    for test in (substitute(each, system.values) for guard in guards for each in flattened(guard, "and")):
        match on_indices(test):
            case Op("eq", (left, right)):
                system.solve(left - right)
            case _:
                system.conditions.append(test)
    for gap in filter(accesses, gaps):
        system.solve(gap)
    # A test of indices alone may guard a load in a later one, and needs no guard itself.
    conditions = sorted(map(system.resolved, system.conditions), key=lambda test: bool(accesses(test)))
    return Readers(system.unknowns, {axis: system.resolved(system.values[axis]) for axis in axes}, conditions)


def ranges_of(axes: Sequence[Axis]) -> Ranges:
    return Ranges.of_extents({axis: as_extent(axis.extent) for axis in axes})


class _System:
    def __init__(self, known: Sequence[Axis], axes: Sequence[Axis]) -> None:
        self._known, self.unknowns = known, list[Axis]()
        self.values: dict[Var, Expr] = {axis: self._unknown(axis.name, axis.extent) for axis in axes}
        self.conditions: list[Expr] = []
        self.digit_gaps: list[Expr] = []
        self._digits: dict[tuple[Expr, ...], dict[str, Expr]] = {}
        self._solved: dict[Var, Expr] = {}

    def _unknown(self, name: str, extent: int) -> Axis:
        self.unknowns.append(Axis(name, extent=extent, reduces=True))
        return self.unknowns[-1]

    @property
    def _ranges(self) -> Ranges:
        return ranges_of([*self._known, *self.unknowns])

    def resolved(self, expr: Expr) -> Expr:
        return simplify(substitute(expr, self._solved), self._ranges)

    def with_digits(self, index: Expr) -> Expr:
        """A quotient and its remainder become unknowns, which leaves the index linear."""

        def digit(node: Expr) -> Expr | None:
            match node:
                case Op("floordiv" | "mod", (whole, Const(by)), dtype) if dtype is INDEX and by > 0:
                    low, top = self._ranges.of(whole)[0], self._ranges.highest(affine(whole)).expr()
                    if node.args not in self._digits and low > -MAX_SYMBOL // 2 and not accesses(whole):
                        first = low // int(by)
                        quotient = self._unknown("q", extent_of(top) // int(by) + 1 - first) + first
                        self._digits[node.args] = {"floordiv": quotient, "mod": (rest := self._unknown("s", int(by)))}
                        self.digit_gaps.append(whole - quotient * int(by) - rest)
                    return self._digits.get(node.args, {}).get(node.name)
            return None

        return index if accesses(index) else rewrite(self.resolved(index), digit)

    def solve(self, gap: Expr) -> None:
        """It is to be 0."""
        form = affine(self.resolved(gap))
        tangled = variables(*(term for term in form.terms if not isinstance(term, Var)))
        free = {axis: form.terms[axis] for axis in self.unknowns if axis in form.terms and axis not in tangled}
        if not free:
            self.conditions.append(op("eq", form.expr(), 0))
        elif parts := self._by_digits(form):
            for part in parts:
                self.solve(part)
        else:
            axis = max(free, key=lambda each: as_extent(each.extent))
            scale = abs(free[axis])
            multiple = form.plus(atom(axis), -free[axis]).times(-free[axis] // scale).expr()
            self.unknowns.remove(axis)
            value = multiple // scale
            self._solved = {old: substitute(x, {axis: value}) for old, x in self._solved.items()} | {axis: value}
            self.conditions += [
                op("eq", multiple % scale, 0),
                op("le", 0, axis),
                op("lt", axis, as_extent(axis.extent)),
            ]

    def _by_digits(self, form: Affine) -> list[Expr]:
        """Two equations, if some unknowns can only make up the lower digits of what is known, as in 8a + b = p."""
        own = Affine({term: scale for term, scale in form.terms.items() if term in self.unknowns})
        known = form.plus(own, -1).times(-1)
        if not set(self.unknowns).isdisjoint(variables(known.expr())):
            return []
        for base in sorted(map(abs, own.terms.values()), reverse=True):
            high, low = own.divmod(base)
            least, most = self._ranges.of_form(low)
            if low.terms and most - least < base:
                number = known.expr() - least
                return [high.expr() - number // base, low.expr() - least - number % base]
        return []
