"""An epilogue that goes through a shared tile, so that whole rows reach memory, and not the pairs that threads hold.

TMA stores the tile while the next one is multiplied. Where it cannot, the warpgroup's threads do. A residual comes
the other way: TMA loads it into the same tile while this one is multiplied.
"""

import math
from dataclasses import replace

from metasched.errors import BuildError
from metasched.hardware.atoms import WGMMA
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
        parts, part = int_attr(epilogue.attrs, "parts", 1), Var("part")
        self._epilogue, self._thread, self._group = _one_part(epilogue, part, parts, is_swapped), thread, group
        self._is_swapped = is_swapped
        self._loops, self._body = perfect_nest(self._epilogue.body)
        store, self._place = stores(self._body)[0], [loop.var for loop in self._loops]
        shape = groups, *(loop.count for loop in self._loops)
        self._tile = Buffer(f"{store.target.buffer.name}_shared", shape, store.target.dtype, "shared")
        self._element, by_tma = self._tile.at(group, *self._place), epilogue.attrs["engine"] == "tma"
        self._channel = channels.staging(group, thread, by_tma)
        self.first: Body = (Alloc(self._tile, {"swizzle": tile_swizzle(self._tile)}),)
        self.before: Body = ()
        self.last: Body = (by_leader(thread, Call("tma_store_wait")),) if by_tma else ()  # until the tile has been read
        if by_tma and parts == 1 and (prefetched := residual(store.target, store.value)):
            filling = *self._with_residual(store.value, prefetched), *self._channel.commit
        else:
            filling = self._channel.filled(*self._into_tile(store.value))
        each_part = *filling, self._stores_by_tma() if by_tma else self._stores_by_threads()
        self.after = loop_nest([(part, parts)], each_part, UNROLLED) if parts > 1 else each_part

    def _fill(self, target: Access, value: Expr) -> Body:
        """What is outside the tensor is dropped later, so only reads keep a mask, and no branch parts the elements."""

        def guarded(node: Expr) -> Expr | None:
            if not isinstance(node, Access) or node.buffer.scope != "global" or isinstance(self._body[0], Store):
                return None
            return op("select", in_bounds(node.indices, node.buffer.shape), node, zero(node.dtype))

        body = loop_nest([(loop.var, loop.count) for loop in self._loops], (Store(target, rewrite(value, guarded)),))
        return own_elements(Block(self._epilogue.name, body), WGMMA, self._thread, self._is_swapped)

    def _into_tile(self, value: Expr) -> Body:
        """A warp stores halves as matrices of 8 × 8, which the instruction transposes if the operands were swapped."""
        if not value.dtype.is_half:
            return self._fill(self._element, value)
        rounded, order = Buffer("rounded", self._tile.shape[1:], value.dtype, "fragment"), -1 if self._is_swapped else 1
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
        return Alloc(rounded), *self._fill(rounded.at(*self._place), value), *each_matrix

    def _stores_by_tma(self) -> Stmt:
        return by_leader(self._thread, *self._channel.used(*transfer(self._epilogue).stores(self._tile, self._group)))

    def _stores_by_threads(self) -> Stmt:
        def from_tile(stmt: Stmt) -> Body | None:
            return (Store(stmt.target, self._element),) if isinstance(stmt, Store) else None

        (_, *sides), turn, within = self._tile.shape, Var("turn"), Var("within")
        lane, lanes = Var("lane"), math.gcd(int_attr(self._epilogue.attrs, "vector_width", 1), sides[1])
        lanes = math.gcd(lanes, sides[0] * sides[1] // WARPGROUP_THREADS)
        turns = sides[0] * sides[1] // (WARPGROUP_THREADS * lanes)
        together = next(count for count in range(_UNROLLED_STORES, 0, -1) if turns % count == 0)
        position = (turn * together + within) * WARPGROUP_THREADS + self._thread % WARPGROUP_THREADS
        row, vector = unravel(position, (sides[0], sides[1] // lanes))
        body = substitute_body(transform(self._body, from_tile), dict(zip(self._place, (row, vector * lanes + lane))))
        body = loop_nest([(lane, lanes)], body, VECTORIZED)
        return For(
            turn, Const(turns // together), loop_nest([(within, together)], body, UNROLLED), attrs={"rolled": True}
        )

    def _with_residual(self, value: Expr, prefetched: Access) -> Body:
        (groups, *sides), box = self._tile.shape, transfer(self._epilogue)
        assert isinstance(box, BoxTransfer)
        landed = Mbarriers.of("landed", groups, arrivals=1)
        set_up, channel = channels.prefetch(landed, self._group, self._thread, self._tile.nbytes // groups)
        source = BoxTransfer(self._loops, self._place, sides, prefetched, box.mask, self._epilogue.attrs)
        loads = source.loads(self._tile, self._group, landed.at(self._group))
        self.first += set_up
        self.before = (by_leader(self._thread, *channel.filled(*loads)),)
        # All reads come before all writes, since a compiler cannot tell that they are independent.
        value = uncast(rewrite(value, lambda node: self._element if node == prefetched else None))
        finished = Buffer("finished", tuple(sides), value.dtype, "fragment")
        return channel.used(
            Alloc(finished),
            *self._fill(finished.at(*self._place), value),
            *self._into_tile(cast(finished.at(*self._place), self._tile.dtype)),
        )


def _one_part(epilogue: Block, part: Var, parts: int, is_swapped: bool) -> Block:
    """The same for only some of the instruction's columns."""
    loops, body = perfect_nest(epilogue.body)
    if (
        len(loops) != 2
        or len(stores(body)) != 1
        or (columns := loops[0 if is_swapped else 1]).count % (parts * WGMMA.min_n)
    ):
        raise BuildError(f"{epilogue.name} must store one matrix, in parts of whole groups of {WGMMA.min_n} columns")
    width = columns.count // parts
    body = substitute_body(body, {columns.var: part * width + columns.var}) if parts > 1 else body
    return replace(epilogue, body=loop_nest([(x.var, width if x is columns else x.count) for x in loops], body))
