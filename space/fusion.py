"""Puts elementwise stages inside their neighbours, so that their results never reach memory."""

from collections.abc import Callable, Sequence

from metasched.ir.expr import Access, walk
from metasched.schedule.schedule import Schedule
from metasched.schedule.stages import follows_elementwise
from metasched.schedule.state import Stage
from metasched.space.structure import streamed_operands

# Inlining copies expressions, and a chain of stages that each use a value twice would double at every link.
_MAX_NODES = 400


def inline_elementwise(sch: Schedule, stages: Sequence[Stage]) -> None:
    """Inlines into elementwise consumers. A reduction's rule decides how to take in its own producers."""
    for stage in stages:
        for consumer in sch.consumers(stage):
            if not sch.definition(consumer).reducer and _is_worth_inlining(sch, stage, consumer):
                sch.inline(stage, consumer)


def absorb_producers(sch: Schedule, stage: Stage) -> None:
    """Inlines the elementwise stages that `stage` reads."""
    for producer in sch.producers(stage):
        if _is_worth_inlining(sch, producer, stage):
            sch.inline(producer, stage)


def cache_operands(
    sch: Schedule, stage: Stage, scope: str, gather: Callable[[Access], bool] = lambda _: False, widen: bool = False
) -> list[Stage]:
    """Caches the operands that a reduction streams. Each copy takes in its producers: padding, say."""
    caches = []
    for read in streamed_operands(sch.definition(stage)):
        operands = sch.definition(stage).operands  # caching a gather takes the read of its index along
        how = {name: True for name, wanted in (("gather", gather(read)), ("widen", widen)) if wanted}
        caches.append(sch.cache_read(stage, operands.index(read), scope, **how))
        absorb_producers(sch, caches[-1])
    absorb_producers(sch, stage)
    return caches


def cache_result(sch: Schedule, stage: Stage, scope: str) -> Stage:
    """Accumulates in `scope`. Gives the stage that stores the result: the epilogue, if there is one."""
    result, consumers = sch.definition(stage).buffer, sch.consumers(stage)
    has_epilogue = (
        len(consumers) == 1
        and not sch.is_output(stage)
        and sch.is_untouched(consumers[0])
        and follows_elementwise(sch.definition(consumers[0]), result)
    )
    write_back = sch.cache_write(stage, scope)
    if not has_epilogue:
        return write_back
    sch.inline(write_back, consumers[0])
    return consumers[0]


def _is_worth_inlining(sch: Schedule, stage: Stage, consumer: Stage) -> bool:
    source, sink = sch.definition(stage), sch.definition(consumer)
    if source.reducer or source.buffer.scope != "global" or sch.is_output(stage) or not sch.is_untouched(stage):
        return False
    reads = sum(isinstance(node, Access) and node.buffer is source.buffer for node in walk(sink.body))
    return sink.nodes + reads * source.nodes <= _MAX_NODES
