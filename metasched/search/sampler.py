"""Draws candidates that fit the target, and keeps count of why others did not."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence

from metasched.errors import Rejection, ScheduleError
from metasched.schedule.plan import Plan
from metasched.schedule.recorder import Decision
from metasched.schedule.sketch import Sketch
from metasched.schedule.trace import Trace
from metasched.search.interfaces import Candidate
from metasched.target import Target

# A sketch counts as exhausted after this many draws in a row that give nothing new.
_PATIENCE = 300


class PlanSet:
    """Keeps only hashes, so that a long search does not grow by kilobytes with each trial."""

    def __init__(self) -> None:
        self._hashes: set[int] = set()

    def add(self, plan: Plan) -> None:
        self._hashes.add(hash(plan))

    def __contains__(self, plan: Plan) -> bool:
        return hash(plan) in self._hashes


class Sampler:
    def __init__(self, sketches: Sequence[Sketch], target: Target, seed: int) -> None:
        self.target, self.rng = target, random.Random(seed)
        self.rejections: Counter[str] = Counter()
        self.taken = PlanSet()  # measured, or on the way there
        self._by_trace = {sketch.trace: sketch for sketch in sketches}
        self._fruitless = dict.fromkeys(sketches, 0)

    def candidate(self, sketch: Sketch, decisions: Sequence[Decision] = ()) -> Candidate | None:
        try:
            schedule = sketch.sample(self.rng, decisions)
            return Candidate(sketch, schedule.decisions, schedule.plan(self.target))
        except ScheduleError as error:  # in a space made by hand, a step may be legal for only some decisions
            self.rejections[error.reason if isinstance(error, Rejection) else str(error)] += 1
            return None

    def recognise(self, trace: Trace) -> Candidate | None:
        """The candidate of a stored trace, if today's rules still make it."""
        try:
            sketch = self._by_trace.get(trace.undecided())
            schedule = sketch.replay(trace.decisions) if sketch else None
            return Candidate(sketch, schedule.decisions, schedule.plan(self.target)) if sketch and schedule else None
        except ScheduleError:
            return None

    def fresh(self, known: set[Plan] | PlanSet) -> Iterator[Candidate]:
        """Random candidates that are neither taken nor in `known`, to which they are added."""
        while live := [sketch for sketch, misses in self._fruitless.items() if misses < _PATIENCE]:
            sketch = self.rng.choice(live)
            candidate = self.candidate(sketch)
            if candidate is None or candidate.plan in self.taken or candidate.plan in known:
                self._fruitless[sketch] += 1
            else:
                self._fruitless[sketch] = 0
                known.add(candidate.plan)
                yield candidate
