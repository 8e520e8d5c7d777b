"""One workload's search, from the records of earlier runs to a winner that has been timed again."""

import math
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from metasched.codegen.source import Binary
from metasched.compute.workload import Workload
from metasched.database import Database, Record, Winner
from metasched.errors import TuningError, TuningWarning
from metasched.schedule.trace import Trace
from metasched.search.interfaces import Builder, Failure, FailureKind, Race, Runner, Strategy
from metasched.search.interrupt import deferred_interrupt
from metasched.search.pipeline import Outcome, Pipeline
from metasched.search.sampler import Sampler

_FINALISTS, _FINALIST_MARGIN = 6, 1.15
_MOST_RACE_SECONDS = 1.0
_HOPELESS_FAILURES = 24  # with no success among them
_POLL_SECONDS = 0.1


class Budget(NamedTuple):
    seconds: float | None  # of this run
    trials: int | None  # in all, with those in the database


@dataclass
class Progress:
    started: float
    earlier_trials: int = 0
    trials: int = 0  # of this run
    best_us: float | None = None
    failures: Counter[str] = field(default_factory=Counter)
    stopped_because: str = ""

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


@dataclass
class Tuner:
    workload: Workload
    sampler: Sampler
    strategy: Strategy
    builder: Builder
    runner: Runner
    database: Database
    budget: Budget
    progress: Progress
    report: Callable[[Progress], None]

    def __post_init__(self) -> None:
        self._target = self.sampler.target
        self._finalists: list[Finalist] = []
        self._last_failure = ""

    def run(self) -> tuple[Finalist, Race | None]:
        """The winner, and the final race if there was time and need for one."""
        self._resume()
        pipeline, race = Pipeline(self.builder, self.runner), None
        try:
            try:
                with deferred_interrupt() as check_interrupt:
                    self.progress.stopped_because = self._search(pipeline, check_interrupt)
            finally:
                for outcome in pipeline.stop(grace_seconds=0.5):
                    self._record(outcome)
            race = self._race()
        except KeyboardInterrupt:
            if not self._finalists:
                raise
            self.progress.stopped_because = "interrupted"
        if not self._finalists:
            raise TuningError(self._why_nothing_works())
        return self._finalists[0], race

    def _resume(self) -> None:
        records = self.database.records(self.workload, self._target)
        self.progress.earlier_trials = len(records)
        for record in records:
            if candidate := self.sampler.recognise(record.trace):
                self.strategy.observe(candidate, record.latency_us)
        # If the winner is damaged, the best record stands in for it.
        stored = self.database.winner(self.workload, self._target)
        failed = {record.trace for record in records if record.failure}
        timed = [(r.latency_us, r.trace) for r in records if r.latency_us is not None and r.trace not in failed]
        if stored or timed:
            latency, trace = (stored.latency_us, stored.trace) if stored else min(timed, key=lambda pair: pair[0])
            if isinstance(binary := self.builder.build(stored.source if stored else trace), Binary):
                self._admit(Finalist(latency, trace, binary), is_stored=bool(stored))

    def _search(self, pipeline: Pipeline, check_interrupt: Callable[[], None]) -> str:
        seconds, trials = (math.inf if limit is None else limit for limit in self.budget)
        deadline = seconds - 2 * self._race_seconds
        exhausted = False
        while True:
            self.report(self.progress)
            check_interrupt()
            pipeline.best_us = self.progress.best_us
            remaining = trials - self.progress.earlier_trials - self.progress.trials
            if self._finalists and (remaining <= 0 or self.progress.seconds >= deadline):
                return "the trials are spent" if remaining <= 0 else "the time is spent"
            if not self._finalists and self.progress.trials >= _HOPELESS_FAILURES:
                return "every candidate failed"
            # However small the budget, the search goes on until it has one kernel that works.
            wanted = min(pipeline.batch_size, max(remaining, 1) - pipeline.in_flight)
            if pipeline.is_hungry and wanted > 0 and not exhausted:
                batch = self.strategy.propose(int(wanted))
                exhausted = not batch
                pipeline.submit(batch)
            if exhausted and not pipeline.in_flight:
                return "the space is exhausted"
            timeout = _POLL_SECONDS
            while outcome := pipeline.next_outcome(timeout):
                self._record(outcome)
                timeout = 0

    @property
    def _race_seconds(self) -> float:
        return min(_MOST_RACE_SECONDS, (self.budget.seconds or 10) / 20)

    def _record(self, outcome: Outcome) -> None:
        candidate, result, binary = outcome
        trace = candidate.trace
        self.progress.trials += 1
        self.strategy.observe(candidate, None if isinstance(result, Failure) else result)
        if isinstance(result, Failure):
            self.database.add(self.workload, self._target, Record(trace, None, result.kind, result.detail))
            self._note(result, candidate.sketch.name)
        else:
            assert binary is not None
            self._admit(Finalist(result, trace, binary))
            self.database.add(self.workload, self._target, Record(trace, result))

    def _note(self, failure: Failure, which: str) -> None:
        self.progress.failures[failure.kind] += 1
        self._last_failure = f"{failure.kind}: {failure.detail}"
        if failure.kind is FailureKind.WRONG and self.progress.failures[failure.kind] == 1:
            warnings.warn(
                f"compiler fault: a candidate ({which}) for {self.workload} gave a wrong result"
                f" ({failure.detail}) and was rejected; please report this, with its trace from the database",
                TuningWarning,
                stacklevel=2,
            )

    def _admit(self, finalist: Finalist, is_stored: bool = False) -> None:
        self._finalists = sorted([*self._finalists, finalist], key=lambda each: each.latency_us)[:_FINALISTS]
        if self._finalists[0] is finalist:
            self.progress.best_us = finalist.latency_us
            if not is_stored:  # at once, so that a run that is killed still leaves its best kernel
                self.database.set_winner(self.workload, self._target, finalist.winner)

    def _race(self) -> Race | None:
        """Times the finalists again, in turns: the best of many noisy times is partly luck."""
        if not self._finalists:
            return None
        close = [f for f in self._finalists if f.latency_us <= self._finalists[0].latency_us * _FINALIST_MARGIN]
        race = self.runner.race([finalist.binary for finalist in close], close[0].latency_us, self._race_seconds)
        if isinstance(race, Failure):
            self._drop_the_guilty()
            return None
        retimed = (finalist._replace(latency_us=new) for finalist, new in zip(close, race.latencies))
        self._finalists = []
        self._admit(min(retimed, key=lambda each: each.latency_us))
        return race

    def _drop_the_guilty(self) -> None:
        """A race failed as a whole, so the winner is the best finalist that still passes on its own."""
        while self._finalists:
            best, *others = self._finalists
            result = self.runner.measure(best.binary, best.latency_us)
            if not isinstance(result, Failure):
                self._finalists = []
                self._admit(best._replace(latency_us=result))
                return
            self._finalists = others
            self._note(result, "a finalist")
            if result.kind is not FailureKind.TIMEOUT:  # that may be only a busy machine, and withdraws nothing
                self.database.add(self.workload, self._target, Record(best.trace, None, *result))
                self.database.drop_winner(self.workload, self._target, best.trace)

    def _why_nothing_works(self) -> str:
        def counted(counter: Counter[str]) -> str:
            return ", ".join(f"{reason} ({count})" for reason, count in counter.most_common(4))

        start = f"no correct kernel was found for {self.workload} on {self._target}"
        if self.progress.failures:
            return f"{start}: {counted(self.progress.failures)}. The last was {self._last_failure}"
        if self.sampler.rejections:
            return f"{start}: every candidate was rejected, for {counted(self.sampler.rejections)}"
        return f"{start}: the database holds a failure for every candidate; try another database"
