"""Finds the stages after a product that can run on its accumulators: further outputs, and reductions along its rows."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from metasched.compute.definition import Axis
from metasched.compute.separation import has_rounded_factor
from metasched.compute.steepness import is_magnified
from metasched.errors import Mismatch, ScheduleError
from metasched.ir.expr import Buffer
from metasched.ir.extent import at_most
from metasched.schedule.algebra import picked_dims
from metasched.schedule.schedule import Schedule
from metasched.space.fusion import absorb_producers, cache_result, epilogue_of, is_worth_keeping
from metasched.space.products import MatrixProduct, Sides
from metasched.stages.epilogues import PlacedEpilogue, placed_on
from metasched.stages.state import Stage

WIDEST_TILE = 256  # that the threads of one instruction hold
_LONGEST_ROW, _PIECES = 2 * WIDEST_TILE, (128, 256)
_MOST_STAGES = 16


class Chain(NamedTuple):
    """A product's epilogues, producers first."""

    stages: list[Stage]
    needs_whole_rows: bool = False
    piece: int = 0  # the width that its tiles must have, if it reduces pieces of rows


class Matrix(NamedTuple):
    """A stage whose tiles are matrices in registers."""

    stage: Stage
    rows: Axis
    columns: Axis

    @staticmethod
    def of(stage: Stage, product: MatrixProduct | Sides) -> "Matrix":
        return Matrix(stage, product.m.digits[0].axis, product.n.digits[0].axis)


def chains(sch: Schedule, stage: Stage, product: MatrixProduct) -> list[tuple[str, Schedule, Chain]]:
    """The ways to finish a product, each with the start of its name and its own schedule. The longest are first."""
    matrix, found = Matrix.of(stage, product), list[tuple[str, Schedule, Chain]]()
    if sch.descendants([stage]) not in ([], [epilogue_of(sch, stage)]):
        for piece in _PIECES if not at_most(matrix.columns.extent, _LONGEST_ROW) else ():
            if chain := _in_pieces(cut := sch.copy(), matrix, piece):
                found.append((f"cut by {piece}, chained ", cut, chain))
        chain = longest_chain(fused := sch.copy(), matrix, "fragment", _LONGEST_ROW)
        stored = sum(is_read_outside(fused, each, chain.stages) for each in chain.stages)
        if chain.needs_whole_rows or stored > 1 or len(chain.stages) > 2:
            found.append(("chained ", fused, chain))
    return [*found, ("", sch, Chain([cache_result(sch, stage, "fragment")]))]


def longest_chain(sch: Schedule, matrix: Matrix, scope: str, longest_row: float, but: Collection[Stage] = ()) -> Chain:
    """Makes the stage compute into `scope`, and tidies the stages that can follow it there."""
    copy = sch.cache_write(matrix.stage, scope)
    if at_most(matrix.columns.extent, longest_row):
        _reduce_picks(sch, matrix, but)
    members = _joinable(sch, matrix, longest_row, but)
    held = {buffer for member in members for buffer in sch.definition(member).buffers}
    # A stage of its own reads memory once, and in vectors.
    kept = [copy, *but, *(each for each in members if is_worth_keeping(sch, each) or sch.definition(each).reads - held)]
    for member in reversed(members):
        if sch.is_untouched(member):
            absorb_producers(sch, member, but=kept)
    if (
        scope == "local"
        and len(readers := sch.consumers(copy)) == 1
        and readers[0] in members
        and not sch.is_output(copy)
    ):
        sch.inline(copy, readers[0])  # only registers are copied for nothing
    members = _joinable(sch, matrix, longest_row, but)
    return Chain(members, any(each.reduce_axes for each in epilogues_of(sch, matrix, members)))


def _in_pieces(sch: Schedule, matrix: Matrix, piece: int) -> Chain | None:
    """Each tile reduces its piece of the rows, for a later kernel to combine. None if the product is stored anyway."""
    whole = longest_chain(sch, matrix, "fragment", math.inf).stages
    reductions = [stage for stage, each in zip(whole, epilogues_of(sch, matrix, whole)) if each.reduce_axes]
    waiting = sch.descendants(reductions)
    for stage in reductions:
        absorb_producers(sch, stage, but=[each for each in whole if each not in waiting])
    scale_maxima_last(sch, reductions)
    online = run_sums_online(sch, reductions)
    try:
        for stage in (each for each in reductions if each not in waiting):
            sch.rfactor(stage, -(-matrix.columns.extent // piece), multiple=piece)
    except ScheduleError:  # a sum reads its maximum through a stage that others need too
        return None
    sch.stages()  # gives handles on the pieces of the sums too
    members = _joinable(sch, matrix, None, ())
    size = sch.definition(matrix.stage).buffer.size
    is_stored = any(sch.definition(x).buffer.size == size and is_read_outside(sch, x, members) for x in members)
    return None if is_stored or not online.issuperset(set(waiting) & set(reductions)) else Chain(members, piece=piece)


def scale_maxima_last(sch: Schedule, reductions: Iterable[Stage]) -> None:
    for maximum in (each for each in reductions if sch.definition(each).reducer_name == "max"):
        with suppress(ScheduleError):
            sch.scale_last(maximum)


def run_sums_online(sch: Schedule, reductions: Iterable[Stage]) -> set[Stage]:
    """Those that can, against a maximum among the others."""
    listed, online = list(reductions), set[Stage]()
    for maximum in (each for each in listed if sch.definition(each).reducer_name == "max"):
        for stage in (x for x in listed if x in sch.descendants([maximum]) and may_scale_later(sch, x)):
            with suppress(ScheduleError):
                sch.run_online(stage, maximum)
                online.add(stage)
    return online


def may_scale_later(sch: Schedule, total: Stage) -> bool:
    """A half that is rounded before its scale is as accurate, but not the same. Later stages must not magnify that."""
    own, *later = map(sch.definition, [total, *sch.in_order(sch.descendants([total]))])
    if not is_magnified(own, later):
        return True
    with suppress(Mismatch):
        return not has_rounded_factor(own, list(map(sch.definition, sch.known_stages)))
    return False


def is_read_outside(sch: Schedule, stage: Stage, inside: Collection[Stage]) -> bool:
    return sch.is_output(stage) or any(consumer not in inside for consumer in sch.consumers(stage))


def epilogues_of(sch: Schedule, matrix: Matrix, stages: Iterable[Stage]) -> tuple[PlacedEpilogue, ...]:
    return placed_on(sch.definition(matrix.stage), tuple(map(sch.definition, stages)))


def _joinable(sch: Schedule, matrix: Matrix, longest_row: float | None, but: Collection[Stage]) -> list[Stage]:
    """A stage joins once all that it needs of the product's descendants have. With no `longest_row`, by pieces."""
    following, members = sch.descendants([matrix.stage]), list[Stage]()
    while len(members) < _MOST_STAGES:
        outside = [each for each in following if each not in members]
        free = (each for each in outside if sch.is_untouched(each) and each not in but)
        ready = (each for each in free if set(outside).isdisjoint(sch.producers(each)))
        if not (joining := next((each for each in ready if _fits(sch, matrix, [*members, each], longest_row)), None)):
            break
        members.append(joining)
    return members


def _fits(sch: Schedule, matrix: Matrix, members: list[Stage], longest_row: float | None) -> bool:
    """Whether the last needs no more than its own elements, or the rest of their rows or pieces."""
    root = sch.definition(matrix.stage)
    try:
        last = epilogues_of(sch, matrix, members)[-1]
    except Mismatch:
        return False
    dropped = {axis for axis in root.spatial_axes if axis.extent > 1 and axis not in last.axes}
    are_rows = root.axes.index(matrix.rows) < root.axes.index(matrix.columns)
    is_short = last.piece if longest_row is None else at_most(matrix.columns.extent, longest_row) and not last.piece
    return not dropped or (dropped == {matrix.columns} and are_rows and bool(is_short))


def _reduce_picks(sch: Schedule, matrix: Matrix, but: Collection[Stage]) -> None:
    """One thread of a row holds a pivot, or the logit of a label. A reduction hands it to the others."""

    def made() -> set[Buffer]:
        return {sch.definition(each).buffer for each in sch.descendants([matrix.stage])}

    def picks() -> Iterator[tuple[Stage, int]]:
        following, own = sch.descendants([matrix.stage]), made()
        for stage in (each for each in following if sch.is_untouched(each) and each not in (*but, *copies)):
            for position, read in enumerate(sch.definition(stage).operands):
                if read.buffer in own and read.dtype.is_float and picked_dims(read) == [len(read.indices) - 1]:
                    yield stage, position

    copies = list[Stage]()
    for stage in dict(picks()):  # what is computed for one element need not be for all
        shared = [each for each in sch.descendants([matrix.stage]) if len(sch.consumers(each)) > 1]
        if sch.is_untouched(stage):
            absorb_producers(sch, stage, but=[*shared, *sch.consumers(matrix.stage)])
    while pick := next(picks(), None):
        if not any(_shares(sch, *pick, copy) for copy in copies):
            copies.append(sch.cache_read(*pick, "global", gather=True))
    for copy in copies:
        operands = sch.definition(copy).operands  # a guard may read the index first
        sch.pick_by_reduction(copy, next(n for n, read in enumerate(operands) if read.buffer in made()))


def _shares(sch: Schedule, stage: Stage, operand: int, copy: Stage) -> bool:
    with suppress(ScheduleError):
        sch.share_read(stage, operand, copy)
        return True
    return False
