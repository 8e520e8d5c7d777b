"""The space for reductions that stream their input: threads or vector lanes share each row.

Stages that work on the same rows join the kernel, so softmax and the norms read their input once.
"""

import math
from collections.abc import Iterator

from metasched.ir.stmt import BLOCK, THREAD, THREAD_ROW
from metasched.schedule.schedule import Schedule
from metasched.schedule.state import Choice, Loop, Stage
from metasched.space.fusion import absorb_producers, is_worth_keeping, split_divided_axes
from metasched.space.row_groups import Group, Member, row_group
from metasched.space.structure import LONGEST_RUN, covering, is_streaming, lane_counts, merged, task_counts
from metasched.target import MAX_THREADS, WARP, Target

_POWERS = [2**n for n in range(11)]
_MOST_KEPT = 128  # elements of a row in one thread's registers
_UNROLL_LIMIT = 256
_FEW_ROWS = 4  # for each core: then a row's elementwise stages may be better off in a kernel of their own


def shared_rows(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    definition = sch.definition(stage)
    if not definition.reducer or not is_streaming(definition):
        return
    variants = [("rows", True, True), ("rows, recomputed", True, False)]
    if definition.buffer.size < _FEW_ROWS * target.cores:
        variants.append(("rows alone", False, False))
    seen = []
    for name, with_columns, keeps in variants:
        variant = sch.copy()
        group = _gathered(variant, stage, with_columns, keeps)
        if set(group) not in seen and schedule_rows(variant, group, target):
            seen.append(set(group))
            yield name, variant


def _gathered(sch: Schedule, stage: Stage, with_columns: bool, keeps: bool) -> Group:
    """The group, once its members have taken in the elementwise stages that are better recomputed."""
    for consumer in sch.consumers(stage) if with_columns else ():
        split_divided_axes(sch, consumer, sch.definition(stage).buffers)
    group = row_group(sch, stage, with_columns)
    kept = [member for member in group if keeps and is_worth_keeping(sch, member)]
    for member in group:
        if sch.is_untouched(member):
            absorb_producers(sch, member, but=kept)
    return row_group(sch, stage, with_columns)


def schedule_rows(sch: Schedule, group: Group, target: Target) -> bool:
    """Gives False, and leaves `sch` unusable, if the rows are too long for one block or core."""
    (host, first), *_ = group.items()
    count, longest = math.prod(axis.extent for axis in first.rows), max(each.width for each in group.values())
    loops = {stage: _row_and_column(sch, stage, member) for stage, member in group.items()}
    if target.is_gpu:
        widths = [member.width for member in group.values() if member.columns]
        choices = lane_counts([member.definition for member in group.values()], math.gcd(*widths) or 1, target)
        kept = [
            m.width for stage, m in group.items() if not m.definition.reducer and {*sch.consumers(stage)} & {*group}
        ]
        fewest = max(longest / LONGEST_RUN, max(kept, default=0) / _MOST_KEPT)  # threads times lanes
        if fewest > MAX_THREADS * choices[-1]:
            return False
        across, down = covering(_POWERS, longest), covering(_POWERS[:8], count)
        lanes, threads, rows = (sch.sample_categorical(each) for each in (choices, across, down))
        sch.constrain([threads, rows], min(WARP, across[-1] * down[-1]), MAX_THREADS, "threads")
        sch.constrain([threads, lanes], math.ceil(fewest), max(2 * longest, WARP * choices[-1]), "threads times lanes")
        shared = [_on_threads(sch, stage, *loops[stage], rows, threads, lanes) for stage in group]
        sch.auto_unroll(sch.loops(host)[0], _UNROLL_LIMIT)
    else:
        choices = [n for n in covering(_POWERS[:7], longest)[-4:] if n * LONGEST_RUN >= longest]
        if not choices:
            return False
        lanes, tasks = sch.sample_categorical(choices), sch.sample_categorical(task_counts(count, target))
        shared = [_on_cores(sch, stage, *loops[stage], tasks, lanes) for stage in group]
    for stage in group:
        if stage is not host:
            sch.compute_with(stage, shared[0])
    return True


def _row_and_column(sch: Schedule, stage: Stage, member: Member) -> tuple[Loop, Loop | None]:
    loops = dict(zip(member.definition.axes, sch.loops(stage)))
    along = member.columns or member.definition.reduce_axes[:1]
    column = merged(sch, [loops[axis] for axis in along]) if along else None
    if member.rows:
        return merged(sch, [loops[axis] for axis in member.rows]), column
    outermost = sch.loops(stage)[0]  # a single row still needs a loop to share
    row, rest = sch.split(outermost, [1, outermost.extent])
    return row, rest if outermost is column else column


def _on_threads(
    sch: Schedule, stage: Stage, row: Loop, column: Loop | None, rows: Choice, threads: Choice, lanes: Choice
) -> Loop:
    outer = sch.split(row, [None, rows])
    if column:
        turn, thread, lane = sch.split(column, [None, threads, lanes])
        _arrange(sch, stage, outer := [*outer, thread], [turn, lane])
    else:
        _arrange(sch, stage, outer, [])
    for loop, binding in zip(outer, (BLOCK, THREAD_ROW, THREAD)):
        sch.bind(loop, binding)
    return outer[-1]


def _on_cores(sch: Schedule, stage: Stage, row: Loop, column: Loop | None, tasks: Choice, lanes: Choice) -> Loop:
    outer = sch.split(row, [tasks, None])
    _arrange(sch, stage, outer, sch.split(column, [None, lanes]) if column else [])
    sch.parallel(outer[0])
    return outer[-1]


def _arrange(sch: Schedule, stage: Stage, outer: list[Loop], inner: list[Loop]) -> None:
    """Loops of extent one go in between. The innermost of `inner` is the vector."""
    sch.reorder([*outer, *(loop for loop in sch.loops(stage) if loop not in outer + inner), *inner])
    if inner:
        sch.vectorize(inner[-1])
