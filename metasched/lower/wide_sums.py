"""Gives the tensor cores for float64 their own accumulators, which are rounded into a fragment when a sum is done."""

from typing import TypeGuard

from metasched.hardware.atoms import WIDE_MMA
from metasched.ir.dtype import DType
from metasched.ir.expr import ZERO, Buffer, Var, accesses, op, zero
from metasched.ir.stmt import UNROLLED, Alloc, Body, Call, Stmt, Store
from metasched.ir.trees import loop_nest, map_bodies, replace_buffers, statements, touches, transform

_BITS = DType.INT64  # of a float64, which programs have no arithmetic for


def with_wide_sums(body: Body) -> Body:
    """They last for the largest statement that does nothing else with the fragment."""
    return tuple(new for stmt in body for new in _widened(stmt))


def _widened(stmt: Stmt) -> Body:
    fragments = list(dict.fromkeys(accesses(x.args[0])[0].buffer for x in statements((stmt,)) if _is_product(x)))
    others = transform((stmt,), lambda x: () if _is_product(x) else None)
    if not fragments or any(touches(each, fragments) for each in others):
        return (map_bodies(stmt, with_wide_sums),)
    wide = {x: Buffer(f"{x.name}_wide", x.shape, _BITS, x.scope) for x in fragments}
    before, after = list[Stmt](), list[Stmt]()
    for fragment, sums in wide.items():
        loops = [(Var(f"x{dim}"), extent) for dim, extent in enumerate(sums.shape)]
        before += Alloc(sums), *loop_nest(loops, (Store(sums.at(*(var for var, _ in loops)), zero(_BITS)),), UNROLLED)
        firsts = (op("address", each.at(*[ZERO] * len(loops))) for each in (fragment, sums))
        after.append(Call("add_wide_sums", tuple(firsts), {"count": sums.size}))
    return *before, *replace_buffers((stmt,), wide, lambda access: access.indices), *after


def _is_product(stmt: Stmt) -> TypeGuard[Call]:
    return isinstance(stmt, Call) and stmt.name == WIDE_MMA.name
