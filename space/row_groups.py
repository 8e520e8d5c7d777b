"""Finds the stages that can run together with a reduction, row by row: the whole of a softmax, say."""

import math
from collections.abc import Callable
from typing import NamedTuple

from metasched.compute.definition import Axis, Definition
from metasched.ir.expr import Var
from metasched.schedule.schedule import Schedule
from metasched.space.structure import is_streaming
from metasched.stages.sharing import same_places
from metasched.stages.state import Stage

_MAX_MEMBERS = 12


class Member(NamedTuple):
    """A stage, with its axes that run over the group's rows. Its other axes run along a row."""

    definition: Definition
    rows: list[Axis]

    @property
    def columns(self) -> list[Axis]:
        return [axis for axis in self.definition.axes if axis.extent > 1 and axis not in self.rows]

    @property
    def width(self) -> int:
        return math.prod(axis.extent for axis in self.columns)


Group = dict[Stage, Member]


def row_group(
    sch: Schedule, stage: Stage, with_columns: bool = True, refuses: Callable[[Definition], object] = lambda _: False
) -> Group:
    """The reduction first, then its neighbours. Without columns, each has one result for a row."""
    start = sch.definition(stage)
    group = {stage: Member(start, [axis for axis in start.spatial_axes if axis.extent > 1])}
    while len(group) < _MAX_MEMBERS:
        joining = _neighbours(sch, group, with_columns)
        larger = ({**group, other: member} for other, member in joining if not refuses(member.definition))
        if not (grown := next((each for each in larger if is_joinable(sch, each)), None)):
            break
        group = grown
    return group


def is_joinable(sch: Schedule, group: Group) -> bool:
    return _is_aligned(group) and not _is_cut(sch, group)


def _neighbours(sch: Schedule, group: Group, with_columns: bool) -> list[tuple[Stage, Member]]:
    found = []
    for stage, member in group.items():
        for other in sch.consumers(stage) + [each for each in sch.producers(stage) if sch.definition(each).reducer]:
            definition = sch.definition(other)
            if other in group or not sch.is_untouched(other) or (definition.reducer and not is_streaming(definition)):
                continue
            if definition.points > member.definition.points and _lies_between_products(sch, other):
                continue
            forwards, backwards = _matches(member.definition, definition), _matches(definition, member.definition)
            for pairs in [*forwards, *({y: x for x, y in each.items()} for each in backwards if each is not None)][:1]:
                rows = [
                    own for axis in member.rows if isinstance(own := (pairs or {}).get(axis), Axis) and not own.reduces
                ]
                new = Member(definition, rows)
                has_columns = any(not axis.reduces for axis in new.columns)
                if len(rows) == len(member.rows) and not (has_columns and (definition.reducer or not with_columns)):
                    found.append((other, new))
    return found


def _lies_between_products(sch: Schedule, stage: Stage) -> bool:
    """They may keep it in registers, which saves more than a statistic's launch."""
    sides = sch.producers(stage), sch.consumers(stage)
    return all(any(sch.is_untouched(x) and not is_streaming(sch.definition(x)) for x in side) for side in sides)


def _matches(producer: Definition, consumer: Definition) -> list[dict[Var, Var] | None]:
    """For each read of the producer, the consumer's axis for each of its own: None, if the read is not plain."""
    reads = [read for read in consumer.operands if read.buffer in producer.buffers]
    return [same_places(producer, producer.indices, consumer, read.indices) for read in reads]


def _is_aligned(group: Group) -> bool:
    """Whether each member reads only its own row of the others, and only its own column of that."""
    for producer in group.values():
        for consumer in group.values():
            is_per_row = producer.definition.reducer or not producer.columns
            made = producer.rows + ([] if is_per_row else producer.columns)
            wanted = consumer.rows + ([] if is_per_row else consumer.columns)
            for pairs in _matches(producer.definition, consumer.definition):
                if pairs is None or [pairs.get(axis) for axis in made] != wanted:
                    return False
    return True


def _is_cut(sch: Schedule, group: Group) -> bool:
    """Whether some stage outside both needs a member and is needed by one."""
    later = {consumer for stage in group for consumer in sch.consumers(stage)} - group.keys()
    pending = list(later)
    while pending:
        fresh = set(sch.consumers(pending.pop())) - later
        later |= fresh
        pending += fresh
    return not later.isdisjoint(group)
