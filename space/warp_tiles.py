"""The mma.sync space: each warp multiplies a tile, from shared memory or straight from global memory."""

from collections.abc import Iterator
from functools import partial

from metasched.hardware.atoms import VECTOR_BYTES, WARP_ATOMS
from metasched.hardware.resources import round_up
from metasched.hardware.target import Target
from metasched.ir.extent import is_fixed
from metasched.ir.stmt import BLOCK, THREAD_ROW, THREADS
from metasched.schedule.schedule import Schedule
from metasched.space.chains import Chain, chains
from metasched.space.fusion import absorb_producers, cache_operands, cache_result
from metasched.space.products import (
    MatrixProduct,
    as_matrix_product,
    gather_width,
    group_sizes,
    join_sibling,
    tile_size,
)
from metasched.space.structure import runs_along_memory
from metasched.stages.state import Stage

_MAX_GROUP, _MAX_WARPS, _SKINNY, _MOST_UNROLLED = 8, 32, 64, 2**19
_WIDEST_WARP_TILE = 128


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
    m0, m1, m2 = sch.split(m, [None, tile(m, (1, 2, 4), atom.m), tile(m, (16, 32, 64))])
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


def streamed_products(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    """With one short side, each element of the other operand is used by one warp only, so it goes to its registers.

    Any decoding then happens there, and the warps of a block share the reduction.
    """
    if not (product := as_matrix_product(sch, stage, WARP_ATOMS, target)):
        return
    if min(product.m.extent, product.n.extent) > _SKINNY or not runs_along_memory(sch.definition(stage)):
        return
    epilogue = join_sibling(joined := sch.copy(), stage, WARP_ATOMS, target)
    for name, short_scope in ("streamed mma", "fragment"), ("streamed mma, half shared", "shared"):
        if epilogue:
            _stream(variant := joined.copy(), stage, product, short_scope, epilogue)
            yield f"joined {name}", variant
        _stream(variant := sch.copy(), stage, product, short_scope)
        yield name, variant


def _stream(
    sch: Schedule, stage: Stage, product: MatrixProduct, short_scope: str, epilogue: Stage | None = None
) -> None:
    (atom, batch, m, n, k), tile = product, partial(tile_size, sch)
    short, long = sorted((m, n), key=lambda loop: loop.extent)
    result = epilogue or cache_result(sch, stage, "fragment")
    are_short = [short.digits[0].axis in axes for axes in sch.definition(stage).operand_axes]
    reused = [sch.cache_read(stage, n, short_scope, gather=True) for n, is_short in enumerate(are_short) if is_short]
    streamed = [
        sch.cache_read(stage, n, "fragment", gather=True) for n, is_short in enumerate(are_short) if not is_short
    ]
    warps = tile(long, range(1, 9) if short_scope == "shared" else (1, 2, 4), atom.m)
    team = tile(k, (1, 2, 4, 8, 16), 8 * atom.k)
    sch.constrain([warps, team], 1, _MAX_WARPS, "warps")
    height = tile(long, (16, 32, 64))
    if is_fixed(short.extent):
        repeats, columns = [], sch.pad_axis(short, atom.min_n)
    else:  # beyond its sample, further blocks stream the long side again
        *repeats, columns = sch.split(short, [None, round_up(int(short.extent), atom.min_n)])
    unrolled, depth = tile(k, (1, 2, 4, 8), 8 * atom.k), tile(k, [atom.k * count for count in (2, 4, 8)])
    sch.constrain([height, columns.extent, unrolled, depth], 1, _MOST_UNROLLED, "unrolled products")
    long0, long1, rows = sch.split(long, [None, warps, height])
    steps, turns, k1, k2 = sch.split(k, [None, unrolled, team, depth])
    sch.reorder([*batch, long0, *repeats, long1, k1, steps, turns, rows, columns, k2])
    sch.bind(sch.fuse([*batch, long0, *repeats]), BLOCK)
    sch.bind(long1, THREADS[0])
    sch.bind(k1, THREAD_ROW)
    sch.unroll(turns)
    sch.tensorize([rows, columns, k2], atom.name)
    sch.reverse_compute_at(result, k1)
    for cache in *reused, *streamed:
        absorb_producers(sch, cache)
    for cache in streamed:
        sch.compute_at(cache, turns)
        sch.copy_with(cache, "stream")
    for cache in reused:
        sch.compute_at(cache, steps if short_scope == "shared" else turns)
        if short_scope == "shared":
            sch.vector_width(cache, VECTOR_BYTES // sch.definition(cache).buffer.dtype.itemsize)
    if short_scope == "shared":
        sch.pipeline(steps, sch.sample_categorical([1, 2, 3]))
