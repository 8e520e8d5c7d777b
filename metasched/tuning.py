"""`tune` and `load`: the entry points that wire the space, the model, the runners and the search together."""

import math
import numbers
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from metasched.codegen.compilers import c_compiler, has_openmp, nvrtc
from metasched.compute.workload import Workload, check_workload
from metasched.cost_model.estimate import floor_us
from metasched.database import DEFAULT_PATH, GENERATED, Database, Winner
from metasched.errors import ArgumentError, DatabaseError, DefinitionError, TuningWarning, unknown
from metasched.ir.trees import allocations
from metasched.request import ORIGINS, DatabasePath, Request
from metasched.runners import LocalRunner
from metasched.runtime.kernel import Kernel
from metasched.schedule.schedule import Schedule
from metasched.schedule.sketch import Sketch
from metasched.search.interfaces import CostModel, Mutator, Race, Runner
from metasched.search.sampler import Sampler
from metasched.search.schedulers import SCHEDULERS
from metasched.search.task import Progress, Task
from metasched.search.tuner import Tuner
from metasched.space import sketches
from metasched.space.generator import Rules
from metasched.space.handwritten import Space
from metasched.space.mutators import MUTATORS
from metasched.target import Target, local_cpu, resolve_target


class Result(NamedTuple):
    kernel: Kernel
    progress: Progress
    race: Race | None


Report = Callable[[Target, Sequence[Progress]], None]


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
    device: str | None = None,
) -> Kernel:
    """Searches for the fastest correct kernel, and stores it in `db` with every measurement.

    The first of `seconds` (this run's) and `trials` (in all, with those in `db`) to run out ends the search.
    With neither, it takes 20 seconds. `space` replaces the sketches that `rules` would make with your own.
    """
    parts = strategy, rules, space, mutators, cost_model, runner, device
    return search(workload, Request(target, seconds, trials, db, seed, ray, origins, *parts)).kernel


def tune_all(
    workloads: Sequence[Workload], counts: Sequence[float] | None = None, *, scheduler: str = "gain", **options: Any
) -> list[Kernel | None]:
    """Tunes several workloads under one budget, which goes where `counts` times the attainable gain is largest.

    It takes the keywords of `tune`. A workload for which no kernel was found gets None, and a warning that says why.
    """
    for key in options.keys() - set(Request._fields):
        raise ArgumentError(unknown("argument", key, Request._fields))
    results = search_all(workloads, counts, Request(scheduler=scheduler, **options))
    errors = [result for result in results if isinstance(result, BaseException)]
    if errors and len(errors) == len(results):
        raise errors[0]
    for error in errors:
        warnings.warn(str(error), TuningWarning, stacklevel=2)
    return [result.kernel if isinstance(result, Result) else None for result in results]


def load(workload: Workload, target: str | Target = "auto", db: DatabasePath = DEFAULT_PATH) -> Kernel:
    """The best kernel in `db` for the workload on this device. It never tunes, and compiles at the first call."""
    hardware = resolve_target(target, present=True)
    trace, latency_us, source, origin = stored_winner(workload, hardware, db)
    return Kernel(workload, hardware, source, trace, latency_us, origin)


def stored_winner(workload: Workload, target: Target, db: DatabasePath) -> Winner:
    check_workload(workload)
    with Database(db, create=False) as database:
        if winner := database.winner(workload, target):
            return winner
        others = "; ".join(device for device in database.devices(workload) if device != str(target))
    elsewhere = f", only on {others}" if others else ""
    raise DatabaseError(f"{db} has no kernel for {workload} on {target}{elsewhere}; tune it first")


def search(workload: Workload, request: Request, report: Report = lambda *_: None) -> Result:
    """`tune`, with an account of the run. `report` is called several times a second."""
    (result,) = search_all([workload], None, request, report)
    if isinstance(result, BaseException):
        raise result
    return result


def search_all(
    workloads: Sequence[Workload], counts: Sequence[float] | None, request: Request, report: Report = lambda *_: None
) -> list[Result | BaseException]:
    """A result for each workload, or why it has none. Equal workloads are tuned once, with their counts added."""
    started, weights = time.monotonic(), _weights(workloads, counts)
    if not workloads:
        return []
    budget = request.budget(len(weights))
    if request.ray:  # before the seconds that Ray takes to start
        with Database(request.db):
            pass
    with closing(request.make_farm()) as farm:
        target, distinct = farm.target, {workload.key: workload for workload in reversed(workloads)}
        tasks = {key: _task(distinct[key], weight, target, request, started) for key, weight in weights.items()}
        progress = [task.progress for task in tasks.values()]
        with Database(request.db) as database:
            scheduler = SCHEDULERS[request.scheduler]
            Tuner(list(tasks.values()), farm, database, budget, scheduler, partial(report, target, progress)).run()
    return [_result(workload, tasks[workload.key], target, request) for workload in workloads]


def _weights(workloads: Sequence[Workload], counts: Sequence[float] | None) -> dict[str, float]:
    if not isinstance(workloads, list | tuple):
        raise ArgumentError(f"expected a list of workloads, not {workloads!r:.80}")
    given = [1] * len(workloads) if counts is None else list(counts) if isinstance(counts, Iterable) else []
    if len(given) != len(workloads) or not all(isinstance(x, numbers.Real) and 0 < float(x) < math.inf for x in given):
        raise ArgumentError(f"counts must be a positive number for each of the {len(workloads)} workloads")
    weights: dict[str, float] = {}
    for workload, count in zip(workloads, given):
        check_workload(workload)
        weights[workload.key] = weights.get(workload.key, 0) + float(count)
    return weights


def _task(workload: Workload, count: float, target: Target, request: Request, started: float) -> Task:
    space = request.make_space(workload, target)
    _check_machine(space[0] if request.space is None else sketches(workload, target)[0], target, request.ray)
    sampler = Sampler(space, target, int(request.seed))
    return Task(workload, sampler, request.make_strategy(sampler), Progress(started), count, floor_us(workload, target))


def _result(workload: Workload, task: Task, target: Target, request: Request) -> Result | BaseException:
    if not task.finalists:
        return task.why_nothing_works()
    latency_us, trace, binary = task.finalists[0]
    # Another machine's C may use instructions that this one lacks.
    code = binary.source if request.ray and not target.is_gpu else binary
    return Result(Kernel(workload, target, code, trace, latency_us, GENERATED), task.progress, task.race)


def _check_machine(sketch: Sketch, target: Target, ray: str | None) -> None:
    """Fails before any worker starts, if none could succeed."""
    workload = sketch.workload
    sketch.trace.apply(example := Schedule(workload))
    scratch = sum(alloc.buffer.nbytes for alloc in allocations(example.program().body, "global"))
    # The reference is computed on the host, from a copy of the inputs.
    needs = [(target, workload.nbytes + scratch), (local_cpu(), sum(tensor.nbytes for tensor in workload.inputs))]
    for place, needed in needs[: 1 if ray else 2]:
        if needed > place.memory_bytes * 0.9:
            raise DefinitionError(
                f"{workload} is too large: its arrays take {needed / 2**30:,.1f} GiB,"
                f" and the memory of {place} is {place.memory_bytes / 2**30:,.1f} GiB"
            )
    if ray:
        return
    if target.is_gpu:
        nvrtc()
    elif not has_openmp(*c_compiler()) and target.cores > 1:
        warnings.warn(
            "the C compiler has no OpenMP, so kernels use one core; set CC to gcc", TuningWarning, stacklevel=4
        )
