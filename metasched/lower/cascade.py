"""Adds up a long sum of floats in short runs, and then adds up the runs.

Equal terms all round the same way, so the error of one accumulator grows with its run: by up to 2.2e-8 for each term.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from metasched.hardware.target import MAX_REGISTERS, Target
from metasched.ir.dtype import FLOAT32, DType
from metasched.ir.expr import (
    TRUE,
    ZERO,
    Access,
    Buffer,
    Const,
    Expr,
    Var,
    accesses,
    all_of,
    as_expr,
    flattened,
    in_bounds,
    op,
    substitute,
    variables,
    zero,
)
from metasched.ir.extent import ceil_div, extent_of, is_fixed
from metasched.ir.stmt import SERIAL, UNROLLED, Alloc, Block, Body, Call, For, If, Let, Stmt, Store
from metasched.ir.symbols import is_uniform
from metasched.ir.trees import (
    added_term,
    all_accesses,
    replace_buffers,
    statements,
    substitute_body,
    transform,
    written,
)

# The terms in a run. Four levels of float32 stay within 1e-5, and one of half precision well within 1e-3.
FIRST_RUN, HALF_PRECISION_RUN = 256, 16384
_LATER_RUN = 64
_DYNAMIC_TERMS = 2**20  # that a dynamic loop has levels for. Past those, only the last level's run grows
_MOST_HELD = 16  # totals in a thread's registers, beside their runs; more would cost a GPU its occupancy
_SHEDDING_RUN = 16384  # by then it keeps 2⁻⁹ of its sum, which is as much as 32 more terms


class _Sum(NamedTuple):
    """What the body of a loop adds to the same elements at every step."""

    target: Access
    tile: list[For]  # the loops in that body along which the target moves
    guard: Expr  # for the elements that are added to at all
    terms: int  # that one element gets in a step
    adds_runs: bool

    def for_each(self, stores: Callable[[Access, Sequence[Var]], Body]) -> Body:
        """Runs `stores` on each element and its place in the tile."""
        own = {loop.var: Var(loop.var.name) for loop in self.tile}
        target = substitute(self.target, own)
        assert isinstance(target, Access)
        body = stores(target, list(own.values()))
        if self.guard != TRUE:
            body = (If(substitute(self.guard, own), body),)
        for loop in reversed(self.tile):
            body = (For(own[loop.var], loop.extent, body, loop.kind),)
        return body


class _Run:
    """Accumulators that take the place of a sum's target for a while."""

    def __init__(self, total: _Sum) -> None:
        self._total, shape = total, tuple(loop.count for loop in total.tile)
        self.buffer = Buffer(f"{total.target.buffer.name}_run", shape, FLOAT32, "local")

    def allocs(self) -> Body:
        return (Alloc(self.buffer),)

    def instead(self, body: Body) -> Body:
        place = [loop.var for loop in self._total.tile]
        return replace_buffers(body, {self._total.target.buffer: self.buffer}, lambda _: place)

    def start(self) -> Body:
        return self._total.for_each(lambda _, place: (Store(self.buffer.at(*place), zero(FLOAT32)),))

    def end(self) -> Body:
        return self._total.for_each(lambda target, place: (Store(target, target + self.buffer.at(*place)),))


class _SheddingRun(_Run):
    """It stays small by moving its leading bits to a bfloat16 now and then, and keeping the rest.

    Those wait in local memory. Whole totals there, or these in registers, were measured to be slower.
    """

    def __init__(self, total: _Sum) -> None:
        super().__init__(total)
        self._pairs = Buffer(f"{total.target.buffer.name}_leading", (-(-self.buffer.size // 2),), DType.INT32, "local")

    def allocs(self) -> Body:
        return *super().allocs(), Alloc(self._pairs, {"spilled": True})

    def start(self) -> Body:
        pair = Var("pair")
        cleared = Store(self._pairs.at(pair), zero(DType.INT32))
        return *super().start(), For(pair, Const(self._pairs.size), (cleared,), UNROLLED)

    def shed(self) -> Call:
        return self._call("shed_leading_bits")

    def end(self) -> Body:
        return self._call("regain_leading_bits"), *super().end()

    def _call(self, name: str) -> Call:
        firsts = (op("address", each.at(*[ZERO] * len(each.shape))) for each in (self.buffer, self._pairs))
        return Call(name, tuple(firsts), {"count": self.buffer.size})


def cascade_sums(kernel: Body, target: Target) -> Body:
    is_coarse = all(buffer.dtype.is_half for buffer in written(kernel) if buffer.scope == "global")
    waiting: set[Buffer] = set()

    def longest(total: _Sum) -> int:
        return HALF_PRECISION_RUN if is_coarse else _LATER_RUN if total.adds_runs else FIRST_RUN

    def cascaded(loop: Stmt, every: int = 1, count: int = 0) -> Body | None:
        """Its sums are added to at only one step in `every`. `count` stands for an extent that is dynamic."""
        if not isinstance(loop, For) or loop.kind not in (SERIAL, UNROLLED) or not is_uniform(loop.extent):
            return None
        sums = list(_sums(loop))
        if isinstance(loop.extent, Const):
            count = loop.count
        count = count or max(_DYNAMIC_TERMS // max((total.terms for total in sums), default=1), _LATER_RUN)
        steps = -(-count // every)
        sums = [total for total in sums if steps > 1 and steps * total.terms > longest(total)]
        if every > 1:
            sums = [total for total in sums if total.adds_runs]
        if target.is_gpu:
            sums = [total for total in sums if math.prod(x.count for x in total.tile) <= MAX_REGISTERS]
        if not sums:
            return None
        period = max(1, min(longest(total) // total.terms for total in sums)) * every
        # Cutting a pipelined loop would drain it, so it stays whole, and ends a run now and then.
        stays_whole = bool(loop.attrs) or any(buffer.scope == "shared" for buffer in written(loop.body))
        are_large = all(total.target.buffer.size > _MOST_HELD and not total.adds_runs for total in sums)
        shedding = list(map(_SheddingRun, sums)) if stays_whole and are_large and not is_coarse else []
        runs, body = list[_Run](shedding) or [_Run(total) for total in sums], loop.body
        for run in runs:
            body = run.instead(body)
        allocs = tuple(stmt for run in runs for stmt in run.allocs())
        start = tuple(stmt for run in runs for stmt in run.start())
        end = tuple(stmt for run in runs for stmt in run.end())
        last = extent_of(loop.extent) - 1
        if shedding:
            is_full = op("and", op("eq", (loop.var + 1) % period, 0), op("lt", loop.var, last))
            body = (*body, If(is_full, tuple(map(_SheddingRun.shed, shedding))))
            if (period := period * (_SHEDDING_RUN // FIRST_RUN)) >= count:
                return *allocs, *start, replace(loop, body=body), *end
        if stays_whole:
            waiting.update(total.target.buffer for total in sums if total.target.buffer.size > _MOST_HELD)
            is_due = op("or", op("eq", (loop.var + 1) % period, 0), op("eq", loop.var, last))
            whole = replace(loop, body=(*body, If(is_due, (*end, *start))))
            return *allocs, *start, *(cascaded(whole, period, count) or (whole,))
        outer, inner = _strips(replace(loop, body=body), period)
        outer = replace(outer, body=(*allocs, *start, inner, *end))
        return cascaded(outer, count=-(-count // period)) or (outer,)

    def spilled(stmt: Stmt) -> Body | None:
        if isinstance(stmt, Alloc) and stmt.buffer in waiting:
            return (Alloc(stmt.buffer, {**stmt.attrs, "spilled": True}),)
        return None

    kernel = transform(kernel, cascaded)
    return transform(kernel, spilled) if waiting else kernel


def _strips(loop: For, longest: int) -> tuple[For, For]:
    """An empty loop over strips of the iterations, and the loop through one strip."""
    count = extent_of(loop.extent)
    length = next((n for n in range(longest, longest // 2, -1) if is_fixed(count) and count % n == 0), longest)
    strip, step = Var(f"{loop.var.name}_run"), Var(loop.var.name)
    extent = op("min", length, loop.extent - strip * length) if count % length else Const(length)
    inner = For(step, extent, substitute_body(loop.body, {loop.var: strip * length + step}))
    return For(strip, as_expr(ceil_div(count, length)), ()), inner


def _sums(loop: For) -> Iterator[_Sum]:
    for store, loops, conditions in _stores(loop.body, [], []):
        target, term = store.target, added_term(store)
        if term is None or target.dtype is not FLOAT32 or target.buffer.scope == "shared":
            continue
        if loop.var in (moving := variables(target)) or accesses(target) != [target]:
            continue
        declared = {getattr(x, x.DECLARES[0]) for x in statements(loop.body) if isinstance(x, Let | Alloc)}
        uses = sum(access.buffer is target.buffer for access in all_accesses(loop.body))
        if uses > 2 or not declared.isdisjoint([target.buffer, *moving]):
            continue
        tile, repeats = [x for x in loops if x.var in moving], [x for x in loops if x.var not in moving]
        if not all(isinstance(x.extent, Const) for x in tile):
            continue
        passing = {loop.var, *(x.var for x in repeats), *declared}
        lasting = [test for test in conditions if passing.isdisjoint(variables(test)) and not accesses(test)]
        if dropped := [test for test in conditions if test not in lasting]:
            # Zeros may then be added to further elements, which in global memory could be another thread's.
            if target.buffer.scope == "global" and not set(moving).isdisjoint(variables(*dropped)):
                continue
            lasting.append(in_bounds(target.indices, target.buffer.shape))
        adds_runs = isinstance(term, Access) and term.buffer.scope == "local"
        yield _Sum(target, tile, all_of(lasting), math.prod(map(_assumed_count, repeats)), adds_runs)


def _assumed_count(loop: For) -> int:
    """A dynamic loop of the last level has few steps, unless its sum is longer than there are levels for."""
    return loop.count if isinstance(loop.extent, Const) else _LATER_RUN


def _stores(body: Body, loops: list[For], conditions: list[Expr]) -> Iterator[tuple[Store, list[For], list[Expr]]]:
    """Those under nothing but loops of one extent and conditions, which come with them."""
    for stmt in body:
        if isinstance(stmt, Store):
            yield stmt, loops, conditions
        elif isinstance(stmt, For) and is_uniform(stmt.extent):
            yield from _stores(stmt.body, [*loops, stmt], conditions)
        elif isinstance(stmt, If):
            yield from _stores(stmt.body, loops, conditions + flattened(stmt.condition, "and"))
        elif isinstance(stmt, Block):
            yield from _stores(stmt.body, loops, conditions)
