"""The classic GPU space: SSSRRSRS tiling with shared operands, plain or pipelined with cp.async."""

import math
from collections.abc import Iterator

from metasched.hardware.atoms import VECTOR_BYTES
from metasched.hardware.target import MAX_THREADS, WARP, Target
from metasched.ir.stmt import BLOCK, THREAD, VTHREAD
from metasched.schedule.schedule import Schedule
from metasched.space.fusion import cache_operands, cache_result
from metasched.space.structure import by_kind, has_reuse, tile_shares
from metasched.stages.state import Choice, Loop, Stage

_MAX_INNERMOST, _MAX_ACCUMULATORS = 64, 256
_UNROLL_LIMITS = (0, 16, 64, 512, 1024)


def classic_tiling(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    if target.is_gpu and has_reuse(sch.definition(stage)):
        yield "classic", _tiled(sch.copy(), stage, depth=1)
        if target.capability >= 80:
            for stages in (4, 5):
                yield f"classic stage {stages}", _tiled(sch.copy(), stage, depth=stages - 1)


def _tiled(sch: Schedule, stage: Stage, depth: int) -> Schedule:
    result = cache_result(sch, stage, "local")
    caches = cache_operands(sch, stage, "shared")
    spatial, reducing = by_kind(sch.loops(stage))

    def sample(loop: Loop, shares: list[int]) -> list[Choice]:
        return sch.sample_perfect_tile(loop, len(shares), max_innermost=_MAX_INNERMOST, shares=shares)

    spatial_tiles = [sample(loop, tile_shares(spatial, (2.5, 128, 2.5, 2.5))) for loop in spatial]
    threads = (1 if math.prod(loop.extent for loop in spatial) <= 2 * WARP else WARP, MAX_THREADS)
    sch.constrain([tile[2] for tile in spatial_tiles], *threads, "threads")
    sch.constrain([tile[level] for tile in spatial_tiles for level in (1, 3, 4)], 1, _MAX_ACCUMULATORS, "accumulators")
    reduce_tiles = [sample(loop, tile_shares(reducing, (4, 4))) for loop in reducing]

    s0, s1, s2, s3, s4 = zip(*(sch.split(loop, tile) for loop, tile in zip(spatial, spatial_tiles)))
    r0, r1, r2 = zip(*(sch.split(loop, tile) for loop, tile in zip(reducing, reduce_tiles)))
    sch.reorder([*s0, *s1, *s2, *r0, *r1, *s3, *r2, *s4])
    blocks, virtual_threads, thread = sch.fuse(s0), sch.fuse(s1), sch.fuse(s2)
    sch.bind(blocks, BLOCK)
    sch.bind(virtual_threads, VTHREAD)
    sch.bind(thread, THREAD, extent_range=threads)
    sch.reverse_compute_at(result, thread)

    steps = r0[-1] if depth == 1 else sch.fuse(r0)
    for cache in caches:
        sch.compute_at(cache, steps)
        itemsize = sch.definition(cache).buffer.dtype.itemsize
        widths = [1, 2, 3, 4] if itemsize == 4 else [w for w in (1, 2, 4, 8, 16) if w * itemsize <= VECTOR_BYTES]
        sch.vector_width(cache, sch.sample_categorical(widths))
    if depth > 1:
        sch.pipeline(steps, depth)
    sch.auto_unroll(blocks, sch.sample_categorical(_UNROLL_LIMITS))
    return sch
