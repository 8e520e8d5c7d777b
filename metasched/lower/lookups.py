"""Loads the indices of asynchronous copies ahead of their loops.

The compiler moves no load past a barrier or out of a condition, so each copy would first wait for its own index.
"""

import math
from collections.abc import Collection

from metasched.hardware.target import Target
from metasched.ir.expr import Access, Buffer, Const, Expr, Var, accesses, map_children, ravel, variables
from metasched.ir.loads import loaded_indices, within_bounds
from metasched.ir.stmt import SERIAL, UNROLLED, Alloc, Body, Call, For, Let, Stmt, Store
from metasched.ir.trees import loop_nest, map_bodies, map_own_exprs, statements, written

_COPIES, _MOST_REGISTERS = ("cp_async", "tma_load", "tma_stream"), 16


def load_indices_ahead(kernel: Body, target: Target) -> Body:
    """Each load leaves the outermost loop that it can. One in short unrolled loops takes a register for each turn."""
    changing = written(kernel)

    def visit(body: Body) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            is_loop = isinstance(stmt, For) and stmt.kind in (SERIAL, UNROLLED)
            if is_loop and any(isinstance(x, Call) and x.name in _COPIES for x in statements((stmt,))):
                stmt = (hoisting := _Hoisting(stmt, changing)).rewritten(stmt, ())
                result += hoisting.loads
            result.append(map_bodies(stmt, visit))
        return tuple(result)

    return visit(kernel)


class _Hoisting:
    def __init__(self, loop: Stmt, changing: Collection[Buffer]) -> None:
        self._own = {x.var for x in statements((loop,)) if isinstance(x, For | Let)}
        self._changing, self._held = changing, dict[tuple[Access, tuple[tuple[Var, int], ...]], Access]()
        self.loads: list[Stmt] = []

    def rewritten(self, stmt: Stmt, around: tuple[For, ...]) -> Stmt:
        def changed(expr: Expr) -> Expr:
            loads = {accesses(index)[0] for index in loaded_indices(expr)}

            def visit(node: Expr) -> Expr:
                """Outer loads come first, since they take those of their own indices along."""
                held = self._in_registers(node, around) if isinstance(node, Access) and node in loads else None
                return held or map_children(node, visit)

            return visit(expr)

        inner = (*around, stmt) if isinstance(stmt, For) else around
        stmt = map_own_exprs(stmt, changed) if around else stmt
        return map_bodies(stmt, lambda body: tuple(self.rewritten(each, inner) for each in body))

    def _in_registers(self, load: Access, around: tuple[For, ...]) -> Access | None:
        varying = self._own.intersection(variables(load))
        unrolled = (x for x in around if x.kind == UNROLLED and isinstance(x.extent, Const))
        turns = tuple((x.var, x.count) for x in unrolled if x.var in varying)
        is_steady = all(x.buffer.scope == "global" and x.buffer not in self._changing for x in accesses(load))
        counts = [count for _, count in turns]
        if len(turns) < len(varying) or math.prod(counts) > _MOST_REGISTERS or load.lanes > 1 or not is_steady:
            return None
        if (load, turns) not in self._held:
            registers = Buffer(f"{load.buffer.name}_ahead", (math.prod(counts),), load.dtype, "local")
            self._held[load, turns] = place = registers.at(ravel([var for var, _ in turns], counts))
            self.loads += Alloc(registers), *loop_nest(turns, (Store(place, within_bounds(load)),), UNROLLED)
        return self._held[load, turns]
