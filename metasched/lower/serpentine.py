"""Walks a thread's tile of accumulators back and forth, so that each product shares a factor with the one before.

A GPU then takes that factor from its operand cache, and the two other registers need only be in different banks.
"""

from metasched.hardware.target import Target
from metasched.ir.dtype import FLOAT32
from metasched.ir.evaluate import are_distinct
from metasched.ir.expr import ZERO, Expr, Op, Var, accesses, op, variables
from metasched.ir.stmt import SERIAL, UNROLLED, Body, For, Stmt, Store
from metasched.ir.trees import inside, map_bodies, perfect_nest, substitute_body


def walk_back_and_forth(kernel: Body, target: Target) -> Body:
    return tuple(_turned(x) or map_bodies(x, lambda body: walk_back_and_forth(body, target)) for x in kernel)


def _turned(stmt: Stmt) -> Stmt | None:
    loops, body = perfect_nest((stmt,))
    if len(loops) < 2 or len(body) != 1 or not _is_outer_product(body[0], loops):
        return None
    turns: Expr = ZERO  # of the loops further out
    values: dict[Var, Expr] = {}
    for loop in loops:
        values[loop.var] = op("select", op("eq", turns % 2, 0), loop.var, loop.extent - 1 - loop.var)
        turns = turns * loop.count + loop.var
    return inside(loops, substitute_body(body, values))[0]


def _is_outer_product(stmt: Stmt, loops: list[For]) -> bool:
    """Each iteration has an accumulator of its own, so their order changes nothing."""
    match stmt:
        case Store(total, Op("add", (same, Op("mul") as product))) if same == total and total.dtype is FLOAT32:
            return (
                total.buffer.scope == "local"
                and all(read.buffer.scope == "shared" for read in accesses(product))
                and all(loop.kind in (SERIAL, UNROLLED) and loop.var in variables(total) for loop in loops)
                and are_distinct(total, loops)
            )
    return False
