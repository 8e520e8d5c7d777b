"""Lets a kernel start while the one before it in its stream is finishing, up to its first use of global memory.

A product of few rows also loads its first weights before it waits, if its launch says that nothing writes to those.
Such a kernel is mostly latency, so its small operands are fetched into L2 meanwhile, and loaded together afterwards.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

from metasched.hardware.target import REGISTER_BYTES, Target
from metasched.ir.affine import affine
from metasched.ir.expr import (
    FALSE,
    TRUE,
    Access,
    Buffer,
    Const,
    Expr,
    Op,
    Var,
    accesses,
    all_of,
    first_lane,
    map_children,
    op,
    substitute,
    variables,
    zero,
)
from metasched.ir.extent import at_most, extent_of
from metasched.ir.loads import surely_read
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import simplify
from metasched.ir.stmt import UNROLLED, Alloc, Block, Body, Call, For, If, Let, Stmt, Store
from metasched.ir.trees import all_accesses, map_bodies, map_own_exprs, own_exprs, statements, written
from metasched.lower.launch import launch_loops, with_thread_loop

AWAIT, AWAIT_UNLESS_EARLY = "await_earlier_kernels", "await_unless_early"
_FIRST_CAPABILITY = 90  # with programmatic dependent launches
_REGISTERS_FOR_WEIGHTS, _REGISTERS_FOR_OTHERS, _FEW_REGISTERS = 24, 24, 64
_THREADS_PER_SM = 2048
_PIN = Call("pin_loads")

Turn = tuple[tuple[Var, int], ...]  # a value for each loop that a load depends on
Load = tuple[Access, Turn]


def can_overlap(target: Target) -> bool:
    return target.is_gpu and target.capability >= _FIRST_CAPABILITY


def overlap_launches(kernel: Body, target: Target) -> Body:
    if not can_overlap(target):
        return kernel
    blocks, threads = launch_loops(kernel)
    first = next((n for n, stmt in enumerate(threads.body) if _in_memory((stmt,))), 0)
    before, after = threads.body[:first], threads.body[first:]
    ranges = Ranges.of_extents({loop.var: extent_of(loop.extent) for loop in (blocks, threads)})
    weights, known = _weights(after, blocks.var), {blocks.var, threads.var}
    early = _Held(_loads(after, weights, known, (), is_sure=True), _REGISTERS_FOR_WEIGHTS, lambda _: TRUE)
    if not early.lets:
        return with_thread_loop(kernel, replace(threads, body=(*before, Call(AWAIT), *after)))
    is_one_wave = at_most(extent_of(blocks.extent) * threads.count, target.cores * _THREADS_PER_SM)
    others = {x.buffer for x in _in_memory(after)} - weights - written(after) if is_one_wave else set()
    small = _whole_buffers(list(_loads(after, others, known, (), is_sure=False)), ranges)
    late = _Held(small, _REGISTERS_FOR_OTHERS, lambda load: _is_inside(load, ranges))
    is_streamed = any(isinstance(x, Block) and "streamed" in x.attrs for x in statements(after))
    body = (
        *before,
        # Prefetches pass by L1, so those of all blocks would queue at a few lines of L2.
        *([If(op("eq", blocks.var, 0), tuple(late.prefetches))] if late.lets else []),
        Call(AWAIT_UNLESS_EARLY, (), {"streamed": True} if is_streamed else {}),
        *early.lets,
        _PIN,
        Call(AWAIT),
        *((*late.lets, _PIN) if late.lets else ()),
        *map(late.rewritten, map(early.rewritten, after)),
    )
    # A kernel can start early only if the one before it has left registers.
    sums = (x.buffer.size for x in threads.body if isinstance(x, Alloc) and x.buffer.scope == "local")
    cap = {"register_cap": _FEW_REGISTERS} if sum(sums) <= _FEW_REGISTERS // 2 else {}
    return (replace(blocks, body=(replace(threads, body=body),), attrs={**blocks.attrs, **cap}),)


def _in_memory(body: Body) -> list[Access]:
    return [access for access in all_accesses(body) if access.buffer.scope == "global"]


def _weights(body: Body, block: Var) -> set[Buffer]:
    """What blocks read a part of each, and is far larger than the results and than what all of them read."""
    results, reads = written(body), _in_memory(body)
    parted = {x.buffer for x in reads if block in variables(x)} - results
    others = {x.buffer for x in reads if not accesses(x.indices[0])} - parted  # of a cache, it stores only a row
    small = max((x.nbytes for x in others), default=0)
    return {x for x in parted if x.nbytes > 4 * small} if others - results else set()


class _Held:
    """Loads that are made ahead, as far as so many registers go. Each is made where its `guard` holds."""

    def __init__(self, loads: Iterable[Load], room: int, guard: Callable[[Access], Expr]) -> None:
        self._places: dict[Access, dict[Turn, Var]] = {}
        self.lets, self.prefetches, made = list[Stmt](), list[Stmt](), dict[Access, Var]()
        for load, turn in loads:
            if (test := guard(own := _at(load, turn))) == FALSE:
                continue
            if own not in made:
                if (room := room - _registers(load)) < 0:
                    break
                nothing = op("broadcast", zero(own.dtype), own.lanes) if own.lanes > 1 else zero(own.dtype)
                made[own] = Var(f"{load.buffer.name}_early", load.dtype, load.lanes)
                self.lets.append(Let(made[own], own if test == TRUE else op("select", test, own, nothing)))
                start = op("address", own.buffer.at(first_lane(own.indices[0])))
                self.prefetches.append(If(test, (Call("prefetch_line", (start,)),)))
            self._places.setdefault(load, {})[turn] = made[own]

    def rewritten(self, stmt: Stmt) -> Stmt:
        stmt = map_own_exprs(stmt, self._from_registers) if isinstance(stmt, Let | Store | If) else stmt
        return map_bodies(stmt, lambda body: tuple(map(self.rewritten, body)))

    def _from_registers(self, expr: Expr) -> Expr:
        """The choice is gone once the loops are unrolled."""
        if isinstance(expr, Op) and expr.name == "address":
            return expr
        if not isinstance(expr, Access) or expr not in self._places:
            return map_children(expr, self._from_registers)
        value: Expr = expr
        for turn, var in reversed(self._places[expr].items()):
            value = op("select", all_of(op("eq", loop, Const(n)) for loop, n in turn), var, value)
        return value


def _at(load: Access, turn: Turn) -> Access:
    return load.buffer.at(substitute(load.indices[0], {loop: Const(value) for loop, value in turn}))


def _registers(load: Access) -> int:
    return math.ceil(load.lanes * load.dtype.itemsize / REGISTER_BYTES)


def _is_inside(load: Access, ranges: Ranges) -> Expr:
    """It holds wherever the kernel makes the load, so that one's own conditions need not be known."""
    if not affine(start := first_lane(load.indices[0])).is_multiple_of(load.lanes):
        return FALSE
    return simplify(op("and", op("le", 0, start), op("le", start + load.lanes, load.buffer.size)), ranges)


def _whole_buffers(loads: list[Load], ranges: Ranges) -> list[Load]:
    """Those of the buffers that need the fewest registers, as far as they fit."""
    costs, room, taken = dict[Buffer, int](), _REGISTERS_FOR_OTHERS, set[Buffer]()
    for own in dict.fromkeys(_at(*each) for each in loads):
        costs[own.buffer] = costs.get(own.buffer, 0) + _registers(own) * (_is_inside(own, ranges) != FALSE)
    for buffer in sorted(costs, key=costs.__getitem__):
        taken |= {buffer} if (room := room - costs[buffer]) >= 0 else set()
    return [each for each in loads if each[0].buffer in taken]


def _loads(body: Body, buffers: Collection[Buffer], known: set[Var], turn: Turn, is_sure: bool) -> Iterator[Load]:
    """In the order in which they run: every turn of an unrolled loop, and the first of any other.

    If `is_sure`, only those that are made in any case.
    """
    for stmt in body if buffers else ():
        if isinstance(stmt, For) and isinstance(stmt.extent, Const):
            is_used = any(stmt.var in variables(x) for x in all_accesses(stmt.body) if x.buffer in buffers)
            for value in range(stmt.count if stmt.kind == UNROLLED and is_used else min(stmt.count, 1)):
                yield from _loads(stmt.body, buffers, known, (*turn, (stmt.var, value)), is_sure)
        if isinstance(stmt, Let | Store | If):
            reads = (x for expr in own_exprs(stmt) for x in (surely_read if is_sure else accesses)(expr))
            for load in (x for x in reads if x.buffer in buffers and not accesses(x.indices[0])):
                if (used := set(variables(load))) <= {*known, *dict(turn)}:
                    yield load, tuple(pair for pair in turn if pair[0] in used)
        if isinstance(stmt, Block) or (isinstance(stmt, If) and not is_sure):
            yield from _loads(stmt.body, buffers, known, turn, is_sure)
