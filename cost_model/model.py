"""The learned cost model: a formula, the prior's trees over its error, and this search's trees over what is left."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from metasched.cost_model.features import kernel_features
from metasched.cost_model.prior import Forest, shipped
from metasched.cost_model.trainer import Trainer, shared_trainer
from metasched.cost_model.training import Kernels, Timings, taught_times
from metasched.hardware.target import Target
from metasched.plan.planner import KernelPlan, Plan

_FEWEST_SAMPLES, _ROUNDS = 8, 40
_PARAMETERS = {"max_depth": 4, "eta": 0.2, "min_child_weight": 0.5, "colsample_bynode": 0.15}


class XGBoostModel:
    """With `prior=False`, and on a CPU, it starts from the formula alone."""

    def __init__(self, target: Target, seed: int = 0, *, prior: bool | Forest = True) -> None:
        @lru_cache(maxsize=1 << 12)
        def row(kernel: KernelPlan) -> Any:
            return np.array(kernel_features(kernel, target), np.float32)

        self._row, self._seed = row, seed % 2**31
        self._prior = prior if isinstance(prior, Forest) else shipped() if prior and target.is_gpu else None
        self._trees: Forest | None = None
        self._trainer: Trainer | None = None  # kept, since its process ends with the last model that has it

    def prepare_to_learn(self, samples: int) -> bool:
        """Begins to load XGBoost, if so many times are enough to learn from. Gives whether `update` need not wait."""
        return samples < _FEWEST_SAMPLES or self._kept_trainer().is_ready()

    def update(self, plans: Sequence[Plan], latencies: Sequence[float | None]) -> None:
        if sum(latency is not None for latency in latencies) >= _FEWEST_SAMPLES:
            timings = Timings.of([(self.kernels(plans), taught_times(latencies))])
            self._trees = Forest(self._kept_trainer().boost(timings, {**_PARAMETERS, "seed": self._seed}, _ROUNDS))

    def predict(self, plans: Sequence[Plan]) -> list[float]:
        """Predicted times in microseconds."""
        kernels = self.kernels(plans)
        corrections = self._trees.predict(kernels.rows) if self._trees else 0.0
        return list(map(float, kernels.plan_times(corrections)))

    def kernels(self, plans: Sequence[Plan]) -> Kernels:
        """With the guesses that it makes before any measurement."""
        rows = np.array([self._row(kernel) for plan in plans for kernel in plan])
        guesses = rows[:, 0] * np.exp(self._prior.predict(rows) if self._prior else 0.0)
        return Kernels(rows, guesses, np.repeat(np.arange(len(plans)), list(map(len, plans))))

    def _kept_trainer(self) -> Trainer:
        self._trainer = shared_trainer()
        return self._trainer
