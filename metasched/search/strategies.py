"""Ways to choose what to measure next."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain, islice
from typing import NamedTuple, Protocol, runtime_checkable

from metasched.errors import ArgumentError
from metasched.plan.planner import Plan
from metasched.schedule.recorder import Decision
from metasched.schedule.sketch import Sketch
from metasched.schedule.trace import Trace
from metasched.search.interfaces import Candidate, CostModel, Mutator
from metasched.search.sampler import Sampler
from metasched.search.transfer import Values

_POPULATION, _CHILDREN, _ELITES = 128, 128, 16
_REPLAYS_PER_ARRIVAL = 2  # few draws fit in all of several kernels, and breeding finds those sooner
_SCOUTS_SHARE = 0.25
_PROMISING, _DOUBTFUL, _RIVALLING = 3, 1.6, 1.25  # times slower than the favourite
# The share of a batch that is not the model's pick grows with the trials since the best last improved.
_LEAST_EXPLORATION, _MOST_EXPLORATION, _STALE_TRIALS = 0.15, 0.7, 48
_NEIGHBOURS_SHARE = 0.6  # of the explorers; the rest are newcomers
_TRANSPLANT_SHARE = 0.2  # of the children, which move to a related sketch
_CROSSOVER_SHARE = 0.5  # of the rest, which mix two parents: a good pipeline then reaches every tiling
_GRAFT_SHARE = 0.7  # of those that mix several kernels, which take one of them whole
_GRAFTED_SKETCHES, _HINTS = 10, 24  # the winners of other workloads that a sketch, or a part of one, tries
_HOPELESS = 16  # times slower than the favourite, as the model sees it
_RETRAIN_SHARE = 0.1  # the model is retrained whenever its data has grown by this much
_MOST_MEASURED = 2048
_SMALL = 16  # times fewer points than the largest kernel has
_SUGGESTED_SHARE = 0.25  # of the first batch, at most
_MOST_ALIKE = 4  # of a family: among the breeders, and among the model's picks that await their times
# The opening goes in rounds: so many of the best sketches each get so many random newcomers, and so many children.
_OPENING_ROUNDS = ((4, 4, 8), (3, 3, 16), (3, 0, 16), *[(2, 0, 28)] * 4, *[(1, 0, 48)] * 4)
_RETILED, _RETILING_ROUND = 2, 3  # sketches, once their other decisions have had so many rounds to settle
_OPENING_SCOUTS, _OPENING_BREEDERS, _OPENING_ALIKE = 2, 8, 2  # of each sketch
_CPU_SCOUTS = 16  # a CPU has no winners to start from, and most draws of its best sketch are hopeless

Scored = list[tuple[float, Candidate]]
Winners = Callable[[str], Sequence[Values]]  # what has won elsewhere for a sketch of this name, the commonest first


class _Round(NamedTuple):
    """What is drawn and bred for one batch."""

    immigrants: int
    generations: int
    breeders: int


_FIRST = _Round(immigrants=16, generations=1, breeders=0)  # the opening has bred all but the measured candidates
_LATER = _Round(immigrants=64, generations=3, breeders=48)


@runtime_checkable
class _SlowStarter(Protocol):
    """A cost model that predicts at once, but can learn only after a while."""

    def prepare_to_learn(self, samples: int) -> bool: ...


class RandomSearch:
    """The baseline: valid candidates, uniformly among the sketches."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def propose(self, count: int) -> list[Candidate]:
        return list(islice(self._sampler.fresh(self._sampler.taken), count))

    def observe(self, candidate: Candidate, latency_us: float | None) -> None:
        self._sampler.taken.add(candidate.plan)

    def suggest(self, traces: Sequence[Trace]) -> None:
        pass


class Evolution:
    """Breeds a population under the cost model, from the best measured candidates and random newcomers."""

    def __init__(
        self, sampler: Sampler, model: CostModel, mutators: Sequence[Mutator], winners: Winners | None = None
    ) -> None:
        self._sampler, self._model, self._mutators, self._rng = sampler, model, mutators, sampler.rng
        self._winners = winners or (lambda _: ())
        self._measured: list[tuple[Candidate, float | None]] = []
        self._untrained = self._stale = 0
        self._best_us = math.inf
        self._population: list[Candidate] = []  # unmeasured, the most promising first
        self._tried: set[tuple[Sketch, str]] = set()  # decisions that would give nothing new in this round
        self._suggested: list[Candidate] = []
        self._awaited: set[Plan] = set()  # of the last batch

    def observe(self, candidate: Candidate, latency_us: float | None) -> None:
        self._sampler.taken.add(candidate.plan)
        self._awaited.discard(candidate.plan)
        self._measured.append((candidate, latency_us))
        self._untrained += 1
        if len(self._measured) > _MOST_MEASURED:  # the best stay, and a sample of the others
            self._measured.sort(key=lambda pair: pair[1] or math.inf)
            best, others = self._measured[: _MOST_MEASURED // 4], self._measured[_MOST_MEASURED // 4 :]
            self._measured = best + self._rng.sample(others, _MOST_MEASURED // 2)
        self._stale = 0 if latency_us and latency_us < self._best_us * 0.99 else self._stale + 1
        self._best_us = min(self._best_us, latency_us or math.inf)

    def suggest(self, traces: Sequence[Trace]) -> None:
        self._suggested = list({each.plan: each for each in map(self._sampler.adopt, traces) if each}.values())

    def propose(self, count: int) -> list[Candidate]:
        self._retrain(count)
        known, current = {candidate.plan for candidate in self._population}, _LATER if self._population else _FIRST
        # The model says which of the other workloads are similar: their winners look good here too.
        suggested, self._suggested = self._scored([x for x in self._suggested if x.plan not in self._sampler.taken]), []
        scored = self._joined(self._scored(self._population), (each for _, each in suggested), known)
        scored = self._opening(scored, known) if current is _FIRST else scored
        arrivals = self._arrivals(current.immigrants, scored, known)
        scored = _merged(arrivals, scored)
        # Exploring leaves out the hopeless, which can take a thousand times as long to measure.
        newcomers = [candidate for time, candidate in arrivals if time <= _HOPELESS * scored[0][0]]
        scored, neighbours = self._bred(scored, current, known)
        ranked = [candidate for _, candidate in scored]
        hints = _rivals(scored) if current is _FIRST else []
        hints += [candidate for time, candidate in suggested if time <= _PROMISING * scored[0][0]]
        batch = self._choose(count, ranked, hints, neighbours, newcomers)
        self._awaited = {candidate.plan for candidate in batch}
        for plan in self._awaited:
            self._sampler.taken.add(plan)
        rest = [candidate for candidate in ranked if candidate.plan not in self._sampler.taken]
        # Once random draws have dried up, what is dropped here could not be found again.
        self._population = list(islice(dict.fromkeys([*_varied(rest), *rest]), _POPULATION)) if arrivals else rest
        return batch

    def favourite(self) -> Candidate | None:
        """The model's best, before anything is measured."""
        return next((candidate for _, candidate in self._opening([], set())), None)

    def _opening(self, scored: Scored, known: set[Plan]) -> Scored:
        """From winners of other workloads and a few draws, sketches breed apart, and the slower ones drop out."""
        sampler = self._sampler
        hints = (
            x for each in sampler.sketches for x in islice(sampler.nearest(each, self._winners(each.name)), _HINTS)
        )
        scored = self._joined(scored, hints, known)
        count = _OPENING_SCOUTS if sampler.target.is_gpu else _CPU_SCOUTS
        scouts = [each for sketch in sampler.sketches for each in sampler.draws(sketch, count, known)]
        scored = self._with_winners(_merged(scored, self._scored(scouts)), known)
        for number, (survivors, newcomers, children) in enumerate(_OPENING_ROUNDS):
            scored = self._with_all_tiles(scored, known) if number == _RETILING_ROUND else scored
            promising = dict.fromkeys(each.sketch for time, each in scored if time <= _PROMISING * scored[0][0])
            new = []
            for sketch in islice(promising, survivors):
                own = _varied((each for _, each in scored if each.sketch is sketch), most=_OPENING_ALIKE)
                new += sampler.draws(sketch, newcomers, known)
                new += self._children(list(islice(own, _OPENING_BREEDERS)), children, known)
            scored = _merged(scored, self._scored(new))
        return scored

    def _bred(self, scored: Scored, current: _Round, known: set[Plan]) -> tuple[Scored, list[Candidate]]:
        """With the new generations. Also gives the children of the best measured candidates."""
        timed = [(latency, candidate) for candidate, latency in self._measured if latency is not None]
        elites = [candidate for _, candidate in heapq.nsmallest(_ELITES, timed, key=lambda pair: pair[0])]
        self._tried = {(each.sketch, repr(each.decisions)) for each in elites + [each for _, each in scored]}
        neighbours: list[Candidate] = []
        for _ in range(current.generations):
            fittest = list(islice(_varied(candidate for _, candidate in scored), current.breeders))
            neighbours += (near := self._children(elites, _CHILDREN // 3, known))
            scored = _merged(scored, self._scored(near + self._children(fittest, _CHILDREN - len(near), known)))
        return scored, neighbours

    def _joined(self, scored: Scored, candidates: Iterable[Candidate], known: set[Plan]) -> Scored:
        """With those of `candidates` that are new, which are then known."""
        new = {x.plan: x for x in candidates if x.plan not in known and x.plan not in self._sampler.taken}
        known.update(new)
        return _merged(scored, self._scored(list(new.values())))

    def _with_winners(self, scored: Scored, known: set[Plan]) -> Scored:
        """Chance seldom suits several kernels at once. So each in turn tries what has won for its kind elsewhere."""
        for best in _best_of_each(scored)[:_GRAFTED_SKETCHES]:
            own, sketch = [best], best[1].sketch
            for part in sketch.parts if len(sketch.parts) > 1 else ():
                alike = (values for values in self._winners(part.name) if len(values) == len(part.decisions))
                own = self._joined(own, self._sampler.grafted(own[0][1], part, islice(alike, _HINTS)), known)
            scored = _merged(scored, [each for each in own if each is not best])
        return scored

    def _with_all_tiles(self, scored: Scored, known: set[Plan]) -> Scored:
        """The few tiles that fill all SMs evenly lie far apart, so breeding misses them. The leaders try every one."""
        leaders = [each for time, each in _best_of_each(scored)[:_RETILED] if time <= _RIVALLING * scored[0][0]]
        return self._joined(scored, (x for each in leaders for x in self._sampler.retiled(each)), known)

    def _retrain(self, coming: int) -> None:
        """Until the model is ready to learn, the search goes on with what it knows."""
        latencies = [latency for _, latency in self._measured]
        samples = coming + sum(latency is not None for latency in latencies)
        if isinstance(self._model, _SlowStarter) and not self._model.prepare_to_learn(samples):
            return
        if self._untrained > (len(self._measured) - self._untrained) * _RETRAIN_SHARE:
            self._model.update([candidate.plan for candidate, _ in self._measured], latencies)
            self._untrained = 0

    def _arrivals(self, count: int, settled: Scored, known: set[Plan]) -> Scored:
        """Random newcomers: some of any sketch, and the rest of the sketches that come near the best."""
        scouts = self._scored(list(islice(self._sampler.fresh(known), int(count * _SCOUTS_SHARE))))
        best = min((time for time, _ in scouts + settled), default=0)
        promising = {candidate.sketch for time, candidate in scouts + settled if time <= _PROMISING * best}
        others, most_replays = [], self._sampler.replays + count * _REPLAYS_PER_ARRIVAL
        for candidate in islice(self._sampler.fresh(known, promising), count - len(scouts)):
            others.append(candidate)
            if self._sampler.replays > most_replays:
                break
        return scouts + self._scored(others)

    def _scored(self, candidates: list[Candidate]) -> Scored:
        scores = self._model.predict([candidate.plan for candidate in candidates]) if candidates else []
        if len(scores) != len(candidates):
            raise ArgumentError(f"the cost model gave {len(scores)} predictions for {len(candidates)} plans")
        return sorted(zip(scores, candidates), key=lambda pair: pair[0])

    def _children(self, parents: list[Candidate], count: int, known: set[Plan]) -> list[Candidate]:
        """New offspring of `parents`, which come best first and breed the more for it."""
        children = []
        for _ in range(count if parents else 0):
            sketch, decisions = self._offspring(parents)
            if (key := (sketch, repr(decisions))) in self._tried:
                continue
            self._tried.add(key)
            child = self._sampler.candidate(sketch, decisions)
            if child and child.plan not in known and child.plan not in self._sampler.taken:
                known.add(child.plan)
                self._tried.add((sketch, repr(child.decisions)))
                children.append(child)
        return children

    def _offspring(self, parents: list[Candidate]) -> tuple[Sketch, tuple[Decision, ...]]:
        sketch, decisions, _ = parent = self._one_of(parents)
        if self._rng.random() < _TRANSPLANT_SHARE:
            moved = self._sampler.transplanted(sketch, decisions)
            if moved[0] is not sketch:
                return moved
        mates = [other for other in parents if other.sketch is sketch and other is not parent]
        if mates and self._rng.random() < _CROSSOVER_SHARE:
            theirs = self._one_of(mates).decisions
            if len(sketch.parts) > 1 and self._rng.random() < _GRAFT_SHARE:  # one kernel's decisions suit each other
                part = self._rng.choice(sketch.parts)
                return sketch, part.grafted(decisions, part.of(theirs))
            return sketch, tuple(map(self._rng.choice, zip(decisions, theirs)))
        for _ in range(self._rng.choice((1, 1, 2, 3))):
            decisions = tuple(self._rng.choice(self._mutators)(sketch, decisions, self._rng) or decisions)
            if sum(value is not None for _, value in decisions) < len(sketch.trace.sampling):
                break  # the rest is left to chance, and a mutator needs all
        return sketch, decisions

    def _one_of(self, ranked: list[Candidate]) -> Candidate:
        return ranked[int(len(ranked) * self._rng.random() ** 2)]

    def _choose(
        self,
        count: int,
        ranked: list[Candidate],
        hints: list[Candidate],
        neighbours: list[Candidate],
        newcomers: list[Candidate],
    ) -> list[Candidate]:
        """Mostly the model's favourites, and a few that it did not pick, since it may be wrong."""
        batch: dict[Plan, Candidate] = {}

        def take(candidates: Iterable[Candidate], limit: int) -> None:
            for candidate in islice((c for c in candidates if c.plan not in batch), limit):
                batch[candidate.plan] = candidate

        def is_new(candidate: Candidate) -> bool:
            return _large_kernels(candidate.plan) not in asked

        asked = set(map(_large_kernels, (*self._awaited, *(each.plan for each, _ in self._measured))))
        staleness = min(1, self._stale / _STALE_TRIALS)
        share = _LEAST_EXPLORATION + (_MOST_EXPLORATION - _LEAST_EXPLORATION) * staleness
        explorers = sum(self._rng.random() < share for _ in range(count - 1))
        take(hints, min(int(count * _SUGGESTED_SHARE), count - explorers - 1))
        take(_varied(filter(is_new, ranked), self._awaited), count - explorers - len(batch))
        near = filter(is_new, self._rng.sample(neighbours, len(neighbours)))
        take(_varied(near, most=count), round(explorers * _NEIGHBOURS_SHARE))
        take(self._rng.sample(newcomers, len(newcomers)), count - len(batch))
        take(ranked, count - len(batch))
        # The most promising go first, since the time may end before the batch does.
        return [batch[candidate.plan] for candidate in ranked if candidate.plan in batch]


def _merged(*lists: Scored) -> Scored:
    return sorted(chain(*lists), key=lambda pair: pair[0])


def _rivals(scored: Scored) -> list[Candidate]:
    """The model errs most in how sketches of several kernels compare, with each other and with one that fuses them."""
    bests = [(time / scored[0][0], each) for time, each in _best_of_each(scored)]
    fused = [each for slowdown, each in bests if slowdown <= _DOUBTFUL and len(each.plan) < len(scored[0][1].plan)]
    return fused[:1] + [each for slowdown, each in bests if slowdown <= _RIVALLING and len(each.sketch.parts) > 1]


def _best_of_each(scored: Scored) -> Scored:
    """Of each sketch, in their order."""
    bests = dict[Sketch, tuple[float, Candidate]]()
    for pair in scored:
        bests.setdefault(pair[1].sketch, pair)
    return list(bests.values())


def _varied(ranked: Iterable[Candidate], earlier: Iterable[Plan] = (), most: int = _MOST_ALIKE) -> Iterable[Candidate]:
    """Skips all but the first few of each family, so that a batch asks different questions."""
    seen, asked = Counter(map(_family, earlier)), set[Plan]()
    for candidate in ranked:
        if (large := _large_kernels(candidate.plan)) not in asked:
            asked.add(large)
            seen[family := _family(candidate.plan)] += 1
            if seen[family] <= most:
                yield candidate


def _large_kernels(plan: Plan) -> Plan:
    """Where there are several, a change in a small one beside them would be lost in the noise."""
    most = max((kernel.points for kernel in plan), default=0)
    large = tuple(kernel for kernel in plan if kernel.points * _SMALL > most)
    return large if len(large) > 1 else plan


def _family(plan: Plan) -> Hashable:
    """How the largest kernel shares out its work. The arrangement within a tile matters less."""
    if not (kernel := max(plan, key=lambda each: each.points, default=None)):
        return None
    tiles, launch = tuple(operand.tile_shape for operand in kernel.operands), kernel.launch
    blocks = launch.resident if launch.persistent else 0  # on an SM; only persistent kernels choose that
    return kernel.tasks, blocks, launch.teams, launch.threads, kernel.accumulators, kernel.atom, tiles
