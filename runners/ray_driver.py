"""Ray's driver. It has a process of its own, so Ray's settings, signals and fatal errors never reach the user's."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from metasched.errors import TargetError
from metasched.hardware.target import Target, usable_cores
from metasched.runners.ray_demand import Demand
from metasched.runners.ray_nodes import NodeRequest, actor_class, as_own, summary
from metasched.search.interfaces import BUILDS_PER_STATION, Failure, FailureKind, Machine
from metasched.version import VERSION

_OBJECT_STORE_BYTES = 256 * 2**20
_LOOK_SECONDS, _WAIT_SECONDS = 1.0, 0.01  # between looks for nodes that have joined or left, and for answers
_START_SECONDS, _ANSWER_SECONDS = 60.0, 10.0  # after these, an actor is taken to be frozen or out of reach
_STRAGGLER_SECONDS = 8.0
_SETTLE_SECONDS = 3.0  # for all of a node to come free, before a part of it is taken


class News(NamedTuple):
    results: list[tuple[int, bytes | Failure]]  # by ticket
    machines: list[Machine]
    warnings: list[str]


@dataclass(eq=False)
class _Actor:
    handle: Any
    cpus: int
    gpus: int
    number: int  # a new actor's stations are new ones, which hold no runners
    devices: list[Target] | None = None  # known once it has opened
    stations: list[str] | None = None  # known once it has a target
    outbox: list[NodeRequest] = field(default_factory=list)
    is_being_sent_to: bool = False
    tickets: set[int] = field(default_factory=set)  # not yet answered
    workloads: set[int] = field(default_factory=set)


@dataclass(eq=False)
class _Node:
    id: str
    name: str
    cpus: int  # those that may still be of use
    gpus: int
    actor: _Actor | None = None
    vacant_since: float = 0.0


class _Call(NamedTuple):
    node: _Node
    then: Callable[[Any], None]
    deadline: float


class Driver:
    """Each node gets one actor, which holds what was free there for the whole run."""

    def __init__(self, address: str, equipment: bytes) -> None:
        quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
        if address == "local":
            own = {"include_dashboard": False, "num_cpus": usable_cores(), "object_store_memory": _OBJECT_STORE_BYTES}
            ray.init("local", **quiet, **own)
        else:
            ray.init(address, **quiet)
        self._equipment, self._numbers, self._demand = equipment, count(), Demand()
        self._here = None if "://" in address else ray.get_runtime_context().get_node_id()
        # Ray gives its workers a low priority, but a device must not wait for the cores that are building.
        urgent = {"env_vars": {"RAY_worker_niceness": "0"}}
        self._actor = ray.remote(max_concurrency=2, runtime_env=urgent)(actor_class(VERSION))
        self._free_resources = ray.remote(num_cpus=0)(available_resources_per_node)
        self._nodes: dict[str, _Node] = {}
        self._calls: dict[Any, _Call] = {}
        self._workloads: dict[int, bytes] = {}
        self._results: list[tuple[int, bytes | Failure]] = []
        self._problems: list[str] = []
        self._mismatch: str | None = None
        self._on_gpu, self._looked, self._wanted = False, 0.0, 0
        self._target: Target | None = None

    def devices(self, on_gpu: bool | None) -> list[Target]:
        """Each GPU or, if not `on_gpu`, each node's CPU. None stands for GPUs if there are any."""
        has_gpus = any(node["Alive"] and node["Resources"].get("GPU", 0) >= 1 for node in ray.nodes())
        if on_gpu and not has_gpus:
            raise TargetError("the Ray cluster has no GPU; add a node with one, or use the target cpu")
        self._on_gpu, found, end = has_gpus if on_gpu is None else on_gpu, list[Target](), 0.0
        while True:
            self._step()
            if self._mismatch:
                raise TargetError(self._mismatch)
            actors = [node.actor for node in self._nodes.values() if node.actor]
            had_none, found = not found, [device for actor in actors for device in actor.devices or ()]
            is_opening = any(actor.devices is None for actor in actors)
            if not end or (had_none and (found or is_opening)):
                end = time.monotonic() + _STRAGGLER_SECONDS
            is_taken = any(node.actor is None and (node.cpus or node.gpus) for node in self._nodes.values())
            if (not is_opening and (found or not is_taken)) or time.monotonic() > end:
                break
        if not found:
            kind = "GPU" if self._on_gpu else "node with a CPU"
            raise TargetError(f"the Ray cluster has no usable {kind}: {'; '.join(self._problems) or 'none is free'}")
        if not any(node.cpus for node in self._nodes.values()):
            raise TargetError("the Ray cluster has no CPUs to build on; start a node with --num-cpus above 0")
        return found

    def use(self, target: Target) -> list[Machine]:
        self._target, end = target, time.monotonic() + _STRAGGLER_SECONDS
        opened = [node for node in self._nodes.values() if node.actor and node.actor.devices is not None]
        for node in opened:
            self._employ(node)
        while any(node.actor and node.actor.stations is None for node in opened) and time.monotonic() < end:
            self._step()
        return self._machines()

    def exchange(self, requests: Sequence[NodeRequest], workloads: Mapping[int, bytes], wanted: int) -> News:
        """`wanted` is how many devices the search could use."""
        self._workloads |= workloads
        self._wanted = wanted
        for request in requests:
            self._route(request)
        self._step()
        news = News(self._results, self._machines(), self._problems)
        self._results, self._problems = [], []
        return news

    def close(self) -> None:
        ray.shutdown()

    def _route(self, request: NodeRequest) -> None:
        if request.method == "stop_builds":
            for node in self._nodes.values():
                if node.actor and node.actor.stations is not None:
                    node.actor.outbox.append(request)
            return
        key, _, station = request.place.partition("/")
        number, _, name = station.partition("/")
        actor = self._nodes[key].actor if key in self._nodes else None
        if actor and actor.stations is not None and number in ("", str(actor.number)):
            actor.outbox.append(request._replace(place=name))
            actor.tickets.add(request.ticket)
        else:
            self._results.append((request.ticket, Failure(FailureKind.LOST, "its node has left the cluster")))

    def _step(self) -> None:
        if time.monotonic() > self._looked + _LOOK_SECONDS:
            self._look()
        for node in self._nodes.values():
            self._send(node)
        refs, now = list(self._calls), time.monotonic()
        if not refs:
            time.sleep(_WAIT_SECONDS)
        elif ray.wait(refs, timeout=_WAIT_SECONDS)[0]:
            for ref in ray.wait(refs, num_returns=len(refs), timeout=0)[0]:
                self._receive(ref)
        for node in {call.node for call in self._calls.values() if now > call.deadline}:
            self._lose(node, "no answer came")

    def _receive(self, ref: Any) -> None:
        if not (call := self._calls.pop(ref, None)):
            return
        try:
            result = ray.get(ref)
        except RayTaskError as error:
            self._leave_out(call.node, f"{call.node.name} is not used: {as_own(error.cause)}")
        except RayError as error:
            self._lose(call.node, summary(error))
        else:
            call.then(result)

    def _ask(self, node: _Node, ref: Any, then: Callable[[Any], None], seconds: float = _ANSWER_SECONDS) -> None:
        self._calls[ref] = _Call(node, then, time.monotonic() + seconds)

    def _send(self, node: _Node) -> None:
        """One batch at a time, so that they arrive in order, and grow when the way is slow."""
        if (actor := node.actor) and actor.outbox and not actor.is_being_sent_to:
            numbers = {x.workload for x in actor.outbox if x.workload is not None} - actor.workloads
            ref = actor.handle.call.remote("submit", actor.outbox, {n: self._workloads[n] for n in numbers})
            self._ask(node, ref, lambda _: setattr(actor, "is_being_sent_to", False))
            actor.outbox, actor.is_being_sent_to = [], True
            actor.workloads |= numbers

    def _collect(self, node: _Node, actor: _Actor, results: Sequence[tuple[int, bytes]] = ()) -> None:
        self._results += results
        actor.tickets.difference_update(ticket for ticket, _ in results)
        self._ask(node, actor.handle.call.remote("collect"), partial(self._collect, node, actor))

    def _lose(self, node: _Node, reason: str) -> None:
        """Whatever its actor had not answered is tried again, and nothing more that it says is heard."""
        if actor := node.actor:
            ray.kill(actor.handle)
            failure = Failure(FailureKind.LOST, f"Ray lost it on {node.name}: {reason}")
            self._results += [(ticket, failure) for ticket in actor.tickets]
        self._calls = {ref: call for ref, call in self._calls.items() if call.node is not node}
        node.actor, node.vacant_since = None, time.monotonic()
        self._demand.pause()

    def _leave_out(self, node: _Node, problem: str | None = None) -> None:
        """A node whose GPUs are of no use may still build."""
        self._problems += [problem] if problem else []
        node.cpus, node.gpus = node.cpus if node.actor and node.actor.gpus else 0, 0
        self._lose(node, problem or "it is of another model")

    def _look(self) -> None:
        alive = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        for key in self._nodes.keys() - alive.keys():
            self._lose(self._nodes.pop(key), "it has left the cluster")
        for key in alive.keys() - self._nodes.keys():
            cpus, gpus = (int(alive[key]["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
            since = time.monotonic() if self._looked else 0.0
            self._nodes[key] = _Node(key, alive[key]["NodeManagerHostname"], cpus, gpus * self._on_gpu, None, since)
            self._demand.pause()
        if vacant := [node for node in self._nodes.values() if not node.actor and (node.cpus or node.gpus)]:
            free = ray.get(self._free_resources.remote()) if self._here is None else available_resources_per_node()
            for node in sorted(vacant, key=lambda each: -each.gpus):
                self._occupy(node, free.get(node.id, {}))
        self._demand.show(self._lacking())
        self._looked = time.monotonic()

    def _occupy(self, node: _Node, free: Mapping[str, float]) -> None:
        cpus, gpus = min(int(free.get("CPU", 0)), node.cpus), min(int(free.get("GPU", 0)), node.gpus)
        if (cpus, gpus) != (node.cpus, node.gpus) and time.monotonic() < node.vacant_since + _SETTLE_SECONDS:
            return
        if self._on_gpu:
            held_cpus, held_gpus = self._held()
            cpus = min(cpus, max(BUILDS_PER_STATION * (held_gpus + gpus) - held_cpus, 0))
        if cpus or gpus:
            pinned = NodeAffinitySchedulingStrategy(node.id, soft=False)
            handle = self._actor.options(num_cpus=cpus, num_gpus=gpus, scheduling_strategy=pinned).remote()
            node.actor, kind = (
                _Actor(handle, cpus, gpus, next(self._numbers)),
                "gpu" if gpus else "cpu" * (not self._on_gpu),
            )
            self._ask(
                node, handle.open.remote(self._equipment, cpus, kind), partial(self._opened, node), _START_SECONDS
            )

    def _opened(self, node: _Node, devices: list[Target] | str) -> None:
        assert node.actor
        if isinstance(devices, str):
            self._mismatch = (
                f"the driver has metasched {VERSION}, but the node {node.name} has {devices}; install the same on all"
            )
            node.cpus = 0
            self._leave_out(node, self._mismatch)
            return
        node.actor.devices = devices
        if self._target:
            self._employ(node)

    def _employ(self, node: _Node) -> None:
        def ready(stations: list[str]) -> None:
            actor.stations = stations
            self._collect(node, actor)

        assert node.actor
        actor = node.actor
        # C is compiled for the processor that compiles it, so one of another model cannot even build.
        if actor.devices and str(self._target) not in map(str, actor.devices):
            self._leave_out(node)
        else:
            self._ask(node, actor.handle.call.remote("use", self._target), ready, _START_SECONDS)

    def _held(self) -> tuple[int, int]:
        actors = [node.actor for node in self._nodes.values() if node.actor]
        return sum(actor.cpus for actor in actors), sum(actor.gpus for actor in actors)

    def _lacking(self) -> dict[str, int]:
        """At most as many devices again, so that a cluster grows in steps, and the cores that keep its GPUs busy."""
        cpus, gpus = self._held()
        devices = gpus if self._on_gpu else sum(bool(node.actor) for node in self._nodes.values())
        more = max(min(self._wanted - devices, max(devices, 1)), 0)
        if not self._on_gpu:
            return {"CPU": more}
        return {"GPU": more, "CPU": max(BUILDS_PER_STATION // 2 * gpus - cpus, 0) if self._wanted else 0}

    def _machines(self) -> list[Machine]:
        machines = []
        for node in self._nodes.values():
            if (actor := node.actor) and actor.stations is not None:
                stations = {f"{node.id}/{actor.number}/{name}": name for name in actor.stations}
                slots = actor.cpus + actor.cpus // 4  # so that no core waits for a message
                machines.append(Machine(node.id, slots, stations, node.id == self._here, node.name))
        return machines
