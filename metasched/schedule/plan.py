"""Plans: what a schedule asks of the hardware, found without building its program.

Schedules with equal plans give the same kernels, so a search measures only one of them.
"""

import math
from typing import NamedTuple

from metasched.errors import Rejection, ScheduleError
from metasched.ir.stmt import BINDINGS, BLOCK, PARALLEL, THREAD, UNROLLED, VECTORIZED, VTHREAD, WARPGROUP, int_attr
from metasched.schedule.atoms import ATOMS
from metasched.schedule.launch import Launch, thread_launch, warpgroup_launch
from metasched.schedule.state import Kernel, State
from metasched.schedule.tiles import check_structure, loops_inside, masked_axes, volume
from metasched.schedule.traffic import Digits, Traffic, operand_traffic, store_pattern
from metasched.target import MAX_BLOCKS, WARPGROUP_THREADS, Target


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
    spread = {kind: loop.extent for kind, loop in zip(kinds, root.loops) if kind in BINDINGS or kind == PARALLEL}
    _check_bindings(kernel, kinds, target)
    attrs = {key: value for each in root.loop_attrs.values() for key, value in each.items()}
    depth = int_attr(attrs, "pipeline", 1)
    first_inner = max([len(spread), *(root.loops.index(n.attach) + 1 for n in kernel.tiles.values() if n.attach)])
    digits = Digits.of(kernel, first_inner)
    asynchronous = depth > 1 or "specialize" in attrs
    operands = tuple(
        operand_traffic(kernel, n, digits, len(spread), asynchronous) for n in range(len(definition.operands))
    )
    accumulators = spread.get(VTHREAD, 1)
    if kernel.follower:
        accumulators *= volume(loop for loop in loops_inside(root, kernel.follower.attach) if not loop.reduces)
    atom = tuple(loop.extent for loop in root.loops[-3:]) if "atom" in root.attrs else ()
    if atom:
        accumulators //= WARPGROUP_THREADS
        launch = warpgroup_launch(kernel, spread[WARPGROUP], accumulators, operands, attrs, target)
    elif target.is_gpu:
        launch = thread_launch(kernel, spread[THREAD], accumulators, operands, attrs, target)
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
        allowed = [(BLOCK, WARPGROUP)] if "atom" in root.attrs else [(BLOCK, THREAD), (BLOCK, VTHREAD, THREAD)]
    if spread not in allowed or ("atom" in root.attrs and ATOMS[str(root.attrs["atom"])].arch != target.arch):
        raise ScheduleError(
            f"on {target.name}, {root.stage.name} cannot have the outer loops {list(spread)}"
            + (f" and the atom {root.attrs['atom']}" if "atom" in root.attrs else f"; it takes one of {allowed}")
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
            raise ScheduleError("pipeline: it needs a serial reduce loop, with every shared tile attached to it")


def _unrolled(kernel: Kernel, first_inner: int, virtual_threads: int, limit: int) -> int:
    count = virtual_threads
    for loop in reversed(kernel.root.loops[first_inner:]):
        if kernel.root.kind(loop) not in (UNROLLED, VECTORIZED) and count * loop.extent > max(limit, count):
            break
        count *= loop.extent
    return count
