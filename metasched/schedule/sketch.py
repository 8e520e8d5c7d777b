"""Sketches: traces whose decisions are still open. Each is one family of schedules."""

import numbers
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from metasched.compute.workload import Workload
from metasched.errors import ArgumentError, Rejection, ScheduleError
from metasched.hardware.target import Target
from metasched.schedule.constraints import Group, groups_of
from metasched.schedule.recorder import Decision
from metasched.schedule.sampling import CATEGORICAL, PERFECT_TILE
from metasched.schedule.schedule import Schedule
from metasched.schedule.trace import Handles, Trace

_COSTLY_STEPS, _MOST_DRAWS = 4, 2000

T = TypeVar("T")


class Part(NamedTuple):
    """What one rule has made of a sketch. It has kernels of its own, so its decisions matter to no other part."""

    name: str
    decisions: range
    kernel: int | None = None  # the place of its main one in the order of launches

    def of(self, whole: Sequence[T]) -> Sequence[T]:
        """Its share of what the sketch has for each decision."""
        return whole[self.decisions.start : self.decisions.stop]

    def grafted(self, whole: Sequence[Decision], own: Sequence[Decision]) -> tuple[Decision, ...]:
        return *whole[: self.decisions.start], *own, *whole[self.decisions.stop :]


class Sketch:
    def __init__(
        self,
        workload: Workload,
        trace: Trace,
        name: str = "sketch",
        target: Target | None = None,
        parts: Sequence[Part] = (),
    ) -> None:
        self.workload, self.trace, self.name, self.target = workload, trace.undecided(), name, target
        self.parts = [part for part in parts if part.decisions]
        # What comes before the first decision is the same every time, so it is applied once.
        instructions = self.trace.instructions
        fixed = next((n for n, each in enumerate(instructions) if each.decision_kind), len(instructions))
        self._start, self._open = Schedule(workload), instructions[fixed:]
        self._handles: Handles = {}
        for instruction in instructions[:fixed]:
            instruction.apply(self._start, self._handles, None)
        # Where the first decision reshapes a stage, what follows it is kept for each of its values.
        self._second = next((n for n, each in enumerate(self._open) if n and each.decision_kind), 0)
        self._after_first: dict[object, tuple[Schedule, Handles]] = {}

    def __repr__(self) -> str:
        return f"<Sketch {self.name} of {self.workload}, with {len(self.trace.sampling)} decisions>"

    def __str__(self) -> str:
        return str(self.trace)

    def replay(self, decisions: Iterable[Sequence[Any]]) -> Schedule:
        """The schedule that these decisions give, whether or not it fits a target."""
        listed = list(decisions) if isinstance(decisions, Iterable) else [decisions]
        given = [tuple(each) if isinstance(each, list | tuple) else (each,) for each in listed]
        expected = [instruction.decision_kind for instruction in self.trace.sampling]
        if [each[0] if len(each) == 2 and each[1] is not None else each for each in given] != expected:
            raise ScheduleError(f"the sketch takes (kind, value) decisions of the kinds {expected}, not {given}")
        return self._finish(self._start.copy(), [value for _, value in given])

    def sample(self, seed: int | None = None) -> Schedule:
        """A random schedule that fits the sketch's target. The same seed gives the same one."""
        if not isinstance(seed, numbers.Integral | None):
            raise ArgumentError(f"the seed must be an integer, not {seed!r:.80}")
        rng, reasons, kept = random.Random(seed and int(seed)), Counter[str](), list[Decision]()
        for _ in range(_MOST_DRAWS):
            schedule = None
            try:
                schedule = self.draw(rng, kept)
                if self.target:
                    schedule.plan(self.target)
                return schedule
            except ScheduleError as error:
                kept = self.fitting(schedule.decisions, error) if schedule else kept
                reasons[error.reason if isinstance(error, Rejection) else str(error)] += 1
        raise ScheduleError(f"none of {_MOST_DRAWS:,} samples of {self.name} fits: {reasons.most_common(1)[0][0]}")

    def draw(self, rng: random.Random, decisions: Sequence[Decision] = ()) -> Schedule:
        """A schedule that keeps those of `decisions` that apply, and draws the others.

        Raises `Rejection` if the result breaks one of the sketch's constraints.
        """
        schedule = self._start.copy()
        schedule._random, schedule._searching = rng, True
        values = [value for _, value in decisions] + [None] * (len(self.trace.sampling) - len(decisions))
        for group in self._constrained:
            group.draw(values, rng)
        return self._finish(schedule, values)

    def fitting(self, decisions: Sequence[Decision], error: ScheduleError) -> list[Decision]:
        """Those of the parts before the kernel that did not fit, to draw the rest again. All seldom fit at once."""
        passed = error.kernel if isinstance(error, Rejection) else 0
        kept = {n for part in self.parts if part.kernel is not None and part.kernel < passed for n in part.decisions}
        return [(kind, value if n in kept else None) for n, (kind, value) in enumerate(decisions)] if kept else []

    def mended(self, decisions: Sequence[Decision]) -> list[list[Decision]]:
        """The nearest decisions that keep the constraints: these themselves, if they do."""
        kinds, ways = [kind for kind, _ in decisions], [[value for _, value in decisions]]
        for group in self._constrained:
            ways = [mended for way in ways for mended in group.mended(way)]
        return [list(zip(kinds, way)) for way in ways]

    def shallower(self, decisions: Sequence[Decision], error: ScheduleError) -> list[Decision] | None:
        """If a kernel lacked shared memory, the same with its deepest ring cut down in proportion."""
        if not isinstance(error, Rejection) or error.room >= 1:
            return None
        others = {n for part in self.parts if part.kernel != error.kernel for n in part.decisions}
        rings = [(depths[decisions[n][1]], n) for n, depths in self._depths.items() if n not in others]
        for depth, n in sorted(rings, reverse=True):
            if fewer := [each for each in self._depths[n] if each <= depth * error.room]:
                return [*decisions[:n], (CATEGORICAL, self._depths[n].index(max(fewer))), *decisions[n + 1 :]]
        return None

    def retiled(self, decisions: Sequence[Decision]) -> list[list[Decision]]:
        """These decisions with every tile that the constraints allow, and with rings as deep as those allow."""
        kinds = [kind for kind, _ in decisions]
        values = [(None, *value[1:]) if kind == PERFECT_TILE else value for kind, value in decisions]
        return [list(zip(kinds, way)) for x in self._constrained for way in x.combinations(values, self._depths)]

    @cached_property
    def _depths(self) -> dict[int, Sequence[int]]:
        """The candidates of each decision that is a pipeline's depth, by its position."""
        depths = [each.argument(1, "depth") for each in self.trace if each.primitive == "pipeline"]
        asked = ((n, x.argument(0, "candidates")) for n, x in enumerate(self.trace.sampling) if x.results in depths)
        return {n: candidates for n, candidates in asked if all(type(each) is int for each in candidates)}

    @cached_property
    def _constrained(self) -> list[Group]:
        return groups_of(self.trace)

    def _finish(self, schedule: Schedule, values: list[Any]) -> Schedule:
        handles, remaining, done = dict(self._handles), iter(values), 0
        if self._second > _COSTLY_STEPS and self._open[0].decision_kind == CATEGORICAL:
            self._open[0].apply(schedule, handles, next(remaining, None))
            if (key := (schedule.decisions, schedule._searching)) not in self._after_first:
                for instruction in self._open[1 : self._second]:
                    instruction.apply(schedule, handles, None)
                self._after_first[key] = schedule, handles
            (known, its_handles), rng, done = self._after_first[key], schedule._random, self._second
            schedule, handles = known.copy(), dict(its_handles)
            schedule._random = rng
        for instruction in self._open[done:]:
            instruction.apply(schedule, handles, next(remaining, None) if instruction.decision_kind else None)
        return schedule
