"""What the search needs from its replaceable parts."""

import random
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from enum import StrEnum
from typing import Any, NamedTuple, Protocol, runtime_checkable

from metasched.codegen.source import Binary, Source
from metasched.compute.workload import Workload
from metasched.hardware.target import Target
from metasched.plan.planner import Plan
from metasched.schedule.recorder import Decision
from metasched.schedule.sketch import Sketch
from metasched.schedule.trace import Trace
from metasched.vendor import GENERATED

BUILDS_PER_STATION = 24  # further cores would only queue up candidates that an older model chose
_BRIEF_US, _FEW_RESULTS = 40, 2**17


def is_brief(workload: Workload, time_us: float) -> bool:
    """Whether it is as a decoding step's kernels are, whose times depend much on their neighbours.

    The backend may then take one that lost its race.
    """
    results = (x for x in workload.outputs if x not in workload.updated)
    return time_us <= _BRIEF_US and sum(int(x.size) for x in results) <= _FEW_RESULTS


class Candidate(NamedTuple):
    sketch: Sketch
    decisions: tuple[Decision, ...]
    plan: Plan

    @property
    def trace(self) -> Trace:
        return self.sketch.trace.decided(self.decisions)


class FailureKind(StrEnum):
    BUILD = "build error"
    BUILD_TIMEOUT = "build timeout"
    CRASH = "crash"
    TIMEOUT = "timeout"
    WRONG = "wrong result"
    LOST = "machine failure"  # the machine, its memory or its disk failed, so the candidate is tried again
    UNAVAILABLE = "library unavailable"
    INTERRUPTED = "interrupted"  # the search stopped first, which says nothing about the candidate

    @property
    def is_blameless(self) -> bool:
        return self in (FailureKind.LOST, FailureKind.UNAVAILABLE, FailureKind.INTERRUPTED)


class Failure(NamedTuple):
    kind: FailureKind
    detail: str = ""


class Race(NamedTuple):
    """Times in microseconds, taken in turns so that they can be compared.

    The fastest of each origin has had all checks, and so has each that `is_brief`.
    """

    latencies: list[float]
    baseline_us: float | None = None
    baseline: str | None = None  # the library's name


class Pick(NamedTuple):
    """Has a builder choose a workload's first candidate as well as build it, so that many are chosen side by side."""

    choose: Callable[[Workload, Target], Trace | None]
    origin: str = GENERATED


class Picked(NamedTuple):
    trace: Trace
    binary: Binary


Recipe = Trace | Source | Pick
Mutator = Callable[[Sketch, Sequence[Decision], random.Random], Sequence[Decision] | None]


@runtime_checkable
class CostModel(Protocol):
    def update(self, plans: Sequence[Plan], latencies: Sequence[float | None]) -> None:
        """Learns from the measurements so far, or a sample of them. None stands for a failure."""

    def predict(self, plans: Sequence[Plan]) -> Sequence[float]:
        """A rough time for each plan, in any unit."""


class Strategy(Protocol):
    def propose(self, count: int) -> list[Candidate]:
        """Up to `count` candidates that are new; none once the space is exhausted."""

    def observe(self, candidate: Candidate, latency_us: float | None) -> None: ...

    def suggest(self, traces: Sequence[Trace]) -> None:
        """Tells it what has won for other workloads."""


class Builder(Protocol):
    """Called from several threads at once."""

    def build(self, workload: Workload, target: Target, recipe: Recipe) -> Binary | Picked | Failure: ...

    def close(self) -> None:
        """Ends the builds in progress, and refuses further ones."""


@runtime_checkable
class Runner(Protocol):
    """Called from one thread at a time. A class that derives from it need only define `measure`."""

    def prepare(self) -> Failure | None:
        """Does what is slow before the first measurement. Other runners may be measuring meanwhile."""
        return None

    @abstractmethod
    def measure(self, binary: Binary, best_us: float | None) -> float | Failure:
        """Checks a kernel's result, and then times it: roughly, if it is far behind `best_us`."""

    def race(self, binaries: Sequence[Binary], best_us: float, seconds: float) -> Race | Failure:
        """Checks and times kernels of about the same speed, in turns, for about `seconds`."""
        results = [self.measure(binary, best_us) for binary in binaries]
        failures = (result for result in results if isinstance(result, Failure))
        return next(failures, None) or Race([result for result in results if not isinstance(result, Failure)])

    def interrupt(self) -> None:
        """Ends the measurement in progress, if there is one."""
        return

    def close(self) -> None:
        return


class Machine(NamedTuple):
    id: str
    build_slots: int
    stations: Mapping[str, str]  # the id and the name of each place where it measures: a GPU, or its cores
    hosts_driver: bool = False
    name: str = "this machine"


class Farm(Protocol):
    """Machines that build and measure for one target. They may come and go."""

    target: Target

    def machines(self) -> Sequence[Machine]: ...

    def build(self, machine: str, workload: Workload, recipe: Recipe) -> Future[Any]:
        """What a `Builder` gives. An exception says that the machine cannot build at all."""

    def call(self, station: str, method: str, *args: object) -> Future[Any]:
        """Calls `prepare`, `measure`, `race` or `release` with a workload first, or `interrupt`."""

    def search(self, machine: str, workload: Workload, request: object) -> Future[Any]:
        """What `Searchers` give, in a process of that machine, or a `Failure`."""

    def want(self, devices: int) -> None:
        """Tells a farm that can grow how many devices would be of use."""

    def stop_builds(self) -> None: ...

    def close(self) -> None: ...
