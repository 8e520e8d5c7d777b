"""A simulated farm: nothing is compiled, and a time is a formula of the plan."""

import math
import os
import threading
import time
from contextlib import closing
from dataclasses import replace
from functools import partial

import metasched as ms
from metasched.api.request import Request
from metasched.codegen.source import Binary, Source
from metasched.cost_model import XGBoostModel
from metasched.database import Database
from metasched.runners import Equipment, LocalFarm
from metasched.search.budget import Budget
from metasched.search.interfaces import Failure, FailureKind, Pick, Picked, Race, Runner
from metasched.search.progress import Progress
from metasched.search.sampler import Sampler
from metasched.search.searcher import SearchSpace
from metasched.search.strategies import Evolution, RandomSearch
from metasched.search.task import Task
from metasched.search.tuner import Tuner
from metasched.space.mutators import MUTATORS
from tests.support import AMPERE

WORKLOAD = ms.workload("GMM:2")
CARD = replace(AMPERE, device="simulated card", memory_bytes=2**36, selector="0")


def visible_cards():
    """One for each GPU that Ray has given to this process."""
    return [replace(CARD, selector=number) for number in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]


def simulated_us(plan):
    """An optimum that the first-principles estimate knows nothing of."""
    kernel = plan[0]
    fills = kernel.operands[0].fills if kernel.operands else 1
    misses = kernel.launch.threads / 64, kernel.accumulators / 4, kernel.depth / 3, (fills or 1) / 64
    return 10 * (1 + sum(abs(math.log2(miss)) for miss in misses))


class EchoBuilder:
    """The source is the trace."""

    def build(self, workload, target, recipe):
        if isinstance(recipe, Pick):
            trace = recipe.choose(workload, target)
            return Picked(trace, self.build(workload, target, trace)) if trace else Failure(FailureKind.BUILD)
        return Binary(recipe if isinstance(recipe, Source) else Source(target.arch, recipe.to_json(), (), ()), b"")

    def close(self):
        pass


class SimulatedRunner(Runner):
    def __init__(self, workload, target):
        self.workload, self.target = workload, target

    def measure(self, binary, best_us):
        ms.Trace.from_json(binary.source.text).apply(schedule := ms.Schedule(self.workload))
        return simulated_us(schedule.plan(self.target))


class Steady(SimulatedRunner):
    def measure(self, binary, best_us):
        return 100.0


class Lab:
    """Makes runners that report to it. `fault(number of the measurement)` may give a failure."""

    def __init__(self, fault=lambda number: None, race_fault=lambda: None):
        self.fault, self.race_fault = fault, race_fault
        self.measured, self.interrupted = [], threading.Event()

    def __call__(self, workload, target):
        lab, time_of = self, SimulatedRunner(workload, target).measure

        class Reporting(Runner):
            def measure(self, binary, best_us):
                lab.measured.append(binary.source.text)
                return lab.fault(len(lab.measured)) or time_of(binary, best_us)

            def race(self, binaries, best_us, seconds):
                return lab.race_fault() or Race([time_of(binary, best_us) for binary in binaries])

            def interrupt(self):
                lab.interrupted.set()

        return Reporting()


def make_task(workload=WORKLOAD, target=CARD, evolve=False, rules="default", seed=0, vendor_candidates=(), **more):
    sampler = Sampler(ms.sketches(workload, target, rules), target, seed)
    strategy = Evolution(sampler, XGBoostModel(target), MUTATORS) if evolve else RandomSearch(sampler)
    return Task(
        workload, target, lambda: SearchSpace(sampler, strategy, vendor_candidates), Progress(time.monotonic()), **more
    )


def task_elsewhere(workload, target=CARD, strategy="random"):
    """Its candidates are chosen in a process of the farm."""
    space = partial(Request(strategy=strategy, origins=["generated"]).search_space, workload, target)
    return Task(workload, target, space, Progress(time.monotonic()), searches_elsewhere=True)


def run(tasks, trials, runner=SimulatedRunner, db=None, seconds=None, farm=None, builder=EchoBuilder, **more):
    budget = Budget(seconds, trials, more.pop("may_settle", False))
    farm = farm or LocalFarm(tasks[0].target, equipment=Equipment(runner, builder))
    with closing(farm), Database(db) as database:
        Tuner(tasks, farm, database, budget, **more).run()
