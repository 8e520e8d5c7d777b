"""Workers that are replaced when they fail: one alone, or a pool of them."""

import re
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from metasched.errors import TuningError
from metasched.runners.worker import MachineFailure, Worker, WorkerFailure, WorkerTimeout
from metasched.search.interfaces import Failure, FailureKind

START_SECONDS = 600.0  # enough for the reference of a workload of any size
BACKGROUND_NICENESS = 10  # the runner and the search must not wait for a core

# What says that the machine failed, not the candidate: a full disk, too little memory, or a kill from outside.
_MACHINE_FAULT = re.compile(
    r"No space left|quota exceeded|Read-only file system|out.?of.?memory|MemoryError|Cannot allocate|memory exhausted"
    r"|died \((Killed|Terminated)\)|Killed signal|exited with -(9|15):",
    re.IGNORECASE,
)


def classified(kind: FailureKind, detail: str) -> Failure:
    return Failure(FailureKind.LOST if _MACHINE_FAULT.search(detail) else kind, detail)


class Slot:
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
                worker.wait_until_ready(START_SECONDS)
                has_started = True
                return worker.call(method, *args, timeout=timeout)
            except WorkerFailure as error:
                self._worker, was_interrupted, self._is_interrupted = None, self._is_interrupted, False
                if was_interrupted:
                    return Failure(FailureKind.INTERRUPTED)
                kind = (
                    FailureKind.LOST if isinstance(error, MachineFailure) else kinds[isinstance(error, WorkerTimeout)]
                )
                failure = classified(kind, str(error))
                if not has_started and failure.kind is not FailureKind.LOST:
                    raise TuningError(f"a worker could not start: {error}") from None
                return failure

    def start(self) -> None:
        """Starts the worker ahead of the first call, which will show whether that failed."""
        with self._starting, suppress(MachineFailure):
            if not self._is_closed:
                self._worker = self._worker or self._replacement()

    def interrupt(self) -> None:
        with self._starting:
            if worker := self._worker:
                self._is_interrupted = True
                worker.kill()

    def discard(self) -> None:
        with self._calling, self._starting:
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


class Pool:
    """Has a worker for each thread that calls at once. `make` gets its number, and the lowest that is idle is used."""

    def __init__(self, make: Callable[[int], Worker]) -> None:
        self._make, self._lock, self._is_closed = make, threading.Lock(), False
        self._all: list[Slot] = []
        self._idle: set[Slot] = set()

    def warm_up(self, workers: int) -> None:
        with self._lock:
            while not self._is_closed and len(self._all) < workers:
                self._idle.add(slot := self._new_slot())
                slot.start()

    def call(self, method: str, *args: object, timeout: float, kinds: tuple[FailureKind, FailureKind]) -> Any:
        with self._lock:
            if self._is_closed:
                return Failure(FailureKind.INTERRUPTED)
            slot = next((each for each in self._all if each in self._idle), None) or self._new_slot()
            self._idle.discard(slot)
        try:
            return slot.call(method, *args, timeout=timeout, kinds=kinds)
        finally:
            self._idle.add(slot)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for slot in self._all:
            slot.interrupt()
        for slot in self._all:
            slot.close()

    def _new_slot(self) -> Slot:
        self._all.append(Slot(partial(self._make, len(self._all))))
        return self._all[-1]
