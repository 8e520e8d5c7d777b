from itertools import islice

import numpy as np
import pytest
from scipy.stats import spearmanr

import metasched as ms
from metasched.cost_model import XGBoostModel
from metasched.cost_model.features import features
from metasched.search.sampler import Sampler
from tests.support import CPU, HOPPER


def plans(workload, target, count):
    return [each.plan for each in islice(Sampler(ms.sketches(workload, target), target, 0).fresh(set()), count)]


@pytest.mark.parametrize("target", [CPU, HOPPER], ids=lambda target: target.name)
def test_every_plan_has_the_same_number_of_finite_features(target):
    x, r = ms.placeholder(1), ms.reduce_axis(1)
    scalar = ms.compute((), lambda: ms.sum(x[r], r))
    workloads = [
        ms.workload("C2D:0", dtype="float16"),
        ms.Workload([x], [scalar, ms.compute(3, lambda i: i)]),
    ]
    rows = np.array([features(plan, target) for each in workloads for plan in plans(each, target, 100)])
    assert np.isfinite(rows).all() and (rows[:, 0] > 0).all()


def test_it_learns_what_the_estimate_misses_and_to_avoid_failures():
    sample = plans(ms.workload("GMM:2"), HOPPER, 400)
    times = [None if kernel.depth == 4 else 50.0 + abs(kernel.launch.threads - 200) for (kernel,) in sample]
    held_out = [(plan, time) for plan, time in zip(sample[300:], times[300:]) if time]
    model = XGBoostModel(HOPPER)

    def agreement():
        return spearmanr(model.predict([plan for plan, _ in held_out]), [time for _, time in held_out]).statistic

    before = agreement()
    model.update(sample[:300], times[:300])
    assert before < 0.5 and agreement() > 0.7
    assert all(times[300 + n] for n in np.argsort(model.predict(sample[300:]))[:20])
