"""How many trials a second one driver sustains, with SIMULATED compilers and devices: they only sleep.

The search, the cost model, the pipeline and the database are the real ones. With --ray, so are Ray's tasks and actors.
"""

import argparse
import os
import sys
import tempfile
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import metasched as ms
from metasched.codegen.source import Binary, Source
from metasched.database import Database
from metasched.request import Request
from metasched.runners import Equipment, RayFarm
from metasched.runners.station import Station
from metasched.search.budget import Budget
from metasched.search.interfaces import Machine, Runner
from metasched.search.progress import Progress
from metasched.search.sampler import Sampler
from metasched.search.task import SearchSpace, Task
from metasched.search.tuner import Tuner
from metasched.target import resolve_target

WORKLOAD = ms.workload("C2D:2")  # its space is too large to exhaust
CARD = replace(resolve_target("sm_90"), device="simulated card", memory_bytes=2**36, selector="0")
BUILD_SECONDS, MEASURE_SECONDS, CORES_PER_DEVICE = 0.3, 0.05, 12
WARM_SECONDS = 20


class SleepingBuilder:
    def __init__(self, seconds):
        self.seconds = seconds

    def build(self, workload, target, recipe):
        time.sleep(self.seconds)
        return Binary(Source(target.arch, recipe.to_json().ljust(10_000), (), ()), bytes(30_000))  # the usual sizes

    def close(self):
        pass


class SleepingRunner(Runner):
    def __init__(self, seconds, workload, target):
        self.seconds = seconds

    def measure(self, binary, best_us):
        time.sleep(self.seconds)
        return 10 + zlib.crc32(binary.source.text.encode()) % 1000


class SimulatedFarm:
    """A machine for each device, all in this process."""

    target = CARD

    def __init__(self, devices, build_seconds, measure_seconds):
        self._builder, runner = SleepingBuilder(build_seconds), partial(SleepingRunner, measure_seconds)
        self._stations = {str(number): Station(CARD, runner) for number in range(devices)}
        self._threads = ThreadPoolExecutor(devices * (CORES_PER_DEVICE + 4))

    def machines(self):
        return [Machine(key, CORES_PER_DEVICE, {key: key}) for key in self._stations]

    def build(self, machine, workload, recipe):
        return self._threads.submit(self._builder.build, workload, CARD, recipe)

    def call(self, station, method, *args):
        return self._threads.submit(getattr(self._stations[station], method), *args)

    def stop_builds(self):
        pass

    def close(self):
        self._threads.shutdown()


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def timeline(farm, seconds):
    """The time, the trials so far and the driver's memory, several times a second."""
    sampler = Sampler(ms.sketches(WORKLOAD, CARD), CARD, seed=0)
    space = SearchSpace(sampler, Request().make_strategy(sampler))
    task = Task(WORKLOAD, CARD, lambda: space, progress := Progress(time.monotonic()))
    points = []

    def report():
        if not points or progress.seconds > points[-1][0] + 0.2:
            points.append((progress.seconds, progress.trials, resident_megabytes()))

    with closing(farm), tempfile.TemporaryDirectory() as folder, Database(Path(folder, "db")) as database:
        Tuner([task], farm, database, Budget(seconds, None), report=report).run()
    return [point for point in points if point[0] >= WARM_SECONDS]


def rate(points):
    return (points[-1][1] - points[0][1]) / (points[-1][0] - points[0][0])


def on_ray(stack, devices, measure_seconds):
    """A loopback cluster. Builds take no time there, since each build at once would need a process."""
    sys.path.insert(0, str(Path(__file__).parent.parent))
    from tests.cluster import LoopbackCluster

    cluster = stack.enter_context(closing(LoopbackCluster()))
    cluster.add_node(cpus=8, gpus=devices)
    equipment = Equipment(partial(SleepingRunner, measure_seconds), partial(SleepingBuilder, 0), lambda: [CARD])
    farm = RayFarm(stack.enter_context(cluster.joined()), "cuda", equipment=equipment)
    while sum(len(each.stations) for each in farm.machines() if each.build_slots) < devices:
        time.sleep(0.1)
    return farm


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=45, help="for each row")
    parser.add_argument("--ray", action="store_true")
    parser.add_argument("--memory", action="store_true", help="one saturated run, with the driver's memory over time")
    options = parser.parse_args()
    if options.memory:
        points = timeline(SimulatedFarm(16, 0, 0), options.seconds)
        for seconds, trials, megabytes in points[:: len(points) // 10]:
            print(f"{seconds:5.0f} s  {trials:7,} simulated trials  {megabytes:4.0f} MB")
        return
    for devices, scale in (1, 1), (2, 1), (4, 1), (8, 1), (16, 1), (16, 0):
        with ExitStack() as stack:
            build, measure = scale * BUILD_SECONDS, scale * MEASURE_SECONDS
            farm = on_ray(stack, devices, measure) if options.ray else SimulatedFarm(devices, build, measure)
            reached = rate(timeline(farm, options.seconds))
        limit = f"{reached * measure / devices:.0%} of what they can do" if scale else "where the driver saturates"
        print(f"{devices:2} simulated devices, {measure * 1000:2.0f} ms a trial: {reached:4.0f} trials/s, {limit}")


if __name__ == "__main__":
    main()
