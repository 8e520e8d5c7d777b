"""Keeps sums in float32 where tensor cores do not: they add up a short run of products, and threads add up the runs."""

from collections.abc import Callable
from dataclasses import replace

from metasched.hardware.atoms import ATOMS
from metasched.ir.expr import FALSE, ZERO, Access, Buffer, Expr, op, variables
from metasched.ir.stmt import Alloc, Block, Body, Call, For, Stmt, Store
from metasched.ir.trees import loop_nest, map_bodies
from metasched.lower.fragments import AtomProduct

Instruction = Callable[[Block, Access, Expr], Call]  # from a product, its accumulators, and whether it adds to them


def promote_runs(body: Body, instruction: Instruction) -> Body:
    """A run is a loop of coarse products, whose accumulators are the same at every turn, or else a single one."""
    result: list[Stmt] = []
    for stmt in body:
        inner = stmt.body if isinstance(stmt, For) else (stmt,)
        blocks = [
            x for x in inner if isinstance(x, Block) and "atom" in x.attrs and ATOMS[str(x.attrs["atom"])].is_coarse
        ]
        loop = stmt if isinstance(stmt, For) else None
        moves = loop and any(loop.var in variables(AtomProduct.of(block).accumulator) for block in blocks)
        if blocks and len(blocks) == len(inner) and not moves:
            result += (new for block in blocks for new in _run(block, loop, instruction))
        else:
            result.append(map_bodies(stmt, lambda nested: promote_runs(nested, instruction)))
    return tuple(result)


def _run(block: Block, loop: For | None, instruction: Instruction) -> Body:
    _, (m, n, _), total, *_ = AtomProduct.of(block)
    run = Buffer(f"{total.buffer.name}_run", (m.count, n.count), total.dtype, "fragment")
    product = instruction(block, run.at(ZERO, ZERO), op("lt", 0, loop.var) if loop else FALSE)
    promotion = loop_nest([(m.var, m.count), (n.var, n.count)], (Store(total, total + run.at(m.var, n.var)),))
    return Alloc(run), replace(loop, body=(product,)) if loop else product, Block(f"{block.name}_promote", promotion)
