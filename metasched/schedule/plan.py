"""Plans: what a schedule asks of the hardware, found without building its program.

Schedules with equal plans give the same kernels, so a search measures only one of them.
"""

import math
from typing import NamedTuple

from metasched.errors import Rejection, ScheduleError
from metasched.ir.stmt import (
    BINDINGS,
    BLOCK,
    PARALLEL,
    THREAD,
    UNROLLED,
    VECTORIZED,
    VTHREAD,
    WARPGROUP,
    Attrs,
    int_attr,
)
from metasched.schedule.atoms import ATOMS, TMA_MAX_BOX, swizzle_bytes
from metasched.schedule.resources import (
    MBARRIER_BYTES,
    register_cap,
    resident_blocks,
    shared_footprint,
    split_registers,
)
from metasched.schedule.state import Kernel, State
from metasched.schedule.tiles import check_structure, digits_of, loops_inside, masked_axes, volume
from metasched.schedule.traffic import Digits, Traffic, operand_traffic, store_pattern
from metasched.target import MAX_BLOCKS, MAX_THREADS, WARPGROUP_THREADS, Target

_OVERHEAD_REGISTERS = 24  # addresses, counters and barrier phases


class Launch(NamedTuple):
    """What one block takes of an SM. A CPU has no such limits."""

    threads: int = 1
    registers: int = 0  # an estimate of what each thread would like
    register_cap: int = 0
    shared_bytes: int = 0
    resident: int = 1  # blocks at once on an SM
    persistent: bool = False


class KernelPlan(NamedTuple):
    digits: tuple[tuple[str, int, int, int], ...]  # each one's loop kind, axis, extent and stride
    tasks: int  # iterations of the block loop, or of the parallel loop
    launch: Launch
    depth: int  # of the pipeline
    points: int  # iterations of the root stage's body, padding included
    useful_points: int
    point_cost: int  # the size of that body
    masked: bool
    accumulators: int  # for each thread
    inner_points: int  # iterations of one thread's innermost loops
    unrolled: int  # how many of those are unrolled
    lanes: int
    atom: tuple[int, ...]  # the tensor-core instruction's m, n and k, if there is one
    operands: tuple[Traffic, ...]
    result_bytes: int
    result_cost: int  # the size of the epilogue
    store_width: int
    store_sectors: int


Plan = tuple[KernelPlan, ...]


def plan(state: State, target: Target) -> Plan:
    return tuple(_plan_kernel(kernel, target) for kernel in state.kernels())


def _plan_kernel(kernel: Kernel, target: Target) -> KernelPlan:
    check_structure(kernel)
    root, definition, writer = kernel.root, kernel.root.definition, kernel.follower or kernel.root
    kinds = [root.kind(loop) for loop in root.loops]
    spread = {
        kind: loop.extent for kind, loop in zip(kinds, root.loops) if kind in BINDINGS or kind == PARALLEL
    }
    _check_bindings(kernel, kinds, target)
    attrs = {key: value for each in root.loop_attrs.values() for key, value in each.items()}
    depth = int_attr(attrs, "pipeline", 1)
    first_inner = max(
        [len(spread), *(root.loops.index(n.attach) + 1 for n in kernel.tiles.values() if n.attach)]
    )
    digits = Digits.of(kernel, first_inner)
    asynchronous = depth > 1 or "specialize" in attrs
    operands = tuple(
        operand_traffic(kernel, n, digits, len(spread), asynchronous) for n in range(len(definition.operands))
    )
    accumulators = spread.get(VTHREAD, 1)
    if kernel.follower:
        accumulators *= volume(
            loop for loop in loops_inside(root, kernel.follower.attach) if not loop.reduces
        )
    atom = tuple(loop.extent for loop in root.loops[-3:]) if "atom" in root.attrs else ()
    if atom:
        accumulators //= WARPGROUP_THREADS
        launch = _warpgroup_launch(kernel, spread[WARPGROUP], accumulators, operands, attrs, target)
    elif target.is_gpu:
        launch = _thread_launch(kernel, spread[THREAD], accumulators, operands, attrs, target)
    else:
        launch = Launch()
    tasks = spread.get(BLOCK) or spread.get(PARALLEL, 1)
    if tasks > MAX_BLOCKS:
        raise Rejection("too many blocks", f"{tasks:,}")
    store_width, store_sectors = store_pattern(kernel, digits)
    return KernelPlan(
        digits=tuple(
            (kind, definition.axes.index(axis), extent, stride)
            for kind, loop in zip(kinds, root.loops)
            for axis, extent, stride in loop.digits
            if extent > 1
        ),
        tasks=tasks,
        launch=launch,
        depth=depth,
        points=volume(root.loops),
        useful_points=math.prod([axis.extent for axis in definition.axes]),
        point_cost=1 if definition.factors else definition.nodes,
        masked=bool(masked_axes(kernel)),
        accumulators=accumulators,
        inner_points=volume(digits.innermost),
        unrolled=_unrolled(kernel, first_inner, spread.get(VTHREAD, 1), int_attr(attrs, "unroll_limit")),
        lanes=root.loops[-1].extent if kinds[-1] == VECTORIZED else 1,
        atom=atom,
        operands=operands,
        result_bytes=writer.buffer.nbytes,
        result_cost=writer.definition.nodes if kernel.follower else 0,
        store_width=store_width,
        store_sectors=store_sectors,
    )


def _check_bindings(kernel: Kernel, kinds: list[str], target: Target) -> None:
    root = kernel.root
    spread = tuple(kind for kind in kinds if kind in BINDINGS or kind == PARALLEL)
    allowed: list[tuple[str, ...]] = [(), (PARALLEL,)]
    if target.is_gpu:
        allowed = (
            [(BLOCK, WARPGROUP)] if "atom" in root.attrs else [(BLOCK, THREAD), (BLOCK, VTHREAD, THREAD)]
        )
    if spread not in allowed or ("atom" in root.attrs and ATOMS[str(root.attrs["atom"])].arch != target.arch):
        raise ScheduleError(
            f"on {target.name}, {root.stage.name} cannot have the outer loops {list(spread)}"
            + (
                f" and the atom {root.attrs['atom']}"
                if "atom" in root.attrs
                else f"; it takes one of {allowed}"
            )
        )
    if (root.buffer.scope == "fragment") != ("atom" in root.attrs):
        raise ScheduleError(f"{root.stage.name} must have both a fragment result and tensorize, or neither")
    for loop, attrs in root.loop_attrs.items():
        limits = attrs.get("extent_range")
        if isinstance(limits, tuple) and not limits[0] <= loop.extent <= limits[1]:
            raise Rejection(f"{root.kind(loop)} outside {limits[0]} to {limits[1]}", str(loop.extent))
        if "blocks_per_sm" in attrs and root.kind(loop) != BLOCK:
            raise ScheduleError(f"persist: only the block loop of {root.stage.name} can be persistent")
        hosted = [nest.attach is loop for nest in kernel.tiles.values() if nest.buffer.scope == "shared"]
        if "pipeline" in attrs and (loop in root.kinds or not loop.reduces or not hosted or not all(hosted)):
            raise ScheduleError(
                "pipeline: it needs a serial reduce loop, with every shared tile attached to it"
            )


def _unrolled(kernel: Kernel, first_inner: int, virtual_threads: int, limit: int) -> int:
    count = virtual_threads
    for loop in reversed(kernel.root.loops[first_inner:]):
        if kernel.root.kind(loop) not in (UNROLLED, VECTORIZED) and count * loop.extent > max(limit, count):
            break
        count *= loop.extent
    return count


def _shared_bytes(operands: tuple[Traffic, ...], depth: int, swizzled: bool) -> int:
    return sum(shared_footprint(x.stored_bytes * depth, swizzled) for x in operands if x.scope == "shared")


def _thread_launch(
    kernel: Kernel,
    threads: int,
    accumulators: int,
    operands: tuple[Traffic, ...],
    attrs: Attrs,
    target: Target,
) -> Launch:
    if "specialize" in attrs or any(operand.engine == "tma" for operand in operands):
        raise ScheduleError(f"specialize and TMA need {kernel.root.stage.name} to be tensorized")
    if threads > MAX_THREADS:
        raise Rejection("too many threads", f"{threads:,}")
    cap = register_cap(threads, int_attr(attrs, "blocks_per_sm", 1))
    registers = _OVERHEAD_REGISTERS + accumulators + 4 * math.isqrt(accumulators)
    shared = _shared_bytes(operands, int_attr(attrs, "pipeline", 1), swizzled=False)
    return _fitted(Launch(threads, registers, cap, shared), min(registers, cap), attrs, target)


def _warpgroup_launch(
    kernel: Kernel,
    consumers: int,
    accumulators: int,
    operands: tuple[Traffic, ...],
    attrs: Attrs,
    target: Target,
) -> Launch:
    root = kernel.root
    reduce_loop = root.loops[2]
    if not root.loop_attrs.get(reduce_loop, {}).get("specialize") or any(
        x.scope != "shared" for x in operands
    ):
        raise ScheduleError(
            "tensorize: it needs shared operands, in a specialized loop inside the warpgroup loop"
        )
    tile_axes = {digit.axis for digit in digits_of(root.loops[1:2] + root.loops[3:])}
    if (
        len(tile_axes) != 3
        or masked_axes(kernel)
        or any(n.attrs.keys() & {"packed", "row_gap"} for n in kernel.tiles.values())
    ):
        raise ScheduleError("tensorize: each tile must be a plain matrix, gathered so that padding is zero")
    for operand in operands:
        rows, columns = (extent for extent in operand.tile_shape if extent > 1)
        if swizzle_bytes(columns * operand.itemsize) is None:
            raise Rejection("a tile too narrow to swizzle", f"{columns} elements")
        if operand.engine == "tma" and (rows > TMA_MAX_BOX or operand.tile_shape[-1] == 1):
            raise Rejection("a tile that TMA cannot copy", str(operand.tile_shape))
    threads, depth = (consumers + 1) * WARPGROUP_THREADS, int_attr(attrs, "pipeline")
    if depth < 2:
        raise Rejection("a specialized pipeline of one stage")
    if threads > MAX_THREADS:
        raise Rejection("too many threads", f"{threads:,}")
    resident, registers = int_attr(attrs, "blocks_per_sm", 1), accumulators + _OVERHEAD_REGISTERS + 8
    split = split_registers(consumers, resident, any(operand.engine != "tma" for operand in operands))
    if registers > split.consumer:
        raise Rejection("too many registers", f"{registers} of {split.consumer}")
    shared = _shared_bytes(operands, depth, swizzled=True) + 2 * shared_footprint(
        MBARRIER_BYTES * depth, False
    )
    launch = Launch(threads, registers, split.consumer, shared)
    return _fitted(launch, min(register_cap(threads, resident), 248), attrs, target)


def _fitted(launch: Launch, allocated_registers: int, attrs: Attrs, target: Target) -> Launch:
    if launch.shared_bytes > target.shared_bytes:
        raise Rejection("too much shared memory", f"{launch.shared_bytes:,} of {target.shared_bytes:,} bytes")
    resident = resident_blocks(launch.threads, allocated_registers, launch.shared_bytes, target)
    wanted = int_attr(attrs, "blocks_per_sm")
    if resident < max(wanted, 1):
        raise Rejection("too many blocks for one SM", f"{resident} fit")
    return launch._replace(resident=wanted or resident, persistent=bool(wanted))
