"""`tune` and `load`: the entry points that wire the space, the model, the runners and the search together."""

import math
import numbers
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from metasched.api.examples import with_examples
from metasched.api.request import DatabasePath, Request, checked_origins
from metasched.codegen.compilers import c_compiler, has_openmp, keep_compiled, nvrtc
from metasched.codegen.source import Source
from metasched.compute.workload import Workload, check_workload, check_workloads
from metasched.cost_model.estimate import floor_us
from metasched.database import DEFAULT_PATH, Database, Stored, Winner
from metasched.errors import (
    ArgumentError,
    DatabaseError,
    DefinitionError,
    LibraryUnavailable,
    TargetError,
    TuningError,
    TuningWarning,
    unknown,
)
from metasched.files import FilePath, checked_path
from metasched.hardware.target import Target, architecture_name, local_cpu, resolve_target
from metasched.ir.trees import allocations
from metasched.runners import LocalFarm, LocalRunner
from metasched.runtime import saved
from metasched.runtime.dynamic import DynamicKernel
from metasched.runtime.kernel import Kernel
from metasched.runtime.recipe import Recipe
from metasched.runtime.untuned import generalised
from metasched.schedule.schedule import Schedule
from metasched.schedule.sketch import Sketch
from metasched.search.interfaces import CostModel, Mutator, Pick, Race, Runner, is_brief
from metasched.search.progress import Progress
from metasched.search.schedulers import SCHEDULERS
from metasched.search.task import Task
from metasched.search.tuner import Tuner
from metasched.space import sketches
from metasched.space.generator import Rules
from metasched.space.handwritten import Space
from metasched.space.mutators import MUTATORS
from metasched.vendor import GENERATED, ORIGINS, cutlass_builds

_SURELY_FITS = 1 / 16  # of a device's memory, whatever scratch a schedule adds


class Result(NamedTuple):
    kernel: Kernel
    progress: Progress
    race: Race | None
    rivals: Sequence[Kernel] = ()  # brief generated kernels that lost the race, and have had all of a winner's checks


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
    inputs: Sequence[Any] | None = None,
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
    With neither, it ends when the best stops improving, or after 20 seconds. `trials=0` builds and checks the
    predicted best. `space` replaces the sketches that `rules` would make with your own. `inputs` are arrays to
    check and time on, in place of random ones. They are copied, and never changed.
    """
    if inputs is not None:
        runner = with_examples(runner, workload, inputs)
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
    return kernels_or_warnings(results)


def kernels_or_warnings(results: Sequence[Result | BaseException]) -> list[Kernel | None]:
    for error in (result for result in results if isinstance(result, BaseException)):
        warnings.warn(str(error), TuningWarning, stacklevel=3)
    return [result.kernel if isinstance(result, Result) else None for result in results]


def load(
    workload: Workload | FilePath,
    target: str | Target = "auto",
    db: DatabasePath = DEFAULT_PATH,
    *,
    origins: Sequence[str] = ORIGINS,
) -> Kernel:
    """The best kernel in `db` for the workload on this device, or the one that `kernel.save` wrote to a path.

    It never tunes, and compiles at the first call.
    """
    if isinstance(workload, str | os.PathLike):
        return _differentiable(_saved(checked_path(workload), architecture_name(target)), None)
    check_workload(workload, may_be_dynamic=True)
    hardware = resolve_target(target, present=True)
    return _differentiable(assembled(workload, lambda each: _loaded(each, *stored(each, hardware, db, origins))), db)


def _differentiable(kernel: Kernel, db: DatabasePath, tuned_by: Request | None = None) -> Kernel:
    """Its gradients come from its database, or else get the budget that it had. A loaded kernel's get first picks."""
    path = None if db is None else Path(db).absolute()  # the process may change its folder meanwhile
    request = Request("cuda" if kernel.target.is_gpu else "cpu", trials=0, db=None)
    if tuned_by:
        request = request._replace(seconds=tuned_by.seconds, trials=tuned_by.trials, db=path, seed=tuned_by.seed)
    kernel._recipe = Recipe(kernel.workload, partial(_stored_or_tuned, path, request))
    return kernel


def _stored_or_tuned(db: DatabasePath, request: Request, workload: Workload) -> Kernel:
    with suppress(DatabaseError):
        return load(workload, request.target, db)
    return search(workload, request).kernel


def assembled(workload: Workload, kernel_of: Callable[[Workload], Kernel]) -> Kernel:
    """From the stored kernel of each instance. A database of format 1 has those of fixed workloads in their place."""
    if not workload.sizes:
        return kernel_of(workload)
    try:
        kernels = list(map(kernel_of, workload.at_samples))
    except DatabaseError:
        with suppress(DatabaseError):
            at_samples = [kernel_of(workload.at(**sample)) for sample in workload.samples]
            return DynamicKernel(workload, generalised(workload, at_samples))
        raise
    for instance in workload.between_samples:
        with suppress(DatabaseError):  # the others take its sizes too
            kernels.append(kernel_of(instance))
    return DynamicKernel(workload, kernels)


def _loaded(workload: Workload, target: Target, winners: list[Winner]) -> Kernel:
    best_us = {winner.origin: winner.latency_us for winner in winners}
    if len(winners) > 1 and (obstacle := _obstacle(winners[0].source)):
        warnings.warn(f"{obstacle}. The {winners[1].origin} kernel is used instead", TuningWarning, stacklevel=3)
        winners = winners[1:]
    trace, latency_us, source, origin = winners[0]
    return Kernel(workload, target, source, trace, latency_us, origin, best_us)


def _saved(path: Path, wanted: str) -> Kernel:
    kernel = saved.read(path)
    if wanted not in ("auto", kernel.target.name, "cuda" * kernel.target.is_gpu):
        raise TargetError(f"{path} holds a kernel for {kernel.target}, not for {wanted}")
    return kernel


def stored(workload: Workload, target: Target, db: DatabasePath, origins: Sequence[str]) -> Stored:
    """It has at least one winner."""
    check_workload(workload)
    wanted = checked_origins(origins)
    with Database(db, create=False) as database:
        if found := database.nearest_winners(workload, target, wanted):
            return found
        others = "; ".join(device for device in database.devices(workload) if device != str(target))
    kind = "" if len(set(wanted)) == len(ORIGINS) else f"{' or '.join(wanted)} "
    elsewhere = f", only on {others}" if others else ""
    raise DatabaseError(f"{db} has no {kind}kernel for {workload} on {target}{elsewhere}; tune it first")


def _obstacle(source: Source) -> LibraryUnavailable | None:
    try:
        if not all(cutlass_builds.cached(text, source.arch) for text in source.cutlass_texts):
            cutlass_builds.toolchain()
    except LibraryUnavailable as error:
        return error
    return None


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
    started, counts = time.monotonic(), _checked_counts(workloads, counts)
    if not workloads:
        return []
    instances = [workload.instances for workload in workloads]
    budget = request.budget(len({each.key for group in instances for each in group}))
    if request.ray:  # before the seconds that Ray takes to start
        with Database(request.db):
            pass
    with closing(request.make_farm()) as farm:
        target, distinct = farm.target, {each.key: each for group in reversed(instances) for each in group}
        tasks, refused, weights = dict[str, Task](), dict[str, TuningError](), _weights(instances, counts, target)
        # A lone workload has the driver to itself, which chooses a whole batch as quickly as a builder picks one.
        pick = request.make_pick() if len(weights) > 1 or request.trials == 0 else None
        for key, weight in weights.items():
            try:
                tasks[key] = _task(distinct[key], weight, target, request, started, pick)
            except TuningError as error:  # none of the origins can compute it, which spoils no other workload
                refused[key] = error
        is_lookup = request.trials == 0 and tasks and not target.is_gpu
        borrowed = _borrowed([distinct[key] for key in tasks], target, request) if is_lookup else {}
        tasks = {key: task for key, task in tasks.items() if key not in borrowed}
        progress = [tasks[key].progress if key in tasks else Progress(started) for key in weights]
        scheduler, tell = SCHEDULERS[request.scheduler], partial(report, target, progress)
        if tasks:
            with Database(request.db) as database:
                if isinstance(farm, LocalFarm):  # a cluster warms each node as it joins
                    farm.warm_up(request.trials)
                Tuner(list(tasks.values()), farm, database, budget, scheduler, tell).run()

    def result(workload: Workload) -> Result | BaseException:
        if found := borrowed.get(workload.key):
            progress = Progress(started, best_us=found.winners[0].latency_us, stopped_because="the trials are spent")
            return Result(_loaded(workload, *found), progress, None)
        return refused.get(workload.key) or _result(workload, tasks[workload.key], target, request)

    results = [_together(workload, list(map(result, group))) for workload, group in zip(workloads, instances)]
    return [
        x._replace(kernel=_differentiable(x.kernel, request.db, request)) if isinstance(x, Result) else x
        for x in results
    ]


def _weights(instances: Sequence[Sequence[Workload]], counts: Sequence[float], target: Target) -> dict[str, float]:
    """By key. The instances of a workload count as if each took an equal share of its time, so small ones matter."""
    weights = dict[str, float]()
    for group, count in zip(instances, counts):
        floors = [floor_us(each, target) or 1 for each in group]
        for each, floor in zip(group, floors):
            weights[each.key] = weights.get(each.key, 0) + count * statistics.fmean(floors) / floor / len(group)
    return weights


def _borrowed(workloads: list[Workload], target: Target, request: Request) -> dict[str, Stored]:
    """The winners of those that have some only for another core count. No search gets them: their times do not hold."""
    with Database(request.db) as database:
        found = {x.key: database.nearest_winners(x, target, checked_origins(request.origins)) for x in workloads}
    return {key: each for key, each in found.items() if each and each.target != target}


def _together(workload: Workload, results: list[Result | BaseException]) -> Result | BaseException:
    """The result of a workload, from those at its samples. The race is that of the largest."""
    found = [result for result in results if isinstance(result, Result)]
    if len(found) < len(results) or not workload.sizes:
        return next((result for result in results if result not in found), results[0])
    kernel = DynamicKernel(workload, [result.kernel for result in found])
    return Result(kernel, Progress.total([result.progress for result in found]), found[len(workload.samples) - 1].race)


def _checked_counts(workloads: Sequence[Workload], counts: Sequence[float] | None) -> list[float]:
    check_workloads(workloads)
    given = [1] * len(workloads) if counts is None else list(counts) if isinstance(counts, Iterable) else []
    if len(given) != len(workloads) or not all(isinstance(x, numbers.Real) and 0 < float(x) < math.inf for x in given):
        raise ArgumentError(f"counts must be a positive number for each of the {len(workloads)} workloads")
    return list(map(float, given))


def _task(
    workload: Workload, count: float, target: Target, request: Request, started: float, pick: Pick | None
) -> Task:
    made = cache(partial(request.make_space, workload, target))
    origins = checked_origins(request.origins) if pick else {sketch.trace.origin for sketch in made()}
    _check_memory(
        workload, lambda: (made() if request.space is None else sketches(workload, target))[0], target, request
    )
    if not request.ray:
        _check_compiler(target)
    # A CPU measures slowly enough for the driver to choose all candidates, and would be disturbed by more processes.
    elsewhere = bool(pick) and target.is_gpu
    portable = Request(seed=request.seed, origins=checked_origins(request.origins))
    space = (
        partial(portable.search_space, workload, target)
        if elsewhere
        else partial(request.search_space, workload, target, made)
    )
    return Task(workload, target, space, Progress(started), count, floor_us(workload, target), origins, pick, elsewhere)


def _result(workload: Workload, task: Task, target: Target, request: Request) -> Result | BaseException:
    if not task.finalists:
        return task.why_nothing_works()
    (latency_us, trace, binary), champions = task.finalists[0], task.standings.champions
    for each in (champion.binary for champion in champions):  # so that `load` need not build
        if request.ray:
            for text, image in zip(each.source.cutlass_texts, each.libraries):
                cutlass_builds.keep(text, target.arch, image)
        else:
            keep_compiled(each)
    # Another machine's C may use instructions that this one lacks.
    code = binary.source if request.ray and not target.is_gpu else binary
    best_us = {champion.trace.origin: champion.latency_us for champion in champions}
    kernel = Kernel(workload, target, code, trace, latency_us, trace.origin, best_us, sorted(task.progress.unbuilt))
    lost = (x for x in task.final.raced if target.is_gpu and x not in champions and x.trace.origin == GENERATED)
    rivals = [Kernel(workload, target, x.binary, x.trace, x.latency_us, GENERATED) for x in lost]
    return Result(kernel, task.progress, task.race, [each for each in rivals if is_brief(workload, each.latency_us)])


def _check_memory(workload: Workload, sketch: Callable[[], Sketch], target: Target, request: Request) -> None:
    """Fails before any worker starts, if none could succeed."""
    scratch = 0
    stage_bytes = sum(buffer.nbytes for stage in workload.stages for buffer in stage.buffers)
    if workload.nbytes + stage_bytes > target.memory_bytes * _SURELY_FITS:  # only then is it worth making a sketch
        sketch().trace.apply(example := Schedule(workload))
        scratch = sum(int(alloc.buffer.nbytes) for alloc in allocations(example.program().body, "global"))
    # The reference is computed on the host, from a copy of the inputs.
    needs = [(target, workload.nbytes + scratch), (local_cpu(), sum(int(x.nbytes) for x in workload.inputs))]
    for place, needed in needs[: 1 if request.ray else 2]:
        if needed > place.memory_bytes * 0.9:
            raise DefinitionError(
                f"{workload} is too large: its arrays take {needed / 2**30:,.1f} GiB,"
                f" and the memory of {place} is {place.memory_bytes / 2**30:,.1f} GiB"
            )


def _check_compiler(target: Target) -> None:
    if target.is_gpu:
        nvrtc()
    elif not has_openmp(*c_compiler()) and target.cores > 1:
        warnings.warn(
            "the C compiler has no OpenMP, so kernels use one core; set CC to gcc", TuningWarning, stacklevel=4
        )
