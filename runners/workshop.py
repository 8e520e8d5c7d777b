"""All that one machine does for a search: it builds, measures, and chooses candidates for some of the workloads."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from metasched.compute.workload import Workload
from metasched.hardware.target import Target, local_gpus
from metasched.runners.local import LocalBuilder, LocalRunner
from metasched.runners.slots import Slot
from metasched.runners.station import RunnerFactory, Station, station_name
from metasched.runners.worker import Worker, on_one_thread
from metasched.search.interfaces import Builder, FailureKind, Recipe
from metasched.search.searcher import Searchers

_STATION_THREADS = 32  # for runners that start or end, and an interrupt
_MOST_WARMED = 24  # builders; further ones start when they are needed
_MOST_SEARCHERS, _CORES_PER_SEARCHER = 8, 2
_SEARCH_SECONDS = 120.0


class Equipment(NamedTuple):
    """What does the work on each machine."""

    runner: RunnerFactory = LocalRunner
    builder: Callable[[], Builder] = LocalBuilder
    gpus: Callable[[], Sequence[Target]] = local_gpus


class Workshop:
    """It builds for `target`, and has a station on each of `devices`. No method waits for the work."""

    def __init__(self, target: Target, devices: Sequence[Target], cores: int, equipment: Equipment) -> None:
        self.target, self.cores, self._builder = target, cores, equipment.builder()
        self.stations = {station_name(each): Station(each, equipment.runner) for each in devices}
        self._threads = ThreadPoolExecutor(2 * cores + _STATION_THREADS * len(devices) or 1)
        # A search has state, so a workload stays with one process. That starts with its first order.
        count = min(max(cores // _CORES_PER_SEARCHER, 1), _MOST_SEARCHERS)
        self._searchers = [
            (Slot(partial(Worker, Searchers, environment=on_one_thread)), ThreadPoolExecutor(1)) for _ in range(count)
        ]
        self._homes: dict[str, int] = {}

    def warm_up(self, trials: int | None = None) -> None:
        """Starts builders while the first batch is chosen. On a CPU, they would only take its cores."""
        if self.target.is_gpu and isinstance(self._builder, LocalBuilder):
            self._builder.warm_up(min(self.cores, _MOST_WARMED, _MOST_WARMED if trials is None else trials + 1))

    def build(self, machine: str, workload: Workload, recipe: Recipe) -> Future[Any]:
        return self._threads.submit(self._builder.build, workload, self.target, recipe)

    def call(self, station: str, method: str, *args: object) -> Future[Any]:
        if method in ("measure", "race"):
            return self.stations[station].time(method, *args)
        return self._threads.submit(getattr(self.stations[station], method), *args)

    def search(self, machine: str, workload: Workload, request: object) -> Future[Any]:
        slot, thread = self._searchers[self._homes.setdefault(workload.key, len(self._homes) % len(self._searchers))]
        kinds = FailureKind.CRASH, FailureKind.TIMEOUT
        return thread.submit(slot.call, "search", workload.key, request, timeout=_SEARCH_SECONDS, kinds=kinds)

    def stop_builds(self) -> None:
        """Searches end too."""
        self._builder.close()
        for slot, _ in self._searchers:
            slot.close()

    def close(self) -> None:
        self.stop_builds()
        for station in self.stations.values():
            station.interrupt()
            station.close()
        timing = (station.timing for station in self.stations.values())
        for threads in self._threads, *timing, *(thread for _, thread in self._searchers):
            threads.shutdown(cancel_futures=True)
        for station in self.stations.values():  # a call that was on its way may have made another runner
            station.close()
