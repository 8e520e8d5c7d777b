"""Checks and times kernels. This runs inside a worker, since a kernel can take its process down."""

import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from metasched.codegen.source import Binary
from metasched.compute.arrays import Array
from metasched.compute.workload import Workload
from metasched.errors import LibraryUnavailable, ScheduleError
from metasched.hardware.target import Target
from metasched.runners.device import Contender, Device, Expected
from metasched.runners.other_sizes import Sizes
from metasched.search.interfaces import Failure, FailureKind, Race, is_brief

_HOPELESS = 2.0  # a kernel this many times slower than the best is timed only once
_SAMPLES = 5


def make_measurer(workload: Workload, target: Target, expected: Expected | None = None) -> "Measurer":
    def device(fixed: Workload, expected: Expected, is_timed: bool) -> Device:
        if target.is_gpu:
            from metasched.runners.gpu import Gpu

            return Gpu(fixed, target, expected, is_timed)
        from metasched.runners.cpu import Cpu

        return Cpu(fixed, expected)

    expected = expected or Expected.of(workload)
    elsewhere = [(sizes, device(fixed, Expected(checker, []), False)) for sizes, fixed, checker in expected.elsewhere]
    return Measurer(device(workload.fixed, expected, True), elsewhere)


class Measurers:
    """What the worker of a device holds: a measurer for each workload, by its number."""

    def __init__(self, target: Target) -> None:
        self._target, self._measurers = target, dict[int, Measurer]()
        if target.is_gpu:  # while the first references are being computed
            from metasched.runners.gpu import start

            start()

    def open(self, number: int, workload: Workload, source: Path | Sequence[Array], others: Collection[int]) -> None:
        """All but `others` make room for it. `source` is the file of its reference, or else the user's inputs."""
        self._measurers = {key: measurer for key, measurer in self._measurers.items() if key in others}
        expected = Expected.read(source) if isinstance(source, Path) else Expected.of(workload, inputs=source)
        self._measurers[number] = make_measurer(workload, self._target, expected)

    def call(self, number: int, method: str, *args: object) -> Any:
        return getattr(self._measurers[number], method)(*args)


class Measurer:
    def __init__(self, device: Device, elsewhere: Sequence[tuple[Sizes, Device]] = ()) -> None:
        """`elsewhere` has arrays at other values of the dynamic sizes."""
        self._device, self._elsewhere = device, elsewhere

    @cached_property
    def _baseline(self) -> Contender | None:
        """A library is a baseline only if its result is right too."""
        with suppress(ScheduleError, LibraryUnavailable):
            if (baseline := self._device.baseline()) and not isinstance(self._checked_run(baseline), Failure):
                return baseline
        return None

    def prepare_race(self) -> None:
        """Loads the baseline, which may take longer than a race is allowed."""
        _ = self._baseline

    def measure(self, binary: Binary, best_us: float | None) -> float | Failure:
        try:
            rough = self._checked_run(contender := self._device.load(binary))
        except LibraryUnavailable as error:
            return Failure(FailureKind.UNAVAILABLE, str(error))
        if isinstance(rough, Failure):
            return rough
        if best_us is not None and rough > 2 * _HOPELESS * best_us + 1000:  # even allowing for a cold start
            return rough
        sample = contender.sampler(min(rough, contender.once()))
        times = [sample()]
        if best_us is None or times[0] < _HOPELESS * best_us:
            times = [sample() for _ in range(_SAMPLES)]
        # A race, or state left over from the first call, may show only now.
        failure = self._checked_run(contender) if self._device.workload.updates else self._fault()
        if isinstance(failure, Failure):
            return failure
        latency = statistics.median(times)
        # Only a kernel that takes the lead can be stored as a winner before the race.
        is_leader = best_us is None or latency <= best_us
        return (self._fault_of_leaders({contender: binary}) if is_leader else None) or latency

    def race(self, binaries: Sequence[Binary], seconds: float) -> Race | Failure:
        kernels = [self._device.load(binary) for binary in binaries]
        contenders = [*kernels, self._baseline] if self._baseline else kernels
        times = _in_turns([each.sampler(min(each.once(), each.once())) for each in contenders], seconds)
        for kernel in kernels:
            if isinstance(failure := self._checked_run(kernel), Failure):
                return failure
        slowest_first = sorted(zip(times, binaries, kernels), key=lambda entry: -entry[0])
        champions = {binary.source.origin: kernel for _, binary, kernel in slowest_first}.values()
        leaders = {
            x: binary for us, binary, x in slowest_first if x in champions or is_brief(self._device.workload, us)
        }
        if fault := self._fault_of_leaders(leaders):
            return fault
        return Race(times[:-1], times[-1], self._device.baseline_name) if self._baseline else Race(times)

    def _checked_run(self, contender: Contender) -> float | Failure:
        self._device.reset()
        rough = contender.once()
        return self._fault() or rough

    def _fault_of_leaders(self, leaders: Mapping[Contender, Binary]) -> Failure | None:
        for (sizes, device), binary in product(self._elsewhere, leaders.values()):
            device.reset()
            device.load(binary, sizes).once()
            if fault := device.fault():
                return Failure(FailureKind.WRONG, f"on inputs of {[x.shape for x in device.workload.inputs]}, {fault}")
        return self._fault_on_hard_inputs(leaders)

    def _fault_on_hard_inputs(self, contenders: Collection[Contender]) -> Failure | None:
        device = self._device
        try:
            for inputs in device.hard_inputs:
                device.fill(inputs.patterns)
                for contender in contenders:
                    device.reset()
                    contender.once()
                    if fault := inputs.fault(device.outputs):
                        return Failure(FailureKind.WRONG, fault)
            return None
        finally:
            device.fill(device.checker.inputs)

    def _fault(self) -> Failure | None:
        fault = self._device.fault()
        return Failure(FailureKind.WRONG, fault) if fault else None


def _in_turns(samplers: Sequence[Callable[[], float]], seconds: float) -> list[float]:
    end, rounds = time.monotonic() + seconds, list[list[float]]()
    while not rounds or time.monotonic() < end:
        rounds.append([sample() for sample in samplers])
    return [statistics.median(times) for times in zip(*rounds)]
