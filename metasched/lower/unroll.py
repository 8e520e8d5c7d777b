"""Removes loops and dimensions of extent one, and decides which other loops are unrolled."""

from dataclasses import replace

from metasched.hardware.target import Target
from metasched.ir.expr import ZERO, Const, Var, variables
from metasched.ir.stmt import BINDINGS, SERIAL, UNROLLED, Alloc, Block, Body, For, If, Stmt, While, int_attr, without
from metasched.ir.trees import all_accesses, map_bodies, replace_buffers, statements, substitute_body, transform

_MAX_REGISTER_ARRAY = 256  # a larger array lives in memory however it is indexed


def drop_unit_extents(kernel: Body, target: Target) -> Body:
    unit_loops: set[Var] = set()

    def unwrap(stmt: Stmt) -> Body | None:
        is_plain = isinstance(stmt, For) and stmt.kind not in BINDINGS and not stmt.attrs
        if isinstance(stmt, For) and is_plain and stmt.extent == Const(1):
            unit_loops.add(stmt.var)
            return stmt.body
        return None

    kernel = transform(kernel, unwrap)
    kernel = substitute_body(kernel, dict.fromkeys(unit_loops, ZERO))
    tiles = [stmt.buffer for stmt in statements(kernel) if isinstance(stmt, Alloc) and 1 in stmt.buffer.shape]
    squeezed = {tile: tile.reshaped(extent for extent in tile.shape if extent > 1) for tile in tiles}
    return replace_buffers(kernel, squeezed, lambda a: [i for i, n in zip(a.indices, a.buffer.shape) if n > 1])


def unroll(kernel: Body, target: Target) -> Body:
    """Unrolls what `unroll_limit` allows and, on a GPU, every loop that indexes registers."""
    arrays = (a for a in all_accesses(kernel) if a.buffer.scope == "local" and a.buffer.size <= _MAX_REGISTER_ARRAY)
    needed = set(variables(*arrays)) if target.is_gpu else set()

    def visit(body: Body, limit: int) -> Body:
        return tuple(visit_stmt(stmt, limit) for stmt in body)

    def visit_stmt(stmt: Stmt, limit: int) -> Stmt:
        if not isinstance(stmt, For):
            return map_bodies(stmt, lambda body: visit(body, limit))
        limit = int_attr(stmt.attrs, "unroll_limit", limit)
        loop = replace(stmt, body=visit(stmt.body, limit), attrs=without(stmt.attrs, "unroll_limit"))
        is_free = loop.kind == SERIAL and isinstance(loop.extent, Const) and not loop.attrs
        return replace(loop, kind=UNROLLED) if is_free and (loop.var in needed or _work((loop,)) <= limit) else loop

    return visit(kernel, 0)


def _work(body: Body) -> float:
    """How many simple statements `body` runs."""
    work = 0.0
    for stmt in body:
        if isinstance(stmt, For):
            work += (stmt.count if isinstance(stmt.extent, Const) else float("inf")) * _work(stmt.body)
        else:
            work += _work(stmt.body) if isinstance(stmt, Block | If | While) else 1
    return work
