"""Times kernels on this machine's CPU, beside NumPy."""

import time
from collections.abc import Callable

import numpy as np

from metasched.codegen.source import Binary
from metasched.compute.workload import Workload
from metasched.ir.dtype import FLOAT32
from metasched.runners.device import POISON, Contender, Device
from metasched.runners.matmul import Matmul
from metasched.runtime.cpu import CpuExecutable

_SAMPLE_US = 2000
_SETTLE_SECONDS = 0.05  # OpenMP's threads spin for a while after a kernel


class Cpu(Device):
    baseline_name, baseline_takes_turns = "NumPy", False

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload, lambda size: np.empty(size, np.uint8))

    def poison(self) -> None:
        for block in self.blocks:
            block.fill(POISON)

    def load(self, binary: Binary) -> Contender:
        executable, pointers = (
            CpuExecutable(binary),
            [a.ctypes.data for a in (*self.inputs, *self.outputs)],
        )
        return _contender(lambda: executable(pointers))

    def baseline(self) -> Contender | None:
        product = Matmul.of(self.workload)
        # NumPy has BLAS only for float32; its own loops for other types would be no peer.
        if not product or any(
            t.dtype is not FLOAT32 for t in (*self.workload.inputs, *self.workload.outputs)
        ):
            return None
        a, b = self.inputs[product.a], self.inputs[product.b]
        a, b = a.mT if product.transpose_a else a, b.mT if product.transpose_b else b
        out = self.outputs[0].view(np.float32).reshape(self.workload.outputs[0].shape)
        time.sleep(_SETTLE_SECONDS)
        return _contender(lambda: np.matmul(a, b, out=out))


def _contender(call: Callable[[], object]) -> Contender:
    def timed(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) * 1e6 / repeats

    return Contender(lambda: timed(1), lambda rough: lambda: timed(max(1, int(_SAMPLE_US / rough))))
