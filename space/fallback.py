"""A schedule that every stage can have: each result element is computed on its own, start to finish."""

import math
from collections.abc import Iterator

from metasched.ir.stmt import BLOCK, THREAD
from metasched.schedule.schedule import Schedule
from metasched.schedule.state import Stage
from metasched.space.fusion import absorb_producers, cache_result
from metasched.space.structure import by_kind, covering
from metasched.target import Target

# One float32 accumulator loses too many digits over a longer reduction, so that is done in two steps.
_LONGEST_RUN = 2**14


def fallback(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    absorb_producers(sch, stage)
    length = math.prod(axis.extent for axis in sch.definition(stage).reduce_axes)
    if length > _LONGEST_RUN:
        _one_by_one(sch, sch.rfactor(stage, math.isqrt(length), interleave=target.is_gpu), target)
    _one_by_one(sch, stage, target)
    yield "plain", sch


def _one_by_one(sch: Schedule, stage: Stage, target: Target) -> None:
    result = cache_result(sch, stage, "local") if sch.definition(stage).reducer else None
    spatial, _ = by_kind(sch.loops(stage))
    if target.is_gpu:
        elements = sch.merge_axes(spatial)
        blocks, element = sch.split(
            elements, [None, sch.sample_categorical(covering((32, 128, 256, 512), elements.extent))]
        )
        sch.bind(blocks, BLOCK)
        sch.bind(element, THREAD)
    else:
        # The last axis stays a loop of its own, which the C compiler can vectorise.
        rows = sch.merge_axes(spatial[:-1] or spatial)
        counts = covering(sorted({1, target.cores, 8 * target.cores}), rows.extent)
        tasks, row = sch.split(rows, [sch.sample_categorical(counts), None])
        sch.parallel(tasks)
        element = spatial[-1] if len(spatial) > 1 else row
    if result:
        sch.reverse_compute_at(result, element)
