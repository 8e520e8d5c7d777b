"""The mma.sync space for a product with one short side.

Each element of the other operand is then used by one warp only, so it goes straight to its registers. Any decoding
happens there, and the warps of a block share the sum.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from metasched.hardware.atoms import VECTOR_BYTES, WARP_ATOMS, Atom
from metasched.hardware.resources import round_up
from metasched.hardware.target import Target
from metasched.ir.extent import is_fixed
from metasched.ir.stmt import BLOCK, THREAD_ROW, THREADS
from metasched.schedule.schedule import Schedule
from metasched.space.fusion import absorb_producers, cache_result
from metasched.space.products import MatrixProduct, as_matrix_product, join_sibling, tile_size
from metasched.space.structure import runs_along_memory
from metasched.stages.state import Choice, Loop, Stage

_MAX_WARPS, _LARGEST_TEAM, _SKINNY, _MOST_UNROLLED = 32, 16, 64, 2**19
_DEEPEST = 8  # instructions along the sum, for which a thread has a whole vector of a row of four bits


class _Tiles(NamedTuple):
    warps: int | Choice  # along the long side
    height: int | Choice  # of each one's tile
    along_sum: list[int | Choice | None]  # steps, unrolled turns, warps, and the depth of each


_Chooser = Callable[[Schedule, Atom, Loop, int, Loop], _Tiles]  # from the long side, the columns and the sum


def streamed_products(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    ways = ("streamed mma", "fragment"), ("streamed mma, half shared", "shared")
    return _variants(sch, stage, target, [(name, scope, partial(_any_tiles, scope)) for name, scope in ways])


def streamed_in_one_step(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    """For a product that is mostly latency: many warps share the sum, so each can load nearly all its weights early.

    Blocks of few warps may be as quick alone. But those that start early crowd on the SMs that are free first.
    """
    return _variants(sch, stage, target, [("mma in one step", "fragment", _wide_teams)])


def _variants(
    sch: Schedule, stage: Stage, target: Target, ways: list[tuple[str, str, _Chooser]]
) -> Iterator[tuple[str, Schedule]]:
    if not (product := as_matrix_product(sch, stage, WARP_ATOMS, target)):
        return
    if min(product.m.extent, product.n.extent) > _SKINNY or not runs_along_memory(sch.definition(stage)):
        return
    epilogue = join_sibling(joined := sch.copy(), stage, WARP_ATOMS, target)
    for name, short_scope, choose in ways:
        if epilogue:
            _stream(variant := joined.copy(), stage, product, short_scope, choose, epilogue)
            yield f"joined {name}", variant
        _stream(variant := sch.copy(), stage, product, short_scope, choose)
        yield name, variant


def _any_tiles(short_scope: str, sch: Schedule, atom: Atom, long: Loop, columns: int, k: Loop) -> _Tiles:
    tile, deepest = partial(tile_size, sch), _DEEPEST * atom.k
    warps = tile(long, range(1, 9) if short_scope == "shared" else (1, 2, 4), atom.m)
    team = tile(k, (1, 2, 4, 8, _LARGEST_TEAM), deepest)
    sch.constrain([warps, team], 1, _MAX_WARPS, "warps")
    height = tile(long, (16, 32, 64))
    unrolled, depth = tile(k, (1, 2, 4, 8), deepest), tile(k, (deepest // 4, deepest // 2, deepest))
    sch.constrain([height, columns, unrolled, depth], 1, _MOST_UNROLLED, "unrolled products")
    return _Tiles(warps, height, [None, unrolled, team, depth])


def _wide_teams(sch: Schedule, atom: Atom, long: Loop, columns: int, k: Loop) -> _Tiles:
    parts = -(-k.extent // (depth := _DEEPEST * atom.k))
    turns = -(-parts // _LARGEST_TEAM)
    warps = sch.sample_categorical((1, 2, 4, 8))
    team = sch.sample_categorical(sorted({-(-parts // count) for count in (turns, 2 * turns)}))
    sch.constrain([warps, team], 1, _LARGEST_TEAM, "warps")
    return _Tiles(warps, atom.m, [1, None, team, depth])


def _stream(
    sch: Schedule, stage: Stage, product: MatrixProduct, scope: str, choose: _Chooser, epilogue: Stage | None = None
) -> None:
    """`scope` is that of the short operand."""
    atom, batch, m, n, k = product
    short, long = sorted((m, n), key=lambda loop: loop.extent)
    result = epilogue or cache_result(sch, stage, "fragment")
    are_short = [short.digits[0].axis in axes for axes in sch.definition(stage).operand_axes]
    reused = [sch.cache_read(stage, n, scope, gather=True) for n, is_short in enumerate(are_short) if is_short]
    streamed = [
        sch.cache_read(stage, n, "fragment", gather=True) for n, is_short in enumerate(are_short) if not is_short
    ]
    warps, height, along_sum = choose(sch, atom, long, width := round_up(int(short.extent), atom.min_n), k)
    if is_fixed(short.extent):
        repeats, columns = [], sch.pad_axis(short, atom.min_n)
    else:  # beyond its sample, further blocks stream the long side again
        *repeats, columns = sch.split(short, [None, width])
    long0, long1, rows = sch.split(long, [None, warps, height])
    steps, turns, k1, k2 = sch.split(k, along_sum)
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
        sch.compute_at(cache, steps if scope == "shared" else turns)
        if scope == "shared":
            sch.vector_width(cache, VECTOR_BYTES // sch.definition(cache).buffer.dtype.itemsize)
    if scope == "shared":
        sch.pipeline(steps, sch.sample_categorical([1, 2, 3]))
