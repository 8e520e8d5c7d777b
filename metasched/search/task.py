"""One workload's search, from the records of earlier runs to a winner that has been timed again."""

import heapq
import math
import numbers
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from metasched.codegen.source import Binary, Source
from metasched.compute.workload import Workload
from metasched.database import Database, Record, Winner
from metasched.errors import ArgumentError, TuningError, TuningWarning
from metasched.hardware.target import Target
from metasched.schedule.trace import Trace
from metasched.search.dispatcher import Answer, Dispatcher, Job
from metasched.search.finalists import Finalist, champions, shortlist, worth_racing
from metasched.search.interfaces import Failure, FailureKind, Pick, Picked, Race
from metasched.search.progress import Progress
from metasched.search.searcher import Batch, Opening, Order, Searchers, SearchSpace
from metasched.vendor import CUTLASS, GENERATED, ORIGINS

_STAND_INS = 2  # earlier candidates that are built again beside a stored winner, in case it fails
_HOPELESS_FAILURES = 24  # with no success among them
_STORED_LIBRARY_SECONDS = 2.0  # a finished search waits so long for one: enough to find it in the cache
_REMEMBERED = 2048  # of the records of earlier runs, so many of the best and of the latest teach the model
_OTHER_WINNERS = 128
_MOST_LOST_SEARCHES = 3  # in a row; then the driver searches, where an error shows as it is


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
    awaits_pick: bool = True  # before it proposes candidates of its own

    def __post_init__(self) -> None:
        self.finalists: list[Finalist] = []
        self.race: Race | None = None
        self.raced: list[Finalist] = []  # with the times of that race
        self.error: BaseException | None = None
        self.in_flight = self._libraries_in_flight = 0
        self.stale, self._last_gain_us = 0, math.inf  # the trials since the best gained 1%, and its time then
        self.is_exhausted = self._has_proposed = self.is_picking = self._has_tried_generated = False
        self._last_failure, self._stored = "", 0
        self._unobserved: list[tuple[str, float | None]] = []  # times that the strategy has yet to hear of
        self._searchers, self._rejections, self._lost_searches = Searchers(), Counter[str](), 0
        self._is_open = self._is_searching = self._has_received = False
        self._ordered = self._unordered = 0  # candidates that are being chosen, and those to order next
        self._proposed: dict[int, object] = {}  # by hash, since a search that is opened again knows none in flight
        self._unchecked: set[Trace] = set()  # from the database, and not run since
        self._waiting = deque[Trace]()  # vendor candidates
        self._unsaved: list[Record] = []
        self._saved: list[Finalist] = []
        self._retimed: list[Trace] = []  # a stored winner with one of these traces gives way to ours
        self._suspects: list[Trace] = []  # finalists that failed alone
        self._withdrawn: list[Trace] = []
        self._said: set[str] = set()
        self._awaited, self._patience_ends = 0, math.inf  # stored winners of libraries, and until when

    @cached_property
    def space(self) -> SearchSpace:
        return self.make_space()

    def start(
        self, dispatcher: Dispatcher, database: Database, post: Callable[[Callable[[], None]], None], trials: float
    ) -> None:
        """Goes on from what the database holds. `post` has a function called on the search's own thread."""
        self._dispatcher, self._database, self._post, self._trials = dispatcher, database, post, trials
        self.count_earlier_trials()
        stored = {each.origin: each for each in database.winners(self.workload, self.target)}
        self._resuming = 0
        if self.pick and not stored and not self.progress.earlier_trials:
            self._start_pick(self.pick)
        elif GENERATED in self.origins:
            self._resume(stored.get(GENERATED))
        for winner in (each for each in stored.values() if each.origin != GENERATED and each.origin in self.origins):
            self._awaited += 1
            self._build_library(winner.source, partial(self._library_resumed, winner))

    def _start_pick(self, pick: Pick) -> None:
        def land(picked: Picked | None, answer: Answer) -> None:
            """If it could not be built, the search proposes its own candidates, and so finds out why."""
            self.is_picking = False
            if picked:
                self._record(GENERATED, *picked, answer)

        def built(answer: Answer) -> None:
            picked = found if isinstance(found := answer.result, Picked) and self._is_new(found.trace) else None
            then = partial(self._later, partial(land, picked))
            if picked:
                self._dispatcher.submit(Job(self.workload, "measure", partial(tuple, [picked.binary, None]), then))
            else:
                then(answer)

        self.is_picking = True
        self.in_flight += 1
        self._dispatcher.submit(Job(self.workload, "build", lambda: (pick,), built))

    def _recall(self) -> list[Record]:
        """Has the strategy hear of all that is known."""
        known = [*self._database.records(self.workload, self.target, _REMEMBERED), *self._unsaved]
        records = [record for record in known if record.trace.origin == GENERATED]
        self._unobserved = [(record.trace.to_json(), record.latency_us) for record in records]
        return records

    def _resume(self, stored: Winner | None) -> None:
        records = self._recall()
        failed = {record.trace for record in records if record.failure}
        timed = [(r.latency_us, r.trace) for r in records if r.latency_us is not None and r.trace not in failed]
        fastest = heapq.nsmallest(_STAND_INS, timed, key=lambda pair: pair[0])
        # The winner has won a race, so a better time of another was probably luck. The next race will tell.
        least_us = math.nextafter(stored.latency_us, math.inf) if stored else 0
        stand_ins = [(max(us, least_us), trace) for us, trace in fastest if not stored or trace != stored.trace]
        self._resuming = len(stand_ins) + bool(stored)
        for latency, trace in stand_ins:
            self._ask("build", (trace,), partial(self._resumed, latency, trace))
        if stored and self.space.sampler.recognise(stored.trace):
            self._ask("build", (stored.trace,), partial(self._regenerated, stored))
        elif stored:
            self._resume_source(stored)

    def _resume_source(self, stored: Winner) -> None:
        self._ask("build", (stored.source,), partial(self._resumed, stored.latency_us, stored.trace))

    def _regenerated(self, stored: Winner, built: Answer) -> None:
        """A stored winner gets what the compiler has since learnt, once that new code has passed the check."""

        def measured(timing: Answer) -> None:
            if isinstance(timing.result, Failure):
                self._resume_source(stored)
            else:
                self._retimed.append(stored.trace)
                self._resumed(_microseconds(timing.result), stored.trace, built)
                self._unchecked.discard(stored.trace)

        if not isinstance(built.result, Binary):
            self._resume_source(stored)
        elif built.result.source == stored.source:
            self._resumed(stored.latency_us, stored.trace, built)
        else:
            self._ask("measure", (built.result, None), measured)

    def count_earlier_trials(self) -> None:
        """Another tuner may be adding to them."""
        self.progress.earlier_trials = self._database.count(self.workload, self.target) - self._stored

    def reason_to_stop(self, is_late: bool) -> str | None:
        """However small the budget, the search goes on until it has one kernel that works."""
        if self.error:
            return "its machines keep failing"
        is_spent = self._remaining <= 0
        is_resuming = self._resuming or (self._awaited and time.monotonic() < self._patience_ends)
        if not self.lacks_kernel and (is_spent or is_late) and not is_resuming:
            return "the trials are spent" if is_spent else "the time is spent"
        if not self.finalists and self.progress.trials >= _HOPELESS_FAILURES:
            return "every candidate failed"
        needs_libraries = GENERATED not in self.origins or not self.finalists
        is_busy = self.under_way or is_resuming or (needs_libraries and self.progress.unbuilt)
        return "the space is exhausted" if self.is_exhausted and not is_busy else None

    @property
    def under_way(self) -> int:
        return self.in_flight + self._ordered + self._unordered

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
        may_generate = GENERATED in self.origins and self._remaining > 0 and (self.in_flight or not self.is_exhausted)
        return not self.finalists or bool(may_generate and not self._has_tried_generated)

    @property
    def is_unchecked(self) -> bool:
        return bool(self.finalists) and self.finalists[0].trace in self._unchecked

    @property
    def needs_race(self) -> bool:
        """A lone candidate that was just checked does not, unless a search has a baseline to show."""
        has_searched = self._trials > 0 and (self._has_proposed or self._remaining <= 0)
        return (
            bool(self.finalists) and not self.error and (len(self.finalists) > 1 or self.is_unchecked or has_searched)
        )

    @property
    def awaits_library(self) -> bool:
        return bool(self.progress.unbuilt or self._libraries_in_flight)

    @property
    def room(self) -> float:
        """How many more candidates may be proposed now. Some trials are kept for libraries, but never the last."""
        remaining = self._remaining - int(min(self.progress.unbuilt.total(), self._remaining / 2))
        if self.is_exhausted or self._resuming or (self.is_picking and self.awaits_pick):
            return 0
        return max(remaining, not self.finalists) - self.under_way

    @property
    def _remaining(self) -> float:
        return self._trials - self.progress.earlier_trials - self.progress.trials

    @property
    def champions(self) -> list[Finalist]:
        """The best of each origin, the winner first."""
        return champions(self.finalists)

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
                self.searches_elsewhere = self._lost_searches < _MOST_LOST_SEARCHES
                self._is_open, self._unordered = False, 0
                self._recall()

        if self.searches_elsewhere:
            self._is_searching = True
            job = Job(self.workload, "search", lambda: (request,), lambda answer: self._post(partial(land, answer)))
            self._dispatcher.submit(job)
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
        new = [each for each in batch.proposals if self._is_new(each.trace)]
        for trace, sketch in [each for each in new if not self._database.has(self.workload, self.target, each.trace)]:
            self._try(sketch, trace)
        self._order()

    def _is_new(self, trace: Trace) -> bool:
        """True only once for each, on whichever thread it is asked."""
        return self._proposed.setdefault(hash(trace.to_json()), mine := object()) is mine

    def start_race(self, seconds: float) -> None:
        """Times the finalists again, in turns: the best of many noisy times is partly luck."""
        if self.needs_race:
            close = worth_racing(self.finalists)
            arguments = [each.binary for each in close], close[-1].latency_us, seconds
            self._ask("race", arguments, partial(self._raced, close))

    @property
    def has_news(self) -> bool:
        return bool(self._unsaved or self._withdrawn) or self._saved != self.champions

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Writes its news, which are kept if the commit fails. The best goes too, in case the run is killed."""
        were_new = [self._database.add(self.workload, self.target, record) for record in self._unsaved]
        for trace in self._withdrawn:
            self._database.drop_winner(self.workload, self.target, trace)
        for champion in (each for each in self.champions if each not in self._saved):
            self._database.offer_winner(self.workload, self.target, champion.winner, self._retimed)
        yield
        self._stored = self.progress.trials
        self._unsaved, self._withdrawn, self._saved = [], [], self.champions
        if not all(were_new):  # another tuner has measured the same, which must count once
            self.count_earlier_trials()

    def why_nothing_works(self) -> BaseException:
        def counted(counter: Counter[str]) -> str:
            return ", ".join(f"{reason} ({count})" for reason, count in counter.most_common(4))

        start = f"no correct kernel was found for {self.workload} on {self.target}"
        if self.error:
            return self.error
        if self.progress.failures:
            return TuningError(f"{start}: {counted(self.progress.failures)}. The last was {self._last_failure}")
        if self._said:
            return TuningError(f"{start}: {'; '.join(sorted(self._said))}")
        if not self.is_exhausted:
            return TuningError(f"{start}: the search stopped first ({self.progress.stopped_because})")
        if rejections := self._rejections:
            return TuningError(f"{start}: every candidate was rejected, for {counted(rejections)}")
        return TuningError(f"{start}: the database holds a failure for every candidate; try another database")

    def _ask(self, method: str, args: tuple[Any, ...], then: Callable[[Answer], None]) -> None:
        self.in_flight += 1
        self._dispatcher.submit(Job(self.workload, method, lambda: args, partial(self._later, then)))

    def _later(self, then: Callable[[Answer], None], answer: Answer) -> None:
        def land() -> None:
            self.in_flight -= 1
            self._unless_error(then, answer)

        self._post(land)

    def _unless_error(self, then: Callable[[Answer], None], answer: Answer) -> None:
        if isinstance(answer.result, BaseException):
            self.error = self.error or answer.result
        else:
            then(answer)

    def _try(self, sketch: str, trace: Trace) -> None:
        def built(answer: Answer) -> None:
            """On the dispatcher's thread, so that a measurement does not wait for the search."""
            binary = answer.result
            record = partial(self._later, partial(self._record, sketch, trace, binary))
            if not isinstance(binary, Binary):
                return record(answer)
            # It keeps its place, since the most promising are proposed first, and seldom the quickest to build.
            job = Job(self.workload, "measure", lambda: (binary, self.progress.best_us), record, ticket=build.ticket)
            self._dispatcher.submit(job)

        self.in_flight += 1
        build = Job(self.workload, "build", lambda: (trace,), built)
        self._dispatcher.submit(build)

    def _build_library(self, recipe: Trace | Source, then: Callable[[Answer], None]) -> None:
        """The search does not wait for it, so it is not counted as in flight."""

        def land(answer: Answer) -> None:
            if not self.progress.stopped_because:
                self.progress.unbuilt -= Counter([recipe.origin])
                self._unless_error(then, answer)

        def landed(answer: Answer) -> None:
            self._post(partial(land, answer))

        self.progress.unbuilt[recipe.origin] += 1
        self._dispatcher.submit(Job(self.workload, "build", lambda: (recipe,), landed, recipe.origin == CUTLASS))

    @property
    def _library_share(self) -> float:
        """Of the trials."""
        return self._remaining / 2 if GENERATED in self.origins else max(self._remaining, not self._awaited)

    def _enter_next(self) -> None:
        if self._waiting:
            self._build_library(trace := self._waiting.popleft(), partial(self._vendor_candidate_built, trace))

    def _vendor_candidate_built(self, trace: Trace, answer: Answer) -> None:
        def measured(timing: Answer) -> None:
            self._libraries_in_flight -= 1
            record(timing)

        record = partial(self._record, trace.origin, trace, answer.result)
        if not isinstance(answer.result, Binary):
            record(answer)
        elif self._remaining > self.in_flight or not (self.finalists or self.in_flight):
            self._libraries_in_flight += 1
            self._ask("measure", (answer.result, self.progress.best_us), measured)

    def _library_resumed(self, winner: Winner, answer: Answer) -> None:
        self._awaited -= 1
        if isinstance(answer.result, Binary):
            self._unchecked.add(winner.trace)
            self._admit(Finalist(winner.latency_us, winner.trace, answer.result))
        else:
            self._note_blameless(answer.result, winner.origin)

    def _resumed(self, latency_us: float, trace: Trace, answer: Answer) -> None:
        self._resuming -= 1
        if isinstance(answer.result, Binary):
            self._unchecked.add(trace)
            self._has_tried_generated = True
            self._admit(Finalist(latency_us, trace, answer.result))
        elif answer.result.kind is FailureKind.BUILD:
            self._retimed.append(trace)

    def _record(self, name: str, trace: Trace, binary: Binary, answer: Answer) -> None:
        """`name` is that of its sketch, or its origin."""
        result, station = answer
        if isinstance(result, Failure) and trace.origin != GENERATED:
            self._enter_next()
        if isinstance(result, Failure) and result.kind.is_blameless:
            return self._note_blameless(result, name)
        self.progress.trials += 1
        self.stale += 1
        latency = None if isinstance(result, Failure) else _microseconds(result)
        self._has_tried_generated |= trace.origin == GENERATED
        if trace.origin == GENERATED:
            self._unobserved.append((trace.to_json(), latency))
        if latency is None:
            self._note(result, name)
            self._unsaved.append(Record(trace, None, result.kind, result.detail, station))
        else:
            self._admit(Finalist(latency, trace, binary))
            self._unsaved.append(Record(trace, latency, station=station))

    def _note_blameless(self, failure: Failure, which: str) -> None:
        if failure.kind is FailureKind.LOST:
            self._note(failure, which)
        elif failure.kind is FailureKind.UNAVAILABLE and failure.detail not in self._said:
            self._said.add(failure.detail)
            warn(f"{failure.detail}. Tuning goes on without it")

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
        if finalist.latency_us <= 0.99 * self._last_gain_us:
            self.stale, self._last_gain_us = 0, finalist.latency_us
        self.finalists = shortlist([*self.finalists, finalist])
        self.progress.best_us = self.finalists[0].latency_us
        self._patience_ends = min(self._patience_ends, time.monotonic() + _STORED_LIBRARY_SECONDS)

    def _crown(self, retimed: list[Finalist]) -> None:
        origins = {each.trace.origin for each in retimed}
        self._retimed += [*self._suspects, *(each.trace for each in self.finalists if each.trace.origin in origins)]
        self.finalists = champions(retimed)
        self.progress.best_us, self._saved = self.finalists[0].latency_us, []

    def _raced(self, close: list[Finalist], answer: Answer) -> None:
        if isinstance(race := answer.result, Race):
            self.race = race
            self.raced = [each._replace(latency_us=_microseconds(new)) for each, new in zip(close, race.latencies)]
            self._crown(self.raced)
        elif not race.kind.is_blameless:
            self._try_alone()

    def _try_alone(self) -> None:
        """A race failed as a whole, so the winner is the best finalist that still passes on its own."""
        if self.finalists:
            self._ask("measure", (self.finalists[0].binary, None), self._tried_alone)

    def _tried_alone(self, answer: Answer) -> None:
        (result, station), best = answer, self.finalists[0]
        if not isinstance(result, Failure):
            self._crown([best._replace(latency_us=_microseconds(result))])
        elif result.kind is FailureKind.UNAVAILABLE:
            self._note_blameless(result, self.finalists.pop(0).trace.origin)
            self._try_alone()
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
