"""The builder and the runner that use this machine."""

import os
import queue
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from metasched.codegen import generate
from metasched.codegen.compilers import compile_source
from metasched.codegen.source import Binary, Source
from metasched.compute.workload import Workload
from metasched.errors import BuildError, TuningError
from metasched.runners.bench import make_bench
from metasched.runners.worker import Worker, WorkerFailure, WorkerTimeout
from metasched.schedule.schedule import Schedule
from metasched.schedule.trace import Trace
from metasched.search.interfaces import Failure, FailureKind, Race, Runner
from metasched.target import Target, usable_cores

_START_SECONDS = 600.0  # a runner's start includes the reference of a workload of any size
_BUILD_SECONDS, _LEAST_RUN_SECONDS = 20.0, 3.0
_MOST_CALLS = 200  # a measurement may last as long as this many calls of the best kernel
_SLOWEST_FLOPS = {True: 2e11, False: 5e8}  # on a GPU and on a CPU: anything slower is taken to be stuck


class Toolchain:
    """What a build worker holds."""

    def __init__(self, workload: Workload, target: Target) -> None:
        self._workload, self._target = workload, target
        os.nice(10)  # the runner and the search must not wait for a core

    def build(self, recipe: Trace | Source) -> Binary | Failure:
        try:
            if isinstance(recipe, Trace):
                recipe.apply(schedule := Schedule(self._workload))
                recipe = generate(schedule.program(), self._target)
            return compile_source(recipe)
        except BuildError as error:
            return Failure(FailureKind.BUILD, str(error))


class _Slot:
    """A worker that is replaced when it fails."""

    def __init__(self, factory: Callable[..., object], *args: object) -> None:
        self._make = partial(Worker, factory, *args)
        self._worker: Worker | None = None
        self.interrupted = False

    def start(self) -> Worker:
        self._worker = self._worker or self._make()
        return self._worker

    def call(self, method: str, *args: object, timeout: float, kinds: tuple[FailureKind, FailureKind]) -> Any:
        """The method's result, or a failure of the first kind for a crash and of the second for a timeout."""
        worker, is_ready = self.start(), False
        try:
            if self.interrupted:
                return Failure(FailureKind.INTERRUPTED)
            worker.wait_until_ready(_START_SECONDS)
            is_ready = True
            return worker.call(method, *args, timeout=timeout)
        except WorkerFailure as failure:
            self._worker = None
            if self.interrupted:
                return Failure(FailureKind.INTERRUPTED)
            if not is_ready:
                raise TuningError(f"a worker could not start: {failure}") from None
            return Failure(kinds[isinstance(failure, WorkerTimeout)], str(failure))

    def interrupt(self) -> None:
        self.interrupted = True
        if worker := self._worker:
            worker.kill()

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None


class LocalBuilder:
    def __init__(self, workload: Workload, target: Target, timeout: float = _BUILD_SECONDS) -> None:
        self.slots, self._timeout = usable_cores(), timeout
        self._all = [_Slot(Toolchain, workload, target) for _ in range(self.slots)]
        self._idle: queue.LifoQueue[_Slot] = queue.LifoQueue()
        for slot in self._all:
            self._idle.put(slot)

    def build(self, recipe: Trace | Source) -> Binary | Failure:
        slot = self._idle.get()
        try:
            kinds = FailureKind.BUILD, FailureKind.BUILD_TIMEOUT
            built: Binary | Failure = slot.call("build", recipe, timeout=self._timeout, kinds=kinds)
            return built
        finally:
            self._idle.put(slot)

    def interrupt(self) -> None:
        for slot in self._all:
            slot.interrupt()

    def close(self) -> None:
        for slot in self._all:
            slot.close()


class LocalRunner(Runner):
    def __init__(self, workload: Workload, target: Target, timeout: float | None = None) -> None:
        self.shares_cores = not target.is_gpu
        work = workload.flops + 10 * workload.nbytes
        self._timeout = timeout or _LEAST_RUN_SECONDS + work / _SLOWEST_FLOPS[target.is_gpu]
        self._slot = _Slot(make_bench, workload, target)
        self._slot.start()  # the reference is computed while the first candidates are built

    def measure(self, binary: Binary, best_us: float | None) -> float | Failure:
        result: float | Failure = self._call("measure", binary, best_us, timeout=self._deadline(best_us))
        return result

    def race(self, binaries: Sequence[Binary], best_us: float, seconds: float) -> Race | Failure:
        result: Race | Failure = self._call("race", binaries, seconds, timeout=seconds + self._deadline(best_us))
        return result

    def interrupt(self) -> None:
        self._slot.interrupt()

    def close(self) -> None:
        self._slot.close()

    def _deadline(self, best_us: float | None) -> float:
        if best_us is None:
            return self._timeout
        return min(self._timeout, _LEAST_RUN_SECONDS + _MOST_CALLS * best_us / 1e6)

    def _call(self, method: str, *args: object, timeout: float) -> Any:
        result = self._slot.call(method, *args, timeout=timeout, kinds=(FailureKind.CRASH, FailureKind.TIMEOUT))
        if isinstance(result, Failure) or self._slot.interrupted:
            # A faulty kernel may have damaged anything in its process, so the next one gets another.
            self._slot.close()
            self._slot.interrupted = False
        return result
