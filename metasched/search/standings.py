"""What one workload's search has found, and how much of that the database has yet to hear."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from metasched.compute.workload import Workload
from metasched.database import Database, Record
from metasched.hardware.target import Target
from metasched.schedule.trace import Trace
from metasched.search.finalists import Finalist, champions, shortlist
from metasched.search.progress import Progress


class Standings:
    def __init__(self, workload: Workload, target: Target, progress: Progress) -> None:
        self._workload, self._target, self._progress = workload, target, progress
        self.finalists: list[Finalist] = []
        self.first_admitted = math.inf  # by the monotonic clock
        self.stale, self._last_gain_us = 0, math.inf  # the trials since the best gained 1%, and its time then
        self.unchecked: set[Trace] = set()  # from the database, and not run since
        self.retimed: list[Trace] = []  # a stored winner with one of these traces gives way to ours
        self.suspects: list[Trace] = []  # finalists that failed alone
        self.unsaved: list[Record] = []
        self._withdrawn: list[Trace] = []
        self._saved: list[Finalist] = []
        self._stored = 0  # of this run's trials

    @property
    def champions(self) -> list[Finalist]:
        """The best of each origin, the winner first."""
        return champions(self.finalists)

    @property
    def is_unchecked(self) -> bool:
        return bool(self.finalists) and self.finalists[0].trace in self.unchecked

    def admit(self, finalist: Finalist) -> None:
        if finalist.latency_us <= 0.99 * self._last_gain_us:
            self.stale, self._last_gain_us = 0, finalist.latency_us
        self.finalists = shortlist([*self.finalists, finalist])
        self._progress.best_us = self.finalists[0].latency_us
        self.first_admitted = min(self.first_admitted, time.monotonic())

    def crown(self, retimed: list[Finalist]) -> None:
        origins = {each.trace.origin for each in retimed}
        self.retimed += [*self.suspects, *(each.trace for each in self.finalists if each.trace.origin in origins)]
        self.finalists = champions(retimed)
        self._progress.best_us, self._saved = self.finalists[0].latency_us, []

    def withdraw(self, failed: Record) -> None:
        """It is no longer to be the database's winner."""
        self.unsaved.append(failed)
        self._withdrawn.append(failed.trace)

    def count_earlier_trials(self, database: Database) -> None:
        """Another tuner may be adding to them."""
        self._progress.earlier_trials = database.count(self._workload, self._target) - self._stored

    @property
    def has_news(self) -> bool:
        return bool(self.unsaved or self._withdrawn) or self._saved != self.champions

    @contextmanager
    def saving(self, database: Database) -> Iterator[None]:
        """Writes its news, which are kept if the commit fails. The best goes too, in case the run is killed."""
        were_new = [database.add(self._workload, self._target, record) for record in self.unsaved]
        for trace in self._withdrawn:
            database.drop_winner(self._workload, self._target, trace)
        for champion in (each for each in self.champions if each not in self._saved):
            database.offer_winner(self._workload, self._target, champion.winner, self.retimed)
        yield
        self._stored = self._progress.trials
        self.unsaved, self._withdrawn, self._saved = [], [], self.champions
        if not all(were_new):  # another tuner has measured the same, which must count once
            self.count_earlier_trials(database)
