"""Finds the stages after a product that can run on its accumulators: further outputs, and reductions along its rows."""

from typing import NamedTuple

from metasched.errors import Mismatch
from metasched.ir.expr import Const
from metasched.schedule.schedule import Schedule
from metasched.space.fusion import absorb_producers, cache_result, epilogue_of, is_worth_keeping
from metasched.space.products import MatrixProduct
from metasched.stages.epilogues import placed_on
from metasched.stages.state import Stage

_LONGEST_ROW = 256  # that the threads of one instruction hold
_MOST_STAGES = 16


class Chain(NamedTuple):
    """A product's epilogues, producers first."""

    stages: list[Stage]
    needs_whole_rows: bool = False


def chains(sch: Schedule, stage: Stage, product: MatrixProduct) -> list[tuple[str, Schedule, Chain]]:
    """The ways to finish a product, each with the start of its name and its own schedule. The longest is first."""
    found = []
    if _joinable(sch, stage, product) not in ([], [epilogue_of(sch, stage)]):
        fused = sch.copy()
        found.append(("chained ", fused, _longest(fused, stage, product)))
    return [*found, ("", sch, Chain([cache_result(sch, stage, "fragment")]))]


def _longest(sch: Schedule, stage: Stage, product: MatrixProduct) -> Chain:
    copy = sch.cache_write(stage, "fragment")
    members = _joinable(sch, stage, product)
    held = {buffer for member in members for buffer in sch.definition(member).buffers}
    # A stage of its own reads memory once, and in vectors.
    kept = [copy, *(each for each in members if is_worth_keeping(sch, each) or sch.definition(each).reads - held)]
    for member in reversed(members):
        if sch.is_untouched(member):
            absorb_producers(sch, member, but=kept)
    members = _joinable(sch, stage, product)
    for member in members:
        _outline_picks(sch, member, members)
    members = _joinable(sch, stage, product)
    epilogues = placed_on(sch.definition(stage), tuple(map(sch.definition, members)))
    return Chain(members, any(each.reduce_axes or each.picked_axes for each in epilogues))


def _joinable(sch: Schedule, stage: Stage, product: MatrixProduct) -> list[Stage]:
    """A stage joins once all that it needs of the product's descendants have."""
    descendants, members = [stage], list[Stage]()
    for each in descendants:
        descendants += [consumer for consumer in sch.consumers(each) if consumer not in descendants]
    while len(members) < _MOST_STAGES:
        outside = [each for each in descendants[1:] if each not in members]
        ready = (each for each in outside if sch.is_untouched(each) and set(outside).isdisjoint(sch.producers(each)))
        if not (joining := next((each for each in ready if _fits(sch, stage, [*members, each], product)), None)):
            break
        members.append(joining)
    return members


def _fits(sch: Schedule, stage: Stage, members: list[Stage], product: MatrixProduct) -> bool:
    """Whether the last needs no more than its own elements, or the rest of their rows if those are short."""
    root, columns = sch.definition(stage), product.n.digits[0].axis
    try:
        last = placed_on(root, tuple(map(sch.definition, members)))[-1]
    except Mismatch:
        return False
    dropped = {axis for axis in root.spatial_axes if axis.extent > 1 and axis not in last.axes}
    dropped |= {root.spatial_axes[position] for position in last.picked_axes}
    are_rows = root.axes.index(product.m.digits[0].axis) < root.axes.index(columns)
    return not dropped or (dropped == {columns} and are_rows and columns.extent <= _LONGEST_ROW)


def _outline_picks(sch: Schedule, stage: Stage, members: list[Stage]) -> None:
    """One thread of a row holds a pivot, so it gets a stage that hands it to the others."""
    held = {buffer for member in members for buffer in sch.definition(member).buffers}

    def picks() -> list[int]:
        reads = enumerate(sch.definition(stage).operands)
        fixed = ((n, zip(read.indices, read.buffer.shape)) for n, read in reads if read.buffer in held)
        return [n for n, sizes in fixed if any(isinstance(index, Const) and size > 1 for index, size in sizes)]

    while found := picks():
        sch.cache_read(stage, found[0], "global", gather=True)
