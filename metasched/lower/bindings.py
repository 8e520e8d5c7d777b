"""Gives a kernel the form that a GPU launches: one loop over blocks around one loop over threads."""

import math
from dataclasses import replace
from functools import partial

from metasched.errors import BuildError
from metasched.hardware.target import Target
from metasched.ir.evaluate import are_distinct
from metasched.ir.expr import Const, Var, accesses, all_of, as_expr, op, unravel
from metasched.ir.extent import extent_of
from metasched.ir.stmt import (
    BLOCK,
    BLOCKS,
    THREAD,
    THREADS,
    WARPGROUP,
    Alloc,
    AllReduce,
    Block,
    Body,
    Call,
    For,
    If,
    Let,
    Stmt,
    Store,
    without,
)
from metasched.ir.trees import (
    allocations,
    inside,
    is_barrier,
    map_bodies,
    perfect_nest,
    replace_buffers,
    statements,
    substitute_body,
    transform,
    varies,
    written,
)

_THREAD_KINDS = (*THREADS, WARPGROUP)
_BARRIER = Call("barrier")


def hoist_bound_loops(kernel: Body, target: Target) -> Body:
    """Moves the bound loops outermost, one for each binding and the fastest last."""
    blocks, body = _block_loops(kernel)
    threads: dict[str, For] = {}
    for loop in statements(body):
        if (
            isinstance(loop, For)
            and loop.kind in _THREAD_KINDS
            and threads.setdefault(loop.kind, loop).count != loop.count
        ):
            raise BuildError(f"the loops of one kernel that are bound to {loop.kind} must have the same extent")
    if WARPGROUP in threads and len(threads) > 1:
        raise BuildError("a kernel binds loops to warpgroups or to threads, not to both")
    if threads:
        body = _without_idle_barriers(_for_whole_block(body, threads))
    body = _mark_fills(body, {loop.var for loop in threads.values()}, diverges=False)
    outer = sorted(blocks, key=lambda loop: BLOCKS.index(loop.kind)) or [For(Var("block"), Const(1), (), BLOCK)]
    inner = [threads[kind] for kind in _THREAD_KINDS if kind in threads] or [For(Var("thread"), Const(1), (), THREAD)]
    return inside(outer + inner, body)


def fuse_bound_loops(kernel: Body, target: Target) -> Body:
    """Joins the y and z dimensions of a launch with x, as the hardware numbers them."""
    loops = perfect_nest(kernel)[0]
    blocks, threads = ([loop for loop in loops if loop.kind in kinds] for kinds in (BLOCKS, _THREAD_KINDS))
    body = threads[-1].body
    for group, name, kind in (threads, "thread", THREAD), (blocks, "block", BLOCK):
        if [loop.kind for loop in group] in ([kind], [WARPGROUP]):
            body = (replace(group[0], body=body),)
            continue
        var, extents = Var(name), [extent_of(loop.extent) for loop in group]
        body = substitute_body(body, {loop.var: part for loop, part in zip(group, unravel(var, extents))})
        attrs = {key: value for loop in group for key, value in loop.attrs.items()}
        body = (For(var, as_expr(math.prod(extents)), body, kind, attrs),)
    return body


def _has_loops(stmt: Stmt, kinds: tuple[str, ...]) -> bool:
    return any(isinstance(inner, For) and inner.kind in kinds for inner in statements((stmt,)))


def _block_loops(body: Body) -> tuple[list[For], Body]:
    """The loops over blocks, and the rest of the kernel without them."""
    if not any(_has_loops(stmt, BLOCKS) for stmt in body):
        return [], body
    *allocs, last = body
    is_outermost = isinstance(last, Block) or (isinstance(last, For) and last.kind in BLOCKS)
    if not is_outermost or not all(
        isinstance(x, Alloc) or (isinstance(x, Let) and not accesses(x.value)) for x in allocs
    ):
        raise BuildError(
            "blocks cannot wait for each other, so the loops bound to them must be a kernel's outermost,"
            " after no value that is read from memory"
        )
    assert isinstance(last, For | Block)
    inner, rest = _block_loops(last.body)
    return [last, *inner] if isinstance(last, For) else inner, (*allocs, *rest)


def _for_whole_block(body: Body, threads: dict[str, For]) -> Body:
    """Code outside the thread loops, as every thread runs it. Barriers keep it in order."""
    outside = {alloc.buffer for alloc in allocations(body, "local") if alloc in body}
    body = replace_buffers(body, {b: replace(b, scope="shared") for b in outside}, lambda access: access.indices)
    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, Alloc | Let) or is_barrier(stmt) or _is_cooperative(stmt, set()):
            result.append(stmt)
        elif isinstance(stmt, For) and stmt.kind in _THREAD_KINDS:
            result += [_BARRIER, *_inside_thread_loops(stmt, threads), _BARRIER]
        elif _has_loops(stmt, _THREAD_KINDS) or any(map(is_barrier, statements((stmt,)))):
            result.append(map_bodies(stmt, lambda inner: _for_whole_block(inner, threads)))
        else:
            result += [_BARRIER, If(all_of(op("eq", loop.var, 0) for loop in threads.values()), (stmt,)), _BARRIER]
    return tuple(stmt for stmt, before in zip(result, [None, *result]) if stmt is not _BARRIER or before is not stmt)


def _inside_thread_loops(outermost: For, threads: dict[str, For]) -> Body:
    loops = perfect_nest((outermost,))[0][: len(threads)]
    if {loop.kind for loop in loops} != threads.keys():
        raise BuildError(f"the loops bound to {' and '.join(threads)} must stand directly inside each other")
    renamed = {loop.var: threads[loop.kind].var for loop in loops if loop is not threads[loop.kind]}
    if not renamed:
        return loops[-1].body

    def rename(stmt: Stmt) -> Body | None:
        return (replace(stmt, over=renamed.get(stmt.over, stmt.over)),) if isinstance(stmt, AllReduce) else None

    return transform(substitute_body(loops[-1].body, renamed), rename)


def _without_idle_barriers(body: Body) -> Body:
    """Drops added barriers that have no work before them, or none after."""
    changed = written(body)

    def is_idle(stmt: Stmt) -> bool:
        is_constant = isinstance(stmt, Let) and changed.isdisjoint(read.buffer for read in accesses(stmt.value))
        return is_constant or stmt is _BARRIER or isinstance(stmt, Alloc)

    busy = [n for n, stmt in enumerate(body) if not is_idle(stmt)]
    return tuple(stmt for n, stmt in enumerate(body) if stmt is not _BARRIER or (busy and busy[0] < n < busy[-1]))


def _mark_fills(body: Body, varying: set[Var], diverges: bool) -> Body:
    """Marks the copies into shared memory that all threads would make alike. Later passes share those out."""
    result: list[Stmt] = []
    for stmt in body:
        differs = varies(stmt, varying)
        if isinstance(stmt, Let) and differs:
            varying = varying | {stmt.var}
        if isinstance(stmt, Block):
            is_fill = not diverges and _is_cooperative(stmt, varying)
            stmt = replace(
                stmt, attrs={**without(stmt.attrs, "cooperative"), **({"cooperative": True} if is_fill else {})}
            )
        result.append(map_bodies(stmt, partial(_mark_fills, varying=varying, diverges=diverges or differs)))
    return tuple(result)


def _is_cooperative(stmt: Stmt, varying: set[Var]) -> bool:
    """Whether it is a block that writes each of some shared elements once, and the same for every thread."""
    loops, body = perfect_nest(stmt.body if isinstance(stmt, Block) else ())
    if len(body) != 1 or not isinstance(store := body[0], Store) or (tile := store.target.buffer).scope != "shared":
        return False
    if varies(store, varying) or any(read.buffer is tile for read in accesses(store.value)):
        return False
    return all(loop.kind not in _THREAD_KINDS for loop in loops) and are_distinct(store.target, loops)
