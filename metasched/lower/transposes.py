"""Cuts a CPU's copy that transposes into small squares, which are read and written a vector at a time."""

from dataclasses import replace

from metasched.hardware.target import Target
from metasched.ir.affine import affine
from metasched.ir.expr import Access, Buffer, Const, Var, accesses, substitute, variables
from metasched.ir.stmt import SERIAL, UNROLLED, VECTORIZED, Alloc, Body, For, Stmt, Store
from metasched.ir.trees import loop_nest, substitute_body, transform

_SIDE = 4  # C compilers turn a larger square with more instructions for each element


def transpose_in_squares(kernel: Body, target: Target) -> Body:
    return transform(kernel, _in_squares)


def _in_squares(outer: Stmt) -> Body | None:
    match outer:
        case For(body=(For(body=(Store() as store,)) as inner,)) if _is_plain(outer) and _is_plain(inner):
            pass
        case _:
            return None
    pair = outer.var, inner.var
    if not (way := next((each for each in (pair, pair[::-1]) if _transposes(store, *each)), None)):
        return None
    whole = replace(inner, extent=Const(inner.count // _SIDE), body=_square(store, *way))
    row = Var(outer.var.name)
    ends = substitute_body(_rest(inner), {outer.var: outer.var * _SIDE + row})
    body = whole, *(loop_nest([(row, _SIDE)], ends) if ends else ())
    return replace(outer, extent=Const(outer.count // _SIDE), body=body), *_rest(outer)


def _is_plain(loop: For) -> bool:
    return loop.kind == SERIAL and not loop.attrs and isinstance(loop.extent, Const) and loop.count >= _SIDE


def _transposes(store: Store, read_along: Var, written_along: Var) -> bool:
    """Also that its steps may run in any order: each writes an element of its own, which none reads."""
    target, reads = store.target, accesses(store.value)
    if not reads or any(map(accesses, target.indices)) or any(read.buffer is target.buffer for read in reads):
        return False
    is_own = any(_steps_by_one(target, dim, read_along) for dim in range(len(target.indices) - 1))
    return is_own and _runs_along(target, written_along) and all(_runs_along(read, read_along) for read in reads)


def _runs_along(access: Access, var: Var) -> bool:
    return bool(access.indices) and _steps_by_one(access, len(access.indices) - 1, var)


def _steps_by_one(access: Access, dim: int, var: Var) -> bool:
    """Whether that index grows by one with `var`, and nothing else changes."""
    others = [*access.indices[:dim], *access.indices[dim + 1 :], *affine(access.indices[dim] - var).terms]
    return var not in variables(*others)


def _square(store: Store, read_along: Var, written_along: Var) -> Body:
    square, row, column = Buffer("square", (_SIDE, _SIDE), store.target.dtype, "local"), Var("row"), Var("column")
    places = {written_along: written_along * _SIDE + row, read_along: read_along * _SIDE + column}
    load = loop_nest([(column, _SIDE)], (Store(square.at(row, column), substitute(store.value, places)),), VECTORIZED)
    again = {row: Var(row.name), column: Var(column.name)}
    turn = substitute_body(substitute_body((Store(store.target, square.at(row, column)),), places), again)
    turns = loop_nest([(again[column], _SIDE)], loop_nest([(again[row], _SIDE)], turn), UNROLLED)
    return Alloc(square), *loop_nest([(row, _SIDE)], load, UNROLLED), *turns


def _rest(loop: For) -> Body:
    """Its steps after the last whole square."""
    step, count = Var(loop.var.name), loop.count % _SIDE
    body = substitute_body(loop.body, {loop.var: step + (loop.count - count)})
    return loop_nest([(step, count)], body) if count else ()
