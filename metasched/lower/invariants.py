"""Computes before a loop what all of its steps would compute alike, such as the scale of a row.

A C compiler cannot: within a parallel loop, it no longer knows that the stores leave the inputs alone.
"""

from dataclasses import replace

from metasched.hardware.target import Target
from metasched.ir.expr import Const, Expr, Op, Var, accesses, map_children, variables
from metasched.ir.stmt import PARALLEL, Alloc, Body, For, Let, Stmt, Store
from metasched.ir.trees import statements, transform, written


def hoist_invariants(kernel: Body, target: Target) -> Body:
    return transform(kernel, _hoisted)


def _hoisted(loop: Stmt) -> Body | None:
    """Only what is sure to be evaluated moves: nothing under a condition, and nothing from a loop with no steps."""
    if not isinstance(loop, For) or loop.kind == PARALLEL or not isinstance(loop.extent, Const) or loop.count < 1:
        return None
    changing = written(loop.body) | {stmt.buffer for stmt in statements(loop.body) if isinstance(stmt, Alloc)}
    varying = {loop.var, *(stmt.var for stmt in loop.body if isinstance(stmt, Let))}
    moved: dict[Expr, Var] = {}

    def lifted(expr: Expr) -> Expr:
        if not isinstance(expr, Op):
            return expr
        is_steady = varying.isdisjoint(variables(expr)) and changing.isdisjoint(x.buffer for x in accesses(expr))
        if is_steady and expr.dtype.is_float and expr.lanes == 1:
            return moved.setdefault(expr, Var("steady", expr.dtype))
        return expr if expr.name in ("select", "and", "or") else map_children(expr, lifted)

    body = tuple(replace(x, value=lifted(x.value)) if isinstance(x, Store | Let) else x for x in loop.body)
    return (*(Let(var, value) for value, var in moved.items()), replace(loop, body=body)) if moved else None
