"""What all primitives share: the state, and the record of calls from which a trace is made."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, cast

from metasched.compute.workload import Workload, check_workload
from metasched.errors import ScheduleError
from metasched.ir.extent import Extent
from metasched.stages.state import Illegal, State

Decision = tuple[str, Any]  # ("SamplePerfectTile", factors) or ("SampleCategorical", position)
Step = tuple[str, tuple[Any, ...], dict[str, Any], Any]  # a primitive, its arguments, its keywords and its result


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
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other._state, other._steps, other._decisions = self._state.copy(), self._steps[:], self._decisions[:]
        return other

    def _apply(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls a primitive, records the call, and names the primitive in its errors."""
        try:
            result = PRIMITIVES[name](self, *args, **kwargs)
        except Illegal as error:
            raise ScheduleError(f"{name}: {error}") from None
        except (TypeError, AttributeError, ValueError, IndexError) as error:
            raise ScheduleError(f"{name}: an argument is missing or of the wrong type: {error}") from error
        self._steps.append((name, args, kwargs, result))
        return result


PRIMITIVES: dict[str, Callable[..., Any]] = {}
_Schedule = TypeVar("_Schedule", bound=Recorder)
_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")

# For rewrites of definitions. Each replay of a sketch then gets the same ones, with all that is known about them.
remembered = functools.lru_cache(maxsize=1024)


def _literal(argument: Any) -> Any:
    """What a rule works out from a dynamic extent is a choice, which is made at the sample."""
    if type(argument) in (list, tuple):
        return tuple(map(_literal, argument))
    return int(argument) if isinstance(argument, Extent) else argument


def primitive(
    method: Callable[Concatenate[_Schedule, _Params], _Result],
) -> Callable[Concatenate[_Schedule, _Params], _Result]:
    """Makes `method` an instruction of traces."""
    PRIMITIVES[method.__name__] = method

    @functools.wraps(method)
    def recorded(self: _Schedule, /, *args: _Params.args, **kwargs: _Params.kwargs) -> _Result:
        # Callers go on using their lists, so they share none with the record.
        result = self._apply(method.__name__, _literal(args), {key: _literal(value) for key, value in kwargs.items()})
        return cast(_Result, result[:] if isinstance(result, list) else result)

    return recorded
