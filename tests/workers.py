"""Worker processes that outlast a search, for tests that are about its kernels. Starting them takes a second."""

import metasched as ms
from metasched.runners.local import LocalRunner
from metasched.runners.slots import Pool
from tests.support import CPU


class KeptWorkers:
    def __init__(self):
        self.builders = []
        # A device's worker stays for as long as it has any runner.
        self._runner = LocalRunner(ms.workload("gemm", m=1, n=1, k=1), CPU)

    def close(self):
        for each in *self.builders, self._runner:
            each.close()


class LendingPool(Pool):
    """Takes its workers from `kept`, and puts back those that are idle when it closes."""

    def __init__(self, kept, make):
        super().__init__(make)
        self._kept = kept

    def _new_slot(self):
        if not self._kept:
            return super()._new_slot()
        self._all.append(self._kept.pop())
        return self._all[-1]

    def close(self):
        with self._lock:
            # The second time, those that the first has killed are idle.
            idle = [] if self._is_closed else [slot for slot in self._all if slot in self._idle]
            self._is_closed = True
            self._all = [slot for slot in self._all if slot not in idle]
            self._kept += idle
        super().close()
