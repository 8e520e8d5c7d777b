"""Times a search's finalists again, in turns: the best of many noisy times is partly luck."""

from functools import partial

from metasched.database import Record
from metasched.search.dispatcher import Answer
from metasched.search.failures import Failures
from metasched.search.finalists import Finalist, worth_racing
from metasched.search.interfaces import Failure, FailureKind, Race
from metasched.search.jobs import Jobs, microseconds
from metasched.search.standings import Standings


class Final:
    def __init__(self, jobs: Jobs, standings: Standings, failures: Failures) -> None:
        self._jobs, self._standings, self._failures = jobs, standings, failures
        self.race: Race | None = None
        self.raced: list[Finalist] = []  # with the times of that race

    def start(self, seconds: float) -> None:
        close = worth_racing(self._standings.finalists)
        arguments = [each.binary for each in close], close[-1].latency_us, seconds
        self._jobs.ask("race", arguments, partial(self._raced, close))

    def _raced(self, close: list[Finalist], answer: Answer) -> None:
        if isinstance(race := answer.result, Race):
            self.race = race
            self.raced = [each._replace(latency_us=microseconds(new)) for each, new in zip(close, race.latencies)]
            self._standings.crown(self.raced)
        elif not race.kind.is_blameless:
            self._try_alone()

    def _try_alone(self) -> None:
        """A race failed as a whole, so the winner is the best finalist that still passes on its own."""
        if finalists := self._standings.finalists:
            self._jobs.ask("measure", (finalists[0].binary, None), self._tried_alone)

    def _tried_alone(self, answer: Answer) -> None:
        (result, station), standings = answer, self._standings
        best = standings.finalists[0]
        if not isinstance(result, Failure):
            standings.crown([best._replace(latency_us=microseconds(result))])
        elif result.kind is FailureKind.UNAVAILABLE:
            self._failures.note_blameless(result, standings.finalists.pop(0).trace.origin)
            self._try_alone()
        elif not result.kind.is_blameless:
            standings.suspects.append(standings.finalists.pop(0).trace)
            self._failures.note(result, "a finalist")
            if result.kind is not FailureKind.TIMEOUT:  # that may be only a busy machine, and withdraws nothing
                standings.withdraw(Record(best.trace, None, *result, station))
            self._try_alone()
