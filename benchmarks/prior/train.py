"""Trains the shipped prior from the recordings in this folder.

python -m benchmarks.prior.train            # writes cost_model/prior.json
python -m benchmarks.prior.train --check    # only compares the ways to pick, on workloads left out of training
"""

import argparse
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from benchmarks.prior.recordings import read
from metasched.cost_model import XGBoostModel
from metasched.cost_model.prior import PRIOR, Forest
from metasched.cost_model.training import Kernels, Timings, boost, regression, taught_times

# Each split sees few features, so that no pick rests on the quirk of one.
PARAMETERS = {"max_depth": 8, "eta": 0.1, "min_child_weight": 4, "colsample_bynode": 0.08, "gamma": 0.01}
ROUNDS, FOLDS, FIRST = 200, 5, 5
RIVALS, TEMPERATURE = 4, 0.1  # of the ranking objective


class Example(NamedTuple):
    """The candidates of one workload."""

    kernels: Kernels
    times: np.ndarray
    spills: np.ndarray

    @staticmethod
    def of(recording, plans=None):
        kernels = XGBoostModel(recording.target, prior=False).kernels(plans or list(recording.plans()))
        times = taught_times([trial.latency_us for trial in recording.trials])
        return Example(kernels, times, np.array([trial.spilled_bytes > 0 for trial in recording.trials]))


class Picks(NamedTuple):
    """Means over workloads. A speed is a share of the best that was recorded."""

    first: float
    best_of_five: float
    spilling: float  # the share of the five


def ranking():
    """A logistic loss on pairs: each plan against a few others of its workload, drawn afresh in each round."""
    rng = np.random.default_rng(0)

    def objective(timings, predicted):
        counts, everyone = np.bincount(timings.workloads), np.tile(np.arange(len(predicted)), RIVALS)
        workloads = timings.workloads[everyone]
        rivals = np.cumsum(counts)[workloads] - 1 - rng.integers(counts[workloads])
        guessed, true = (expit(np.log(x[everyone] / x[rivals]) / TEMPERATURE) for x in (predicted, timings.times))
        weights = np.maximum(timings.weights[everyone], timings.weights[rivals]) / (2 * RIVALS)
        slopes = weights * 4 * TEMPERATURE * (guessed - true)
        curvatures = weights * np.maximum(4 * guessed * (1 - guessed), 0.05)
        both = np.concatenate([everyone, rivals])
        return np.bincount(both, np.concatenate([slopes, -slopes])), np.bincount(both, np.tile(curvatures, 2))

    return objective


def trained(examples, objective=regression):
    timings = Timings.of([(each.kernels, each.times) for each in examples])
    return boost(timings, PARAMETERS, ROUNDS, objective)


def predicted_from(taught, examples, objective):
    prior = Forest(trained(taught, objective))
    return [x.kernels.plan_times(prior.predict(x.kernels.rows)) for x in examples]


def held_out(examples, objective=regression):
    """Each workload's times, as predicted by a prior that has not seen it."""
    times = [None] * len(examples)
    for fold in range(FOLDS):
        taught = [each for n, each in enumerate(examples) if n % FOLDS != fold]
        times[fold::FOLDS] = predicted_from(taught, examples[fold::FOLDS], objective)
    return times


def picks(examples, predictions):
    def of(example, predicted):
        chosen = np.argsort(predicted, kind="stable")[:FIRST]
        speeds = example.times.min() / example.times[chosen]
        return speeds[0], speeds.max(), example.spills[chosen].mean()

    return Picks(*np.mean(list(map(of, examples, predictions)), axis=0))


def random_picks(examples, draws=100):
    rng = np.random.default_rng(0)
    return picks(examples * draws, [rng.random(len(each.times)) for each in examples * draws])


def formula_picks(examples):
    return picks(examples, [each.kernels.plan_times() for each in examples])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--hold-out", type=Path, help="with --check: a list of workloads, in place of the folds")
    options, recordings = parser.parse_args(), read()
    if options.hold_out and not options.check:
        parser.error("--hold-out needs --check")
    examples = list(map(Example.of, recordings))
    print(f"{sum(len(each.times) for each in examples):,} candidates of {len(examples)} workloads")
    if not options.check:
        PRIOR.write_bytes(trained(examples))
        return
    predicted = partial(held_out, examples)
    if options.hold_out:
        listed = options.hold_out.read_text().splitlines()
        taught = [x for each, x in zip(recordings, examples) if each.workload not in listed]
        examples = [x for each, x in zip(recordings, examples) if each.workload in listed]
        if not (taught and examples):
            parser.error(f"{options.hold_out} must list some of the recorded workloads, but not all")
        predicted = partial(predicted_from, taught, examples)
    for name, (first, best, spilling) in {
        "random": random_picks(examples),
        "the formula": formula_picks(examples),
        "a prior by ranking": picks(examples, predicted(ranking())),
        "a prior by regression": picks(examples, predicted(regression)),
    }.items():
        print(f"{name:22} first {first:.3f}, best of five {best:.3f}, {spilling:.1%} of them spill")


if __name__ == "__main__":
    main()
