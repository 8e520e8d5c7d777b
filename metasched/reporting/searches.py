"""What a database says about each search, in the terms that the page shows."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from metasched.api.stored import definition
from metasched.compute.workload import Workload
from metasched.cost_model import XGBoostModel
from metasched.database import Database, Summary, Winner
from metasched.database.store import DAMAGE, StoredTrial
from metasched.errors import DatabaseError, Error
from metasched.hardware.target import Target, target_named
from metasched.schedule.schedule import Schedule
from metasched.vendor import GENERATED

T = TypeVar("T")

_PAUSE_SECONDS = 5.0  # a longer gap between two trials is not counted: the search had ended, or was with others
_MOST_POINTS = 200


class Point(NamedTuple):
    seconds: float  # of tuning
    latency_us: float
    origin: str


class Search(NamedTuple):
    summary: Summary
    workload: Workload | None  # None if the database lacks its definition
    target: Target | None
    winners: list[Winner]  # of each origin, the fastest first
    seconds: float
    improvements: list[Point]
    sample: list[Point]
    failures: dict[str, Counter[str]]  # the messages of each kind
    predictions: list[tuple[float, float]]  # what the model expected before any measurement, and what was measured


def searches_in(database: Database, wanted: Sequence[Workload]) -> list[Search]:
    given, summaries = {each.key: each for each in wanted}, database.summaries()
    for key in given.keys() - {each.key for each in summaries}:
        raise DatabaseError(f"{database.path} has nothing of {given[key]}; tune it first")
    if not summaries:
        raise DatabaseError(f"{database.path} is empty; tune first")
    if given:
        places = {key: place for place, key in enumerate(given)}
        summaries = sorted((each for each in summaries if each.key in given), key=lambda each: places[each.key])
    return [_search(database, x, given.get(x.key) or definition(database, x.key, str(x.workload))) for x in summaries]


def _search(database: Database, summary: Summary, workload: Workload | None) -> Search:
    trials, target = database.trials(summary), target_named(str(summary.device))
    points, failures, seconds = list[Point](), defaultdict[str, Counter[str]](Counter), 0.0
    for before, trial in zip(trials[:1] + trials, trials):
        seconds += gap if (gap := trial.time - before.time) < _PAUSE_SECONDS else 0
        if trial.failure:
            failures[trial.failure][trial.detail] += 1
        elif trial.latency_us:
            points.append(Point(seconds, trial.latency_us, trial.origin))
    improvements = points[:1]
    for point in points:
        improvements += [point] * (point.latency_us < improvements[-1].latency_us)
    generated = _spread([trial for trial in trials if trial.latency_us and trial.origin == GENERATED])
    predictions = _predictions(database, generated, workload, target) if workload and target else []
    sample = _spread(points) + [point for point in points if point.origin != GENERATED][:_MOST_POINTS]
    winners = list(database.winners_of(summary))
    return Search(summary, workload, target, winners, seconds, improvements, sample, failures, predictions)


def _spread(items: list[T]) -> list[T]:
    return items[:: math.ceil(len(items) / _MOST_POINTS) or 1]


def _predictions(
    database: Database, trials: list[StoredTrial], workload: Workload, target: Target
) -> list[tuple[float, float]]:
    plans, times = [], []
    for trial in trials:
        with suppress(Error, *DAMAGE):  # the rules that made it may have been others
            database.trace_of(trial).apply(schedule := Schedule(workload))
            plans.append(schedule.plan(target))
            times.append(trial.latency_us or 0.0)
    return list(zip(XGBoostModel(target).predict(plans), times)) if plans else []
