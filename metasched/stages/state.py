"""The state that primitives edit. It is small, so that replaying a trace is quick."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from metasched.compute.definition import Axis, Definition
from metasched.compute.workload import Workload
from metasched.errors import ScheduleError
from metasched.hardware.atoms import Atom
from metasched.ir.expr import MAX_ELEMENTS, Buffer
from metasched.ir.stmt import BINDINGS, PARALLEL, SERIAL, Block
from metasched.stages.epilogues import Epilogue, placed_on
from metasched.stages.options import LoopOptions, TileLayout, Transfer

PLAIN_LAYOUT, _PLAIN_TRANSFER, _PLAIN_LOOP = TileLayout(), Transfer(), LoopOptions()
_SPREAD = frozenset((*BINDINGS, PARALLEL))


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
    def options(self) -> LoopOptions:
        """Those of all its loops."""
        return LoopOptions.together(self.loop_options.values())

    def options_of(self, loop: Loop) -> LoopOptions:
        return self.loop_options.get(loop, _PLAIN_LOOP)

    def kind(self, loop: Loop) -> str:
        return self.kinds.get(loop, SERIAL)

    def is_spread(self, loop: Loop) -> bool:
        """Whether the loop's iterations run side by side, on threads or cores."""
        return self.kinds.get(loop) in _SPREAD

    def annotate(self, loop: Loop, **options: Any) -> None:
        self.loop_options[loop] = self.options_of(loop)._replace(**options)

    def copy(self) -> Nest:
        own = list(self.loops), dict(self.kinds), dict(self.loop_options), self.tensorized, self.transfer, self.layout
        return Nest(self.stage, self.definition, *own, self.attach, self.is_epilogue, self.shared_loop, self.offload)


class KernelTree(NamedTuple):
    """A stage that stands on its own, with the stages that run inside its loops."""

    root: Nest
    tiles: dict[Buffer, Nest]  # its attached producers, by what they produce
    epilogues: list[Nest]  # the stages that run on its finished tiles, producers first
    members: list[Nest]  # the root and the stages that share its outer loops, producers first
    results: list[Buffer]  # what it writes to global memory

    @property
    def reads(self) -> set[Buffer]:
        """What it needs from outside."""
        parts = [nest.definition for nest in (*self.members, *self.tiles.values(), *self.epilogues)]
        return {buffer for part in parts for buffer in part.reads}.difference(*(part.buffers for part in parts))

    @property
    def finish(self) -> Loop | None:
        """The loop at whose end the epilogues run."""
        return self.epilogues[0].attach if self.epilogues else None

    @property
    def placed(self) -> tuple[Epilogue, ...]:
        return placed_on(self.root.definition, tuple([nest.definition for nest in self.epilogues]))

    @property
    def writer(self) -> Nest:
        """The stage whose stores count most."""
        writers = (nest for nest in self.epilogues if nest.buffer in self.results)
        return max(writers, key=lambda nest: nest.buffer.nbytes, default=self.root)

    def seen_from(self, member: Nest) -> KernelTree:
        return self._replace(root=member)


@dataclass(slots=True)
class State:
    workload: Workload
    nests: dict[Stage, Nest]  # producers before consumers

    @staticmethod
    def of(workload: Workload) -> State:
        return State(workload, {nest.stage: nest for nest in map(Nest.of, workload.stable_stages)})

    def copy(self) -> State:
        return State(self.workload, {stage: nest.copy() for stage, nest in self.nests.items()})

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

    def attached(self, nest: Nest) -> list[Nest]:
        return [other for other in self.nests.values() if other.attach and other.attach.stage is nest.stage]

    def root_of(self, nest: Nest) -> Nest:
        return self.owner(nest.attach) if nest.attach else nest

    def placed(self, epilogue: Nest) -> Epilogue:
        kernel = self.kernel(self.root_of(epilogue))
        return kernel.placed[kernel.epilogues.index(epilogue)]

    def is_untouched(self, nest: Nest) -> bool:
        """Whether the stage still has a plain loop for each axis, in order, and stands alone."""
        if nest.offload:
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

    def kernel(self, root: Nest) -> KernelTree:
        if root.offload:
            members = [nest for nest in self.nests.values() if nest.offload is root.offload]
            return KernelTree(root, {}, [], members, [root.buffer])
        attached = self.attached(root)
        epilogues = [nest for nest in attached if nest.is_epilogue]
        tiles = {nest.buffer: nest for nest in attached if not nest.is_epilogue}
        members = [
            nest
            for nest in self.nests.values()
            if nest is root or (nest.shared_loop and nest.shared_loop.stage is root.stage)
        ]
        computing = [*members, *epilogues]
        if len(computing) == 1 and len(root.definition.buffers) == 1:
            return KernelTree(root, tiles, epilogues, members, [root.buffer])
        inside = {nest.stage for nest in computing}
        wanted = {*self.workload.outputs}.union(*(n.definition.reads for s, n in self.nests.items() if s not in inside))
        results = [buffer for nest in computing for buffer in nest.definition.buffers if buffer in wanted]
        return KernelTree(root, tiles, epilogues, members, results)

    def kernels(self) -> list[KernelTree]:
        """In launch order."""
        free = (nest for nest in self.nests.values() if not nest.attach and not nest.shared_loop)
        pending = [self.kernel(nest) for nest in free if not nest.offload or nest.offload.last is nest.stage]
        ordered: list[KernelTree] = []
        while len(pending) > 1:
            unfinished = {buffer for kernel in pending for buffer in kernel.results}
            ready = next((n for n, kernel in enumerate(pending) if not kernel.reads & unfinished), None)
            if ready is None:
                raise ScheduleError("a stage between two that are in one kernel must be in it too")
            ordered.append(pending.pop(ready))
        return ordered + pending
