"""Computes the references of a GPU's workloads side by side, in processes where they cannot disturb a timing."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from metasched.compute.arrays import Array
from metasched.compute.workload import Workload
from metasched.hardware.usable import usable_cores, usable_memory
from metasched.runners.device import Expected
from metasched.runners.slots import BACKGROUND_NICENESS, START_SECONDS, Pool
from metasched.runners.worker import Worker, in_own_folder
from metasched.search.interfaces import Failure, FailureKind

_PEAK_COPIES = 24  # the memory that a reference may take in float64, over that of its workload's arrays
_CORES_SHARE = 4  # each worker but the first has a quarter of the cores for BLAS


class References:
    def __init__(self) -> None:
        self._pool = Pool(_worker)
        self._room, self._most_bytes, self._used_bytes = threading.Condition(), usable_memory() // 2, 0

    def compute(self, workload: Workload, is_strict: bool, inputs: Sequence[Array] = ()) -> Path | Failure:
        """A file for `Expected.read`, which ends with its worker at the latest. It waits until there is memory."""
        needed = min(_PEAK_COPIES * workload.nbytes, self._most_bytes)
        with self._room:
            self._room.wait_for(lambda: self._used_bytes + needed <= self._most_bytes)
            self._used_bytes += needed
        try:
            kinds = FailureKind.CRASH, FailureKind.TIMEOUT
            arguments = workload, is_strict, inputs
            result: Path | Failure = self._pool.call("compute", *arguments, timeout=START_SECONDS, kinds=kinds)
            return result
        finally:
            with self._room:
                self._used_bytes -= needed
                self._room.notify_all()

    def close(self) -> None:
        self._pool.close()


class _Evaluator:
    """What a worker holds."""

    def compute(self, workload: Workload, is_strict: bool, inputs: Sequence[Array]) -> Path:
        expected = Expected.of(workload, is_strict, inputs)
        for hard in expected.hard:
            hard.work_ahead()
        return expected.write()


def _worker(number: int) -> Worker:
    def environment(inherited: Mapping[str, str], folder: Path) -> dict[str, str]:
        threads = max(1, usable_cores() // _CORES_SHARE) if number else usable_cores()
        # Between products, its threads would spin on the cores that builds need.
        blas = {"OPENBLAS_NUM_THREADS": str(threads), "OPENBLAS_THREAD_TIMEOUT": "4"}
        return blas | in_own_folder(inherited, folder)

    return Worker(_Evaluator, environment=environment, niceness=BACKGROUND_NICENESS)
