"""Cuts a long reduction with few results into pieces that fill the machine, and adds those up in a second kernel."""

import math
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from metasched.compute.definition import Axis
from metasched.hardware.atoms import WARP_ATOMS, WARPGROUP_ATOMS
from metasched.hardware.target import Target
from metasched.ir.stmt import BLOCK, THREAD
from metasched.schedule.schedule import Schedule
from metasched.space.crossings import alignment, interleaved_run, largest_first, size, steps_of
from metasched.space.fallback import one_by_one
from metasched.space.fusion import absorb_producers
from metasched.space.hopper import warpgroup_tiles
from metasched.space.products import as_matrix_product
from metasched.space.register_tiles import register_tiling
from metasched.space.row_groups import row_group
from metasched.space.rows import schedule_rows
from metasched.space.structure import (
    LONGEST_RUN,
    covering,
    has_reuse,
    is_long_column,
    is_streaming,
    merged,
    runs_along_memory,
)
from metasched.space.warp_tiles import warp_tiling
from metasched.stages.state import Stage

# The least work that is worth a piece of its own, and the results that keep one core busy.
_SHORTEST_ROW, _SHORTEST_COLUMN, _SHORTEST_TILED = 2048, 16, 128
_ROWS_PER_CORE, _COLUMNS_PER_SM, _TILED_PER_SM = 4, 4096, 2048
_SHORTEST_TENSOR, _TENSOR_RESULTS_PER_SM = 256, 16384
_STEP_PRODUCTS, _MOST_COUNTS, _EVEN_ENOUGH = 4, 8, 3
_FEWEST_TILED = 4
_RUNS_PER_SM, _BLOCK_SIZES, _UNROLL_LIMIT = 2048, (128, 256), 512


def split_reduction(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    if not sch.definition(stage).reducer:
        return
    yield from _split_warpgroup_tiles(sch.copy(), stage, target)
    yield from _split_warp_tiles(sch.copy(), stage, target)
    if is_streaming(sch.definition(stage)):  # a tiled stage takes its producers into its copies
        absorb_producers(sch, stage)
    definition = sch.definition(stage)
    length, results = math.prod(axis.extent for axis in definition.reduce_axes), definition.buffer.size
    if not is_streaming(definition):
        # Results that fill the machine only in small tiles are better off in a few pieces, with larger ones.
        room = _TILED_PER_SM * target.cores / results
        wanted = min(max(int(room), _FEWEST_TILED) * (room >= 1), length // _SHORTEST_TILED)
        if (
            target.is_gpu
            and has_reuse(definition)
            and wanted >= _FEWEST_TILED
            and (partial := _cut(sch, stage, wanted, exact=True))
        ):
            for name, tiled in register_tiling(sch, partial, target):
                one_by_one(tiled, stage, target)
                yield f"split {name}", tiled
    elif target.is_gpu and (run := interleaved_run(definition)):
        yield from _split_interleaved(sch, stage, run, target)
    elif runs_along_memory(definition):
        wanted = max(
            min(_ROWS_PER_CORE * target.cores // results, length // _SHORTEST_ROW), length // LONGEST_RUN // 32
        )
        if wanted >= 2:
            partial = sch.rfactor(stage, _near_divisor(length, wanted) or wanted)
            if all(schedule_rows(sch, row_group(sch, each, with_columns=False), target) for each in (partial, stage)):
                yield "split rows", sch
    elif target.is_gpu:
        wanted = min(_COLUMNS_PER_SM * target.cores // results, length // _SHORTEST_COLUMN)
        if wanted >= 2 and (partial := _cut(sch, stage, wanted, exact=False)):
            one_by_one(sch, partial, target)
            # Few columns make few blocks, which would take long over so many pieces.
            if is_long_column(sch.definition(stage)) and (again := _cut(sch, stage, wanted // _SHORTEST_COLUMN, False)):
                one_by_one(sch, again, target)
            if schedule_rows(sch, row_group(sch, stage, with_columns=False, refuses=is_long_column), target):
                yield "split columns", sch


def _split_interleaved(sch: Schedule, stage: Stage, run: list[Axis], target: Target) -> Iterator[tuple[str, Schedule]]:
    """Neighbouring threads take neighbouring runs, of other results or pieces, so that a warp reads whole lines."""
    definition, loops = sch.definition(stage), sch.loops(stage)
    longest = max(
        (loop for axis, loop in zip(definition.axes, loops) if axis.reduces and axis not in run),
        key=attrgetter("extent"),
    )
    most = min(longest.extent, size(definition.reduce_axes) // (2 * _SHORTEST_COLUMN))
    wanted = min(_RUNS_PER_SM * target.cores // definition.buffer.size, most)
    wanted = max(wanted, min(longest.extent, -(-size(definition.reduce_axes) // LONGEST_RUN)))
    if size(definition.reduce_axes) > max(wanted, 1) * LONGEST_RUN:
        return
    if wanted < 2:
        _along_runs(sch, stage, run, target)
        yield "runs", sch
        return
    partial = sch.rfactor(stage, _near_divisor(longest.extent, wanted) or wanted, over=longest, interleave=True)
    sch.transform_layout(partial, [*range(1, len(sch.definition(partial).indices)), 0])  # pieces last, as a row
    _along_runs(sch, partial, run, target)
    if schedule_rows(sch, row_group(sch, stage, with_columns=False, refuses=interleaved_run), target):
        yield "split runs", sch


def _along_runs(sch: Schedule, stage: Stage, run: list[Axis], target: Target) -> None:
    """Threads take results in the order of the operand, and a vector of a run at a time."""
    definition = sch.definition(stage)
    read = largest_first(definition)[0]
    steps, loops = steps_of(definition, read), dict(zip(definition.axes, sch.loops(stage)))
    lanes = math.gcd(alignment(definition, read, run), target.vector_bytes // read.dtype.itemsize)
    spatial = sorted(definition.spatial_axes, key=lambda axis: -abs(steps.get(axis, 0)))
    elements, inside = (merged(sch, [loops.pop(axis) for axis in axes]) for axes in (spatial, run[::-1]))
    blocks, thread = sch.split(elements, [None, sch.sample_categorical(covering(_BLOCK_SIZES, elements.extent))])
    turn, lane = sch.split(inside, [None, lanes])
    sch.reorder([blocks, thread, *loops.values(), turn, lane])
    sch.bind(blocks, BLOCK)
    sch.bind(thread, THREAD)
    sch.vectorize(lane)
    sch.auto_unroll(blocks, _UNROLL_LIMIT)


def _split_warpgroup_tiles(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    """Each piece is a whole number of steps, since TMA would read on into the next one."""
    has_taps = sum(axis.extent > 1 for axis in sch.definition(stage).reduce_axes) > 1
    if not (product := as_matrix_product(sch, stage, WARPGROUP_ATOMS, target)):
        return
    results, length, step = sch.definition(stage).buffer.size, product.k.extent, _STEP_PRODUCTS * product.atom.k
    most = min(2 * _TENSOR_RESULTS_PER_SM * target.cores // results, length // _SHORTEST_TENSOR, target.cores)
    counts = [count for count in range(2, most + 1) if length % (count * step) == 0][-_MOST_COUNTS:]
    are_few = _EVEN_ENOUGH * max(counts, default=0) < most or len(counts) < min(most - 1, _EVEN_ENOUGH)
    if is_uneven := not counts or (are_few and not has_taps):  # TMA cannot end a patch early
        counts = sorted({*counts, *(round(most / 1.3**n) for n in range(_MOST_COUNTS + 2))} - {0, 1})
    if counts:
        rounding: dict[str, Any] = {"multiple": step} if is_uneven else {}  # then the last piece ends in zeros
        partial = sch.rfactor(stage, sch.sample_categorical(counts), over=product.k, **rounding)
        pieces = as_matrix_product(sch, partial, WARPGROUP_ATOMS, target)
        for name, tiled in warpgroup_tiles(sch, partial, pieces, target) if pieces else ():
            one_by_one(tiled, stage, target)
            yield f"split {name}", tiled


def _split_warp_tiles(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    if not (product := as_matrix_product(sch, stage, WARP_ATOMS, target)):
        return
    results, length = sch.definition(stage).buffer.size, product.k.extent
    most = min(_TENSOR_RESULTS_PER_SM * target.cores // results, length // _SHORTEST_TENSOR)
    if counts := sorted({_near_divisor(length, most >> halvings) or 0 for halvings in range(5)} - {0, 1}):
        partial = sch.rfactor(stage, sch.sample_categorical(counts), over=product.k)
        for _, tiled in warp_tiling(sch, partial, target):
            one_by_one(tiled, stage, target)
            yield "split mma tiles", tiled


def _cut(sch: Schedule, stage: Stage, wanted: int, exact: bool) -> Stage | None:
    """Cuts the longest reduce axis into about so many pieces. If `exact`, they must be equal."""
    reducing = [loop for loop in sch.loops(stage) if loop.reduces]
    longest = max(reducing, key=lambda loop: loop.extent)
    wanted = min(wanted, longest.extent)
    parts = _near_divisor(longest.extent, wanted) or (0 if exact else wanted)
    if parts < 2 or math.prod(loop.extent for loop in reducing) > parts * LONGEST_RUN:
        return None
    return sch.rfactor(stage, parts, over=longest)


def _near_divisor(number: int, wanted: int) -> int | None:
    return next((n for n in range(wanted, wanted // 2, -1) if number % n == 0), None)
