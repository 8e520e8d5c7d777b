"""Cycles for a CPU's kernel, on a core that starts two multiply-adds and two loads in each."""

import math
from itertools import takewhile
from typing import NamedTuple

from metasched.hardware.target import Target
from metasched.ir.stmt import SERIAL, UNROLLED, VECTORIZED
from metasched.plan.planner import KernelPlan
from metasched.plan.traffic import Stride, Traffic

_LATENCY = 4.5  # cycles before a sum can be added to again: four on some cores, and five on others
_LINE_BYTES, _L1_BYTES, _L2_BYTES = 64, 32 * 1024, 512 * 1024
# Addresses that are a multiple of a way apart share one set of L1. Each doubling of its load past full slows the loops.
_WAY_BYTES, _CONFLICTS = 4096, 0.4
_L2_BYTES_PER_CYCLE, _MEMORY_BYTES_PER_CYCLE = 48, 18
# Prefetchers keep more bytes in flight for several streams than for one, but cannot follow very many.
_FAR_BYTES, _MOST_STREAMS, _LONE_STREAM, _UNPREFETCHED = 256, 32, 0.6, 3
_ALIASED_BYTES, _ALIASED = 8192, 2  # streams that are a multiple of so many bytes apart take so many times as long
# A task that writes its results in runs so short pays so many cycles for each, and less in longer runs.
_SHORT_RUN_BYTES, _SCATTERED = 256, 1.6
_GATHERED, _TRANSPOSED, _COMBINED = 3, 0.6, 1.3  # for each element


def core_cycles(kernel: KernelPlan, target: Target) -> tuple[list[float], float]:
    """What one task takes of each resource that `Estimate` lists, and all that the busiest core takes."""
    points, tiles = kernel.points / kernel.tasks, [operand for operand in kernel.operands if operand.fills]
    vectors, passes = kernel.unrolled / kernel.lanes, points / kernel.unrolled
    arithmetic = passes * max(vectors * kernel.point_cost / 2, _LATENCY)
    arithmetic += (kernel.points - kernel.useful_points) / kernel.tasks / kernel.lanes * 2 * kernel.masked
    loads = passes * sum(x.register_reads * (1 + _is_unaligned(x)) for x in kernel.operands) / 2
    needed = vectors + 1 + sum(x.register_reads for x in kernel.operands if _stays_in_registers(x))
    arithmetic *= 1.5 if needed > target.vector_registers else 1
    filling = sum(math.prod(x.tile_shape) * x.fills * _packing(x) for x in tiles)
    step = kernel.inner_points / kernel.accumulators  # reduction steps between two visits to an accumulator
    finishing = kernel.results * 0.5 * (1 + kernel.result_cost / 4) if tiles else 0
    finishing += kernel.results * _SCATTERED * _SHORT_RUN_BYTES / max(kernel.result_run, _SHORT_RUN_BYTES)
    finishing += points * _combining(kernel)
    spilled = max(0, math.log2(max(1, sum(tile.stored_bytes for tile in tiles)) / _L2_BYTES))
    in_place = [operand for operand in kernel.operands if operand.scope == "global"]
    conflicts = sum(math.log2(_crowding(operand)) for operand in in_place)
    stalls = arithmetic * (6 / step + 0.05 * spilled + _CONFLICTS * conflicts)
    loads += sum(points * _GATHERED for operand in in_place if _crosses_lanes(operand))
    streaming = sum(map(_streaming, in_place)) + sum(map(_rereading, tiles))
    cycles = math.hypot(max(arithmetic, loads), streaming) + 0.2 * loads + filling + finishing + stalls + 100
    return [arithmetic, loads, filling + streaming, finishing, stalls], cycles * math.ceil(kernel.tasks / target.cores)


def _combining(kernel: KernelPlan) -> float:
    """For each point. Where lanes share a sum, they are added up one by one at its end."""
    if kernel.lanes == 1 or kernel.accumulators >= kernel.unrolled:
        return 0
    _, along, _, _ = kernel.digits[-1]
    return _COMBINED * kernel.lanes / math.prod(extent for _, axis, extent, _ in kernel.digits if axis == along)


def _crosses_lanes(operand: Traffic) -> bool:
    """Whether the elements of a vector lie apart in its tensor."""
    return any(x.kind == VECTORIZED and x.nbytes > operand.itemsize for x in operand.walk[:1])


def _is_unaligned(operand: Traffic) -> bool:
    """Whether it is read in vectors where it lies. Arrays are seldom aligned to those, so each takes two loads."""
    return operand.scope == "global" and any(x.kind == VECTORIZED and x.nbytes for x in operand.walk[:1])


def _stays_in_registers(operand: Traffic) -> bool:
    """Whether the innermost unrolled loop loads it, and one around that uses the same values again."""
    steps = [x.nbytes for x in operand.walk if x.kind == UNROLLED and x.extent > 1]
    return not all(steps) and steps[0] > 0


def _packing(tile: Traffic) -> float:
    return 0.4 + 8 / tile.run + tile.fill_cost / 40 + (_transposing(tile) if _crosses_lanes(tile) else 0)


def _transposing(tile: Traffic) -> float:
    """A run goes down a column of its panel. Rows that are a large power of two apart share few of L1's sets."""
    row_bytes = tile.itemsize * math.prod(x.extent for x in tile.walk if x.kind != SERIAL and x.nbytes)
    return _TRANSPOSED * (2 if tile.run * max(row_bytes & -row_bytes, _LINE_BYTES) > _L1_BYTES else 1)


class _Reads(NamedTuple):
    """The bytes of an operand that a task reads, and how often each level has to supply them."""

    footprint: float
    from_l2: float
    from_memory: float


def _reads(operand: Traffic) -> _Reads:
    """A loop that it does not depend on reads it again, from the cache that holds what the loops inside have read."""
    footprint, from_l2, from_memory = float(operand.itemsize), 1.0, 1.0
    for _, extent, step in operand.walk:
        # So does a loop over merged axes, each time that its index wraps at the tensor's end.
        repeats = max(1, extent * min(step, footprint) / max(1, operand.tensor_bytes)) if step else extent
        if (footprint := footprint * extent / repeats) > _L2_BYTES:
            from_memory *= repeats
        elif footprint > _L1_BYTES:
            from_l2 *= repeats
    return _Reads(min(footprint, operand.tensor_bytes), from_l2, from_memory)


def _streaming(operand: Traffic) -> float:
    footprint, from_l2, from_memory = _reads(operand)
    jumps = [x for x in takewhile(_starts_streams, operand.walk) if x.nbytes > _FAR_BYTES and x.extent > 1]
    streams = math.prod(x.extent for x in jumps)
    slowdown = _UNPREFETCHED if streams > _MOST_STREAMS else 1 + _LONE_STREAM / streams
    slowdown *= _ALIASED if any(x.kind == SERIAL and x.nbytes % _ALIASED_BYTES == 0 for x in jumps) else 1
    return footprint * from_memory * slowdown * (1 / _MEMORY_BYTES_PER_CYCLE + (from_l2 - 1) / _L2_BYTES_PER_CYCLE)


def _rereading(tile: Traffic) -> float:
    """A tile that is too large for L1 comes from L2 for each group of rows that uses it."""
    footprint, from_l2, from_memory = _reads(tile)
    return footprint * (from_l2 * from_memory - 1) / _L2_BYTES_PER_CYCLE


def _crowding(operand: Traffic) -> float:
    """How many times over its rows fill their sets, where a loop comes back to lines that L1 has room for."""
    footprint, rows, apart, worst = operand.itemsize, 1, _WAY_BYTES, 1.0
    for digit in (x for x in operand.walk if x.extent > 1):
        if digit.nbytes > _FAR_BYTES:
            rows, apart = rows * digit.extent, math.gcd(apart, digit.nbytes)
        elif digit.kind == SERIAL and footprint <= _L1_BYTES:
            worst = max(worst, rows * apart / _L1_BYTES)
        footprint *= digit.extent if digit.nbytes else 1
    return worst


def _starts_streams(digit: Stride) -> bool:
    """Until a serial loop goes on to nearby bytes, each that jumps far starts further streams."""
    return digit.kind != SERIAL or not 0 < digit.nbytes <= _FAR_BYTES
