"""Solves ahead those constraints of a sketch that only categorical decisions enter.

Tight limits would otherwise reject nearly all draws, and a search would take the sketch for empty.
"""

import math
import random
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from metasched.schedule.sampling import CATEGORICAL
from metasched.schedule.trace import Ref, Trace

_MOST_COMBINATIONS = 2**18


class _Question(NamedTuple):
    position: int  # among the sketch's decisions
    candidates: tuple[int, ...]


class _Limit(NamedTuple):
    factors: list[_Question | int]
    low: int
    high: int

    @property
    def questions(self) -> set[_Question]:
        return {factor for factor in self.factors if isinstance(factor, _Question)}


class Group:
    """Decisions that constraints tie together."""

    def __init__(self, limits: Sequence[_Limit]) -> None:
        self.limits, self.questions = limits, sorted({x for limit in limits for x in limit.questions})

    @cached_property
    def _allowed(self) -> NDArray[np.intp]:
        """A row for each combination that keeps all limits."""
        grids = dict(zip(self.questions, np.ix_(*(np.array(x.candidates, float) for x in self.questions))))
        products = (
            math.prod(grids[x] if isinstance(x, _Question) else x for x in each.factors) for each in self.limits
        )
        kept = ((limit.low <= product) & (product <= limit.high) for limit, product in zip(self.limits, products))
        return np.argwhere(reduce(np.logical_and, kept))

    def draw(self, values: list[Any], rng: random.Random) -> None:
        """Fills in those of its decisions that are None. If nothing goes with the others, a replay will say why."""
        given = [values[question.position] for question in self.questions]
        if None not in given:
            return
        rows = self._allowed
        for column, value in enumerate(given):
            rows = rows[rows[:, column] == value] if type(value) is int else rows
        if len(rows):
            for question, value in zip(self.questions, rows[rng.randrange(len(rows))].tolist()):
                values[question.position] = value

    def combinations(self, values: list[Any], depths: Collection[int]) -> list[list[Any]]:
        """Every way to choose the tile that one of its limits is about, with `depths` as great as they may be.

        That is the limit with the most choices, of those that no depth enters. Other decisions stay as they are.
        """
        tiles = (x.questions for x in self.limits if not any(each.position in depths for each in x.questions))
        free = max(tiles, key=_ways, default=set())
        kept = [n for n, x in enumerate(self.questions) if x not in free and x.position not in depths]
        rows = self._allowed[(self._allowed[:, kept] == [values[self.questions[n].position] for n in kept]).all(1)]
        ways = (dict(zip(self.questions, row)) for row in rows.tolist())  # in rising order, so the deepest is last
        deepest = {tuple(way[x] for x in free): {x.position: value for x, value in way.items()} for way in ways}
        return [[way.get(position, value) for position, value in enumerate(values)] for way in deepest.values()]

    def mended(self, values: list[Any]) -> list[list[Any]]:
        """The ways to keep its limits by moving at most two decisions to a neighbour, and none without need."""
        steps = self._allowed - [values[question.position] for question in self.questions]
        near = steps[(abs(steps).max(1) <= 1) & (abs(steps).sum(1) <= 2)].tolist()
        ways = [{x.position: values[x.position] + step for x, step in zip(self.questions, row) if step} for row in near]
        needed = (way for way in ways if not any(other.keys() < way.keys() for other in ways))
        return [[way.get(position, value) for position, value in enumerate(values)] for way in needed]


def groups_of(trace: Trace) -> list[Group]:
    questions = {
        each.results: _Question(position, each.argument(0, "candidates"))
        for position, each in enumerate(trace.sampling)
        if each.decision_kind == CATEGORICAL and all(type(x) is int for x in each.argument(0, "candidates"))
    }
    groups: list[Group] = []
    for each in (each for each in trace if each.primitive == "constrain"):
        factors = [questions.get(factor, factor) for factor in each.argument(0, "factors")]
        limit = _Limit(factors, each.argument(1, "low"), each.argument(2, "high"))
        if limit.questions and not any(isinstance(factor, Ref) for factor in factors):
            tied = [group for group in groups if not limit.questions.isdisjoint(group.questions)]
            groups = [group for group in groups if group not in tied]
            groups.append(Group([*(other for group in tied for other in group.limits), limit]))
    return [x for x in groups if _ways(x.questions) <= _MOST_COMBINATIONS]


def _ways(questions: Iterable[_Question]) -> int:
    return math.prod(len(question.candidates) for question in questions)
