"""What a kernel on tensor cores keeps on the chip beside its tiles: fragments, and the rows that warps exchange."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from metasched.ir.expr import Buffer
from metasched.stages.steps import Step
from metasched.stages.structure import exchanges
from metasched.stages.tiles import digits_of, loops_inside, volume
from metasched.stages.tree import KernelTree

_REGISTER_BYTES = 4


class _Held(NamedTuple):
    """A matrix in registers, and the steps during which it is."""

    nbytes: int
    first: int
    last: int


def tile_elements(member: KernelTree) -> int:
    """Of each result that waits for its epilogues."""
    return volume(loop for loop in loops_inside(member.root, member.finish) if not loop.reduces)


def held_registers(kernel: KernelTree, steps: list[Step], threads: int) -> int:
    """For each of the threads that share its fragments. Values for whole rows are too few to count."""
    if not kernel.guests and len(kernel.epilogues) < 2:
        return tile_elements(kernel) * len(kernel.root.definition.buffers) // threads
    table = [held for position in range(len(steps)) for held in _held_from(position, steps)]
    # An epilogue takes the registers of what it is the last to read. A product needs its operand until it is done.
    live = ([x for x in table if x.first <= n < x.last + (not step.epilogue)] for n, step in enumerate(steps))
    return max(sum(held.nbytes for held in each) for each in live) // (threads * _REGISTER_BYTES)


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
        yield _Held(tile_elements(step.member) * _itemsize(buffer, step), min([position, *within(step, depth)]), last)


def _itemsize(buffer: Buffer, step: Step) -> int:
    """Halves are packed in pairs only where tensor cores take them."""
    return buffer.dtype.itemsize if step.member.inherited else max(buffer.dtype.itemsize, _REGISTER_BYTES)


def exchange_buffers(member: KernelTree, groups: int) -> list[int]:
    """The bytes of those through which so many warps or warpgroups combine their parts of rows."""
    inside = digits_of(loops_inside(member.root, member.finish))
    return [
        groups * volume(digit for digit in inside if digit.axis in epilogue.axes) * buffer.dtype.itemsize
        for epilogue in member.placed
        for _ in exchanges(member, epilogue)
        for buffer in epilogue.definition.buffers
    ]
