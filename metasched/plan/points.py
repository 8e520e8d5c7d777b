"""One element of a finished tile, at which an epilogue is evaluated."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from metasched.compute.definition import Axis
from metasched.ir.expr import Access, Buffer, Expr, Var, all_of, map_children, op, variables
from metasched.plan.counters import Counters, axis_value, counted
from metasched.plan.kept import Kept
from metasched.plan.maxima import is_for_rows, with_quick_weights
from metasched.stages.epilogues import PlacedEpilogue
from metasched.stages.masks import Mask
from metasched.stages.state import Digit, Loop
from metasched.stages.tiles import padded_axes, volume
from metasched.stages.tree import KernelTree

LoopVars = Mapping[Loop, Expr]  # the iteration of each loop around some place


class Place(NamedTuple):
    """Where in the program a member's statements stand."""

    loop_vars: LoopVars
    counters: Counters
    is_first: Expr  # of the threads that have the same results
    lifted: Mask | None = None  # which is known to hide nothing here


class Registers(NamedTuple):
    """Where a member's tile is, and what it may read beside that."""

    member: KernelTree
    digits: Mapping[Axis, list[Digit]]  # of each spatial axis, within the tile
    tiles: Mapping[Buffer, Buffer]  # the compact buffer of each result that is held
    kept: Mapping[Buffer, Kept]
    quick: dict[Access, bool]  # the maxima that have quick weights, and whether each is running


class Point:
    """It has a variable for each axis that the epilogue runs along."""

    def __init__(self, registers: Registers, epilogue: PlacedEpilogue, place: Place) -> None:
        self._registers, self.epilogue, self._counters = registers, epilogue, dict(place.counters)
        self.variables: dict[Expr, Var] = {axis: Var(axis.name) for axis in epilogue.axes + epilogue.reduce_axes}
        for axis in epilogue.axes + epilogue.reduce_axes:
            self._counters |= counted(registers.digits[axis], self.variables[axis])
        self._decided = dict(place.lifted.tests) if place.lifted else {}
        inside = place.lifted.padded if place.lifted else ()
        self._padded = [axis for axis in padded_axes(registers.member.root) if axis not in inside]

    @property
    def held(self) -> list[Access]:
        """Its results."""
        return list(map(self.access, self.epilogue.registers))

    @property
    def values(self) -> list[Expr]:
        values = self.epilogue.values
        for maximum, is_running in self._registers.quick.items():
            if not is_for_rows(self.epilogue, maximum):
                values = tuple(with_quick_weights(value, maximum, is_running) for value in values)
        for statistic in self._stored_statistics:
            values = tuple(with_quick_weights(value, statistic, False) for value in values)
        return list(map(self.expr, values))

    @property
    def _stored_statistics(self) -> list[Access]:
        """Those that may stand for a maximum, as a log-sum-exp does, in what becomes a factor of halves."""
        (member, _, tiles, kept, _), result = self._registers, self.epilogue.definition.buffer
        if member.root.buffer.scope != "fragment" or not result.dtype.is_half or result in member.results:
            return []
        reads = (x for x in self.epilogue.reads if x.buffer not in tiles and x.buffer not in kept)
        return [x for x in reads if x.buffer.scope == "global" and x.buffer.size < result.size]

    @property
    def rows(self) -> list[tuple[Var, int]]:
        """The loops through its results."""
        return self.loops(self.epilogue.axes)

    @property
    def reads_memory(self) -> bool:
        return any(x.buffer.scope == "global" and x.buffer not in self._registers.kept for x in self.epilogue.reads)

    def is_inside(self, axes: Sequence[Axis]) -> Expr:
        ends = (op("lt", axis, axis.extent) for axis in self._padded)
        tests = (*ends, *self._registers.member.root.definition.crops)
        return all_of(self.expr(test) for test in tests if any(axis in axes for axis in variables(test.children[0])))

    def loops(self, axes: Iterable[Axis]) -> list[tuple[Var, int]]:
        return [(self.variables[axis], volume(self._registers.digits[axis])) for axis in axes]

    def access(self, access: Access) -> Access:
        if not (tile := self._registers.tiles.get(access.buffer)):
            return access.buffer.at(*map(self.expr, access.indices))
        return tile.at(*(self.variables.get(index, index) for index in access.indices))

    def expr(self, node: Expr) -> Expr:
        if isinstance(node, Var):
            return axis_value(node, self._counters, self._counters)
        if self._decided and node in self._decided:
            return self._decided[node]
        if isinstance(node, Access) and (kept := self._registers.kept.get(node.buffer)):
            return kept.read_by(self._registers.member, node, self._counters)
        return self.access(node) if isinstance(node, Access) else map_children(node, self.expr)
