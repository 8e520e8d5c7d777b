"""Task schedulers: each ranks a workload's claim on the next batch. The highest gets it."""

from collections.abc import Callable

from metasched.search.task import Task

Scheduler = Callable[[Task], float]
_LEAST_GAIN = 0.03  # of the best time: a floor is only an estimate
_FIRST_TRIALS = 8


def by_gain(task: Task) -> float:
    """The time that a trial may save: what lies above the floor, times the count, times the odds of finding some."""
    best = task.progress.best_us or 0
    attainable = max(best - task.floor_us, _LEAST_GAIN * best)
    return task.count * attainable / (_FIRST_TRIALS + _given(task) + 2 * task.standings.stale)


def round_robin(task: Task) -> float:
    return -(task.progress.trials + task.under_way)


def _given(task: Task) -> int:
    return task.progress.earlier_trials + task.progress.trials + task.under_way


SCHEDULERS: dict[str, Scheduler] = {"gain": by_gain, "round_robin": round_robin}
