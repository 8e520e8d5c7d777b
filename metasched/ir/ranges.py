"""Interval analysis of integer expressions, under what enclosing loops and conditions guarantee."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from metasched.ir.affine import Affine, affine
from metasched.ir.dtype import INDEX
from metasched.ir.expr import MAX_SYMBOL, Const, Expr, Formula, Op, Symbol, Var, accesses, cast, op, uncast, walk
from metasched.ir.stmt import Block, Body, For, If, Init, Let, Stmt, While
from metasched.ir.symbols import Product, is_uniform, split_term
from metasched.ir.trees import written

Interval = tuple[int, int]  # both ends included
_Terms = frozenset[tuple[Expr, int]]


class Ranges:
    """Known bounds of sums of atoms. Immutable: learning a fact gives a new object."""

    def __init__(
        self,
        facts: Mapping[_Terms, Interval] | None = None,
        reachable: bool = True,
        ends: Mapping[Expr, Expr] | None = None,
    ) -> None:
        self._facts, self._ends = facts or {}, ends or {}  # the latter has each dynamic extent, by its variable
        self.reachable = reachable  # false once the conditions contradict each other
        self._intervals: dict[Expr, Interval] = {}
        self.simplified: dict[Expr, Affine] = {}  # what `simplify` has made of atoms, which come again and again

    @staticmethod
    def of_extents(extents: Mapping[Var, int]) -> Ranges:
        ends: dict[Expr, Expr] = {var: extent.expr for var, extent in extents.items() if isinstance(extent, Formula)}
        counts = {var: Ranges().of(ends[var])[1] if var in ends else extent for var, extent in extents.items()}
        return Ranges({_key(var): (0, count - 1) for var, count in counts.items()}, ends=ends)

    def with_var(self, var: Var, interval: Interval) -> Ranges:
        return Ranges({**self._facts, _key(var): interval}, self.reachable, self._ends)

    def inside(self, loop: For) -> Ranges:
        inside = self.with_var(loop.var, (0, max(self.of(loop.extent)[1] - 1, 0)))
        if not isinstance(loop.extent, Const) and is_uniform(loop.extent):
            inside._ends = {**self._ends, loop.var: loop.extent}
        return inside

    def in_branch(self, stmt: If, taken: bool) -> Ranges:
        """A condition says nothing for long about memory that its branch writes."""
        read = {access.buffer for access in accesses(stmt.condition)}
        is_stale = read and read & written(stmt.body if taken else stmt.orelse)
        return self if is_stale else self.assuming(stmt.condition, taken)

    def after(self, stmt: Stmt) -> Ranges:
        """What holds for the statements that follow `stmt` in its body."""
        if isinstance(stmt, Let) and stmt.var.dtype is INDEX and stmt.var.lanes == 1:
            return self.with_var(stmt.var, self.of(stmt.value))
        return self

    def assuming(self, condition: Expr, holds: bool = True) -> Ranges:
        if isinstance(condition, Const):
            return Ranges(self._facts, self.reachable and bool(condition.value) == holds, self._ends)
        if not isinstance(condition, Op):
            return self
        name, args = condition.name, condition.args
        if name == "not":
            return self.assuming(args[0], not holds)
        if name == ("and" if holds else "or"):
            return self.assuming(args[0], holds).assuming(args[1], holds)
        if name not in ("lt", "le", "eq", "ne") or args[0].dtype.is_float:
            return self
        args = tuple(map(_as_index, args))
        if name == ("eq" if holds else "ne"):
            return self.assuming(op("le", *args)).assuming(op("le", args[1], args[0]))
        if name in ("eq", "ne"):
            return self._unequal(affine(args[0] - args[1]))
        small, large = args if holds else reversed(args)
        strict = (name == "lt") == holds
        return self._at_most_zero(affine(small - large + int(strict)))

    def of(self, expr: Expr) -> Interval:
        if expr.dtype is INDEX:
            return self.of_form(affine(expr))
        return self._of_atom(expr)

    def is_dynamic(self, expr: Expr) -> bool:
        return any(isinstance(node, Symbol) or node in self._ends for node in walk(expr))

    def closely(self, expr: Expr) -> Interval:
        return self.of_difference(affine(expr)) if expr.dtype is INDEX else self._of_atom(expr)

    def of_form(self, form: Affine) -> Interval:
        low = high = 0
        for atom, coefficient in form.terms.items():
            ends = [coefficient * end for end in self._of_atom(atom)]
            low, high = low + min(ends), high + max(ends)
        if len(form.terms) > 1:
            key, scale = _normalised(form)
            if known := self._facts.get(key):
                ends = [scale * end for end in known]
                low, high = max(low, min(ends)), min(high, max(ends))
        return low + form.constant, high + form.constant

    def of_difference(self, form: Affine) -> Interval:
        """`of_form`, but it also sees what cancels between an index and the dynamic extent that bounds it."""
        low, high = self.of_form(form)
        if any(map(is_uniform, form.terms)):
            low = max(low, -self.of_form(self.highest(form.times(-1)))[1])
            high = min(high, self.of_form(self.highest(form))[1])
        return low, high

    def highest(self, form: Affine) -> Affine:
        """A form that is never less, with bounds in the place of the atoms that vary."""
        result = Affine({}, form.constant)
        for atom, scale in form.terms.items():
            if is_uniform(atom):
                result = result.plus(Affine({atom: scale}))
            else:
                result = result.plus(self._top(atom) if scale > 0 else Affine({}, self._of_atom(atom)[0]), scale)
        for atom, scale in list(result.terms.items()):
            match atom:  # n · (x // n) is from x - n + 1 to x
                case Op("floordiv", (inner, Const(by))) if by > 0 and scale % by == 0 and len(result.terms) > 1:
                    whole = affine(inner).plus(Affine({}, int(1 - by) if scale < 0 else 0))
                    loosened = result.plus(Affine({atom: scale}), -1).plus(whole, scale // int(by))
                    result = loosened if len(loosened.terms) < len(result.terms) else result
        return result

    def _top(self, atom: Expr) -> Affine:
        """A uniform bound of an atom."""
        one = Affine({}, 1)
        match atom:
            case Var() if atom in self._ends:
                return affine(self._ends[atom]).plus(one, -1)
            case Op("mod", (_, by)) if is_uniform(by) and self.of(by)[0] > 0:
                return affine(by).plus(one, -1)
            case Op("floordiv", (inner, by)) if is_uniform(by) and self.of(by)[0] > 0:
                top = self.highest(affine(inner))
                if whole := Product.of(top.plus(one)).over(Product.of(affine(by))):
                    return whole.form.plus(one, -1)
                if top.terms and isinstance(by, Const):
                    quotient, rest = top.divmod(int(by.value))
                    return quotient.plus(Affine({rest.expr() // by: 1})) if rest.terms else quotient
            case Op("min", sides) if ends := [side for side in sides if is_uniform(side) and affine(side).terms]:
                return affine(ends[0])
            case Op("max", sides):
                lower, upper = sorted(sides, key=lambda side: self.of(side)[1])
                if self.of(lower)[1] <= self.of_form(top := self.highest(affine(upper)))[0]:
                    return top
            case Op("select", (_, *sides)) if atom.dtype is INDEX:
                first, second = (self.highest(affine(side)) for side in sides)
                if first.terms == second.terms:
                    return first if first.constant > second.constant else second
            case Op("cast", (inner,)) if self._of_atom(atom) == self.of(inner):
                return self.highest(affine(inner)) if inner.dtype is INDEX else self._top(inner)
            case Op("mul") if len((parts := split_term(atom))[0]) == 1 and self.of_form(parts[1].form)[0] >= 0:
                (digit,), stride = parts  # as a whole extent, which a product of sizes has for a factor
                return stride.times(self.highest(affine(digit)).plus(one)).plus(stride.form, -1)
        return Affine({}, self._of_atom(atom)[1])

    def _at_most_zero(self, form: Affine) -> Ranges:
        if self.of_form(form)[0] > 0:
            return Ranges(self._facts, False, self._ends)
        if not form.terms:
            return self
        key, scale = _normalised(form)
        low, high = self.of_form(Affine(dict(key)))
        if scale > 0:
            high = min(high, -form.constant // scale)
        else:
            low = max(low, -(form.constant // scale))
        return Ranges({**self._facts, key: (low, high)}, self.reachable, self._ends)

    def _unequal(self, form: Affine) -> Ranges:
        low, high = self.of_form(form)
        if low != 0 and high != 0:
            return self
        return self._at_most_zero(form.times(-1 if low == 0 else 1).plus(Affine({}, 1)))

    def _of_atom(self, atom: Expr) -> Interval:
        if (interval := self._intervals.get(atom)) is None:
            interval = self._intervals[atom] = self._worked_out(atom)
        return interval

    def _worked_out(self, atom: Expr) -> Interval:
        if known := self._facts.get(_key(atom)):
            return known
        if atom.dtype.is_float:
            return _UNBOUNDED
        found = self._of_operation(atom) if isinstance(atom, Op) else None
        if isinstance(atom, Const):
            found = int(atom.value), int(atom.value)
        elif isinstance(atom, Symbol):
            found = atom.least, MAX_SYMBOL
        if atom.dtype is INDEX:
            return found or _UNBOUNDED
        low, high = map(int, atom.dtype.limits)
        return found if found and low <= found[0] and found[1] <= high else (low, high)

    def _of_operation(self, atom: Op) -> Interval | None:
        name, args = atom.name, atom.args
        if name in ("cast", "warp_uniform"):
            return self.of(args[0])
        if name == "ramp":
            low, high = self.of(args[0])
            return low, high + atom.lanes - 1
        if name == "thread_slot":
            return 0, 2**16
        if name == "select":
            taken, other = self.assuming(args[0]).closely(args[1]), self.assuming(args[0], False).closely(args[2])
            return min(taken[0], other[0]), max(taken[1], other[1])
        if name in ("truncdiv", "truncmod"):
            largest = max(map(abs, self.of(args[0])))
            return -largest, largest
        if name == "abs":
            low, high = self.of(args[0])
            return max(low, -high, 0), max(-low, high)
        if name in ("add", "sub", "neg"):  # of data; `affine` has taken apart those of indices
            return self.of(op(name, *map(_as_index, args)))
        if name not in ("mul", "floordiv", "mod", "min", "max", "xor", "bitand", "bitor", "shr"):
            return None
        (low, high), (least, most) = self.of(args[0]), self.of(args[1])
        if name == "min":
            return min(low, least), min(high, most)
        if name == "max":
            return max(low, least), max(high, most)
        if name == "bitand":
            masks = [top for bottom, top in ((low, high), (least, most)) if bottom >= 0]
            return (0, min(masks)) if masks else None
        if name == "shr":
            fewest = least if 0 <= least <= most < 8 * atom.dtype.itemsize else 0
            return min(low >> fewest, 0), max(high >> fewest, 0)
        if name in ("xor", "bitor"):
            return (0, 2 ** max(high, most).bit_length() - 1) if min(low, least) >= 0 else None
        if name != "mul" and least <= 0:
            return None
        if name == "mod":
            return 0, min(most - 1, high) if low >= 0 else most - 1
        ends = [a * b if name == "mul" else a // b for a in (low, high) for b in (least, most)]
        if name == "floordiv" and least < most and is_uniform(args[1]) and not is_uniform(args[0]):
            whole = Product.of(self.highest(affine(args[0] + 1))).over(Product.of(affine(args[1])))
            return min(ends), min(max(ends), self.of_form(whole.form)[1] - 1) if whole else max(ends)
        return min(ends), max(ends)


_UNBOUNDED = -(2**100), 2**100


def _as_index(integer: Expr) -> Expr:
    """An integer of any type as it would appear in an index."""
    if isinstance(integer, Const):
        return Const(int(integer.value))
    inner = uncast(integer)
    is_widened = not inner.dtype.is_float and inner.dtype.itemsize < integer.dtype.itemsize
    return cast(inner if is_widened else integer, INDEX)


def _key(atom: Expr) -> _Terms:
    return frozenset(((atom, 1),))


def _normalised(form: Affine) -> tuple[_Terms, int]:
    """The terms over their common factor, which is signed so that a form and its negation share a key."""
    scale = math.gcd(*form.terms.values())
    if max(form.terms.items(), key=lambda term: hash(term[0]))[1] < 0:
        scale = -scale
    return frozenset((atom, c // scale) for atom, c in form.terms.items()), scale


def with_ranges(body: Body, ranges: Ranges) -> Iterator[tuple[Stmt, Ranges]]:
    """Every statement, with what is known where it stands."""
    for stmt in body:
        yield stmt, ranges
        match stmt:
            case For():
                yield from with_ranges(stmt.body, ranges.inside(stmt))
            case Block() | Init() | While():
                yield from with_ranges(stmt.body, ranges)
            case If():
                yield from with_ranges(stmt.body, ranges.in_branch(stmt, True))
                yield from with_ranges(stmt.orelse, ranges.in_branch(stmt, False))
        ranges = ranges.after(stmt)


def guarded_nodes(expr: Expr, ranges: Ranges) -> Iterator[tuple[Expr, Ranges]]:
    """Every node of `expr`, with what the selects around it guarantee."""
    yield expr, ranges
    if isinstance(expr, Op) and expr.name == "select":
        condition, taken, other = expr.args
        yield from guarded_nodes(condition, ranges)
        yield from guarded_nodes(taken, ranges.assuming(condition))
        yield from guarded_nodes(other, ranges.assuming(condition, False))
    else:
        for child in expr.children:
            yield from guarded_nodes(child, ranges)
