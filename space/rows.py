"""The space for reductions that stream their input: threads or vector lanes share each row.

Stages that work on the same rows join the kernel, so softmax and the norms read their input once.
"""

import math
from collections.abc import Iterator

from metasched.hardware.target import MAX_THREADS, WARP, Target
from metasched.ir.extent import common_divisor, is_fixed
from metasched.ir.stmt import BLOCK, THREAD, THREAD_ROW
from metasched.schedule.schedule import Schedule
from metasched.space.crossings import SECTOR_BYTES, alignment, crossing, interleaved_run, largest_first, size
from metasched.space.fusion import absorb_producers, is_worth_keeping, split_divided_axes
from metasched.space.row_groups import Group, Member, row_group
from metasched.space.structure import (
    LONGEST_RUN,
    covering,
    is_blend,
    is_long_column,
    is_streaming,
    lane_counts,
    merged,
    runs_along_memory,
    task_counts,
)
from metasched.stages.state import Choice, Loop, Stage

_POWERS = [2**n for n in range(11)]
_MOST_KEPT = 128  # elements of a row in one thread's registers
_UNROLL_LIMIT, _SMALL_BLOCK = 256, 256
_FEW_ROWS = 4  # for each core: then a row's elementwise stages may be better off in a kernel of their own
_FEW_POINTS = 4096  # for each SM: then launches take longer than scattered accesses
_MOST_BESIDE = 64  # elements of the rows that one thread takes whole
_BUSY, _FEW_TURNS = 512, 8  # with fewer threads on an SM, and more turns for each, too few loads are in flight
_SHORT_ROW = 32  # elements: one thread can take them all, and so transpose in its registers


def shared_rows(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    definition = sch.definition(stage)
    if not definition.reducer or not is_streaming(definition):
        return
    if definition.is_product and is_blend(definition) and not runs_along_memory(definition):
        return  # a thread is better off with a vector of results
    wants_alone, seen = definition.buffer.size < _FEW_ROWS * target.cores, list[set[Stage]]()
    for suffix, with_columns, keeps in ("", True, True), (", recomputed", True, False), (" alone", False, False):
        if not (with_columns or wants_alone):
            break
        variant = sch.copy()
        group = _gathered(variant, stage, with_columns, keeps)
        if target.is_gpu and any(_scatters(member, target) for member in group.values()):
            wants_alone = True
        elif set(group) not in seen:
            is_beside = target.is_gpu and _side_by_side(variant, group, target)
            if is_beside or schedule_rows(variant, group, target):
                seen.append(set(group))
                yield ("columns" if is_beside else "rows") + suffix, variant


def _scatters(member: Member, target: Target) -> bool:
    """Whether it transposes or goes down long columns, at a size where that is worth kernels of its own."""
    definition = member.definition
    is_large = member.width > _SHORT_ROW and size(definition.axes) >= _FEW_POINTS * target.cores
    return is_large and (is_long_column(definition) if definition.reducer else crossing(definition) is not None)


def _side_by_side(sch: Schedule, group: Group, target: Target) -> bool:
    """A thread takes a vector of whole rows. Gives False, and changes nothing, unless they lie side by side."""
    (first_stage, first), *_ = group.items()
    last = [each for stage, each in group.items() if not group.keys() & sch.consumers(stage)]
    writers = [each for each in last if each.columns and not each.definition.reducer]
    if not (first.rows and writers and first.definition.operands) or runs_along_memory(first.definition):
        return False
    if any(each.definition.result_steps.get(each.rows[-1]) != 1 for each in writers):
        return False
    read = largest_first(first.definition)[0]
    run = alignment(first.definition, read, first.rows[::-1])
    most = min(_MOST_BESIDE // max(each.width for each in group.values()), size(first.rows) // (_BUSY * target.cores))
    choices = [n for n in lane_counts([each.definition for each in group.values()], run, target) if 1 < n <= most]
    if not choices or not is_fixed(*_kept_widths(sch, group)):
        return False
    lanes, threads = sch.sample_categorical(choices[-2:]), sch.sample_categorical(_POWERS[7:9])
    shared = []
    for stage, member in group.items():
        row, column = _row_and_column(sch, stage, member)
        block, thread, lane = sch.split(row, [None, threads, lanes])
        _arrange(sch, stage, [block, thread], [column, lane] if column else [lane])
        sch.bind(block, BLOCK)
        sch.bind(thread, THREAD)
        shared.append(thread)
    sch.auto_unroll(sch.loops(first_stage)[0], _UNROLL_LIMIT)
    for stage in list(group)[1:]:
        sch.compute_with(stage, shared[0])
    return True


def _gathered(sch: Schedule, stage: Stage, with_columns: bool, keeps: bool) -> Group:
    """The group, once its members have taken in the elementwise stages that are better recomputed."""
    for consumer in sch.consumers(stage) if with_columns else ():
        split_divided_axes(sch, consumer, sch.definition(stage).buffers)
    if not with_columns:  # a later reduction may read this one through a stage with columns, as a variance does
        for member in row_group(sch, stage):
            if sch.is_untouched(member) and sch.definition(member).reducer:
                absorb_producers(sch, member)
    group = row_group(sch, stage, with_columns)
    kept = [member for member in group if keeps and is_fixed(group[member].width) and is_worth_keeping(sch, member)]
    for member in group:
        if sch.is_untouched(member):
            absorb_producers(sch, member, but=kept)
    return row_group(sch, stage, with_columns)


def _kept_widths(sch: Schedule, group: Group) -> list[int]:
    """Of the elementwise members whose rows wait in registers for the others."""
    return [x.width for stage, x in group.items() if not x.definition.reducer and group.keys() & sch.consumers(stage)]


def schedule_rows(sch: Schedule, group: Group, target: Target) -> bool:
    """Gives False, and leaves `sch` unusable, if the rows are too long for one block or core."""
    (first_stage, first), *_ = group.items()
    count, longest = math.prod(axis.extent for axis in first.rows), max(each.width for each in group.values())
    if not is_fixed(*(kept := _kept_widths(sch, group))):
        return False
    loops = {stage: _row_and_column(sch, stage, member) for stage, member in group.items()}
    if target.is_gpu:
        widths = [member.width for member in group.values() if member.columns]
        choices = lane_counts([member.definition for member in group.values()], common_divisor(*widths) or 1, target)
        across, down = covering(_POWERS, longest), covering(_POWERS[:8], count)
        if run := interleaved_run(first.definition):  # then a warp needs several rows, or it would waste its sectors
            choices = [n for n in choices if size(run) % n == 0][-1:]
            fewest_rows = SECTOR_BYTES // (size(run) * largest_first(first.definition)[0].dtype.itemsize)
            down = [n for n in down if fewest_rows <= n <= WARP] or down[-1:]
            enough = min(_BUSY * target.cores / count, MAX_THREADS // down[0] / 2, longest / choices[0] / _FEW_TURNS)
            across = [n for n in across if n > enough] or across
        fewest = max(longest / LONGEST_RUN, max(kept, default=0) / _MOST_KEPT)  # threads times lanes
        if fewest > MAX_THREADS // down[0] * choices[-1]:
            return False
        lanes, threads, rows = (sch.sample_categorical(each) for each in (choices, across, down))
        sch.constrain([threads, rows], min(WARP, across[-1] * down[-1]), MAX_THREADS, "threads")
        sch.constrain([threads, lanes], math.ceil(fewest), max(2 * longest, WARP * choices[-1]), "threads times lanes")
        interleaves = bool(run) or not runs_along_memory(first.definition)
        shared = [_on_threads(sch, stage, *loops[stage], rows, threads, lanes, interleaves) for stage in group]
        sch.auto_unroll(sch.loops(first_stage)[0], _UNROLL_LIMIT)
    else:
        choices = [n for n in covering(_POWERS[:7], longest)[-4:] if n * LONGEST_RUN >= longest]
        if not choices:
            return False
        lanes, tasks = sch.sample_categorical(choices), sch.sample_categorical(task_counts(count, target))
        shared = [_on_cores(sch, stage, *loops[stage], tasks, lanes) for stage in group]
    for stage in group:
        if stage is not first_stage:
            sch.compute_with(stage, shared[0])
    return True


def in_one_block(sch: Schedule, stage: Stage, target: Target) -> Group | None:
    """A few rows, with no decisions. Gives None, and leaves `sch` unusable, unless they are few and short enough."""
    group = _gathered(sch, stage, with_columns=True, keeps=True)
    count, widths = size(group[stage].rows), [member.width for member in group.values() if member.columns]
    if not widths or not is_fixed(count, *widths) or count * WARP > MAX_THREADS // 2:
        return None
    lanes = lane_counts([member.definition for member in group.values()], common_divisor(*widths), target)[-1]
    threads = max(n for n in _POWERS if n == WARP or (n * count <= _SMALL_BLOCK and n * lanes * 2 <= max(widths)))
    loops = {each: _row_and_column(sch, each, member) for each, member in group.items()}
    shared = [_on_threads(sch, each, *loops[each], count, threads, lanes, False) for each in group]
    for each in (x for x, member in group.items() if member.columns):
        sch.unroll(sch.loops(each)[-2])
    for each in list(group)[1:]:
        sch.compute_with(each, shared[0])
    return group


def interleave_rows(sch: Schedule, group: Group, rows: Choice, threads: Choice, lanes: int) -> None:
    """Neighbouring threads take so many neighbouring rows, each of which `threads` share."""
    loops = {stage: _row_and_column(sch, stage, member) for stage, member in group.items()}
    shared = [_on_threads(sch, stage, *loops[stage], rows, threads, lanes, True) for stage in group]
    for stage in list(group)[1:]:
        sch.compute_with(stage, shared[0])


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
    sch: Schedule,
    stage: Stage,
    row: Loop,
    column: Loop | None,
    rows: int | Choice,
    threads: int | Choice,
    lanes: int | Choice,
    interleaves: bool,
) -> Loop:
    """Neighbouring threads share a row or, if the rows are interleaved in memory, take neighbouring rows."""
    block, own_row = sch.split(row, [None, rows])
    turn, thread, lane = sch.split(column, [None, threads, lanes]) if column else (None, None, None)
    loops = (block, thread, own_row) if interleaves else (block, own_row, thread)
    bound = {binding: loop for binding, loop in zip((BLOCK, THREAD_ROW, THREAD), loops) if loop}
    _arrange(sch, stage, outer := list(bound.values()), [turn, lane] if turn and lane else [])
    for binding, loop in bound.items():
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
