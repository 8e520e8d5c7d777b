"""The tuning loop: it shares a budget and a farm among the searches of one or more workloads."""

import math
import queue
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from metasched.database import Database
from metasched.errors import DatabaseError, Error
from metasched.search.budget import Budget, reason_to_settle
from metasched.search.dispatcher import Dispatcher
from metasched.search.failures import warn
from metasched.search.interfaces import BUILDS_PER_STATION, Farm
from metasched.search.interrupt import deferred_interrupt
from metasched.search.progress import INTERRUPTED
from metasched.search.schedulers import Scheduler, by_gain
from metasched.search.task import Task

_MOST_RACE_SECONDS = 1.0
_TURN_SECONDS = 0.2  # what a further round of races takes, beside its timings
_LEAST_BATCH, _MOST_BATCH, _SLOTS_PER_OPENING = 8, 512, 4
_SLIGHT = 0.005  # of the time of all workloads
_GROWTH_SECONDS = 60.0  # a cluster is asked to grow only if a new machine may come in time
_POLL_SECONDS = 0.1


@dataclass
class Tuner:
    """Afterwards each task has its winner first among its finalists, or says why it has none."""

    tasks: Sequence[Task]
    farm: Farm
    database: Database
    budget: Budget
    scheduler: Scheduler = by_gain
    report: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self._landed: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._trials = math.inf if self.budget.trials is None else self.budget.trials
        self._pace = 0  # the trials that ended while the last batch was being chosen
        self._thinking_seconds = 0.0  # what choosing it took
        self._fault: Error | None = None  # what ends the run early

    def run(self) -> None:
        with closing(Dispatcher(self.farm, [task.workload for task in self.tasks])) as self._dispatcher:
            try:
                try:
                    with deferred_interrupt() as check_interrupt:
                        self._search(check_interrupt)
                finally:
                    self._dispatcher.driver_is_done()  # it may have asked for the cores, and the race would give way
                    self._dispatcher.drain(grace_seconds=0.5)
                    self._land(0)
                self._race()
            except KeyboardInterrupt:
                if not any(task.finalists for task in self.tasks):
                    raise
                for task in self.tasks:
                    task.progress.stopped_because = INTERRUPTED
        self._save()
        if self._fault and not any(task.finalists for task in self.tasks):
            raise self._fault
        for task in self.tasks:
            task.progress.is_stored = not task.standings.has_news
        faults = self._fault, *(task.error for task in self.tasks if task.finalists)
        for fault in dict.fromkeys(map(str, filter(None, faults))):
            warn(f"the search stopped early, with the best so far: {fault}")

    def _search(self, check_interrupt: Callable[[], None]) -> None:
        for task in self.tasks:
            check_interrupt()
            task.start(self._dispatcher, self.database, self._landed.put, self._trials)
        while live := self._live_tasks():
            self.report()
            check_interrupt()
            self.farm.want(len(live) if self._seconds_left > _GROWTH_SECONDS else 0)
            (stations, slots), pace = self._capacity(), self._dispatcher.pace
            thinking_seconds = max(self._thinking_seconds, pace.thinking_seconds)
            # Enough to last while the next batch is chosen. An order may also wait for its workload's last one.
            reserve = max(slots // 2, self._pace, 2 * pace.thinking_seconds * pace.runs_per_second)
            # A first batch may be seconds away, so others are chosen meanwhile.
            coming = sum(task.under_way for task in live if not task.is_opening) - self._dispatcher.piled_up
            asking = self._asking(live, slots) if coming <= slots + stations + reserve else []
            if self._search_seconds_left <= thinking_seconds:  # another batch would come too late
                asking = [task for task in asking if task.lacks_kernel and not task.under_way]
            if asking and self._dispatcher.is_quiet_for_driver():
                started, ways = time.monotonic(), min(stations, sum(task.searches_elsewhere for task in live))
                self._propose(asking, max(_LEAST_BATCH, 2 * slots // max(ways, 1)))
                self._pace, self._thinking_seconds = self._landed.qsize(), time.monotonic() - started
            elif not asking:
                self._dispatcher.driver_is_done()
            self._land(0 if asking else _POLL_SECONDS)
        self.farm.want(0)

    def _asking(self, live: list[Task], slots: int) -> list[Task]:
        """First picks and first batches need cores, which they do not give up to workloads that hardly count."""
        opening, picking = sum(task.is_opening for task in live), sum(task.is_picking for task in live)
        may_open = not opening or opening + picking < slots // _SLOTS_PER_OPENING
        are_weighed = (opening or picking) and self.scheduler is by_gain
        least_us = _SLIGHT * sum(task.weight_us for task in self.tasks) if are_weighed else 0
        ready = (task for task in live if task.room > 0 and not task.is_opening)
        return [
            x for x in ready if (may_open or not x.is_new_elsewhere) and (x.lacks_kernel or x.weight_us >= least_us)
        ]

    def _live_tasks(self) -> list[Task]:
        is_late = self._search_seconds_left <= 0
        self._dispatcher.is_hurried = is_late
        for task in self.tasks:
            if not task.progress.stopped_because:
                reason = task.reason_to_stop(is_late) or self._reason_to_settle(task)
                task.progress.stopped_because = reason or (str(self._fault) if self._fault else "")
                if task.progress.stopped_because:
                    self._dispatcher.withdraw(task.workload)
                    if not task.needs_race:
                        self._dispatcher.release(task.workload)
        return [task for task in self.tasks if not task.progress.stopped_because]

    def _reason_to_settle(self, task: Task) -> str | None:
        """A library that is not yet timed may yet win."""
        if not self.budget.may_settle or not task.finalists or task.awaits_library:
            return None
        return reason_to_settle(task.finalists[0].latency_us, task.floor_us, task.standings.stale)

    def _propose(self, asking: list[Task], batch: int) -> None:
        # Every workload gets a kernel before any is improved.
        if lacking := [task for task in asking if task.lacks_kernel and not task.under_way]:
            task = lacking[0]
            batch = max(_LEAST_BATCH, batch // len(lacking))
        else:
            task = max([task for task in asking if task.finalists] or asking, key=self.scheduler)
            batch = max(_LEAST_BATCH, batch // 2) if task.is_new_elsewhere else batch  # so that more get one in time
            # Fast machines get larger batches, but none that is large beside what the search has learnt from.
            batch = max(batch, min(2 * self._pace, task.progress.trials // 4))
        try:
            if self.budget.trials is not None:
                task.standings.count_earlier_trials(self.database)
            if (room := task.room) > 0 and not task.reason_to_stop(is_late=False):
                task.propose(int(min(batch, room, _MOST_BATCH)))
        except DatabaseError as error:
            self._fault = error
        finally:
            self._dispatcher.driver_is_done()

    def _race(self) -> None:
        if self._dispatcher.fault:
            return
        for task in sorted(self.tasks, key=lambda each: -each.weight_us):  # time may run out
            if task.needs_race:
                task.final.start(self._race_seconds)
        optional = [task for task in self.tasks if not task.standings.is_unchecked]
        end = time.monotonic() + max(self._seconds_left, self._all_races_seconds)
        while any(task.jobs.in_flight for task in self.tasks if task.finalists) and not self._dispatcher.fault:
            self._land(_POLL_SECONDS)
            # A workload whose race has not begun by then keeps its best of the search, if that has been checked.
            if time.monotonic() > end and any(task.race for task in self.tasks):
                while optional:
                    self._dispatcher.withdraw(optional.pop().workload)

    def _land(self, timeout: float) -> None:
        """Takes in what has finished, and stores it in one transaction."""
        try:
            self._landed.get(timeout=timeout)()
            for _ in range(self._landed.qsize()):
                self._landed.get()()
        except queue.Empty:
            pass
        finally:
            if not isinstance(self._fault, DatabaseError):  # then there is one more try, at the end
                self._save()
        for fault in self._dispatcher.fault, *(task.error for task in self.tasks):
            if fault and not isinstance(fault, Error):
                raise fault
        if isinstance(self._dispatcher.fault, Error):
            self._fault = self._fault or self._dispatcher.fault

    def _save(self) -> None:
        try:
            if changed := [task for task in self.tasks if task.standings.has_news]:
                with ExitStack() as saving, self.database.transaction():
                    for task in changed:
                        saving.enter_context(task.standings.saving(self.database))
        except DatabaseError as error:
            self._fault = error

    def _capacity(self) -> tuple[int, int]:
        """The stations, and the builds that are worth running at once."""
        machines = self._dispatcher.machines
        stations = max(1, sum(len(machine.stations) for machine in machines))
        return stations, max(1, min(sum(machine.build_slots for machine in machines), BUILDS_PER_STATION * stations))

    @property
    def _seconds_left(self) -> float:
        return (self.budget.seconds or math.inf) - self.tasks[0].progress.seconds

    @property
    def _search_seconds_left(self) -> float:
        return self._seconds_left - self._race_seconds - self._all_races_seconds

    @property
    def _all_races_seconds(self) -> float:
        turns = min((self._race_rounds - 1) * _TURN_SECONDS, (self.budget.seconds or math.inf) / 10)
        return self._race_rounds * self._race_seconds + turns

    @property
    def _race_rounds(self) -> int:
        return math.ceil(len(self.tasks) / self._capacity()[0])

    @property
    def _race_seconds(self) -> float:
        return min(_MOST_RACE_SECONDS, (self.budget.seconds or 10 * self._race_rounds) / 20 / self._race_rounds)
