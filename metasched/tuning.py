"""`tune` and `load`: the entry points that wire the space, the model, the runners and the search together."""

import math
import numbers
import os
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

from metasched.codegen.compilers import c_compiler, compile_source, has_openmp, nvrtc
from metasched.compute.workload import Workload, check_workload
from metasched.cost_model import XGBoostModel
from metasched.database import DEFAULT_PATH, GENERATED, Database, Winner
from metasched.errors import ArgumentError, DatabaseError, DefinitionError, TuningWarning, unknown
from metasched.ir.trees import allocations
from metasched.runners import LocalBuilder, LocalRunner
from metasched.runtime.kernel import Kernel
from metasched.schedule.schedule import Schedule
from metasched.schedule.sketch import Sketch
from metasched.search.interfaces import CostModel, Mutator, Race, Runner, Strategy
from metasched.search.sampler import Sampler
from metasched.search.strategies import Evolution, RandomSearch
from metasched.search.tuner import Budget, Progress, Tuner
from metasched.space import sketches
from metasched.space.generator import Rules
from metasched.space.handwritten import Space, sketches_of
from metasched.space.mutators import MUTATORS
from metasched.target import Target, local_cpu, resolve_target

DEFAULT_SECONDS = 20.0
ORIGINS = (GENERATED, "cutlass", "cublas")
STRATEGIES = ("evolution", "random")
DatabasePath = str | os.PathLike[str] | None


class Request(NamedTuple):
    """The arguments of `tune`, other than the workload."""

    target: str | Target = "auto"
    seconds: float | None = None
    trials: int | None = None
    db: DatabasePath = DEFAULT_PATH
    seed: int = 0
    ray: str | None = None
    origins: Sequence[str] = ORIGINS
    strategy: str = "evolution"
    rules: Rules = "default"
    space: Space | None = None
    mutators: Sequence[Mutator] = MUTATORS
    cost_model: CostModel | None = None
    runner: Callable[[Workload, Target], Runner] = LocalRunner

    def budget(self) -> Budget:
        """Also checks the other arguments."""
        seconds, trials = self.seconds, self.trials
        if seconds is not None and not (isinstance(seconds, numbers.Real) and 0 < seconds < math.inf):
            raise ArgumentError(f"seconds must be a positive number, not {seconds!r}")
        if trials is not None and not (isinstance(trials, numbers.Integral) and trials >= 0):
            raise ArgumentError(f"trials must be an integer of at least 0, not {trials!r}")
        if not isinstance(self.seed, numbers.Integral):
            raise ArgumentError(f"seed must be an integer, not {self.seed!r}")
        if self.strategy not in STRATEGIES:
            raise ArgumentError(unknown("strategy", self.strategy, STRATEGIES))
        origins = list(self.origins) if isinstance(self.origins, list | tuple | set) else [self.origins]
        for origin in origins:
            if origin not in ORIGINS:
                raise ArgumentError(unknown("origin", origin, ORIGINS))
        if GENERATED not in origins:
            raise ArgumentError(f"this version has no library candidates, so origins must include {GENERATED!r}")
        if self.ray is not None:
            raise ArgumentError("this version tunes only on the local machine; leave ray unset")
        self._check_parts()
        return Budget(DEFAULT_SECONDS if seconds is None and trials is None else seconds, trials)

    def _check_parts(self) -> None:
        if self.space is not None and self.rules != "default":
            raise ArgumentError("give rules or a space, not both; a space may list the sketches of ms.sketches")
        if not (isinstance(self.mutators, list | tuple) and self.mutators and all(map(callable, self.mutators))):
            raise ArgumentError(f"mutators must be a list of one or more functions, not {self.mutators!r:.80}")
        model = self.cost_model
        if model is not None and (isinstance(model, type) or not isinstance(model, CostModel)):
            raise ArgumentError(f"cost_model must be an object with the methods update and predict, not {model!r:.80}")
        if not callable(self.runner):
            raise ArgumentError("runner must be a class or a function that makes one from the workload and the target")

    def make_strategy(self, sampler: Sampler) -> Strategy:
        if self.strategy == "random":
            return RandomSearch(sampler)
        model = XGBoostModel(sampler.target, int(self.seed)) if self.cost_model is None else self.cost_model
        return Evolution(sampler, model, self.mutators)

    def make_runner(self, workload: Workload, target: Target) -> Runner:
        if not isinstance(runner := self.runner(workload, target), Runner):
            raise ArgumentError(f"{runner!r:.80} is not a runner; derive it from ms.extend.Runner, and define measure")
        return runner


class Result(NamedTuple):
    kernel: Kernel
    progress: Progress
    race: Race | None


def tune(
    workload: Workload,
    target: str | Target = "auto",
    seconds: float | None = None,
    trials: int | None = None,
    db: DatabasePath = DEFAULT_PATH,
    seed: int = 0,
    ray: str | None = None,
    origins: Sequence[str] = ORIGINS,
    *,
    strategy: str = "evolution",
    rules: Rules = "default",
    space: Space | None = None,
    mutators: Sequence[Mutator] = MUTATORS,
    cost_model: CostModel | None = None,
    runner: Callable[[Workload, Target], Runner] = LocalRunner,
) -> Kernel:
    """Searches for the fastest correct kernel, and stores it in `db` with every measurement.

    The first of `seconds` (this run's) and `trials` (in all, with those in `db`) to run out ends the search.
    With neither, it takes 20 seconds. `space` replaces the sketches that `rules` would make with your own.
    """
    parts = strategy, rules, space, mutators, cost_model, runner
    return search(workload, Request(target, seconds, trials, db, seed, ray, origins, *parts)).kernel


def load(workload: Workload, target: str | Target = "auto", db: DatabasePath = DEFAULT_PATH) -> Kernel:
    """The best kernel that `db` holds for the workload on this device. It never tunes."""
    hardware = resolve_target(target, present=True)
    trace, latency_us, source, origin = stored_winner(workload, hardware, db)
    return Kernel(workload, hardware, compile_source(source), trace, latency_us, origin)


def stored_winner(workload: Workload, target: Target, db: DatabasePath) -> Winner:
    check_workload(workload)
    with Database(db, create=False) as database:
        if winner := database.winner(workload, target):
            return winner
        others = "; ".join(device for device in database.devices(workload) if device != str(target))
    elsewhere = f", only on {others}" if others else ""
    raise DatabaseError(f"{db} has no kernel for {workload} on {target}{elsewhere}; tune it first")


def search(workload: Workload, request: Request, report: Callable[[Progress], None] = lambda _: None) -> Result:
    """`tune`, with an account of the run. `report` is called several times a second."""
    progress = Progress(started=time.monotonic())
    check_workload(workload)
    budget = request.budget()
    target = resolve_target(request.target, present=True)
    own = request.space
    space = sketches(workload, target, request.rules) if own is None else sketches_of(own, workload, target)
    _check_machine(space[0] if own is None else sketches(workload, target)[0], target)
    sampler = Sampler(space, target, int(request.seed))
    with (
        Database(request.db) as database,
        closing(request.make_runner(workload, target)) as runner,
        closing(LocalBuilder(workload, target)) as builder,
    ):
        strategy = request.make_strategy(sampler)
        best, race = Tuner(workload, sampler, strategy, builder, runner, database, budget, progress, report).run()
    return Result(Kernel(workload, target, best.binary, best.trace, best.latency_us, GENERATED), progress, race)


def _check_machine(sketch: Sketch, target: Target) -> None:
    """Fails before any worker starts, if none could succeed."""
    workload = sketch.workload
    sketch.trace.apply(example := Schedule(workload))
    scratch = sum(alloc.buffer.nbytes for alloc in allocations(example.program().body, "global"))
    # The reference is computed on the host, from a copy of the inputs.
    needs = [(target, workload.nbytes + scratch), (local_cpu(), sum(tensor.nbytes for tensor in workload.inputs))]
    for place, needed in needs:
        if needed > place.memory_bytes * 0.9:
            raise DefinitionError(
                f"{workload} is too large: its arrays take {needed / 2**30:,.1f} GiB,"
                f" and the memory of {place} is {place.memory_bytes / 2**30:,.1f} GiB"
            )
    if target.is_gpu:
        nvrtc()
    elif not has_openmp(*c_compiler()) and target.cores > 1:
        warnings.warn(
            "the C compiler has no OpenMP, so kernels use one core; set CC to gcc", TuningWarning, stacklevel=4
        )
