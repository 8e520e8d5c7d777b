"""One workload's jobs on the farm. Their answers are taken in on the search's own thread."""

import math
import numbers
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from metasched.codegen.source import Source
from metasched.compute.workload import Workload
from metasched.errors import ArgumentError
from metasched.schedule.trace import Trace
from metasched.search.dispatcher import Answer, Dispatcher, Job
from metasched.search.progress import Progress
from metasched.vendor import CUTLASS

Post = Callable[[Callable[[], None]], None]  # has a function called on the search's own thread


class Jobs:
    def __init__(self, workload: Workload, progress: Progress) -> None:
        self._workload, self._progress = workload, progress
        self.in_flight = 0
        self.error: BaseException | None = None  # the first that kept one from running

    def connect(self, dispatcher: Dispatcher, post: Post) -> None:
        self.dispatcher, self.post = dispatcher, post

    def ask(self, method: str, args: tuple[Any, ...], then: Callable[[Answer], None]) -> None:
        self.begin(Job(self._workload, method, lambda: args, partial(self.finish, then)))

    def begin(self, job: Job) -> None:
        """It is in flight until it, or a job that it leads to, calls `finish`."""
        self.in_flight += 1
        self.dispatcher.submit(job)

    def finish(self, then: Callable[[Answer], None], answer: Answer) -> None:
        def land() -> None:
            self.in_flight -= 1
            self._unless_error(then, answer)

        self.post(land)

    def build_library(self, recipe: Trace | Source, then: Callable[[Answer], None]) -> None:
        """The search does not wait for it, so it is not counted as in flight."""

        def land(answer: Answer) -> None:
            if not self._progress.stopped_because:
                self._progress.unbuilt -= Counter([recipe.origin])
                self._unless_error(then, answer)

        def landed(answer: Answer) -> None:
            self.post(partial(land, answer))

        self._progress.unbuilt[recipe.origin] += 1
        self.dispatcher.submit(Job(self._workload, "build", lambda: (recipe,), landed, recipe.origin == CUTLASS))

    def _unless_error(self, then: Callable[[Answer], None], answer: Answer) -> None:
        if isinstance(answer.result, BaseException):
            self.error = self.error or answer.result
        else:
            then(answer)


def microseconds(result: object) -> float:
    if not (isinstance(result, numbers.Real) and 0 < float(result) < math.inf):
        raise ArgumentError(f"a runner's measure must give microseconds or a Failure, not {result!r:.80}")
    return float(result)
