"""The one worker process of a device, which holds the measurers of many workloads."""

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from metasched.compute.arrays import Array
from metasched.compute.reference import is_touchy
from metasched.compute.workload import Workload
from metasched.errors import TuningError
from metasched.hardware.target import Target
from metasched.hardware.usable import BINDING_VARIABLES, usable_cpus
from metasched.runners.measurer import Measurers
from metasched.runners.references import References
from metasched.runners.slots import START_SECONDS, Slot
from metasched.runners.worker import Worker, in_own_folder
from metasched.search.interfaces import Failure, FailureKind

_KINDS = FailureKind.CRASH, FailureKind.TIMEOUT
_MOST_CPU_CALLS = 4096  # then the process is replaced, since C kernels are never unloaded
_STRICT_BYTES = 2**24  # from here on, a lenient reference takes longer than a new worker
_NUMBERS = count()
_WORKERS: dict[object, "DeviceWorker"] = {}
_JOINING = threading.Lock()


@dataclass(eq=False)
class MeasurerHandle:
    """All that it takes to open a workload's measurer, and to open it again in a new process."""

    workload: Workload
    inputs: Sequence[Array] = ()  # the user's
    number: int = field(default_factory=_NUMBERS.__next__)
    expected: Path | None = None  # the file of its reference, on a GPU
    is_strict: bool = False  # that of its `Checker`


class DeviceWorker:
    """Any thread may call it, and one call runs at a time. It ends when its last workload leaves."""

    @staticmethod
    def join(workload: Workload, target: Target, inputs: Sequence[Array] = ()) -> tuple["DeviceWorker", MeasurerHandle]:
        key = os.getpid(), target, target.selector  # a forked child gets its own
        with _JOINING:
            if key not in _WORKERS:
                _WORKERS[key] = DeviceWorker(key, target)
            is_strict = target.is_gpu and workload.nbytes >= _STRICT_BYTES and is_touchy(workload)
            _WORKERS[key]._joined.add(measurer := MeasurerHandle(workload, inputs, is_strict=is_strict))
            return _WORKERS[key], measurer

    def __init__(self, key: object, target: Target) -> None:
        self._key, self._target, self._references = key, target, References()
        self._slot = Slot(partial(Worker, Measurers, target, environment=partial(_environment, target)))
        self._joined: set[MeasurerHandle] = set()
        self._opened: set[MeasurerHandle] = set()  # in the present process
        self._calls = 0  # that the present process has answered
        self._turn, self._interrupting = threading.Lock(), threading.Lock()
        self._current: MeasurerHandle | None = None
        self._is_interrupted = False

    def prepare(self, measurer: MeasurerHandle) -> Failure | None:
        failure: Failure | None = self.call(measurer, None, timeout=0)
        return failure

    def call(self, measurer: MeasurerHandle, method: str | None, *args: object, timeout: float) -> Any:
        """Opens the measurer if it is not open, and calls the method if one is named. `timeout` is for that alone.

        Few kernels need a lenient reference, so a large one is computed only once a kernel has failed the strict one.
        """
        result = self._call(measurer, method, *args, timeout=timeout)
        if measurer.is_strict and isinstance(result, Failure) and result.kind is FailureKind.WRONG:
            assert measurer.expected
            measurer.expected.unlink(missing_ok=True)
            measurer.is_strict = False
            return self._call(measurer, method, *args, timeout=timeout)
        return result

    def _call(self, measurer: MeasurerHandle, method: str | None, *args: object, timeout: float) -> Any:
        if failure := self._compute_ahead(measurer):
            return failure
        with self._turn:
            self._current = measurer
            try:
                result = self._open(measurer)
                if method and not result:
                    result = self._slot.call("call", measurer.number, method, *args, timeout=timeout, kinds=_KINDS)
            finally:
                with self._interrupting:
                    self._current = None
                self._calls += 1
                if self._is_interrupted or (self._calls >= _MOST_CPU_CALLS and not self._target.is_gpu):
                    self._replace()
            if method and isinstance(result, Failure) and result.kind is not FailureKind.UNAVAILABLE:
                # A faulty kernel may have damaged anything in its process, so the next one gets another.
                self._replace()
                # Where there is one, its relatives follow. On a CPU, starting a spare would disturb the timings.
                self._slot.keeps_spare = self._target.is_gpu and not result.kind.is_blameless
            return result

    def interrupt(self, measurer: MeasurerHandle) -> None:
        """Ends the call in progress, if it is for this measurer."""
        with self._interrupting:
            if self._current is measurer:
                self._is_interrupted = True
                self._slot.interrupt()

    def leave(self, measurer: MeasurerHandle) -> None:
        """Its memory goes to the next measurer that is opened."""
        with _JOINING:
            is_last = self._joined == {measurer}
            self._joined.discard(measurer)
            if is_last:
                del _WORKERS[self._key]
        self.interrupt(measurer)
        if measurer.expected:
            measurer.expected.unlink(missing_ok=True)
        if is_last:
            self._references.close()
            self._slot.close()

    def _compute_ahead(self, measurer: MeasurerHandle) -> Failure | None:
        """A CPU does nothing else while it times, so there the worker computes references itself."""
        is_known = measurer in self._opened or (measurer.expected and measurer.expected.exists())
        if is_known or not self._target.is_gpu:
            return None
        self._slot.start()  # CUDA starts meanwhile
        result = self._references.compute(measurer.workload, measurer.is_strict, measurer.inputs)
        if isinstance(result, Failure):
            return _unless_fatal(result, measurer.workload)
        measurer.expected = result
        return None

    def _open(self, measurer: MeasurerHandle) -> Failure | None:
        if measurer not in self._joined:
            return Failure(FailureKind.INTERRUPTED)
        if measurer in self._opened:
            return None
        self._opened &= self._joined
        others = [each.number for each in self._opened]
        arguments = measurer.number, measurer.workload, measurer.expected or measurer.inputs, others
        failure = self._slot.call("open", *arguments, timeout=START_SECONDS, kinds=_KINDS)
        if not failure:
            self._opened.add(measurer)
            return None
        was_used = self._calls > 0
        self._replace()
        if was_used and not failure.kind.is_blameless:  # an earlier kernel may have done the damage
            return self._open(measurer)
        return _unless_fatal(failure, measurer.workload)

    def _replace(self) -> None:
        self._slot.discard()
        self._opened, self._calls, self._is_interrupted = set(), 0, False


def _unless_fatal(failure: Failure, workload: Workload) -> Failure:
    """No candidate has run, so what is not the machine's fault would happen again."""
    if not failure.kind.is_blameless:
        raise TuningError(f"a worker could not prepare {workload}: {failure.detail}")
    return failure


def _environment(target: Target, inherited: Mapping[str, str], folder: Path) -> dict[str, str]:
    own = {"CUDA_VISIBLE_DEVICES": target.selector} if target.selector else {}
    if not target.is_gpu:  # times are stored under this number of cores
        own["OMP_NUM_THREADS"] = str(target.cores)
        # After a reference, BLAS would spin on the cores that time the first candidates. NumPy's own calls come
        # well within these 2^22 cycles of each other, so it loses nothing as a baseline.
        own["OPENBLAS_THREAD_TIMEOUT"] = "22"
        # A waiting thread would spin for milliseconds, and on busy cores keep out the one that it waits for.
        # One that sleeps instead may wake on another's core, unless it is bound. Under a quota, no core is ours.
        is_set = not inherited.keys().isdisjoint(("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", *BINDING_VARIABLES))
        if not is_set and target.cores == len(usable_cpus()):
            own |= {"GOMP_SPINCOUNT": "3000", "OMP_PROC_BIND": "spread"}
    return in_own_folder(inherited, folder) | own
