"""What AOTAutograd calls in the place of a graph."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from metasched.pytorch.precision import Setting
from metasched.pytorch.training.memory import Consuming

_COMPILING = threading.RLock()  # searches at the same time would disturb each other's measurements

Run = Callable[..., Any]
State = tuple[bool, ...]
Compiled = tuple[Run, Callable[[], Run]]  # what runs first, and a function that gives what runs from then on


@contextmanager
def alone() -> Iterator[None]:
    """No other thread searches meanwhile, and no mode of PyTorch's watches."""
    with _COMPILING, _disable_current_modes():
        yield


class Variants:
    """Compiles the graph at its first call under each state of the settings that it depends on.

    A guard of Dynamo's would not do: none is checked between a forward pass and its backward pass.
    """

    def __init__(
        self, settings: Sequence[Setting], original: Run, compile: Callable[[State, Sequence[Any]], Compiled]
    ) -> None:
        self._settings, self._original, self._compile = settings, original, compile
        self._compiled: dict[State, Run] = {}

    def boxed(self, inputs: list[Any]) -> Any:
        """A call that may empty the list, so that the inputs are freed before it returns."""
        run = self._compiled.get(tuple([setting() for setting in self._settings]))
        if not isinstance(run, Consuming) or forward_ad._current_level >= 0:
            return self(*inputs)
        with torch._C._DisableAutocast():
            return run.consume(inputs)

    boxed._boxed_call = True  # type: ignore[attr-defined]

    def __call__(self, *inputs: Any) -> Any:
        if torch._C._is_any_autocast_enabled():  # as around a backward pass; the graph has its casts already
            with torch._C._DisableAutocast():
                return self(*inputs)
        if forward_ad._current_level >= 0:  # inputs may carry tangents, which kernels know nothing of
            return self._original(*inputs)
        state = tuple([setting() for setting in self._settings])
        if state in self._compiled:
            return self._compiled[state](*inputs)
        with alone():
            self._compiled[state], after_first_run = self._compile(state, inputs)
        try:
            return self._compiled[state](*inputs)
        finally:
            self._compiled[state] = after_first_run()
