"""Whether a kernel's blocks fit a GPU, and what they take of it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from metasched.errors import Rejection, ScheduleError
from metasched.hardware.atoms import STAGING, WIDE_MMA
from metasched.hardware.resources import register_cap, resident_blocks, shared_bytes_of_each, shared_layout
from metasched.hardware.target import MAX_THREADS, WARP, Target
from metasched.plan.buffers import shared_table
from metasched.plan.traffic import MemberTraffic, Traffic
from metasched.stages.options import LoopOptions
from metasched.stages.state import PLAIN_LAYOUT
from metasched.stages.tiles import digits_of, loops_inside, masked_axes
from metasched.stages.tree import KernelTree

OVERHEAD_REGISTERS = 26  # addresses, counters and barrier phases


class Occupancy(NamedTuple):
    """What one block takes of an SM. A CPU has no such limits."""

    threads: int = 1
    registers: int = 0  # an estimate of what each thread would like
    register_cap: int = 0
    shared_bytes: int = 0
    resident: int = 1  # blocks at once on an SM
    persistent: bool = False
    stores_by_tma: bool = False
    cluster: int = 1  # blocks
    teams: int = 1  # of consumers, which take the block's tiles in turn
    staged_parts: int = 0  # in which results go through shared memory
    prefetches: bool = False  # a residual


def thread_launch(
    kernel: KernelTree, threads: int, accumulators: int, operands: Sequence[Traffic], target: Target
) -> Occupancy:
    options = kernel.root.options
    _check_no_producer(kernel, operands)
    cap = register_cap(threads, options.resident)
    registers = OVERHEAD_REGISTERS + accumulators + 4 * math.isqrt(accumulators)
    _, shared = shared_layout(shared_table(kernel, operands, threads))
    return fitted(Occupancy(threads, registers, cap, shared), min(registers, cap), options, target)


def warp_launch(
    kernel: KernelTree, warps: int, held: int, members: Sequence[MemberTraffic], target: Target
) -> Occupancy:
    options, threads = kernel.root.options, warps * WARP
    cap, words = register_cap(threads, options.resident), 2 if kernel.root.atom is WIDE_MMA else 1
    registers = OVERHEAD_REGISTERS + (held := held * words) + max(map(_operand_registers, members)) * words
    if held + OVERHEAD_REGISTERS > cap:
        raise Rejection("too many registers", f"{registers} of {cap}")
    _, shared = shared_layout(shared_table(kernel, [x for member in members for x in member.operands], warps))
    return fitted(Occupancy(threads, registers, cap, shared), min(registers, cap), options, target)


def _operand_registers(member: MemberTraffic) -> int:
    """Fragments are loaded as they are needed, so about half are held at once."""
    tree, operands, root = member.tree, member.operands, member.tree.root
    _check_no_producer(tree, operands)
    if not root.tensorized:
        return 0
    around = root.loops[root.loops.index(root.tensorized.m) - 1]
    if any(x.scope not in ("shared", "fragment", "held") for x in operands) or any(
        tile.scope == "fragment" and nest.attach is not around for tile, nest in tree.tiles.items()
    ):
        raise ScheduleError("tensorize: an operand is shared, or a fragment at the loop around the tensorized ones")
    check_plain_matrices(tree, operands)
    held = digits_of(loops_inside(root, tree.finish)) if tree.epilogues else []
    if len({digit.axis for digit in held if not digit.axis.reduces}) != 2:
        raise ScheduleError("tensorize: the accumulators must be one matrix; attach the epilogue further in")
    m, n, k = (loop.extent for loop in root.tensorized.loops)
    return (m + n) * k * operands[0].itemsize // (8 * WARP)


def is_staged(kernel: KernelTree) -> bool:
    return any(nest.transfer.engine in STAGING for nest in kernel.epilogues)


def _check_no_producer(kernel: KernelTree, operands: Sequence[Traffic]) -> None:
    options = kernel.root.options
    if options.specialize or options.cluster > 1 or is_staged(kernel) or any(x.engine == "tma" for x in operands):
        raise ScheduleError(
            f"cluster, staging, specialize and TMA need {kernel.root.stage.name} to be tensorized with wgmma"
        )


def check_plain_matrices(kernel: KernelTree, operands: tuple[Traffic, ...], axes: int = 3) -> None:
    is_rearranged = any(nest.layout != PLAIN_LAYOUT for nest in kernel.tiles.values())
    tiles = (operand for operand in operands if operand.scope != "held")
    are_matrices = axes == 3 and all(sum(extent > 1 for extent in x.tile_shape) == 2 for x in tiles)
    if any(x.scope == "held" and x.itemsize != 2 for x in operands):
        raise ScheduleError("tensorize: only halves can go from one product to the next in registers")
    if not are_matrices or masked_axes(kernel) or is_rearranged:
        raise ScheduleError("tensorize: each tile must be a plain matrix, gathered so that padding is zero")


def fitted(launch: Occupancy, allocated_registers: int, options: LoopOptions, target: Target) -> Occupancy:
    if launch.threads > MAX_THREADS:
        raise Rejection("too many threads", f"{launch.threads:,}")
    wanted, taken = options.blocks_per_sm, launch.shared_bytes
    if taken > (most := shared_bytes_of_each(max(wanted, 1), target)):
        raise Rejection("too much shared memory", f"{taken:,} of {most:,} bytes", room=most / taken)
    resident = resident_blocks(launch.threads, max(allocated_registers, 1), taken, target)
    if resident < max(wanted, 1):
        raise Rejection("too many blocks for one SM", f"{resident} fit")
    return launch._replace(resident=wanted or resident, persistent=bool(wanted))
