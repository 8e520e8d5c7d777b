"""What every farm is made of, how it chooses among devices, and the farm that is just this machine."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from metasched.compute.workload import Workload
from metasched.errors import TargetError, TuningWarning
from metasched.runners.local import LocalBuilder, LocalRunner
from metasched.runners.station import RunnerFactory, Station, station_name
from metasched.search.interfaces import Builder, Machine, Recipe
from metasched.target import Target, local_gpus, resolve_target, usable_cores

STATION_THREADS = 32  # for measurements that run or wait, runners that start, and an interrupt
_MOST_WARMED = 24  # builders; further ones start when they are needed


class Equipment(NamedTuple):
    """What does the work on each machine."""

    runner: RunnerFactory = LocalRunner
    builder: Callable[[], Builder] = LocalBuilder
    gpus: Callable[[], Sequence[Target]] = local_gpus


def choose_model(found: Sequence[Target], wanted: str | None, place: str) -> Target:
    """Times compare only within one model, so a run takes one: the commonest of those whose name has `wanted`."""
    counts = Counter(map(str, found))
    matching = Counter(name for name in map(str, found) if (wanted or "").casefold() in name.casefold())
    listing = "; ".join(f"{count} × {name}" for name, count in counts.most_common())
    if not matching:
        raise TargetError(f"no device of {place} is called {wanted!r}; it has {listing}")
    ((name, _),) = matching.most_common(1)
    if len(matching) > 1:
        message = f"{place} has {listing}. Only {name} is used; choose another with device, or --device"
        warnings.warn(message, TuningWarning, stacklevel=2)
    return next(target for target in found if str(target) == name)


class LocalFarm:
    """Builds on all cores, and measures on them, or on every visible GPU of one model."""

    def __init__(self, target: str | Target, device: str | None = None, equipment: Equipment | None = None) -> None:
        equipment = equipment or Equipment()
        first = target if isinstance(target, Target) else resolve_target(target, present=True)
        found = [first] if isinstance(target, Target) or not first.is_gpu else equipment.gpus()
        found = [each for each in found if each.arch == first.arch or target in ("auto", "cuda")]
        self.target = choose_model(found, device, "this machine")
        own = {station_name(each): each for each in found if str(each) == str(self.target)}
        self._stations = {name: Station(each, equipment.runner) for name, each in own.items()}
        self._machine = Machine("local", usable_cores(), {name: name for name in own}, hosts_driver=True)
        self._builder = equipment.builder()
        self._threads = ThreadPoolExecutor(2 * self._machine.build_slots + STATION_THREADS * len(own))

    def warm_up(self, trials: int | None) -> None:
        """Starts builders while the first batch is chosen. On a CPU, they would only take its cores."""
        if self.target.is_gpu and isinstance(self._builder, LocalBuilder):
            wanted = _MOST_WARMED if trials is None else trials + 1
            self._builder.warm_up(min(self._machine.build_slots, _MOST_WARMED, wanted))

    def machines(self) -> Sequence[Machine]:
        return [self._machine]

    def build(self, machine: str, workload: Workload, recipe: Recipe) -> Future[Any]:
        return self._threads.submit(self._builder.build, workload, self.target, recipe)

    def call(self, station: str, method: str, *args: object) -> Future[Any]:
        return self._threads.submit(getattr(self._stations[station], method), *args)

    def stop_builds(self) -> None:
        self._builder.close()

    def close(self) -> None:
        self._builder.close()
        for station in self._stations.values():
            station.interrupt()
            station.close()
        self._threads.shutdown(cancel_futures=True)
        for station in self._stations.values():  # a call that was on its way may have made another runner
            station.close()
