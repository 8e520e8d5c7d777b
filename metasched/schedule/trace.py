"""Traces: the primitives applied to a schedule, as data that can be stored, printed and replayed."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from metasched.errors import ScheduleError
from metasched.ir.caching import Caching
from metasched.schedule.recorder import PRIMITIVES, Decision, Recorder, Step
from metasched.schedule.sampling import DECISION_KINDS
from metasched.stages.state import Choice, Loop, Stage
from metasched.vendor import GENERATED, ORIGINS

FORMAT = 1
_PREFIXES = {Stage: "s", Loop: "l", Choice: "v"}


class Ref(NamedTuple):
    """The result of an earlier instruction."""

    name: str


Handles = dict[str, Any]  # by the names of their `Ref`s
Resolver = Callable[[Handles], Any]  # gives an argument, with handles in place of its `Ref`s


@dataclass(frozen=True)
class Instruction(Caching):
    primitive: str
    args: tuple[Any, ...]  # literals, `Ref`s and tuples of those
    kwargs: tuple[tuple[str, Any], ...]  # sorted, since the order of keys in JSON means nothing
    results: Ref | tuple[Ref, ...] | None
    decision: Any = None

    @cached_property
    def decision_kind(self) -> str | None:
        return DECISION_KINDS.get(self.primitive)

    def argument(self, position: int, name: str) -> Any:
        return self.args[position] if position < len(self.args) else dict(self.kwargs)[name]

    def apply(self, schedule: Recorder, handles: Handles, decision: Any) -> None:
        args, keywords, names = self._prepared
        kwargs = {key: value(handles) for key, value in keywords} if keywords else {}
        if decision is not None:
            kwargs["decision"] = decision
        result = schedule._apply(self.primitive, args(handles), kwargs)
        if type(names) is str:
            handles[names] = result
        elif names:
            handles.update(zip(names, result, strict=True))

    @cached_property
    def _prepared(self) -> tuple[Resolver, list[tuple[str, Resolver]], str | list[str]]:
        """Kept, since a search applies each instruction of a sketch thousands of times."""
        names = self.results.name if isinstance(self.results, Ref) else [ref.name for ref in self.results or ()]
        return _resolver(self.args), [(key, _resolver(value)) for key, value in self.kwargs], names

    @cached_property
    def _json(self) -> str:
        """Kept, since the candidates of a sketch share every instruction that decides nothing."""
        kwargs = {key: _plain(value) for key, value in self.kwargs}
        row = self.primitive, _plain(self.args), kwargs, _plain(self.results), self.decision
        return json.dumps(row, separators=(",", ":"))

    def __str__(self) -> str:
        named = self.kwargs if self.decision is None else (*self.kwargs, ("decision", self.decision))
        arguments = [*map(_python, self.args), *(f"{key}={_python(value)}" for key, value in named)]
        call = f"sch.{self.primitive}({', '.join(arguments)})"
        if not self.results:
            return call
        several = type(self.results) is tuple and len(self.results) > 1
        return f"{_python(self.results)[1:-1] if several else _python(self.results)} = {call}"


@dataclass(frozen=True)
class Trace(Caching):
    """`str` gives Python that repeats it on `sch = ms.Schedule(workload)`. It holds no user's names."""

    instructions: tuple[Instruction, ...]

    def __getstate__(self) -> dict[str, object]:
        """It travels as its text, which is read only if it is needed: a driver stores and passes on most unread."""
        return {"_json": self._json, "origin": self.origin}

    if not TYPE_CHECKING:  # or every misspelt attribute would pass

        def __getattr__(self, name: str) -> Any:
            if name != "instructions":
                raise AttributeError(f"a trace has no attribute {name!r}")
            return vars(self).setdefault(name, Trace.from_json(self._json).instructions)

    @staticmethod
    def of(steps: Sequence[Step], decisions: Sequence[Decision]) -> Trace:
        refs: dict[object, Ref] = {}
        remaining = (value for _, value in decisions)

        def literal(value: object, declares: bool = False) -> Any:
            if isinstance(value, Stage | Loop | Choice):
                if declares and value not in refs:
                    refs[value] = Ref(f"{_PREFIXES[type(value)]}{len(refs)}")
                if value not in refs:
                    raise ScheduleError("a primitive was given a handle that no primitive of its schedule gave")
                return refs[value]
            if isinstance(value, list | tuple | range):
                return tuple(literal(item, declares) for item in value)
            return value.item() if isinstance(value, np.generic) else value

        def instruction(step: Step) -> Instruction:
            name, args, keywords, result = step
            kwargs = tuple((key, literal(value)) for key, value in sorted(keywords.items()) if key != "decision")
            decision = next(remaining) if name in DECISION_KINDS else None
            return Instruction(name, literal(args), kwargs, literal(result, True), decision)

        return Trace(tuple(map(instruction, steps)))

    @cached_property
    def sampling(self) -> tuple[Instruction, ...]:
        return tuple(instruction for instruction in self.instructions if instruction.decision_kind)

    @cached_property
    def origin(self) -> str:
        """The library that it calls, or `generated`."""
        calls = (each for each in self.instructions if each.primitive == "offload")
        named = (word for each in calls for word in (*each.args[1:], dict(each.kwargs).get("library")))
        return next((word for word in named if word in ORIGINS), GENERATED)

    @property
    def decisions(self) -> list[Decision]:
        return [(DECISION_KINDS[each.primitive], _plain(each.decision)) for each in self.sampling]

    def undecided(self) -> Trace:
        return Trace(tuple(replace(instruction, decision=None) for instruction in self.instructions))

    def decided(self, decisions: Sequence[Decision]) -> Trace:
        values = (value for _, value in decisions)
        return Trace(tuple(replace(x, decision=next(values)) if x.decision_kind else x for x in self.instructions))

    def apply(self, schedule: Recorder) -> None:
        """Applies each instruction to `schedule`, and draws the decisions that the trace leaves open."""
        handles: Handles = {}
        for position, instruction in enumerate(self.instructions):
            try:
                instruction.apply(schedule, handles, instruction.decision)
            except (TypeError, ValueError, LookupError) as error:
                raise ScheduleError(f"instruction {position}, `{instruction}`, is malformed: {error}") from error

    def __iter__(self) -> Iterator[Instruction]:
        return iter(self.instructions)

    def __str__(self) -> str:
        return "".join(f"{instruction}\n" for instruction in self.instructions)

    def to_json(self) -> str:
        return self._json

    @cached_property
    def _json(self) -> str:
        rows = ",".join(instruction._json for instruction in self.instructions)
        return f'{{"format":{FORMAT},"instructions":[{rows}]}}'

    @staticmethod
    def from_json(text: str) -> Trace:
        try:
            data = json.loads(
                text.encode() if isinstance(text, str) else text
            )  # bytes may begin with a byte order mark
            if type(data["format"]) is not int:
                raise ValueError(f"its format must be an integer, not {data['format']!r:.20}")
            if data["format"] != FORMAT:
                raise ScheduleError(f"the trace has format {data['format']!r}, not {FORMAT}; upgrade metasched")
            return Trace(tuple(_read_instruction(*row) for row in data["instructions"]))
        except (TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
            raise ScheduleError(f"the text is not a trace: {error}") from None


def _read_instruction(
    name: str, args: list[Any], kwargs: Mapping[str, Any], results: Any, decision: Any
) -> Instruction:
    if name not in PRIMITIVES:
        raise ValueError(f"there is no primitive {name!r}")
    if not all(key.isidentifier() for key in kwargs):
        raise ValueError(f"a keyword of {name} is not a name")
    outputs = _frozen(results)
    if outputs is not None and not all(type(x) is Ref for x in (outputs if type(outputs) is tuple else [outputs])):
        raise ValueError(f"the results of {name} are not handles")
    named = tuple((key, _frozen(value)) for key, value in sorted(kwargs.items()))
    return Instruction(name, tuple(map(_frozen, args)), named, outputs, _frozen(decision))


def _resolver(value: Any) -> Resolver:
    if type(value) is Ref:
        return itemgetter(value.name)
    if not _has_refs(value):
        return lambda _: value
    if len(value) > 1 and all(type(item) is Ref for item in value):
        return itemgetter(*(item.name for item in value))
    gaps = [(position, _resolver(item)) for position, item in enumerate(value) if _has_refs(item)]

    def filled(handles: Handles) -> tuple[Any, ...]:
        items = list(value)
        for position, resolve in gaps:
            items[position] = resolve(handles)
        return tuple(items)

    return filled


def _has_refs(value: Any) -> bool:
    return type(value) is Ref or (type(value) is tuple and any(map(_has_refs, value)))


def _plain(value: Any) -> Any:
    if type(value) is Ref:
        return {"ref": value.name}
    return list(map(_plain, value)) if type(value) is tuple else value


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        if not re.fullmatch(r"[slv][0-9]+", value["ref"]):
            raise ValueError(f"{value['ref']!r} is not the name of a handle")
        return Ref(value["ref"])
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _python(value: Any) -> str:
    if type(value) is Ref:
        return value.name
    return f"[{', '.join(map(_python, value))}]" if type(value) is tuple else repr(value)
