"""Searches whose candidates are chosen in processes of the farm."""

import threading
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

import metasched as ms
from metasched.runners import Equipment, LocalFarm
from metasched.search.interfaces import Failure, FailureKind
from metasched.search.searcher import Opening, Order
from metasched.search.tuner import Tuner
from tests.simulation import CARD, EchoBuilder, SimulatedRunner, make_task, run, task_elsewhere
from tests.support import stored

WORKLOADS = [ms.workload("gemm", m=256, n=n, k=128) for n in (128, 192)]


class Watched(LocalFarm):
    """`loses(number of the order)` says whether a searcher dies with it."""

    def __init__(self, loses=lambda number: False):
        super().__init__(CARD, equipment=Equipment(SimulatedRunner, EchoBuilder))
        self.requests, self.loses = [], loses

    def search(self, machine, workload, request):
        self.requests.append(request)
        if not (isinstance(request, Order) and self.loses(sum(isinstance(x, Order) for x in self.requests))):
            return super().search(machine, workload, request)
        (lost := Future()).set_result(Failure(FailureKind.LOST))
        return lost


def test_the_same_candidates_are_measured_as_by_the_driver(db):
    run(tasks := list(map(task_elsewhere, WORKLOADS)), 30, db=db, farm=Watched())
    expected = [each.trace.to_json() for x in WORKLOADS for each in make_task(x).space.strategy.propose(30)]
    assert Counter(stored(db)) == Counter(expected)
    assert all(task.race and "space" not in vars(task) for task in tasks)


def test_a_lost_search_is_opened_again_and_hears_all_that_is_known(db):
    run(
        [task := task_elsewhere(WORKLOADS[0], strategy="evolution")],
        60,
        db=db,
        farm=(farm := Watched(lambda order: order == 2)),
    )
    again = [n for n, request in enumerate(farm.requests) if isinstance(request, Opening)][1]
    told = {text for request in farm.requests[:again] for text, _ in getattr(request, "times", ())}
    assert told and told <= dict(farm.requests[again + 1].times).keys()
    assert task.searches_elsewhere and task.progress.trials == len(set(stored(db))) == 60


def test_the_driver_takes_over_a_search_that_is_always_lost(db):
    run([task := task_elsewhere(WORKLOADS[0])], 10, db=db, farm=Watched(lambda _: True))
    assert not task.searches_elsewhere and stored(db, "failure") == [None] * 10


def test_losses_with_batches_between_them_leave_a_search_where_it_is():
    run([task := task_elsewhere(WORKLOADS[0])], 120, farm=(farm := Watched(lambda order: order % 2 == 0)))
    assert task.searches_elsewhere and sum(isinstance(x, Opening) for x in farm.requests) > 3


def test_the_driver_takes_over_a_search_that_fails_after_each_first_batch():
    """As one does whose XGBoost does not load. Only in the driver does the user see why."""

    class Failing(Watched):
        def search(self, machine, workload, request):
            has_chosen = isinstance(request, Order) and isinstance(self.requests[-1], Order)
            return super().search(machine, workload, request._replace(times=None) if has_chosen else request)

    run([task := task_elsewhere(WORKLOADS[0])], 120, farm=Failing())
    assert not task.searches_elsewhere and task.progress.trials == 120


def test_a_search_waits_for_a_machine_with_cores():
    def report():
        turns.append(None)

    class AtFirstWithoutCores(Watched):
        def machines(self):
            return [each._replace(build_slots=each.build_slots * (len(turns) > 8)) for each in super().machines()]

    turns = []
    run([task := task_elsewhere(WORKLOADS[0])], 10, farm=AtFirstWithoutCores(), report=report)
    assert task.searches_elsewhere and task.progress.trials == 10


def test_an_error_of_a_search_is_raised_as_it_is():
    task = task_elsewhere(WORKLOADS[0])
    task.make_space = ms.Workload
    with pytest.raises(TypeError, match="inputs"):
        run([task], 10, farm=Watched())


def test_other_first_batches_are_chosen_while_one_takes_long(monkeypatch):
    class Held(Watched):
        def search(self, machine, workload, request):
            if workload is WORKLOADS[0] and isinstance(request, Opening):
                return threads.submit(self.later, machine, workload, request)
            if isinstance(request, Order):
                ordered.set()
            return super().search(machine, workload, request)

        def later(self, *args):
            waits.append(ordered.wait(60))
            return super().search(*args).result()

    monkeypatch.setattr(Tuner, "_capacity", lambda _: (1, 16))
    ordered, waits, tasks = threading.Event(), [], list(map(task_elsewhere, WORKLOADS))
    with ThreadPoolExecutor(1) as threads:
        run(tasks, 40, farm=Held())
    assert waits == [True] and [task.progress.trials for task in tasks] == [40, 40]
