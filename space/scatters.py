"""The space for a scatter: its terms go to their places, or are sorted by those."""

from collections.abc import Iterator
from contextlib import suppress

from metasched.compute.definition import Definition
from metasched.errors import ScheduleError
from metasched.hardware.target import Target
from metasched.ir.extent import at_most
from metasched.ir.stmt import BLOCK, THREAD
from metasched.schedule.effects import can_sort, changes_of
from metasched.schedule.schedule import Schedule
from metasched.space.fusion import absorb_before, absorb_producers, cache_result
from metasched.space.plain import without_decisions
from metasched.space.scans import scans
from metasched.space.structure import by_kind, covering, lane_counts, merged
from metasched.stages.state import Choice, Stage

_FEW_POINTS = 2**23  # then one kernel that goes through all of them is quicker than two that do not
_FEW_TERMS, _BLOCK_SIZES = 64, (32, 128, 256)
Variants = Iterator[tuple[str, Schedule]]


def is_small(definition: Definition) -> bool:
    """Whether a scan or a scatter may as well be computed as it is written."""
    return at_most(definition.buffer.size * definition.terms_per_result, _FEW_POINTS)


def scatters(sch: Schedule, stage: Stage, target: Target) -> Variants:
    absorb_before(sch, stage)
    definition, readers = sch.definition(stage), sch.consumers(stage)
    for reader in filter(sch.is_untouched, readers):
        if sch.definition(reader).buffer in sch.workload.updated and changes_of(sch.definition(reader), definition):
            yield "changes", _changes(sch, stage, reader, target)
            return
    is_exact = not definition.buffer.dtype.is_float
    may_contend = is_exact or (definition.reducer_name == "sum" and "atomic" in sch.workload.math)
    if target.is_gpu and is_small(definition):
        without_decisions(variant := sch.copy(), stage, target)
        yield "as written", variant
    if target.is_gpu and may_contend:
        _atomically(variant := sch.copy(), stage, target)
        yield "atomic scatter", variant
    if target.is_gpu and can_sort(definition) and not is_exact and not at_most(definition.terms_per_result, _FEW_TERMS):
        yield from _sorted(sch, stage, target)
    elif not (target.is_gpu and may_contend):
        _in_order(sch, stage, target)
        yield "scatter in order", sch


def schedule_table(sch: Schedule, table: Stage, target: Target) -> Schedule:
    """For a small stage of integers, with no decisions."""
    absorb_producers(sch, table)
    definition = sch.definition(table)
    if definition.scan and not is_small(definition):
        return next(scans(sch, table, target, decides=False))[1]
    if definition.scatter and not is_small(definition):
        (_atomically if target.is_gpu else _in_order)(sch, table, target)
    else:
        without_decisions(sch, table, target)
    return sch


def _changes(sch: Schedule, maxima: Stage, stage: Stage, target: Target) -> Schedule:
    definition = sch.definition(maxima)
    compares = at_most(definition.points * definition.terms_per_result, _FEW_POINTS)
    absorb_before(sch, stage)
    for added in sch.scatter_changes(stage, compares=compares):
        if sch.definition(added).reducer:
            without_decisions(sch, added, target)
    if sch.is_untouched(maxima):
        (_atomically if target.is_gpu else _in_order)(sch, maxima, target)
    absorb_before(sch, stage)
    in_parallel(sch, stage, target, may_vectorize=True)
    return sch


def _atomically(sch: Schedule, stage: Stage, target: Target) -> None:
    _scattered(sch, stage, target)
    in_parallel(sch, stage, target, may_vectorize=False)


def _scattered(sch: Schedule, stage: Stage, target: Target) -> None:
    for start in sch.scatter(stage):
        absorb_before(sch, start)
        in_parallel(sch, start, target, may_vectorize=True)


def in_parallel(sch: Schedule, stage: Stage, target: Target, may_vectorize: bool) -> None:
    loops = sch.loops(stage)
    lanes = min(lane_counts([sch.definition(stage)], loops[-1].extent, target)[-1], 16) if may_vectorize else 1
    tasks, thread, lane = sch.split(merged(sch, loops), [None, _BLOCK_SIZES[-1], lanes])
    if target.is_gpu:
        sch.bind(tasks, BLOCK)
        sch.bind(thread, THREAD)
    else:
        sch.parallel(tasks)
    if lanes > 1:
        sch.vectorize(lane)


def _in_order(sch: Schedule, stage: Stage, target: Target) -> None:
    """Threads take the axes that no term moves along, and each goes through all the terms."""
    before = sch.definition(stage)
    assert before.scatter
    first = next(n for n, axis in enumerate(before.axes) if axis in before.scatter.places)
    _scattered(sch, stage, target)
    others = sch.loops(stage)
    terms = [others.pop(first) for _ in before.reduce_axes]
    if not others:  # one thread takes all
        terms[0:1] = sch.split(terms[0], [1, None])
        others = [terms.pop(0)]
    sch.reorder([*others, *terms])
    own = others[0] if len(others) == 1 and at_most(others[0].extent, 1) else merged(sch, others)
    sizes = [1, 1] if at_most(own.extent, 1) else [None, covering(_BLOCK_SIZES[:2], own.extent)[-1]]
    tasks, thread = sch.split(own, sizes)
    if target.is_gpu:
        sch.bind(tasks, BLOCK)
        sch.bind(thread, THREAD)
    else:
        sch.reorder([*terms, thread])
        sch.parallel(tasks)


def _sorted(sch: Schedule, stage: Stage, target: Target) -> Variants:
    with suppress(ScheduleError):
        for table in sch.sort_terms(stage):
            sch = schedule_table(sch, table, target)
        store, (spatial, (terms,)) = cache_result(sch, stage, "local"), by_kind(sch.loops(stage))
        definition = sch.definition(stage)
        is_row = len(spatial) > 1 and not definition.operand_steps[0].get(definition.spatial_axes[-1])
        counts = lane_counts([definition, sch.definition(store)], spatial[-1].extent if is_row else 1, target)
        lanes: Choice = sch.sample_categorical(counts[-2:])
        # A thread's lanes must be of one row, so that they have the same bounds.
        rows = [merged(sch, spatial[:-1])] if is_row else []
        columns = spatial[-1] if is_row else merged(sch, spatial)
        threads = sch.sample_categorical(covering(_BLOCK_SIZES, columns.extent))
        block, thread, lane = sch.split(columns, [None, threads, lanes])
        sch.reorder([terms, lane])
        sch.bind(sch.fuse([*rows, block]), BLOCK)
        sch.bind(thread, THREAD)
        sch.vectorize(lane)
        sch.skip_masked(terms)
        sch.reverse_compute_at(store, thread)
        sch.vector_width(store, lanes)
        yield "sorted scatter", sch
