"""The state that primitives edit. It is small, so that replaying a trace is quick."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from metasched.compute.definition import Axis, Definition
from metasched.compute.workload import Workload
from metasched.errors import ScheduleError
from metasched.hardware.atoms import Atom
from metasched.ir.expr import MAX_ELEMENTS, Buffer, Expr
from metasched.ir.reducer import Reducer
from metasched.ir.stmt import BINDINGS, PARALLEL, SERIAL, Block
from metasched.stages.options import LoopOptions, TileLayout, Transfer

PLAIN_LAYOUT, _PLAIN_TRANSFER, _PLAIN_LOOP = TileLayout(), Transfer(), LoopOptions()
_together = lru_cache(maxsize=1024)(LoopOptions.together)
SPREAD = frozenset((*BINDINGS, PARALLEL))
REPLACE = "replace"


class Illegal(ScheduleError):
    """Raised inside a primitive, whose name is then put before the message."""


@dataclass(eq=False, slots=True)
class Stage:
    """A handle on a stage. Handles stay valid in copies of their schedule."""

    name: str


class Digit(NamedTuple):
    """A part of an axis: it counts to `extent`, and each step advances the axis by `stride`."""

    axis: Axis
    extent: int
    stride: int


@dataclass(eq=False, slots=True)
class Loop:
    """A handle on a loop, which counts through its digits, the last one fastest."""

    stage: Stage
    digits: tuple[Digit, ...]
    extent: int

    @property
    def reduces(self) -> bool:
        return self.digits[0].axis.reduces


@dataclass(eq=False, slots=True)
class Choice:
    """A handle on a sampled integer. Primitives take one wherever they take an integer."""

    value: int  # in this schedule; another sample of the same sketch has another


def value_of(number: int | Choice) -> int:
    if isinstance(number, Choice):
        return number.value
    if type(number) is not int and not isinstance(number, np.integer):
        raise Illegal(f"expected an integer or a sampled value, not {number!r}")
    return int(number)


def positive(number: int | Choice, what: str) -> int:
    if (value := number.value if type(number) is Choice else value_of(number)) < 1:
        raise Illegal(f"{what} must be at least 1, not {value}")
    if value > MAX_ELEMENTS:
        raise Illegal(f"{what} must be at most 2**48")
    return value


def whole_loops(stage: Stage, definition: Definition) -> list[Loop]:
    return [Loop(stage, (Digit(axis, axis.extent, 1),), axis.extent) for axis in definition.axes]


class Tensorized(NamedTuple):
    """The loops that tensor cores run."""

    atom: Atom
    m: Loop
    n: Loop
    k: Loop

    @property
    def loops(self) -> list[Loop]:
        return [self.m, self.n, self.k]

    @property
    def axes(self) -> list[Axis]:
        return [loop.digits[0].axis for loop in self.loops]


class Running(NamedTuple):
    """How a stage's elements, which are then the terms of a scan, are combined before its epilogues see them."""

    axis: Axis
    reducer: Reducer
    piece: int  # after so many it starts again; or 0


class Offload(NamedTuple):
    """A call of a library, which the nests of all its stages hold."""

    block: Block
    capabilities: range  # of the GPUs that it runs on
    last: Stage


@dataclass(eq=False, slots=True)
class Nest:
    """How one stage is computed. An attached stage gets its loops from the tile that it covers."""

    stage: Stage
    definition: Definition
    loops: list[Loop]
    kinds: dict[Loop, str] = field(default_factory=dict)
    loop_options: dict[Loop, LoopOptions] = field(default_factory=dict)
    tensorized: Tensorized | None = None
    transfer: Transfer = _PLAIN_TRANSFER
    layout: TileLayout = PLAIN_LAYOUT
    attach: Loop | None = None
    is_epilogue: bool = False  # attached as the consumer of the stage that owns the loop, not as its producer
    shared_loop: Loop | None = None  # the last of another stage's outer loops, which this one's stand for
    offload: Offload | None = None
    is_online: bool = False  # a sum that may read a maximum while that still grows
    running: Running | None = None
    update: str | None = None  # how a scatter combines a term with its element: by a built-in reducer, or `REPLACE`
    scale: Expr | None = None  # of its products, which is applied to each run of them

    @staticmethod
    def of(definition: Definition) -> Nest:
        if not definition.spatial_axes:  # a scalar still needs a loop to bind
            definition = replace(definition, axes=(Axis("unit"), *definition.axes))
        stage = Stage(definition.buffer.name)
        return Nest(stage, definition, whole_loops(stage, definition))

    @property
    def buffer(self) -> Buffer:
        return self.definition.buffer

    @property
    def atom(self) -> Atom | None:
        return self.tensorized.atom if self.tensorized else None

    @property
    def is_swapped(self) -> bool:
        """Whether the rows of its tensor cores' instruction are the result's columns."""
        rows, columns = map(self.definition.axes.index, self.tensorized.axes[:2]) if self.tensorized else (0, 0)
        return rows > columns

    @property
    def options(self) -> LoopOptions:
        """Those of all its loops."""
        return _together(tuple(self.loop_options.values()))

    def options_of(self, loop: Loop) -> LoopOptions:
        return self.loop_options.get(loop, _PLAIN_LOOP)

    def kind(self, loop: Loop) -> str:
        return self.kinds.get(loop, SERIAL)

    def is_spread(self, loop: Loop) -> bool:
        """Whether the loop's iterations run side by side, on threads or cores."""
        return self.kinds.get(loop) in SPREAD

    def annotate(self, loop: Loop, **options: Any) -> None:
        self.loop_options[loop] = self.options_of(loop)._replace(**options)

    def copy(self) -> Nest:
        own = list(self.loops), dict(self.kinds), dict(self.loop_options), self.tensorized, self.transfer, self.layout
        place = self.attach, self.is_epilogue, self.shared_loop
        return Nest(
            self.stage,
            self.definition,
            *own,
            *place,
            self.offload,
            self.is_online,
            self.running,
            self.update,
            self.scale,
        )


@dataclass(slots=True)
class State:
    workload: Workload
    nests: dict[Stage, Nest]  # producers before consumers
    in_use: dict[Buffer, Expr] = field(default_factory=dict)  # how many tiles of each tensor of sorted rows are read

    @staticmethod
    def of(workload: Workload) -> State:
        return State(workload, {nest.stage: nest for nest in map(Nest.of, workload.stable_stages)})

    def copy(self) -> State:
        return State(self.workload, {stage: nest.copy() for stage, nest in self.nests.items()}, dict(self.in_use))

    def nest(self, stage: Stage, looking: bool = False) -> Nest:
        if not isinstance(stage, Stage):
            raise Illegal(f"expected a stage, not {stage!r}")
        if stage not in self.nests:
            raise Illegal(f"the stage {stage.name} was inlined, or belongs to another schedule")
        if self.nests[stage].offload and not looking:
            raise Illegal(f"a library computes {stage.name}")
        return self.nests[stage]

    def owner(self, loop: Loop) -> Nest:
        if not isinstance(loop, Loop):
            raise Illegal(f"expected a loop, not {loop!r}")
        nest = self.nest(loop.stage)
        if loop not in nest.loops:
            raise Illegal(f"this loop of {loop.stage.name} was split, fused or merged; use the loops made from it")
        if nest.attach:
            raise Illegal(f"{loop.stage.name} is attached, so its loops follow from its tile")
        return nest

    def producers(self, nest: Nest) -> list[Nest]:
        reads = nest.definition.reads
        return [other for other in self.nests.values() if not reads.isdisjoint(other.definition.buffers)]

    def consumers(self, nest: Nest) -> list[Nest]:
        buffers = nest.definition.buffers
        return [other for other in self.nests.values() if not other.definition.reads.isdisjoint(buffers)]

    def descendants(self, nests: Iterable[Nest]) -> list[Nest]:
        found = list(dict.fromkeys(consumer for nest in nests for consumer in self.consumers(nest)))
        for each in found:
            found += [consumer for consumer in self.consumers(each) if consumer not in found]
        return found

    def attached(self, nest: Nest) -> list[Nest]:
        return [other for other in self.nests.values() if other.attach and other.attach.stage is nest.stage]

    def root_of(self, nest: Nest) -> Nest:
        return self.owner(nest.attach) if nest.attach else nest

    def is_untouched(self, nest: Nest) -> bool:
        """Whether the stage still has a plain loop for each axis, in order, and stands alone."""
        if nest.offload or nest.running or nest.update or nest.scale:
            return False
        if nest.attach or nest.kinds or nest.loop_options or self.attached(nest) or self.is_sharing(nest):
            return False
        return [loop.digits for loop in nest.loops] == [((axis, axis.extent, 1),) for axis in nest.definition.axes]

    def is_sharing(self, nest: Nest) -> bool:
        return bool(nest.shared_loop) or any(
            other.shared_loop and other.shared_loop.stage is nest.stage for other in self.nests.values()
        )

    def insert(self, nest: Nest, beside: Nest, after: bool) -> None:
        order = list(self.nests.values())
        order.insert(list(self.nests).index(beside.stage) + after, nest)
        self.nests = {each.stage: each for each in order}

    def sort(self) -> None:
        """Puts producers before consumers again, and moves as little as it can."""
        ordered: dict[Stage, Nest] = {}

        def add(nest: Nest) -> None:
            for producer in () if nest.stage in ordered else self.producers(nest):
                add(producer)
            ordered[nest.stage] = nest

        for nest in self.nests.values():
            add(nest)
        self.nests = ordered
