"""Plans: what a schedule asks of the hardware, found without building its program.

Schedules with equal plans give the same kernels, so a search measures only one of them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from metasched.compute.definition import Definition
from metasched.errors import Rejection, ScheduleError
from metasched.hardware.target import MAX_BLOCKS, Target
from metasched.ir.expr import Buffer
from metasched.ir.stmt import (
    BLOCK,
    BLOCKS,
    PARALLEL,
    THREADS,
    UNROLLED,
    VECTORIZED,
    VTHREAD,
    WARPGROUP,
)
from metasched.plan.occupancy import Occupancy, thread_launch, warp_launch
from metasched.plan.traffic import Digits, Traffic, operand_traffic, result_run, row_alignment, store_pattern
from metasched.plan.warpgroups import warpgroup_launch, warpgroup_roles
from metasched.stages.epilogues import Epilogue
from metasched.stages.sharing import shared_loops
from metasched.stages.state import KernelTree, State
from metasched.stages.tiles import check_structure, loops_inside, masked_axes, volume


class KernelPlan(NamedTuple):
    digits: tuple[tuple[str, int, int, int], ...]  # each one's loop kind, axis, extent and stride
    tasks: int  # iterations of the block loop, or of the parallel loop
    launch: Occupancy
    depth: int  # of the pipeline
    points: int  # iterations of the root stage's body, padding included
    useful_points: int
    point_cost: int  # its instructions
    masked: bool
    accumulators: int  # for each thread
    inner_points: int  # iterations of one thread's innermost loops
    unrolled: int  # how many of those are unrolled
    lanes: int
    exchanges: int  # steps in which threads combine their partial results
    atom: tuple[int, ...]  # the m, n and k that tensor cores take at once, if they are used
    operands: tuple[Traffic, ...]
    result_bytes: int
    result_cost: int  # the size of the epilogue
    store_width: int
    store_sectors: int
    atom_name: str = ""
    epilogue_instructions: int = 0
    epilogue_bytes: int = 0  # that it reads from memory
    result_alignment: int = 0  # of its rows, in bytes
    result_run: int = 0  # the bytes of one row that a task writes

    @property
    def nbytes(self) -> int:
        """What it must read from memory and write to it, at the least."""
        return self.result_bytes + self.epilogue_bytes + sum(operand.tensor_bytes for operand in self.operands)


Plan = tuple[KernelPlan, ...]


def plan(state: State, target: Target) -> Plan:
    """It leaves out the calls of libraries, which are measured without any prediction."""
    kernels = state.kernels()
    for offload in (kernel.root.offload for kernel in kernels):
        if offload and not (target.is_gpu and target.capability in offload.capabilities):
            raise ScheduleError(f"offload: this kernel of {offload.block.attrs['library']} cannot run on {target.name}")
    return tuple(_plan_kernel(kernel, target) for kernel in kernels if not kernel.root.offload)


def _plan_kernel(kernel: KernelTree, target: Target) -> KernelPlan:
    check_structure(kernel)
    _check_bindings(kernel, target)
    spread = {kernel.root.kind(loop): loop.extent for loop in kernel.root.loops if kernel.root.is_spread(loop)}
    parts = [_plan_stage(kernel.seen_from(member), spread, target) for member in kernel.members]
    return parts[0] if len(parts) == 1 else _together(kernel, parts, target)


def _together(kernel: KernelTree, parts: list[KernelPlan], target: Target) -> KernelPlan:
    """The plan of stages that share loops: that of the largest, with the work of the others added."""
    largest, outside = max(parts, key=lambda part: part.points), kernel.reads
    operands: dict[Buffer, Traffic] = {}
    for member, part in zip(kernel.members, parts):
        for operand, traffic in zip(member.definition.operands, part.operands):
            # Only the widest read of a tensor counts: the others find it in a register or the cache.
            if operand.buffer in outside and traffic.reads >= operands.get(operand.buffer, traffic).reads:
                operands[operand.buffer] = traffic
    read = {buffer for member in kernel.members for buffer in member.definition.reads}
    kept = sum(
        volume(loop for loop in member.loops[len(shared_loops(kernel, member)) :] if not loop.reduces)
        for member in kernel.members
        if read.intersection(member.definition.buffers)
    )
    if sum(len(member.definition.reads & outside) for member in kernel.members) > len(outside):
        kept = max(kept, largest.unrolled)  # compilers hold on to what is read twice
    accumulators, launch = kept + max(part.accumulators for part in parts), largest.launch
    if target.is_gpu:
        launch = thread_launch(kernel, launch.threads, accumulators, (), target)
    return parts[-1]._replace(
        digits=tuple(digit for part in parts for digit in part.digits),
        launch=launch,
        points=largest.points,
        useful_points=largest.useful_points,
        point_cost=sum(part.points * part.point_cost for part in parts) // largest.points,
        masked=any(part.masked for part in parts),
        accumulators=accumulators,
        inner_points=largest.inner_points,
        unrolled=largest.unrolled,
        lanes=largest.lanes,
        exchanges=sum(part.exchanges for part in parts),
        operands=tuple(operands.values()),
    )


def _plan_stage(kernel: KernelTree, spread: dict[str, int], target: Target) -> KernelPlan:
    root, definition = kernel.root, kernel.root.definition
    kinds, outer = [root.kind(loop) for loop in root.loops], sum(map(root.is_spread, root.loops))
    threads = math.prod([spread.get(binding, 1) for binding in THREADS])
    options = root.options
    first_inner = max([outer, *(root.loops.index(n.attach) + 1 for n in kernel.tiles.values() if n.attach)])
    accumulators, atom = spread.get(VTHREAD, 1), root.atom
    if kernel.epilogues:
        accumulators *= volume(loop for loop in loops_inside(root, kernel.finish) if not loop.reduces)
        accumulators *= len(definition.buffers)
    accumulators //= atom.threads if atom else 1
    roles = None
    if atom and atom.is_warpgroup:  # it rejects many draws, so it comes before the costly look at the operands
        roles = warpgroup_roles(kernel, spread[WARPGROUP], accumulators, target)
    digits = Digits.of(kernel, first_inner)
    asynchronous = options.depth > 1 or options.specialize
    operands = tuple(operand_traffic(kernel, n, digits, outer, asynchronous) for n in range(len(definition.operands)))
    if roles:
        launch = warpgroup_launch(kernel, roles, accumulators, operands, target)
    elif atom:
        launch = warp_launch(kernel, threads, accumulators, operands, target)
    elif target.is_gpu:
        launch = thread_launch(kernel, threads, accumulators, operands, target)
    else:
        launch = Occupancy()
    tasks = math.prod([spread.get(kind, 1) for kind in (*BLOCKS, PARALLEL)])
    if tasks > MAX_BLOCKS:
        raise Rejection("too many blocks", f"{tasks:,}")
    store_width, store_sectors = store_pattern(kernel, digits)
    epilogue, products = _epilogue_cost(definition, kernel.placed), len(definition.products) or 1
    return KernelPlan(
        digits=tuple(
            (kind, definition.axes.index(axis), extent, stride)
            for kind, loop in zip(kinds, root.loops)
            for axis, extent, stride in loop.digits
            if extent > 1
        ),
        tasks=tasks,
        launch=launch,
        depth=options.depth,
        points=volume(root.loops) * products,
        useful_points=math.prod([axis.extent for axis in definition.axes]) * products,
        point_cost=1 if definition.products else 1 + definition.instructions,
        masked=bool(masked_axes(kernel)),
        accumulators=accumulators,
        inner_points=volume(digits.innermost),
        unrolled=_unrolled(kernel, first_inner, spread.get(VTHREAD, 1), options.unroll_limit or 0),
        lanes=root.loops[-1].extent if kinds[-1] == VECTORIZED else 1,
        exchanges=sum(loop.extent.bit_length() - 1 for loop in root.loops[:outer] if loop.reduces),
        atom=tuple(loop.extent for loop in root.tensorized.loops) if root.tensorized else (),
        operands=operands,
        result_bytes=sum([buffer.nbytes for buffer in kernel.results]),
        result_cost=epilogue.nodes,
        store_width=store_width,
        store_sectors=store_sectors,
        atom_name=atom.name if atom else "",
        epilogue_instructions=epilogue.instructions,
        epilogue_bytes=epilogue.nbytes,
        result_alignment=row_alignment(frozenset(kernel.results)),
        result_run=result_run(kernel),
    )


class _EpilogueCost(NamedTuple):
    nodes: int
    instructions: int
    nbytes: int


def _epilogue_cost(root: Definition, epilogues: Sequence[Epilogue]) -> _EpilogueCost:
    """For each of the root's results. What is done once for a row is left out."""
    stages = [
        each.definition for each in epilogues if math.prod([x.extent for x in each.definition.axes]) == root.buffer.size
    ]
    made = {buffer for each in epilogues for buffer in each.definition.buffers}
    read = {x for each in epilogues for x in each.definition.reads if x.scope == "global"} - made
    instructions = sum(stage.instructions + bool(stage.reducer) * len(stage.buffers) for stage in stages)
    return _EpilogueCost(sum(stage.nodes for stage in stages), instructions, sum(x.nbytes for x in read))


def _check_bindings(kernel: KernelTree, target: Target) -> None:
    root = kernel.root
    spread = [root.kind(loop) for loop in root.loops if root.is_spread(loop)]
    if root.atom and target.capability not in root.atom.capabilities:
        raise ScheduleError(f"{target.name} has no {root.atom.name}, which sm_{root.atom.capabilities[0]} has")
    if root.atom and root.atom.is_warpgroup:
        fits, wanted = spread == [BLOCK, WARPGROUP], f"its atom takes {BLOCK}, {WARPGROUP}"
    elif target.is_gpu:
        inner = THREADS[:-1] if root.atom else (VTHREAD, *THREADS)
        in_order = [binding for binding in (*BLOCKS, *inner) if binding in spread]
        fits = bool(spread) and spread == in_order and spread[0] in BLOCKS and spread[-1] in THREADS
        wanted = "bind loops to blocks, perhaps virtual threads, and threads, in this order, with x after y and z"
        if root.atom:
            wanted = "bind loops to blocks, then warps to threadIdx.z or threadIdx.y; the atom takes threadIdx.x"
    else:
        fits, wanted = spread in ([], [PARALLEL]), "it takes at most one parallel loop"
    if not fits:
        raise ScheduleError(f"on {target.name}, {root.stage.name} cannot have the outer loops {spread}; {wanted}")
    if (root.buffer.scope == "fragment") != bool(root.atom):
        raise ScheduleError(f"{root.stage.name} must have both a fragment result and tensorize, or neither")
    if not root.atom and any(tile.scope == "fragment" for tile in kernel.tiles):
        raise ScheduleError(f"{root.stage.name} has a fragment operand, so it needs tensorize")
    for loop, options in root.loop_options.items():
        limits = options.extent_range
        if limits and not limits[0] <= loop.extent <= limits[1]:
            raise Rejection(f"{root.kind(loop)} outside {limits[0]} to {limits[1]}", str(loop.extent))
        if options.blocks_per_sm and (root.kind(loop) != BLOCK or set(spread) & set(BLOCKS[:-1])):
            raise ScheduleError(f"persist: the loop must be the only block loop of {root.stage.name}")
        if options.cluster > 1 and root.kind(loop) != BLOCK:
            raise ScheduleError(f"cluster: the loop must be bound to {BLOCK}")
        hosted = [nest.attach is loop for nest in kernel.tiles.values() if nest.buffer.scope == "shared"]
        if options.pipeline and (loop in root.kinds or not loop.reduces or not hosted or not all(hosted)):
            raise ScheduleError("pipeline: it needs a serial reduce loop, with every shared tile attached to it")


def _unrolled(kernel: KernelTree, first_inner: int, virtual_threads: int, limit: int) -> int:
    count = virtual_threads
    for loop in reversed(kernel.root.loops[first_inner:]):
        if kernel.root.kind(loop) not in (UNROLLED, VECTORIZED) and count * loop.extent > max(limit, count):
            break
        count *= loop.extent
    return count
