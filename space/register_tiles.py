"""Register tiles on a GPU's ordinary cores, with padded axes, vector accesses, skewed shared rows."""

import math
from collections.abc import Iterator

from metasched.compute.definition import Definition
from metasched.hardware.atoms import CP_ASYNC_BYTES, VECTOR_BYTES
from metasched.hardware.target import WARP, Target
from metasched.ir.expr import Buffer
from metasched.ir.extent import common_divisor
from metasched.ir.stmt import BLOCK, THREAD, VTHREAD
from metasched.schedule.schedule import Schedule
from metasched.space.fusion import cache_operands, cache_result
from metasched.space.structure import by_kind, covering, has_reuse, paddings, tile_shares
from metasched.stages.state import Loop, Stage

_MAX_THREADS, _MAX_ACCUMULATORS, _MAX_STEP = 512, 128, 256
_MOST_WASTE = 0.15


def register_tiling(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    if not target.is_gpu or not has_reuse(sch.definition(stage)):
        return
    yield "register tiles", _tiled(sch.copy(), stage, is_outer=False)
    # Transposing takes a copy for each element, and cp.async has none of under four bytes.
    if all(read.dtype.itemsize in CP_ASYNC_BYTES for read in sch.definition(stage).operands):
        yield "outer products", _tiled(sch, stage, is_outer=True)


def _tiled(sch: Schedule, stage: Stage, is_outer: bool) -> Schedule:
    """In an outer product, a thread reads vectors across the sum from both tiles, and walks along its rows last.

    That lets the compiler keep factors and accumulators in different register banks.
    """
    result = cache_result(sch, stage, "local")
    caches = cache_operands(sch, stage, "shared")
    spatial, reducing = by_kind(sch.loops(stage))
    spatial_shares, reduce_shares = tile_shares(spatial, (4, 128, 8)), tile_shares(reducing, (16,))
    depths = covering((1, 2, 3, 4), math.prod(loop.extent for loop in reducing))
    fewest_threads = 1 if math.prod(loop.extent for loop in spatial) <= 2 * WARP else WARP

    spatial = [_padded(sch, loop) for loop in spatial]
    spatial_tiles = [sch.sample_perfect_tile(loop, 4, max_innermost=16, shares=spatial_shares) for loop in spatial]
    sch.constrain([tile[2] for tile in spatial_tiles], fewest_threads, _MAX_THREADS, "threads")
    sch.constrain([tile[level] for tile in spatial_tiles for level in (1, 3)], 1, _MAX_ACCUMULATORS, "accumulators")
    reducing = [_padded(sch, loop) if loop.extent > 2 * WARP else loop for loop in reducing]
    reduce_tiles = [sch.sample_perfect_tile(loop, 2, shares=reduce_shares) for loop in reducing]
    sch.constrain([tile[1] for tile in reduce_tiles], 1, _MAX_STEP, "a reduction step")

    s0, s1, s2, s3 = zip(*(sch.split(loop, tile) for loop, tile in zip(spatial, spatial_tiles)))
    r0, r1 = zip(*(sch.split(loop, tile) for loop, tile in zip(reducing, reduce_tiles)))
    if is_outer:
        sch.reorder([*s0, *s2, *r0, *r1, *(loop for pair in zip(s1[::-1], s3[::-1]) for loop in pair)])
    else:
        sch.reorder([*s0, *s1, *s2, *r0, *r1, *s3])
    levels = {BLOCK: s0, THREAD: s2} if is_outer else {BLOCK: s0, VTHREAD: s1, THREAD: s2}
    bound, steps = {binding: sch.fuse(level) for binding, level in levels.items()}, sch.fuse(r0)
    for binding, loop in bound.items():
        sch.bind(loop, binding)
    sch.reverse_compute_at(result, bound[THREAD])
    sch.vector_width(result, VECTOR_BYTES // sch.definition(result).buffer.dtype.itemsize)

    for cache in caches:
        sch.compute_at(cache, steps)
        buffer = sch.definition(cache).buffer
        lanes, row = VECTOR_BYTES // buffer.dtype.itemsize, buffer.shape[-1] if buffer.shape else 1
        if is_outer and (across := _across_the_sum(sch.definition(stage), buffer)) is not None:
            sch.store_along(cache, across)
            sch.pad_rows(cache, lanes)  # or a warp would store a whole column in one bank
            continue
        sch.vector_width(cache, sch.sample_categorical(sorted({1, common_divisor(lanes, row)})))
        if row > lanes:
            sch.pad_rows(cache, sch.sample_categorical([0, lanes]))
    sch.pipeline(steps, sch.sample_categorical(depths))
    sch.auto_unroll(bound[BLOCK], sch.sample_categorical([256, 1024, 4096]))
    return sch


def _across_the_sum(definition: Definition, tile: Buffer) -> int | None:
    """If a tile's rows run along the sum, the last dimension along which results differ instead."""
    forms = definition.linear_read(tile) or ()
    spatial = [n for n, form in enumerate(forms) if tile.shape[n] > 1 and form.terms.keys() & definition.spatial_axes]
    return spatial[-1] if spatial and spatial[-1] < len(forms) - 1 else None


def _padded(sch: Schedule, loop: Loop) -> Loop:
    multiples = paddings(loop.extent, _MOST_WASTE)
    return sch.pad_axis(loop, sch.sample_categorical(multiples)) if len(multiples) > 1 else loop
