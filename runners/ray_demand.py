"""Shows Ray's autoscaler what a search could use, as tasks that wait for it. They end with the driver."""

import time
from collections.abc import Mapping
from typing import Any

import ray

_PAUSE_SECONDS = 5.0


class Demand:
    def __init__(self) -> None:
        self._task = ray.remote(max_retries=0)(lambda: None)
        self._waiting: list[Any] = []
        self._shown: Mapping[str, int] = {}
        self._pauses_until = 0.0

    def show(self, lacking: Mapping[str, int]) -> None:
        """`lacking` counts CPUs and GPUs."""
        if self._waiting and ray.wait(self._waiting, timeout=0)[0]:
            self.pause()
        elif lacking != self._shown and time.monotonic() > self._pauses_until:
            self._withdraw()
            for kind, count in lacking.items():
                task = self._task.options(num_cpus=int(kind == "CPU"), num_gpus=int(kind == "GPU"))
                self._waiting += [task.remote() for _ in range(count)]
            self._shown = lacking

    def pause(self) -> None:
        """Something has come free, which the search itself should get, and not these tasks."""
        self._withdraw()
        self._pauses_until = time.monotonic() + _PAUSE_SECONDS

    def _withdraw(self) -> None:
        for task in self._waiting:
            ray.cancel(task)
        self._waiting, self._shown = [], {}
