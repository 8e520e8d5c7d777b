"""Boosts trees that give the logarithm of each kernel's time over a guess at it.

Only whole plans are timed, so the error of a plan is shared among its kernels by their predicted times.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from metasched.cost_model.booster import Floats, train

_LEAST_WEIGHT = 0.05
_COMMON_ERROR_FORGIVEN = 0.8
_FAILURE_SLOWDOWN = 4.0


class Kernels(NamedTuple):
    """Those of several plans."""

    rows: Floats  # their features
    guesses: Floats  # at their microseconds
    plans: NDArray[np.intp]  # the position of the plan that each belongs to

    def plan_times(self, corrections: Floats | float = 0.0) -> Floats:
        return np.asarray(np.bincount(self.plans, self.guesses * np.exp(corrections)), float)


class Timings(NamedTuple):
    """The measured plans of one or more workloads."""

    kernels: Kernels
    times: Floats
    weights: Floats
    workloads: NDArray[np.intp]  # the position of the one that each plan is for

    @staticmethod
    def of(measured: Sequence[tuple[Kernels, Floats]]) -> "Timings":
        counts = [len(times) for _, times in measured]
        moved = [x._replace(plans=x.plans + start) for (x, _), start in zip(measured, np.cumsum([0, *counts]))]
        # Only the order near the top matters, so fast plans weigh more.
        weights = np.concatenate([np.maximum(times.min() / times, _LEAST_WEIGHT) for _, times in measured])
        return Timings(
            Kernels(*map(np.concatenate, zip(*moved))),
            np.concatenate([times for _, times in measured]),
            weights / weights.mean(),
            np.repeat(np.arange(len(counts)), counts),
        )


def taught_times(latencies: Sequence[float | None]) -> Floats:
    """A failure is taught as slower than any success."""
    slowest = max(latency for latency in latencies if latency is not None)
    return np.array([slowest * _FAILURE_SLOWDOWN if latency is None else latency for latency in latencies])


# From predicted times, the slope and the curvature of a loss in their logarithms.
Objective = Callable[[Timings, Floats], tuple[Floats, Floats]]


def regression(timings: Timings, predicted: Floats) -> tuple[Floats, Floats]:
    """Squared errors. One that all plans of a workload share changes no choice, so it counts for little."""
    errors, weights, workloads = np.log(predicted / timings.times), timings.weights, timings.workloads
    common = np.bincount(workloads, errors * weights) / np.bincount(workloads, weights)
    return weights * (errors - _COMMON_ERROR_FORGIVEN * common[workloads]), weights


def boost(timings: Timings, parameters: Mapping[str, Any], rounds: int, objective: Objective = regression) -> bytes:
    """Trees in XGBoost's JSON format."""
    kernels = timings.kernels

    def of_kernels(corrections: Floats) -> tuple[Floats, Floats]:
        predicted = kernels.plan_times(corrections)
        shares = kernels.guesses * np.exp(corrections) / predicted[kernels.plans]
        slopes, curvatures = objective(timings, predicted)
        return slopes[kernels.plans] * shares, curvatures[kernels.plans] * shares

    # One thread, since in a search the other cores are building.
    common = {"base_score": 0, "max_bin": 64, "nthread": 1, "verbosity": 0}
    return train(kernels.rows, {**common, **parameters}, rounds, of_kernels)
