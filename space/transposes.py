"""Tiles a stage that transposes along both of its directions, so that neither loads nor stores are scattered."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from metasched.compute.definition import Axis, Definition
from metasched.hardware.atoms import VECTOR_BYTES
from metasched.hardware.target import WARP, Target
from metasched.ir.expr import Access, variables
from metasched.ir.stmt import BLOCK, THREAD
from metasched.schedule.schedule import Schedule
from metasched.space.crossings import Crossing, alignment, crossing, crossing_of_runs, size, steps_of
from metasched.space.fallback import fallback
from metasched.space.fusion import absorb_producers, cache_result, epilogue_of
from metasched.space.structure import by_kind, covering, is_streaming, merged
from metasched.stages.state import Choice, Loop, Stage

_LINE_BYTES, _BANK_BYTES, _LONGEST_SIDE = 128, 4, 64
_THREADS, _MOST_TURNS, _MOST_TILES = 256, 16, 4
_TILE_BYTES = 16 * 1024  # more would leave an SM fewer blocks than it has threads for
_LONGEST_WINDOW, _ACCUMULATORS, _WINDOW_RUN_BYTES = 64, 32, 64
_CPU_SIDE, _CPU_TILE = 32, 4096
_UNROLL_LIMIT = 512


def transposed_or_plain(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    """The plain schedule is not offered where it would scatter its accesses, since the cost model underrates that."""
    if tiled := list(transposing_tiles(sch.copy(), stage, target)):
        yield from tiled
    else:
        yield from fallback(sch, stage, target)


def transposing_tiles(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    absorb_producers(sch, stage)
    definition = sch.definition(stage)
    if not definition.reducer:
        if found := crossing(definition):
            (_through_shared if target.is_gpu else _in_cache_blocks)(sch, stage, found)
            yield "transposing tiles", sch
        elif target.is_gpu and len(definition.buffers) == 1 and (runs := crossing_of_runs(definition)):
            _in_whole_runs(sch, stage, *runs)
            yield "transposing runs", sch
    elif target.is_gpu and is_streaming(definition) and len(definition.buffers) == 1:
        found = crossing(definition, _stored_order(sch, stage))
        if found and size(definition.reduce_axes) <= _LONGEST_WINDOW:
            _in_registers(sch, stage, found)
            yield "transposing windows", sch


class _Tiling(NamedTuple):
    """The loops of a stage, by who counts them."""

    blocks: list[Loop]
    threads: list[Loop]
    turns: list[Loop]
    lane: Loop


class _Sides(NamedTuple):
    """What the shape of a tile follows from. Its rows run along the operand, and its columns along the result."""

    row: int  # the elements of a row that fill a cache line
    column: int
    itemsize: int  # of all the operands that have tiles

    def turns(self, sch: Schedule, fewest: int, elements: int, needed: int) -> Choice:
        """Draws how many times a block takes so many elements, up to the `needed` times that cover the side."""
        counts = [n * fewest for n in (1, 2, 4, 8, 16) if n * fewest * elements * self.itemsize <= _TILE_BYTES]
        return sch.sample_categorical(sorted({min(count, needed) for count in counts or [fewest]})[-2:])


def _through_shared(sch: Schedule, stage: Stage, found: Crossing) -> None:
    """Threads copy a tile in as it lies. Then each gathers vectors of the result from its columns."""
    definition = sch.definition(stage)
    crossed = [read for read in definition.operands if _runs_along(definition, read, found)]
    crossed = list(dict.fromkeys([found.read, *crossed]))[:_MOST_TILES]
    direct = [read for read in definition.operands if read not in crossed and found.storing[0] in variables(read)]
    widest = VECTOR_BYTES // max([definition.buffer.dtype.itemsize, *(read.dtype.itemsize for read in direct)])
    total = sum(read.dtype.itemsize for read in crossed)
    # Rows are shorter if there are many tiles, or wide ones, so that all fit in shared memory.
    row = min(_LONGEST_SIDE, _LINE_BYTES // found.read.dtype.itemsize, _power_below(3 * _LINE_BYTES // (2 * total)))
    sides = _Sides(row, min(_LONGEST_SIDE, _LINE_BYTES // definition.buffer.dtype.itemsize), total)
    width, height = size(found.loading), size(found.storing)
    both = [*found.storing, *found.loading]
    is_run = both == [axis for axis in reversed(definition.axes) if axis.extent > 1][: len(both)]
    is_flat = is_run and height < 2 * sides.column and height % widest != 0
    lanes = math.gcd(widest, width * height if is_flat else height)
    across = min(WARP, height // lanes if height < 2 * sides.column else max(1, sides.column // lanes))
    down = 0 if is_flat or width >= 2 * sides.row else _threads_for_whole_rows(width, across)
    runs = [alignment(definition, read, [*found.loading, *(found.storing if down else ())]) for read in crossed]

    positions = [definition.operands.index(read) for read in crossed]
    others, loading, storing = _merged_sides(sch, stage, found)
    caches = {}
    for read, run in zip([sch.definition(stage).operands[position] for position in positions], runs):
        if read in (operands := sch.definition(stage).operands):  # caching a gather takes the read of its index along
            caches[sch.cache_read(stage, operands.index(read), "shared", gather=True)] = run
    if is_flat:
        tiling = _flat_tiles(sch, loading, storing, lanes, sides)
    elif down:
        tiling = _whole_rows(sch, loading, storing, lanes, across, down, sides)
    else:
        tiling = _boxes(sch, loading, storing, lanes, across, sides)
    threads = _bound(sch, others, tiling)
    for cache, run in caches.items():
        itemsize = sch.definition(cache).buffer.dtype.itemsize
        word = max(1, _BANK_BYTES // itemsize)
        # A skew keeps vectors aligned, so those much wider than the result's would leave columns in few banks.
        vector = math.gcd(run, VECTOR_BYTES // itemsize, 2 * max(lanes, word))
        sch.compute_at(cache, threads)
        sch.vector_width(cache, vector)
        # A warp reads so many columns at once, from rows that are `lanes` apart or, if it wraps round often, from all.
        columns = min(_power_below(WARP * lanes // height), 8 * word) if is_flat else WARP // _power_below(across)
        rows = 1 if is_flat and height <= 2 * lanes else lanes
        sch.skew_rows(cache, max(rows, vector // math.gcd(vector, width)), max(vector, word, columns))


def _in_whole_runs(sch: Schedule, stage: Stage, run: Axis, found: Crossing) -> None:
    """A tile is a box of the operand. Each thread moves a run at a time, and a warp stores neighbouring ones."""
    definition, (*inner, outer), (along,) = sch.definition(stage), found.loading, found.storing
    loops, cache = dict(zip(definition.axes, sch.loops(stage))), sch.cache_read(stage, 0, "shared")
    itemsize = found.read.dtype.itemsize
    count = _even_part(outer.extent, max(2, _LINE_BYTES // (itemsize * size([run, *inner]))))
    a_block, a_tile = sch.split(loops.pop(outer), [None, count])
    b_block, b_thread = sch.split(loops.pop(along), [None, across := _even_part(along.extent, _LONGEST_SIDE)])
    a_turn, a_thread = sch.split(a_tile, [None, math.gcd(count, _power_below(_THREADS // across))])
    turns, lane = [a_turn, *map(loops.pop, reversed(inner))], loops.pop(run)
    threads = _bound(sch, list(loops.values()), _Tiling([b_block, a_block], [a_thread, b_thread], turns, lane))
    sch.compute_at(cache, threads)
    rows, aligned = size(inner) * count, alignment(definition, found.read, [run, *found.loading])
    sch.vector_width(cache, vector := math.gcd(aligned, rows * run.extent, 2 * _BANK_BYTES // itemsize))
    sch.skew_rows(cache, rows, max(vector, run.extent))


def _runs_along(definition: Definition, read: Access, found: Crossing) -> bool:
    """Whether it lies as the operand of the crossing does."""
    steps = steps_of(definition, read)
    finest = min(steps, key=lambda axis: abs(steps[axis]), default=None)
    return finest in found.loading and found.storing[0] in steps


def _threads_for_whole_rows(width: int, across: int) -> int:
    """How many threads can share a short row evenly; 0 if no number suits a block."""
    counts = [n for n in range(1, width + 1) if width % n == 0 and width <= n * _MOST_TURNS]
    fitting = [n for n in counts if n * across <= _THREADS][-1:] or [n for n in counts if n * across <= 2 * _THREADS]
    return fitting[0] if fitting else 0


def _boxes(sch: Schedule, loading: Loop, storing: Loop, lanes: int, across: int, sides: _Sides) -> _Tiling:
    down = min(_power_below(_THREADS // across), 2 * _power_below(loading.extent - 1))
    repeats = -(-min(sides.column, storing.extent) // (across * lanes))
    turns = sides.turns(sch, -(-sides.row // down), down * repeats * across * lanes, -(-loading.extent // down))
    a_block, a_turn, a_thread = sch.split(loading, [None, turns, down])
    b_block, b_turn, b_thread, lane = sch.split(storing, [None, repeats, across, lanes])
    return _Tiling([a_block, b_block], [a_thread, b_thread], [a_turn, b_turn], lane)


def _whole_rows(
    sch: Schedule, loading: Loop, storing: Loop, lanes: int, across: int, down: int, sides: _Sides
) -> _Tiling:
    """Short rows follow each other in the operand, so vectors that copy a tile may run on from one into the next."""
    elements, vectors = loading.extent * across * lanes, -(-storing.extent // (across * lanes))
    groups = _power_below(min(_THREADS // (down * across), _TILE_BYTES // (elements * sides.itemsize), vectors))
    turns = sides.turns(sch, 1, groups * elements, -(-vectors // groups))
    a_turn, a_thread = sch.split(loading, [None, down])
    b_block, b_turn, b_group, b_thread, lane = sch.split(storing, [None, turns, groups, across, lanes])
    return _Tiling([b_block], [b_group, a_thread, b_thread], [a_turn, b_turn], lane)


def _flat_tiles(sch: Schedule, loading: Loop, storing: Loop, lanes: int, sides: _Sides) -> _Tiling:
    """Short columns follow each other in the result, so its vectors may run on from one into the next."""
    vectors = -(-loading.extent // lanes)
    groups = _power_below(min(_THREADS // storing.extent, vectors))
    threads = groups * storing.extent
    turns = sides.turns(sch, -(-sides.row // (2 * groups * lanes)), threads * lanes, -(-vectors // groups))
    block, turn, thread, lane = sch.split(sch.merge_axes([loading, storing]), [None, turns, threads, lanes])
    return _Tiling([block], [thread], [turn], lane)


def _in_registers(sch: Schedule, stage: Stage, found: Crossing) -> None:
    """Each thread reduces a small matrix of windows: it loads vectors along one side, and stores along the other."""
    definition, itemsize = sch.definition(stage), found.read.dtype.itemsize
    lanes = math.gcd(VECTOR_BYTES // itemsize, alignment(definition, found.read, found.loading))
    step = abs(steps_of(definition, found.read)[found.loading[0]])
    result = cache_result(sch, stage, "local")
    widest = min(VECTOR_BYTES // sch.definition(result).buffer.dtype.itemsize, _ACCUMULATORS // lanes)
    others, loading, storing = _merged_sides(sch, stage, found)
    down = max(1, min(_WINDOW_RUN_BYTES // (lanes * step * itemsize), WARP // 2, loading.extent // lanes))
    stored, across = math.gcd(widest, storing.extent), WARP // _power_below(down)
    # A block's warps lie side by side in the operand, and share its cache lines.
    warps = min(_power_below(-(-loading.extent // (down * lanes))), 4)
    groups = sch.sample_categorical(covering([4 // warps, 8 // warps], -(-storing.extent // (across * stored))))
    a_block, a_warp, a_thread, lane = sch.split(loading, [None, warps, down, lanes])
    b_block, b_thread, b_turn = sch.split(storing, [None, across, stored])
    b_block, b_warp = sch.split(b_block, [None, groups])
    turns = [b_turn, *by_kind(sch.loops(stage))[1]]
    threads = _bound(sch, others, _Tiling([b_block, a_block], [b_warp, a_warp, b_thread, a_thread], turns, lane))
    sch.reverse_compute_at(result, threads)
    sch.vector_width(result, stored)


def _stored_order(sch: Schedule, stage: Stage) -> Sequence[Axis]:
    """The spatial axes of a reduction, in the order of its epilogue's dimensions."""
    definition, epilogue = sch.definition(stage), epilogue_of(sch, stage)
    if not epilogue or definition.indices != definition.spatial_axes:
        return definition.spatial_axes
    reader = sch.definition(epilogue)
    read = next(read for read in reader.operands if read.buffer is definition.buffer)
    own = dict(zip(read.indices, definition.spatial_axes))
    return [own[axis] for axis in reader.axes if axis.extent > 1]


def _in_cache_blocks(sch: Schedule, stage: Stage, found: Crossing) -> None:
    others, loading, storing = _merged_sides(sch, stage, found)
    rows = _even_part(loading.extent, max(_CPU_SIDE, _CPU_TILE // storing.extent))
    columns = _even_part(storing.extent, max(_CPU_SIDE, _CPU_TILE // rows))
    (a_block, a_turn), (b_block, b_turn) = sch.split(loading, [None, rows]), sch.split(storing, [None, columns])
    sch.reorder([*others, a_block, b_block, a_turn, b_turn])
    sch.parallel(sch.fuse([*others, a_block, b_block]))


def _even_part(extent: int, most: int) -> int:
    """A size near `most` that leaves no tail to mask, if there is one."""
    return next((n for n in range(most, most // 2 - 1, -1) if extent % n == 0), min(most, extent))


def _merged_sides(sch: Schedule, stage: Stage, found: Crossing) -> tuple[list[Loop], Loop, Loop]:
    """The other spatial loops, and one loop for each side of the crossing."""
    loops = dict(zip(sch.definition(stage).axes, sch.loops(stage)))
    loading, storing = ([loops.pop(axis) for axis in reversed(side)] for side in (found.loading, found.storing))
    return by_kind(loops.values())[0], merged(sch, loading), merged(sch, storing)


def _bound(sch: Schedule, others: list[Loop], tiling: _Tiling) -> Loop:
    """Gives the loop over threads."""
    sch.reorder([*others, *tiling.blocks, *tiling.threads, *tiling.turns, tiling.lane])
    blocks, threads = sch.fuse([*others, *tiling.blocks]), sch.fuse(tiling.threads)
    sch.bind(blocks, BLOCK)
    sch.bind(threads, THREAD)
    sch.vectorize(tiling.lane)
    sch.auto_unroll(blocks, _UNROLL_LIMIT)
    return threads


def _power_below(number: int) -> int:
    """The largest power of two up to `number`, and at least 1."""
    return 1 << max(number, 1).bit_length() - 1
