"""The library candidates of a workload, and building them ahead of time."""

import os
import random
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import partial

from metasched.codegen import generate
from metasched.compute.workload import Workload
from metasched.cost_model.estimate import estimate
from metasched.errors import ScheduleError
from metasched.hardware.target import Target
from metasched.hardware.usable import usable_cores, usable_cpus
from metasched.schedule.schedule import Schedule
from metasched.schedule.sketch import Sketch
from metasched.space.generator import library_sketches
from metasched.vendor import CUTLASS, cutlass_builds

_DRAWS = 12


def vendor_candidates(sketches: Iterable[Sketch], target: Target) -> Iterator[Schedule]:
    """One schedule of each sketch. The generated kernels around its library call take the best of a few draws."""
    for sketch in sketches:
        rng, drawn = random.Random(0), list[tuple[float, Schedule]]()
        for _ in range(_DRAWS if sketch.trace.sampling else 1):
            with suppress(ScheduleError):
                schedule = sketch.draw(rng)
                drawn.append((sum(estimate(kernel, target).microseconds for kernel in schedule.plan(target)), schedule))
        if drawn:
            yield min(drawn, key=lambda pair: pair[0])[1]


def cutlass_sources(workloads: Sequence[Workload], target: Target) -> list[str]:
    """The distinct kernels that a search of these workloads would build."""
    schedules = (
        x for workload in workloads for x in vendor_candidates(library_sketches(workload, target, CUTLASS), target)
    )
    sources = (generate(schedule.program(), target) for schedule in schedules)
    return list(dict.fromkeys(text for source in sources for text in source.cutlass_texts))


def prebuild(sources: Sequence[str], target: Target) -> Iterator[None]:
    """Fills the cache on all cores, and yields as each kernel is done."""
    threads = ThreadPoolExecutor(usable_cores(), initializer=partial(os.sched_setaffinity, 0, usable_cpus()))
    try:
        for done in as_completed([threads.submit(cutlass_builds.build, text, target.arch) for text in sources]):
            done.result()
            yield
    finally:
        threads.shutdown(cancel_futures=True)
