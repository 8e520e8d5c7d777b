"""The table of what a kernel keeps on the chip: buffers in shared memory, and fragments with their live ranges.

Lowering allocates the same buffers, and `shared_layout` places them for both.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from metasched.hardware.resources import Room, shuffle_group
from metasched.hardware.target import REGISTER_BYTES
from metasched.ir.expr import Buffer
from metasched.ir.stmt import THREADS
from metasched.plan.traffic import Traffic
from metasched.stages.effects import scan_posts
from metasched.stages.relays import relay_of
from metasched.stages.state import Loop
from metasched.stages.steps import Step
from metasched.stages.structure import exchanges
from metasched.stages.tiles import digits_of, loops_inside, volume
from metasched.stages.tree import KernelTree


class Staging(NamedTuple):
    """How an epilogue's results go through shared memory."""

    nbytes: int  # for each consumer
    parts: int
    by_tma: bool
    prefetches: bool  # a residual


class _Held(NamedTuple):
    """A matrix in registers, and the steps during which it is."""

    nbytes: int
    first: int
    last: int


def tile_elements(member: KernelTree) -> int:
    """Of each result that waits for its epilogues."""
    return volume([loop for loop in loops_inside(member.root, member.finish) if not loop.reduces])


def held_registers(kernel: KernelTree, steps: list[Step], threads: int) -> int:
    """For each of the threads that share its fragments. Values for whole rows are too few to count."""
    if not kernel.is_chain:
        return tile_elements(kernel) * len(kernel.root.definition.buffers) // threads
    table = [held for position in range(len(steps)) for held in _held_from(position, steps)]
    # An epilogue takes the registers of what it is the last to read. A product needs its operand until it is done.
    live = ([x for x in table if x.first <= n < x.last + (not step.epilogue)] for n, step in enumerate(steps))
    return max(sum(held.nbytes for held in each) for each in live) // (threads * REGISTER_BYTES)


def _held_from(position: int, steps: list[Step]) -> Iterator[_Held]:
    step = steps[position]
    if step.epilogue and math.prod(x.extent for x in step.epilogue.axes) < step.member.root.buffer.size:
        return

    def within(other: Step, depth: int) -> list[int]:
        """The steps that are in the same iterations of the other's loop at this depth."""
        loop = other.loops[depth : depth + 1]
        return [n for n, each in enumerate(steps) if loop and each.loops[depth : depth + 1] == loop]

    depth = step.member.depth(step.member.finish)
    for buffer in step.nest.definition.buffers:
        readers = [n for n, other in enumerate(steps) if buffer in other.nest.definition.reads]
        last = max((max([n, *within(steps[n], depth)]) for n in readers), default=position)
        first = min([position, *within(step, depth)])
        for reader in (steps[n] for n in readers if not steps[n].epilogue):  # one that lags needs it in the next step
            lagging = (n for n, level in enumerate(reader.member.levels) if level.options.lag)
            first = min([first, *(each for n in lagging if step.member.inherited > n for each in within(reader, n))])
        yield _Held(tile_elements(step.member) * _itemsize(buffer, step), first, last)


def _itemsize(buffer: Buffer, step: Step) -> int:
    """Halves are packed in pairs only where tensor cores take them."""
    return buffer.dtype.itemsize if step.member.inherited else max(buffer.dtype.itemsize, REGISTER_BYTES)


def shared_table(
    kernel: KernelTree, operands: Sequence[Traffic], groups: int, staged: Sequence[Staging] = ()
) -> list[Room]:
    """`groups` counts what computes: the consumer warpgroups, the warps on tensor cores, or else the threads."""
    root, atom, teams = kernel.root, kernel.root.atom, kernel.root.options.teams
    table = [Room(x.stored_bytes * x.depth, bool(atom and x.swizzle)) for x in operands if x.scope == "shared"]
    if root.running and (posts := scan_posts(root))[1] > 1:
        table += (Room(math.prod(posts) * buffer.dtype.itemsize) for buffer in root.definition.buffers)
    if root.running and root.options.relay:  # its ticket, and what comes before its piece at each level
        table += [
            Room(REGISTER_BYTES),
            *(Room(relay_of(root).levels * x.dtype.itemsize) for x in root.definition.buffers),
        ]
    if not atom:
        return table + [room for member in kernel.members for room in _posts_of_threads(member, groups)]
    table += posts_of_rows(kernel, groups)
    if not atom.is_warpgroup:
        sharing_the_sum = (x for x in root.loops if x.reduces and x.extent > 1 and root.is_spread(x))
        sizes = [groups * tile_elements(kernel) * each.dtype.itemsize for each in root.definition.buffers]
        return table + [Room(nbytes) for _ in sharing_the_sum for nbytes in sizes]
    table += (Room.for_mbarriers(depth) for depth in rings(kernel).values() for _ in ("full", "empty"))
    table += [Room.for_mbarriers(teams)] if teams > 1 else []
    in_turn = (x for member in kernel.members for x in member.root.loop_options.values() if x.ping_pong)
    table += (Room.for_mbarriers(groups) for _ in in_turn if groups > 1)
    table += (Room(groups * each.nbytes, is_swizzled=True) for each in staged)
    return table + [Room.for_mbarriers(groups) for each in staged if each.prefetches]


def rings(kernel: KernelTree) -> dict[Loop, int]:
    """The depth of each loop at which tiles are filled."""
    levels = (member.level_of(tile.attach) for member in kernel.members for tile in member.tiles.values())
    return {level.loop: level.options.depth for level in levels}


def posts_of_rows(kernel: KernelTree, groups: int) -> list[Room]:
    """Through which so many warps or warpgroups combine their parts of rows."""
    rooms, reductions = [], [(each, x) for each in kernel.members for x in each.placed if x.reduce_axes]
    for member, epilogue in reductions:
        rows = volume(x for x in digits_of(loops_inside(member.root, member.finish)) if x.axis in epilogue.axes)
        sizes = [groups * rows * buffer.dtype.itemsize for buffer in epilogue.definition.buffers]
        rooms += [Room(nbytes) for _ in exchanges(member, epilogue) for nbytes in sizes]
    return rooms


def _posts_of_threads(member: KernelTree, threads: int) -> Iterator[Room]:
    """Through which threads combine what shuffles cannot."""
    root = member.root
    bound = [loop for loop in root.loops[: len(root.kinds)] if root.kind(loop) in THREADS]  # those are outermost
    for position, loop in (pair for pair in enumerate(bound) if pair[1].reduces):
        if (group := shuffle_group(loop.extent, volume(bound[position + 1 :]), threads)) < loop.extent:
            yield from (Room(threads // group * buffer.dtype.itemsize) for buffer in root.definition.buffers)
