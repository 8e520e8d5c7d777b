"""Turns the copy of a tile into instructions for the tensor memory accelerator.

TMA reads zeros outside a tensor and writes nothing there, so the masks of a copy are dropped.
"""

from dataclasses import replace

from metasched.errors import BuildError
from metasched.ir.expr import ZERO, Access, Buffer, Expr, Op, op, substitute
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import simplify
from metasched.ir.stmt import Alloc, Attrs, Block, Body, Call, For, If, Stmt, Store
from metasched.ir.trees import perfect_nest, stores, transform
from metasched.schedule.atoms import swizzle_bytes


def tma_loads(copy: Block, barrier: Expr) -> list[Call]:
    loops, (store,) = perfect_nest(copy.body)
    assert isinstance(store, Store)
    value = store.value
    source = value.args[1] if isinstance(value, Op) and value.name == "select" else value
    if not isinstance(source, Access):
        raise BuildError(f"TMA cannot fill {copy.name}: it is not a plain copy")
    return [Call("tma_load", (barrier, *args), attrs) for args, attrs in _panels(store.target, source, loops)]


class StagedStore:
    """An epilogue that writes to a shared tile, from which TMA stores while the next tile is multiplied."""

    def __init__(self, epilogue: Block, groups: For, is_leader: Expr) -> None:
        loops, (store,) = perfect_nest(epilogue.body)[0], stores(epilogue.body)
        shape = groups.count, *(loop.count for loop in loops)
        self.tile = Buffer(f"{store.target.buffer.name}_shared", shape, store.target.dtype, "shared")
        element = self.tile.at(groups.var, *(loop.var for loop in loops))

        def to_tile(stmt: Stmt) -> Body | None:
            return (Store(element, stmt.value),) if isinstance(stmt, Store) else None

        self.epilogue = replace(epilogue, body=transform(epilogue.body, to_tile))
        issue = (Call("tma_store", args, attrs) for args, attrs in _panels(element, store.target, loops))
        self._issue = If(is_leader, (*issue, Call("tma_store_commit")))
        self._barrier = Call("warpgroup_barrier", (groups.var,))
        self.wait = If(is_leader, (Call("tma_store_wait"),))  # until the tile has been read

    def around(self, writes: Body) -> Body:
        alloc = Alloc(self.tile, {"swizzle": tile_swizzle(self.tile)})
        return alloc, self.wait, self._barrier, *writes, Call("fence_async_proxy"), self._barrier, self._issue


def tile_swizzle(tile: Buffer) -> int:
    width = swizzle_bytes(tile.shape[-1] * tile.dtype.itemsize)
    if width is None:
        raise BuildError(f"the rows of {tile.name}, of shape {tile.shape}, cannot be swizzled")
    return width


def _panels(in_tile: Access, in_tensor: Access, loops: list[For]) -> list[tuple[tuple[Expr, ...], Attrs]]:
    """The operands of one instruction for each panel of the tile, given an element's place on both sides."""
    tile, tensor, (slot, row, column) = in_tile.buffer, in_tensor.buffer, in_tile.indices
    *corner, left = (substitute(i, {loop.var: ZERO for loop in loops}) for i in in_tensor.indices)
    ranges = Ranges.of_extents({loop.var: loop.count for loop in loops})
    *offsets, across = (simplify(i - start, ranges) for i, start in zip(in_tensor.indices, (*corner, left)))
    # Under its mask, the index of a tensor with one row has become 0.
    row_dims = [dim for dim, offset in enumerate(offsets) if offset != ZERO] or [
        dim for dim in range(len(offsets)) if tensor.shape[dim] == 1
    ][:1]
    if across != column or len(row_dims) != 1 or offsets[row_dims[0]] not in (row, ZERO):
        raise BuildError(f"TMA cannot move {tile.name}: it is not a box of {tensor.name}")
    _, rows, columns = tile.shape
    panel = tile_swizzle(tile) // tile.dtype.itemsize
    box = (*(rows if dim in row_dims else 1 for dim in range(len(offsets))), panel)
    attrs: Attrs = {"shape": tensor.shape, "box": box, "swizzle": tile_swizzle(tile)}
    origin = op("address", tensor.at(*(ZERO for _ in tensor.shape)))
    starts = range(0, columns, panel)
    return [((op("address", tile.at(slot, 0, x)), origin, *corner, left + x), attrs) for x in starts]
