"""An epilogue that goes through a shared tile, so that whole rows reach memory, and not the pairs that threads hold.

TMA stores the tile while the next one is multiplied. Where it cannot, the warpgroup's threads do. A residual comes
the other way: TMA loads it into the same tile while this one is multiplied.
"""

from dataclasses import replace

from metasched.errors import BuildError
from metasched.hardware.atoms import WGMMA
from metasched.hardware.target import WARPGROUP_THREADS
from metasched.hardware.tma import residual
from metasched.ir.expr import Access, Buffer, Const, Expr, Var, cast, in_bounds, op, rewrite, uncast, unravel, zero
from metasched.ir.stmt import UNROLLED, Alloc, Block, Body, Call, For, Stmt, Store, int_attr
from metasched.ir.trees import loop_nest, perfect_nest, stores, substitute_body, transform
from metasched.lower import channels
from metasched.lower.channels import Mbarriers, by_leader
from metasched.lower.fragments import own_elements
from metasched.lower.tma import BoxTransfer, tile_swizzle, transfer

_UNROLLED_STORES = 8


class StagedStore:
    """The statements that run `first` in a consumer, `before` and `after` each tile's products, and `last`."""

    def __init__(self, epilogue: Block, thread: Var, group: Expr, groups: int) -> None:
        parts, part = int_attr(epilogue.attrs, "parts", 1), Var("part")
        self._epilogue, self._thread, self._group = _one_part(epilogue, part, parts), thread, group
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
            filling = self._channel.filled(*self._fill(self._element, store.value))
        each_part = *filling, self._stores_by_tma() if by_tma else self._stores_by_threads()
        self.after = loop_nest([(part, parts)], each_part, UNROLLED) if parts > 1 else each_part

    def _fill(self, target: Access, value: Expr) -> Body:
        """What is outside the tensor is dropped later, so only reads keep a mask, and no branch parts the elements."""

        def guarded(node: Expr) -> Expr | None:
            if not isinstance(node, Access) or node.buffer.scope != "global" or isinstance(self._body[0], Store):
                return None
            return op("select", in_bounds(node.indices, node.buffer.shape), node, zero(node.dtype))

        body = loop_nest([(loop.var, loop.count) for loop in self._loops], (Store(target, rewrite(value, guarded)),))
        return own_elements(Block(self._epilogue.name, body), WGMMA, self._thread)

    def _stores_by_tma(self) -> Stmt:
        return by_leader(self._thread, *self._channel.used(*transfer(self._epilogue).stores(self._tile, self._group)))

    def _stores_by_threads(self) -> Stmt:
        def from_tile(stmt: Stmt) -> Body | None:
            return (Store(stmt.target, self._element),) if isinstance(stmt, Store) else None

        (_, *sides), turn, within = self._tile.shape, Var("turn"), Var("within")
        turns = sides[0] * sides[1] // WARPGROUP_THREADS
        together = next(count for count in range(_UNROLLED_STORES, 0, -1) if turns % count == 0)
        position = (turn * together + within) * WARPGROUP_THREADS + self._thread % WARPGROUP_THREADS
        body = substitute_body(transform(self._body, from_tile), dict(zip(self._place, unravel(position, sides))))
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
            *self._fill(self._element, cast(finished.at(*self._place), self._tile.dtype)),
        )


def _one_part(epilogue: Block, part: Var, parts: int) -> Block:
    """The same for only some of its columns."""
    loops, body = perfect_nest(epilogue.body)
    if len(loops) != 2 or len(stores(body)) != 1 or loops[1].count % (parts * WGMMA.min_n):
        raise BuildError(f"{epilogue.name} must store one matrix, in parts of whole groups of {WGMMA.min_n} columns")
    (rows, columns), width = loops, loops[1].count // parts
    body = substitute_body(body, {columns.var: part * width + columns.var}) if parts > 1 else body
    return replace(epilogue, body=loop_nest([(rows.var, rows.count), (columns.var, width)], body))
