"""Keeps sums in float32 where tensor cores do not: they add up a short run of products, and threads add up the runs."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

from metasched.hardware.atoms import ATOMS
from metasched.ir.expr import FALSE, ZERO, Access, Buffer, Expr, flattened, op, variables
from metasched.ir.stmt import Alloc, Block, Body, Call, For, Stmt, Store
from metasched.ir.trees import loop_nest, map_bodies
from metasched.lower.fragments import AtomProduct

Instruction = Callable[[Block, Access, Expr], Call]  # from a product, its accumulators, and whether it adds to them


def promote_runs(body: Body, instruction: Instruction) -> Body:
    """A run is a loop of coarse products whose accumulators and scales are the same at every turn, or else one."""
    result: list[Stmt] = []
    for stmt in body:
        inner = stmt.body if isinstance(stmt, For) else (stmt,)
        blocks = [
            x for x in inner if isinstance(x, Block) and "atom" in x.attrs and ATOMS[str(x.attrs["atom"])].is_coarse
        ]
        loop = stmt if isinstance(stmt, For) else None
        parts = (x for each in map(AtomProduct.of, blocks) for x in (each.accumulator, each.scale) if x)
        moves = loop and loop.var in variables(*parts)
        if blocks and len(blocks) == len(inner) and not moves:
            result += (new for block in blocks for new in _run(block, loop, instruction))
        else:
            result.append(map_bodies(stmt, lambda nested: promote_runs(nested, instruction)))
    return tuple(result)


def _run(block: Block, loop: For | None, instruction: Instruction) -> Body:
    _, (m, n, _), total, _, _, scale = AtomProduct.of(block)
    run = Buffer(f"{total.buffer.name}_run", (m.count, n.count), total.dtype, "fragment")
    product = instruction(block, run.at(ZERO, ZERO), op("lt", 0, loop.var) if loop else FALSE)
    ahead, term = Body(), run.at(m.var, n.var)
    # What is the same for a whole row is loaded first, so that it arrives under the products.
    factors = flattened(scale, "mul") if scale else []
    if of_rows := [x for x in factors if n.var not in variables(x)]:
        scales = Buffer(f"{total.buffer.name}_scales", (m.count,), total.dtype, "fragment").at(m.var)
        loads = loop_nest([(m.var, m.count)], (Store(scales, reduce(Expr.__mul__, of_rows)),))
        ahead = Alloc(scales.buffer), Block(f"{block.name}_scales", loads)
        factors = [scales, *(x for x in factors if x not in of_rows)]
    scaled = term * reduce(Expr.__mul__, factors) if factors else term
    promotion = loop_nest([(m.var, m.count), (n.var, n.count)], (Store(total, total + scaled),))
    products = replace(loop, body=(product,)) if loop else product
    return *ahead, Alloc(run), products, Block(f"{block.name}_promote", promotion)
