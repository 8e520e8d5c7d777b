import itertools
import math
import operator
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metasched.ir.dtype import DType
from metasched.ir.expr import Const, Symbol, Var, cast, op, ravel, unravel
from metasched.ir.extent import Extent, larger, shape_at, smaller
from metasched.ir.printer import print_expr
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import simplify
from tests.support import SCALE, generators

x, y, z = Var("x"), Var("y"), Var("z")
FUNCTIONS = {"min": min, "max": max, "and": operator.and_, "or": operator.or_, "not": operator.not_}


def value(expr, point):
    if isinstance(expr, Var | Symbol | Const):
        return expr.value if isinstance(expr, Const) else point[expr]
    args = [value(arg, point) for arg in expr.args]
    if expr.name == "select":
        return args[1] if args[0] else args[2]
    return (FUNCTIONS.get(expr.name) or getattr(operator, expr.name))(*args)


def random_index(rng, depth):
    if depth == 0:
        return rng.choice((x, y, z, Const(rng.randint(-9, 9))))
    left, right, n = (
        random_index(rng, depth - 1),
        random_index(rng, rng.randrange(depth)),
        rng.choice((1, 2, 3, 4, 6, 8)),
    )
    test = op(rng.choice(("lt", "le", "eq", "ne")), left, right)
    test = rng.choice((test, op("not", test), op("and", test, op("lt", right, n)), op("or", test, op("le", n, x))))
    return rng.choice(
        [
            *(left + right, left - right, left * n + right, left * right, left // n, left % n, left * -n),
            *(
                left // n * n + left % n,
                left // n % 2 * n + left % n,
                op(rng.choice(("min", "max")), left, right),
            ),
            op("select", test, left, right),
        ]
    )


@settings(max_examples=1000)
@given(st.integers(0, 2**32).map(random.Random))
def test_simplifying_keeps_every_value_and_ranges_hold_them_all(rng):
    extents = {var: rng.choice((1, 2, 3, 4, 8)) for var in (x, y, z)}
    expr, ranges = random_index(rng, rng.randint(1, 4)), Ranges.of_extents(extents)
    simple, (low, high) = simplify(expr, ranges), ranges.of(expr)
    for values in itertools.product(*map(range, extents.values())):
        point = dict(zip(extents, values))
        assert low <= value(expr, point) == value(simple, point) <= high


SYMBOLS = Symbol("s", (6,)), Symbol("t", (5,))
POSITIVE = [
    lambda a, b, n: a * n,
    lambda a, b, n: a * b,
    lambda a, b, n: a + b,
    lambda a, b, n: (a + n - 1) // n,
    lambda a, b, n: -(-a // n),
    lambda a, b, n: -(-a // n) * n,
    lambda a, b, n: a + -a % n,
    lambda a, b, n: a - a // n,
    lambda a, b, n: -smaller(-a, -n) * 2,
    lambda a, b, n: smaller(a, b),
    lambda a, b, n: larger(a - n, 1),
]


def random_size(rng, depth):
    """As a function of the symbols' values, which may be integers or extents."""
    if depth == 0:
        return operator.itemgetter(rng.choice(SYMBOLS))
    a, b, n, made = random_size(rng, depth - 1), random_size(rng, 0), rng.choice((2, 3, 4)), rng.choice(POSITIVE)
    return lambda values: made(a(values), b(values), n)


@settings(max_examples=150 * SCALE)
@given(generators)
def test_so_it_does_for_the_digits_of_dynamic_extents(rng):
    sizes = [random_size(rng, rng.randint(0, 2)) for _ in range(3)]
    a, b, c = (size({symbol: Extent.of(symbol) for symbol in SYMBOLS}) for size in sizes)
    ranges, n = Ranges.of_extents({x: a, y: b, z: a * b * c}), rng.choice((1, 2, 3))
    exprs = [
        *unravel(z, (c, b * n, a)),
        (y * a + x) // a,
        (y * a + x + n) % (a * n),
        z // a // n % b,
        z // a * a + z % a,
    ]
    simple = [simplify(expr, ranges) for expr in exprs]
    for _ in range(12):
        point = {symbol: rng.randint(1, 9) for symbol in SYMBOLS}
        ends = shape_at([a, b, c], point)
        assert list(ends) == [size(point) for size in sizes]
        point |= {x: rng.randrange(ends[0]), y: rng.randrange(ends[1]), z: rng.randrange(math.prod(ends))}
        for expr, simpler in zip(exprs, simple):
            low, high = ranges.closely(expr)
            assert low <= value(expr, point) == value(simpler, point) <= high


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        ((x * 4 + y) // 4, "x"),
        ((x * 4 + y) % 8, "x % 2 * 4 + y"),
        (z % 64 // 8, "z // 8 % 8"),
        (ravel(unravel(z, (5, 6, 7)), (5, 6, 7)), "z"),
        (y + x * 4 - y + 0, "x * 4"),
        (op("lt", x * 4 + y, 40), "True"),
        (op("le", 0, x - 3), "3 <= x"),
    ],
)
def test_canonical_forms(expr, expected):
    assert print_expr(simplify(expr, Ranges.of_extents({x: 10, y: 4, z: 210}))) == expected


def test_integers_made_of_indices_are_compared_as_indices_unless_they_may_wrap():
    ranges = Ranges.of_extents({x: 10, y: 4, z: 210})
    narrow, long = (
        op("lt", op("sub", cast(z, each), cast(y, each)), cast(x, each)) for each in (DType.INT8, DType.INT64)
    )
    assert simplify(long, ranges) == simplify(op("lt", z - y, x), ranges)
    assert simplify(narrow, ranges) == narrow
