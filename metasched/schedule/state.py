"""The state that primitives edit. It is small, so that replaying a trace is quick."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from metasched.compute.definition import Axis, Definition
from metasched.compute.workload import Workload
from metasched.errors import ScheduleError
from metasched.ir.expr import Buffer
from metasched.ir.stmt import SERIAL, Attr, Attrs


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

    value: int


def value_of(number: int | Choice) -> int:
    if isinstance(number, Choice):
        return number.value
    if type(number) is not int:
        raise Illegal(f"expected an integer or a sampled value, not {number!r}")
    return number


def positive(number: int | Choice, what: str) -> int:
    if (value := value_of(number)) < 1:
        raise Illegal(f"{what} must be at least 1, not {value}")
    return value


def whole_loops(stage: Stage, definition: Definition) -> list[Loop]:
    return [Loop(stage, (Digit(axis, axis.extent, 1),), axis.extent) for axis in definition.axes]


@dataclass(slots=True)
class Nest:
    """How one stage is computed. An attached stage gets its loops from the tile that it covers."""

    stage: Stage
    definition: Definition
    loops: list[Loop]
    kinds: dict[Loop, str] = field(default_factory=dict)
    loop_attrs: dict[Loop, Attrs] = field(default_factory=dict)
    attrs: dict[str, Attr] = field(default_factory=dict)
    attach: Loop | None = None
    follows: bool = False  # attached as the consumer of the stage that owns the loop, not as its producer

    @staticmethod
    def of(definition: Definition) -> Nest:
        if not definition.spatial_axes:  # a scalar still needs a loop to bind
            definition = replace(definition, axes=(Axis("unit"), *definition.axes))
        stage = Stage(definition.buffer.name)
        return Nest(stage, definition, whole_loops(stage, definition))

    @property
    def buffer(self) -> Buffer:
        return self.definition.buffer

    def kind(self, loop: Loop) -> str:
        return self.kinds.get(loop, SERIAL)

    def annotate(self, loop: Loop, **attrs: Attr) -> None:
        self.loop_attrs[loop] = {**self.loop_attrs.get(loop, {}), **attrs}

    def copy(self) -> Nest:
        own = list(self.loops), dict(self.kinds), dict(self.loop_attrs), dict(self.attrs)
        return Nest(self.stage, self.definition, *own, self.attach, self.follows)


class Kernel(NamedTuple):
    """A stage that is attached to none, with the stages that are attached to it."""

    root: Nest
    tiles: dict[Buffer, Nest]  # its producers, by what they produce
    follower: Nest | None


@dataclass(slots=True)
class State:
    workload: Workload
    nests: dict[Stage, Nest]  # producers before consumers

    @staticmethod
    def of(workload: Workload) -> State:
        return State(workload, {nest.stage: nest for nest in map(Nest.of, workload.stages)})

    def copy(self) -> State:
        return State(self.workload, {stage: nest.copy() for stage, nest in self.nests.items()})

    def nest(self, stage: Stage) -> Nest:
        if not isinstance(stage, Stage):
            raise Illegal(f"expected a stage, not {stage!r}")
        if stage not in self.nests:
            raise Illegal(f"the stage {stage.name} was inlined, or belongs to another schedule")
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
        return [other for other in self.nests.values() if other.buffer in nest.definition.reads]

    def consumers(self, nest: Nest) -> list[Nest]:
        buffer = nest.buffer
        return [other for other in self.nests.values() if buffer in other.definition.reads]

    def attached(self, nest: Nest) -> list[Nest]:
        return [other for other in self.nests.values() if other.attach and other.attach.stage is nest.stage]

    def insert(self, nest: Nest, beside: Nest, after: bool) -> None:
        order = list(self.nests.values())
        order.insert(list(self.nests).index(beside.stage) + after, nest)
        self.nests = {each.stage: each for each in order}

    def kernels(self) -> list[Kernel]:
        """In launch order. A kernel waits for the place of its follower, whose inputs come before that."""
        last_stages = {}
        for root in self.nests.values():
            if not root.attach:
                attached = self.attached(root)
                follower = next((nest for nest in attached if nest.follows), None)
                tiles = {nest.buffer: nest for nest in attached if not nest.follows}
                last_stages[(follower or root).stage] = Kernel(root, tiles, follower)
        return [last_stages[stage] for stage in self.nests if stage in last_stages]
