"""Times kernels on this machine's CPU, beside NumPy."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from metasched.codegen.source import Binary
from metasched.compute.workload import Workload
from metasched.ir.dtype import FLOAT32
from metasched.ir.expr import Buffer
from metasched.runners.device import POISON, Contender, Device, Expected
from metasched.runners.other_sizes import Sizes
from metasched.runtime.cpu import CpuExecutable
from metasched.vendor.gemm import Gemm
from metasched.vendor.product import VendorProduct

_SAMPLE_SECONDS = 0.005
_GLANCE_SECONDS, _MOST_GLANCES = 0.02, 50


class Cpu(Device):
    baseline_name = "NumPy"

    def __init__(self, workload: Workload, expected: Expected) -> None:
        super().__init__(workload, expected, lambda size: np.empty(size, np.uint8))
        self._has_idled = False

    def poison(self) -> None:
        for block in self.blocks:
            block.fill(POISON)

    def copy(self, destination: Any, source: Any) -> None:
        destination[:] = source

    def load(self, binary: Binary, sizes: Sizes | None = None) -> Contender:
        executable, pointers = (CpuExecutable(binary), [a.ctypes.data for a in (*self.inputs, *self.outputs)])
        once, sampler = _contender(partial(executable, pointers, binary.source.numbers_at(sizes)))
        return Contender(once, lambda rough_us: partial(self._awake, sampler(rough_us)))

    def baseline(self) -> Contender | None:
        workload, product = self.workload, VendorProduct.of(self.workload.stages[:1])
        # NumPy has BLAS only for float32; its own loops for other types would be no peer.
        if len(workload.stages) > 1 or any(tensor.dtype is not FLOAT32 for tensor in workload.inputs):
            return None
        gemm, arrays = Gemm.of(product), dict[Buffer, Any](zip(workload.inputs, self.checker.inputs))

        def matrices(array: Any, rows: int, columns: int, steps: tuple[int, ...]) -> Any:
            return as_strided(array, (gemm.batch, rows, columns), [step * FLOAT32.itemsize for step in steps])

        a, b = (
            matrices(arrays[x.buffer], side, gemm.k, (x.batch_step, *(x.leading, 1)[:: 1 if x.runs_along_k else -1]))
            for x, side in ((gemm.a, gemm.m), (gemm.b, gemm.n))
        )
        out = matrices(self.outputs[0].view(np.float32), gemm.m, gemm.n, (gemm.batch_step, gemm.leading, 1))
        once, sampler = _contender(lambda: np.matmul(a, b.mT, out=out))
        return Contender(partial(self._alone, once), lambda rough_us: partial(self._alone, sampler(rough_us)))

    def _alone(self, measure: Callable[[], float]) -> float:
        """The threads of OpenMP and of BLAS spin for a while after their work, and would slow each other down."""
        self._idle()
        microseconds = self._awake(measure)
        self._idle()
        return microseconds

    def _awake(self, measure: Callable[[], float]) -> float:
        """After a pause, threads and caches take a whole turn to get up to speed, whoever's turn it is."""
        turns, self._has_idled = 1 + self._has_idled, False
        return min(measure() for _ in range(turns))

    def _idle(self) -> None:
        _wait_until_idle()
        self._has_idled = True


def _contender(call: Callable[[], object]) -> Contender:
    def once() -> float:
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1e6

    def sample() -> float:
        """Its first half wakes threads and fills caches. A rough time is no guide, since new threads stall."""
        times, end = list[float](), time.perf_counter() + _SAMPLE_SECONDS
        while not times or time.perf_counter() < end:
            times.append(once())
        return statistics.median(times[len(times) // 2 :])

    return Contender(once, lambda _: sample)


def _wait_until_idle() -> None:
    for _ in range(_MOST_GLANCES):
        used = time.process_time()
        time.sleep(_GLANCE_SECONDS)
        if time.process_time() - used < _GLANCE_SECONDS / 10:
            return
