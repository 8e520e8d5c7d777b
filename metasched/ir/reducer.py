"""Reducers: how two partial results, each a tuple of values, become one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from metasched.ir.caching import Caching
from metasched.ir.dtype import DType
from metasched.ir.expr import Const, Expr, Var, op, substitute, zero

BUILT_IN_REDUCERS = {"sum": "add", "max": "max", "min": "min"}


@dataclass(frozen=True, eq=False)
class Reducer(Caching):
    """`results` combine `left` and `right`. It is associative and, unless it is a scan's, commutative."""

    left: tuple[Var, ...]
    right: tuple[Var, ...]
    results: tuple[Expr, ...]
    identity: tuple[Const, ...]
    DECLARES = ("left", "right")

    def combine(self, left: Sequence[Expr], right: Sequence[Expr]) -> list[Expr]:
        values = dict(zip((*self.left, *self.right), (*left, *right), strict=True))
        return [substitute(result, values) for result in self.results]

    @cached_property
    def name(self) -> str | None:
        """That of the built-in reducer which does the same, if there is one."""
        for name in BUILT_IN_REDUCERS if len(self.identity) == 1 else ():
            other = built_in_reducer(name, self.identity[0].dtype)
            if (self.identity, [*self.results]) == (other.identity, other.combine(self.left, self.right)):
                return name
        return None

    @cached_property
    def is_sums(self) -> bool:
        """Whether each of its results is a sum of its own."""
        sums = [(zero(a.dtype), op("add", a, b)) for a, b in zip(self.left, self.right)]
        return list(zip(self.identity, self.results)) == sums


def sums_reducer(dtypes: Sequence[DType]) -> Reducer:
    left, right = (tuple(Var(f"{side}{n}", dtype) for n, dtype in enumerate(dtypes)) for side in "ab")
    return Reducer(left, right, tuple(op("add", *pair) for pair in zip(left, right)), tuple(map(zero, dtypes)))


@cache
def built_in_reducer(name: str, dtype: DType) -> Reducer:
    left, right = Var("a", dtype), Var("b", dtype)
    identity = zero(dtype) if name == "sum" else Const(dtype.limits[name == "min"], dtype)
    return Reducer((left,), (right,), (op(BUILT_IN_REDUCERS[name], left, right),), (identity,))
