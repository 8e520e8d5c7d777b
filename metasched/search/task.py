"""One workload's search, from the records of earlier runs to a winner that has been timed again."""

import heapq
import math
import numbers
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from metasched.codegen.source import Binary, Source
from metasched.compute.workload import Workload
from metasched.database import Database, Record, Winner
from metasched.errors import ArgumentError, TuningError, TuningWarning
from metasched.schedule.trace import Trace
from metasched.search.interfaces import Candidate, Failure, FailureKind, Race, Strategy
from metasched.search.pipeline import Answer, Job, Pipeline
from metasched.search.sampler import Sampler

_FINALISTS, _FINALIST_MARGIN = 6, 1.15
_STAND_INS = 2  # earlier candidates that are built again beside a stored winner, in case it fails
_HOPELESS_FAILURES = 24  # with no success among them
_REMEMBERED = 2048  # of the records of earlier runs, so many of the best and of the latest teach the model


@dataclass
class Progress:
    started: float
    earlier_trials: int = 0  # those in the database that this run did not make
    trials: int = 0  # of this run
    best_us: float | None = None
    failures: Counter[str] = field(default_factory=Counter)
    stopped_because: str = ""
    is_stored: bool = True  # whether the database has all that was found

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started


class Finalist(NamedTuple):
    latency_us: float
    trace: Trace
    binary: Binary

    @property
    def winner(self) -> Winner:
        return Winner(self.trace, self.latency_us, self.binary.source)


@dataclass(eq=False)
class Task:
    workload: Workload
    sampler: Sampler
    strategy: Strategy
    progress: Progress
    count: float = 1  # how often the workload is used
    floor_us: float = 0  # what no kernel will beat

    def __post_init__(self) -> None:
        self.finalists: list[Finalist] = []
        self.race: Race | None = None
        self.error: BaseException | None = None
        self.in_flight = self.stale = 0  # `stale` counts the trials since the best last improved
        self.is_exhausted = False
        self._target, self._last_failure, self._stored = self.sampler.target, "", 0
        self._unsaved: list[Record] = []
        self._saved_best: Finalist | None = None
        self._retimed: list[Trace] = []  # a stored winner with one of these traces gives way to ours
        self._suspects: list[Trace] = []  # finalists that failed alone
        self._withdrawn: list[Trace] = []

    def start(self, pipeline: Pipeline, database: Database, post: Callable[[Callable[[], None]], None]) -> None:
        """Goes on from what the database holds. `post` has a function called on the search's own thread."""
        self._pipeline, self._database, self._post = pipeline, database, post
        self.count_earlier_trials()
        records = database.records(self.workload, self._target, _REMEMBERED)
        for record in records:
            if candidate := self.sampler.recognise(record.trace):
                self.strategy.observe(candidate, record.latency_us)
        failed = {record.trace for record in records if record.failure}
        timed = [(r.latency_us, r.trace) for r in records if r.latency_us is not None and r.trace not in failed]
        fastest = heapq.nsmallest(_STAND_INS, timed, key=lambda pair: pair[0])
        stored = database.winner(self.workload, self._target)
        # The winner has won a race, so a better time of another was probably luck. The next race will tell.
        least_us = math.nextafter(stored.latency_us, math.inf) if stored else 0
        recipes: dict[Trace, tuple[float, Trace | Source]] = {t: (max(us, least_us), t) for us, t in fastest}
        if stored:
            recipes[stored.trace] = stored.latency_us, stored.source
        self._resuming = len(recipes)
        for trace, (latency, recipe) in recipes.items():
            self._ask("build", (recipe,), partial(self._resumed, latency, trace))

    def count_earlier_trials(self) -> None:
        """Another tuner may be adding to them."""
        self.progress.earlier_trials = self._database.count(self.workload, self._target) - self._stored

    def reason_to_stop(self, trials: float, is_late: bool) -> str | None:
        """However small the budget, the search goes on until it has one kernel that works."""
        if self.error:
            return "its machines keep failing"
        is_spent = self.progress.earlier_trials + self.progress.trials >= trials
        if self.finalists and (is_spent or is_late) and not self._resuming:
            return "the trials are spent" if is_spent else "the time is spent"
        if not self.finalists and self.progress.trials >= _HOPELESS_FAILURES:
            return "every candidate failed"
        return "the space is exhausted" if self.is_exhausted and not self.in_flight else None

    def room(self, trials: float) -> float:
        """How many more candidates may be proposed now."""
        remaining = trials - self.progress.earlier_trials - self.progress.trials
        return 0 if self.is_exhausted or self._resuming else max(remaining, 1) - self.in_flight

    def propose(self, count: int) -> None:
        batch = self.strategy.propose(count)
        self.is_exhausted = not batch
        for candidate in batch:
            if not self._database.has(self.workload, self._target, trace := candidate.trace):
                self.in_flight += 1
                job = Job(self.workload, "build", partial(tuple, [trace]), partial(self._built, candidate, trace))
                self._pipeline.submit(job)

    def start_race(self, seconds: float) -> None:
        """Times the finalists again, in turns: the best of many noisy times is partly luck."""
        if self.finalists and not self.error:
            close = [
                each for each in self.finalists if each.latency_us <= self.finalists[0].latency_us * _FINALIST_MARGIN
            ]
            arguments = [each.binary for each in close], close[0].latency_us, seconds
            self._ask("race", arguments, partial(self._raced, close))

    @property
    def has_news(self) -> bool:
        return bool(self._unsaved or self._withdrawn) or self._saved_best is not next(iter(self.finalists), None)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Writes its news, which are kept if the commit fails. The best goes too, in case the run is killed."""
        were_new = [self._database.add(self.workload, self._target, record) for record in self._unsaved]
        for trace in self._withdrawn:
            self._database.drop_winner(self.workload, self._target, trace)
        if self.finalists and self.finalists[0] is not self._saved_best:
            self._database.offer_winner(self.workload, self._target, self.finalists[0].winner, self._retimed)
        yield
        self._stored = self.progress.trials
        self._unsaved, self._withdrawn, self._saved_best = [], [], next(iter(self.finalists), None)
        if not all(were_new):  # another tuner has measured the same, which must count once
            self.count_earlier_trials()

    def why_nothing_works(self) -> BaseException:
        def counted(counter: Counter[str]) -> str:
            return ", ".join(f"{reason} ({count})" for reason, count in counter.most_common(4))

        start = f"no correct kernel was found for {self.workload} on {self._target}"
        if self.error:
            return self.error
        if self.progress.failures:
            return TuningError(f"{start}: {counted(self.progress.failures)}. The last was {self._last_failure}")
        if not self.is_exhausted:
            return TuningError(f"{start}: the search stopped first ({self.progress.stopped_because})")
        if self.sampler.rejections:
            return TuningError(f"{start}: every candidate was rejected, for {counted(self.sampler.rejections)}")
        return TuningError(f"{start}: the database holds a failure for every candidate; try another database")

    def _ask(self, method: str, args: tuple[Any, ...], then: Callable[[Answer], None]) -> None:
        self.in_flight += 1
        self._pipeline.submit(Job(self.workload, method, lambda: args, partial(self._later, then)))

    def _later(self, then: Callable[[Answer], None], answer: Answer) -> None:
        def land() -> None:
            self.in_flight -= 1
            if isinstance(answer.result, BaseException):
                self.error = self.error or answer.result
            else:
                then(answer)

        self._post(land)

    def _built(self, candidate: Candidate, trace: Trace, answer: Answer) -> None:
        """On the pipeline's thread, so that a measurement does not wait for the search."""
        binary = answer.result
        record = partial(self._later, partial(self._record, candidate, trace, binary))
        if isinstance(binary, Binary):
            self._pipeline.submit(Job(self.workload, "measure", lambda: (binary, self.progress.best_us), record))
        else:
            record(answer)

    def _resumed(self, latency_us: float, trace: Trace, answer: Answer) -> None:
        self._resuming -= 1
        if isinstance(answer.result, Binary):
            self._admit(Finalist(latency_us, trace, answer.result))
        elif answer.result.kind is FailureKind.BUILD:
            self._retimed.append(trace)

    def _record(self, candidate: Candidate, trace: Trace, binary: Binary, answer: Answer) -> None:
        result, station = answer
        if isinstance(result, Failure) and result.kind.is_blameless:
            if result.kind is FailureKind.LOST:
                self._note(result, candidate.sketch.name)
            return
        self.progress.trials += 1
        self.stale += 1
        if not isinstance(result, Failure):
            latency = _microseconds(result)
            self.stale *= latency > 0.99 * (self.progress.best_us or math.inf)
            self.strategy.observe(candidate, latency)
            self._admit(Finalist(latency, trace, binary))
            self._unsaved.append(Record(trace, latency, station=station))
            return
        self._note(result, candidate.sketch.name)
        self.strategy.observe(candidate, None)
        self._unsaved.append(Record(trace, None, *result, station))

    def _note(self, failure: Failure, which: str) -> None:
        self.progress.failures[failure.kind] += 1
        self._last_failure = f"{failure.kind}: {failure.detail}"
        if self.progress.failures[failure.kind] > 1:
            return
        if failure.kind is FailureKind.WRONG:
            warn(
                f"compiler fault: a candidate ({which}) for {self.workload} gave a wrong result"
                f" ({failure.detail}) and was rejected; please report this, with its trace from the database"
            )
        elif failure.kind is FailureKind.LOST:
            warn(f"a candidate for {self.workload} was given up after several tries: {failure.detail}")

    def _admit(self, finalist: Finalist) -> None:
        self.finalists = sorted([*self.finalists, finalist], key=lambda each: each.latency_us)[:_FINALISTS]
        self.progress.best_us = self.finalists[0].latency_us

    def _crown(self, finalist: Finalist) -> None:
        self._retimed += [*self._suspects, *(each.trace for each in self.finalists)]
        self.finalists = []
        self._admit(finalist)

    def _raced(self, close: list[Finalist], answer: Answer) -> None:
        if isinstance(race := answer.result, Race):
            self.race = race
            retimed = (finalist._replace(latency_us=_microseconds(new)) for finalist, new in zip(close, race.latencies))
            self._crown(min(retimed, key=lambda each: each.latency_us))
        elif not race.kind.is_blameless:
            self._try_alone()

    def _try_alone(self) -> None:
        """A race failed as a whole, so the winner is the best finalist that still passes on its own."""
        if self.finalists:
            self._ask("measure", (self.finalists[0].binary, self.finalists[0].latency_us), self._tried_alone)

    def _tried_alone(self, answer: Answer) -> None:
        (result, station), best = answer, self.finalists[0]
        if not isinstance(result, Failure):
            self._crown(best._replace(latency_us=_microseconds(result)))
        elif not result.kind.is_blameless:
            self._suspects.append(self.finalists.pop(0).trace)
            self._note(result, "a finalist")
            if result.kind is not FailureKind.TIMEOUT:  # that may be only a busy machine, and withdraws nothing
                self._unsaved.append(Record(best.trace, None, *result, station))
                self._withdrawn.append(best.trace)
            self._try_alone()


def warn(message: str) -> None:
    warnings.warn(message, TuningWarning, stacklevel=2)


def _microseconds(result: object) -> float:
    if not (isinstance(result, numbers.Real) and 0 < float(result) < math.inf):
        raise ArgumentError(f"a runner's measure must give microseconds or a Failure, not {result!r:.80}")
    return float(result)
