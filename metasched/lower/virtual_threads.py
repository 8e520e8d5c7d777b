"""Makes each thread do the work of all its virtual threads, statement by statement."""

from dataclasses import replace

from metasched.ir.stmt import VECTORIZED, VTHREAD, Block, Body, For, Stmt, allocations, replace_buffers, transform, uses
from metasched.target import Target


def interleave_virtual_threads(kernel: Body, target: Target) -> Body:
    def change(stmt: Stmt) -> Body | None:
        if not isinstance(stmt, For) or stmt.kind != VTHREAD:
            return None
        private = [alloc.buffer for alloc in allocations(stmt.body, "local")]
        copies = {buffer: buffer.reshaped((stmt.count, *buffer.shape)) for buffer in private}
        return _sink(stmt, replace_buffers(stmt.body, copies, lambda access: (stmt.var, *access.indices)))

    return transform(kernel, change)


def _sink(virtual: For, body: Body) -> Body:
    """Moves the loop innermost, where operands that virtual threads have in common are loaded once."""

    def sunk(stmt: Stmt) -> Stmt:
        if not uses((stmt,), virtual.var):
            return stmt
        if isinstance(stmt, Block) and "vector_width" in stmt.attrs:  # its innermost loop becomes a vector
            return replace(stmt, body=(For(virtual.var, virtual.extent, stmt.body),))
        if isinstance(stmt, Block) or (isinstance(stmt, For) and stmt.kind != VECTORIZED):
            return replace(stmt, body=_sink(virtual, stmt.body))
        return For(virtual.var, virtual.extent, (stmt,))

    return tuple(map(sunk, body))
