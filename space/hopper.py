"""The Hopper space: persistent blocks in which a producer warpgroup feeds wgmma through a ring of tiles."""

from collections.abc import Iterator

from metasched.compute.definition import Axis
from metasched.ir.stmt import BLOCK, WARPGROUP
from metasched.schedule.atoms import VECTOR_BYTES, WGMMA, tma_obstacle
from metasched.schedule.schedule import Schedule
from metasched.schedule.state import Loop, Stage
from metasched.space.fusion import cache_operand, cache_result
from metasched.space.structure import Contraction, covering
from metasched.target import Target

# Widths that are no power of two can fill the last wave of blocks better.
_TILE_WIDTHS = (16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256)
_DEPTHS = (2, 3, 4, 5, 6, 8, 10)
_MAX_GROUP = 16


def hopper_tiling(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    definition = sch.definition(stage)
    roles, dtypes = Contraction.of(definition), {factor.dtype for factor in definition.factors}
    if target.arch != WGMMA.arch or roles is None or len(dtypes) != 1 or not dtypes <= set(WGMMA.dtypes):
        return
    loops = dict(zip(definition.axes, sch.loops(stage)))

    def merged(axes: list[Axis]) -> Loop:
        return sch.merge_axes([loops[axis] for axis in axes]) if len(axes) > 1 else loops[axes[0]]

    batch, m, n, k = [loops[axis] for axis in roles.batch], merged(roles.m), merged(roles.n), merged(roles.k)
    result = cache_result(sch, stage, "fragment")
    caches = [cache_operand(sch, stage, operand, "shared", gather=True) for operand in (0, 1)]

    one_or_two = covering((1, 2), -(-m.extent // WGMMA.m))
    m0, consumers, m1, m2 = sch.split(
        m, [None, sch.sample_categorical(one_or_two), sch.sample_categorical(one_or_two), WGMMA.m]
    )
    n0, n1 = sch.split(n, [None, sch.sample_categorical(covering(_TILE_WIDTHS, n.extent))])
    steps, k1, k2 = sch.split(
        k, [None, sch.sample_categorical(covering((2, 4, 8), -(-k.extent // WGMMA.k))), WGMMA.k]
    )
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
        if tma_obstacle(sch.definition(cache)) is None and read.indices[-1] in tile_axes:
            sch.copy_with(cache, "tma")
        else:
            sch.vector_width(cache, VECTOR_BYTES // read.dtype.itemsize)
    sch.pipeline(steps, sch.sample_categorical(_DEPTHS))
    sch.specialize(steps)
    # With two blocks on an SM, one's epilogue runs under the other's products.
    sch.persist(tiles, sch.sample_categorical([1, 2]))
    yield "wgmma", sch
