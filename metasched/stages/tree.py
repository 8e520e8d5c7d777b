"""A kernel is a tree: a stage, the stages attached to its loops, and guests, which bring loops of their own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from metasched.compute.definition import Axis
from metasched.errors import ScheduleError
from metasched.ir.expr import Buffer
from metasched.ir.stmt import THREAD, THREAD_ROW
from metasched.stages.epilogues import PlacedEpilogue, placed_on
from metasched.stages.options import LoopOptions
from metasched.stages.state import Illegal, Loop, Nest, Stage, State


class Level(NamedTuple):
    """One of the loops in which a stage runs."""

    owner: Nest
    loop: Loop
    own: Loop | None  # the stage's version of it; with none, each thread repeats the stage

    @property
    def kind(self) -> str:
        return self.owner.kind(self.loop)

    @property
    def is_spread(self) -> bool:
        return self.owner.is_spread(self.loop)

    @property
    def options(self) -> LoopOptions:
        return self.owner.options_of(self.loop)

    def moves(self, axes: Sequence[Axis]) -> bool:
        return bool(self.own and any(digit.extent > 1 and digit.axis in axes for digit in self.own.digits))


class KernelTree(NamedTuple):
    """A whole kernel, or a guest's part of one."""

    root: Nest
    levels: tuple[Level, ...]
    tiles: dict[Buffer, Nest]  # the attached copies that it reads, by what they produce
    epilogues: list[Nest]  # the stages that run on its finished tiles, producers first
    guests: list[KernelTree]
    results: list[Buffer]  # what the whole kernel writes to global memory
    rank: int = 0  # producers have lower ones
    held: frozenset[Buffer] = frozenset()  # what the epilogues of other members hand to it in registers
    borrowed: frozenset[Buffer] = frozenset()  # the tiles that another member fills

    @property
    def members(self) -> list[KernelTree]:
        """Itself and all its guests, producers first."""
        if not self.guests:
            return [self]
        return sorted([self, *(each for guest in self.guests for each in guest.members)], key=lambda each: each.rank)

    @property
    def is_chain(self) -> bool:
        """Whether it is more than one stage with an elementwise epilogue."""
        return bool(self.guests or self.epilogues[1:] or (self.epilogues and self.epilogues[0].definition.reducer))

    @property
    def stages(self) -> list[Nest]:
        """Those that compute something."""
        return [nest for member in self.members for nest in (member.root, *member.epilogues)]

    @property
    def reads(self) -> set[Buffer]:
        """What it needs from outside."""
        parts = [nest.definition for nest in (*self.stages, *(x for m in self.members for x in m.tiles.values()))]
        return {buffer for part in parts for buffer in part.reads}.difference(*(part.buffers for part in parts))

    @property
    def finish(self) -> Loop | None:
        """The loop at whose end the epilogues run."""
        return self.epilogues[0].attach if self.epilogues else None

    @property
    def placed(self) -> tuple[PlacedEpilogue, ...]:
        return placed_on(self.root.definition, tuple([nest.definition for nest in self.epilogues]))

    @property
    def writer(self) -> Nest:
        """The stage whose stores count most."""
        writers = [nest for nest in self.epilogues if nest.buffer in self.results] or [self.root]
        return max(writers, key=lambda nest: nest.buffer.nbytes)

    @property
    def inherited(self) -> int:
        """How many of its levels are its host's."""
        return sum(level.owner is not self.root for level in self.levels)

    def depth(self, loop: Loop | None) -> int:
        """How many loops are around what is placed at one of its own."""
        return [level.own for level in self.levels].index(loop) + 1 if loop else 0

    def level_of(self, loop: Loop | None) -> Level:
        return self.levels[self.depth(loop) - 1]

    def shared_depth(self, other: KernelTree) -> int:
        """How many loops the two run in together."""
        pairs = enumerate(zip(self.levels, other.levels))
        return next((n for n, (a, b) in pairs if a.loop is not b.loop), min(len(self.levels), len(other.levels)))


def branches(members: Sequence[KernelTree], depth: int) -> Iterator[list[KernelTree]]:
    """Groups members that share `depth` loops by the next one, in the order in which they run."""

    def next_loop(member: KernelTree) -> object:
        return member.levels[depth].loop if depth < len(member.levels) else member.root

    last = {next_loop(member): member.rank for member in members}
    in_order = sorted(members, key=lambda member: last[next_loop(member)])
    return (list(branch) for _, branch in groupby(in_order, next_loop))


def kernels_of(state: State) -> list[KernelTree]:
    """In launch order. Where simplified indices have left a stage with no reader, its kernel is left out."""
    free = (nest for nest in state.nests.values() if not nest.attach and not nest.shared_loop)
    kernels = (kernel_of(state, nest) for nest in free if not nest.offload or nest.offload.last is nest.stage)
    pending = [kernel for kernel in kernels if kernel.results]
    ordered: list[KernelTree] = []
    while len(pending) > 1:
        unfinished = {buffer for kernel in pending for buffer in kernel.results}
        ready = next((n for n, kernel in enumerate(pending) if not kernel.reads & unfinished), None)
        if ready is None:
            raise ScheduleError("a stage between two that are in one kernel must be in it too")
        ordered.append(pending.pop(ready))
    return ordered + pending


def member_of(state: State, nest: Nest) -> KernelTree:
    """The part of its kernel that a stage is the root of, or is attached to."""
    root = state.root_of(nest)
    return next(member for member in kernel_of(state, root).members if member.root is root)


def kernel_of(state: State, nest: Nest) -> KernelTree:
    """The whole kernel that a stage with loops of its own is in."""
    nests = list(state.nests.values())
    if nest.offload:
        others = [(n, x) for n, x in enumerate(nests) if x.offload is nest.offload and x is not nest]
        guests = [KernelTree(other, (), {}, [], [], [], rank) for rank, other in others]
        return KernelTree(nest, (), {}, [], guests, [nest.buffer], len(nests))
    while nest.shared_loop:
        nest = state.nests[nest.shared_loop.stage]
    levels = dict(_levels(nests, nest, ()))
    attached = [each for each in nests if each.attach and each.attach.stage in levels]
    epilogues = [each for each in attached if each.is_epilogue]
    computing = [*(state.nests[stage] for stage in levels), *epilogues]
    results = list(nest.definition.buffers)
    if len(computing) > 1 or len(results) > 1:
        wanted = {*state.workload.outputs}.union(*(x.definition.reads for x in nests if x not in computing))
        results = [buffer for each in computing for buffer in each.definition.buffers if buffer in wanted]

    def tree(root: Nest) -> KernelTree:
        own = [each for each in attached if each.attach and each.attach.stage is root.stage]
        tiles = {each.buffer: each for each in own if not each.is_epilogue}
        finishing = [each for each in own if each.is_epilogue]
        guests = [tree(each) for each in nests if each.shared_loop and each.shared_loop.stage is root.stage]
        others = [each for each in attached if each not in own]
        held = frozenset(buffer for each in others if each.is_epilogue for buffer in each.definition.buffers)
        read = (each for each in others if not each.is_epilogue and each.buffer in root.definition.reads)
        borrowed = {each.buffer: _as_own(each, root, levels) for each in read}
        place = nests.index(root), held, frozenset(borrowed)
        return KernelTree(root, levels[root.stage], tiles | borrowed, finishing, guests, results, *place)

    return tree(nest)


def _levels(nests: list[Nest], nest: Nest, around: Sequence[Level]) -> Iterator[tuple[Stage, tuple[Level, ...]]]:
    """Its first loops stand for those around it. It may lack one over threadIdx.x or threadIdx.y."""
    kinds = [level.kind for level in around]
    lacking = [kind for kind in (THREAD, THREAD_ROW) if kind in kinds and kind not in nest.kinds.values()][:1]
    loops = iter(nest.loops)
    inherited = [level._replace(own=None if level.kind in lacking else next(loops, None)) for level in around]
    levels = *inherited, *[Level(nest, loop, loop) for loop in loops]
    yield nest.stage, levels
    for guest in nests:
        if guest.shared_loop and guest.shared_loop.stage is nest.stage:
            if guest.shared_loop not in nest.loops:
                raise Illegal(f"the shared loop of {nest.stage.name} was split, fused or merged")
            yield from _levels(nests, guest, levels[: [x.own for x in levels].index(guest.shared_loop) + 1])


def _as_own(tile: Nest, reader: Nest, levels: dict[Stage, tuple[Level, ...]]) -> Nest:
    """Another member's tile, as if it were attached to the reader's version of that loop."""
    assert tile.attach
    loop = next(level.loop for level in levels[tile.attach.stage] if level.own is tile.attach)
    seen = tile.copy()
    seen.attach = next((level.own for level in levels[reader.stage] if level.loop is loop), None)
    if not seen.attach:
        raise Illegal(f"{reader.stage.name} reads {tile.stage.name}, so it must run in the loop that fills that")
    return seen
