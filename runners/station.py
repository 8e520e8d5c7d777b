"""A station: one GPU, or one machine's cores, with a runner for each workload that is measured there."""

import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from metasched.compute.workload import Workload
from metasched.errors import ArgumentError
from metasched.hardware.target import Target
from metasched.search.interfaces import Failure, FailureKind, Runner

RunnerFactory = Callable[[Workload, Target], Runner]


def station_name(target: Target) -> str:
    """What a record says of where it was measured."""
    return socket.gethostname() + (f", GPU {target.selector}" if target.is_gpu else "")


class Station:
    """Its methods may be called from several threads. Things are timed one at a time, in the order of asking."""

    def __init__(self, target: Target, make_runner: RunnerFactory) -> None:
        self._target, self._make_runner = target, make_runner
        self._runners: dict[str, Runner] = {}
        self.timing, self._making = ThreadPoolExecutor(1), threading.Lock()
        self._current: Runner | None = None
        self._interrupts = 0

    def prepare(self, workload: Workload) -> Failure | None:
        return self._runner(workload).prepare()

    def time(self, method: str, *args: Any) -> Future[Any]:
        """Queues a measurement or a race. The first of `args` is its workload."""
        return self.timing.submit(self._timed, self._interrupts, method, *args)

    def interrupt(self) -> None:
        """Ends the measurement that is running, and those that wait for it."""
        self._interrupts += 1
        if runner := self._current:
            runner.interrupt()

    def release(self, workload: Workload) -> None:
        with self._making:
            runner = self._runners.pop(workload.key, None)
        if runner:
            runner.close()

    def close(self) -> None:
        with self._making:
            runners, self._runners = list(self._runners.values()), {}
        for runner in runners:
            runner.close()

    def _runner(self, workload: Workload) -> Runner:
        with self._making:
            if workload.key not in self._runners:
                runner: object = self._make_runner(workload, self._target)
                if not isinstance(runner, Runner):
                    raise ArgumentError(f"{runner!r:.80} is not a runner; derive it from ms.extend.Runner")
                self._runners[workload.key] = runner
            return self._runners[workload.key]

    def _timed(self, interrupts: int, method: str, workload: Workload, *args: Any) -> Any:
        if self._interrupts != interrupts:
            return Failure(FailureKind.INTERRUPTED)
        self._current = self._runner(workload)
        try:
            return getattr(self._current, method)(*args)
        finally:
            self._current = None
