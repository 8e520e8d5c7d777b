"""Whether a kernel of producer and consumer warpgroups fits a GPU, and what its blocks take of it."""

from collections.abc import Mapping, Sequence

from metasched.errors import Rejection, ScheduleError
from metasched.hardware.atoms import STAGING, keeps_to_panels, swizzle_bytes
from metasched.hardware.resources import part_width, register_cap, shared_layout, split_registers
from metasched.hardware.target import MAX_CLUSTER, WARPGROUP_THREADS, Target
from metasched.hardware.tma import Box, residual, tma_source
from metasched.ir.expr import Expr, variables
from metasched.ir.extent import at_most, is_fixed
from metasched.plan.buffers import Staging, posts_of_rows, rings, shared_table, tile_elements
from metasched.plan.occupancy import OVERHEAD_REGISTERS, Occupancy, check_plain_matrices, fitted
from metasched.plan.traffic import MemberTraffic, Traffic
from metasched.stages.state import Loop, Nest, Tensorized
from metasched.stages.tiles import digits_of, padded_axes
from metasched.stages.tree import KernelTree

_LEAST_SHARED_DEPTH = 3


def warpgroup_roles(kernel: KernelTree, team_size: int, held: int, target: Target) -> Occupancy:
    """The threads and the registers of a block, with no shared memory yet. Fragments take `held` of each thread's."""
    root, options, members = kernel.root, kernel.root.options, kernel.members
    cluster, teams, resident = options.cluster, options.teams, options.resident
    if teams > 1 and not 0 < options.blocks_per_sm * target.cores * (teams - 1) < root.loops[0].extent:
        raise Rejection("a team with no tile to take")
    if cluster > MAX_CLUSTER:
        raise Rejection("too many blocks for one cluster", f"{cluster} of {MAX_CLUSTER}")
    products = [member.root.tensorized for member in members if member.root.tensorized]
    if any(x.root.is_swapped for x in members) and (kernel.guests or products[0].atom.is_coarse):
        raise ScheduleError("tensorize: wgmma can swap its operands only in a kernel's one product, and not of float8")
    consumers, columns = team_size * teams, max(product.n.extent for product in products)
    registers = held + OVERHEAD_REGISTERS
    registers += max(product.n.extent // 2 if product.atom.is_coarse else 0 for product in products)  # a run's sums
    threads = (consumers + 1) * WARPGROUP_THREADS
    gathers = any(tile.transfer.engine != "tma" for member in members for tile in member.tiles.values())
    split = split_registers(consumers, resident, gathers, len(rings(kernel)) > 1)
    # ptxas wants one instruction's accumulators to fit even before registers move between the roles.
    if registers > split.consumer or columns // 2 + OVERHEAD_REGISTERS > register_cap(threads, resident):
        raise Rejection("too many registers", f"{registers} of {split.consumer}")
    return Occupancy(threads, registers, split.consumer, cluster=cluster, teams=teams)


def warpgroup_launch(
    kernel: KernelTree, roles: Occupancy, members: Sequence[MemberTraffic], target: Target
) -> Occupancy:
    options, operands = kernel.root.options, [operand for member in members for operand in member.operands]
    depths, consumers = rings(kernel), roles.threads // WARPGROUP_THREADS - 1
    for member in members:
        _check_operands(member.tree, member.operands)
        _check_lag_and_turns(member.tree, depths, consumers)
    if any(depth < 2 and (loop.extent > 1 or not kernel.guests) for loop, depth in depths.items()):
        raise Rejection("a specialized pipeline of one stage")
    if roles.cluster > 1 and all(operand.sharers == 1 for operand in operands):
        raise Rejection("a cluster that shares no tile")
    has_several_rings = len(depths) > 1 and not _are_nested(kernel)
    if roles.teams > 1 and (has_several_rings or options.skip_masked or posts_of_rows(kernel, consumers)):
        raise Rejection("teams in a kernel with several rings, that skips steps, or whose warpgroups share rows")
    stored = ((tree, x) for tree in kernel.members for x in tree.epilogues if x.buffer in kernel.results)
    staged = [_staging(tree, epilogue) for tree, epilogue in stored if epilogue.transfer.engine in STAGING]
    launch = roles._replace(shared_bytes=shared_layout(shared_table(kernel, operands, consumers, staged))[1])
    if staged:
        _, parts, by_tma, prefetches = staged[-1]
        launch = launch._replace(stores_by_tma=by_tma, staged_parts=parts, prefetches=prefetches)
    return fitted(launch, register_cap(roles.threads, options.resident), options, target)


def _are_nested(kernel: KernelTree) -> bool:
    """Whether one product has all rings, with no loop between them."""
    depths = sorted(kernel.depth(tile.attach) for tile in kernel.tiles.values())
    return not kernel.guests and depths[-1] - depths[0] <= 1


def _check_lag_and_turns(member: KernelTree, depths: Mapping[Loop, int], consumers: int) -> None:
    """For either, its guests' tiles all have rings of their own, or all lie in its ring."""
    for loop, options in member.root.loop_options.items():
        if not (options.lag or options.ping_pong):
            continue
        guests = [guest for guest in member.guests if guest.root.shared_loop is loop]
        is_shared = any(tile.attach is x.levels[x.inherited - 1].own for x in guests for tile in x.tiles.values())
        inside = [level.loop for x in guests for level in x.levels[x.inherited :] if level.loop in depths]
        are_alike = guests and all(guest.root.atom for guest in guests) and not (is_shared and inside)
        if not are_alike or any(tile.attach is not loop for tile in member.tiles.values()):
            raise ScheduleError(
                "lag: the loop needs its stage's tiles, and products as guests with all or no tiles in it"
            )
        if is_shared and options.lag and depths.get(loop, 0) < _LEAST_SHARED_DEPTH:
            raise Rejection("a ring with no slot to fill while two steps use theirs")
        if inside and not is_fixed(inside[-1].extent):
            raise Rejection("a lag or turns after a guest with a dynamic number of steps")
        # One consumer would keep the turn while it waits for a slot that the others free only in theirs.
        fits = all(at_most(x.extent, depths[x]) for x in inside)
        if options.ping_pong and consumers > 1 and not fits:
            raise Rejection("a turn of more steps than its ring holds")


def _staging(kernel: KernelTree, epilogue: Nest) -> Staging:
    root = kernel.root
    if not root.tensorized or kernel.inherited:
        raise ScheduleError(f"copy_with: {epilogue.stage.name} belongs to a guest, so its threads must store it")
    _, m, n, _ = root.tensorized
    own, itemsize = kernel.placed[kernel.epilogues.index(epilogue)], epilogue.buffer.dtype.itemsize
    parts, by_tma = epilogue.transfer.parts, epilogue.transfer.engine == "tma"
    rows, columns = (loop.digits[0].axis for loop in ((n, m) if root.is_swapped else (m, n)))
    height, at_once = tile_elements(kernel) // n.extent, part_width(n.extent, parts, itemsize, root.is_swapped)
    if not at_once or not (width := swizzle_bytes((height if root.is_swapped else at_once) * itemsize)):
        raise Rejection("a result tile that cannot be staged", f"{n.extent} columns in {parts} parts")
    if by_tma:
        box = Box.of_store(own.targets[0], root.definition)
        is_box = box.has_tiles(rows, columns, width // itemsize)
        if not is_box or not box.unbounded.isdisjoint(padded_axes(root)):
            raise Rejection("a result tile that TMA cannot store", f"{n.extent} columns")
    is_held = any(epilogue.buffer in nest.definition.reads for nest in kernel.epilogues)  # then it is stored from there
    has_residual = not is_held and residual(own.targets[0], own.values[0], kernel.held) is not None
    return Staging(height * at_once * itemsize, parts, by_tma, by_tma and parts == 1 and has_residual)


def _check_operands(kernel: KernelTree, operands: tuple[Traffic, ...]) -> None:
    root, padded = kernel.root, padded_axes(kernel.root)
    are_filled = all(
        x.buffer.scope == "shared" and kernel.level_of(x.attach).options.specialize for x in kernel.tiles.values()
    )
    if not are_filled or (root.tensorized and any(x.scope == "global" for x in operands)):
        raise ScheduleError("tensorize: it needs shared operands, in a specialized loop under the warpgroups")
    if root.tensorized:
        # The loops of a sum that lie around the tiles may go along further axes.
        around = kernel.levels[: max(kernel.depth(tile.attach) for tile in kernel.tiles.values())]
        moving = set(root.loops[1:]) - {level.own for level in around if level.loop.reduces}
        check_plain_matrices(kernel, operands, len({digit.axis for digit in digits_of(moving)}))
    for read, operand in zip(root.definition.operands, operands):
        if operand.scope != "shared":
            continue
        copy, width = kernel.tiles[read.buffer].definition, operand.swizzle
        sides = [dim for dim, extent in enumerate(operand.tile_shape) if extent > 1]
        if width is None or len(sides) != 2:
            raise Rejection("a tile too narrow to swizzle", str(operand.tile_shape))
        rows, columns = sides
        if root.tensorized:
            _check_transposed(root.tensorized, read.indices[columns], operand.tile_shape[columns], operand.itemsize)
            is_shifted = [len(variables(index)) > 1 for index in read.indices]
            if is_shifted[columns] or (is_shifted[rows] and read.indices[columns] is not root.tensorized.axes[-1]):
                raise ScheduleError("tensorize: a window can slide only down the rows of a tile that runs along k")
        if operand.engine == "tma":
            source = tma_source(copy)
            overrun = {axis for axis, index in zip(copy.axes, read.indices) if index in padded}
            if overrun & source.unbounded or not source.has_tiles(
                copy.axes[rows], copy.axes[columns], width // operand.itemsize
            ):
                raise Rejection("a tile that TMA cannot copy", str(operand.tile_shape))


def _check_transposed(product: Tensorized, along_row: Expr, row: int, itemsize: int) -> None:
    if itemsize != 2 and along_row is not product.axes[-1]:
        raise ScheduleError("tensorize: wgmma transposes only halves, so k must be the last dimension of other tiles")
    for loop in product.m, product.n:
        if loop.digits[0].axis in variables(along_row) and not keeps_to_panels(loop.extent, row, itemsize):
            raise Rejection("a wgmma across the panels of its tile", f"{loop.extent} columns")
