"""Turns the copy of a tile into instructions for the tensor memory accelerator."""

from metasched.errors import BuildError
from metasched.ir.expr import ZERO, Access, Expr, Op, op, substitute
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import simplify
from metasched.ir.stmt import Attrs, Block, Call, Store, perfect_nest
from metasched.schedule.atoms import swizzle_bytes


def tma_loads(copy: Block, barrier: Expr) -> list[Call]:
    """One load for each panel of the tile. TMA fills what is out of bounds with zeros, so the mask goes."""
    (loop,), (store,) = perfect_nest(copy.body)
    assert isinstance(store, Store)
    source = (
        store.value.args[1] if isinstance(store.value, Op) and store.value.name == "select" else store.value
    )
    if not isinstance(source, Access):
        raise BuildError(f"TMA cannot fill {copy.name}: it is not a plain copy")
    tile, (slot, *local) = store.target.buffer, store.target.indices
    corner = [substitute(index, {loop.var: ZERO}) for index in source.indices]
    ranges = Ranges().inside(loop)
    offsets = [simplify(index - start, ranges) for index, start in zip(source.indices, corner)]
    if [offset for offset in offsets if offset != ZERO] != local or offsets[-1] == ZERO:
        raise BuildError(f"TMA cannot fill {copy.name}: the tile is not a box of {source.buffer.name}")
    _, rows, columns = tile.shape
    swizzle = swizzle_bytes(columns * tile.dtype.itemsize)
    assert swizzle is not None
    panel = swizzle // tile.dtype.itemsize
    box = (*(1 if offset == ZERO else rows for offset in offsets[:-1]), panel)
    attrs: Attrs = {"shape": source.buffer.shape, "box": box, "swizzle": swizzle}
    tensor = op("address", source.buffer.at(*(ZERO for _ in corner)))
    return [
        Call(
            "tma_load",
            (op("address", tile.at(slot, 0, x)), barrier, tensor, *corner[:-1], corner[-1] + x),
            attrs,
        )
        for x in range(0, columns, panel)
    ]
