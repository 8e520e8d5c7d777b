"""Times kernels on this machine's CPU, beside NumPy."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from metasched.codegen.source import Binary
from metasched.compute.workload import Workload
from metasched.ir.dtype import FLOAT32
from metasched.runners.device import POISON, Contender, Device
from metasched.runners.matmul import Matmul
from metasched.runtime.cpu import CpuExecutable

_SAMPLE_US = 2000
_GLANCE_SECONDS, _MOST_GLANCES = 0.02, 50


class Cpu(Device):
    baseline_name = "NumPy"

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload, lambda size: np.empty(size, np.uint8))

    def poison(self) -> None:
        for block in self.blocks:
            block.fill(POISON)

    def load(self, binary: Binary) -> Contender:
        executable, pointers = (CpuExecutable(binary), [a.ctypes.data for a in (*self.inputs, *self.outputs)])
        return _contender(lambda: executable(pointers))

    def baseline(self) -> Contender | None:
        product = Matmul.of(self.workload)
        # NumPy has BLAS only for float32; its own loops for other types would be no peer.
        if not product or any(t.dtype is not FLOAT32 for t in (*self.workload.inputs, *self.workload.outputs)):
            return None
        a, b = self.inputs[product.a], self.inputs[product.b]
        a, b = a.mT if product.transpose_a else a, b.mT if product.transpose_b else b
        out = self.outputs[0].view(np.float32).reshape(self.workload.outputs[0].shape)
        once, sampler = _contender(lambda: np.matmul(a, b, out=out))
        return Contender(_alone(once), lambda rough_us: _alone(sampler(rough_us)))


def _contender(call: Callable[[], object]) -> Contender:
    def timed(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) * 1e6 / repeats

    def sample(rough_us: float) -> float:
        if rough_us < _SAMPLE_US:  # then waking the threads would be a large part of it
            call()
        return timed(max(1, int(_SAMPLE_US / rough_us)))

    return Contender(partial(timed, 1), lambda rough_us: partial(sample, rough_us))


def _alone(measure: Callable[[], float]) -> Callable[[], float]:
    """The threads of OpenMP and of BLAS spin for a while after their work, and would slow each other down."""

    def measure_alone() -> float:
        _wait_until_idle()
        microseconds = min(measure(), measure())  # the first has threads to wake
        _wait_until_idle()
        return microseconds

    return measure_alone


def _wait_until_idle() -> None:
    for _ in range(_MOST_GLANCES):
        used = time.process_time()
        time.sleep(_GLANCE_SECONDS)
        if time.process_time() - used < _GLANCE_SECONDS / 10:
            return
