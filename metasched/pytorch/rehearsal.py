"""Chooses among a search's finalists, and for or against bundles, by timing the runs that they will be part of.

A brief kernel's time alone misleads. In a run it starts while another is finishing, shares the SMs and perhaps a launch
with its neighbours, and finds their results in L2.
"""

import statistics
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch.fx import GraphModule, Node

from metasched.compute.workload import Workload
from metasched.cost_model.estimate import floor_us
from metasched.hardware.target import Target
from metasched.pytorch import trials
from metasched.pytorch.nodes import traced
from metasched.pytorch.plans import Plan
from metasched.pytorch.runs import Run, runs_of
from metasched.runtime.kernel import Kernel
from metasched.runtime.steps import compile_together
from metasched.search.interfaces import is_brief

_LEAST_KERNELS = 6  # fewer would find all their operands in L2
_MOST_SHARE, _LEAST_BRIEF = 1 / 5, 1 / 4  # of a budget, and of a graph's time
_LEAST_PART, _LEAST_GAIN, _ROUNDS = 0.01, 1.003, 3

Choice = Mapping[Kernel, Kernel]  # what takes the place of a search's winner


def share_of_budget(target: Target, workloads: Sequence[Workload], counts: Sequence[int]) -> float:
    """It grows with the part of a graph's time that is in brief kernels. A CPU's kernels do not overlap."""
    floors = [floor_us(workload, target) for workload in workloads]
    times = [floor * count for floor, count in zip(floors, counts)]
    brief = sum(compress(times, map(is_brief, workloads, floors)))
    is_worth_it = target.is_gpu and brief > _LEAST_BRIEF * sum(times) and sum(counts) >= _LEAST_KERNELS
    return _MOST_SHARE * brief / sum(times) if is_worth_it else 0


def rehearsed(
    module: GraphModule, inputs: Sequence[Any], rivals: Mapping[Kernel, Sequence[Kernel]], seconds: float
) -> Choice:
    """One kernel after another, those that take longest first. The inputs stay as they are."""
    end, given = time.monotonic() + seconds, dict(zip(module.graph.find_nodes(op="placeholder"), inputs))
    runs = {call: run for call, run in runs_of(module.graph).items() if not rivals.keys().isdisjoint(run.kernels)}
    uses, chosen = Counter(kernel for run in runs.values() for kernel in run.kernels), dict[Kernel, Kernel]()
    if uses.total() < _LEAST_KERNELS:
        return chosen
    stage = _Stage({run: [_operand(x, given) for x in call.args] for call, run in runs.items()})
    times = {kernel: count * kernel.latency_us for kernel, count in uses.items()}
    least_us = _LEAST_PART * sum(times.values())
    for kernel in sorted(filter(rivals.__contains__, times), key=times.__getitem__, reverse=True):
        if times[kernel] >= least_us and time.monotonic() < end:
            options = [chosen, *(chosen | {kernel: rival} for rival in rivals[kernel])]
            chosen = options[stage.fastest([(each, True) for each in options])]
    if time.monotonic() < end and stage.fastest([(chosen, True), (chosen, False)]):
        for run in runs.values():
            run.has_bundles = False
    return chosen


def _operand(node: Node, given: Mapping[Node, Any]) -> torch.Tensor:
    """Zeros stand for what PyTorch's calls would make."""
    if node in given:
        return given[node]
    like = traced(node)
    made = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
    made.untyped_storage().fill_(0)
    return made


class _Stage:
    """Runs, with their inputs."""

    def __init__(self, inputs: Mapping[Run, Sequence[torch.Tensor]]) -> None:
        self._plans, self._inputs = [run.planned(own) for run, own in inputs.items()], list(inputs.values())
        self._device = next(iter(inputs)).place

    def fastest(self, options: Sequence[tuple[Choice, bool]]) -> int:
        """Each says whether there are bundles. The first stays unless another gains more than the noise."""
        steps = [[plan.rehearsed_steps(*option) for plan in self._plans] for option in options]
        compile_together(step for option in steps for own in option for step in own)
        casts = [list(map(Plan.with_steps, self._plans, option)) for option in steps]
        with trials.selected(self._device):
            times = list(map(statistics.median, zip(*(list(map(self._time, casts)) for _ in range(_ROUNDS)))))
        return times.index(min(times)) if min(times) * _LEAST_GAIN < times[0] else 0

    def _time(self, plans: Sequence[Plan]) -> float:
        spares = list(map(Plan.spare_inputs, plans, self._inputs))

        def launch() -> trials.Results:
            if any(plan(own) is None for plan, own in zip(plans, spares)):
                raise RuntimeError("a launch was refused")
            return ()

        return trials.timed(launch, (), self._device).device_us
