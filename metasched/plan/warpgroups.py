"""Whether a kernel of producer and consumer warpgroups fits a GPU, and what its blocks take of it."""

from metasched.errors import Rejection, ScheduleError
from metasched.hardware.atoms import STAGING, WGMMA, keeps_to_panels, swizzle_bytes
from metasched.hardware.resources import MBARRIER_BYTES, register_cap, shared_footprint, split_registers
from metasched.hardware.target import MAX_CLUSTER, WARPGROUP_THREADS, Target
from metasched.hardware.tma import Box, residual, tma_source
from metasched.plan.occupancy import (
    OVERHEAD_REGISTERS,
    Occupancy,
    check_plain_matrices,
    fitted,
    operand_swizzle,
    tile_bytes,
)
from metasched.plan.traffic import Traffic
from metasched.stages.epilogues import most_live_tiles
from metasched.stages.state import KernelTree, Nest
from metasched.stages.tiles import digits_of, padded_axes


def warpgroup_roles(kernel: KernelTree, team_size: int, accumulators: int, target: Target) -> Occupancy:
    """The threads and the registers of a block, with no shared memory yet."""
    options = kernel.root.options
    root, resident = kernel.root, options.resident
    cluster, teams = options.cluster, options.teams
    if teams > 1 and not 0 < options.blocks_per_sm * target.cores * (teams - 1) < root.loops[0].extent:
        raise Rejection("a team with no tile to take")
    if cluster > MAX_CLUSTER:
        raise Rejection("too many blocks for one cluster", f"{cluster} of {MAX_CLUSTER}")
    assert root.tensorized
    held = accumulators // len(root.definition.buffers) * most_live_tiles(root.definition, kernel.placed)
    consumers, registers, columns = team_size * teams, held + OVERHEAD_REGISTERS, root.tensorized.n.extent
    registers += columns // 2 if root.tensorized.atom.is_coarse else 0  # for the sums of one run
    threads = (consumers + 1) * WARPGROUP_THREADS
    split = split_registers(consumers, resident, any(x.transfer.engine != "tma" for x in kernel.tiles.values()))
    # ptxas wants one instruction's accumulators to fit even before registers move between the roles.
    if registers > split.consumer or columns // 2 + OVERHEAD_REGISTERS > register_cap(threads, resident):
        raise Rejection("too many registers", f"{registers} of {split.consumer}")
    return Occupancy(threads, registers, split.consumer, cluster=cluster, teams=teams)


def warpgroup_launch(
    kernel: KernelTree, roles: Occupancy, accumulators: int, operands: tuple[Traffic, ...], target: Target
) -> Occupancy:
    options = kernel.root.options
    _check_operands(kernel, operands)
    if (depth := options.pipeline) < 2:
        raise Rejection("a specialized pipeline of one stage")
    if roles.cluster > 1 and all(operand.sharers == 1 for operand in operands):
        raise Rejection("a cluster that shares no tile")
    barriers = 2 * _barrier_bytes(depth) + _barrier_bytes(roles.teams) * (roles.teams > 1)
    launch = roles._replace(shared_bytes=tile_bytes(operands, depth, swizzled=True) + barriers)
    results = accumulators // len(kernel.root.definition.buffers) * WARPGROUP_THREADS
    for nest in kernel.epilogues:
        if nest.transfer.engine in STAGING and nest.buffer in kernel.results:
            launch = _with_staging(launch, kernel, nest, results)
    return fitted(launch, register_cap(roles.threads, options.resident), options, target)


def _barrier_bytes(count: int) -> int:
    return shared_footprint(MBARRIER_BYTES * count, swizzled=False)


def _with_staging(launch: Occupancy, kernel: KernelTree, epilogue: Nest, results: int) -> Occupancy:
    """Adds the room for each consumer's `results`, on their way to memory."""
    root, consumers = kernel.root, launch.threads // WARPGROUP_THREADS - 1
    assert root.tensorized
    _, m, n, _ = root.tensorized
    own, itemsize = kernel.placed[kernel.epilogues.index(epilogue)], epilogue.buffer.dtype.itemsize
    parts, by_tma = epilogue.transfer.parts, epilogue.transfer.engine == "tma"
    if n.extent % (parts * WGMMA.min_n) or not (width := swizzle_bytes(n.extent // parts * itemsize)):
        raise Rejection("a result tile that cannot be staged", f"{n.extent} columns in {parts} parts")
    if by_tma:
        box = Box.of_store(own.targets[0], root.definition)
        is_box = box.has_tiles(m.digits[0].axis, n.digits[0].axis, width // itemsize)
        if not is_box or not box.unbounded.isdisjoint(padded_axes(root)):
            raise Rejection("a result tile that TMA cannot store", f"{n.extent} columns")
    is_held = any(epilogue.buffer in nest.definition.reads for nest in kernel.epilogues)  # then it is stored from there
    prefetches = by_tma and parts == 1 and not is_held and residual(own.targets[0], own.values[0]) is not None
    room = shared_footprint(consumers * results // parts * itemsize, swizzled=True)
    total = launch.shared_bytes + room + _barrier_bytes(consumers) * prefetches
    return launch._replace(shared_bytes=total, stores_by_tma=by_tma, staged_parts=parts, prefetches=prefetches)


def _check_operands(kernel: KernelTree, operands: tuple[Traffic, ...]) -> None:
    root = kernel.root
    assert root.tensorized
    (_, m, n, k), (_, groups, steps, *inner) = root.tensorized, root.loops
    if not root.options_of(steps).specialize or any(x.scope != "shared" for x in operands):
        raise ScheduleError("tensorize: it needs shared operands, in a specialized loop under the warpgroups")
    check_plain_matrices(kernel, operands, len({digit.axis for digit in digits_of([groups, *inner])}))
    padded = padded_axes(root)
    for read, forms, operand in zip(root.definition.operands, root.definition.operand_forms, operands):
        assert forms is not None  # or it could have no tile
        copy, width = kernel.tiles[read.buffer].definition, operand_swizzle(operand)
        rows, columns = (dim for dim, extent in enumerate(operand.tile_shape) if extent > 1)
        if width is None:
            raise Rejection("a tile too narrow to swizzle", f"{operand.tile_shape[columns]} elements")
        if operand.itemsize != 2 and read.indices[columns] is not k.digits[0].axis:
            raise ScheduleError(
                "tensorize: wgmma transposes only halves, so k must be the last dimension of other tiles"
            )
        for loop in (loop for loop in (m, n) if loop.digits[0].axis in forms[columns].terms):
            if not keeps_to_panels(loop.extent, operand.tile_shape[columns], operand.itemsize):
                raise Rejection("a wgmma across the panels of its tile", f"{loop.extent} columns")
        if operand.engine == "tma":
            source = tma_source(copy)
            overrun = {axis for axis, index in zip(copy.axes, read.indices) if index in padded}
            if overrun & source.unbounded or not source.has_tiles(
                copy.axes[rows], copy.axes[columns], width // operand.itemsize
            ):
                raise Rejection("a tile that TMA cannot copy", str(operand.tile_shape))
