"""What runs on each node of a Ray cluster: one actor, which holds the same workshop as a machine has by itself.

Requests and results travel in batches. Each is pickled already, since Ray's own pickler is slow, and so that the
process that talks to Ray need not read them.
"""

import os
import pickle
import queue
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from metasched.errors import Error, TargetError
from metasched.hardware.target import Target, local_cpu
from metasched.runners.workshop import Equipment, Workshop

_POLL_SECONDS = 0.5  # an answer comes at least so often, and shows that the node is alive
_GATHER_SECONDS = 0.01  # for further results, after the first


class NodeRequest(NamedTuple):
    ticket: int
    place: str  # a machine, or one of its stations
    method: str  # of a workshop, or of a station
    workload: int | None  # its number; each node is sent it once
    args: bytes


class Node:
    def __init__(self, equipment: bytes, cores: int) -> None:
        # Ray limits each of its workers to one thread, which would slow the reference and flatter us against NumPy.
        os.environ.pop("OMP_NUM_THREADS", None)
        self._equipment: Equipment = pickle.loads(equipment)
        self._cores, self._workloads = cores, dict[int, Any]()
        self._results: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()

    def devices(self, kind: str) -> list[Target]:
        """Ray has narrowed CUDA_VISIBLE_DEVICES to the actor's own GPUs."""
        self._devices = list(self._equipment.gpus()) if kind == "gpu" else [local_cpu()] if kind == "cpu" else []
        return self._devices

    def use(self, target: Target) -> list[str]:
        """Gives the names of its stations."""
        own = [each for each in self._devices if str(each) == str(target)]
        self._workshop = Workshop(target, own, self._cores, self._equipment)
        self._workshop.warm_up()
        return list(self._workshop.stations)

    def submit(self, requests: Sequence[NodeRequest], workloads: Mapping[int, bytes]) -> None:
        self._workloads |= {number: pickle.loads(workload) for number, workload in workloads.items()}
        for ticket, place, method, workload, pickled in requests:
            args = (*([] if workload is None else [self._workloads[workload]]), *pickle.loads(pickled))
            if method == "stop_builds":
                self._workshop.stop_builds()
            elif method in ("build", "search"):
                getattr(self._workshop, method)(place, *args).add_done_callback(partial(self._done, ticket))
            else:
                self._workshop.call(place, method, *args).add_done_callback(partial(self._done, ticket))

    def collect(self) -> list[tuple[int, bytes]]:
        try:
            first = self._results.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return []
        time.sleep(_GATHER_SECONDS)
        return [first, *(self._results.get() for _ in range(self._results.qsize()))]

    def _done(self, ticket: int, future: Future[Any]) -> None:
        try:
            pickled = pickle.dumps(future.result())
        except Exception as error:
            pickled = pickle.dumps(as_own(error))
        self._results.put((ticket, pickled))


def as_own(error: BaseException) -> Error:
    return error if isinstance(error, Error) else TargetError(f"a Ray worker failed: {summary(error)}")


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"


def actor_class(expected_version: str) -> type:
    """It is made here so that Ray sends it whole: the node may have another metasched, or none."""

    class TuningNode:
        def open(self, equipment: bytes, cores: int, kind: str) -> Any:
            """Its devices, or else its other version."""
            try:
                from metasched.version import VERSION
            except ImportError:
                return "none"
            if expected_version != VERSION:
                return VERSION
            from metasched.runners.ray_nodes import Node

            self.node = Node(equipment, cores)
            return self.node.devices(kind)

        def call(self, method: str, *args: object) -> Any:
            return getattr(self.node, method)(*args)

    return TuningNode
