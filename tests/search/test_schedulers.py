"""How a budget is shared among workloads, on a simulated device."""

import metasched as ms
from metasched.search.schedulers import by_gain, round_robin
from tests.simulation import Steady, make_task, run


def shares(scheduler, *options):
    """The trials that each task has got when 400 have been made."""

    def stop_at_400():
        if sum(task.progress.trials for task in tasks) >= 400:
            for task in tasks:
                task.progress.stopped_because = "enough"

    tasks = [make_task(ms.workload("gemm", m=512, n=512, k=64 << n), **each) for n, each in enumerate(options)]
    run(tasks, None, Steady, scheduler=scheduler, report=stop_at_400)
    return [task.progress.trials for task in tasks]


def test_the_budget_follows_count_times_the_gap_to_the_floor():
    usual, frequent, at_floor = shares(by_gain, {"floor_us": 50}, {"floor_us": 50, "count": 6}, {"floor_us": 99})
    assert frequent > 2 * usual > 2 * at_floor > 0


def test_round_robin_gives_each_the_same():
    usual, frequent, at_floor = shares(round_robin, {}, {"count": 6}, {"floor_us": 99})
    assert min(usual, frequent, at_floor) > 0.6 * max(usual, frequent, at_floor)
