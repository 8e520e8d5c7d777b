"""Cycles for a kernel whose producer warpgroup feeds wgmma. Most constants are fitted to times on an H100."""

import math

from metasched.hardware.atoms import ATOMS
from metasched.hardware.target import WARPGROUP_THREADS, Target
from metasched.ir.stmt import BLOCK
from metasched.plan.planner import KernelPlan
from metasched.plan.traffic import Traffic

_PRODUCT_BYTES_PER_CYCLE, _SHARED_BYTES_PER_CYCLE, _L2_BYTES_PER_CYCLE = 4096, 256, 72
_HANDSHAKE, _REFILL_LATENCY, _START = 50, 1250, 1000
_LINE_BYTES, _SHORT_ROW_COST, _MULTICAST_GAIN = 128, 0.7, 0.33
_GATHER_INSTRUCTION, _PROMOTION, _RUN_LATENCY = 2, 1.5, 100
# For each accumulator of a thread, and each warpgroup of its team.
_DIRECT_STORE, _STAGED_STORE, _TMA_STORE, _NARROW_PANELS, _INSTRUCTION, _DIRECT_READ = 39, 20, 2, 20, 4, 32
_ALONG_ROWS = 1.5  # in place of _INSTRUCTION where rows are reduced: much of that work is done once for a row
_STAGED_PART, _HOLD_UP = 160, 0.4
_DRAIN = 150  # at each step of a guest, for the waits that empty the tensor cores
_MOVES = 2  # for each result of a guest: to clear or to load it, and to hand it on
_SPECIAL_FUNCTION = 8  # cycles of its unit, for a warp
_BESIDE_LAGGING = 0.5  # the share of its products that a warpgroup still waits for
_L2_BYTES, _REREAD_SHARE, _SM_GROUPS = 21e6, 0.6, 6


def bottleneck(*cycles: float) -> float:
    """A little more than the largest: resources that are nearly as busy get in its way."""
    return float(sum(each**4 for each in cycles) ** 0.25)


def warpgroup_cycles(kernel: KernelPlan, target: Target) -> tuple[list[float], float]:
    """What one task takes of each resource that `Estimate` lists, and all that the busiest SM takes."""
    launch, turns = kernel.launch, math.ceil(kernel.tasks / target.cores)
    together, team = min(launch.resident, turns), (launch.threads // WARPGROUP_THREADS - 1) // launch.teams
    members = [_of_member(member, team, together) for member in kernel.members]
    arithmetic, loads, filling, stalls = map(math.fsum, zip(*members))
    stalls = max(each[-1] for each in members) if kernel.lag else stalls  # its rings then wait side by side
    # A warpgroup waits for its guests' products, and then works on their results while another multiplies.
    if between := sum(guest_cycles(x) + _DRAIN * max(tile.fills for tile in x.operands) for x in kernel.guests):
        in_sequence = arithmetic * (_BESIDE_LAGGING if kernel.lag else 1) + between
        arithmetic = bottleneck(
            arithmetic, between, in_sequence / (team * together) ** (0.55 if kernel.ping_pong else 0.5)
        )
    finishing = kernel.accumulators * team * _finish(kernel) + _STAGED_PART * launch.staged_parts
    multiplying = bottleneck(arithmetic, loads, filling, stalls)
    # With another team or block on the SM, only the last epilogue is not under other products.
    scattered = 0 if launch.staged_parts else min(kernel.stored_share, 1)  # such stores hold up the loads as well
    hideable = finishing * (1 - _HOLD_UP * scattered)
    hidden = min(hideable, multiplying) * (turns - 1) * (launch.teams * together > 1)
    crowding = 1.05 if launch.resident > together else 1  # blocks may double up while other SMs are free
    total = _START + ((multiplying + finishing) * turns - hidden) * crowding * kernel.imbalance
    return [arithmetic, loads, filling, finishing, stalls], total


def _of_member(member: KernelPlan, team: int, together: int) -> tuple[float, float, float, float]:
    """The cycles of its arithmetic, its loads, its fills and its stalls."""
    tiles, points = [tile for tile in member.operands if tile.fills], member.points / member.tasks
    steps, product_bytes = max((tile.fills for tile in tiles), default=0), points * member.operands[0].itemsize
    arithmetic, read = steps * _HANDSHAKE / (team * together), product_bytes
    if member.atom:
        rows, columns, _ = member.atom
        is_held = any(operand.scope == "held" for operand in member.operands)
        arithmetic = product_bytes / _PRODUCT_BYTES_PER_CYCLE + arithmetic
        read = product_bytes * (1 / rows + (not is_held) / columns)
        # A warpgroup waits for each run and adds it up, unless another fills the gap.
        if ATOMS[member.atom_name].is_coarse:
            promoting = steps * member.accumulators * (_PROMOTION + 2 * _RUN_LATENCY / columns)
            arithmetic = bottleneck(arithmetic, (arithmetic + promoting * team) / (team * together))
    loads = (read + sum(tile.fills * tile.stored_bytes for tile in tiles)) / _SHARED_BYTES_PER_CYCLE
    filling = sum(tile.fills * _fill(tile, together) for tile in tiles)
    if any(tile.scope == "shared" and not tile.fills for tile in member.operands):  # it steps through another's ring
        return arithmetic, loads, filling, steps * _REFILL_LATENCY / min((x.depth for x in tiles), default=1) / together
    # A slot is free only once the step after it has begun, so the others must hide the latency.
    depth = min((tile.depth for tile in tiles if tile.fills == steps), default=1)
    return arithmetic, loads, filling, (steps * _REFILL_LATENCY + arithmetic) / (depth - 0.7) / together


def guest_cycles(guest: KernelPlan) -> float:
    """That an SM's threads take for its epilogues."""
    special = guest.special_functions * _SPECIAL_FUNCTION
    others: float = guest.epilogue_instructions + _MOVES
    if guest.row_reductions:  # then the functions are mostly exponentials, which take few other instructions
        others = bottleneck(special, others - special + guest.special_functions)
    return guest.results * others / WARPGROUP_THREADS


def reread_bytes(kernel: KernelPlan, target: Target) -> float:
    """What later waves of blocks fetch from memory again, which the order of the tiles decides."""
    waves, again = max(1, kernel.tasks / target.cores), 0.0
    for count, tile in zip(_distinct_tiles(kernel, target), kernel.operands):
        fetched = count * tile.stored_bytes * tile.fills * waves / tile.lookups  # neighbours pick the same matrix
        again += max(0, fetched - tile.tensor_bytes) * min(1, tile.tensor_bytes / _L2_BYTES)
    return _REREAD_SHARE * again


def l2_bytes(kernel: KernelPlan, target: Target) -> float:
    """What L2 must hand out. Requests for one tile are merged on the way, among the SMs that lie close together."""
    waves, pairs = max(1, kernel.tasks / target.cores), zip(_distinct_tiles(kernel, target), kernel.operands)
    copies = ((min(kernel.tasks / tile.sharers, count * waves * _SM_GROUPS), tile) for count, tile in pairs)
    return sum(count * tile.stored_bytes * tile.fills for count, tile in copies)


def _distinct_tiles(kernel: KernelPlan, target: Target) -> list[float]:
    """Of each operand, among the blocks of one wave."""
    room, distinct = float(min(target.cores, kernel.tasks)), [1.0] * len(kernel.operands)
    for _, axis, extent, _ in (digit for digit in reversed(kernel.digits) if digit[0] == BLOCK):
        room /= (taken := min(extent, room))
        distinct = [count * (taken if axis in tile.axes else 1) for count, tile in zip(distinct, kernel.operands)]
    return distinct


def _fill(tile: Traffic, together: int) -> float:
    cycles: float = tile.stored_bytes / tile.sharers**_MULTICAST_GAIN / _L2_BYTES_PER_CYCLE
    cycles *= 1 + _SHORT_ROW_COST * (_LINE_BYTES / (tile.swizzle or _LINE_BYTES) - 1)
    if tile.engine != "tma":
        copies = math.prod(tile.tile_shape) / (tile.fill_width if tile.engine == "async" else 1) / WARPGROUP_THREADS
        cycles += copies * _GATHER_INSTRUCTION * (6 + tile.fill_cost / 4) / together
    return cycles


def _finish(kernel: KernelPlan) -> float:
    launch = kernel.launch
    storing = _TMA_STORE if launch.stores_by_tma else _STAGED_STORE if launch.staged_parts else _DIRECT_STORE
    if launch.stores_by_tma and not kernel.is_swapped and kernel.atom[1] // launch.staged_parts % 32:
        storing += _NARROW_PANELS
    reading = 0 if launch.prefetches else _DIRECT_READ * kernel.epilogue_bytes / kernel.result_bytes
    computing = (_ALONG_ROWS if kernel.row_reductions else _INSTRUCTION) * kernel.epilogue_instructions
    return (storing + reading) * kernel.stored_share + computing
