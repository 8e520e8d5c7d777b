"""Builds the best kernels of earlier runs again, so that a search begins with them as its finalists."""

import heapq
import math
import time
from functools import partial

from metasched.codegen.source import Binary
from metasched.database import Record, Winner
from metasched.schedule.trace import Trace
from metasched.search.dispatcher import Answer
from metasched.search.failures import Failures
from metasched.search.finalists import Finalist
from metasched.search.interfaces import Failure, FailureKind
from metasched.search.jobs import Jobs, microseconds
from metasched.search.standings import Standings

_STAND_INS = 2  # earlier candidates that are built again beside a stored winner, in case it fails
_STORED_LIBRARY_SECONDS = 2.0  # a finished search waits so long for one: enough to find it in the cache


class Resumption:
    def __init__(self, jobs: Jobs, standings: Standings, failures: Failures) -> None:
        self._jobs, self._standings, self._failures = jobs, standings, failures
        self.awaited_generated = self.awaited_libraries = 0
        self.has_generated = False  # whether a generated kernel is back

    @property
    def is_under_way(self) -> bool:
        is_patient = time.monotonic() < self._standings.first_admitted + _STORED_LIBRARY_SECONDS
        return bool(self.awaited_generated or (self.awaited_libraries and is_patient))

    def resume_stand_ins(self, records: list[Record], stored: Winner | None) -> None:
        failed = {record.trace for record in records if record.failure}
        timed = [(r.latency_us, r.trace) for r in records if r.latency_us is not None and r.trace not in failed]
        fastest = heapq.nsmallest(_STAND_INS, timed, key=lambda pair: pair[0])
        # The winner has won a race, so a better time of another was probably luck. The next race will tell.
        least_us = math.nextafter(stored.latency_us, math.inf) if stored else 0
        for latency, trace in fastest:
            if not stored or trace != stored.trace:
                self.awaited_generated += 1
                self._jobs.ask("build", (trace,), partial(self._resumed, max(latency, least_us), trace))

    def resume_generated(self, stored: Winner, is_in_space: bool) -> None:
        self.awaited_generated += 1
        if is_in_space:
            self._jobs.ask("build", (stored.trace,), partial(self._regenerated, stored))
        else:
            self._resume_source(stored)

    def resume_library(self, stored: Winner) -> None:
        self.awaited_libraries += 1
        self._jobs.build_library(stored.source, partial(self._library_resumed, stored))

    def _resume_source(self, stored: Winner) -> None:
        self._jobs.ask("build", (stored.source,), partial(self._resumed, stored.latency_us, stored.trace))

    def _regenerated(self, stored: Winner, built: Answer) -> None:
        """A stored winner gets what the compiler has since learnt, once that new code has passed the check."""

        def measured(timing: Answer) -> None:
            if isinstance(timing.result, Failure):
                self._resume_source(stored)
            else:
                self._standings.retimed.append(stored.trace)
                self._resumed(microseconds(timing.result), stored.trace, built)
                self._standings.unchecked.discard(stored.trace)

        if not isinstance(built.result, Binary):
            self._resume_source(stored)
        elif built.result.source == stored.source:
            self._resumed(stored.latency_us, stored.trace, built)
        else:
            self._jobs.ask("measure", (built.result, None), measured)

    def _resumed(self, latency_us: float, trace: Trace, answer: Answer) -> None:
        self.awaited_generated -= 1
        if isinstance(answer.result, Binary):
            self.has_generated = True
            self._admit(Finalist(latency_us, trace, answer.result))
        elif answer.result.kind is FailureKind.BUILD:
            self._standings.retimed.append(trace)

    def _library_resumed(self, stored: Winner, answer: Answer) -> None:
        self.awaited_libraries -= 1
        if isinstance(answer.result, Binary):
            self._admit(Finalist(stored.latency_us, stored.trace, answer.result))
        else:
            self._failures.note_blameless(answer.result, stored.origin)

    def _admit(self, finalist: Finalist) -> None:
        self._standings.unchecked.add(finalist.trace)
        self._standings.admit(finalist)
