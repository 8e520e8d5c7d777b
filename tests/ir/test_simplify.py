import itertools
import operator
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metasched.ir.dtype import DType
from metasched.ir.expr import Const, Var, cast, op, ravel, unravel
from metasched.ir.printer import print_expr
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import simplify

x, y, z = Var("x"), Var("y"), Var("z")
FUNCTIONS = {"min": min, "max": max, "and": operator.and_, "or": operator.or_, "not": operator.not_}


def value(expr, point):
    if isinstance(expr, Var | Const):
        return point[expr] if isinstance(expr, Var) else expr.value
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
