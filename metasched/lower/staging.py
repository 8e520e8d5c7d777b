"""An epilogue that goes through a shared tile, so that whole rows reach memory, and not the pairs that threads hold.

TMA stores the tile while the next one is multiplied. Where it cannot, the warpgroup's threads do. A residual comes
the other way: TMA loads it into the same tile while this one is multiplied.
"""

import math
from dataclasses import replace

from metasched.errors import BuildError
from metasched.hardware.atoms import WGMMA
from metasched.hardware.resources import part_width
from metasched.hardware.target import WARP, WARPGROUP_THREADS
from metasched.hardware.tma import residual
from metasched.ir.expr import Access, Buffer, Const, Expr, Var, cast, in_bounds, op, rewrite, uncast, unravel, zero
from metasched.ir.stmt import UNROLLED, VECTORIZED, Alloc, Block, Body, Call, For, Stmt, Store, int_attr
from metasched.ir.trees import loop_nest, perfect_nest, stores, substitute_body, transform
from metasched.lower import channels
from metasched.lower.channels import Mbarriers, by_leader
from metasched.lower.fragments import own_elements
from metasched.lower.tma import BoxTransfer, tile_swizzle, transfer

_UNROLLED_STORES = 8


class StagedStore:
    """The statements that run `first` in a consumer, `before` and `after` each tile's products, and `last`."""

    def __init__(self, epilogue: Block, thread: Var, group: Expr, groups: int, is_swapped: bool) -> None:
        (loops, body), parts = perfect_nest(epilogue.body), int_attr(epilogue.attrs, "parts", 1)
        across = loops[0 if is_swapped else -1] if len(loops) == 2 and len(stores(body)) == 1 else None
        result = stores(body)[0].target
        if not across or not (width := part_width(across.count, parts, result.dtype.itemsize, is_swapped)):
            raise BuildError(f"{epilogue.name} must store one matrix, in parts whose rows can be swizzled")
        self._thread, self._group, self._is_swapped = thread, group, is_swapped
        self._place, self._by_tma = [loop.var for loop in loops], epilogue.attrs["engine"] == "tma"
        shape = (width if loop is across else loop.count for loop in loops)
        self._tile = Buffer(f"{result.buffer.name}_shared", (groups, *shape), result.dtype, "shared")
        self._element, self._channel = self._tile.at(group, *self._place), channels.staging(group, thread, self._by_tma)
        self.first: Body = (Alloc(self._tile, {"swizzle": tile_swizzle(self._tile)}),)
        self.before: Body = ()
        self.last: Body = (by_leader(thread, Call("tma_store_wait")),) if self._by_tma else ()  # until the tile is read
        if parts == 1:
            self.after = self._stored(epilogue, may_prefetch=self._by_tma)
            return
        whole, rest = divmod(across.count, width)
        each_part = self._stored(_some_columns(epilogue, across.var, (part := Var("part")) * width, width))
        self.after = loop_nest([(part, whole)], each_part, UNROLLED)
        self.after += self._stored(_some_columns(epilogue, across.var, Const(whole * width), rest)) if rest else ()

    def _stored(self, part: Block, may_prefetch: bool = False) -> Body:
        store = stores(part.body)[0]
        if may_prefetch and (prefetched := residual(store.target, store.value)):
            filling = *self._with_residual(part, store.value, prefetched), *self._channel.commit
        else:
            filling = self._channel.filled(*self._into_tile(part, store.value))
        return *filling, self._stores_by_tma(part) if self._by_tma else self._stores_by_threads(part)

    def _fill(self, part: Block, target: Access, value: Expr) -> Body:
        """What is outside the tensor is dropped later, so only reads keep a mask, and no branch parts the elements."""
        is_masked = not isinstance(perfect_nest(part.body)[1][0], Store)

        def guarded(node: Expr) -> Expr | None:
            if not isinstance(node, Access) or node.buffer.scope != "global" or not is_masked:
                return None
            return op("select", in_bounds(node.indices, node.buffer.shape), node, zero(node.dtype))

        body = loop_nest(list(zip(self._place, _sides(part))), (Store(target, rewrite(value, guarded)),))
        return own_elements(Block(part.name, body), WGMMA, self._thread, self._is_swapped)

    def _into_tile(self, part: Block, value: Expr) -> Body:
        """A warp stores halves as matrices of 8 × 8, which the instruction transposes if the operands were swapped."""
        if not value.dtype.is_half:
            return self._fill(part, self._element, value)
        rounded, order = Buffer("rounded", _sides(part), value.dtype, "fragment"), -1 if self._is_swapped else 1
        (rows, columns), side, lane = rounded.shape[::order], WGMMA.min_n, self._thread % WARP
        width = math.gcd(columns, 2 * side)
        top, left = (down := Var("down")) * WGMMA.m, (across := Var("across")) * width
        # Each lane names one row of a matrix. Those of a warp's 16 rows come first.
        row = top + self._thread % WARPGROUP_THREADS // WARP * 2 * side + lane // side % 2 * side
        first, second = (row, left + lane // (2 * side) * side % width)[::order]
        places = self._tile.at(self._group, first + lane % side, second), rounded.at(*(top, left)[::order])
        attrs = {"count": 2 * width // side, "transpose": self._is_swapped}
        store = Call("stmatrix", tuple(op("address", place) for place in places), attrs)
        each_matrix = loop_nest([(down, rows // WGMMA.m), (across, columns // width)], (store,), UNROLLED)
        return Alloc(rounded), *self._fill(part, rounded.at(*self._place), value), *each_matrix

    def _stores_by_tma(self, part: Block) -> Stmt:
        return by_leader(self._thread, *self._channel.used(*transfer(part).stores(self._tile, self._group)))

    def _stores_by_threads(self, part: Block) -> Stmt:
        def from_tile(stmt: Stmt) -> Body | None:
            return (Store(stmt.target, self._element),) if isinstance(stmt, Store) else None

        (rows, columns), (turn, within, lane) = _sides(part), map(Var, ("turn", "within", "lane"))
        own = rows * columns // WARPGROUP_THREADS
        lanes = math.gcd(int_attr(part.attrs, "vector_width", 1), columns, own)
        together = next(count for count in range(_UNROLLED_STORES, 0, -1) if own // lanes % count == 0)
        position = (turn * together + within) * WARPGROUP_THREADS + self._thread % WARPGROUP_THREADS
        row, vector = unravel(position, (rows, columns // lanes))
        body = transform(perfect_nest(part.body)[1], from_tile)
        body = substitute_body(body, dict(zip(self._place, (row, vector * lanes + lane))))
        body = loop_nest([(within, together)], loop_nest([(lane, lanes)], body, VECTORIZED), UNROLLED)
        return For(turn, Const(own // lanes // together), body, attrs={"rolled": True})

    def _with_residual(self, whole: Block, value: Expr, prefetched: Access) -> Body:
        (groups, *sides), box = self._tile.shape, transfer(whole)
        assert isinstance(box, BoxTransfer)
        landed = Mbarriers.of("landed", groups, arrivals=1)
        set_up, channel = channels.prefetch(landed, self._group, self._thread, self._tile.nbytes // groups)
        source = BoxTransfer(box.loops, self._place, sides, prefetched, box.mask, whole.attrs)
        loads = source.loads(self._tile, self._group, landed.at(self._group))
        self.first += set_up
        self.before = (by_leader(self._thread, *channel.filled(*loads)),)
        # All reads come before all writes, since a compiler cannot tell that they are independent.
        value = uncast(rewrite(value, lambda node: self._element if node == prefetched else None))
        finished = Buffer("finished", tuple(sides), value.dtype, "fragment")
        return channel.used(
            Alloc(finished),
            *self._fill(whole, finished.at(*self._place), value),
            *self._into_tile(whole, cast(finished.at(*self._place), self._tile.dtype)),
        )


def _sides(part: Block) -> tuple[int, ...]:
    return tuple(loop.count for loop in perfect_nest(part.body)[0])


def _some_columns(epilogue: Block, column: Var, first: Expr, count: int) -> Block:
    loops, body = perfect_nest(epilogue.body)
    shorter = [(loop.var, count if loop.var is column else loop.count) for loop in loops]
    return replace(epilogue, body=loop_nest(shorter, substitute_body(body, {column: first + column})))
