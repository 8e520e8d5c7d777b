"""Times kernels on the GPU, beside cuBLAS, in CUDA graphs that walk over enough copies of the data to overflow L2."""

from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from metasched.codegen.source import Binary
from metasched.compute.reference import Array
from metasched.compute.workload import Workload
from metasched.runners.bench import Contender
from metasched.runners.cublas import cublas_matmul
from metasched.runners.memory import GuardedOutputs
from metasched.runtime.cuda import CudaExecutable

_MOST_SETS, _SETS_BYTES = 32, 120e6
_SAMPLE_US, _MOST_LAUNCHES = 500, 128


class Gpu(GuardedOutputs):
    baseline_name, baseline_takes_turns = "cuBLAS", True

    def __init__(self, workload: Workload, inputs: list[Array]) -> None:
        self._workload, self._stream = workload, cupy.cuda.Stream(non_blocking=True)
        self._stream.use()
        super().__init__(workload, cupy)
        first = [*(self.upload(array.reshape(-1).view(np.uint8)) for array in inputs), *self.outputs()]
        count = min(_MOST_SETS, int(-(-_SETS_BYTES // workload.nbytes)))
        self._sets = [first, *([array.copy() for array in first] for _ in range(count - 1))]
        self._events = cupy.cuda.Event(), cupy.cuda.Event()

    def upload(self, array: Array) -> Any:
        return cupy.asarray(array)

    def load(self, binary: Binary) -> Contender:
        executable = CudaExecutable(binary)
        scratch = [cupy.empty(size, cupy.uint8) for size in binary.source.scratch_bytes]
        for array in scratch:  # or a kernel could pass on what the last one left there
            array.fill(0xFF)
        return self._contender(lambda at: executable([*at, *(a.data.ptr for a in scratch)], self._stream.ptr))

    def baseline(self) -> Contender | None:
        call = cublas_matmul(self._workload, self._stream.ptr)
        return self._contender(call) if call else None

    def _contender(self, launch: Callable[[Sequence[int]], None]) -> Contender:
        sets = [[array.data.ptr for array in arrays] for arrays in self._sets]

        def sampler(rough_us: float) -> Callable[[], float]:
            # A rough time is mostly the cost of launching if the kernel is short, so at least one lap is made.
            count = len(sets) * max(1, min(int(_SAMPLE_US / rough_us), _MOST_LAUNCHES) // len(sets))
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
        start, end = self._events
        start.record(self._stream)
        work()
        end.record(self._stream)
        end.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end)) * 1000
