"""Gives an output the memory of the input that it updates."""

from collections.abc import Mapping

from metasched.ir.expr import Buffer, Var, accesses, as_expr, op, unravel
from metasched.ir.extent import ceil_div
from metasched.ir.stmt import BLOCK, THREAD, Alloc, Body, For, If, Store
from metasched.ir.trees import all_accesses, replace_buffers, statements, stores, touches, written

_THREADS = 256


def updating(body: Body, output: Buffer, old: Buffer) -> Body:
    """Its caller passes one array for both. If some old element is needed after its update, all are copied first."""
    if _reads_before_writing(body, output, old):
        return renamed(body, {old: output})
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
    """Only the one store of an element may read it, in the first kernel that writes any."""
    first = next(n for n, kernel in enumerate(body) if output in written((kernel,)))
    if any(touches(kernel, [old]) for kernel in body[first + 1 :]):
        return False
    reads, written_at = ([x for x in all_accesses(body[first : first + 1]) if x.buffer is y] for y in (old, output))
    if not reads or len(written_at) != 1 or any(map(accesses, written_at[0].indices)):
        return not reads
    in_store = all_accesses(tuple(x for x in stores(body[first : first + 1]) if x.target.buffer is output))
    return reads == [old.at(*written_at[0].indices)] * sum(x.buffer is old for x in in_store)


def renamed(body: Body, buffers: Mapping[Buffer, Buffer]) -> Body:
    return replace_buffers(body, buffers, lambda access: access.indices)
