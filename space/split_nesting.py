"""Cuts the long sum of a nested product with few rows into pieces that fill a GPU, and combines them in one kernel."""

import math
from collections.abc import Iterator
from contextlib import suppress

from metasched.errors import Mismatch, ScheduleError
from metasched.hardware.atoms import WGMMA
from metasched.hardware.resources import round_up
from metasched.hardware.target import Target
from metasched.ir.expr import accesses, variables
from metasched.ir.stmt import BLOCK, THREAD
from metasched.schedule.schedule import Schedule
from metasched.space.fusion import absorb_producers
from metasched.space.nested_tiles import nested_products
from metasched.space.nesting import hosts_near, online_softmax
from metasched.space.products import outline_factors
from metasched.space.structure import Contraction, by_kind, covering, merged
from metasched.stages.masks import index_tests
from metasched.stages.state import Stage
from metasched.stages.structure import check_structure

_STEP, _SHORTEST_PIECE = 128, 256  # TMA would read on into the next piece, so each is a whole number of steps
_BLOCKS_PER_SM, _RAGGED_TASKS_PER_SM, _FULL_ENOUGH = (1, 2), (4, 16, 32), 0.8
_THREADS, _UNROLL_LIMIT = (32, 64, 128, 256), 256


def split_nested_products(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    for root in hosts_near(sch, stage) if target.is_gpu and len(sch.definition(stage).factors) == 2 else ():
        for parts in _piece_counts(sch, root, target, _is_ragged(sch, stage)):
            with suppress(Mismatch, ScheduleError):
                combining = _cut(cut := sch.copy(), root, parts)
                for name, variant in nested_products(cut, stage, target):
                    yield f"split by {parts}, {name}", _combined(variant, combining)


def _is_ragged(sch: Schedule, source: Stage) -> bool:
    """Whether lengths come from memory. Then only many short pieces share the work out evenly."""
    tests = (x for stage in sch.descendants([source]) for x in index_tests(sch.definition(stage).body, ()))
    return any(map(accesses, tests))


def _piece_counts(sch: Schedule, root: Stage, target: Target, is_ragged: bool) -> list[int]:
    if not (roles := Contraction.of(sch.definition(root))) or len(roles.k) != 1:
        return []
    batch, rows, _, length = (math.prod(int(axis.extent) for axis in axes) for axes in roles)
    tiles = batch * -(-rows // WGMMA.m)
    per_sm = _RAGGED_TASKS_PER_SM if is_ragged else _BLOCKS_PER_SM if tiles < _FULL_ENOUGH * target.cores else ()
    wanted = (max(tasks * target.cores // tiles, 1) for tasks in per_sm)
    shortest = (_SHORTEST_PIECE,) if is_ragged or length <= _SHORTEST_PIECE else (_STEP, _SHORTEST_PIECE)
    lengths = (max(round_up(-(-length // count), _STEP), least) for count in wanted for least in shortest)
    return sorted({-(-length // each) for each in lengths} - {1})


def _cut(sch: Schedule, root: Stage, parts: int) -> list[Stage]:
    """Gives the reductions that combine the pieces."""
    if not (found := online_softmax(sch, root)):
        raise Mismatch("only sums that run online are cut with the products before them")
    sources, maximum = found
    sums = [stage for stage in sch.descendants([maximum]) if sch.is_online(stage)]
    for stage in (maximum, *sums):
        absorb_producers(sch, stage)
    pieces = sch.definition(sch.rfactor(maximum, parts, multiple=_STEP))
    (step,) = pieces.reduce_axes
    for source in sources:
        reads = (read for read in pieces.operands if read.buffer is sch.definition(source).buffer)
        dims = {dim for read in reads for dim, index in enumerate(read.indices) if step in variables(index)}
        if len(dims) != 1:
            raise Mismatch("each product must have one dimension along the sum")
        sch.cut_dimension(source, dims.pop(), step.extent)
        outline_factors(sch, source)
    sch.stages()  # gives handles on the pieces of the sums too
    partial = next(x for x in sch.producers(root) if sch.definition(x).buffer.size > sch.definition(root).buffer.size)
    *outer, columns, part = range(len(sch.definition(partial).indices))
    sch.transform_layout(partial, [*outer, part, columns])
    outline_factors(sch, partial, whole=True)
    return [maximum, *sums]


def _combined(sch: Schedule, reductions: list[Stage]) -> Schedule:
    """A block takes a row. Each thread has some of its columns, and repeats what is the same for all of them."""
    rows = sch.definition(reductions[0]).buffer.size
    stages = [x for x in sch.in_order([*reductions, *sch.descendants(reductions)]) if sch.is_untouched(x)]
    for stage in reversed(stages):
        if sch.is_untouched(stage) and not sch.definition(stage).reducer:
            absorb_producers(sch, stage)
    with suppress(Mismatch, ScheduleError):
        _share_rows(joined := sch.copy(), list(filter(sch.is_untouched, stages)), rows)
        return joined
    return sch  # for other rules to take the stages one by one


def _share_rows(sch: Schedule, stages: list[Stage], rows: int) -> None:
    stages = sorted(stages, key=lambda stage: -sch.definition(stage).buffer.size)
    threads = covering(_THREADS, sch.definition(stages[0]).buffer.size // rows)[-1]
    shared = []
    for stage in stages:
        spatial, _ = by_kind(sch.loops(stage))
        size = sch.definition(stage).buffer.size
        columns = spatial.pop() if size > rows else None
        if size != rows * (columns.extent if columns else 1):
            raise Mismatch("it does not go row by row")
        sch.bind(row := merged(sch, spatial), BLOCK)
        if columns:
            turn, thread = sch.split(columns, [None, threads])
            sch.reorder([thread, turn])
            sch.bind(thread, THREAD)
            shared.append(thread)
        sch.auto_unroll(row, _UNROLL_LIMIT)
    for stage in stages[1:]:
        sch.compute_with(stage, shared[0])
    check_structure(sch.kernel(stages[0]))
