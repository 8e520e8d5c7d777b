"""Times kernels and cuBLAS in CUDA graphs that walk over enough copies of the data to overflow L2."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import cupy
import numpy as np

from metasched.codegen import generate
from metasched.codegen.source import Binary
from metasched.compute.workload import Workload
from metasched.hardware.target import Target
from metasched.runners.device import POISON, Contender, Device, Expected
from metasched.runners.other_sizes import Sizes
from metasched.runners.screen import Screen, screen_module
from metasched.runtime.cuda import CudaExecutable
from metasched.schedule.schedule import Schedule
from metasched.vendor import CUBLAS

_MOST_SETS, _SETS_BYTES = 32, 120e6
_SAMPLE_US, _LONGEST_SAMPLE_US, _MOST_LAUNCHES = 500, 10_000, 128
_MOST_IDLE_BYTES = 2**30  # that CuPy's pool keeps of workloads that have left


@cache
def start() -> Any:
    """Gives the one stream of this process. CuPy reuses memory only within a stream."""
    stream = cupy.cuda.Stream(non_blocking=True)
    stream.use()
    screen_module()
    return stream


class Gpu(Device):
    baseline_name = "cuBLAS"

    def __init__(self, workload: Workload, target: Target, expected: Expected, is_timed: bool = True) -> None:
        self._target, self._stream = target, start()
        if (pool := cupy.get_default_memory_pool()).free_bytes() > _MOST_IDLE_BYTES:
            pool.free_all_blocks()
        super().__init__(workload, expected, _allocate)
        self._screen = Screen(workload, self.checker)
        first = [*self.inputs, *self.outputs]
        count = min(_MOST_SETS, int(-(-_SETS_BYTES // workload.nbytes))) if is_timed else 1
        self._sets = [first, *([_copy(array) for array in first] for _ in range(count - 1))]
        self._events = cupy.cuda.Event(), cupy.cuda.Event()
        self._stream.synchronize()  # so that its copies are not part of another workload's deadline

    def poison(self) -> None:
        _poison(self.blocks)

    def copy(self, destination: Any, source: Any) -> None:
        if isinstance(source, np.ndarray):
            destination.set(source)
        else:
            destination.data.copy_from_device_async(source.data, source.size)

    def is_surely_right(self) -> bool:
        return self._screen.passes(self.outputs)

    def load(self, binary: Binary, sizes: Sizes | None = None) -> Contender:
        executable, (values, scratch_bytes) = CudaExecutable(binary), binary.source.numbers_at(sizes)
        scratch = list(map(_allocate, scratch_bytes))
        _poison(scratch)  # or a kernel could pass on what the last one left there
        return self._contender(lambda at: executable([*values, *at, *(a.data.ptr for a in scratch)], self._stream.ptr))

    def baseline(self) -> Contender | None:
        (sch := Schedule(self.workload)).offload(sch.stages(), CUBLAS)
        return self.load(Binary(generate(sch.program(), self._target), b""))

    def _contender(self, launch: Callable[[Sequence[int]], None]) -> Contender:
        sets = [[array.data.ptr for array in arrays] for arrays in self._sets]

        def sampler(rough_us: float) -> Callable[[], float]:
            count = len(sets) * max(1, min(int(_SAMPLE_US / rough_us), _MOST_LAUNCHES) // len(sets))
            # A kernel that would take longer than this over all the sets gains nothing from L2 anyway.
            count = min(count, math.ceil(_LONGEST_SAMPLE_US / rough_us))
            self._stream.begin_capture()
            for number in range(count):
                launch(sets[number % len(sets)])
            graph = self._stream.end_capture()

            def sample(_keep_alive: object = launch) -> float:  # the graph needs the code and the scratch
                graph.launch(self._stream)  # keeps the GPU busy while the timed replay is being queued
                return self._timed(lambda: graph.launch(self._stream)) / count

            return sample

        return Contender(lambda: self._timed(lambda: launch(sets[0])), sampler)

    def _timed(self, work: Callable[[], None]) -> float:
        begin, end = self._events
        begin.record(self._stream)
        work()
        end.record(self._stream)
        end.synchronize()
        return float(cupy.cuda.get_elapsed_time(begin, end)) * 1000


# These use the driver's own copies and fills: CuPy's would each be compiled first.


def _allocate(size: int) -> Any:
    return cupy.empty(size, np.uint8)


def _copy(array: Any) -> Any:
    copy = _allocate(array.size)
    copy.data.copy_from_device_async(array.data, array.size)
    return copy


def _poison(arrays: list[Any]) -> None:
    for array in arrays:
        array.data.memset_async(POISON, array.size)
