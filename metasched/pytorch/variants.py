"""What AOTAutograd calls in the place of a graph."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.fx import Graph
from torch.utils._python_dispatch import _disable_current_modes

from metasched.pytorch.precision import tf32_setting

_COMPILING = threading.RLock()  # searches at the same time would disturb each other's measurements

Run = Callable[..., Any]


class Variants:
    """Compiles the graph at its first call under each state of the settings that it depends on.

    A guard of Dynamo's would not do: none is checked between a forward pass and its backward pass.
    `compile` gives what runs, and a function that gives what runs from then on.
    """

    def __init__(self, graph: Graph, original: Run, compile: Callable[[], tuple[Run, Callable[[], Run]]]) -> None:
        self._original, self._compile = original, compile
        self._settings = list({setting for node in graph.nodes if (setting := tf32_setting(node))})
        self._compiled: dict[tuple[bool, ...], Run] = {}

    def __call__(self, *inputs: Any) -> Any:
        if torch._C._is_any_autocast_enabled():  # as around a backward pass; the graph has its casts already
            with torch._C._DisableAutocast():
                return self(*inputs)
        if forward_ad._current_level >= 0:  # inputs may carry tangents, which kernels know nothing of
            return self._original(*inputs)
        state = tuple([setting() for setting in self._settings])
        if state in self._compiled:
            return self._compiled[state](*inputs)
        with _COMPILING, _disable_current_modes():
            self._compiled[state], after_first_run = self._compile()
        try:
            return self._compiled[state](*inputs)
        finally:
            self._compiled[state] = after_first_run()
