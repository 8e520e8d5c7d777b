"""The prior, on the times that were recorded on an H100."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import xgboost

import metasched as ms
from benchmarks.chain_definitions import workload_of
from benchmarks.prior import recordings, train, winners
from metasched.cli.spec import read_workloads
from metasched.cost_model import XGBoostModel
from metasched.cost_model.prior import PRIOR, Forest, shipped
from metasched.cost_model.training import Kernels, Timings, boost
from metasched.cost_model.winners import WINNERS, shipped_winners
from metasched.search.sampler import Sampler
from tests.cost_model.test_model import plans
from tests.support import AMPERE, CPU, HOPPER, NESTED_FIRST, SCALE

pytestmark = pytest.mark.xdist_group("prior")


@pytest.fixture(scope="module")
def examples():
    return list(map(train.Example.of, recordings.read()[:: max(6 // SCALE, 1)]))


def test_the_shipped_winners_are_those_of_the_recordings_and_fit_todays_sketches(monkeypatch):
    def main_part(recording, name, values, find=winners.main_part):
        with monkeypatch.context() as patch:
            patch.setattr(ms, "sketches", partial(ms.sketches, rules=NESTED_FIRST if "nested" in name else "default"))
            return find(recording, name, values)

    monkeypatch.setattr(winners, "main_part", main_part)
    assert WINNERS.read_text() == winners.winners_text()
    sampler = Sampler(ms.sketches(ms.workload("gemm", m=2048, n=2048, k=1024, dtype="float16"), HOPPER), HOPPER, 0)
    served = {each.sketch.name for x in sampler.sketches for each in sampler.nearest(x, shipped_winners(x.name))}
    assert served >= {"wgmma with TMA stores", "paired wgmma with TMA stores", "mma tiles", "register tiles"}


def test_its_picks_on_workloads_left_out_of_training_are_near_the_best(examples):
    ours, formula = train.picks(examples, train.held_out(examples)), train.formula_picks(examples)
    assert ours.first >= 0.85 and ours.best_of_five >= 0.93
    assert ours.first > formula.first > train.random_picks(examples).first
    assert ours.best_of_five > formula.best_of_five


def test_the_shipped_trees_were_trained_on_these_features(examples):
    def error(corrections):
        ratios = (each.kernels.plan_times(corrections(each.kernels.rows)) / each.times for each in examples)
        return np.mean([np.abs(np.log(each)).mean() for each in ratios])

    assert error(shipped().predict) < 0.5 * error(lambda _: 0.0), "run python -m benchmarks.prior.train"


def test_numpy_walks_the_trees_as_xgboost_does(examples):
    rows = np.concatenate([each.kernels.rows[:20] for each in examples])
    # An older XGBoost does not read the file's base score, which is 0.
    expected = xgboost.Booster(model_file=PRIOR).inplace_predict(rows, base_margin=np.zeros(len(rows)))
    assert expected.std() > 0.1
    np.testing.assert_allclose(shipped().predict(rows), expected, atol=1e-5)


def test_no_recorded_workload_is_one_that_is_benchmarked():
    folder = Path(recordings.FOLDER).parent
    tables = [*folder.glob("suite/*.csv"), folder / "other_shapes.csv", folder / "attention.csv"]
    benchmarked = {each.workload.key for each in read_workloads(list(map(str, tables)))}
    benchmarked |= {workload_of(words).key for words in (folder / "unseen.txt").read_text().splitlines()}
    recorded = {workload_of(each.workload).key for each in recordings.read()}
    assert len(benchmarked) > 40 and len(recorded) >= 100 and recorded.isdisjoint(benchmarked)


def test_files_of_the_same_workload_are_read_as_one(tmp_path):
    small = min(recordings.read(), key=lambda each: len(each.trials))
    recordings.write([small], tmp_path / "a.jsonl.xz")
    recordings.write([small._replace(trials=small.trials[:3])], tmp_path / "b.jsonl.xz")
    (both,), expected = recordings.read(tmp_path), list(small.plans())
    assert list(both.plans()) == expected + expected[:3]


@pytest.mark.parametrize(("target", "has_prior"), [(AMPERE, True), (CPU, False)])
def test_every_gpu_starts_from_it_and_no_cpu(target, has_prior):
    sample = plans(ms.workload("GMM:2"), target, 20)
    assert (XGBoostModel(target).predict(sample) != XGBoostModel(target, prior=False).predict(sample)) == has_prior


def test_the_times_of_plans_teach_those_of_their_kernels():
    # Kernels of the second kind take twice their guess, but never run alone.
    kinds, owners = np.array([[0], [0], [1]] * 8, np.float32), np.repeat(np.arange(16), [1, 2] * 8)
    timings = Timings.of([(Kernels(kinds, np.full(24, 10.0), owners), np.array([10.0, 30.0] * 8))])
    corrections = Forest(boost(timings, {"eta": 0.3, "min_child_weight": 0}, 200)).predict(kinds[1:3])
    np.testing.assert_allclose(np.exp(corrections), [1, 2], rtol=0.02)
