"""When a search ends, on a simulated device."""

import pytest

import metasched as ms
from metasched.cost_model import XGBoostModel
from metasched.request import Request
from metasched.search.budget import Budget
from tests.cost_model.test_model import plans
from tests.simulation import CARD, WORKLOAD, Lab, Steady, make_task, run


def test_only_a_search_with_no_budget_of_the_user_settles():
    assert Request().budget(3) == Budget(60, None, may_settle=True)
    assert not Request(seconds=5).budget().may_settle and not Request(trials=500).budget().may_settle


@pytest.mark.parametrize(
    ("floor_us", "may_settle", "reason", "trials"),
    [
        (99, True, "the best is at the hardware's floor", range(33, 160)),
        (50, True, "the best has stopped improving", range(161, 400)),
        (99, False, "the trials are spent", [400]),
    ],
)
def test_it_settles_at_the_floor_or_once_nothing_is_gained(floor_us, may_settle, reason, trials):
    run([task := make_task(floor_us=floor_us)], 400, Steady, may_settle=may_settle)
    assert task.progress.stopped_because == reason and task.progress.trials in trials and task.race


def test_it_goes_on_while_the_best_improves():
    lab = Lab(lambda number: 1000 * 0.95 ** (number // 100))
    run([task := make_task()], 400, lab, may_settle=True)
    assert task.progress.stopped_because == "the trials are spent"


def test_no_trials_build_and_check_the_predicted_best_alone():
    run([make_task(evolve=True)], 0, lab := Lab())
    (text,), model = lab.measured, XGBoostModel(CARD)
    ms.Trace.from_json(text).apply(schedule := ms.Schedule(WORKLOAD))
    assert model.predict([schedule.plan(CARD)])[0] < min(model.predict(plans(WORKLOAD, CARD, 200)))
