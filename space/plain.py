"""Schedules with no decisions, for stages that take little time. Theirs would only multiply those of the others."""

from metasched.hardware.target import WARP, Target
from metasched.ir.stmt import BLOCK, THREAD, THREAD_ROW
from metasched.schedule.schedule import Schedule
from metasched.space.structure import by_kind, covering, lane_counts, merged, runs_along_memory, useful_sharers
from metasched.stages.state import Stage

_THREADS, _TERMS_PER_LANE, _UNROLL_LIMIT = 256, 8, 64
_LONG = 4096  # terms: then a whole block shares them, in vectors


def without_decisions(sch: Schedule, stage: Stage, target: Target) -> None:
    """The threads of a warp or a block share each reduction."""
    spatial, reducing = by_kind(sch.loops(stage))
    if not target.is_gpu or not reducing:
        each_in_order(sch, stage, target)
        return
    definition, terms = sch.definition(stage), merged(sch, reducing)
    is_long = terms.extent >= _LONG and runs_along_memory(definition)
    wanted = min(-(-terms.extent // _TERMS_PER_LANE), useful_sharers(definition, target))
    threads = _THREADS if is_long else covering((1, 2, 4, 8, 16, WARP), wanted)[-1]
    lanes = lane_counts([definition], terms.extent, target)[-1] if is_long else 1
    blocks, own = sch.split(merged(sch, spatial), [None, _THREADS // threads])
    steps, thread, lane = sch.split(terms, [None, threads, lanes])
    sch.reorder([thread, steps])
    for loop, binding in (blocks, BLOCK), (own, THREAD_ROW), (thread, THREAD):
        sch.bind(loop, binding)
    if is_long:
        sch.vectorize(lane)
    sch.auto_unroll(blocks, _UNROLL_LIMIT)


def each_in_order(sch: Schedule, stage: Stage, target: Target) -> None:
    """One thread takes all the terms of a result."""
    if sch.definition(stage).reducer and len(sch.definition(stage).buffers) == 1:
        store = sch.cache_write(stage, "local")
    else:
        store = None
    tasks, own = sch.split(merged(sch, by_kind(sch.loops(stage))[0]), [None, _THREADS if target.is_gpu else 16])
    if target.is_gpu:
        sch.bind(tasks, BLOCK)
        sch.bind(own, THREAD)
    else:
        sch.parallel(tasks)
    if store:
        sch.reverse_compute_at(store, own)
