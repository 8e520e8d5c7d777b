"""First candidates that builders choose, on a simulated device."""

from unittest.mock import Mock

import pytest

import metasched as ms
from metasched.api.request import Request
from metasched.search.interfaces import Failure, FailureKind, Pick
from tests.simulation import Lab, make_task, run
from tests.support import stored, valid_sample


def any_candidate(workload, target):
    return valid_sample(ms.sketches(workload, target)[0], target).trace


def tasks(count=3, choose=any_candidate):
    return [make_task(ms.workload("gemm", m=64 * (n + 1), n=64, k=64), pick=Pick(choose)) for n in range(count)]


@pytest.mark.parametrize(("trials", "seconds"), [(0, None), (None, 1e-9)], ids=["no trials", "no time"])
def test_a_pick_costs_one_check_and_no_race_and_nothing_in_the_driver(db, trials, seconds):
    lab, picking = Lab(race_fault=Mock()), tasks()
    for task in picking:
        task.make_space = Mock()
    run(picking, trials, lab, db, seconds)
    assert len(lab.measured) == len(stored(db)) == 3 and all(task.finalists for task in picking)
    assert not lab.race_fault.called and not any(task.make_space.called for task in picking)


@pytest.mark.parametrize(("trials", "seconds"), [(0, None), (None, 1e-9)], ids=["no trials", "no time"])
def test_every_resumed_winner_is_checked(db, trials, seconds):
    run(tasks(8), 0, db=db)
    run(resumed := tasks(8), trials, lab := Lab(), db, seconds)
    assert all(task.race for task in resumed) and not lab.measured


def test_a_search_goes_on_from_its_pick_and_ends_with_a_race(db):
    (task,) = tasks(1)
    task.space.strategy.observe = observe = Mock(wraps=task.space.strategy.observe)
    run([task], 6, lab := Lab(), db)
    assert observe.call_args_list[0].args[0].trace == any_candidate(task.workload, task.target)
    assert len(set(lab.measured)) == len(stored(db)) == 6 and task.race


def test_a_pick_that_fails_or_finds_nothing_gives_way_to_the_search(db):
    (crashing,), (empty,) = tasks(1), tasks(1, choose=lambda *_: None)
    run([crashing], 0, Lab(lambda number: Failure(FailureKind.CRASH) if number == 1 else None), db)
    run([empty], 0)
    assert crashing.finalists and empty.finalists and stored(db, "failure") == ["crash", None]


@pytest.mark.parametrize(
    "own", [{"rules": "classic"}, {"strategy": "random"}, {"mutators": [Mock()]}, {"origins": ["cublas"]}]
)
def test_a_search_with_other_parts_chooses_for_itself(own):
    assert Request().make_pick() and Request(**own).make_pick() is None
