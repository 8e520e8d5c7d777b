"""Shares out the copies of tiles among threads and vector lanes, and makes them asynchronous where asked."""

import math
from dataclasses import replace
from functools import partial

from metasched.hardware.atoms import CP_ASYNC_BYTES
from metasched.hardware.target import Target
from metasched.ir.expr import Access, Const, Expr, Var, first_lane, op, unmasked, unravel
from metasched.ir.stmt import (
    SERIAL,
    UNROLLED,
    VECTORIZED,
    Attrs,
    Block,
    Body,
    Call,
    For,
    If,
    Stmt,
    Store,
    int_attr,
    without,
)
from metasched.ir.trees import all_accesses, loop_nest, perfect_nest, substitute_body, transform, written
from metasched.lower.launch import launch_loops
from metasched.lower.pipelines import fills_shared

_MAX_UNROLLED_TURNS = 16


def distribute_copies(kernel: Body, target: Target) -> Body:
    def change(stmt: Stmt) -> Body | None:
        if not isinstance(stmt, Block):
            return None
        width = int_attr(stmt.attrs, "vector_width", 1)
        if fills_shared(stmt):
            threads = launch_loops(kernel)[1]
            count = int_attr(stmt.attrs, "threads", threads.count)
            body = _cooperative(stmt.body, width, threads.var % count, count)
        else:
            body = _in_vectors(stmt.body, width)
        return (Block(stmt.name, body, without(stmt.attrs, "vector_width", "cooperative", "threads", "engine")),)

    return transform(kernel, change)


def _cooperative(body: Body, width: int, thread: Expr, threads: int) -> Body:
    loops, inner = perfect_nest(body)
    size = math.prod(loop.count for loop in loops)
    width = width if size % width == 0 else 1
    turn, lane, turns = Var("turn"), Var("lane"), -(-size // (width * threads))
    vector = turn * threads + thread
    point = unravel(vector * width + lane, [loop.count for loop in loops])
    inner = substitute_body(inner, {loop.var: value for loop, value in zip(loops, point)})
    guarded = If(op("lt", vector, size // width), loop_nest([(lane, width)], inner, VECTORIZED))
    return loop_nest([(turn, turns)], (guarded,), UNROLLED if turns <= _MAX_UNROLLED_TURNS else SERIAL)


def _in_vectors(body: Body, width: int) -> Body:
    if width == 1 or len(body) != 1 or not isinstance(loop := body[0], For):
        return body
    if len(loop.body) == 1 and isinstance(loop.body[0], For):
        return (replace(loop, body=_in_vectors(loop.body, width)),)
    changed = written(loop.body)
    is_plain = sum(access.buffer in changed for access in all_accesses(loop.body)) == 1  # no step reads another's work
    if loop.kind not in (SERIAL, UNROLLED) or not isinstance(loop.extent, Const) or not is_plain:
        return body
    width, lane = math.gcd(width, loop.count), Var("lane")
    inner = loop_nest([(lane, width)], substitute_body(loop.body, {loop.var: loop.var * width + lane}), VECTORIZED)
    return (replace(loop, extent=Const(loop.count // width), body=inner),)


def issue_async_copies(kernel: Body, target: Target) -> Body:
    """In an asynchronous block, a store that only moves 4, 8 or 16 bytes, or zeros, becomes a cp.async."""

    def to_cp_async(attrs: Attrs, stmt: Stmt) -> Body | None:
        if not isinstance(stmt, Store):
            return None
        condition, source = unmasked(stmt.value)
        nbytes = source.lanes * source.dtype.itemsize
        if not isinstance(source, Access) or source.buffer.scope != "global" or nbytes not in CP_ASYNC_BYTES:
            return None
        # With a false condition nothing is read, but the address is kept inside the tensor all the same.
        origin = source.buffer.at(op("select", condition, first_lane(source.indices[0]), 0))
        addresses = op("address", stmt.target.buffer.at(first_lane(stmt.target.indices[0]))), op("address", origin)
        return (Call("cp_async", (*addresses, condition), {"bytes": nbytes, **attrs}),)

    def change(stmt: Stmt) -> Body | None:
        if not isinstance(stmt, Block) or "asynchronous" not in stmt.attrs:
            return None
        cached = {"cached": True} if stmt.attrs.get("cached") else {}
        body = transform(stmt.body, partial(to_cp_async, cached)) if stmt.attrs["asynchronous"] else stmt.body
        return (Block(stmt.name, body, without(stmt.attrs, "asynchronous")),)

    return transform(kernel, change)
