"""One workload's search: it has candidates chosen, built and measured until there is a reason to stop."""

from collections import Counter, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from metasched.codegen.source import Binary
from metasched.compute.workload import Workload
from metasched.database import Database, Record
from metasched.errors import TuningError
from metasched.hardware.target import Target
from metasched.schedule.trace import Trace
from metasched.search.dispatcher import Answer, Dispatcher, Job
from metasched.search.failures import Failures, counted
from metasched.search.final import Final
from metasched.search.finalists import Finalist
from metasched.search.interfaces import Failure, Pick, Picked, Race
from metasched.search.jobs import Jobs, Post, microseconds
from metasched.search.progress import Progress
from metasched.search.resumption import Resumption
from metasched.search.searcher import Batch, Opening, Order, Searchers, SearchSpace
from metasched.search.standings import Standings
from metasched.vendor import GENERATED, ORIGINS

_HOPELESS_FAILURES = 24  # with no success among them
_REMEMBERED = 2048  # of the records of earlier runs, so many of the best and of the latest teach the model
_OTHER_WINNERS = 128
_MOST_LOST_SEARCHES = 3  # in a row, or in all by their own fault; then the driver searches, where an error shows


@dataclass(eq=False)
class Task:
    workload: Workload
    target: Target
    make_space: Callable[[], SearchSpace]  # slow, and not needed by a workload that keeps its first pick
    progress: Progress
    count: float = 1  # how often the workload is used
    floor_us: float = 0  # what no kernel will beat
    origins: Collection[str] = ORIGINS
    pick: Pick | None = None  # for its first candidate, if the database knows of none
    searches_elsewhere: bool = False  # on a machine of the farm, to which `make_space` is then sent

    def __post_init__(self) -> None:
        self.jobs, self._failures = Jobs(self.workload, self.progress), Failures(self.workload, self.progress)
        self.standings = Standings(self.workload, self.target, self.progress)
        self._resumption = Resumption(self.jobs, self.standings, self._failures)
        self.final = Final(self.jobs, self.standings, self._failures)
        self._libraries_in_flight = 0
        self.is_exhausted = self._has_proposed = self.is_picking = self._has_tried_generated = False
        self._unobserved: list[tuple[str, float | None]] = []  # times that the strategy has yet to hear of
        self._searchers, self._rejections = Searchers(), Counter[str]()
        self._lost_searches = self._failed_searches = 0
        self._is_open = self._is_searching = self._has_received = False
        self._ordered = self._unordered = 0  # candidates that are being chosen, and those to order next
        self._proposed: set[int] = set()  # hashes, since a search that is opened again knows none in flight
        self._waiting = deque[Trace]()  # vendor candidates

    @cached_property
    def space(self) -> SearchSpace:
        return self.make_space()

    @property
    def finalists(self) -> list[Finalist]:
        return self.standings.finalists

    @property
    def race(self) -> Race | None:
        return self.final.race

    @property
    def error(self) -> BaseException | None:
        return self.jobs.error

    def start(self, dispatcher: Dispatcher, database: Database, post: Post, trials: float) -> None:
        """Goes on from what the database holds."""
        self.jobs.connect(dispatcher, post)
        self._database, self._trials = database, trials
        self.standings.count_earlier_trials(database)
        stored = {each.origin: each for each in database.winners(self.workload, self.target)}
        if self.pick and not stored and not self.progress.earlier_trials:
            self._start_pick(self.pick)
        elif GENERATED in self.origins:
            self._resumption.resume_stand_ins(self._recall(), winner := stored.get(GENERATED))
            if winner:
                self._resumption.resume_generated(winner, bool(self.space.sampler.recognise(winner.trace)))
        for each in stored.values():
            if each.origin != GENERATED and each.origin in self.origins:
                self._resumption.resume_library(each)

    def _start_pick(self, pick: Pick) -> None:
        def land(picked: Picked | None, answer: Answer) -> None:
            """If it could not be built, the search proposes its own candidates, and so finds out why."""
            self.is_picking = False
            if picked:
                self._record(GENERATED, *picked, answer)

        def built(answer: Answer) -> None:
            picked = answer.result if isinstance(answer.result, Picked) else None
            then = partial(self.jobs.finish, partial(land, picked))
            if picked:
                arguments = partial(tuple, [picked.binary, None])
                self.jobs.dispatcher.submit(Job(self.workload, "measure", arguments, then))
            else:
                then(answer)

        self.is_picking = True
        self.jobs.begin(Job(self.workload, "build", lambda: (pick,), built))

    def _recall(self) -> list[Record]:
        """Has the strategy hear of all that is known."""
        known = [*self._database.records(self.workload, self.target, _REMEMBERED), *self.standings.unsaved]
        records = [record for record in known if record.trace.origin == GENERATED]
        self._unobserved = [(record.trace.to_json(), record.latency_us) for record in records]
        return records

    def reason_to_stop(self, is_late: bool) -> str | None:
        """However small the budget, the search goes on until it has one kernel that works."""
        if self.error:
            return "its machines keep failing"
        is_spent = self._remaining <= 0
        is_resuming = self._resumption.is_under_way
        if not self.lacks_kernel and (is_spent or is_late) and not is_resuming:
            return "the trials are spent" if is_spent else "the time is spent"
        if not self.finalists and self.progress.trials >= _HOPELESS_FAILURES:
            return "every candidate failed"
        needs_libraries = GENERATED not in self.origins or not self.finalists
        is_busy = self.under_way or is_resuming or (needs_libraries and self.progress.unbuilt)
        return "the space is exhausted" if self.is_exhausted and not is_busy else None

    @property
    def under_way(self) -> int:
        return self.jobs.in_flight + self._ordered + self._unordered

    @property
    def weight_us(self) -> float:
        return self.count * (self.progress.best_us or self.floor_us)

    @property
    def is_new_elsewhere(self) -> bool:
        """Whether a machine of the farm has yet to choose its first batch, which takes far longer than any other."""
        return self.searches_elsewhere and not self._has_received

    @property
    def is_opening(self) -> bool:
        return self.is_new_elsewhere and self._is_searching

    @property
    def lacks_kernel(self) -> bool:
        """A library's is quick to build, but is not enough while a generated one is yet to be tried."""
        may_generate = (
            GENERATED in self.origins and self._remaining > 0 and (self.jobs.in_flight or not self.is_exhausted)
        )
        has_tried = self._has_tried_generated or self._resumption.has_generated
        return not self.finalists or bool(may_generate and not has_tried)

    @property
    def needs_race(self) -> bool:
        """A lone candidate that was just checked does not, unless a search has a baseline to show."""
        has_searched = self._trials > 0 and (self._has_proposed or self._remaining <= 0)
        is_in_doubt = len(self.finalists) > 1 or self.standings.is_unchecked
        return bool(self.finalists) and not self.error and (is_in_doubt or has_searched)

    @property
    def awaits_library(self) -> bool:
        return bool(self.progress.unbuilt or self._libraries_in_flight)

    @property
    def room(self) -> float:
        """How many more candidates may be proposed now. Some trials are kept for libraries, but never the last."""
        remaining = self._remaining - int(min(self.progress.unbuilt.total(), self._remaining / 2))
        if self.is_exhausted or self._resumption.awaited_generated or self.is_picking:
            return 0
        return max(remaining, not self.finalists) - self.under_way

    @property
    def _remaining(self) -> float:
        return self._trials - self.progress.earlier_trials - self.progress.trials

    def propose(self, count: int) -> None:
        self._unordered += count
        self._order()

    def _order(self) -> None:
        """One request at a time. What is wanted meanwhile makes the next order larger."""
        if self._is_searching or not self._unordered or self.progress.stopped_because:
            return
        if not self._is_open:  # only now, since other workloads of this run may have winners by now
            winners = self._database.other_winners(self.workload, self.target, _OTHER_WINNERS)
            make = self.make_space if self.searches_elsewhere else lambda: self.space
            self._search(Opening(make, winners, not self._has_proposed and self._library_share >= 1), self._opened)
            return
        wanted, self._unordered = self._unordered, 0
        if (count := int(min(wanted, self.room))) > 0:
            self._ordered, times, self._unobserved = count, self._unobserved, []
            self._search(Order(count, times), self._received)

    def _search(self, request: Opening | Order, then: Callable[[Any], None]) -> None:
        def land(answer: Answer) -> None:
            self._is_searching, self._ordered = False, 0
            if self.progress.stopped_because:
                return
            if isinstance(answer.result, list | Batch):
                then(answer.result)
            else:
                self._lost_searches += 1
                self._failed_searches += isinstance(answer.result, Failure) and not answer.result.kind.is_blameless
                self.searches_elsewhere = max(self._lost_searches, self._failed_searches) < _MOST_LOST_SEARCHES
                self._is_open, self._unordered = False, 0
                self._recall()

        if self.searches_elsewhere:
            self._is_searching = True
            job = Job(self.workload, "search", lambda: (request,), lambda answer: self.jobs.post(partial(land, answer)))
            self.jobs.dispatcher.submit(job)
        else:
            land(Answer(self._searchers.search(self.workload.key, request)))

    def _opened(self, vendor_candidates: list[Trace]) -> None:
        self._waiting += (x for x in vendor_candidates if not self._database.has(self.workload, self.target, x))
        for _ in range(int(min(self._library_share, len(self._waiting))) if vendor_candidates else 0):
            self._enter_next()
        self._is_open = self._has_proposed = True
        self._order()

    def _received(self, batch: Batch) -> None:
        self.is_exhausted, self._rejections, self._lost_searches = not batch.proposals, batch.rejections, 0
        self._has_received = True
        # All are looked up first, since jobs that arrive together are dispatched together.
        new = [each for each in batch.proposals if hash(each.trace.to_json()) not in self._proposed]
        for trace, sketch in [each for each in new if not self._database.has(self.workload, self.target, each.trace)]:
            self._proposed.add(hash(trace.to_json()))
            self._try(sketch, trace)
        self._order()

    def why_nothing_works(self) -> BaseException:
        start = f"no correct kernel was found for {self.workload} on {self.target}"
        if self.error:
            return self.error
        if summary := self._failures.summary:
            return TuningError(f"{start}: {summary}")
        if not self.is_exhausted:
            return TuningError(f"{start}: the search stopped first ({self.progress.stopped_because})")
        if rejections := self._rejections:
            return TuningError(f"{start}: every candidate was rejected, for {counted(rejections)}")
        return TuningError(f"{start}: the database holds a failure for every candidate; try another database")

    def _try(self, sketch: str, trace: Trace) -> None:
        def built(answer: Answer) -> None:
            """On the dispatcher's thread, so that a measurement does not wait for the search."""
            binary = answer.result
            record = partial(self.jobs.finish, partial(self._record, sketch, trace, binary))
            if not isinstance(binary, Binary):
                return record(answer)
            # It keeps its place, since the most promising are proposed first, and seldom the quickest to build.
            job = Job(self.workload, "measure", lambda: (binary, self.progress.best_us), record, ticket=build.ticket)
            self.jobs.dispatcher.submit(job)

        build = Job(self.workload, "build", lambda: (trace,), built)
        self.jobs.begin(build)

    @property
    def _library_share(self) -> float:
        """Of the trials."""
        if GENERATED in self.origins:
            return self._remaining / 2
        return max(self._remaining, not self._resumption.awaited_libraries)

    def _enter_next(self) -> None:
        if self._waiting:
            self.jobs.build_library(trace := self._waiting.popleft(), partial(self._vendor_candidate_built, trace))

    def _vendor_candidate_built(self, trace: Trace, answer: Answer) -> None:
        def measured(timing: Answer) -> None:
            self._libraries_in_flight -= 1
            record(timing)

        record = partial(self._record, trace.origin, trace, answer.result)
        if not isinstance(answer.result, Binary):
            record(answer)
        elif self._remaining > self.jobs.in_flight or not (self.finalists or self.jobs.in_flight):
            self._libraries_in_flight += 1
            self.jobs.ask("measure", (answer.result, self.progress.best_us), measured)

    def _record(self, name: str, trace: Trace, binary: Binary, answer: Answer) -> None:
        """`name` is that of its sketch, or its origin."""
        result, station = answer
        if isinstance(result, Failure) and trace.origin != GENERATED:
            self._enter_next()
        if isinstance(result, Failure) and result.kind.is_blameless:
            return self._failures.note_blameless(result, name)
        self.progress.trials += 1
        self.standings.stale += 1
        latency = None if isinstance(result, Failure) else microseconds(result)
        self._has_tried_generated |= trace.origin == GENERATED
        if trace.origin == GENERATED:
            self._unobserved.append((trace.to_json(), latency))
        if latency is None:
            self._failures.note(result, name)
            self.standings.unsaved.append(Record(trace, None, result.kind, result.detail, station))
        else:
            self.standings.admit(Finalist(latency, trace, binary))
            self.standings.unsaved.append(Record(trace, latency, station=station))
