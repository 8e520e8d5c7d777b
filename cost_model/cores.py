"""Cycles for a CPU's kernel: two multiply-adds and two loads a cycle, and four before a sum can be added to again."""

import math
from itertools import takewhile

from metasched.hardware.target import Target
from metasched.ir.stmt import SERIAL, VECTORIZED
from metasched.plan.planner import KernelPlan
from metasched.plan.traffic import Stride, Traffic

_LINE_BYTES, _L1_BYTES, _L2_BYTES = 64, 32 * 1024, 512 * 1024
_L2_BYTES_PER_CYCLE, _MEMORY_BYTES_PER_CYCLE = 48, 18
# Prefetchers keep more bytes in flight for several streams than for one, but cannot follow very many.
_FAR_BYTES, _MOST_STREAMS, _LONE_STREAM, _UNPREFETCHED = 256, 32, 0.6, 3
_GATHERED, _TRANSPOSED = 3, 1.2  # for each element


def core_cycles(kernel: KernelPlan, target: Target) -> tuple[list[float], float]:
    """What one task takes of each resource that `Estimate` lists, and all that the busiest core takes."""
    points, tiles = kernel.points / kernel.tasks, [operand for operand in kernel.operands if operand.fills]
    vectors, passes = kernel.unrolled / kernel.lanes, points / kernel.unrolled
    arithmetic = passes * max(vectors * kernel.point_cost / 2, 4)
    arithmetic += (kernel.points - kernel.useful_points) / kernel.tasks / kernel.lanes * 2 * kernel.masked
    loads = passes * sum(operand.register_reads for operand in kernel.operands) / 2
    needed = vectors + 1 + min((operand.register_reads for operand in kernel.operands), default=0)
    arithmetic *= 1.5 if needed > target.vector_registers else 1
    filling = sum(math.prod(x.tile_shape) * x.fills * _packing(x) for x in tiles)
    step = kernel.inner_points / kernel.accumulators  # reduction steps between two visits to an accumulator
    finishing = kernel.accumulators * 0.5 * (1 + kernel.result_cost / 4) if tiles else 0
    spilled = max(0, math.log2(max(1, sum(tile.stored_bytes for tile in tiles)) / _L2_BYTES))
    stalls = arithmetic * (6 / step + 0.05 * spilled)
    in_place = [operand for operand in kernel.operands if operand.scope == "global"]
    loads += sum(points * _GATHERED for operand in in_place if _crosses_lanes(operand))
    streaming = sum(_streaming(operand) for operand in in_place)
    cycles = math.hypot(max(arithmetic, loads), streaming) + 0.2 * loads + filling + finishing + stalls + 100
    return [arithmetic, loads, filling + streaming, finishing, stalls], cycles * math.ceil(kernel.tasks / target.cores)


def _crosses_lanes(operand: Traffic) -> bool:
    """Whether the elements of a vector lie apart in its tensor."""
    return any(x.kind == VECTORIZED and x.nbytes > operand.itemsize for x in operand.walk[:1])


def _packing(tile: Traffic) -> float:
    return 0.4 + 8 / tile.run + tile.fill_cost / 40 + (_transposing(tile) if _crosses_lanes(tile) else 0)


def _transposing(tile: Traffic) -> float:
    """A run goes down a column of its panel. Rows that are a large power of two apart share few of L1's sets."""
    row_bytes = tile.itemsize * math.prod(x.extent for x in tile.walk if x.kind != SERIAL and x.nbytes)
    return _TRANSPOSED * (2 if tile.run * max(row_bytes & -row_bytes, _LINE_BYTES) > _L1_BYTES else 1)


def _streaming(operand: Traffic) -> float:
    """A loop that it does not depend on reads it again, from the cache that holds what the loops inside have read."""
    footprint, from_l2, from_memory = operand.itemsize, 1, 1
    for _, extent, step in operand.walk:
        if step:
            footprint *= extent
        elif footprint > _L2_BYTES:
            from_memory *= extent
        elif footprint > _L1_BYTES:
            from_l2 *= extent
    streams = math.prod(x.extent for x in takewhile(_starts_streams, operand.walk) if x.nbytes > _FAR_BYTES)
    slowdown = _UNPREFETCHED if streams > _MOST_STREAMS else 1 + _LONE_STREAM / streams
    nbytes = min(footprint, operand.tensor_bytes) * from_memory * slowdown
    return nbytes * (1 / _MEMORY_BYTES_PER_CYCLE + (from_l2 - 1) / _L2_BYTES_PER_CYCLE)


def _starts_streams(digit: Stride) -> bool:
    """Until a serial loop goes on to nearby bytes, each that jumps far starts further streams."""
    return digit.kind != SERIAL or not 0 < digit.nbytes <= _FAR_BYTES
