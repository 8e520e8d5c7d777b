"""Keeps sums in float32 where tensor cores do not: they add up a short run of products, and threads add up the runs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from metasched.hardware.atoms import ATOMS, WGMMA
from metasched.ir.dtype import FLOAT32
from metasched.ir.expr import FALSE, ZERO, Access, Buffer, Const, Expr, Var, flattened, op, ravel, substitute, variables
from metasched.ir.stmt import UNROLLED, Alloc, Block, Body, Call, For, If, Let, Stmt, Store
from metasched.ir.trees import loop_nest, map_bodies, statements, substitute_body
from metasched.lower.fragments import AtomProduct
from metasched.lower.pipelines import is_specialized

Instruction = Callable[[Block, Access, Expr], Call]  # from a product, its accumulators, and whether it adds to them
_LANES = next(place.extent for place in WGMMA.columns if place.holder == "thread")  # that hold one row


class _RowScales:
    """Loads the scales of rows long before the steps that use them, and seldom, since loads hold up wgmma.

    The lanes that hold a row each take the scale of another step, and pass it to the others when that step comes.
    """

    def __init__(self, steps: For, thread: Var) -> None:
        self._steps, self._lane = steps, thread % _LANES
        self._inner = [x for x in statements(steps.body) if isinstance(x, For | Let)]
        self._before, self._renewal = list[Stmt](), list[Stmt]()

    def can_load(self, factor: Expr, rows: For) -> bool:
        used = [x for x in self._inner if x.var in variables(factor) and x is not rows]
        return all(isinstance(x, For) and x.kind == UNROLLED and isinstance(x.extent, Const) for x in used)

    def loaded(self, name: str, factors: Sequence[Expr], rows: For) -> Expr:
        """Gives their product at the present step."""
        step, last = self._steps.var, self._steps.extent - 1
        turns = [x for x in self._inner if isinstance(x, For) and x.var in variables(*factors) and x is not rows]
        counts = [x.count for x in (*turns, rows)]

        def registers(label: str) -> Access:
            buffer = Buffer(f"{name}_{label}", (math.prod(counts),), FLOAT32, "fragment")
            self._before.append(Alloc(buffer))
            return buffer.at(ravel([x.var for x in (*turns, rows)], counts))

        def each_row(*body: Stmt) -> Body:
            own: dict[Var, Var] = {x.var: Var(x.var.name) for x in (*turns, rows)}
            block = Block(f"{name}_scales", loop_nest([(own[rows.var], rows.count)], substitute_body(body, own)))
            return loop_nest([(own[x.var], x.count) for x in turns], (block,), UNROLLED)

        def loads(first: Expr) -> Body:
            values = (substitute(x, {step: op("min", first + self._lane, last)}) for x in factors)
            return tuple(map(Store, coming, values))

        # They are multiplied only when they are due, so that nothing waits for a load.
        coming, scales = [registers("coming") for _ in factors], registers("scales")
        self._before += each_row(*loads(ZERO))
        self._renewal += each_row(Store(scales, reduce(Expr.__mul__, list[Expr](coming))), *loads(step + _LANES))
        return op("shuffle_xor", scales, op("xor", self._lane, step % _LANES))

    def around(self, body: Body) -> Body:
        renewal = (If(op("eq", self._steps.var % _LANES, 0), tuple(self._renewal)),) if self._renewal else ()
        return *self._before, replace(self._steps, body=(*renewal, *body))


def promote_runs(body: Body, instruction: Instruction, thread: Var, scales: _RowScales | None = None) -> Body:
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
            result += (new for block in blocks for new in _run(block, loop, instruction, scales))
        elif loop and is_specialized(loop):
            own = _RowScales(loop, thread)
            result += own.around(promote_runs(loop.body, instruction, thread, own))
        else:
            result.append(map_bodies(stmt, lambda nested: promote_runs(nested, instruction, thread, scales)))
    return tuple(result)


def _run(block: Block, loop: For | None, instruction: Instruction, scales: _RowScales | None) -> Body:
    _, (m, n, _), total, _, _, scale = AtomProduct.of(block)
    run = Buffer(f"{total.buffer.name}_run", (m.count, n.count), total.dtype, "fragment")
    product = instruction(block, run.at(ZERO, ZERO), op("lt", 0, loop.var) if loop else FALSE)
    ahead, term = Body(), run.at(m.var, n.var)
    factors = flattened(scale, "mul") if scale else []
    if scales and (of_rows := [x for x in factors if n.var not in variables(x) and scales.can_load(x, m)]):
        own = Buffer(f"{total.buffer.name}_scale", (m.count,), total.dtype, "fragment").at(m.var)
        passing = loop_nest([(m.var, m.count)], (Store(own, scales.loaded(total.buffer.name, of_rows, m)),))
        ahead = Alloc(own.buffer), Block(f"{block.name}_scale", passing)
        factors = [own, *(x for x in factors if x not in of_rows)]
    scaled = term * reduce(Expr.__mul__, factors) if factors else term
    promotion = loop_nest([(m.var, m.count), (n.var, n.count)], (Store(total, total + scaled),))
    products = replace(loop, body=(product,)) if loop else product
    return *ahead, Alloc(run), products, Block(f"{block.name}_promote", promotion)
