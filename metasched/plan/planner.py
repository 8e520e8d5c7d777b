"""Plans: what a schedule asks of the hardware, found without building its program.

Schedules with equal plans give the same kernels, so a search measures only one of them.
"""

import math
from functools import lru_cache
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
from metasched.plan.balance import imbalance, ordering_masks, step_counts
from metasched.plan.buffers import held_registers, tile_elements
from metasched.plan.forwarding import forwardings
from metasched.plan.occupancy import Occupancy, thread_launch, warp_launch
from metasched.plan.prologues import check_work, launch_with, reader_of
from metasched.plan.traffic import (
    Digits,
    MemberTraffic,
    Traffic,
    operand_traffic,
    result_run,
    row_alignment,
    store_pattern,
    with_walk,
)
from metasched.plan.warpgroups import warpgroup_launch, warpgroup_roles
from metasched.stages.effects import is_contended
from metasched.stages.epilogues import placed_on
from metasched.stages.masks import Masks, skipping_masks
from metasched.stages.sharing import holding_depth
from metasched.stages.state import SPREAD, Loop, Nest, State
from metasched.stages.steps import Step
from metasched.stages.structure import check_structure
from metasched.stages.tiles import masked_axes, volume
from metasched.stages.tree import KernelTree, kernels_of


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
    is_swapped: bool = False  # the atom's rows are the result's columns
    epilogue_instructions: int = 0
    epilogue_bytes: int = 0  # that it reads from memory
    result_alignment: int = 0  # of its rows, in bytes
    result_run: int = 0  # the bytes of one row that a task writes
    guests: tuple["KernelPlan", ...] = ()  # the other members of a kernel on tensor cores
    results: int = 0  # that the epilogues of one task work on
    special_functions: int = 0  # that they take for each, such as exponentials
    row_reductions: int = 0  # among them
    stored_share: float = 1  # the elements that they store for each
    lag: bool = False
    ping_pong: bool = False
    step_share: float = 1  # of its steps, those that masks leave. The other figures count only those
    imbalance: float = 1  # what the busiest block has, over as many average tasks
    relays: bool = False  # each task waits for values from earlier ones
    prologues: tuple["KernelPlan", ...] = ()  # which each task runs first

    @property
    def members(self) -> tuple["KernelPlan", ...]:
        return self, *self.guests

    @property
    def nbytes(self) -> int:
        """What it must read from memory and write to it, at the least."""
        read = (x.epilogue_bytes + sum(operand.tensor_bytes for operand in x.operands) for x in self.members)
        return self.result_bytes + sum(read)


Plan = tuple[KernelPlan, ...]


def plan(state: State, target: Target) -> Plan:
    """It leaves out the calls of libraries, which are measured without any prediction."""
    kernels = kernels_of(state)
    for offload in (kernel.root.offload for kernel in kernels):
        if offload and not (target.is_gpu and target.capability in offload.capabilities):
            raise ScheduleError(f"offload: this kernel of {offload.block.attrs['library']} cannot run on {target.name}")
    for root in (kernel.root for kernel in kernels if kernel.root.update and is_contended(kernel.root)):
        is_exact = not root.buffer.dtype.is_float
        if not target.is_gpu or not (is_exact or (root.update == "sum" and "atomic" in state.workload.math)):
            raise ScheduleError(
                f"scatter: threads of {root.stage.name} may meet at an element, which needs a GPU,"
                ' and integers or a sum with math="atomic"'
            )
    plans = dict[Nest, KernelPlan]()
    for number, kernel in enumerate(kernels):
        try:
            plans |= {} if kernel.root.offload else {kernel.root: _plan_kernel(kernel, target)}
        except Rejection as rejection:
            rejection.kernel = number
            raise
    for kernel in (each for each in kernels if each.root.options.prologue):
        own, host = plans.pop(kernel.root), plans.get((reader := reader_of(kernel, kernels, state.workload)).root)
        assert host
        check_work(kernel, reader, host.tasks)
        launch = launch_with(host.launch, reader, own.launch, kernel, target)
        plans[reader.root] = host._replace(launch=launch, prologues=(*host.prologues, own))
    for each in forwardings(kernels, state.workload):
        del plans[each.mover]
    return tuple(plans.values())


def _plan_kernel(kernel: KernelTree, target: Target) -> KernelPlan:
    root, members, steps = kernel.root, kernel.members, check_structure(kernel)
    for tree in members:
        _check_bindings(tree, root, target)
    spread = {kind: loop.extent for loop, kind in root.kinds.items() if kind in SPREAD}
    if root.atom:
        return _on_tensor_cores(kernel, steps, spread, target)
    plans, masks = [], skipping_masks(kernel, steps) if kernel.guests or root.options.skip_masked else {}
    for tree in members:
        member, launch = _member(tree), Occupancy()
        if target.is_gpu:
            launch = thread_launch(kernel, _threads(spread), _accumulators(tree, spread), member.operands, target)
        else:
            member = member._replace(operands=tuple(with_walk(x, tree.root, n) for n, x in enumerate(member.operands)))
        plans.append(_without_masked_steps(_plan_member(member, spread, launch), tree, masks))
    return _together(kernel, plans, target) if kernel.guests else plans[0]


def _on_tensor_cores(kernel: KernelTree, steps: list[Step], spread: dict[str, int], target: Target) -> KernelPlan:
    assert kernel.root.atom
    held, options = held_registers(kernel, steps, kernel.root.atom.threads), kernel.root.options
    # This rejects many draws, so it comes before the costly look at the operands.
    roles = warpgroup_roles(kernel, spread[WARPGROUP], held, target) if WARPGROUP in spread else None
    members = list(map(_member, kernel.members))
    if roles:
        launch = warpgroup_launch(kernel, roles, members, target)
    else:
        launch = warp_launch(kernel, _threads(spread), held, members, target)
    plans = {each.tree.root: _plan_member(each, spread, launch, kernel.root.atom.threads) for each in members}
    if not (kernel.guests or options.skip_masked):
        return plans[kernel.root]
    masks, blocks = skipping_masks(kernel, steps), options.blocks_per_sm * target.cores
    plans = {each.root: _without_masked_steps(plans[each.root], each, masks) for each in kernel.members}
    own, unequal = plans.pop(kernel.root), ordering_masks(masks)
    return own._replace(
        guests=tuple(plans.values()),
        lag=options.lag,
        ping_pong=options.ping_pong and spread[WARPGROUP] > 1,
        imbalance=imbalance(unequal, blocks, launch.cluster, options.longest_first) if unequal and blocks else 1,
    )


def _without_masked_steps(whole: KernelPlan, member: KernelTree, masks: Masks) -> KernelPlan:
    loops = [level.loop for level in member.levels if level.loop in masks]
    share = math.prod(float(step_counts(tuple(masks[loop].values())).mean()) / loop.extent for loop in loops)
    if share == 1:
        return whole
    return whole._replace(
        points=math.ceil(whole.points * share),
        useful_points=math.ceil(whole.useful_points * share),
        results=math.ceil(whole.results * share) if member.inherited else whole.results,
        operands=tuple(x._replace(fills=max(x.fills * share, 1)) if x.fills > 1 else x for x in whole.operands),
        step_share=share,
    )


def _together(kernel: KernelTree, parts: list[KernelPlan], target: Target) -> KernelPlan:
    """The plan of stages that share loops: that of the largest, with the work of the others added."""
    largest, outside, members = max(parts, key=lambda part: part.points), kernel.reads, kernel.members
    operands: dict[Buffer, Traffic] = {}
    for member, part in zip(members, parts):
        for operand, traffic in zip(member.root.definition.operands, part.operands):
            # Only the widest read of a tensor counts: the others find it in a register or the cache.
            is_fetched = operand.buffer in outside or traffic.fills
            if is_fetched and traffic.reads >= operands.get(operand.buffer, traffic).reads:
                operands[operand.buffer] = traffic
    read = {buffer for member in members for buffer in member.root.definition.reads}
    kept = sum(
        volume(x.own for x in member.levels[holding_depth(kernel, member) :] if x.own and not x.own.reduces)
        for member in members
        if read.intersection(member.root.definition.buffers)
    )
    if sum(len(member.root.definition.reads & outside) for member in members) > len(outside):
        kept = max(kept, largest.unrolled)  # compilers hold on to what is read twice
    accumulators, launch = kept + max(part.accumulators for part in parts), largest.launch
    if target.is_gpu:
        launch = thread_launch(kernel, launch.threads, accumulators, list(operands.values()), target)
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


def _threads(spread: dict[str, int]) -> int:
    return math.prod([spread.get(binding, 1) for binding in THREADS])


def _member(tree: KernelTree) -> MemberTraffic:
    root, spread = tree.root, sum(map(SPREAD.__contains__, tree.root.kinds.values()))
    first_inner = max([spread, *(root.loops.index(tile.attach) + 1 for tile in tree.tiles.values() if tile.attach)])
    digits = Digits.of(tree, first_inner)
    operands = [operand_traffic(tree, position, digits, spread) for position in range(len(root.definition.operands))]
    return MemberTraffic(tree, tuple(operands), digits, first_inner)


def _accumulators(member: KernelTree, spread: dict[str, int]) -> int:
    waiting = tile_elements(member) * len(member.root.definition.buffers) if member.epilogues else 1
    return spread.get(VTHREAD, 1) * waiting


def _plan_member(member: MemberTraffic, spread: dict[str, int], launch: Occupancy, sharers: int = 1) -> KernelPlan:
    """So many `sharers` hold each fragment."""
    (kernel, operands, digits, first_inner), root = member, member.tree.root
    definition, atom, kinds = root.definition, root.atom, [root.kind(loop) for loop in root.loops]
    tasks = math.prod([spread.get(kind, 1) for kind in (*BLOCKS, PARALLEL)])
    if tasks > MAX_BLOCKS:
        raise Rejection("too many blocks", f"{tasks:,}")
    store_width, store_sectors = store_pattern(kernel, digits)
    following, products = tuple([nest.definition for nest in kernel.epilogues]), len(definition.products) or 1
    epilogue = _epilogue_cost(definition, following, kernel.held)
    stored = [buffer for stage in following for buffer in stage.buffers if buffer in kernel.results]
    positions = {axis: position for position, axis in enumerate(definition.axes)}
    return KernelPlan(
        digits=tuple(
            (kind, positions.get(axis, -1), extent, stride)
            for kind, loop in zip(kinds, root.loops)
            for axis, extent, stride in loop.digits
            if extent > 1
        ),
        tasks=tasks,
        launch=launch,
        depth=max([operand.depth for operand in operands], default=1),
        points=volume(root.loops) * products,
        useful_points=math.prod([axis.extent for axis in definition.axes]) * products,
        point_cost=1 if definition.products else 1 + definition.instructions,
        masked=bool(masked_axes(kernel)),
        accumulators=_accumulators(kernel, spread) // sharers,
        inner_points=volume(digits.innermost),
        unrolled=_unrolled(kernel, first_inner, spread.get(VTHREAD, 1), root.options.unroll_limit or 0),
        lanes=root.loops[-1].extent if kinds[-1] == VECTORIZED else 1,
        exchanges=sum(loop.extent.bit_length() - 1 for loop in root.loops if loop.reduces and root.is_spread(loop)),
        atom=tuple(loop.extent for loop in root.tensorized.loops) if root.tensorized else (),
        operands=operands,
        result_bytes=sum([buffer.nbytes for buffer in kernel.results]),
        result_cost=epilogue.nodes,
        store_width=store_width,
        store_sectors=store_sectors,
        atom_name=atom.name if atom else "",
        is_swapped=root.is_swapped,
        epilogue_instructions=epilogue.instructions,
        epilogue_bytes=epilogue.nbytes,
        result_alignment=row_alignment(frozenset(kernel.results)),
        result_run=result_run(kernel),
        results=volume(loop for loop in root.loops if not loop.reduces) // tasks,
        special_functions=epilogue.special_functions,
        row_reductions=sum([bool(stage.reducer) for stage in following]),
        stored_share=sum([buffer.size for buffer in stored]) / root.buffer.size if following else 1,
        relays=bool(root.running) and root.options.relay,
    )


class _EpilogueCost(NamedTuple):
    nodes: int
    instructions: int
    special_functions: int
    nbytes: int


@lru_cache(maxsize=1024)
def _epilogue_cost(root: Definition, following: tuple[Definition, ...], held: frozenset[Buffer]) -> _EpilogueCost:
    """For each of the root's results. What is done once for a row is left out."""
    epilogues, size = placed_on(root, following), root.buffer.size
    stages = [each.definition for each in epilogues if math.prod([x.extent for x in each.definition.axes]) >= size]
    made = held.union(*(each.definition.buffers for each in epilogues))
    read = {x for each in epilogues for x in each.definition.reads if x.scope == "global"} - made
    instructions = sum(stage.instructions + bool(stage.reducer) * len(stage.buffers) for stage in stages)
    nodes, special = sum(stage.nodes for stage in stages), sum(stage.special_functions for stage in stages)
    return _EpilogueCost(nodes, instructions, special, sum(x.nbytes for x in read))


def _check_bindings(kernel: KernelTree, outermost: Nest, target: Target) -> None:
    root, atom = kernel.root, kernel.root.atom or outermost.atom
    spread = [kind for owner, loop, _ in kernel.levels if (kind := owner.kind(loop)) in SPREAD]
    if root.atom and target.capability not in root.atom.capabilities:
        raise ScheduleError(f"{target.name} has no {root.atom.name}, which sm_{root.atom.capabilities[0]} has")
    if atom and atom.is_warpgroup:
        fits, wanted = spread == [BLOCK, WARPGROUP], f"its atom takes {BLOCK}, {WARPGROUP}"
    elif target.is_gpu:
        inner = THREADS[:-1] if atom else (VTHREAD, *THREADS)
        in_order = [binding for binding in (*BLOCKS, *inner) if binding in spread]
        fits = bool(spread) and spread == in_order and spread[0] in BLOCKS and spread[-1] in THREADS
        wanted = "bind loops to blocks, perhaps virtual threads, and threads, in this order, with x after y and z"
        if atom:
            wanted = "bind loops to blocks, then warps to threadIdx.z or threadIdx.y; the atom takes threadIdx.x"
    else:
        fits, wanted = spread in ([], [PARALLEL]), "it takes at most one parallel loop"
    if not fits:
        raise ScheduleError(f"on {target.name}, {root.stage.name} cannot have the outer loops {spread}; {wanted}")
    if (root.buffer.scope == "fragment") != bool(atom):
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
        if options.pipeline and (loop in root.kinds or not _has_shared_tiles(kernel, loop)):
            raise ScheduleError("pipeline: it needs a serial loop, with shared tiles attached to it")


def _has_shared_tiles(kernel: KernelTree, loop: Loop) -> bool:
    tiles = ((member, tile) for member in kernel.members for tile in member.tiles.values())
    return any(tile.buffer.scope == "shared" and member.level_of(tile.attach).loop is loop for member, tile in tiles)


def _unrolled(kernel: KernelTree, first_inner: int, virtual_threads: int, limit: int) -> int:
    count = virtual_threads
    for loop in reversed(kernel.root.loops[first_inner:]):
        if kernel.root.kind(loop) not in (UNROLLED, VECTORIZED) and count * loop.extent > max(limit, count):
            break
        count *= loop.extent
    return count
