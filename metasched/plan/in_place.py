"""Gives an output the memory of the input that it updates."""

from collections.abc import Mapping
from functools import partial
from itertools import groupby

from metasched.ir.expr import Buffer, Expr, Var, accesses, as_expr, op, rewrite, unravel
from metasched.ir.extent import ceil_div
from metasched.ir.stmt import BLOCK, THREAD, Alloc, Body, For, If, Let, Store
from metasched.ir.trees import (
    all_accesses,
    map_bodies,
    map_exprs,
    replace_buffers,
    statements,
    touches,
    transform,
    written,
)

_THREADS = 256


def updating(body: Body, output: Buffer, old: Buffer) -> Body:
    """Its caller passes one array for both. If some old element is needed after its update, all are copied first."""
    if _reads_before_writing(body, output, old):
        return renamed(_with_old_elements(body, output, old), {old: output})
    copy, size = Buffer(f"{old.name}_before", output.shape, old.dtype), output.size
    block, thread = Var("block"), Var("thread")
    index = unravel(place := block * _THREADS + thread, output.shape)
    is_gpu = any(isinstance(stmt, For) and stmt.kind == BLOCK for stmt in statements(body))
    each = If(op("lt", place, size), (Store(copy.at(*index), output.at(*index)),))
    threads = For(thread, as_expr(_THREADS), (each,), THREAD if is_gpu else "serial")
    return (
        Alloc(copy),
        For(block, as_expr(ceil_div(size, _THREADS)), (threads,), BLOCK if is_gpu else "serial"),
        *renamed(body, {old: copy}),
    )


def _reads_before_writing(body: Body, output: Buffer, old: Buffer) -> bool:
    """Only the one store of an element and those beside it may read it, in the first kernel that writes any."""
    first = next(n for n, kernel in enumerate(body) if output in written((kernel,)))
    if any(touches(kernel, [old]) for kernel in body[first + 1 :]):
        return False
    reads, written_at = ([x for x in all_accesses(body[first : first + 1]) if x.buffer is y] for y in (old, output))
    if not reads or len(written_at) != 1 or any(map(accesses, written_at[0].indices)):
        return not reads
    beside = all_accesses(_beside_store(body[first : first + 1], output))
    return reads == [old.at(*written_at[0].indices)] * sum(x.buffer is old for x in beside)


def _beside_store(body: Body, output: Buffer) -> Body:
    """The output's store, with the stores and declarations that come directly before and after it."""
    bodies = (getattr(stmt, part, ()) for stmt in statements(body) for part in ("body", "orelse"))
    groups = (pair for each in bodies for pair in groupby(each, lambda stmt: isinstance(stmt, Store | Let)))
    return next((own for is_plain, group in groups if is_plain and output in written(own := tuple(group))), ())


def _with_old_elements(body: Body, output: Buffer, old: Buffer) -> Body:
    """Where a later store needs an element as it was, it is loaded before its update."""

    def loaded(inner: Body) -> Body:
        for place, stmt in enumerate(inner):
            if isinstance(stmt, Store) and stmt.target.buffer is output:
                read, kept = old.at(*stmt.target.indices), Var(f"{old.name}_before", old.dtype)
                if read in all_accesses(later := inner[place + 1 :]):
                    held: dict[Expr, Expr] = {read: kept}
                    rest = map_exprs((stmt, *later), partial(rewrite, change=held.get))
                    return *inner[:place], Let(kept, read), *rest
        return inner

    return transform(body, lambda stmt: (map_bodies(stmt, loaded),))


def renamed(body: Body, buffers: Mapping[Buffer, Buffer]) -> Body:
    return replace_buffers(body, buffers, lambda access: access.indices)
