"""How a GPU's registers, shared memory and tiles are shared out. Plans and lowering both use these rules."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from metasched.hardware.atoms import SWIZZLE_ALIGNMENT, VECTOR_BYTES, WGMMA, swizzle_bytes
from metasched.hardware.target import (
    MAX_REGISTERS,
    REGISTERS_PER_SM,
    RESERVED_SHARED_BYTES,
    WARP,
    WARPGROUP_THREADS,
    Target,
)
from metasched.ir.dtype import DType
from metasched.ir.expr import Const, Expr, op
from metasched.ir.extent import ceil_div

MBARRIER = DType.INT64
_REGISTER_STEP = 8  # registers are handed out in eights
_MAX_RESIDENT_BLOCKS = 32


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


class Room(NamedTuple):
    """What a buffer takes of shared memory."""

    nbytes: int
    is_swizzled: bool = False

    @staticmethod
    def for_mbarriers(count: int) -> "Room":
        return Room(count * MBARRIER.itemsize)


def shared_layout(table: Sequence[Room]) -> tuple[dict[int, int], int]:
    """The offset of each buffer by its position, in rising order, and the bytes of all. Swizzled ones come first.

    Of those, the one that would leave the largest gap is last, so the sum does not depend on the table's order.
    """
    offsets, end = {}, 0
    gaps = [-nbytes % SWIZZLE_ALIGNMENT if is_swizzled else math.inf for nbytes, is_swizzled in table]
    for position in sorted(range(len(table)), key=gaps.__getitem__):
        nbytes, is_swizzled = table[position]
        offsets[position] = round_up(end, SWIZZLE_ALIGNMENT if is_swizzled else VECTOR_BYTES)
        end = offsets[position] + nbytes
    return offsets, round_up(end, VECTOR_BYTES)


def part_width(columns: int, parts: int, itemsize: int, is_swapped: bool) -> int:
    """How many of wgmma's columns are staged at once, or 0. The last part may have fewer, in whole swizzle panels."""
    least, most = round_up(ceil_div(columns, parts), WGMMA.min_n), ceil_div(columns, max(parts // 2, 1))
    for width in range(least, most + (parts == 1), WGMMA.min_n):  # any wider, and half as many parts would do
        panel = 1 if is_swapped else swizzle_bytes(width * itemsize)
        if panel and columns % width * itemsize % panel == 0:
            return width
    return 0


def shuffle_group(extent: int, stride: int, threads: int) -> int:
    """How many of `extent` threads, `stride` apart in a block of `threads`, can combine values by shuffles."""
    return math.gcd(extent, WARP // stride) if WARP % stride == 0 and threads % WARP == 0 else 1


def dealt_place(block: Expr, turn: Expr, blocks: int, cluster: int) -> Expr:
    """Which of a turn's sorted tiles a persistent block takes. Every other turn goes backwards, to even them out."""
    backwards = Const(blocks - cluster) - block // cluster * cluster + block % cluster
    return op("select", op("eq", turn % 2, 0), block, backwards)


def register_cap(threads: int, resident: int) -> int:
    """The most registers that each thread can have, if `resident` blocks share an SM."""
    warps = round_up(round_up(threads, WARP) // WARP * resident, 4)  # each of four schedulers has its own file
    return min(REGISTERS_PER_SM // (warps * WARP) // _REGISTER_STEP * _REGISTER_STEP, MAX_REGISTERS)


class RegisterSplit(NamedTuple):
    producer: int
    consumer: int


def split_registers(consumers: int, resident: int, producer_computes: bool, has_guests: bool = False) -> RegisterSplit:
    """Each role's registers, once the producer warpgroup has given up what it can spare: more, if there are guests."""
    each = register_cap((consumers + 1) * WARPGROUP_THREADS, resident)
    if each == MAX_REGISTERS:
        return RegisterSplit(each, each)
    needed = 72 if producer_computes else 32 if has_guests else 40  # one that gathers needs room for addresses
    gain = max(each - needed, 0) // consumers // _REGISTER_STEP * _REGISTER_STEP
    return RegisterSplit(each - gain * consumers, each + gain)


def shared_bytes_of_each(resident: int, target: Target) -> int:
    """The most that a block can have, if `resident` share an SM."""
    return (target.shared_bytes + RESERVED_SHARED_BYTES) // resident - RESERVED_SHARED_BYTES


def resident_blocks(threads: int, registers: int, shared_bytes: int, target: Target) -> int:
    whole_warps = round_up(threads, WARP)
    return min(
        _MAX_RESIDENT_BLOCKS,
        target.threads_per_sm // whole_warps,
        REGISTERS_PER_SM // (whole_warps * round_up(registers, _REGISTER_STEP)),
        (target.shared_bytes + RESERVED_SHARED_BYTES) // (shared_bytes + RESERVED_SHARED_BYTES),
    )
