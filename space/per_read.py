"""A product of few rows whose reader needs it at two places, as RoPE does, may be computed once for each."""

from collections.abc import Iterator
from contextlib import suppress

from metasched.errors import ScheduleError
from metasched.hardware.target import Target
from metasched.schedule.schedule import Schedule
from metasched.space.structure import is_streaming
from metasched.stages.state import Stage


def is_read_twice(sch: Schedule, stage: Stage) -> bool:
    definition, readers = sch.definition(stage), list(map(sch.definition, sch.consumers(stage)))
    if not (definition.reducer and definition.is_product and is_streaming(definition)) or len(readers) != 1:
        return False
    reads = [read for read in readers[0].operands if read.buffer is definition.buffer]
    return not readers[0].reducer and len(reads) > 1 and readers[0].buffer.size <= definition.buffer.size


def per_read(sch: Schedule, target: Target) -> Iterator[tuple[str, Schedule]]:
    """The schedules from which the other rules start. With two products for one, the reader is their epilogue."""
    variant = sch.copy()
    for stage in sch.known_stages if target.is_gpu else ():
        with suppress(ScheduleError):
            if is_read_twice(sch, stage) and len((trial := variant.copy()).compute_per_read(stage)) == 2:
                variant = trial
    if variant.trace != sch.trace:
        yield "per read", variant
    yield "", sch
