"""The Hopper space: persistent blocks in which a producer warpgroup feeds wgmma through a ring of tiles."""

from collections.abc import Iterator
from functools import partial

from metasched.ir.stmt import BLOCK, WARPGROUP
from metasched.schedule.atoms import VECTOR_BYTES, WGMMA, tma_load_obstacle, tma_store_obstacle
from metasched.schedule.schedule import Schedule
from metasched.schedule.state import Stage
from metasched.space.fusion import cache_operands, cache_result
from metasched.space.products import as_matrix_product, tile_size
from metasched.target import Target

# Widths that are no power of two can fill the last wave of blocks better.
_TILE_WIDTHS = (16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256)
_DEPTHS = (2, 3, 4, 5, 6, 8, 10)
_MAX_GROUP = 16


def hopper_tiling(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    if not (axes := as_matrix_product(sch, stage, [WGMMA], target)):
        return
    _, batch, m, n, k = axes
    result = cache_result(sch, stage, "fragment")
    caches = cache_operands(sch, stage, "shared", gather=lambda _: True)

    tile = partial(tile_size, sch)
    m0, consumers, m1, m2 = sch.split(m, [None, tile(m, (1, 2), WGMMA.m), tile(m, (1, 2), WGMMA.m), WGMMA.m])
    n0, n1 = sch.split(n, [None, tile(n, _TILE_WIDTHS)])
    steps, k1, k2 = sch.split(k, [None, tile(k, (2, 4, 8), WGMMA.k), WGMMA.k])
    # Blocks that run together cover a few rows of tiles and many columns, so their operands stay in L2.
    groups, in_group = sch.split(m0, sch.sample_perfect_tile(m0, 2, max_innermost=_MAX_GROUP))
    sch.reorder([*batch, groups, n0, in_group, consumers, steps, k1, m1, m2, n1, k2])
    tiles = sch.fuse([*batch, groups, n0, in_group])
    sch.bind(tiles, BLOCK)
    sch.bind(consumers, WARPGROUP)
    sch.unroll(k1)
    sch.unroll(m1)
    sch.tensorize([m2, n1, k2], WGMMA.name)
    sch.reverse_compute_at(result, consumers)

    tile_axes = {loop.digits[0].axis for loop in (m2, n1, k2)}
    for cache, read in zip(caches, sch.definition(stage).operands):
        sch.compute_at(cache, steps)
        if tma_load_obstacle(sch.definition(cache)) is None and read.indices[-1] in tile_axes:
            sch.copy_with(cache, "tma")
        else:
            sch.vector_width(cache, VECTOR_BYTES // read.dtype.itemsize)
    sch.pipeline(steps, sch.sample_categorical(_DEPTHS))
    sch.specialize(steps)
    # With two blocks on an SM, one's epilogue runs under the other's products.
    sch.persist(tiles, sch.sample_categorical([1, 2]))
    yield "wgmma", sch.copy()

    # Stores through shared memory take some of the ring's room, but run under the next tile's products.
    product = sch.definition(stage)
    if product.spatial_axes[-1] in tile_axes and tma_store_obstacle(product, sch.definition(result)) is None:
        sch.copy_with(result, "tma")
        yield "wgmma with TMA stores", sch
