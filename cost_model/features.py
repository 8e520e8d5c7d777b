"""Features of a plan. They describe what the hardware will do, not which decisions led there."""

import math

from metasched.cost_model.estimate import Estimate, estimate
from metasched.schedule.plan import KernelPlan, Plan
from metasched.schedule.traffic import Traffic
from metasched.target import WARP, Target

_OPERANDS = 2  # further operands count only in the estimate


def features(plan: Plan, target: Target) -> list[float]:
    """The estimated time in microseconds, then a description of the two slowest kernels."""
    estimates = sorted(((estimate(k, target), k) for k in plan), key=lambda pair: -pair[0].microseconds)
    described = [_of_kernel(kernel, guess, target) for guess, kernel in estimates[:2]]
    runner_up = described[1] if len(described) > 1 else [0.0] * len(described[0])
    return [sum(guess.microseconds for guess, _ in estimates), *described[0], *runner_up]


def _of_kernel(kernel: KernelPlan, guess: Estimate, target: Target) -> list[float]:
    launch = kernel.launch
    turns = math.ceil(kernel.tasks / target.cores)
    waves = kernel.tasks / (target.cores * launch.resident)
    per_point = kernel.tasks / kernel.useful_points
    task_digits = [extent for kind, _, extent, _ in kernel.digits if kind in ("blockIdx.x", "parallel")]
    row: list[float] = [
        *(cycles * per_point for cycles in guess[:-1]),
        kernel.tasks,
        kernel.tasks / (turns * target.cores),
        waves,
        waves / math.ceil(waves),
        task_digits[-1] if task_digits else 1,  # how many tasks in a row share an operand
        kernel.useful_points / kernel.points,
        *launch,
        launch.threads % WARP,
        launch.threads * min(launch.resident, turns),
        launch.register_cap - launch.registers,
        kernel.depth,
        kernel.masked,
        kernel.accumulators,
        kernel.inner_points,
        kernel.inner_points / kernel.accumulators,
        kernel.unrolled,
        kernel.unrolled / kernel.inner_points,
        kernel.lanes,
        kernel.exchanges,
        *(kernel.atom or (0, 0, 0)),
        kernel.store_width,
        kernel.store_sectors,
        sum(operand.stored_bytes for operand in kernel.operands),
        sum(operand.reads / operand.read_width for operand in kernel.operands) / kernel.inner_points,
    ]
    for operand in (*kernel.operands, *[_NO_OPERAND] * _OPERANDS)[:_OPERANDS]:
        row += _of_operand(operand, kernel)
    return row


def _of_operand(operand: Traffic, kernel: KernelPlan) -> list[float]:
    elements = math.prod(operand.tile_shape)
    row_elements = operand.tile_shape[-1] if operand.tile_shape else 1
    return [
        ("", "threads", "async", "tma").index(operand.engine),
        elements,
        row_elements,
        elements / row_elements,
        operand.stored_bytes / (elements * operand.itemsize),
        operand.fills,
        operand.fill_width,
        operand.sharers,
        elements / operand.fill_width / kernel.launch.threads,
        elements * operand.fills * kernel.tasks * operand.itemsize / max(operand.tensor_bytes, 1),
        operand.run,
        operand.reads / kernel.inner_points,
        operand.register_reads,
        operand.read_width,
        operand.wavefronts,
        operand.reads_along_sum,
        operand.fill_wavefronts,
    ]


_NO_OPERAND = Traffic("global", itemsize=1, tensor_bytes=0, reads=0, register_reads=0)
