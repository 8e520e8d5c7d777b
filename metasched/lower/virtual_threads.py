"""Makes each thread do the work of all its virtual threads, statement by statement."""

from dataclasses import replace

from metasched.hardware.target import Target
from metasched.ir.expr import variables
from metasched.ir.stmt import VECTORIZED, VTHREAD, Block, Body, For, Let, Stmt
from metasched.ir.trees import allocations, replace_buffers, statements, transform, uses, varies, written


def interleave_virtual_threads(kernel: Body, target: Target) -> Body:
    def change(stmt: Stmt) -> Body | None:
        if not isinstance(stmt, For) or stmt.kind != VTHREAD:
            return None
        scopes = ["local"] if _fills_alike(stmt) else ["local", "shared"]
        private = [alloc.buffer for scope in scopes for alloc in allocations(stmt.body, scope)]
        copies = {buffer: buffer.reshaped((stmt.count, *buffer.shape)) for buffer in private}
        return _sink(stmt, replace_buffers(stmt.body, copies, lambda access: (stmt.var, *access.indices)))

    return transform(kernel, change)


def _fills_alike(virtual: For) -> bool:
    """Whether all virtual threads would put the same in shared memory, so that one copy serves them."""
    varying = {virtual.var, *(stmt.var for stmt in statements(virtual.body) if isinstance(stmt, Let))}
    return not any(
        varies(stmt, varying) and any(buffer.scope == "shared" for buffer in written((stmt,)))
        for stmt in statements(virtual.body)
    )


def _sink(virtual: For, body: Body) -> Body:
    """Moves the loop innermost, where operands that virtual threads have in common are loaded once."""

    def sunk(stmt: Stmt) -> Stmt:
        if not uses((stmt,), virtual.var):
            return stmt
        if isinstance(stmt, Block) and "vector_width" in stmt.attrs:  # its innermost loop becomes a vector
            return replace(stmt, body=(For(virtual.var, virtual.extent, stmt.body),))
        if isinstance(stmt, Block) or (
            isinstance(stmt, For) and stmt.kind != VECTORIZED and virtual.var not in variables(stmt.extent)
        ):
            return replace(stmt, body=_sink(virtual, stmt.body))
        return For(virtual.var, virtual.extent, (stmt,))

    # A variable that differs between virtual threads holds the rest of its body together.
    cut = next((n for n, stmt in enumerate(body) if isinstance(stmt, Let) and uses((stmt,), virtual.var)), len(body))
    return *map(sunk, body[:cut]), *([For(virtual.var, virtual.extent, body[cut:])] if body[cut:] else [])
