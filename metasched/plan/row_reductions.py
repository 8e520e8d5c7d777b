"""The statements of an epilogue that reduces along the rows of a tile, and perhaps on through further tiles."""

from collections.abc import Sequence

from metasched.ir.expr import TRUE, Access, Buffer, Expr, Op, Var, all_of, op, variables
from metasched.ir.reducer import Reducer
from metasched.ir.stmt import VECTORIZED, Alloc, AllReduce, Block, Body, If, Let, Store
from metasched.ir.trees import accumulate, loop_nest, substitute_body
from metasched.plan.kept import Shared
from metasched.plan.maxima import RunningMaximum
from metasched.plan.points import Place, Point
from metasched.stages.steps import Step
from metasched.stages.structure import exchanges

_FRAGMENT_COLUMNS = 8  # after so many, the same threads hold the next


class RowReduction:
    """It `is_followed` if sums run online against it while it grows. `rate` is that of their quick weights."""

    def __init__(self, step: Step, shared: Shared, is_followed: bool, rate: float | None) -> None:
        assert step.nest.definition.reducer
        self._step, self._shared, self._reducer = step, shared, step.nest.definition.reducer
        self._name, kept = step.nest.stage.name, shared.kept[step.nest.buffer]
        self._maximum: RunningMaximum | None = None
        # A running sum of a fragment's rows keeps some columns apart, so that threads combine theirs only once.
        self._columns: Buffer | None = None
        if is_followed:
            self._maximum = RunningMaximum(_renamed(kept.storage, "exact"), _renamed(kept.storage, "drop"), rate)
            shared.drops[step.nest.buffer] = kept._replace(storage=self._maximum.drop)
            shared.late_drops.update([step.nest.buffer] if rate else [])
        elif kept.storage.scope == "fragment" and step.running_loop and self._reducer.name == "sum":
            self._columns = _renamed(kept.storage.reshaped((*kept.storage.shape, _FRAGMENT_COLUMNS)), "columns")

    def start(self, point: Point) -> Body:
        """Before the loop that it runs along."""
        loops, held, identity = point.rows, point.held, self._reducer.identity
        buffers: Sequence[Buffer] = ()
        starts: Body = tuple(map(Store, held, identity))
        if self._maximum:
            buffers, starts = (self._maximum.exact, self._maximum.drop), self._maximum.start(*held)
        elif self._columns:
            loops.append((column := Var("column"), _FRAGMENT_COLUMNS))
            buffers, starts = [self._columns], (Store(self._columns.at(*held[0].indices, column), identity[0]),)
        return *map(Alloc, buffers), Block(f"{self._name}_init", loop_nest(loops, starts))

    def on_tile(self, point: Point, place: Place) -> Body:
        held, rows = point.held, point.rows
        if not self._step.running_loop:
            return self._along_rows(point, held, self._each_term(point, held), place)
        if self._columns:
            return self._into_columns(point, self._columns)
        own = [_renamed(x.buffer, "tile").at(*x.indices) for x in held]
        reduced = self._along_rows(point, own, self._each_term(point, own), place)
        update = Block(f"{self._name}_update", loop_nest(rows, self._carried_on(held, own, place)))
        return *(Alloc(x.buffer) for x in own), *reduced, update

    def end(self, point: Point, place: Place) -> Body:
        """After the loop that it runs along."""
        body: Body = ()
        held, online, late = point.held, self._step.online, self._shared.late_drops
        if self._columns:
            terms = [self._columns.at(*held[0].indices, column := Var("column"))]
            each_term = loop_nest([(column, _FRAGMENT_COLUMNS)], _with_terms(self._reducer, held, terms))
            body = self._along_rows(point, held, each_term, place)
        if self._maximum and self._step.nest.buffer in late:
            return (Block(f"{self._name}_end", loop_nest(point.rows, self._maximum.end(*held))),)
        if online and online.maximum.buffer in late:
            rescale = (Store(held[0], self._rescaled(held[0], held[0])),)
            return *body, Block(f"{self._name}_rescale", loop_nest(point.rows, rescale))
        return body

    def _term(self, point: Point, totals: list[Access]) -> Body:
        epilogue = point.epilogue
        mask = point.is_inside(epilogue.reduce_axes + (epilogue.axes if point.reads_memory else ()))
        match values := point.values:
            case [Op("select", (counts, value, other))] if other == self._reducer.identity[0]:
                values = [value]
            case _:
                counts = TRUE
        return (If(mask, (If(counts, _with_terms(self._reducer, totals, values)),)),)

    def _each_term(self, point: Point, totals: list[Access]) -> Body:
        """With a vector width, each lane of a thread has a total of its own at first."""
        loops, width = point.loops(point.epilogue.reduce_axes), self._step.nest.transfer.vector_width or 1
        has_lanes = width > 1 and loops and loops[-1][1] % width == 0
        if not has_lanes or not self._reducer.name or totals[0].buffer.scope != "local":
            return loop_nest(loops, self._term(point, totals))
        (along, length), turn, lane = loops.pop(), Var("turn"), Var("v")
        own = Buffer(f"{self._name}_lanes", (width,), totals[0].dtype, "local").at(lane)
        term = substitute_body(self._term(point, [own]), {along: turn * width + lane})
        return (
            Alloc(own.buffer),
            *loop_nest([(lane, width)], (Store(own, self._reducer.identity[0]),)),
            *loop_nest([*loops, (turn, length // width)], loop_nest([(lane, width)], term, VECTORIZED)),
            *loop_nest([(lane, width)], accumulate(self._reducer, totals, [own])),
        )

    def _into_columns(self, point: Point, columns: Buffer) -> Body:
        row, column, ((along, length),) = point.held[0], Var("column"), point.loops(point.epilogue.reduce_axes)
        total, tile = columns.at(*row.indices, column), _renamed(columns, "tile")
        apart, own = [*point.rows, (column, _FRAGMENT_COLUMNS)], tile.at(*row.indices, column)
        term = self._term(point, [tile.at(*row.indices, along % _FRAGMENT_COLUMNS)])
        return (
            Alloc(tile),
            Block(f"{self._name}_init", loop_nest(apart, (Store(own, self._reducer.identity[0]),))),
            Block(self._name, loop_nest([*point.rows, (along, length)], term)),
            Block(f"{self._name}_update", loop_nest(apart, (Store(total, self._rescaled(total, row) + own),))),
        )

    def _along_rows(self, point: Point, totals: list[Access], each_term: Body, place: Place) -> Body:
        """Reduces each row, and then combines the parts that other warps have of it."""
        row = *map(Store, totals, self._reducer.identity), *each_term
        body = [Block(self._name, loop_nest(point.rows, row), {"reduces": True})]
        for level in exchanges(self._step.member, point.epilogue):
            exchange = AllReduce(tuple(totals), variables(place.loop_vars[level.loop])[0], self._reducer)
            body.append(Block(f"{self._name}_exchange", loop_nest(point.rows, (exchange,))))
        return tuple(body)

    def _rescaled(self, total: Expr, row: Access) -> Expr:
        if not (online := self._step.online):
            return total
        return total * online.factor(self._shared.drops[online.maximum.buffer].storage.at(*row.indices))

    def _carried_on(self, held: list[Access], own: list[Access], place: Place) -> Body:
        """Takes a tile's results into those of the tiles before."""
        step = self._step
        if step.online:
            return (Store(held[0], self._rescaled(held[0], held[0]) + own[0]),)
        if not self._maximum:
            return accumulate(self._reducer, held, own)
        lasts = {loop: self._shared.last_steps.get(loop, loop.extent - 1) for loop in step.loops[step.home :]}
        is_last = all_of(op("eq", place.loop_vars[loop], last) for loop, last in lasts.items())
        return self._maximum.step(held[0], own[0], is_last)


def _with_terms(reducer: Reducer, totals: list[Access], values: Sequence[Expr]) -> Body:
    """It names its terms first, so that lowering can combine those of other threads in the same way."""
    terms = [Let(Var("term", value.dtype), value) for value in values]
    return *terms, *accumulate(reducer, totals, [term.var for term in terms])


def _renamed(buffer: Buffer, role: str) -> Buffer:
    return Buffer(f"{buffer.name}_{role}", buffer.shape, buffer.dtype, buffer.scope)
