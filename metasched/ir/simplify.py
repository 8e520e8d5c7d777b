"""Puts index arithmetic and conditions in canonical form. Floating-point arithmetic is never touched."""

import math
from dataclasses import replace
from functools import partial

from metasched.ir.affine import NOTHING, Affine, affine, atom
from metasched.ir.dtype import BOOL, INDEX
from metasched.ir.expr import FALSE, TRUE, ZERO, Access, Const, Expr, Op, all_of, as_int, flattened, map_children, op
from metasched.ir.ranges import Interval, Ranges
from metasched.ir.stmt import Body, For, If, Let, Stmt
from metasched.ir.symbols import Product, is_uniform, split_term
from metasched.ir.trees import map_bodies, map_own_exprs

_NARROW = 2**30  # the difference of two such values needs no 64-bit indices


def simplify(expr: Expr, ranges: Ranges) -> Expr:
    if expr.dtype is INDEX and expr.lanes == 1:
        return canonical(expr, ranges).expr()
    return _simplify_node(expr, ranges)


def simplify_body(body: Body, ranges: Ranges) -> Body:
    result: list[Stmt] = []
    for old in body:
        stmt = map_own_exprs(old, partial(simplify, ranges=ranges))
        result += _simplify_inside(stmt, ranges)
        ranges = ranges.after(stmt)
    return tuple(result)


def canonical(expr: Expr, ranges: Ranges) -> Affine:
    """The simplified affine form of an index expression."""
    return _recombined(affine(expr, lambda part: _of_atom(part, ranges)), ranges)


def _simplify_inside(stmt: Stmt, ranges: Ranges) -> Body:
    """What becomes of a statement whose own expressions are already simple."""
    if isinstance(stmt, If):
        if isinstance(stmt.condition, Const):
            return simplify_body(stmt.body if stmt.condition.value else stmt.orelse, ranges)
        body = simplify_body(stmt.body, ranges.in_branch(stmt, True))
        orelse = simplify_body(stmt.orelse, ranges.in_branch(stmt, False))
        return (If(stmt.condition, body, orelse),)
    if isinstance(stmt, Let) and isinstance(stmt.value, Const) and stmt.var.dtype is INDEX:
        return ()  # its range is one value, which takes its place wherever it is used
    if isinstance(stmt, For) and ranges.of(stmt.extent)[1] <= 0:
        return ()
    if isinstance(stmt, For):
        return (replace(stmt, body=simplify_body(stmt.body, ranges.inside(stmt))),)
    return (map_bodies(stmt, lambda inner: simplify_body(inner, ranges)),)


def _simplify_node(expr: Expr, ranges: Ranges) -> Expr:
    if isinstance(expr, Op) and expr.name == "select":
        return _select(expr, ranges)
    expr = map_children(expr, lambda child: simplify(child, ranges))
    if not isinstance(expr, Op):
        return expr
    if expr.name in ("lt", "le", "eq", "ne"):
        if expr.args[0].dtype is INDEX:
            return _comparison(expr, ranges)
        if (left := _as_index(expr.args[0], ranges)) and (right := _as_index(expr.args[1], ranges)):
            return _comparison(replace(expr, args=(left, right)), ranges)
    if expr.name in ("and", "or"):
        neutral, decisive = (TRUE, FALSE) if expr.name == "and" else (FALSE, TRUE)
        parts = [part for part in dict.fromkeys(flattened(expr, expr.name)) if part != neutral]
        if decisive in parts or not parts:
            return decisive if parts else neutral
        result = parts[0]
        for part in parts[1:]:
            result = op(expr.name, result, part)
        return result
    if expr.name == "not" and isinstance(expr.args[0], Const):
        return FALSE if expr.args[0].value else TRUE
    return expr


def _as_index(integer: Expr, ranges: Ranges) -> Expr | None:
    """The same value as an index, if it is made of indices alone and cannot wrap, as `arange` in a mask is."""
    if integer.dtype.is_float or integer.dtype is BOOL or integer.lanes > 1 or _reads_memory(integer):
        return None
    if integer.dtype is INDEX:
        return integer
    match integer:
        case Const(value):
            found: Expr | None = Const(int(value))
        case Op("cast", (inner,)):
            found = _as_index(inner, ranges)
        case Op("floordiv" | "mod" as name, (inner, Const(by))) if by > 0:
            found = (index := _as_index(inner, ranges)) and op(name, index, int(by))
        case Op("add" | "sub" | "mul" | "neg" | "abs" | "min" | "max" as name, args):
            indices = [index for arg in args if (index := _as_index(arg, ranges))]
            found = op(name, *indices) if len(indices) == len(args) else None
        case _:
            return None
    (low, high), (least, most) = ranges.of(found or ZERO), integer.dtype.limits
    reach = math.inf if found and ranges.is_dynamic(found) else _NARROW  # then a call's sizes decide the width
    return found if max(least, -reach) <= low and high <= min(most, reach) else None


def _select(expr: Op, ranges: Ranges) -> Expr:
    condition = simplify(expr.args[0], ranges)
    if isinstance(condition, Const):
        return simplify(expr.args[1 if condition.value else 2], ranges)
    taken = simplify(expr.args[1], ranges.assuming(condition))
    other = simplify(expr.args[2], ranges.assuming(condition, False))
    # Padding inside a mask becomes one mask, and so do two masks. Only pure index tests may move out of their guard.
    match taken, other:
        case Op("select", (test, inner, Const() as fill)), Const() if fill == other and not _reads_memory(test):
            return op("select", all_of(flattened(condition, "and") + flattened(test, "and")), inner, fill)
        case Const(), Op("select", (test, Const() as fill, inner)) if fill == taken and not _reads_memory(test):
            return op("select", op("or", condition, test), fill, inner)
    return op("select", condition, taken, other)


def _reads_memory(expr: Expr) -> bool:
    return isinstance(expr, Access) or any(map(_reads_memory, expr.children))


def _comparison(expr: Op, ranges: Ranges) -> Expr:
    """Decides a comparison of indices, or writes it as `sum < n`, `n <= sum`, `sum == n` or `sum != n`."""
    difference = canonical(expr.args[0] - expr.args[1] - int(expr.name == "le"), ranges)
    low, high = ranges.of_difference(difference)
    terms, bound = Affine(difference.terms), -difference.constant
    if expr.name in ("eq", "ne"):
        if low == high or not low <= 0 <= high:
            return TRUE if (low == high == 0) == (expr.name == "eq") else FALSE
        return op(expr.name, terms.expr(), bound)
    if high < 0 or low >= 0:
        return TRUE if high < 0 else FALSE
    if all(coefficient < 0 for coefficient in terms.terms.values()):
        return op("le", 1 - bound, terms.times(-1).expr())
    return op("lt", terms.expr(), bound)


def _of_atom(expr: Expr, ranges: Ranges) -> Affine:
    if (form := ranges.simplified.get(expr)) is None:
        form = ranges.simplified[expr] = _simplified_atom(expr, ranges)
    return form


def _simplified_atom(expr: Expr, ranges: Ranges) -> Affine:
    if isinstance(expr, Op):
        if expr.name in ("floordiv", "mod"):
            divisor = canonical(expr.args[1], ranges)
            if not divisor.terms and divisor.constant > 0:
                divide = _floordiv if expr.name == "floordiv" else _mod
                return divide(canonical(expr.args[0], ranges), divisor.constant, ranges)
            if all(map(is_uniform, divisor.terms)) and (by := _positive_product(divisor, ranges)):
                divide_by_size = _quotient if expr.name == "floordiv" else _remainder
                return divide_by_size(canonical(expr.args[0], ranges), by, ranges)
        if expr.name == "mul" and any(map(is_uniform, expr.args)):
            other, size = (canonical(arg, ranges) for arg in sorted(expr.args, key=is_uniform))
            return Product.of(size).times(other)
        expr = _simplify_node(expr, ranges)
        if isinstance(expr, Op) and expr.name in ("min", "max"):
            low, high = ranges.closely(expr.args[0] - expr.args[1])
            if low >= 0 or high <= 0:
                return affine(expr.args[(high <= 0) == (expr.name == "max")])
        if isinstance(expr, Op) and expr.name == "xor" and Const(0) in expr.args:
            return affine(expr.args[0] + expr.args[1])
        if not isinstance(expr, Op) or expr.name in ("add", "sub", "mul", "neg"):
            return affine(expr)
    low, high = ranges.of(expr)
    return Affine({}, low) if low == high else atom(expr)


def _by_constant(expr: Expr | None, name: str) -> tuple[Affine, int] | None:
    """(x, n) if `expr` is `x // n` or `x % n`, as `name` says, for a positive constant n."""
    if isinstance(expr, Op) and expr.name == name and isinstance(expr.args[1], Const) and expr.args[1].value > 0:
        return affine(expr.args[0]), as_int(expr.args[1])
    return None


def _low_digits(form: Affine, divisor: int, ranges: Ranges) -> tuple[int, Affine, Affine] | None:
    """(g, high, low) with form = g * high + low and 0 <= low < g, for a factor g of `divisor`."""
    for factor in sorted({math.gcd(c, divisor) for c in form.terms.values()} - {1}, reverse=True):
        high, low = form.divmod(factor)
        least, most = ranges.of_form(low)
        if least >= 0 and most < factor:
            return factor, high, low
    return None


def _divmod(form: Affine, divisor: int, ranges: Ranges) -> tuple[Affine, Affine, Interval]:
    """(q, r, the range of r) with form = divisor * q + r. If it can, r stays positive, which is faster."""
    whole, rest = form.divmod(divisor)
    low, high = ranges.of_form(rest)
    borrowed = max(0, min(-(low // divisor), whole.constant))
    one, lent = Affine({}, 1), borrowed * divisor
    return whole.plus(one, -borrowed), rest.plus(one, lent), (low + lent, high + lent)


def _floordiv(form: Affine, divisor: int, ranges: Ranges) -> Affine:
    whole, rest, (low, high) = _divmod(form, divisor, ranges)
    if low // divisor == high // divisor:
        return whole.plus(Affine({}, low // divisor))
    if all(scale < 0 and is_uniform(term) for term, scale in rest.terms.items()):  # -(-n // 2) is (n + 1) // 2
        return whole.plus(_floordiv(Affine({}, divisor - 1).plus(rest, -1), divisor, ranges), -1)
    if digits := _low_digits(rest, divisor, ranges):
        return whole.plus(_floordiv(digits[1], divisor // digits[0], ranges))
    if inner := _by_constant(rest.only_atom, "floordiv"):
        return whole.plus(_floordiv(inner[0], inner[1] * divisor, ranges))
    if (inner := _by_constant(rest.only_atom, "mod")) and inner[1] % divisor == 0:
        return whole.plus(_mod(_floordiv(inner[0], divisor, ranges), inner[1] // divisor, ranges))
    return whole.plus(atom(rest.expr() // divisor))


def _mod(form: Affine, divisor: int, ranges: Ranges) -> Affine:
    _, rest, (low, high) = _divmod(form, divisor, ranges)
    if low // divisor == high // divisor:
        return rest.plus(Affine({}, low // divisor), -divisor)
    if digits := _low_digits(rest, divisor, ranges):
        factor, upper, lower = digits
        return _mod(upper, divisor // factor, ranges).times(factor).plus(lower)
    if (inner := _by_constant(rest.only_atom, "mod")) and inner[1] % divisor == 0:
        return _mod(inner[0], divisor, ranges)
    return atom(rest.expr() % divisor)


def _positive_product(size: Affine, ranges: Ranges) -> Product | None:
    """None unless its constant is positive too, since only then can a division take that apart from the rest."""
    return product if ranges.of_form(size)[0] > 0 and (product := Product.of(size)).scale > 0 else None


def _quotient(form: Affine, by: Product, ranges: Ranges) -> Affine:
    """By a positive product of sizes. Its constant goes first, which takes a vector's lanes out of the division."""
    dividend, divided_by = _by_constant(form.only_atom, "floordiv") or (form, 1)
    whole, rest = _multiples(dividend, sizes := by._replace(scale=1))
    if _is_below(rest, sizes, ranges):
        return _floordiv(whole, by.scale * divided_by, ranges)
    whole, rest = _multiples(_floordiv(form, by.scale, ranges), sizes)
    if _is_below(rest, sizes, ranges):
        return whole
    if inner := _by_sizes(rest.only_atom, "floordiv"):
        return whole.plus(_quotient(inner[0], Product.of(sizes.times(inner[1].form)), ranges))
    return whole.plus(atom(rest.expr() // sizes.form.expr()))


def _remainder(form: Affine, by: Product, ranges: Ranges) -> Affine:
    whole, rest = _multiples(form, sizes := by._replace(scale=1))
    if whole.terms and _is_below(rest, sizes, ranges):
        return sizes.times(_mod(whole, by.scale, ranges)).plus(rest)
    _, upper = _multiples(_floordiv(form, by.scale, ranges), sizes)
    if not _is_below(upper, sizes, ranges):
        upper = atom(upper.expr() % sizes.form.expr())
    return upper.times(by.scale).plus(_mod(form, by.scale, ranges))


def _multiples(form: Affine, sizes: Product) -> tuple[Affine, Affine]:
    """(q, r) with form = sizes * q + r. A term of the sizes alone stays in r, which it may be keeping positive."""
    if all(map(is_uniform, form.terms)) and (exact := Product.of(form).over(sizes)):
        return exact.form, NOTHING
    whole = NOTHING
    for term, scale in list(form.terms.items()):
        varying, own = split_term(term)
        if len(varying) == 1 and (part := own.over(sizes)):
            whole, form = whole.plus(part.times(atom(varying[0])), scale), form.plus(atom(term), -scale)
    return whole, form


def _is_below(form: Affine, end: Product, ranges: Ranges) -> bool:
    return ranges.of_difference(form)[0] >= 0 and ranges.of_difference(form.plus(end.form, -1))[1] < 0


def _by_sizes(expr: Expr | None, name: str) -> tuple[Affine, Product] | None:
    """`_by_constant`, for a divisor that is made of sizes."""
    if isinstance(expr, Op) and expr.name == name and is_uniform(by := expr.args[1]) and not isinstance(by, Const):
        return (affine(expr.args[0]), product) if (product := _positive_product(affine(by), Ranges())) else None
    return None


def _recombined_sizes(form: Affine, ranges: Ranges) -> Affine:
    """`_recombined`, where a digit's extent or its stride is dynamic."""
    for part, scale in form.terms.items():
        if not isinstance(part, Op) or len((split := split_term(part))[0]) != 1:
            continue
        (digit,), stride = split
        fixed = _by_constant(digit, "mod") if stride.factors else None
        if not (remainder := (fixed[0], Product(fixed[1])) if fixed else _by_sizes(digit, "mod")):
            continue
        value, base = remainder
        quotient = canonical(value.expr() // base.form.expr(), ranges)
        for other in form.terms:
            for upper in split_term(other)[0][:1]:
                both = stride.times(base.times(atom(upper))).plus(atom(part)).times(scale)
                if both.terms != {part: scale, other: form.terms[other]}:
                    continue
                joined = value if atom(upper) == quotient else None
                if isinstance(upper, Op) and upper.name == "mod" and ranges.of(wrap := upper.args[1])[0] > 0:
                    is_next = is_uniform(wrap) and atom(upper) == canonical(quotient.expr() % wrap, ranges)
                    joined = canonical(value.expr() % (wrap * base.form.expr()), ranges) if is_next else joined
                if joined and (shorter := form.plus(both, -1).plus(stride.times(joined), scale)) != form:
                    return _recombined(shorter, ranges)
    return form


def _recombined(form: Affine, ranges: Ranges) -> Affine:
    """Joins adjacent digits: x // n * n + x % n is x, and x // n % m * n + x % n is x % (n * m)."""
    for part, scale in form.terms.items():
        if not (remainder := _by_constant(part, "mod")):
            continue
        value, n = remainder
        uppers = [other for other, c in form.terms.items() if c == scale * n and isinstance(other, Op)]
        quotient = _floordiv(value, n, ranges) if uppers else NOTHING
        for upper in uppers:
            if atom(upper) == quotient:
                joined = value
            elif (wrap := _by_constant(upper, "mod")) and atom(upper) == _mod(quotient, wrap[1], ranges):
                joined = _mod(value, n * wrap[1], ranges)
            else:
                continue
            return _recombined(form.plus(Affine({part: 1, upper: n}), -scale).plus(joined, scale), ranges)
    has_products = any(isinstance(term, Op) and term.name == "mul" for term in form.terms)
    return _recombined_sizes(form, ranges) if has_products else form
