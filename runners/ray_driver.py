"""Ray's driver. It has a process of its own, so Ray's settings, signals and fatal errors never reach the user's."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from metasched.errors import Error, TargetError
from metasched.runners import ray_nodes
from metasched.runners.farm import STATION_THREADS
from metasched.runners.local import SLOW_BUILD_SECONDS
from metasched.runners.ray_nodes import StationActor, Survey
from metasched.search.interfaces import Failure, FailureKind, Machine
from metasched.target import Target, usable_cores
from metasched.version import VERSION

_OBJECT_STORE_BYTES = 256 * 2**20
_LOOK_SECONDS = 1.0  # between looks for nodes that have joined or left
_WAIT_SECONDS = 0.01
_MOST_WARMED = 32  # builders that are started before there is work for them
_BUILD_SECONDS, _PING_SECONDS = 45.0, 10.0  # after these, a worker is taken to be frozen or its cores to be taken
_STRAGGLER_SECONDS, _SURVEY_SECONDS = 8.0, 60.0


Request = tuple[int, str, str, bytes]  # a ticket, a machine or a station, a method and its pickled arguments


class News(NamedTuple):
    results: list[tuple[int, Any]]  # by ticket: pickled, a `Failure`, or an exception to be raised
    machines: list[Machine]
    warnings: list[str]


class _Pending(NamedTuple):
    then: Callable[[Any], None]
    station: str = ""  # the one that is to answer
    deadline: float = math.inf


@dataclass
class _Station:
    actor: Any
    target: Target | None = None  # known once it has opened
    name: str = ""
    is_being_pinged: bool = False


@dataclass
class _Node:
    id: str
    name: str
    cpus: int
    gpus: int  # those that may still be of use
    survey: Survey | None = None  # None while it is in doubt
    is_being_surveyed: bool = False
    can_build: bool = False  # a CPU of it has been seen to be free: another job may hold them all
    is_being_probed: bool = False
    stations: dict[str, _Station] = field(default_factory=dict)

    @cached_property
    def build(self) -> Any:
        return ray.remote(num_cpus=1, max_retries=0, **self.pinned)(ray_nodes.build)

    @property
    def pinned(self) -> dict[str, Any]:
        return {"scheduling_strategy": NodeAffinitySchedulingStrategy(self.id, soft=False)}


class Driver:
    def __init__(self, address: str, equipment: bytes) -> None:
        quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
        if address == "local":
            own = {"include_dashboard": False, "num_cpus": usable_cores(), "object_store_memory": _OBJECT_STORE_BYTES}
            ray.init("local", **quiet, **own)
        else:
            ray.init(address, **quiet)
        self._equipment, self._numbers = equipment, count()
        self._here = None if "://" in address else ray.get_runtime_context().get_node_id()
        self._survey = ray.remote(num_cpus=0, max_retries=0)(ray_nodes.surveyor(VERSION))
        self._probe = ray.remote(num_cpus=1, max_retries=0)(lambda: None)
        # Ray gives its workers a low priority, but a device must not wait for the cores that are building.
        urgent = {"env_vars": {"RAY_worker_niceness": "0"}}
        self._actor = ray.remote(num_cpus=0, max_concurrency=STATION_THREADS, runtime_env=urgent)(StationActor)
        self._nodes: dict[str, _Node] = {}
        self._pending: dict[Any, _Pending] = {}
        self._builds: set[Any] = set()
        self._results: list[tuple[int, Any]] = []
        self._problems: list[str] = []
        self._on_gpu, self._looked, self._unwarmed = False, 0.0, _MOST_WARMED
        self._target: Target | None = None

    def devices(self, on_gpu: bool | None) -> list[Target]:
        """Opens a station on each GPU or, if not `on_gpu`, each node. None stands for GPUs if there are any."""
        has_gpus = any(node["Alive"] and node["Resources"].get("GPU", 0) >= 1 for node in ray.nodes())
        if on_gpu and not has_gpus:
            raise TargetError("the Ray cluster has no GPU; add a node with one, or use the target cpu")
        self._on_gpu = has_gpus if on_gpu is None else on_gpu
        are_taken = self._on_gpu and ray.available_resources().get("GPU", 0) < 1  # by other jobs
        end, found = time.monotonic() + (_STRAGGLER_SECONDS if are_taken else _SURVEY_SECONDS), list[Target]()
        while True:
            self._step()
            for node in self._nodes.values():
                if node.survey and node.survey.cpu is None:
                    raise TargetError(_mismatch(node, node.survey))
            had_none = not found
            found = [each.target for node in self._nodes.values() for each in node.stations.values() if each.target]
            if found and had_none:
                end = time.monotonic() + _STRAGGLER_SECONDS
            is_settled = not any(
                node.is_being_surveyed or not all(each.target for each in node.stations.values())
                for node in self._nodes.values()
            )
            if is_settled or time.monotonic() > end:
                break
        if not found:
            kind = "GPU" if self._on_gpu else "node with a CPU"
            raise TargetError(f"the Ray cluster has no usable {kind}: {'; '.join(self._problems) or 'none is free'}")
        if not any(node.cpus for node in self._nodes.values()):
            raise TargetError("the Ray cluster has no CPUs to build on; start a node with --num-cpus above 0")
        return found

    def use(self, target: Target) -> list[Machine]:
        self._target = target
        for node in self._nodes.values():
            self._dismiss_other_models(node)
        return self._machines()

    def exchange(self, requests: Sequence[Request]) -> News:
        for request in requests:
            self._start(request)
        self._step()
        news = News(self._results, self._machines(), self._problems)
        self._results, self._problems = [], []
        return news

    def close(self) -> None:
        ray.shutdown()

    def _start(self, request: Request) -> None:
        ticket, place, method, args = request
        if method == "stop_builds":
            for ref in list(self._builds):
                ray.cancel(ref, force=True)
                self._settle(ref, Failure(FailureKind.INTERRUPTED))
            self._results.append((ticket, None))
            return
        node = self._nodes.get(place.partition("/")[0])
        if node and method in ("build", "build_slowly"):
            is_slow = method != "build"  # then it takes no CPU of Ray's, or quick builds might find none
            ref = (node.build.options(num_cpus=0) if is_slow else node.build).remote(self._equipment, args)
            self._builds.add(ref)
            deadline = time.monotonic() + _BUILD_SECONDS + SLOW_BUILD_SECONDS * is_slow
            self._pending[ref] = _Pending(partial(self._answered, ticket, node, place), deadline=deadline)
        elif node and place in node.stations:
            ref = node.stations[place].actor.call.remote(method, args)
            self._pending[ref] = _Pending(partial(self._answered, ticket, node, place), place)
        else:
            self._results.append((ticket, Failure(FailureKind.LOST, "its node has left the cluster")))

    def _answered(self, ticket: int, node: _Node, place: str, result: Any) -> None:
        if isinstance(result, RayError):
            self._doubt(node, place, result)
            result = Failure(FailureKind.LOST, f"Ray lost it on {node.name}: {_summary(result)}")
        self._results.append((ticket, result))

    def _doubt(self, node: _Node, place: str, error: RayError) -> None:
        """The node gets no more work until it has been seen to be alive."""
        node.survey, node.can_build = None, False
        if station := node.stations.pop(place, None):
            ray.kill(station.actor)
            for ref in [ref for ref, pending in self._pending.items() if pending.station == place]:
                self._settle(ref, error)

    def _settle(self, ref: Any, result: Any) -> None:
        self._builds.discard(ref)
        if pending := self._pending.pop(ref, None):
            pending.then(result)

    def _step(self) -> None:
        if time.monotonic() > self._looked + _LOOK_SECONDS:
            self._look()
        refs = list(self._pending)
        if not refs or not ray.wait(refs, timeout=_WAIT_SECONDS)[0]:
            time.sleep(0 if refs else _WAIT_SECONDS)
            return
        for ref in ray.wait(refs, num_returns=len(refs), timeout=0)[0]:
            try:
                result = ray.get(ref)
            except RayTaskError as error:
                result = (
                    error.cause
                    if isinstance(error.cause, Error)
                    else TargetError(f"a Ray worker failed: {_summary(error.cause)}")
                )
            except RayError as error:
                result = error
            self._settle(ref, result)

    def _look(self) -> None:
        for ref in [ref for ref, pending in self._pending.items() if time.monotonic() > pending.deadline]:
            if ref in self._builds:
                ray.cancel(ref, force=True)
            self._settle(ref, RayError("no answer came"))
        alive = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        self._nodes = {key: node for key, node in self._nodes.items() if key in alive}
        for key, facts in alive.items():
            cpus, gpus = (int(facts["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
            node = self._nodes.setdefault(key, _Node(key, facts["NodeManagerHostname"], cpus, gpus))
            if (cpus or (gpus and self._on_gpu)) and not node.survey and not node.is_being_surveyed:
                node.is_being_surveyed = True
                self._pending[self._survey.options(**node.pinned).remote()] = _Pending(partial(self._surveyed, node))
                if self._on_gpu or self._target is None:  # every worker takes seconds to start, so both start at once
                    self._open_stations(node)
            if cpus and not node.can_build and not node.is_being_probed:
                node.is_being_probed = True
                self._pending[self._probe.options(**node.pinned).remote()] = _Pending(partial(self._probed, node))
                self._warm_up(node)
            for place, station in node.stations.items():
                if station.target and not station.is_being_pinged:
                    station.is_being_pinged, then = True, partial(self._pinged, node, place)
                    self._pending[station.actor.ping.remote()] = _Pending(then, place, time.monotonic() + _PING_SECONDS)
        self._looked = time.monotonic()

    def _warm_up(self, node: _Node) -> None:
        """Builders start while stations do. On a CPU, that would disturb the first timings."""
        task = ray.remote(num_cpus=1, max_retries=0, **node.pinned)(ray_nodes.warm_up)
        for _ in range(min(node.cpus, self._unwarmed) * self._on_gpu):
            self._pending[task.remote(self._equipment)] = _Pending(lambda _: None)
            self._unwarmed -= 1

    def _probed(self, node: _Node, result: Any) -> None:
        node.is_being_probed, node.can_build = False, result is None

    def _pinged(self, node: _Node, place: str, result: Any) -> None:
        if place in node.stations:
            node.stations[place].is_being_pinged = False
            if isinstance(result, RayError):
                self._doubt(node, place, result)

    def _surveyed(self, node: _Node, result: Any) -> None:
        node.is_being_surveyed = False
        if isinstance(result, RayError):
            return
        node.survey = Survey(f"one that fails ({result})") if isinstance(result, Error) else Survey(*result)
        if node.survey.cpu is None:
            self._problems.append(_mismatch(node, node.survey))
        elif self._on_gpu or self._target is None or str(node.survey.cpu) == str(self._target):
            self._open_stations(node)

    def _open_stations(self, node: _Node) -> None:
        for _ in range((node.gpus if self._on_gpu else 1) - len(node.stations)):
            actor = self._actor.options(num_gpus=int(self._on_gpu), **node.pinned).remote(self._equipment, self._on_gpu)
            node.stations[key := f"{node.id}/{next(self._numbers)}"] = _Station(actor)
            self._pending[actor.open.remote()] = _Pending(partial(self._opened, node, key))

    def _opened(self, node: _Node, key: str, result: Any) -> None:
        if key not in node.stations:
            return
        if not isinstance(result, BaseException):
            node.stations[key].target, node.stations[key].name = result
            self._dismiss_other_models(node)
            return
        ray.kill(node.stations.pop(key).actor)
        if not isinstance(result, RayError):
            node.gpus -= self._on_gpu
            self._problems.append(f"a device of {node.name} is not used: {result}")
        elif node.survey and node.survey.cpu:  # another version is no reason to try again
            node.survey = None

    def _dismiss_other_models(self, node: _Node) -> None:
        for key, station in list(node.stations.items()):
            if self._target and station.target and str(station.target) != str(self._target):
                ray.kill(node.stations.pop(key).actor)
                node.gpus -= self._on_gpu

    def _machines(self) -> list[Machine]:
        machines = []
        for node in self._nodes.values():
            # C is compiled for the processor that compiles it.
            if node.survey and node.survey.cpu and (self._on_gpu or str(node.survey.cpu) == str(self._target)):
                stations = {key: each.name for key, each in node.stations.items() if each.target}
                slots = node.cpus + node.cpus // 4  # the rest wait in Ray, so that no core waits for a message
                machines.append(Machine(node.id, slots * node.can_build, stations, node.id == self._here, node.name))
        return machines


def _mismatch(node: _Node, survey: Survey) -> str:
    return f"the driver has metasched {VERSION}, but the node {node.name} has {survey.version}; install the same on all"


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
