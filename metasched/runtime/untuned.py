"""Kernels that no search has made."""

from collections.abc import Sequence
from contextlib import suppress

from metasched.codegen import generate
from metasched.codegen.source import Source
from metasched.compute.workload import Workload
from metasched.errors import BuildError, ScheduleError
from metasched.hardware.target import Target
from metasched.ir.stmt import BLOCK, THREAD
from metasched.runtime.kernel import Kernel
from metasched.schedule.schedule import Schedule
from metasched.vendor import GENERATED

_THREADS = 128
_PLAIN_SLOWDOWN = 100  # so that a call takes such a kernel only if no other can serve


def plain_source(workload: Workload, target: Target) -> Source:
    return generate(_plain(workload, target).program(), target, workload.name)


def _plain(workload: Workload, target: Target) -> Schedule:
    """A kernel for each stage, and on a GPU a thread for each result."""
    sch = Schedule(workload)
    for stage in sch.stages() if target.is_gpu else ():
        blocks, threads = sch.split(sch.merge_axes([x for x in sch.loops(stage) if not x.reduces]), [None, _THREADS])
        sch.bind(blocks, BLOCK)
        sch.bind(threads, THREAD)
    return sch


def generalised(workload: Workload, at_samples: Sequence[Kernel]) -> list[Kernel]:
    """A kernel for each instance, from those that format 1 stored, which took only the sizes of their samples."""

    def kernel(instance: Workload, old: Kernel) -> Kernel:
        with suppress(ScheduleError, BuildError):
            old.trace.apply(sch := Schedule(instance))
            sch.plan(old.target)
            source = generate(sch.program(), old.target, instance.name)
            return Kernel(instance, old.target, source, old.trace, old.latency_us, old.origin, old.best_us)
        source, trace = plain_source(instance, old.target), _plain(instance, old.target).trace
        return Kernel(instance, old.target, source, trace, old.latency_us * _PLAIN_SLOWDOWN, GENERATED)

    return list(map(kernel, workload.at_samples, [*at_samples, at_samples[-1]]))
