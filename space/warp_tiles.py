"""The mma.sync space in which each warp multiplies a tile from shared memory."""

from collections.abc import Iterator
from functools import partial

from metasched.hardware.atoms import WARP_ATOMS
from metasched.hardware.resources import round_up
from metasched.hardware.target import Target
from metasched.ir.extent import is_fixed
from metasched.ir.stmt import BLOCK, THREAD_ROW, THREADS
from metasched.schedule.schedule import Schedule
from metasched.space.chains import Chain, chains
from metasched.space.fusion import cache_operands
from metasched.space.products import (
    MatrixProduct,
    as_matrix_product,
    gather_width,
    group_sizes,
    sums_segments,
    tile_size,
)
from metasched.stages.state import Stage

_MAX_GROUP, _WIDEST_WARP_TILE = 8, 128


def warp_tiling(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    """A ring of swizzled tiles that cp.async fills, and ldmatrix reads."""
    if not (product := as_matrix_product(sch, stage, WARP_ATOMS, target)):
        return
    for prefix, finished, chain in chains(sch, stage, product):
        _tile(finished, stage, product, chain)
        yield f"{prefix}mma tiles", finished


def _tile(sch: Schedule, stage: Stage, product: MatrixProduct, chain: Chain) -> None:
    (atom, batch, m, n, k), tile = product, partial(tile_size, sch)
    caches = cache_operands(sch, stage, "shared", gather=lambda _: True)
    skips = sums_segments(sch, stage, caches, k)
    heights = (16, 32, 48, 64) if atom.is_wide else (16, 32, 64)  # slow products must fill the last wave well
    m0, m1, m2 = sch.split(m, [None, tile(m, (1, 2, 4), atom.m), tile(m, heights)])
    sharers = -(-n.extent // _WIDEST_WARP_TILE) if chain.needs_whole_rows else 1  # warps, of each row
    if chain.needs_whole_rows or chain.piece:
        n0, n1, n2 = sch.split(n, [None, sharers, chain.piece or round_up(-(-n.extent // sharers), atom.min_n)])
    else:
        n0, n1, n2 = sch.split(n, [None, tile(n, (1, 2, 4), atom.min_n), tile(n, (8, 16, 32, 64))])
    steps, k1, k2 = sch.split(k, [None, tile(k, (1, 2, 4, 8), atom.k), atom.k])
    grouped, other = (m0, n0) if is_fixed(m.extent) else (n0, m0)
    groups, in_group = sch.split(grouped, group_sizes(sch, grouped, _MAX_GROUP))
    blocks = [*batch, groups, other, in_group]
    sch.reorder([*blocks, m1, n1, steps, k1, m2, n2, k2])
    sch.bind(sch.fuse(blocks), BLOCK)
    if sharers > 1:
        sch.bind(m1, THREADS[0])
    sch.bind(warps := n1 if sharers > 1 else sch.fuse([m1, n1]), THREAD_ROW)
    sch.unroll(k1)
    sch.tensorize([m2, n2, k2], atom.name)
    for epilogue in chain.stages:
        sch.reverse_compute_at(epilogue, warps)
    for cache in caches:
        sch.compute_at(cache, steps)
        sch.vector_width(cache, gather_width(sch.definition(cache)))
    sch.pipeline(steps, sch.sample_categorical([1, 2, 3, 4, 5]))
    if skips:
        sch.skip_masked(steps)
