"""Shares one budget among the graphs of a model, which come one by one with no word of how many will follow."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch._inductor import list_mode_options

from metasched.api.request import Request
from metasched.errors import ArgumentError, unknown
from metasched.search.budget import Budget

QUICK_SECONDS, THOROUGH_SECONDS = 20.0, 120.0
_MOST_SHARE = 3 / 4  # of what is left, since another graph may follow
_SHARE_OF_WORKLOAD = 1 / 8  # of the budget, so that a small first graph leaves most of it
_LEAST_SECONDS = 0.5  # a shorter search would only take longer than a first pick


def seconds_of(mode: str) -> float:
    modes = list_mode_options()
    if mode not in list(modes):
        raise ArgumentError(unknown("mode", mode, modes))
    return THOROUGH_SECONDS if modes[mode].get("max_autotune") else QUICK_SECONDS


class _Settling(Request):
    """Its seconds are a limit that no user has asked to have spent."""

    def budget(self, workloads: int = 1) -> Budget:
        return super().budget(workloads)._replace(may_settle=True)


class Model:
    """What the graphs of one `torch.compile` share."""

    def __init__(self, seconds: float) -> None:
        self.seconds = self._granted = self._left = seconds
        self._searched_us = 0.0  # the estimated time of the graphs that were searched
        self._uses: dict[object, Mapping[str, int]] = {}  # of each graph, by key

    def start_again(self) -> None:
        """Dynamo traces it from the start. Other shapes may matter most, as a decoding step's do after the prompt's.

        So a spent budget is renewed, by half as much each time: all recompiles together add at most one budget.
        """
        if self._left < self._granted / 2:
            self._granted = self._left = self._granted / 2
        self._searched_us, self._uses = 0.0, {}

    def counted(self, graph: object, uses: Mapping[str, int]) -> Counter[str]:
        """The uses of each workload by all graphs so far, with this one."""
        self._uses[graph] = uses
        return sum(map(Counter, self._uses.values()), Counter[str]())

    @contextmanager
    def spending(self, request: Request, workloads: int, work_us: float, is_whole: bool) -> Iterator[Request]:
        """Gives the request with a graph's share, and takes the time of its search off what is left."""
        seconds = self._left if is_whole else self._share(workloads, work_us)
        self._searched_us += work_us
        with self.counting():
            if seconds < _LEAST_SECONDS:
                yield request._replace(trials=0)
            else:
                yield _Settling(*request._replace(seconds=seconds))

    @contextmanager
    def counting(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self._left -= time.monotonic() - started

    def _share(self, workloads: int, work_us: float) -> float:
        """As much work is expected after a graph as came before it or, after the first, as is in it."""
        share = work_us / (work_us + self._searched_us) if self._searched_us else 1 / 2
        return min(self._left * min(share, _MOST_SHARE), self.seconds * _SHARE_OF_WORKLOAD * workloads)
