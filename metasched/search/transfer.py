"""Carries decisions from one sketch to another: of the same workload to breed, or of another for a warm start."""

from collections.abc import Hashable, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Any

from metasched.schedule.recorder import Decision
from metasched.schedule.sampling import CATEGORICAL, PERFECT_TILE
from metasched.schedule.sketch import Sketch
from metasched.schedule.trace import Instruction, Trace

_ALIKE = 0.7  # the share of their decisions, or of their steps, that related sketches have in common

# Decisions apart from a workload's sizes: the number that was chosen, or the inner factors of a tiling.
Values = Sequence[int | Sequence[int]]


def shared_questions(source: Trace, other: Trace) -> dict[int, int]:
    """For each decision of `other` that `source` makes too, its position there. Nothing if too few are shared."""
    asked, wanted = (tuple(map(_question, trace.sampling)) for trace in (source, other))
    likeness, places = _aligned(asked, wanted)
    return places if likeness >= _ALIKE else {}


def carried_over(trace: Trace, sketches: Sequence[Sketch]) -> tuple[Sketch, list[Decision]] | None:
    """The sketch whose steps are most like those of another workload's trace, with the nearest decisions."""
    steps = _steps(trace)

    def nearness(sketch: Sketch) -> tuple[float, int]:
        """Sketches with the same steps differ in their numbers."""
        return _aligned(steps, _steps(sketch.trace))[0], sum(a.args == b.args for a, b in zip(trace, sketch.trace))

    sketch = max(sketches, key=nearness)
    likeness, places = _aligned(steps, _steps(sketch.trace))
    if likeness < _ALIKE:
        return None
    return sketch, [
        _nearest(each, value_of(old := trace.instructions[places[n]], old.decision))
        if n in places
        else (each.decision_kind, None)
        for n, each in enumerate(sketch.trace)
        if each.decision_kind
    ]


def value_of(instruction: Instruction, decision: Any) -> int | Sequence[int]:
    if instruction.decision_kind == PERFECT_TILE:
        return tuple(decision[1:])
    chosen: int = instruction.argument(0, "candidates")[decision]
    return chosen


def nearest_decisions(asked: Sequence[Instruction], values: Values) -> list[Decision] | None:
    """None if those ask other kinds of question."""
    if [each.decision_kind == CATEGORICAL for each in asked] != [isinstance(value, int) for value in values]:
        return None
    return list(map(_nearest, asked, values))


def _question(instruction: Instruction) -> Hashable:
    is_choice = instruction.decision_kind == CATEGORICAL
    asked = instruction.argument(0, "candidates") if is_choice else instruction.argument(1, "levels")
    return instruction.primitive, asked


def _steps(trace: Trace) -> tuple[Hashable, ...]:
    """What does not depend on sizes. The words tell TMA stores from staged ones, say."""
    return tuple((each.primitive, *(word for word in each.args if isinstance(word, str))) for each in trace)


@lru_cache(maxsize=1024)
def _aligned(source: tuple[Hashable, ...], other: tuple[Hashable, ...]) -> tuple[float, dict[int, int]]:
    """How alike they are, and where in `source` the items of `other` are."""
    matcher = SequenceMatcher(None, source, other, autojunk=False)
    return matcher.ratio(), {b + n: a + n for a, b, size in matcher.get_matching_blocks() for n in range(size)}


def _nearest(instruction: Instruction, value: Any) -> Decision:
    if instruction.decision_kind == PERFECT_TILE:
        return PERFECT_TILE, (None, *value)
    candidates = instruction.argument(0, "candidates")
    return CATEGORICAL, min(range(len(candidates)), key=lambda n: abs(candidates[n] - value))
