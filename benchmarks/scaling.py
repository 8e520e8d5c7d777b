"""How busy one driver keeps a cluster of SIMULATED compilers and devices: they only sleep.

The searches, the cost model, the dispatcher, the database and Ray are the real ones, on nodes that share this machine.
"""

import argparse
import os
import sys
import tempfile
import time
import zlib
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import metasched as ms
from metasched.codegen.source import Binary, Source
from metasched.database import Database
from metasched.runners import Equipment, RayFarm
from metasched.search.budget import Budget
from metasched.search.interfaces import Runner
from metasched.search.schedulers import round_robin
from metasched.search.tuner import Tuner

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.cluster import LoopbackCluster
from tests.simulation import task_elsewhere, visible_cards

BUILD_SECONDS, MEASURE_SECONDS = 0.3, 0.05
CORES_PER_DEVICE, DEVICES_PER_NODE = 12, 8
# A node would start a process for each of the cores that it only pretends to have.
NO_IDLE_WORKERS = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}


class SleepingBuilder:
    def build(self, workload, target, recipe):
        time.sleep(BUILD_SECONDS)
        return Binary(Source(target.arch, recipe.to_json().ljust(10_000), (), ()), bytes(30_000))  # the usual sizes

    def close(self):
        pass


class SleepingRunner(Runner):
    def __init__(self, workload, target):
        pass

    def measure(self, binary, best_us):
        time.sleep(MEASURE_SECONDS)
        return 10 + zlib.crc32(binary.source.text.encode()) % 1000


class Point(NamedTuple):
    seconds: float
    trials: int
    driver_seconds: float  # of CPU time
    relay_seconds: float  # of the driver's process that talks to Ray


def usage(pid):
    """Its seconds of CPU time, and its megabytes."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK"), int(fields[21]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def timeline(farm, workloads, options):
    """Convolutions of many sizes, whose spaces are too large to exhaust."""
    make = partial(ms.workload, "conv2d", h=28, w=28, c=64, k=64, kernel=3, padding=1)
    tasks = [task_elsewhere(make(n=2 + n), farm.target, options.strategy) for n in range(workloads)]
    points, pids = [], (os.getpid(), farm._worker._process.pid)

    def report():
        if (seconds := tasks[0].progress.seconds) > (points[-1].seconds + 0.2 if points else options.warm_seconds):
            points.append(Point(seconds, sum(task.progress.trials for task in tasks), *(usage(x)[0] for x in pids)))

    with tempfile.TemporaryDirectory() as folder, Database(Path(folder, "db")) as database:
        Tuner(tasks, farm, database, Budget(options.seconds, None), round_robin, report).run()
    return points


def measure(devices, options):
    with closing(LoopbackCluster()) as cluster:
        for first in range(0, devices, DEVICES_PER_NODE):
            gpus = min(devices - first, DEVICES_PER_NODE)
            cluster.add_node(cpus=CORES_PER_DEVICE * gpus, gpus=gpus, **NO_IDLE_WORKERS)
        equipment = Equipment(SleepingRunner, SleepingBuilder, visible_cards)
        with cluster.joined() as address, closing(RayFarm(address, "cuda", equipment=equipment)) as farm:
            first, *_, last = timeline(farm, workloads := max(devices // 2, 2), options)
    seconds, trials, driver, relay = (b - a for a, b in zip(first, last))
    print(
        f"{devices:3} simulated devices, {workloads} workloads: {trials / seconds:4.0f} trials/s,"
        f" {trials / seconds * MEASURE_SECONDS / devices:.0%} busy; a trial takes {driver / trials * 1e3:.2f} ms of the"
        f" driver and {relay / trials * 1e3:.2f} ms of its relay; the driver holds {usage(os.getpid())[1]:.0f} MB",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--seconds", type=float, default=50, help="for each row")
    parser.add_argument("--warm-seconds", type=float, default=20, help="which are not counted")
    parser.add_argument("--strategy", default="evolution", help="random needs fewer cores")
    arguments = parser.parse_args()
    for count in arguments.devices:
        measure(count, arguments)
