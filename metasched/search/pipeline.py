"""Moves candidates through the builder and the runner, so that neither waits for the model."""

import math
import numbers
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from metasched.codegen.source import Binary
from metasched.errors import ArgumentError
from metasched.search.interfaces import Builder, Candidate, Failure, FailureKind, Runner


class Outcome(NamedTuple):
    candidate: Candidate
    result: float | Failure
    binary: Binary | None = None


class Pipeline:
    def __init__(self, builder: Builder, runner: Runner) -> None:
        self._builder, self._runner = builder, runner
        self._builds, self._runs = ThreadPoolExecutor(builder.slots), ThreadPoolExecutor(1)
        self._finished: queue.Queue[Outcome | BaseException] = queue.Queue()
        self._lock, self._stopped = threading.Lock(), False
        self._building = 0
        self._built: list[tuple[Candidate, Binary]] = []
        self.in_flight = 0
        self.best_us: float | None = None

    @property
    def batch_size(self) -> int:
        return max(8, 2 * self._builder.slots)

    @property
    def is_hungry(self) -> bool:
        """Whether it is time to propose more. On shared cores, that must wait until measuring is over."""
        return self.in_flight <= (0 if self._runner.shares_cores else self._builder.slots * 3 // 2)

    def submit(self, candidates: Sequence[Candidate]) -> None:
        self.in_flight += len(candidates)
        with self._lock:
            self._building += len(candidates)
        for candidate in candidates:
            self._start(self._builds, self._build, candidate)

    def next_outcome(self, timeout: float) -> Outcome | None:
        try:
            outcome = self._finished.get(timeout=timeout)
        except queue.Empty:
            return None
        if isinstance(outcome, BaseException):
            raise outcome
        self.in_flight -= 1
        return outcome

    def stop(self, grace_seconds: float) -> list[Outcome]:
        """Abandons the builds, gives the running measurement a moment, and returns what has finished."""
        with self._lock:
            self._stopped = True
        self._builds.shutdown(wait=False, cancel_futures=True)
        self._builder.interrupt()
        idle = self._runs.submit(lambda: None)
        while not _finishes(idle, grace_seconds):
            self._runner.interrupt()
            grace_seconds = 0.1
        self._runs.shutdown()
        self._builds.shutdown()
        finished = (self._finished.get() for _ in range(self._finished.qsize()))
        return [outcome for outcome in finished if isinstance(outcome, Outcome)]

    def _start(self, pool: ThreadPoolExecutor, job: Callable[..., None], *args: object) -> None:
        def report(future: Future[None]) -> None:
            if not future.cancelled() and (error := future.exception()):
                self._finished.put(error)

        pool.submit(job, *args).add_done_callback(report)

    def _build(self, candidate: Candidate) -> None:
        built = self._builder.build(candidate.trace)
        with self._lock:
            self._building -= 1
            if isinstance(built, Failure):
                self._report(Outcome(candidate, built))
            else:
                self._built.append((candidate, built))
            if not self._stopped and not (self._runner.shares_cores and self._building):
                for ready in self._built:
                    self._start(self._runs, self._measure, *ready)
                self._built = []

    def _measure(self, candidate: Candidate, binary: Binary) -> None:
        if not self._stopped:
            result = self._runner.measure(binary, self.best_us)
            if not isinstance(result, Failure) and not (isinstance(result, numbers.Real) and 0 < result < math.inf):
                raise ArgumentError(f"a runner's measure must give microseconds or a Failure, not {result!r:.80}")
            self._report(Outcome(candidate, result if isinstance(result, Failure) else float(result), binary))

    def _report(self, outcome: Outcome) -> None:
        if not (isinstance(outcome.result, Failure) and outcome.result.kind is FailureKind.INTERRUPTED):
            self._finished.put(outcome)


def _finishes(future: Future[None], seconds: float) -> bool:
    try:
        future.result(seconds)
    except TimeoutError:
        return False
    return True
