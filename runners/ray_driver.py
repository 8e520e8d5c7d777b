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
class _Share:
    """As much of a node as one actor may hold."""

    id: str
    node: str
    name: str  # the node's
    cpus: int  # those that may still be of use
    gpus: int
    actor: _Actor | None = None
    vacant_since: float = 0.0

    @property
    def is_vacant(self) -> bool:
        return self.actor is None and bool(self.cpus or self.gpus)

    @property
    def is_opening(self) -> bool:
        return self.actor is not None and self.actor.devices is None


class _Call(NamedTuple):
    share: _Share
    then: Callable[[Any], None]
    deadline: float


class Driver:
    """An actor holds what was free on its node for the whole run. With GPUs, what comes free later gets another."""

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
        self._shares: dict[str, _Share] = {}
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
            actors = [share.actor for share in self._shares.values() if share.actor]
            had_none, found = not found, [device for actor in actors for device in actor.devices or ()]
            is_opening = any(share.is_opening for share in self._shares.values())
            if not end or (had_none and (found or is_opening)):
                end = time.monotonic() + _STRAGGLER_SECONDS
            is_taken = any(share.is_vacant for share in self._shares.values())
            if (not is_opening and (found or not is_taken)) or time.monotonic() > end:
                break
        if not found:
            kind = "GPU" if self._on_gpu else "node with a CPU"
            raise TargetError(f"the Ray cluster has no usable {kind}: {'; '.join(self._problems) or 'none is free'}")
        if not any(share.cpus for share in self._shares.values()):
            raise TargetError("the Ray cluster has no CPUs to build on; start a node with --num-cpus above 0")
        return found

    def use(self, target: Target) -> list[Machine]:
        self._target, end = target, time.monotonic() + _STRAGGLER_SECONDS
        opened = [share for share in self._shares.values() if share.actor and share.actor.devices is not None]
        for share in opened:
            self._employ(share)
        while any(share.actor and share.actor.stations is None for share in opened) and time.monotonic() < end:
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
            for share in self._shares.values():
                if share.actor and share.actor.stations is not None:
                    share.actor.outbox.append(request)
            return
        key, _, station = request.place.partition("/")
        number, _, name = station.partition("/")
        actor = self._shares[key].actor if key in self._shares else None
        if actor and actor.stations is not None and number in ("", str(actor.number)):
            actor.outbox.append(request._replace(place=name))
            actor.tickets.add(request.ticket)
        else:
            self._results.append((request.ticket, Failure(FailureKind.LOST, "its node has left the cluster")))

    def _step(self) -> None:
        if time.monotonic() > self._looked + _LOOK_SECONDS:
            self._look()
        for share in self._shares.values():
            self._send(share)
        refs, now = list(self._calls), time.monotonic()
        if not refs:
            time.sleep(_WAIT_SECONDS)
        elif ray.wait(refs, timeout=_WAIT_SECONDS)[0]:
            for ref in ray.wait(refs, num_returns=len(refs), timeout=0)[0]:
                self._receive(ref)
        for share in {call.share for call in self._calls.values() if now > call.deadline}:
            self._lose(share, "no answer came")

    def _receive(self, ref: Any) -> None:
        if not (call := self._calls.pop(ref, None)):
            return
        try:
            result = ray.get(ref)
        except RayTaskError as error:
            self._leave_out(call.share, f"{call.share.name} is not used: {as_own(error.cause)}")
        except RayError as error:
            self._lose(call.share, summary(error))
        else:
            call.then(result)

    def _ask(self, share: _Share, ref: Any, then: Callable[[Any], None], seconds: float = _ANSWER_SECONDS) -> None:
        self._calls[ref] = _Call(share, then, time.monotonic() + seconds)

    def _send(self, share: _Share) -> None:
        """One batch at a time, so that they arrive in order, and grow when the way is slow."""
        if (actor := share.actor) and actor.outbox and not actor.is_being_sent_to:
            numbers = {x.workload for x in actor.outbox if x.workload is not None} - actor.workloads
            ref = actor.handle.call.remote("submit", actor.outbox, {n: self._workloads[n] for n in numbers})
            self._ask(share, ref, lambda _: setattr(actor, "is_being_sent_to", False))
            actor.outbox, actor.is_being_sent_to = [], True
            actor.workloads |= numbers

    def _collect(self, share: _Share, actor: _Actor, results: Sequence[tuple[int, bytes]] = ()) -> None:
        self._results += results
        actor.tickets.difference_update(ticket for ticket, _ in results)
        self._ask(share, actor.handle.call.remote("collect"), partial(self._collect, share, actor))

    def _lose(self, share: _Share, reason: str) -> None:
        """Whatever its actor had not answered is tried again, and nothing more that it says is heard."""
        if actor := share.actor:
            ray.kill(actor.handle)
            failure = Failure(FailureKind.LOST, f"Ray lost it on {share.name}: {reason}")
            self._results += [(ticket, failure) for ticket in actor.tickets]
        self._calls = {ref: call for ref, call in self._calls.items() if call.share is not share}
        share.actor, share.vacant_since = None, time.monotonic()
        self._demand.pause()

    def _leave_out(self, share: _Share, problem: str | None = None) -> None:
        """A node whose GPUs are of no use may still build."""
        self._problems += [problem] if problem else []
        share.cpus, share.gpus = share.cpus if share.actor and share.actor.gpus else 0, 0
        self._lose(share, problem or "it is of another model")

    def _look(self) -> None:
        alive = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        for share in [share for share in self._shares.values() if share.node not in alive]:
            self._lose(self._shares.pop(share.id), "it has left the cluster")
        for key in alive.keys() - self._shares.keys():
            cpus, gpus = (int(alive[key]["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
            name, since = alive[key]["NodeManagerHostname"], time.monotonic() if self._looked else 0.0
            self._shares[key] = _Share(key, key, name, cpus, gpus * self._on_gpu, vacant_since=since)
            self._demand.pause()
        vacant = [share for share in self._shares.values() if share.is_vacant]
        if any(share.gpus or self._useful_cpus(share.cpus, 0) for share in vacant):
            free = ray.get(self._free_resources.remote()) if self._here is None else available_resources_per_node()
            for share in sorted(vacant, key=lambda each: -each.gpus):
                # What an actor asked for may count as free until it has opened.
                if not any(each.is_opening for each in self._shares.values() if each.node == share.node):
                    self._occupy(share, free.get(share.node, {}))
        self._demand.show(self._lacking())
        self._looked = time.monotonic()

    def _occupy(self, share: _Share, free: Mapping[str, float]) -> None:
        cpus, gpus = min(int(free.get("CPU", 0)), share.cpus), min(int(free.get("GPU", 0)), share.gpus)
        if (cpus, gpus) != (share.cpus, share.gpus) and time.monotonic() < share.vacant_since + _SETTLE_SECONDS:
            return
        cpus = self._useful_cpus(cpus, gpus)
        if not (cpus or gpus):
            return
        if self._on_gpu:  # on a CPU, a second actor would disturb the timings of the first
            self._split(share, cpus, gpus)
        pinned = NodeAffinitySchedulingStrategy(share.node, soft=False)
        handle = self._actor.options(num_cpus=cpus, num_gpus=gpus, scheduling_strategy=pinned).remote()
        share.actor = _Actor(handle, cpus, gpus, next(self._numbers))
        kind = "gpu" if gpus else "cpu" * (not self._on_gpu)
        self._ask(share, handle.open.remote(self._equipment, cpus, kind), partial(self._opened, share), _START_SECONDS)

    def _useful_cpus(self, cpus: int, gpus: int) -> int:
        """Of so many more that come with these GPUs. Further cores would build faster than the GPUs measure."""
        held_cpus, held_gpus = self._held()
        return min(cpus, max(BUILDS_PER_STATION * (held_gpus + gpus) - held_cpus, 0)) if self._on_gpu else cpus

    def _split(self, share: _Share, cpus: int, gpus: int) -> None:
        """It keeps so many. The others become a share of their own, since whatever holds them may soon end."""
        key = f"{share.node}+{next(self._numbers)}"
        rest = _Share(key, share.node, share.name, share.cpus - cpus, share.gpus - gpus, vacant_since=time.monotonic())
        if rest.is_vacant:
            self._shares[key] = rest
        share.cpus, share.gpus = cpus, gpus

    def _opened(self, share: _Share, devices: list[Target] | str) -> None:
        assert share.actor
        if isinstance(devices, str):
            self._mismatch = (
                f"the driver has metasched {VERSION}, but the node {share.name} has {devices}; install the same on all"
            )
            share.cpus = 0
            self._leave_out(share, self._mismatch)
            return
        share.actor.devices = devices
        if self._target:
            self._employ(share)

    def _employ(self, share: _Share) -> None:
        def ready(stations: list[str]) -> None:
            actor.stations = stations
            self._collect(share, actor)

        assert share.actor
        actor = share.actor
        # C is compiled for the processor that compiles it, so one of another model cannot even build.
        if actor.devices and str(self._target) not in map(str, actor.devices):
            self._leave_out(share)
        else:
            self._ask(share, actor.handle.call.remote("use", self._target), ready, _START_SECONDS)

    def _held(self) -> tuple[int, int]:
        actors = [share.actor for share in self._shares.values() if share.actor]
        return sum(actor.cpus for actor in actors), sum(actor.gpus for actor in actors)

    def _lacking(self) -> dict[str, int]:
        """At most as many devices again, so that a cluster grows in steps, and the cores that keep its GPUs busy."""
        cpus, gpus = self._held()
        devices = gpus if self._on_gpu else sum(bool(share.actor) for share in self._shares.values())
        more = max(min(self._wanted - devices, max(devices, 1)), 0)
        if not self._on_gpu:
            return {"CPU": more}
        return {"GPU": more, "CPU": max(BUILDS_PER_STATION // 2 * gpus - cpus, 0) if self._wanted else 0}

    def _machines(self) -> list[Machine]:
        machines = []
        for share in self._shares.values():
            if (actor := share.actor) and actor.stations is not None:
                stations = {f"{share.id}/{actor.number}/{name}": name for name in actor.stations}
                slots = actor.cpus + actor.cpus // 4  # so that no core waits for a message
                machines.append(Machine(share.id, slots, stations, share.node == self._here, share.name))
        return machines
