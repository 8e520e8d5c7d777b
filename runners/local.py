"""The builder and the runner that use this machine."""

import re
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from metasched.codegen import generate
from metasched.codegen.compilers import compile_source
from metasched.codegen.source import Binary, Source
from metasched.compute.workload import Workload
from metasched.errors import BuildError, LibraryUnavailable, TargetError, TuningError
from metasched.library import CUTLASS
from metasched.runners.bench import make_bench
from metasched.runners.hard_inputs import reference_work
from metasched.runners.worker import MachineFailure, Worker, WorkerFailure, WorkerTimeout, in_own_folder
from metasched.schedule.schedule import Schedule
from metasched.schedule.trace import Trace
from metasched.search.interfaces import Failure, FailureKind, Race, Runner
from metasched.target import Target

_START_SECONDS = 600.0  # a runner's start includes the reference of a workload of any size
_BUILD_SECONDS, SLOW_BUILD_SECONDS, _LEAST_RUN_SECONDS = 20.0, 900.0, 3.0
_BUILD_NICENESS = 10  # the runner and the search must not wait for a core
_MOST_CALLS = 200  # a measurement may last as long as this many calls of the best kernel
_REFERENCE_SECONDS = 2e-6  # for each element, if all hard inputs need their many evaluations
_SPARE_SHARE = 1 / 64  # of the memory: a runner for larger arrays keeps no spare
_SLOWEST_FLOPS = {True: 2e11, False: 5e8}  # on a GPU and on a CPU: anything slower is taken to be stuck


# What says that the machine failed, not the candidate: a full disk, too little memory, or a kill from outside.
_MACHINE_FAULT = re.compile(
    r"No space left|quota exceeded|Read-only file system|out.?of.?memory|MemoryError|Cannot allocate|memory exhausted"
    r"|died \((Killed|Terminated)\)|Killed signal|exited with -(9|15):",
    re.IGNORECASE,
)


def _failure(kind: FailureKind, detail: str) -> Failure:
    return Failure(FailureKind.LOST if _MACHINE_FAULT.search(detail) else kind, detail)


class Toolchain:
    """What a build worker holds."""

    def build(self, workload: Workload, target: Target, recipe: Trace | Source) -> Binary | Failure | TargetError:
        try:
            if isinstance(recipe, Trace):
                recipe.apply(schedule := Schedule(workload))
                recipe = generate(schedule.program(), target, workload.name)
            return compile_source(recipe, keeps=False)  # only a winner will be wanted again
        except BuildError as error:
            return _failure(FailureKind.BUILD, str(error))
        except LibraryUnavailable as error:
            return Failure(FailureKind.UNAVAILABLE, str(error))
        except TargetError as error:  # this machine has no compiler
            return error


class _Slot:
    """A worker that is replaced when it fails. One call runs at a time, and any thread may interrupt it."""

    def __init__(self, make: Callable[[], Worker]) -> None:
        self._make = make
        self._worker: Worker | None = None
        self._spare: Worker | None = None
        self.keeps_spare = False  # whether a second worker is started with each new one, to take its place
        self._calling, self._starting = threading.Lock(), threading.Lock()
        self._is_interrupted = self._is_closed = False

    def call(self, method: str, *args: object, timeout: float, kinds: tuple[FailureKind, FailureKind]) -> Any:
        """The method's result, or a failure of the first kind for a crash and of the second for a timeout."""
        with self._calling:
            with self._starting:
                if self._is_closed:
                    return Failure(FailureKind.INTERRUPTED)
                try:
                    self._worker = worker = self._worker or self._replacement()
                except MachineFailure as error:
                    return Failure(FailureKind.LOST, str(error))
            has_started = False
            try:
                worker.wait_until_ready(_START_SECONDS)
                has_started = True
                return worker.call(method, *args, timeout=timeout)
            except WorkerFailure as error:
                self._worker, was_interrupted, self._is_interrupted = None, self._is_interrupted, False
                if was_interrupted:
                    return Failure(FailureKind.INTERRUPTED)
                kind = (
                    FailureKind.LOST if isinstance(error, MachineFailure) else kinds[isinstance(error, WorkerTimeout)]
                )
                failure = _failure(kind, str(error))
                if not has_started and failure.kind is not FailureKind.LOST:
                    raise TuningError(f"a worker could not start: {error}") from None
                return failure

    def start(self) -> None:
        """Starts the worker ahead of the first call, which will show whether that failed."""
        with self._starting, suppress(MachineFailure):
            self._worker = self._worker or self._replacement()

    def interrupt(self) -> None:
        with self._starting:
            if worker := self._worker:
                self._is_interrupted = True
                worker.kill()

    def discard(self) -> None:
        with self._calling:
            if self._worker:
                self._worker.close()
            self._worker, self._is_interrupted = None, False

    def close(self) -> None:
        self._is_closed = True
        self.interrupt()
        self.discard()
        if self._spare:
            self._spare.close()

    def _replacement(self) -> Worker:
        worker, self._spare = self._spare or self._make(), None
        if self.keeps_spare:
            with suppress(MachineFailure):  # the next failure will show why
                self._spare = self._make()
        return worker


class LocalBuilder:
    """Has a worker for each thread that builds at once."""

    def __init__(self, timeout: float = _BUILD_SECONDS) -> None:
        self._timeout, self._lock, self._is_closed = timeout, threading.Lock(), False
        self._all: list[_Slot] = []
        self._idle: list[_Slot] = []

    def warm_up(self, workers: int = 1) -> None:
        """Starts them ahead of the first builds, since their imports take a second."""
        with self._lock:
            while not self._is_closed and len(self._all) < workers:
                self._idle.append(slot := self._new_slot())
                slot.start()

    def _new_slot(self) -> _Slot:
        self._all.append(_Slot(partial(Worker, Toolchain, niceness=_BUILD_NICENESS)))
        return self._all[-1]

    def build(self, workload: Workload, target: Target, recipe: Trace | Source) -> Binary | Failure:
        with self._lock:
            if self._is_closed:
                return Failure(FailureKind.INTERRUPTED)
            slot = self._idle.pop() if self._idle else self._new_slot()
        try:
            kinds = FailureKind.BUILD, FailureKind.BUILD_TIMEOUT
            timeout = SLOW_BUILD_SECONDS if recipe.origin == CUTLASS else self._timeout
            built: Binary | Failure | TargetError = slot.call(
                "build", workload, target, recipe, timeout=timeout, kinds=kinds
            )
        finally:
            self._idle.append(slot)
        if isinstance(built, TargetError):
            raise built
        return built

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for slot in self._all:
            slot.interrupt()
        for slot in self._all:
            slot.close()


class LocalRunner(Runner):
    """Checks and times kernels in a worker that sees only the target's own GPU."""

    def __init__(self, workload: Workload, target: Target, timeout: float | None = None) -> None:
        work = workload.flops + 10 * workload.nbytes
        self._timeout = timeout or _LEAST_RUN_SECONDS + work / _SLOWEST_FLOPS[target.is_gpu]
        self._check_seconds = reference_work(workload) * _REFERENCE_SECONDS
        own = {"CUDA_VISIBLE_DEVICES": target.selector} if target.selector else {}
        if not target.is_gpu:  # times are stored under this number of cores
            own["OMP_NUM_THREADS"] = str(target.cores)

        def environment(inherited: Mapping[str, str], folder: Path) -> dict[str, str]:
            return in_own_folder(inherited, folder) | own

        self._slot = _Slot(partial(Worker, make_bench, workload, target, environment=environment))
        # On a CPU, starting a spare would disturb the timings.
        self._has_room_for_spare = target.is_gpu and workload.nbytes < target.memory_bytes * _SPARE_SHARE

    def prepare(self) -> Failure | None:
        result: Failure | None = self._call("prepare", timeout=self._timeout)
        return result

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
            return self._check_seconds + self._timeout
        return self._check_seconds + min(self._timeout, _LEAST_RUN_SECONDS + _MOST_CALLS * best_us / 1e6)

    def _call(self, method: str, *args: object, timeout: float) -> Any:
        result = self._slot.call(method, *args, timeout=timeout, kinds=(FailureKind.CRASH, FailureKind.TIMEOUT))
        if isinstance(result, Failure) and result.kind is not FailureKind.UNAVAILABLE:
            # A faulty kernel may have damaged anything in its process, so the next one gets another.
            self._slot.discard()
            # Most searches have no faulty candidate, but where there is one, its relatives follow.
            self._slot.keeps_spare = self._has_room_for_spare and not result.kind.is_blameless
        return result
