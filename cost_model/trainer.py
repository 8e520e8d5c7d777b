"""The worker process in which XGBoost trains the trees of a search.

Its import would hold the search up, and change the user's process: it loads an OpenMP runtime, which may pin the
thread, and its builds for GPUs call CUDA even to train on a CPU.
"""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from metasched.cost_model.training import Timings, boost
from metasched.errors import TuningError
from metasched.runners.worker import Worker, WorkerFailure, on_one_thread

Answer = TypeVar("Answer")
_TIMEOUT_SECONDS = 300.0
_SETTINGS = {"CUDA_VISIBLE_DEVICES": "", "OMP_PROC_BIND": "false", "OMP_NUM_THREADS": "1"}
_ADVICE = "pip uninstall -y xgboost xgboost-cpu, and then install metasched again"


class Trainer:
    """Its process starts at the first question, and ends when nothing refers to the trainer any more."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._worker: Worker | None = None
        self._stop: Callable[[], None] = lambda: None
        self._has_failed = False  # since its last result

    def is_ready(self) -> bool:
        """Does not wait for XGBoost to load."""
        return self._ask(Worker.has_started)

    def boost(self, timings: Timings, parameters: Mapping[str, Any], rounds: int) -> bytes:
        return bytes(self._call("boost", timings, parameters, rounds))

    def version(self) -> str:
        return str(self._call("version"))

    def _call(self, method: str, *args: object) -> Any:
        def call(worker: Worker) -> Any:
            worker.wait_until_ready(_TIMEOUT_SECONDS)
            result = worker.call(method, *args, timeout=_TIMEOUT_SECONDS)
            self._has_failed = False
            return result

        return self._ask(call)

    def _ask(self, question: Callable[[Worker], Answer]) -> Answer:
        """One failure is forgiven, since the process may have been killed."""
        with self._lock:
            while True:
                try:
                    if not self._worker:
                        self._worker = Worker(_XGBoost, environment=_environment)
                        self._stop = weakref.finalize(self, _close, self._worker, os.getpid())
                    return question(self._worker)
                except BaseException as error:  # Ctrl-C too, or the next call would get the answer to this one
                    self._stop()
                    self._worker = None
                    if not isinstance(error, WorkerFailure):
                        raise
                    if self._has_failed:
                        raise TuningError(f"XGBoost failed: {str(error).splitlines()[0]}") from None
                    self._has_failed = True


_TRAINERS = weakref.WeakValueDictionary[int, Trainer]()


def shared_trainer() -> Trainer:
    """The one for all the models of this process. A forked child gets its own."""
    return _TRAINERS.setdefault(os.getpid(), Trainer())


def _close(worker: Worker, owner: int) -> None:
    if os.getpid() == owner:
        worker.close()


def _environment(inherited: Mapping[str, str], folder: Path) -> dict[str, str]:
    return {**on_one_thread(inherited, folder), **_SETTINGS}


class _XGBoost:
    """What the worker holds."""

    boost = staticmethod(boost)

    def __init__(self) -> None:
        # It would spend seconds on importing these if it found them, and needs neither.
        sys.modules.update(dict.fromkeys(["pandas", "sklearn"]))  # type: ignore[arg-type]
        try:
            import xgboost

            self._version = xgboost.__version__
        except Exception as error:  # as when two distributions shared its folder, and one was removed
            raise TuningError(f"it does not load ({' '.join(str(error).split()):.200}); {_ADVICE}") from None

    def version(self) -> str:
        return self._version
