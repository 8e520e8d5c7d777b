"""Orders a block's threads around their shared tiles: with barriers alone, or ahead of time with cp.async."""

from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from metasched.errors import BuildError
from metasched.hardware.target import Target
from metasched.ir.expr import Buffer, Const, Expr, Var, accesses, op, variables
from metasched.ir.stmt import UNROLLED, Alloc, Block, Body, Call, For, If, Let, Stmt, int_attr, without
from metasched.ir.trees import all_accesses, all_exprs, map_bodies, replace_buffers, substitute_body, written

_BARRIER = Call("barrier")


def fills_shared(stmt: Stmt) -> bool:
    return isinstance(stmt, Block) and "cooperative" in stmt.attrs


def is_specialized(stmt: Stmt) -> bool:
    """Whether it is a loop whose tiles a producer warpgroup fills."""
    return isinstance(stmt, For) and bool(stmt.attrs.get("specialize"))


class Ring(NamedTuple):
    """The body of a pipelined loop, with a slot of each tile for every stage; `slot` says which is meant."""

    depth: int
    slot: Var
    allocs: Body
    copies: tuple[Block, ...]
    work: Body

    @property
    def tiles(self) -> set[Buffer]:
        return written(self.copies)

    @staticmethod
    def of(loop: For) -> "Ring":
        depth, slot = int_attr(loop.attrs, "pipeline"), Var("slot")
        tiles = [stmt.buffer for stmt in loop.body if isinstance(stmt, Alloc) and stmt.buffer.scope == "shared"]
        slotted = {tile: tile.reshaped((depth, *tile.shape)) for tile in tiles}
        body = replace_buffers(loop.body, slotted, lambda access: (slot, *access.indices))
        allocs = tuple(stmt for stmt in body if isinstance(stmt, Alloc) and stmt.buffer.scope == "shared")
        copies = tuple(stmt for stmt in body if isinstance(stmt, Block) and fills_shared(stmt))
        work = tuple(stmt for stmt in body if stmt not in allocs + copies)
        lets = {stmt.var for stmt in work if isinstance(stmt, Let)}
        touched = {access.buffer for access in all_accesses(copies)}
        is_movable = not touched & written(work) and lets.isdisjoint(variables(*all_exprs(copies)))
        is_own = written(copies) <= set(slotted.values()) and _are_independent(copies)
        if not (is_movable and is_own) or accesses(loop.extent):
            raise BuildError(
                "a pipelined loop needs an extent that reads no memory, and tiles of its own that are each filled"
                " once, from nothing that the loop computes"
            )
        return Ring(depth, slot, allocs, copies, work)


def expand_pipelines(kernel: Body, target: Target) -> Body:
    def synchronised(stmt: Stmt) -> Body:
        if isinstance(stmt, For) and int_attr(stmt.attrs, "pipeline") > 1:
            ring = Ring.of(stmt)
            return _prefetching(stmt, ring._replace(work=visit(ring.work)), target)
        if isinstance(stmt, For):
            stmt = replace(stmt, attrs=without(stmt.attrs, "pipeline"))
        return (map_bodies(stmt, visit),)

    def visit(body: Body) -> Body:
        result: list[Stmt] = []
        for needs_barriers, run in groupby(body, _is_filled_by_all):
            inside = tuple(new for stmt in run for new in synchronised(stmt))
            # The first barrier waits for the readers of the last tiles; the others, for the writers of these.
            for fills in ([inside] if _are_independent(inside) else zip(inside)) if needs_barriers else ():
                result += [_BARRIER, *fills]
            result += [_BARRIER] if needs_barriers else inside
        return tuple(result)

    return visit(kernel)


def _are_independent(fills: Body) -> bool:
    touched = [access.buffer for access in all_accesses(fills)]
    return all(touched.count(tile) == 1 for tile in written(fills))


def _is_filled_by_all(stmt: Stmt) -> bool:
    """A copy that names its own `threads` belongs to a producer, which has mbarriers."""
    return isinstance(stmt, Block) and fills_shared(stmt) and "threads" not in stmt.attrs


def _prefetching(loop: For, ring: Ring, target: Target) -> Body:
    first, ahead = Var("first"), ring.depth - 1
    asynchronous = target.capability >= 80
    copies = tuple(replace(copy, attrs={**copy.attrs, "asynchronous": asynchronous}) for copy in ring.copies)

    def fetch(step: Expr) -> Body:
        # A group is committed even when it is empty, so that the number in flight is always the same.
        moved = substitute_body(copies, {loop.var: step, ring.slot: step % ring.depth})
        return If(op("lt", step, loop.extent), moved), Call("cp_async_commit")

    steady = (
        Call("cp_async_wait", attrs={"pending": ahead - 1}),
        _BARRIER,  # this step's tiles have landed, and nobody still reads the slot that is refilled next
        *fetch(loop.var + ahead),
        *substitute_body(ring.work, {ring.slot: loop.var % ring.depth}),
    )
    prologue = For(first, Const(ahead), fetch(first), UNROLLED)
    return *ring.allocs, _BARRIER, prologue, For(loop.var, loop.extent, steady, attrs={"rolled": True})
