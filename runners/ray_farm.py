"""The farm that is a Ray cluster: a private instance on this machine, or one that is running."""

import contextlib
import importlib.util
import os
import pickle
import queue
import socket
import tempfile
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from metasched.cache import CACHE_VARIABLE, cache_folder
from metasched.compute.workload import Workload
from metasched.errors import TargetError, TuningError, TuningWarning
from metasched.hardware.target import Target, architecture_name
from metasched.runners.farm import choose_model
from metasched.runners.ray_nodes import NodeRequest
from metasched.runners.worker import Worker, WorkerFailure, WorkerTimeout, in_own_folder
from metasched.runners.workshop import Equipment
from metasched.search.interfaces import Machine, Recipe

_REACH_SECONDS, _JOIN_SECONDS, _START_SECONDS = 4.0, 30.0, 120.0
_SILENCE_SECONDS, _CLOSE_SECONDS = 30.0, 10.0
_CLIENT_RETRIES = 2
# Ray gives the second if that process dies just as the head looks at it.
_CLIENT_SERVER_FAILURES = "Starting Ray client server failed", "psutil.ZombieProcess"
_LONGEST_FOLDER = 12  # Ray makes sockets some 90 bytes below it, and the path of a socket has at most 107


def loopback_settings(folder: Path) -> dict[str, str]:
    """By default Ray listens on the machine's outside address, and asks cloud metadata servers where it is.

    With all of these variables it binds and connects to loopback only.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # then Ray believes that it knows
    return {
        "HOME": str(folder),  # its authentication token goes there too
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # it applies on Linux as well
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    }


def private_worker(factory: Callable[..., object], *args: object) -> Worker:
    """A process in which to start Ray nodes that keep to loopback, whatever the user's own settings for Ray are."""

    def environment(inherited: Mapping[str, str], folder: Path) -> dict[str, str]:
        kept = {key: value for key, value in inherited.items() if not key.startswith("RAY_")}
        return in_own_folder(kept, folder) | loopback_settings(folder) | {CACHE_VARIABLE: str(cache_folder())}

    is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER
    return Worker(factory, *args, environment=environment, inside=None if is_short else "/tmp")


def _make_driver(address: str, equipment: bytes) -> object:
    from metasched.runners.ray_driver import Driver

    return Driver(address, equipment)


class RayFarm:
    def __init__(
        self, address: str, target: str | Target, device: str | None = None, equipment: Equipment | None = None
    ) -> None:
        if importlib.util.find_spec("ray") is None:
            raise TargetError("tuning on Ray needs metasched's `ray` extra (in a checkout: pip install '.[ray]')")
        kind, is_private = architecture_name(target), address == "local"
        if not is_private:
            _check_reachable(address)
        start = private_worker if is_private else partial(Worker, environment=lambda inherited, _: dict(inherited))
        start_driver = partial(start, _make_driver, address, _pickled(equipment or Equipment()))
        try:
            self._worker = start_driver()
        except WorkerFailure as failure:
            raise TuningError(str(failure)) from None
        try:
            self._join(address, start_driver)
            on_gpu = None if kind == "auto" else kind != "cpu"
            found: list[Target] = self._worker.call("devices", on_gpu, timeout=_START_SECONDS)
            found.sort(key=str)  # so that a tie between models goes the same way in every run
            fitting = [each for each in found if each.arch == kind or not kind.startswith("sm_")]
            if not fitting:
                raise TargetError(f"the Ray cluster has no {kind}, only {'; '.join(dict.fromkeys(map(str, found)))}")
            wanted = str(target) if isinstance(target, Target) and target.device else device
            self.target = choose_model(fitting, wanted, "the Ray cluster")
            self._machines: list[Machine] = self._worker.call("use", self.target, timeout=_SILENCE_SECONDS)
        except BaseException as error:
            self._shut_down()
            raise TargetError(str(error)) if isinstance(error, WorkerFailure) else error from None
        self._outbox: queue.SimpleQueue[NodeRequest] = queue.SimpleQueue()
        self._numbers: dict[Workload, int] = {}
        self._unsent: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()  # workloads
        self._futures: dict[int, Future[Any]] = {}
        self._tickets, self._is_closing, self._wanted = count(), False, 0
        self._fault: TuningError | None = None
        self._thread = threading.Thread(target=self._exchange, daemon=True)
        self._thread.start()

    def machines(self) -> Sequence[Machine]:
        if self._fault:
            raise self._fault
        return self._machines

    def build(self, machine: str, workload: Workload, recipe: Recipe) -> Future[Any]:
        return self.call(machine, "build", workload, recipe)

    def search(self, machine: str, workload: Workload, request: object) -> Future[Any]:
        return self.call(machine, "search", workload, request)

    def call(self, station: str, method: str, *args: object) -> Future[Any]:
        number = self._number(args[0]) if args and isinstance(args[0], Workload) else None
        self._futures[ticket := next(self._tickets)] = future = Future[Any]()
        self._outbox.put(NodeRequest(ticket, station, method, number, pickle.dumps(args[number is not None :])))
        return future

    def want(self, devices: int) -> None:
        self._wanted = devices

    def stop_builds(self) -> None:
        self.call("", "stop_builds")

    def _number(self, workload: Workload) -> int:
        if workload not in self._numbers:
            self._numbers[workload] = len(self._numbers)
            self._unsent.put((self._numbers[workload], pickle.dumps(workload)))
        return self._numbers[workload]

    def close(self) -> None:
        self._is_closing = True
        self._thread.join(1)
        if self._thread.is_alive():  # the cluster does not answer
            self._worker.kill()
            self._thread.join()
        self._shut_down()

    def _join(self, address: str, start_driver: Callable[[], Worker]) -> None:
        """The process that a head starts for each Ray Client now and then fails to come up."""
        for _ in range(_CLIENT_RETRIES):
            try:
                return self._wait_for_driver(address)
            except TargetError as error:
                if not any(failure in str(error) for failure in _CLIENT_SERVER_FAILURES):
                    raise
            self._worker.close()
            self._worker = start_driver()
        self._wait_for_driver(address)

    def _wait_for_driver(self, address: str) -> None:
        what = "a local Ray instance did not start" if address == "local" else f"cannot join Ray at {address}"
        is_node = address != "local" and "://" not in address  # for Ray Client, the head starts a process of its own
        try:
            self._worker.wait_until_ready(_JOIN_SECONDS if is_node else _START_SECONDS)
        except WorkerTimeout as failure:
            hint = "; check that this is the head's address, and that this machine is a node (ray start --address)"
            raise TargetError(f"{what} ({failure}){hint * is_node}") from None
        except WorkerFailure as failure:
            raise TargetError(f"{what}: {failure}") from None

    def _exchange(self) -> None:
        try:
            while not self._is_closing:
                requests = [self._outbox.get() for _ in range(self._outbox.qsize())]
                workloads = dict(self._unsent.get() for _ in range(self._unsent.qsize()))
                news = self._worker.call("exchange", requests, workloads, self._wanted, timeout=_SILENCE_SECONDS)
                results, self._machines, problems = news
                for ticket, sent in results:
                    future, result = self._futures.pop(ticket), pickle.loads(sent) if isinstance(sent, bytes) else sent
                    (future.set_exception if isinstance(result, BaseException) else future.set_result)(result)
                for problem in problems:
                    warnings.warn(problem, TuningWarning, stacklevel=1)
        except Exception as error:
            reason = f"no answer for {_SILENCE_SECONDS:g} s" if isinstance(error, WorkerTimeout) else error
            self._fault = TuningError(f"the Ray cluster was lost: {reason}")

    def _shut_down(self) -> None:
        with contextlib.suppress(WorkerFailure):
            if self._worker.is_ready:
                self._worker.call("close", timeout=_CLOSE_SECONDS)
        self._worker.close()


def _pickled(equipment: Equipment) -> bytes:
    """Parts of the user's own may live in a script that no node can import, so those are sent whole."""
    if equipment == Equipment():
        return pickle.dumps(equipment)
    from ray import cloudpickle

    return bytes(cloudpickle.dumps(equipment))


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError("expected local, auto, HOST:PORT or ray://HOST:PORT")
        socket.create_connection((parts.hostname, parts.port), _REACH_SECONDS).close()
    except (OSError, ValueError) as error:
        raise TargetError(f"cannot reach Ray at {address}: {error}; check the address of the head") from None
