"""Lets a kernel start while the one before it in its stream is finishing, up to its first use of global memory.

A product of few rows also loads its first weights before it waits, if its launch says that nothing writes to those.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from metasched.hardware.target import REGISTER_BYTES, Target
from metasched.ir.expr import (
    Access,
    Buffer,
    Const,
    Expr,
    Var,
    accesses,
    all_of,
    map_children,
    op,
    substitute,
    variables,
)
from metasched.ir.loads import surely_read
from metasched.ir.stmt import UNROLLED, Block, Body, Call, For, Let, Stmt, Store
from metasched.ir.trees import all_accesses, map_bodies, map_own_exprs, statements, written
from metasched.lower.launch import launch_loops, with_thread_loop

AWAIT, AWAIT_UNLESS_EARLY = "await_earlier_kernels", "await_unless_early"
_FIRST_CAPABILITY = 90  # with programmatic dependent launches
_MOST_REGISTERS = 24

Turn = tuple[tuple[Var, int], ...]  # a value for each loop that a load depends on


def can_overlap(target: Target) -> bool:
    return target.is_gpu and target.capability >= _FIRST_CAPABILITY


def overlap_launches(kernel: Body, target: Target) -> Body:
    if not can_overlap(target):
        return kernel
    blocks, threads = launch_loops(kernel)
    first = next((n for n, stmt in enumerate(threads.body) if _in_memory((stmt,))), 0)
    before, after = threads.body[:first], threads.body[first:]
    early = _EarlyLoads(after, _weights(after, blocks.var), {blocks.var, threads.var})
    body = *before, *early.statements, Call(AWAIT), *map(early.rewritten, after)
    return with_thread_loop(kernel, replace(threads, body=body))


def _in_memory(body: Body) -> list[Access]:
    return [access for access in all_accesses(body) if access.buffer.scope == "global"]


def _weights(body: Body, block: Var) -> set[Buffer]:
    """What blocks read a part of each, and is far larger than the results and than what all of them read."""
    results, reads = written(body), _in_memory(body)
    parted = {x.buffer for x in reads if block in variables(x)} - results
    others = {x.buffer for x in reads if not accesses(x.indices[0])} - parted  # of a cache, it stores only a row
    small = max((x.nbytes for x in others), default=0)
    return {x for x in parted if x.nbytes > 4 * small} if others - results else set()


class _EarlyLoads:
    """Those of the first turns, as far as the registers go. Each replaces a load that would be made in any case."""

    def __init__(self, body: Body, weights: set[Buffer], known: set[Var]) -> None:
        self._held: dict[Access, dict[Turn, Var]] = {}
        lets, room = list[Stmt](), _MOST_REGISTERS
        for load, turn in dict.fromkeys(_sure_loads(body, weights, known, ())):
            if (room := room - math.ceil(load.lanes * load.dtype.itemsize / REGISTER_BYTES)) < 0:
                break
            var = self._held.setdefault(load, {})[turn] = Var(f"{load.buffer.name}_early", load.dtype, load.lanes)
            lets.append(Let(var, substitute(load, {loop: Const(value) for loop, value in turn})))
        attrs = (
            {"streamed": True} if any(isinstance(x, Block) and "streamed" in x.attrs for x in statements(body)) else {}
        )
        self.statements: Body = (Call(AWAIT_UNLESS_EARLY, (), attrs), *lets, Call("pin_loads")) if lets else ()

    def rewritten(self, stmt: Stmt) -> Stmt:
        stmt = map_own_exprs(stmt, self._from_registers) if isinstance(stmt, Let | Store) and self._held else stmt
        return map_bodies(stmt, lambda body: tuple(map(self.rewritten, body))) if self._held else stmt

    def _from_registers(self, expr: Expr) -> Expr:
        """The choice is gone once the loops are unrolled."""
        if not isinstance(expr, Access) or expr not in self._held:
            return map_children(expr, self._from_registers)
        value: Expr = expr
        for turn, var in reversed(self._held[expr].items()):
            value = op("select", all_of(op("eq", loop, Const(n)) for loop, n in turn), var, value)
        return value


def _sure_loads(body: Body, weights: set[Buffer], known: set[Var], turn: Turn) -> Iterator[tuple[Access, Turn]]:
    """In the order in which they run: every turn of an unrolled loop, and the first of any other."""
    for stmt in body if weights else ():
        if isinstance(stmt, Block):
            yield from _sure_loads(stmt.body, weights, known, turn)
        elif isinstance(stmt, For) and isinstance(stmt.extent, Const):
            is_used = any(stmt.var in variables(x) for x in all_accesses(stmt.body) if x.buffer in weights)
            for value in range(stmt.count if stmt.kind == UNROLLED and is_used else min(stmt.count, 1)):
                yield from _sure_loads(stmt.body, weights, known, (*turn, (stmt.var, value)))
        elif isinstance(stmt, Let | Store):
            for load in (x for x in surely_read(stmt.value) if x.buffer in weights and not accesses(x.indices[0])):
                if (used := set(variables(load))) <= {*known, *dict(turn)}:
                    yield load, tuple(pair for pair in turn if pair[0] in used)
