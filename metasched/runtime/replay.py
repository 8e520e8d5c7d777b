"""Launches that come again and again as one CUDA graph, which takes less of the host's time than two kernels do."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from functools import partial

from metasched.runtime.driver import RELAXED_CAPTURE, beside_captures
from metasched.target import cuda_driver

Bound = Callable[[], int | None]  # a launch with all its arguments, which may give the driver's error

_CALLS_BEFORE_GRAPH = 16  # so that a few calls do not pay for making one
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING


class Replay:
    """`bind` gives the launches for a stream."""

    def __init__(self, bind: Callable[[int], Sequence[Bound]], stream: int) -> None:
        self._bind, self._launches, self._stream = bind, bind(stream), ctypes.c_void_p(stream)
        self._calls, self._state = 0, ctypes.c_int()
        self._ask_state = partial(cuda_driver().cuStreamIsCapturing, self._stream, ctypes.byref(self._state))
        self._graph: Bound | None = None

    def __call__(self) -> int | None:
        # A graph cannot be launched into another that the caller is capturing.
        if not (self._ask_state() or self._state.value):
            self._calls += 1
            if self._calls == _CALLS_BEFORE_GRAPH:
                self._graph = self._captured()
            if self._graph:
                return self._graph()
        return _launched(self._launches)

    @beside_captures()
    def _captured(self) -> Bound | None:
        """None if the driver refuses: the launches still work one by one."""
        driver, (stream, graph, executable) = cuda_driver(), (ctypes.c_void_p() for _ in range(3))
        if driver.cuStreamCreate(ctypes.byref(stream), _NON_BLOCKING):
            return None
        launches = self._bind(stream.value or 0)
        failed = driver.cuStreamBeginCapture_v2(stream, RELAXED_CAPTURE) or _launched(launches)
        failed = driver.cuStreamEndCapture(stream, ctypes.byref(graph)) or failed
        failed = failed or driver.cuGraphInstantiateWithFlags(ctypes.byref(executable), graph, ctypes.c_ulonglong(0))
        driver.cuStreamDestroy_v2(stream)
        if graph:
            driver.cuGraphDestroy(graph)
        if failed:
            return None
        weakref.finalize(self, _destroy, executable).atexit = False
        return partial(driver.cuGraphLaunch, executable, self._stream)


@beside_captures()
def _destroy(executable: ctypes.c_void_p) -> None:
    cuda_driver().cuGraphExecDestroy(executable)


def _launched(launches: Sequence[Bound]) -> int | None:
    for launch in launches:
        if status := launch():
            return status
    return None
