"""Lets the first wgmma of a sum overwrite its accumulators, where threads would otherwise clear them at every step."""

import math
from collections.abc import Callable
from dataclasses import replace

from metasched.hardware.atoms import WGMMA
from metasched.ir.evaluate import are_distinct
from metasched.ir.expr import Buffer, Const, Expr, is_zero, op, total, variables
from metasched.ir.stmt import Block, Body, Call, For, Stmt, Store
from metasched.ir.trees import map_bodies, perfect_nest, touches
from metasched.lower.fragments import AtomProduct
from metasched.lower.pipelines import is_specialized

Instruction = Callable[[Block, None, Expr], Call]  # from a product, and whether it adds to its accumulators


def without_clearing(body: Body, instruction: Instruction, is_in_ring: bool = False) -> Body:
    result = list(body)
    for stmt in body if is_in_ring else ():
        if buffer := _cleared(stmt):
            user = next((x for x in result[result.index(stmt) + 1 :] if touches(x, {buffer})), None)
            if user and (starting := _starting(user, buffer, [], instruction)):
                result[result.index(user)] = starting
                result.remove(stmt)

    def inside(stmt: Stmt) -> Stmt:
        return map_bodies(stmt, lambda inner: without_clearing(inner, instruction, is_in_ring or is_specialized(stmt)))

    return tuple(map(inside, result))


def _cleared(stmt: Stmt) -> Buffer | None:
    match perfect_nest(stmt.body if isinstance(stmt, Block) else ())[1]:
        case (Store(target, value),) if is_zero(value) and target.buffer.scope == "fragment":
            return target.buffer
    return None


def _starting(stmt: Stmt, sums: Buffer, around: list[For], instruction: Instruction) -> Stmt | None:
    """None unless it is loops around one product of shared tiles, which reaches all of the sums."""
    if isinstance(stmt, For) and isinstance(stmt.extent, Const):
        users = [x for x in stmt.body if touches(x, {sums})]
        new = _starting(users[0], sums, [*around, stmt], instruction) if len(users) == 1 else None
        return replace(stmt, body=tuple(new if x is users[0] else x for x in stmt.body)) if new else None
    if not isinstance(stmt, Block) or stmt.attrs.get("atom") != WGMMA.name:
        return None
    _, own, element, operands, *_ = AtomProduct.of(stmt)
    moving = [loop for loop in around + own if loop.var in variables(element)]
    is_whole = math.prod(loop.count for loop in moving) == sums.size and are_distinct(element, moving)
    if not is_whole or any(x.buffer.scope != "shared" for x in operands) or any(loop.count < 1 for loop in around):
        return None
    return instruction(stmt, None, op("lt", 0, total(loop.var for loop in around if loop not in moving)))
