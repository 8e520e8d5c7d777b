"""What runs on the nodes of a Ray cluster: the same builder and stations as on one machine."""

import os
import pickle
import time
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from metasched.runners.farm import Equipment
from metasched.runners.local import LocalBuilder
from metasched.runners.station import Station, station_name
from metasched.search.interfaces import Builder
from metasched.target import Target, local_cpu

_WARMING_SECONDS = 0.5


class Survey(NamedTuple):
    version: str
    cpu: Target | None = None  # None if the version is another


def surveyor(expected_version: str) -> Callable[[], tuple[Any, ...]]:
    """A closure, since Ray sends those whole: the node may have another metasched, or none."""

    def survey() -> tuple[Any, ...]:
        try:
            from metasched.version import VERSION
        except ImportError:
            return ("none",)
        if expected_version != VERSION:
            return (VERSION,)
        from metasched.target import local_cpu

        return VERSION, local_cpu()

    return survey


@cache
def _equipment(pickled: bytes) -> Equipment:
    # Ray limits each of its workers to one thread, which would slow the reference and flatter us against NumPy.
    os.environ.pop("OMP_NUM_THREADS", None)
    equipment: Equipment = pickle.loads(pickled)
    return equipment


@cache
def _builder(equipment: bytes) -> Builder:
    """It lasts as long as Ray's worker process, which is used for task after task."""
    return _equipment(equipment).builder()


# Arguments and results are already pickled, since Ray's own pickler takes milliseconds over a workload.


def warm_up(equipment: bytes) -> None:
    if isinstance(builder := _builder(equipment), LocalBuilder):
        builder.warm_up()
        time.sleep(_WARMING_SECONDS)  # or one of Ray's workers would take all of these tasks


def build(equipment: bytes, args: bytes) -> bytes:
    return pickle.dumps(_builder(equipment).build(*pickle.loads(args)))


class StationActor:
    def __init__(self, equipment: bytes, on_gpu: bool) -> None:
        self._equipment, self._on_gpu = equipment, on_gpu

    def open(self) -> tuple[Target, str]:
        """Ray has narrowed CUDA_VISIBLE_DEVICES to the actor's own GPU."""
        equipment = _equipment(self._equipment)
        target = equipment.gpus()[0] if self._on_gpu else local_cpu()
        self._station = Station(target, equipment.runner)
        return target, station_name(target)

    def ping(self) -> None:
        """Every deadline of a measurement is kept in here, so the driver checks that this still runs."""

    def call(self, method: str, args: bytes) -> bytes:
        return pickle.dumps(getattr(self._station, method)(*pickle.loads(args)))
