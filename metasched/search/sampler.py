"""Draws candidates that fit the target, and keeps count of why others did not."""

import random
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Iterator, Sequence

from metasched.errors import Rejection, ScheduleError
from metasched.hardware.target import Target
from metasched.plan.planner import Plan
from metasched.schedule.recorder import Decision
from metasched.schedule.schedule import Schedule
from metasched.schedule.sketch import Part, Sketch
from metasched.schedule.trace import Trace
from metasched.search.interfaces import Candidate
from metasched.search.transfer import Values, carried_over, nearest_decisions, shared_questions

# A sketch counts as exhausted after this many draws in a row that give nothing new.
_PATIENCE = 300
_DRAWS = 10  # from one sketch, before another is chosen
_MOST_TILES = 1024  # that one candidate is tried with; a space made by hand may have far more
_REMEMBERED = 4096  # outcomes, since evolution breeds the same children in round after round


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
        self.sketches, self.target, self.rng = sketches, target, random.Random(seed)
        self.rejections: Counter[str] = Counter()
        self.replays = 0  # of sketches, which is most of its work
        self.taken = PlanSet()  # measured, or on the way there
        self._by_trace = {sketch.trace: sketch for sketch in sketches}
        self._fruitless, self._waiting = dict.fromkeys(sketches, 0), list[Sketch]()
        self._relatives: dict[Sketch, list[tuple[Sketch, dict[int, int]]]] = {}
        self._fitting: dict[Sketch, list[Decision]] = {}  # what the next random draw keeps of the last
        self._outcomes: OrderedDict[tuple[Sketch, str], Candidate | None] = OrderedDict()

    def candidate(self, sketch: Sketch, decisions: Sequence[Decision] = (), is_drawn: bool = False) -> Candidate | None:
        """Decisions that are left open are drawn. Rings that are too deep for shared memory are made to fit."""
        if (key := (sketch, repr(decisions))) not in self._outcomes:
            self.replays += 1
            try:
                schedule = sketch.draw(self.rng, decisions or self._fitting.pop(sketch, ()))
            except ScheduleError as error:  # in a space made by hand, a step may be legal for only some decisions
                self._count(error)
                return None
            if (key := (sketch, repr(schedule.decisions))) not in self._outcomes:
                self._outcomes[key] = self._planned(sketch, schedule, is_random=is_drawn or not decisions)
        self._outcomes.move_to_end(key)
        if len(self._outcomes) > _REMEMBERED:
            self._outcomes.popitem(last=False)
        return self._outcomes[key]

    def _planned(self, sketch: Sketch, schedule: Schedule, is_random: bool) -> Candidate | None:
        try:
            return Candidate(sketch, schedule.decisions, schedule.plan(self.target))
        except ScheduleError as error:
            if shallower := sketch.shallower(schedule.decisions, error):
                return self.candidate(sketch, shallower, is_random)
            self._count(error)
            if is_random:
                self._fitting[sketch] = sketch.fitting(schedule.decisions, error)
            return None

    def _count(self, error: ScheduleError) -> None:
        self.rejections[error.reason if isinstance(error, Rejection) else str(error)] += 1

    def transplanted(self, sketch: Sketch, decisions: Sequence[Decision]) -> tuple[Sketch, tuple[Decision, ...]]:
        """The same decisions in a sketch that asks mostly the same questions, if there is one. Others are left open."""
        if sketch not in self._relatives:
            pairs = (
                (other, shared_questions(sketch.trace, other.trace)) for other in self._fruitless if other is not sketch
            )
            self._relatives[sketch] = [(other, places) for other, places in pairs if places]
        if not self._relatives[sketch]:
            return sketch, tuple(decisions)
        other, places = self.rng.choice(self._relatives[sketch])
        kinds = (each.decision_kind or "" for each in other.trace.sampling)
        return other, tuple(decisions[places[n]] if n in places else (kind, None) for n, kind in enumerate(kinds))

    def recognise(self, trace: Trace) -> Candidate | None:
        """The candidate of a stored trace, if today's rules still make it."""
        try:
            sketch = self._by_trace.get(trace.undecided())
            schedule = sketch.replay(trace.decisions) if sketch else None
            return Candidate(sketch, schedule.decisions, schedule.plan(self.target)) if sketch and schedule else None
        except ScheduleError:
            return None

    def adopt(self, trace: Trace) -> Candidate | None:
        """The candidate that is most like a trace of another workload."""
        try:
            carried = carried_over(trace, list(self._fruitless)) if self._fruitless else None
        except (TypeError, LookupError):  # a stored trace may hold anything
            return None
        return self.candidate(*carried) if carried else None

    def nearest(self, sketch: Sketch, winners: Iterable[Values]) -> Iterator[Candidate]:
        """For each winner of another workload, the candidates that are most like it, if those fit."""
        for values in winners:
            if decisions := nearest_decisions(sketch.trace.sampling, values):
                yield from self._mended(sketch, decisions)

    def grafted(self, candidate: Candidate, part: Part, winners: Iterable[Values]) -> Iterator[Candidate]:
        """The same, with only one part of a candidate like each winner."""
        sketch, decisions, _ = candidate
        for values in winners:
            if graft := nearest_decisions(part.of(sketch.trace.sampling), values):
                yield from self._mended(sketch, part.grafted(decisions, graft))

    def retiled(self, candidate: Candidate) -> Iterator[Candidate]:
        sketch, decisions, _ = candidate
        if len(ways := sketch.retiled(decisions)) > _MOST_TILES:
            ways = self.rng.sample(ways, _MOST_TILES)
        return filter(None, (self.candidate(sketch, each) for each in ways))

    def _mended(self, sketch: Sketch, decisions: Sequence[Decision]) -> Iterator[Candidate]:
        return filter(None, (self.candidate(sketch, each) for each in sketch.mended(decisions)))

    def draws(self, sketch: Sketch, count: int, known: set[Plan]) -> list[Candidate]:
        """Up to `count` random candidates of one sketch, with little patience. They are added to `known`."""
        found: list[Candidate] = []
        for _ in range(count * _DRAWS):
            candidate = self.candidate(sketch) if len(found) < count else None
            if candidate and candidate.plan not in known and candidate.plan not in self.taken:
                known.add(candidate.plan)
                found.append(candidate)
        return found

    def fresh(self, known: set[Plan] | PlanSet, among: Collection[Sketch] = ()) -> Iterator[Candidate]:
        """Random candidates that are neither taken nor in `known`, to which they are added."""
        wanted = among or self._fruitless
        while live := [sketch for sketch, misses in self._fruitless.items() if misses < _PATIENCE and sketch in wanted]:
            # They take turns, so that chance overlooks none.
            self._waiting = [sketch for sketch in self._waiting if sketch in live] or self.rng.sample(live, len(live))
            sketch = self._waiting.pop()
            # A sketch whose limits are tight is no worse for that, so it gets several draws.
            candidate = next(filter(None, (self.candidate(sketch) for _ in range(_DRAWS))), None)
            if candidate is None or candidate.plan in self.taken or candidate.plan in known:
                self._fruitless[sketch] += 1 if candidate else _DRAWS
            else:
                self._fruitless[sketch] = 0
                known.add(candidate.plan)
                yield candidate
