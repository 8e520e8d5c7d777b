"""The statements that turn a tile of a scan's terms into its results."""

from collections.abc import Sequence

from metasched.hardware.target import WARP
from metasched.ir.expr import Access, Buffer, Expr, Var, constant, op, ravel, zero
from metasched.ir.stmt import THREAD, THREADS, UNROLLED, Alloc, Block, Body, Call, If, Let, Stmt, Store
from metasched.ir.trees import loop_nest
from metasched.plan.points import LoopVars
from metasched.stages.effects import scan_posts, scanning_threads
from metasched.stages.state import Nest


class TileScan:
    """The parts of a scan within one block. `tiles` hold a thread's terms, with a dimension for each axis."""

    def __init__(self, root: Nest, tiles: Sequence[Buffer]) -> None:
        assert root.running
        self._root, self._reducer, self._tiles = root, root.running.reducer, tiles
        self._dim = root.definition.axes.index(root.running.axis)
        self._length, self._threads = tiles[0].shape[self._dim], scanning_threads(root)
        rows = [1 if dim == self._dim else extent for dim, extent in enumerate(tiles[0].shape)]
        self._rows = [(Var(axis.name), extent) for axis, extent in zip(root.definition.axes, rows)]

    def _within_thread(self, first: Expr | int, count: int) -> Body:
        earlier = Var("earlier")
        this, following = self._at(earlier + first), self._at(earlier + first + 1)
        own = self._combined(following, this, following)
        return loop_nest([(earlier, count - 1)], own, UNROLLED) if count > 1 else ()

    def _within_warp(self, before: list[Access], total: list[Access], thread: Expr, count: int) -> Body:
        """Each of `count` threads gets what those before it have, and what all have."""
        body: list[Stmt] = []
        for bit in (1 << n for n in range(count.bit_length() - 1)):
            theirs = [Let(Var("theirs", x.dtype), op("shuffle_xor", x, bit)) for x in total]
            other = [each.var for each in theirs]
            after_them = *self._combined(before, other, before), *self._combined(total, other, total)
            body += [*theirs, If(op("eq", thread // bit % 2, 1), after_them, self._combined(total, total, other))]
        return tuple(body)

    def _across_warps(self, before: list[Access], total: list[Access], loop_vars: LoopVars) -> Body:
        """The same for the warps of a row."""
        assert self._threads
        thread, warps = loop_vars[self._threads], self._threads.extent // WARP
        rows = [loop for loop in self._root.loops if self._root.kind(loop) in set(THREADS) - {THREAD}]
        row, warp = ravel([loop_vars[x] for x in rows], [x.extent for x in rows]), Var("warp")
        posts = [Buffer(f"{x.buffer.name}_of_warps", scan_posts(self._root), x.dtype, "shared") for x in total]
        publish = If(op("eq", thread % WARP, 0), tuple(map(Store, (x.at(row, thread // WARP) for x in posts), total)))
        meet = If(op("eq", warp, thread // WARP), self._combined(before, total, before))
        add = self._combined(total, total, [x.at(row, warp) for x in posts])
        return (
            *map(Alloc, posts),
            publish,
            Call("barrier"),
            *map(Store, total, self._reducer.identity),
            *loop_nest([(warp, warps)], (meet, *add), UNROLLED),
        )

    def _preceded(self, before: list[Access], first: Expr | int, count: int) -> Body:
        place = Var("place")
        terms = self._at(place + first)
        return loop_nest([(place, count)], self._combined(terms, before, terms), UNROLLED)

    def _combined(self, targets: Sequence[Access], left: Sequence[Expr], right: Sequence[Expr]) -> Body:
        values = [Let(Var("combined", value.dtype), value) for value in self._reducer.combine(left, right)]
        return *values, *(Store(target, value.var) for target, value in zip(targets, values))

    def _row(self, buffer: Buffer, place: Expr | int) -> Access:
        return buffer.at(*(place if dim == self._dim else var for dim, (var, _) in enumerate(self._rows)))

    def _at(self, place: Expr | int) -> list[Access]:
        return [self._row(tile, place) for tile in self._tiles]

    def _scalars(self, name: str) -> list[Access]:
        return [Buffer(name, (), tile.dtype, "local").at() for tile in self._tiles]

    def _declared(self, scalars: list[Access], values: Sequence[Expr] = ()) -> Body:
        return *(Alloc(x.buffer) for x in scalars), *map(Store, scalars, values or self._reducer.identity)


class RunningScan(TileScan):
    """Its tiles hold a step's terms. What came before is carried from step to step."""

    def __init__(self, root: Nest, tiles: Sequence[Buffer]) -> None:
        super().__init__(root, tiles)
        rows = tuple(extent for _, extent in self._rows)
        self._carried = [self._row(Buffer(f"{x.name}_carried", rows, x.dtype, "local"), 0) for x in tiles]
        # What rounding has taken from a long sum of floats is given back at the next step.
        is_rounded = self._reducer.name == "sum" and tiles[0].dtype.is_float
        self._lost = self._row(Buffer("lost", rows, tiles[0].dtype, "local"), 0) if is_rounded else None

    def start(self) -> Body:
        first = [*map(Store, self._carried, self._reducer.identity)]
        first += [Store(self._lost, zero(self._lost.dtype))] if self._lost else []
        return *(Alloc(x.target.buffer) for x in first), *loop_nest(self._rows, tuple(first))

    def step(self, loop_vars: LoopVars) -> Block:
        before, total = self._scalars("before"), self._scalars("total")
        body = [*self._within_thread(0, self._length), *self._declared(before)]
        body += self._declared(total, self._at(self._length - 1))
        if threads := self._threads:
            body += self._within_warp(before, total, loop_vars[threads], min(threads.extent, WARP))
            if threads.extent > WARP:  # the barrier is for those that still read the last step's posts
                body += [Call("barrier"), *self._across_warps(before, total, loop_vars)]
        body += [*self._combined(before, self._carried, before), *self._preceded(before, 0, self._length)]
        return Block(f"{self._root.stage.name}_scan", loop_nest(self._rows, (*body, *self._carry_on(total))))

    def _carry_on(self, total: list[Access]) -> Body:
        if not self._lost:
            return self._combined(self._carried, self._carried, total)
        (old,), added = self._carried, Let(Var("added", total[0].dtype), total[0] + self._lost)
        new = Let(Var("new", old.dtype), old + added.var)
        is_finite = op("lt", op("abs", new.var), constant(float("inf"), old.dtype))
        lost = op("select", is_finite, added.var - (new.var - old), zero(old.dtype))
        return added, new, Store(self._lost, lost), Store(old, new.var)
