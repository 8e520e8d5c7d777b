"""A schedule that every stage can have: each result, or vector of results, is computed on its own."""

import math
from collections.abc import Iterator

from metasched.compute.definition import Definition
from metasched.hardware.target import Target
from metasched.ir.stmt import BLOCK, THREAD
from metasched.schedule.schedule import Schedule
from metasched.space.crossings import LONGEST_STEP, largest_first, steps_of
from metasched.space.fusion import absorb_producers, cache_result
from metasched.space.permutations import permutations
from metasched.space.scans import scans
from metasched.space.scatters import scatters
from metasched.space.structure import LONGEST_RUN, by_kind, covering, is_streaming, lane_counts, merged, task_counts
from metasched.stages.state import Stage

_BLOCK_SIZES, _UNROLL_LIMIT = (32, 128, 256, 512), 256
_STRIDED_BYTES = 8  # between the loads of neighbouring threads


def fallback(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    if sparse := next(sparse_variants(sch, stage, target), None):
        yield sparse
        return
    absorb_producers(sch, stage)
    length = math.prod(axis.extent for axis in sch.definition(stage).reduce_axes)
    if length > LONGEST_RUN:
        one_by_one(sch, sch.rfactor(stage, math.isqrt(length), interleave=target.is_gpu), target)
    one_by_one(sch, stage, target)
    yield "plain", sch


def sparse_variants(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    """Those of a scan or a scatter, under any rules. As they are written, they would take quadratic time."""
    definition = sch.definition(stage)
    if definition.scatter and "permutes" in sch.workload.math:
        yield from permutations(sch, stage, target)
    elif definition.scan or definition.scatter:
        yield from (scans if definition.scan else scatters)(sch, stage, target)


def complete(sch: Schedule, target: Target) -> Schedule:
    """Gives the fallback to each stage about which nothing has been decided."""
    while positions := sch.untouched():
        _, sch = next(fallback(sch, sch.stage(positions[-1]), target))
    return sch


def _most_lanes(definition: Definition) -> float:
    """Strided windows are read an element at a time, so each further lane spreads a warp's load over more lines."""
    if not (definition.reducer and definition.operands and is_streaming(definition)):
        return math.inf
    read = largest_first(definition)[0]
    step = steps_of(definition, read).get(definition.spatial_axes[-1], 0)
    return _STRIDED_BYTES / (step * read.dtype.itemsize) if 1 < step <= LONGEST_STEP else math.inf


def one_by_one(sch: Schedule, stage: Stage, target: Target) -> None:
    definition = sch.definition(stage)
    result = cache_result(sch, stage, "local") if definition.reducer and len(definition.buffers) == 1 else None
    spatial, reducing = by_kind(sch.loops(stage))
    touched = [definition, *([sch.definition(result)] if result else [])]
    if target.is_gpu:
        elements = merged(sch, spatial)
        # With no reduction, a vector may run on into the next row.
        counts = lane_counts(touched, (spatial[-1] if reducing else elements).extent, target)
        lanes = sch.sample_categorical([n for n in counts if n <= _most_lanes(definition)] or [1])
        blocks, element, lane = sch.split(
            elements, [None, sch.sample_categorical(covering(_BLOCK_SIZES, elements.extent)), lanes]
        )
        sch.bind(blocks, BLOCK)
        sch.bind(element, THREAD)
        sch.auto_unroll(blocks, _UNROLL_LIMIT)
    else:
        row, last = (merged(sch, spatial[:-1]), spatial[-1]) if len(spatial) > 1 else (spatial[0], None)
        lanes = sch.sample_categorical(lane_counts(touched, spatial[-1].extent, target) if reducing else [1])
        if last is None:
            row, last = sch.split(row, [None, lanes])
        tasks, _ = sch.split(row, [sch.sample_categorical(task_counts(row.extent, target)), None])
        sch.parallel(tasks)
        if not reducing:  # the C compiler vectorises a plain innermost loop
            return
        element, lane = sch.split(last, [None, lanes])
    sch.reorder([*reducing, lane])
    sch.vectorize(lane)
    if result:
        sch.reverse_compute_at(result, element)
        sch.vector_width(result, lanes)
