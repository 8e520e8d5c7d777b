"""Keeps the elements that a CPU's micro-kernel updates in registers for the whole of its reduce loops."""

import math
from functools import partial

from metasched.hardware.target import Target
from metasched.ir.evaluate import are_distinct
from metasched.ir.expr import Buffer, Const, accesses, rewrite, variables, zero
from metasched.ir.stmt import SERIAL, UNROLLED, VECTORIZED, Alloc, Block, Body, Stmt, Store
from metasched.ir.trees import added_term, inside, map_bodies, perfect_nest

_MAX_ELEMENTS = 1024


def promote_accumulators(kernel: Body, target: Target, may_be_empty: bool = False) -> Body:
    """Looks for serial loops around unrolled ones, around an update that is at the same places each time.

    The outermost `may_be_empty` only if those places exist even then.
    """
    further = partial(promote_accumulators, target=target, may_be_empty=may_be_empty)
    return tuple(_promoted(stmt, may_be_empty) or map_bodies(stmt, further) for stmt in kernel)


def _promoted(stmt: Stmt, may_be_empty: bool) -> Stmt | None:
    loops, body = perfect_nest((stmt,))
    if not loops or len(body) != 1 or not isinstance(update := body[0], Store):
        return None
    others = (read for read in accesses(update.value) if read != update.target)
    if any(read.buffer is update.target.buffer for read in others) or accesses(update.target) != [update.target]:
        return None
    if not all(isinstance(loop.extent, Const) and loop.count > 0 for loop in loops[may_be_empty:]):
        return None
    moving = variables(update.target)
    repeating = [loop for loop in loops if loop.var not in moving]
    tile = loops[len(repeating) :]
    if (
        not repeating
        or loops[: len(repeating)] != repeating
        or any(loop.kind not in (SERIAL, UNROLLED) for loop in repeating)
    ):
        return None
    if (
        any(loop.kind not in (UNROLLED, VECTORIZED) for loop in tile)
        or math.prod(x.count for x in tile) > _MAX_ELEMENTS
    ):
        return None
    if not are_distinct(update.target, tile):
        return None
    registers = Buffer("registers", tuple(loop.count for loop in tile), update.target.dtype, "local")
    held = registers.at(*(loop.var for loop in tile))
    value = rewrite(update.value, lambda node: held if node == update.target else None)
    first, last = Store(held, update.target), Store(update.target, held)
    if added_term(update) and held.dtype.is_float:  # a sum that starts afresh rounds less
        first, last = Store(held, zero(held.dtype)), Store(update.target, update.target + held)
    steps = ((tile, first), (loops, Store(held, value)), (tile, last))
    return Block("micro_kernel", (Alloc(registers), *(inside(around, (store,))[0] for around, store in steps)))
