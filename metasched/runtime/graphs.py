"""Launches a long table on a GPU as a CUDA graph, which spares the host about 3 µs for each kernel."""

import weakref
from array import array
from collections.abc import Sequence
from itertools import groupby

from metasched.runtime.launcher import Call, Launcher, Launches, check, native

_LEAST_KERNELS = 6  # a graph's first kernel cannot overlap with the work before it
_MOST_STREAMS = 4


class Graphs:
    """One for each stream, since the launches of one graph wait for each other."""

    def __init__(self, launches: Launches) -> None:
        self._launches, self._graphs = launches, dict[int, int]()
        weakref.finalize(self, _destroy, self._graphs).atexit = False

    def __call__(self, bases: Sequence[int], stream: int) -> None:
        if stream not in self._graphs:
            if len(self._graphs) >= _MOST_STREAMS:
                return self._launches(bases, stream)
            self._graphs[stream] = native().ms_graph_create(*self._launches.native, len(bases))
        return check(native().ms_graph_run(self._graphs[stream], array("Q", bases).tobytes(), stream))


def _destroy(graphs: dict[int, int]) -> None:
    for graph in graphs.values():
        native().ms_graph_destroy(graph)


def graphed(calls: Sequence[Call], device: int) -> Launcher:
    """Each call has one launch. Those of libraries stay outside graphs."""
    parts: list[Launcher] = []
    for is_library, alike in groupby(calls, lambda call: bool(call.entries[0].launch.library)):
        launches = Launches(own := list(alike), device)
        parts.append(launches if is_library or len(own) < _LEAST_KERNELS else Graphs(launches))

    def in_turn(bases: Sequence[int], stream: int) -> None:
        for part in parts:
            part(bases, stream)

    if not any(isinstance(part, Graphs) for part in parts):
        return Launches(calls, device)
    return in_turn if parts[1:] else parts[0]
