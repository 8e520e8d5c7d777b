"""A rough time for a kernel, from first principles. The learned model corrects it."""

import math
from collections import Counter
from typing import NamedTuple

from metasched.compute.size import as_extent
from metasched.compute.workload import Workload
from metasched.cost_model.cores import core_cycles
from metasched.cost_model.warpgroups import bottleneck, guest_cycles, l2_bytes, reread_bytes, warpgroup_cycles
from metasched.hardware.atoms import ATOMS
from metasched.hardware.target import WARP, Target
from metasched.ir.expr import Buffer
from metasched.ir.stmt import UNROLLED
from metasched.plan.planner import KernelPlan

# Typical of recent hardware. The learned model corrects them, so they need only be the right size.
GPU_CYCLES_PER_US, _CPU_CYCLES_PER_US, _LAUNCH_US = 1750, 3000, 1.5
_SCHEDULERS, _TENSOR_PRODUCTS_PER_CYCLE, _SHARED_BYTES_PER_CYCLE = 4, 2048, 128
_WARP_PRODUCTS_PER_CYCLE = {"mma": 1300, "mma_int8": 2600, "mma_tf32": 600, "mma_3xtf32": 180, "mma_float64": 145}
_WIDENING = 2  # converting an operand to float64 takes so many times as long as loading it
_L2_BYTES_PER_CYCLE, _L2_OUTPUT, _DRAM_BYTES_PER_CYCLE = 40, 32, 13  # for each SM
_MEMORY_LATENCY, _EXCHANGE_LATENCY, _SECTOR_BYTES = 700, 30, 32
_RELAY_LATENCY = 6 * _MEMORY_LATENCY  # a ticket, the slowest earlier block's loads, and two values stored and loaded
_BLOCK_START = 250  # an SM takes new blocks no faster
_PROLOGUE_LATENCY = 600  # loads from L2, an exchange and two barriers
_INDEPENDENT_SUMS, _BANK_CONFLICTS = 32, 0.1
_MOST_DECODING = 28  # nodes of a fragment's element; any more are of its indices, which unrolling folds


class Estimate(NamedTuple):
    """Cycles that one task keeps each resource busy, and the whole kernel's time."""

    arithmetic: float
    loads: float  # from tiles, or from memory where there are none
    filling: float
    finishing: float
    stalls: float
    microseconds: float


def estimate(kernel: KernelPlan, target: Target) -> Estimate:
    if kernel.atom and ATOMS[kernel.atom_name].is_warpgroup:
        return _on_warpgroups(kernel, target)
    return (_on_gpu if target.is_gpu else _on_cpu)(kernel, target)


def floor_us(workload: Workload, target: Target) -> float:
    """Roughly what no kernel can beat: the arithmetic at its peak rate, or the bytes at memory's."""
    arithmetic = workload.flops / peak_flops_per_us(workload, target)
    moving = _least_bytes(workload) / peak_bytes_per_us(target)
    return _LAUNCH_US + max(arithmetic, moving) if target.is_gpu else arithmetic


def _least_bytes(workload: Workload) -> int:
    """A gather or a slice may read only a little of its input, and a scatter into one touches only a little."""
    reads = Counter[Buffer]()
    for stage in workload.stages:
        for operand in stage.operands:
            reads[operand.buffer] += math.prod(as_extent(axis.extent) for axis in stage.axes)
    unread = sum(max(x.size - reads[x], 0) * x.dtype.itemsize for x in workload.inputs)
    has_scatter = any(stage.scatter for stage in workload.stages)
    return workload.nbytes - unread - (2 * sum(x.nbytes for x in workload.updated) if has_scatter else 0)


def peak_flops_per_us(workload: Workload, target: Target) -> float:
    if not target.is_gpu:
        return target.vector_bytes * target.cores * _CPU_CYCLES_PER_US
    itemsize = max((tensor.dtype.itemsize for tensor in workload.inputs[:1]), default=4)
    has_tensor_cores = itemsize < 4 or any("tf32" in mode for mode in workload.math)
    products = _TENSOR_PRODUCTS_PER_CYCLE * 2 / itemsize if has_tensor_cores else _SCHEDULERS * WARP
    return 2 * products * target.cores * GPU_CYCLES_PER_US


def peak_bytes_per_us(gpu: Target) -> float:
    return _DRAM_BYTES_PER_CYCLE * gpu.cores * GPU_CYCLES_PER_US


def _on_warpgroups(kernel: KernelPlan, target: Target) -> Estimate:
    (arithmetic, loads, filling, finishing, stalls), cycles = warpgroup_cycles(kernel, target)
    from_memory = (kernel.nbytes + reread_bytes(kernel, target)) / _DRAM_BYTES_PER_CYCLE
    total = bottleneck(cycles, from_memory / target.cores, l2_bytes(kernel, target) / _L2_OUTPUT / target.cores)
    return Estimate(arithmetic, loads, filling, finishing, stalls, _LAUNCH_US + total / GPU_CYCLES_PER_US)


def _on_gpu(kernel: KernelPlan, target: Target) -> Estimate:
    launch, points = kernel.launch, kernel.points / kernel.tasks
    turns = math.ceil(kernel.tasks / target.cores)  # the tasks of the busiest SM
    together, warps = min(launch.resident, turns), math.ceil(launch.threads / WARP)
    operands = [operand for member in kernel.members for operand in member.operands]
    tiles = [operand for operand in operands if operand.fills]
    copy_instructions = fetched_bytes = 0.0
    for tile in tiles:
        elements = math.prod(tile.tile_shape) * tile.fills
        if tile.scope == "fragment":  # each warp fills its own, mostly from L1, and decodes it on the way
            copy_instructions += elements * warps / WARP * (0.25 + min(tile.fill_cost, _MOST_DECODING) / 10)
            continue
        fetched_bytes += elements * tile.itemsize * max(1, _SECTOR_BYTES / (tile.run * tile.itemsize))
        copy_instructions += elements / tile.fill_width / WARP * (6 + tile.fill_cost / 4)
    filling = fetched_bytes / _L2_BYTES_PER_CYCLE
    steps = max((tile.fills for tile in tiles), default=points / launch.threads / max(8, kernel.unrolled))
    # A tensor-core tile of m × n reads each element of A for n products, and each of B for m.
    loads = sum(points / side * tiles[0].itemsize for side in kernel.atom[:2]) / _SHARED_BYTES_PER_CYCLE
    if kernel.atom_name in _WARP_PRODUCTS_PER_CYCLE:
        loads *= _WIDENING if ATOMS[kernel.atom_name].is_wide else 1
        arithmetic = points / _WARP_PRODUCTS_PER_CYCLE[kernel.atom_name] + copy_instructions / _SCHEDULERS
        for guest in kernel.guests:
            own = guest.points / guest.tasks if guest.atom else 0
            arithmetic += guest_cycles(guest) + own / _WARP_PRODUCTS_PER_CYCLE[kernel.atom_name]
            loads += sum(own / side * tiles[0].itemsize for side in guest.atom[:2]) / _SHARED_BYTES_PER_CYCLE
        finishing = kernel.accumulators * warps * (3 + kernel.exchanges + kernel.result_cost / _SCHEDULERS)
        # A pipeline hides the latency of shared tiles. That of fragments is shared by the steps that are unrolled.
        turns_unrolled = math.prod(extent for kind, _, extent, _ in kernel.digits if kind == UNROLLED)
        is_streamed = any(tile.scope == "fragment" for tile in tiles)
        ahead = math.sqrt(turns_unrolled) if is_streamed else 1 + 4 * (kernel.depth - 1)
        stalls = steps * (_MEMORY_LATENCY / ahead + 60) / together
        busy = bottleneck(arithmetic, loads, filling) * max(1, launch.registers / launch.register_cap) ** 4
        cycles = busy * (1 + _SCHEDULERS / (warps * together)) + finishing / together + stalls
    else:
        passes = points / launch.threads / kernel.inner_points * warps
        reads = [passes * operand.reads / operand.read_width for operand in kernel.operands]
        loads = sum(count * operand.wavefronts for count, operand in zip(reads, kernel.operands))
        loads += sum(math.prod(x.tile_shape) * x.fills / WARP * (x.fill_wavefronts - 1) for x in tiles)
        overhead = 3 / max(kernel.unrolled, kernel.accumulators) + 2 * kernel.masked
        overhead += _BANK_CONFLICTS * any(operand.reads_along_sum for operand in kernel.operands)
        instructions = passes * kernel.inner_points * (kernel.point_cost + overhead) + sum(reads) + copy_instructions
        instructions += passes * sum(x.reads for x in tiles if x.itemsize < 4)  # each is widened
        arithmetic = instructions / _SCHEDULERS * max(1, launch.registers / launch.register_cap) ** 4
        finishing = kernel.accumulators / kernel.store_width * warps * kernel.store_sectors
        stalls = steps * (_MEMORY_LATENCY / (1 + 4 * (kernel.depth - 1)) + 60) / together
        stalls += (kernel.exchanges * _EXCHANGE_LATENCY + kernel.relays * _RELAY_LATENCY) / together
        arithmetic += kernel.exchanges * warps
        # Schedulers idle unless they have several warps, or many independent sums, to choose from.
        idling = 2 * min(1, _INDEPENDENT_SUMS / kernel.accumulators) / (warps * together)
        cycles = bottleneck(arithmetic, loads, filling) * (1 + idling) + finishing + stalls
        cycles *= max(1, _SCHEDULERS / (warps * together))
    for prologue in (estimate(each, target) for each in kernel.prologues):  # whose operands L1 or L2 has
        busy, waiting = prologue.arithmetic + prologue.loads, _PROLOGUE_LATENCY / together
        arithmetic, stalls, cycles = arithmetic + busy, stalls + waiting, cycles + busy + waiting
    compulsory = (kernel.result_bytes + sum(x.tensor_bytes for x in operands)) / _DRAM_BYTES_PER_CYCLE
    total = math.hypot(max(cycles, _BLOCK_START) * turns, compulsory / target.cores)
    return Estimate(arithmetic, loads, filling, finishing, stalls, _LAUNCH_US + total / GPU_CYCLES_PER_US)


def _on_cpu(kernel: KernelPlan, target: Target) -> Estimate:
    (arithmetic, loads, filling, finishing, stalls), cycles = core_cycles(kernel, target)
    return Estimate(arithmetic, loads, filling, finishing, stalls, _LAUNCH_US + cycles / _CPU_CYCLES_PER_US)
