"""The learned cost model: gradient-boosted trees over the error of the first-principles estimate."""

import importlib
import threading
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metasched.cost_model.features import features
from metasched.schedule.plan import Plan
from metasched.target import Target

_FEWEST_SAMPLES, _ROUNDS = 8, 60
_FAILURE_SLOWDOWN = 4.0  # a failure is taught as this many times the slowest success
_PARAMETERS = {
    "objective": "reg:squarederror",
    "max_depth": 5,
    "eta": 0.15,
    "min_child_weight": 0.5,
    "colsample_bynode": 0.6,
    "max_bin": 64,
    "nthread": 1,  # the other cores are building
    "verbosity": 0,
}


@cache
def import_in_background() -> None:
    """XGBoost takes a second or two to import, so that is best done while the search has nothing else to do."""
    threading.Thread(target=importlib.import_module, args=("xgboost",)).start()


class XGBoostModel:
    def __init__(self, target: Target, seed: int = 0) -> None:
        self._features = lru_cache(maxsize=1 << 12)(partial(features, target=target))
        self._seed = seed % 2**31
        self._booster: Any = None

    def update(self, plans: Sequence[Plan], latencies: Sequence[float | None]) -> None:
        import xgboost

        timed = [latency for latency in latencies if latency is not None]
        if len(timed) < _FEWEST_SAMPLES:
            return
        rows = self._rows(plans)
        times = np.array([max(timed) * _FAILURE_SLOWDOWN if each is None else each for each in latencies])
        # Only the order near the top matters, so fast kernels weigh more.
        weights = np.maximum(times.min() / times, 0.05)
        data = xgboost.DMatrix(rows, np.log(times / rows[:, 0]), weight=weights / weights.mean(), nthread=1)
        self._booster = xgboost.train({**_PARAMETERS, "seed": self._seed}, data, _ROUNDS)

    def predict(self, plans: Sequence[Plan]) -> list[float]:
        """Predicted times in microseconds."""
        rows = self._rows(plans)
        correction = 0.0 if self._booster is None else self._booster.inplace_predict(rows)
        return [float(time) for time in rows[:, 0] * np.exp(correction)]

    def _rows(self, plans: Sequence[Plan]) -> NDArray[np.float32]:
        return np.array([self._features(plan) for plan in plans], np.float32)
