"""Features of a plan. They describe what the hardware will do, not which decisions led there."""

import math

from metasched.cost_model.estimate import GPU_CYCLES_PER_US, Estimate, estimate
from metasched.cost_model.warpgroups import l2_bytes, reread_bytes
from metasched.hardware.target import WARP, Target
from metasched.plan.planner import KernelPlan, Plan
from metasched.plan.traffic import Traffic

_OPERANDS = 2  # that are described one by one; the others count only in sums


def features(plan: Plan, target: Target) -> list[float]:
    """The estimated time in microseconds, then a description of the two slowest kernels."""
    estimates = sorted(((estimate(k, target), k) for k in plan), key=lambda pair: -pair[0].microseconds)
    described = [_of_kernel(kernel, guess, target) for guess, kernel in estimates[:2]]
    runner_up = described[1] if len(described) > 1 else [0.0] * len(described[0])
    return [sum(guess.microseconds for guess, _ in estimates), *described[0], *runner_up]


def kernel_features(kernel: KernelPlan, target: Target) -> list[float]:
    """What the model sees of one kernel, with its estimated time first. After a change, train the prior again."""
    guess = estimate(kernel, target)
    row = [guess.microseconds, *_of_kernel(kernel, guess, target), *_pressures(kernel, guess, target)]
    row += _of_stages(kernel, guess, target)
    for operand in _operands(kernel):
        widths = operand.run, operand.fill_width, operand.read_width, (operand.tile_shape or (0,))[-1], 1
        row += [elements * operand.itemsize for elements in widths]
        row += operand.fill_cost, operand.alignment, operand.tensor_bytes / kernel.nbytes, operand.scope == "fragment"
    return row


def _pressures(kernel: KernelPlan, guess: Estimate, target: Target) -> list[float]:
    """How hard it drives each part of the machine, mostly for each cycle of its estimated time."""
    launch, cycles = kernel.launch, guess.microseconds * GPU_CYCLES_PER_US
    turns, share = math.ceil(kernel.tasks / target.cores), kernel.tasks / target.cores
    together, operands = min(launch.resident, turns), [x for member in kernel.members for x in member.operands]
    points = sum(member.points for member in kernel.members) / kernel.tasks
    steps = sum(max((operand.fills for operand in member.operands), default=0) for member in kernel.members)
    fetched = sum(operand.stored_bytes * operand.fills / operand.sharers for operand in operands)
    in_flight = sum(operand.stored_bytes * operand.depth for operand in operands)
    return [
        *(busy * turns / cycles for busy in (*guess[:-1], fetched, steps, points, points / launch.threads / together)),
        *(each / target.cores / cycles for each in (kernel.nbytes, kernel.result_bytes, kernel.useful_points)),
        fetched * share / cycles,
        fetched * kernel.tasks / kernel.nbytes,
        reread_bytes(kernel, target) / kernel.nbytes if kernel.atom else 0,
        l2_bytes(kernel, target) / target.cores / cycles if kernel.atom else 0,
        kernel.is_swapped,
        kernel.nbytes,
        in_flight * together,
        in_flight * min(share, launch.resident),
        steps,
        steps / kernel.depth,
        turns,
        together,
        share,
        points / launch.threads,
        kernel.point_cost,
        kernel.result_cost,
        kernel.epilogue_instructions,
        kernel.epilogue_bytes / kernel.result_bytes,
        kernel.result_alignment,
        kernel.result_run,
    ]


def _of_stages(kernel: KernelPlan, guess: Estimate, target: Target) -> list[float]:
    """The work of all members and their epilogues on each kind of unit, for each cycle, and what ties them together."""
    members, turns = kernel.members, math.ceil(kernel.tasks / target.cores)
    work = (
        sum(x.points / x.tasks for x in members if x.atom),
        sum(x.points / x.tasks * x.point_cost for x in members if not x.atom),
        sum(x.results * x.epilogue_instructions for x in members),
        sum(x.results * x.special_functions for x in members),
        sum(x.results * x.row_reductions for x in members),
    )
    return [
        *(each * turns / (guess.microseconds * GPU_CYCLES_PER_US) for each in work),
        len(members),
        kernel.stored_share,
        sum(member.row_reductions for member in members),
        sum(guest.accumulators for guest in kernel.guests),
        min((guest.atom[1] for guest in kernel.guests if guest.atom), default=0),
        min((guest.depth for guest in kernel.guests), default=0),
        kernel.lag,
        kernel.ping_pong,
        kernel.step_share,
        kernel.imbalance,
    ]


def _operands(kernel: KernelPlan) -> tuple[Traffic, ...]:
    """Where there are guests, those that are fetched most."""
    operands = [operand for member in kernel.members for operand in member.operands]
    if kernel.guests:
        operands.sort(key=lambda operand: -operand.stored_bytes * operand.fills)
    return (*operands, *[_NO_OPERAND] * _OPERANDS)[:_OPERANDS]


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
    for operand in _operands(kernel):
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
