"""Turns schedules that users write into design spaces."""

from collections.abc import Callable, Iterator, Sequence

from metasched.compute.workload import Workload
from metasched.errors import ArgumentError, ScheduleError
from metasched.hardware.target import Target
from metasched.schedule.schedule import Schedule
from metasched.schedule.sketch import Sketch
from metasched.schedule.trace import Trace
from metasched.space.fallback import complete

Source = Callable[[Schedule], Schedule | None] | Schedule | Sketch
Space = Source | Sequence[Source]

# A function may fail on some decisions, or take other steps for them, so it is run under several seeds.
_RUNS, _MAX_SKETCHES = 64, 16


def sketches_of(space: Space, workload: Workload, target: Target) -> list[Sketch]:
    """Stages that a schedule leaves alone get the fallback."""
    sources = list(space) if isinstance(space, list | tuple) else [space]
    if not sources:
        raise ArgumentError("the space is empty; give a function of a Schedule, a Schedule or a Sketch")
    return list({each.trace: each for source in sources for each in _sketches(source, workload, target)}.values())


def _sketches(source: object, workload: Workload, target: Target) -> Iterator[Sketch]:
    if isinstance(source, Schedule | Sketch) and source.workload.key != workload.key:
        raise ArgumentError(f"the space belongs to {source.workload}, not to {workload}")
    if isinstance(source, Sketch):
        yield source
        return
    if not isinstance(source, Schedule) and not callable(source):
        raise ArgumentError(f"a space is a function of a Schedule, a Schedule or a Sketch, not {source!r:.80}")
    traces: dict[Trace, None] = {}
    for schedule in [source.copy()] if isinstance(source, Schedule) else _runs(source, workload):
        traces[complete(schedule, target).trace.undecided()] = None
    for trace in list(traces)[:_MAX_SKETCHES]:
        yield Sketch(workload, trace, getattr(source, "__name__", "by hand"))


def _runs(function: Callable[[Schedule], object], workload: Workload) -> list[Schedule]:
    schedules, errors = [], []
    for seed in range(_RUNS):
        schedule = Schedule(workload, seed)
        try:
            made = function(schedule)
        except ScheduleError as error:
            errors.append(error)
        else:
            schedules.append(made.copy() if isinstance(made, Schedule) else schedule)
        if not schedule.decisions:  # then every run is the same
            break
    if not schedules:
        raise errors[0]
    return schedules
