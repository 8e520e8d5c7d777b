"""Hands builds and measurements to the machines of a farm as they fall free, and retries what a machine loses.

All of its state belongs to one thread of its own, so that devices are fed while the search is thinking.
"""

import bisect
import itertools
import queue
import sys
import threading
import time
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from metasched.compute.workload import Workload
from metasched.errors import TuningError, TuningWarning
from metasched.search.health import Health
from metasched.search.interfaces import Failure, FailureKind, Farm, Machine
from metasched.search.pace import Pace
from metasched.search.searcher import Batch

_ATTEMPTS = 4
# So that a station never waits for a message, it is sent two calls, and as many as it has answered in the last moment.
_LEAST_AHEAD, _MOST_AHEAD, _MOMENT_SECONDS = 2, 8, 0.25
_MOST_RUNNERS, _RUNNER_BYTES, _COPIES = 64, 2**29, 4  # a runner holds copies of its arrays, many if they are small
_LEAST_PREPARING, _MOST_PREPARING = 2, 12  # runners that one station starts at once
_PATIENCE_SECONDS = 60.0  # for a machine to come, when there is none
_STRAGGLER_SECONDS = 2.0
_TICK_SECONDS, _SWITCH_SECONDS = 0.1, 0.0005
_INTERRUPTED = Failure(FailureKind.INTERRUPTED)
_TICKETS = itertools.count()


class Answer(NamedTuple):
    result: Any  # what the method gave, a `Failure`, or the exception that kept it from running
    station: str = ""  # the name of the one that ran it


@dataclass(eq=False)
class Job:
    """`search`, `build`, or a method of a runner. `then` is called on the dispatcher's thread."""

    workload: Workload
    method: str
    args: Callable[[], tuple[Any, ...]]  # asked for at the last moment, when the best time is known best
    then: Callable[[Answer], None]
    is_slow: bool = False  # a build of a minute, which runs beside the others
    ticket: int = field(default_factory=_TICKETS.__next__)  # of the jobs that wait, the lowest goes first
    lost_at: list[Health] = field(default_factory=list)

    def suits(self, place: Health, places: Iterable[Health]) -> bool:
        """It goes back to where it was lost only if there is nowhere else."""
        return place not in self.lost_at or all(each in self.lost_at or each.verdict for each in places)


@dataclass
class _Station:
    running: list[Job] = field(default_factory=list)
    runners: dict[Workload, bool] = field(default_factory=dict)  # whether each is ready; the stalest first
    health: defaultdict[Workload, Health] = field(default_factory=lambda: defaultdict(Health))
    answered: deque[float] = field(default_factory=lambda: deque(maxlen=_MOST_AHEAD - _LEAST_AHEAD))  # when

    @property
    def is_fed(self) -> bool:
        since = time.monotonic() - _MOMENT_SECONDS
        return len(self.running) >= _LEAST_AHEAD + sum(moment > since for moment in self.answered)

    @property
    def preparing(self) -> int:
        return sum(not is_ready for is_ready in self.runners.values())


@dataclass
class _Compilers:
    building: dict[Job, float] = field(default_factory=dict)  # when each began
    health: Health = field(default_factory=Health)


class Dispatcher:
    def __init__(self, farm: Farm, workloads: Sequence[Workload]) -> None:
        self._farm, self._expected = farm, list(workloads)
        self._takes_turns = not farm.target.is_gpu  # whatever else a CPU does disturbs its timings
        self._searches, self._builds, self._runs = deque[Job](), deque[Job](), deque[Job]()
        self._compilers: dict[str, _Compilers] = {}
        self._builders: list[Health] = []  # of the machines that are present, and have cores
        self._stations: dict[str, _Station] = {}
        self._homes: dict[Workload, str] = {}  # the machine that chooses its candidates
        self._awaited = set(workloads)  # those that may have jobs
        self._withdrawn: set[Workload] = set()
        self._last_served = time.monotonic()
        self.is_hurried = False  # then a CPU times without waiting for a build that straggles
        self._driver_waits, self._driver_may_work, self._idle = False, threading.Event(), threading.Event()
        self._events: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.machines: Sequence[Machine] = farm.machines()  # as last seen
        self.pace, self.piled_up = Pace(), 0  # the binaries that wait for a station, which will soon catch up
        self.fault: BaseException | None = None  # what has stopped it for good
        # By default, each step of a message would wait 5 ms for the thinking search to give up the interpreter.
        self._usual_switch_seconds = sys.getswitchinterval()
        sys.setswitchinterval(min(_SWITCH_SECONDS, self._usual_switch_seconds))
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    # These methods may be called from any thread.

    def submit(self, job: Job) -> None:
        self._events.put(partial(self._enqueue, job))

    def withdraw(self, workload: Workload) -> None:
        """Ends the workload's builds and measurements that have not begun, and any later ones."""
        self._events.put(partial(self._withdraw, [workload]))

    def release(self, workload: Workload) -> None:
        """Frees the memory of its idle runners, which are unlikely to be needed again."""
        self._events.put(partial(self._release, workload))

    def is_quiet_for_driver(self) -> bool:
        """Asks to use the driver's cores. Once this is true, nothing is timed on them until `driver_is_done`."""
        if self._takes_turns:
            self._events.put(partial(self._set_driver_waits, True))
        return not self._takes_turns or self._driver_may_work.wait(_TICK_SECONDS / 10)

    def driver_is_done(self) -> None:
        if not self._takes_turns:
            return
        done = threading.Event()
        self._events.put(partial(self._set_driver_waits, False))
        self._events.put(done.set)
        done.wait()

    def drain(self, grace_seconds: float) -> None:
        """Abandons all builds, and gives running measurements a moment. Afterwards only runners take jobs."""
        cleared = threading.Event()
        for event in partial(self._withdraw, self._expected), self._farm.stop_builds, self._idle.clear, cleared.set:
            self._events.put(event)
        cleared.wait()
        while not self._idle.wait(grace_seconds) and not self.fault:
            self._events.put(self._interrupt_stations)
            grace_seconds = _TICK_SECONDS
        self._events.put(self._withdrawn.clear)

    def close(self) -> None:
        self._events.put(None)
        self._thread.join()
        sys.setswitchinterval(self._usual_switch_seconds)

    # The rest runs on the dispatcher's thread.

    def _serve(self) -> None:
        event: Callable[[], None] | None = _nothing
        while event:
            try:
                event()
                if self._events.empty() and not self.fault:
                    self._dispatch()
            except Exception as error:
                self.fault = self.fault or error
            try:
                event = self._events.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                event = _nothing

    def _enqueue(self, job: Job) -> None:
        if job.workload in self._withdrawn:
            job.then(Answer(_INTERRUPTED))
        elif job.method == "search":
            self._searches.append(job)
        else:
            self._awaited.add(job.workload)
            bisect.insort(self._builds if job.method == "build" else self._runs, job, key=lambda each: each.ticket)

    def _withdraw(self, workloads: Iterable[Workload]) -> None:
        self._withdrawn.update(workloads)
        self._awaited -= self._withdrawn
        for workload in self._withdrawn.intersection(self._homes):
            self._farm.search(self._homes.pop(workload), workload, None)
        self._expected = [workload for workload in self._expected if workload not in self._withdrawn]
        jobs = [*self._searches, *self._builds, *self._runs]
        self._searches, self._builds, self._runs = deque(), deque(), deque()
        for job in jobs:
            self._enqueue(job)

    def _release(self, workload: Workload) -> None:
        for key, station in self._stations.items():
            if station.runners.get(workload) and all(job.workload is not workload for job in station.running):
                del station.runners[workload]
                self._farm.call(key, "release", workload)

    def _set_driver_waits(self, waits: bool) -> None:
        self._driver_waits = waits
        if not waits:
            self._driver_may_work.clear()

    def _interrupt_stations(self) -> None:
        for key, station in self._stations.items():
            if station.running:
                self._farm.call(key, "interrupt")

    def _dispatch(self) -> None:
        self.machines = machines = self._farm.machines()
        self._forget_the_lost(machines)
        while self._searches and self._builders:
            self._start_search(self._searches.popleft(), machines)
        is_disturbing = False
        for machine in machines:
            compilers = self._compilers.setdefault(machine.id, _Compilers())
            stations = {key: self._stations.setdefault(key, _Station()) for key in machine.stations}
            if self._takes_turns:
                is_disturbing |= self._take_turns(machine, compilers, stations) and machine.hosts_driver
            else:
                for key, station in stations.items():
                    self._start_runs(key, machine.stations[key], station)
                    self._start_runners(key, machine, station)
                self._start_builds(machine, compilers)
        self.piled_up = 0 if self._takes_turns else self._backlog(machines)
        if self._driver_waits and not is_disturbing:
            self._driver_may_work.set()
        if not any(station.running for station in self._stations.values()):
            self._idle.set()
        self._fail_the_hopeless(machines)

    def _backlog(self, machines: Sequence[Machine]) -> int:
        waiting = len(self._runs) + sum(len(station.running[1:]) for station in self._stations.values())
        slots = sum(machine.build_slots for machine in machines)
        return waiting and min(waiting, self.pace.backlog(slots, len(self._stations)))

    def _take_turns(self, machine: Machine, compilers: _Compilers, stations: dict[str, _Station]) -> bool:
        """A CPU builds a few rounds ahead, and then measures them all. Gives whether it is measuring."""
        since = time.monotonic() - _STRAGGLER_SECONDS if self.is_hurried else 0
        is_building = any(start > since for start in compilers.building.values())
        is_noisy = is_building or any(station.preparing for station in stations.values())
        gives_way = machine.hosts_driver and self._driver_waits
        has_begun = any(station.running for station in stations.values())
        has_backlog = bool(stations) and len(self._runs) >= 2 * machine.build_slots
        can_build = self._next_build(machine, compilers)
        if not (is_noisy or gives_way) and (has_begun or has_backlog or not can_build):
            for key, station in stations.items():
                self._start_runs(key, machine.stations[key], station)
        if any(station.running for station in stations.values()):
            return True
        for key, station in stations.items():
            self._start_runners(key, machine, station)
        if not has_backlog or self._needs_other_work(stations.values()):
            self._start_builds(machine, compilers)
        return False

    def _needs_other_work(self, stations: Iterable[_Station]) -> bool:
        return all(station.health[job.workload].is_resting for station in stations for job in self._runs)

    def _forget_the_lost(self, machines: Sequence[Machine]) -> None:
        present = {key for machine in machines for key in machine.stations}
        self._stations = {key: each for key, each in self._stations.items() if key in present or each.running}
        self._builders = [
            self._compilers.setdefault(each.id, _Compilers()).health for each in machines if each.build_slots
        ]

    def _fail_the_hopeless(self, machines: Sequence[Machine]) -> None:
        """Ends the jobs that every machine has turned out to be unable to do."""
        stations = [self._stations[key] for machine in machines for key in machine.stations]
        if self._builders and stations:
            self._last_served = time.monotonic()
        elif time.monotonic() > self._last_served + _PATIENCE_SECONDS:
            raise TuningError(f"no machine has been free to {'measure' if self._builders else 'build'} for a minute")
        while self._builds and self._builders and all(health.verdict for health in self._builders):
            self._builds.popleft().then(Answer(self._builders[0].verdict))
        for workload, health in stations[0].health.items() if stations else ():
            if all(station.health[workload].verdict for station in stations):
                for job in [job for job in self._runs if job.workload is workload]:
                    self._runs.remove(job)
                    job.then(Answer(health.verdict))

    def _next_build(self, machine: Machine, compilers: _Compilers) -> Job | None:
        slow = sum(job.is_slow for job in compilers.building)
        has_room = len(compilers.building) - slow < machine.build_slots, 2 * slow < machine.build_slots
        waiting = self._builds if any(has_room) and not compilers.health.is_resting else ()
        return next(
            (job for job in waiting if has_room[job.is_slow] and job.suits(compilers.health, self._builders)), None
        )

    def _next_run(self, station: _Station) -> Job | None:
        for job in self._runs:
            health, others = station.health[job.workload], (x.health[job.workload] for x in self._stations.values())
            if station.runners.get(job.workload) and not health.is_resting and job.suits(health, others):
                return job
        return None

    def _start_search(self, job: Job, machines: Sequence[Machine]) -> None:
        """It is not tried again here, since a search that is lost must be opened again."""

        def searched(result: Any) -> None:
            if isinstance(result, Batch):
                self.pace.search_seconds.append(time.monotonic() - sent)
            elif not isinstance(result, list):
                self._homes.pop(job.workload, None)
            job.then(Answer(result))

        slots = {machine.id: machine.build_slots for machine in machines if machine.build_slots}
        if self._homes.get(job.workload) not in slots:
            guests = Counter(self._homes.values())
            self._homes[job.workload] = min(slots, key=lambda key: (guests[key] + 1) / slots[key])
        sent = time.monotonic()
        self._when_done(self._farm.search(self._homes[job.workload], job.workload, *job.args()), searched)

    def _start_builds(self, machine: Machine, compilers: _Compilers) -> None:
        def built(job: Job, result: Any) -> None:
            self.pace.build_seconds.append(time.monotonic() - compilers.building.pop(job))
            self._finish(job, Answer(result), compilers.health, machine.name)

        while job := self._next_build(machine, compilers):
            self._builds.remove(job)
            compilers.building[job] = time.monotonic()
            self._when_done(self._farm.build(machine.id, job.workload, *job.args()), partial(built, job))

    def _start_runs(self, key: str, name: str, station: _Station) -> None:
        def ran(job: Job, sent: float, result: Any) -> None:
            station.running.remove(job)
            self.pace.run_seconds.append(time.monotonic() - max([sent, *station.answered]))
            station.answered.append(time.monotonic())
            self.pace.run_ends.append(time.monotonic())
            if isinstance(result, Failure) and station.runners.get(job.workload):  # its process is replaced
                del station.runners[job.workload]
            self._finish(job, Answer(result, name), station.health[job.workload], name)

        while not station.is_fed and (job := self._next_run(station)):
            idle = sum(not x.running and x.runners.get(job.workload, False) for x in self._stations.values())
            if station.running and (job.method == "race" or len(self._runs) <= idle):  # another is free sooner
                return
            self._runs.remove(job)
            station.running.append(job)
            station.runners[job.workload] = station.runners.pop(job.workload)
            then = partial(ran, job, time.monotonic())
            self._when_done(self._farm.call(key, job.method, job.workload, *job.args()), then)

    def _start_runners(self, key: str, machine: Machine, station: _Station) -> None:
        """For the jobs that wait first. A GPU also starts those that will be needed, while it has room."""

        def started(workload: Workload, result: Any) -> None:
            station.runners[workload] = True
            if result:
                del station.runners[workload]
                if isinstance(result, Failure):  # no candidate has run, so none is to blame
                    result = result._replace(kind=FailureKind.LOST)
                if not self._has_failed(station.health[workload], machine.stations[key], result):
                    raise result

        # A GPU's references are computed side by side, on its share of the cores.
        share = 0 if self._takes_turns else machine.build_slots // 2 // len(machine.stations)
        most = min(max(_LEAST_PREPARING, share), _MOST_PREPARING)
        if station.preparing >= most or all(each in station.runners for each in self._awaited):
            return
        to_run, to_build = (dict.fromkeys(job.workload for job in waiting) for waiting in (self._runs, self._builds))
        building = dict.fromkeys(job.workload for compilers in self._compilers.values() for job in compilers.building)
        needed = to_run | building | to_build
        for workload in needed | dict.fromkeys(self._expected[: 1 if self._takes_turns else None]):
            if workload in station.runners or station.health[workload].is_resting:
                continue
            if station.preparing >= most:
                return
            if workload in needed:  # only one whose turn has come displaces those that are being built
                self._make_room(key, station, workload, to_run if workload in to_run else needed)
            if not self._has_room(station, workload):
                return
            station.runners[workload] = False
            self._when_done(self._farm.call(key, "prepare", workload), partial(started, workload))

    def _make_room(self, key: str, station: _Station, newcomer: Workload, wanted: Iterable[Workload]) -> None:
        busy = {*wanted, *(job.workload for job in station.running)}
        for workload in [each for each, is_ready in station.runners.items() if is_ready and each not in busy]:
            if self._has_room(station, newcomer):
                return
            del station.runners[workload]
            self._farm.call(key, "release", workload)

    def _has_room(self, station: _Station, newcomer: Workload) -> bool:
        needed = sum(_RUNNER_BYTES + _COPIES * workload.nbytes for workload in (*station.runners, newcomer))
        fits = len(station.runners) < _MOST_RUNNERS and needed <= self._farm.target.memory_bytes / 2
        return fits or not station.runners

    def _finish(self, job: Job, answer: Answer, health: Health, place: str) -> None:
        if self._has_failed(health, place, answer.result) and len(job.lost_at) + 1 < _ATTEMPTS:
            job.lost_at.append(health)
            job.ticket = next(_TICKETS)  # last, so that other jobs show whether the machine is at fault
            self._enqueue(job)
        else:
            job.then(answer)

    def _has_failed(self, health: Health, place: str, result: Any) -> bool:
        had_verdict, has_failed = health.verdict, health.note(result)
        if health.verdict and not had_verdict and max(len(self._builders), len(self._stations)) > 1:
            warnings.warn(f"{place} is left out for now: {health.verdict}", TuningWarning, stacklevel=1)
        return has_failed

    def _when_done(self, future: Future[Any], handle: Callable[[Any], None]) -> None:
        future.add_done_callback(lambda done: self._events.put(lambda: handle(done.exception() or done.result())))


def _nothing() -> None:
    return
