"""Counts how often a place in a role's program has been reached, which tells a ring's slot and lap."""

import math
from typing import NamedTuple

from metasched.ir.dtype import INDEX, DType
from metasched.ir.expr import Buffer, Const, Expr, cast, op, zero
from metasched.ir.stmt import Alloc, Body, For, Store, int_attr
from metasched.ir.trees import statements

_SIGN_FREE = Const(2**30 - 1, DType.INT32)


class Passes(NamedTuple):
    """How often it has been reached before, and how often it is in all. Whole pairs of laps may be left out."""

    so_far: Expr
    total: Expr

    def inside(self, loop: For) -> "Passes":
        return Passes(self.so_far * loop.extent + loop.var, self.total * loop.extent)


class Counter(NamedTuple):
    """The steps so far of a loop whose extent varies."""

    start: Body
    passes: Passes
    advance: Body  # after each run of the loop

    @staticmethod
    def of(loop: For) -> "Counter":
        depths = (int_attr(stmt.attrs, "pipeline", 1) for stmt in statements((loop,)) if isinstance(stmt, For))
        period, count = 2 * math.lcm(*depths), Buffer("steps", (), DType.INT32, "local").at()
        value = cast(op("bitand", count, _SIGN_FREE), INDEX) % period  # which tells the analysis of indices its range
        advance = Store(count, cast((value + op("max", loop.extent, 0)) % period, count.dtype))
        return Counter(
            (Alloc(count.buffer), Store(count, zero(count.dtype))), Passes(value + loop.var, value), (advance,)
        )
