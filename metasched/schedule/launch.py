"""Whether a kernel's blocks fit a GPU, and what they take of it."""

import math
from typing import NamedTuple

from metasched.errors import Rejection, ScheduleError
from metasched.ir.stmt import THREADS, Attrs, int_attr
from metasched.schedule.atoms import TMA_MAX_BOX, swizzle_bytes
from metasched.schedule.resources import (
    MBARRIER_BYTES,
    register_cap,
    resident_blocks,
    shared_footprint,
    shared_total,
    shuffle_group,
    split_registers,
)
from metasched.schedule.state import Kernel
from metasched.schedule.tiles import digits_of, loops_inside, masked_axes, volume
from metasched.schedule.traffic import Traffic
from metasched.target import MAX_THREADS, WARP, WARPGROUP_THREADS, Target

_OVERHEAD_REGISTERS = 26  # addresses, counters and barrier phases


class Launch(NamedTuple):
    """What one block takes of an SM. A CPU has no such limits."""

    threads: int = 1
    registers: int = 0  # an estimate of what each thread would like
    register_cap: int = 0
    shared_bytes: int = 0
    resident: int = 1  # blocks at once on an SM
    persistent: bool = False
    stores_by_tma: bool = False


def thread_launch(
    kernel: Kernel, threads: int, accumulators: int, operands: tuple[Traffic, ...], attrs: Attrs, target: Target
) -> Launch:
    _check_no_producer(kernel, operands, attrs)
    cap = register_cap(threads, int_attr(attrs, "blocks_per_sm", 1))
    registers = _OVERHEAD_REGISTERS + accumulators + 4 * math.isqrt(accumulators)
    shared = _tile_bytes(operands, int_attr(attrs, "pipeline", 1), swizzled=False) + _exchange_bytes(kernel, threads)
    return _fitted(Launch(threads, registers, cap, shared), min(registers, cap), attrs, target)


def warp_launch(
    kernel: Kernel, warps: int, accumulators: int, operands: tuple[Traffic, ...], attrs: Attrs, target: Target
) -> Launch:
    _check_no_producer(kernel, operands, attrs)
    root, threads, depth = kernel.root, warps * WARP, int_attr(attrs, "pipeline", 1)
    if any(x.scope not in ("shared", "fragment") for x in operands) or any(
        tile.scope == "fragment" and nest.attach is not root.loops[-4] for tile, nest in kernel.tiles.items()
    ):
        raise ScheduleError("tensorize: an operand is shared, or a fragment at the loop around the tensorized ones")
    _check_plain_matrices(kernel, operands)
    held = digits_of(loops_inside(root, kernel.follower.attach)) if kernel.follower else []
    if len({digit.axis for digit in held if not digit.axis.reduces}) != 2:
        raise ScheduleError("tensorize: the accumulators must be one matrix; attach the epilogue further in")
    (m, n, k), cap = (
        (loop.extent for loop in root.loops[-3:]),
        register_cap(threads, int_attr(attrs, "blocks_per_sm", 1)),
    )
    # Fragments are loaded as they are needed, so about half are held at once.
    registers = _OVERHEAD_REGISTERS + accumulators + (m + n) * k * operands[0].itemsize // (8 * WARP)
    if accumulators + _OVERHEAD_REGISTERS > cap:
        raise Rejection("too many registers", f"{registers} of {cap}")
    teams = sum(loop.reduces and loop.extent > 1 for loop in root.loops if root.is_spread(loop))
    buffers = [(x.stored_bytes * depth, bool(_swizzle(x))) for x in operands if x.scope == "shared"]
    shared = shared_total(buffers + [(threads * accumulators * root.buffer.dtype.itemsize, False)] * teams)
    return _fitted(Launch(threads, registers, cap, shared), min(registers, cap), attrs, target)


def warpgroup_launch(
    kernel: Kernel, consumers: int, accumulators: int, operands: tuple[Traffic, ...], attrs: Attrs, target: Target
) -> Launch:
    _check_tensor_tiles(kernel, operands)
    threads, depth = (consumers + 1) * WARPGROUP_THREADS, int_attr(attrs, "pipeline")
    if depth < 2:
        raise Rejection("a specialized pipeline of one stage")
    resident, registers = int_attr(attrs, "blocks_per_sm", 1), accumulators + _OVERHEAD_REGISTERS
    at_launch, columns = register_cap(threads, resident), kernel.root.loops[-2].extent
    split = split_registers(consumers, resident, any(operand.engine != "tma" for operand in operands))
    # ptxas wants one instruction's accumulators to fit even before registers move between the roles.
    if registers > split.consumer or columns // 2 + _OVERHEAD_REGISTERS > at_launch:
        raise Rejection("too many registers", f"{registers} of {split.consumer}")
    shared = _tile_bytes(operands, depth, swizzled=True) + 2 * shared_footprint(MBARRIER_BYTES * depth, False)
    if kernel.follower and _stores_by_tma(kernel):
        itemsize, results = kernel.follower.buffer.dtype.itemsize, accumulators * WARPGROUP_THREADS
        along_rows = kernel.root.loops[-2].digits[0].axis is kernel.root.definition.spatial_axes[-1]
        if not along_rows or swizzle_bytes(columns * itemsize) is None or results > TMA_MAX_BOX * columns:
            raise Rejection("a result tile that TMA cannot store", f"{columns} columns")
        shared += shared_footprint(consumers * results * itemsize, swizzled=True)
    launch = Launch(threads, registers, split.consumer, shared, stores_by_tma=_stores_by_tma(kernel))
    return _fitted(launch, at_launch, attrs, target)


def _exchange_bytes(kernel: Kernel, threads: int) -> int:
    """The shared memory through which threads combine what shuffles cannot."""
    nbytes = 0
    for member in kernel.members:
        bound = [loop for loop in member.loops if member.kind(loop) in THREADS]
        for position, loop in enumerate(bound):
            if (
                loop.reduces
                and (group := shuffle_group(loop.extent, volume(bound[position + 1 :]), threads)) < loop.extent
            ):
                sizes = (threads // group * buffer.dtype.itemsize for buffer in member.definition.buffers)
                nbytes += sum(shared_footprint(size, swizzled=False) for size in sizes)
    return nbytes


def _stores_by_tma(kernel: Kernel) -> bool:
    return kernel.follower is not None and kernel.follower.attrs.get("engine") == "tma"


def _check_no_producer(kernel: Kernel, operands: tuple[Traffic, ...], attrs: Attrs) -> None:
    if "specialize" in attrs or _stores_by_tma(kernel) or any(x.engine == "tma" for x in operands):
        raise ScheduleError(f"specialize and TMA need {kernel.root.stage.name} to be tensorized with wgmma")


def _check_plain_matrices(kernel: Kernel, operands: tuple[Traffic, ...], axes: int = 3) -> None:
    is_rearranged = any(nest.attrs.keys() & {"packed", "row_gap"} for nest in kernel.tiles.values())
    are_matrices = axes == 3 and all(sum(extent > 1 for extent in x.tile_shape) == 2 for x in operands)
    if not are_matrices or masked_axes(kernel) or is_rearranged:
        raise ScheduleError("tensorize: each tile must be a plain matrix, gathered so that padding is zero")


def _swizzle(operand: Traffic) -> int | None:
    return swizzle_bytes(next(extent for extent in reversed(operand.tile_shape) if extent > 1) * operand.itemsize)


def _check_tensor_tiles(kernel: Kernel, operands: tuple[Traffic, ...]) -> None:
    root = kernel.root
    _, groups, steps, *inner = root.loops
    if "specialize" not in root.loop_attrs.get(steps, {}) or any(x.scope != "shared" for x in operands):
        raise ScheduleError("tensorize: it needs shared operands, in a specialized loop under the warpgroups")
    _check_plain_matrices(kernel, operands, len({digit.axis for digit in digits_of([groups, *inner])}))
    for operand in operands:
        rows, columns = (extent for extent in operand.tile_shape if extent > 1)
        if _swizzle(operand) is None:
            raise Rejection("a tile too narrow to swizzle", f"{columns} elements")
        if operand.engine == "tma" and (rows > TMA_MAX_BOX or operand.tile_shape[-1] == 1):
            raise Rejection("a tile that TMA cannot copy", str(operand.tile_shape))


def _tile_bytes(operands: tuple[Traffic, ...], depth: int, swizzled: bool) -> int:
    return sum(shared_footprint(x.stored_bytes * depth, swizzled) for x in operands if x.scope == "shared")


def _fitted(launch: Launch, allocated_registers: int, attrs: Attrs, target: Target) -> Launch:
    if launch.threads > MAX_THREADS:
        raise Rejection("too many threads", f"{launch.threads:,}")
    if launch.shared_bytes > target.shared_bytes:
        raise Rejection("too much shared memory", f"{launch.shared_bytes:,} of {target.shared_bytes:,} bytes")
    resident = resident_blocks(launch.threads, max(allocated_registers, 1), launch.shared_bytes, target)
    wanted = int_attr(attrs, "blocks_per_sm")
    if resident < max(wanted, 1):
        raise Rejection("too many blocks for one SM", f"{resident} fit")
    return launch._replace(resident=wanted or resident, persistent=bool(wanted))
