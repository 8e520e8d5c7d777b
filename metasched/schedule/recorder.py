"""What all primitives share: the state, and the record of calls from which a trace is made."""

from __future__ import annotations

import copy
import functools
import random
from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple, ParamSpec, Self, TypeVar

from metasched.compute.workload import Workload, check_workload
from metasched.errors import ScheduleError
from metasched.schedule.state import Illegal, State

Decision = tuple[str, Any]  # ("SamplePerfectTile", factors) or ("SampleCategorical", position)


class Step(NamedTuple):
    primitive: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class Recorder:
    def __init__(self, workload: Workload, seed: int | None = 0) -> None:
        check_workload(workload)
        self.workload = workload
        self._state = State.of(workload)
        self._steps: list[Step] = []
        self._decisions: list[Decision] = []
        self._random = random.Random(seed)
        self._searching = False  # then decisions are only suggestions, and constraints are enforced

    def copy(self) -> Self:
        """An independent schedule, in which this one's handles are valid too."""
        other = copy.copy(self)
        other._state, other._steps, other._decisions = self._state.copy(), self._steps[:], self._decisions[:]
        return other


PRIMITIVES: dict[str, Callable[..., Any]] = {}
_Schedule = TypeVar("_Schedule", bound=Recorder)
_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")


def primitive(
    method: Callable[Concatenate[_Schedule, _Params], _Result],
) -> Callable[Concatenate[_Schedule, _Params], _Result]:
    """Records each call of `method`, and names it in its errors."""
    name = method.__name__

    @functools.wraps(method)
    def recorded(self: _Schedule, /, *args: _Params.args, **kwargs: _Params.kwargs) -> _Result:
        try:
            result = method(self, *args, **kwargs)
        except Illegal as error:
            raise ScheduleError(f"{name}: {error}") from None
        except (TypeError, AttributeError, ValueError, IndexError) as error:
            raise ScheduleError(f"{name}: an argument is missing or of the wrong type: {error}") from error
        # Callers go on using their lists, so the record keeps copies.
        *given, made = [tuple(value) if isinstance(value, list) else value for value in (*args, result)]
        self._steps.append(Step(name, tuple(given), kwargs, made))
        return result

    PRIMITIVES[name] = recorded
    return recorded
