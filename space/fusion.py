"""Puts elementwise stages inside their neighbours, so that their results never reach memory."""

from collections.abc import Callable, Collection, Sequence

from metasched.compute.definition import COSTLY, follows_elementwise
from metasched.errors import ScheduleError
from metasched.ir.affine import affine
from metasched.ir.expr import Access, Buffer, Const, Expr, Op, accesses, as_int, depth, variables, walk
from metasched.schedule.schedule import Schedule
from metasched.space.crossings import crossing
from metasched.space.structure import is_streaming, streamed_operands
from metasched.stages.state import Stage

# Inlining copies expressions, and a chain of stages that each use a value twice would double at every link.
_MAX_NODES, _MAX_JOINED_NODES, _MAX_DEPTH = 400, 800, 100


def inline_elementwise(sch: Schedule, stages: Sequence[Stage]) -> None:
    """Inlines into elementwise consumers. A reduction's rule decides how to take in its own producers."""
    for stage in stages:
        for consumer in () if is_worth_keeping(sch, stage) else sch.consumers(stage):
            may_inline = not sch.definition(consumer).reducer and _is_worth_inlining(sch, stage, consumer)
            if may_inline and not (_is_gathered(sch, stage, consumer) or _is_statistic(sch, stage, consumer)):
                sch.inline(stage, consumer)


def join_maps(sch: Schedule) -> None:
    """Where nothing is reduced, outputs that read the same elements share a pass, as those of an optimizer do."""
    if any(sch.definition(stage).reducer for stage in sch.known_stages):
        return
    hosts: list[Stage] = []
    for stage in [x for x in sch.known_stages if sch.is_output(x) and not crossing(sch.definition(x))]:
        if not any(_joins(sch, host, stage) for host in hosts):
            hosts.append(stage)


def _joins(sch: Schedule, host: Stage, stage: Stage) -> bool:
    first, second = sch.definition(host), sch.definition(stage)
    common = second.reads.intersection([*first.reads, *first.buffers])
    if first.nodes + second.nodes > _MAX_JOINED_NODES or all(x.size != second.buffer.size for x in common):
        return False
    try:
        sch.join_stages(host, stage)
    except ScheduleError:
        return False
    return True


def _is_statistic(sch: Schedule, stage: Stage, consumer: Stage) -> bool:
    """Whether it is broadcast, and a reduction before it that has a kernel of its own can work it out once."""
    is_broadcast = sch.definition(stage).buffer.size < sch.definition(consumer).buffer.size
    return is_broadcast and any(sch.definition(each).outgrows_a_block for each in sch.producers(stage))


def _is_gathered(sch: Schedule, stage: Stage, consumer: Stage) -> bool:
    """Whether it can be a reduction's epilogue, and a consumer that looks its elements up, or a cache, cannot."""
    reads = (read for read in sch.definition(consumer).operands if read.buffer is sch.definition(stage).buffer)
    is_looked_up = any(accesses(index) for read in reads for index in read.indices)
    reductions = [x for x in sch.producers(stage) if sch.definition(x).reducer]
    if sch.definition(consumer).buffer in sch.workload.updated and any(is_read_twice(sch, x) for x in reductions):
        return True
    return is_looked_up and any(epilogue_of(sch, x) is stage for x in reductions)


def is_read_twice(sch: Schedule, stage: Stage) -> bool:
    """Whether it is a product of few rows, and its one reader, which is elementwise, needs it at several places."""
    definition, readers = sch.definition(stage), list(map(sch.definition, sch.consumers(stage)))
    if not (definition.reducer and definition.is_product and is_streaming(definition)) or len(readers) != 1:
        return False
    reads = [read for read in readers[0].operands if read.buffer is definition.buffer]
    return not readers[0].reducer and len(reads) > 1 and readers[0].buffer.size <= definition.buffer.size


def is_worth_keeping(sch: Schedule, stage: Stage) -> bool:
    """Whether both a reduction along rows and another stage read it, and it is costly or a product's epilogue."""
    definition, readers = sch.definition(stage), list(map(sch.definition, sch.consumers(stage)))
    is_costly = any(isinstance(node, Op) and node.name in COSTLY for node in walk(definition.body))
    is_epilogue = any(x.reducer and not is_streaming(x) for x in map(sch.definition, sch.producers(stage)))
    is_shared = len(readers) > 1 and any(each.reducer and is_streaming(each) for each in readers)
    return is_shared and (is_costly or is_epilogue)


def absorb_producers(sch: Schedule, stage: Stage, but: Collection[Stage] = ()) -> None:
    """Inlines the elementwise stages that `stage` reads, and those that they do."""
    while found := [p for p in sch.producers(stage) if p not in but and _is_worth_inlining(sch, p, stage)]:
        sch.inline(found[-1], stage)


def absorb_before(sch: Schedule, stage: Stage) -> None:
    """`absorb_producers`, for a stage whose turn comes early. The reductions before it keep their epilogues."""
    sources = (x for x in sch.known_stages if sch.definition(x).reducer and sch.is_untouched(x))
    products = [x for x in sources if not sch.definition(x).scatter]
    epilogues = (sch.consumers(x)[0] if is_read_twice(sch, x) else epilogue_of(sch, x) for x in products)
    absorb_producers(sch, stage, but=list(filter(None, epilogues)))


def split_divided_axes(sch: Schedule, stage: Stage, of: Collection[Buffer] | None = None) -> None:
    """Splits each spatial axis that a read divides by one of its factors, which leaves plainer reads.

    One that is looked up in a table of pages stays whole, so that a tile can take several of those.
    """
    if not sch.is_untouched(stage):
        return
    definition, divisors = sch.definition(stage), dict[Expr, int]()
    for node in (node for read in definition.operands if of is None or read.buffer in of for node in walk(read)):
        if isinstance(node, Op) and node.name in ("floordiv", "mod") and isinstance(by := node.args[1], Const):
            divisors |= {axis: as_int(by) for axis, scale in affine(node.args[0]).terms.items() if abs(scale) == 1}
    loads = (load for read in definition.operands for index in read.indices for load in accesses(index))
    paged = variables(*(index for load in loads for index in load.indices if isinstance(index, Op)))
    longer = (axis for axis in definition.spatial_axes if axis.extent > 1 and axis not in paged)
    fitting = {axis: n for axis in longer if (n := divisors.get(axis, 0)) > 0 and axis.extent % n == 0}
    for axis, loop in zip(definition.axes, sch.loops(stage) if fitting else ()):
        if axis in fitting:
            sch.split_axis(loop, fitting[axis])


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


def epilogue_of(sch: Schedule, stage: Stage) -> Stage | None:
    """The elementwise stage that can take a result straight from registers."""
    result, consumers = sch.definition(stage).buffer, sch.consumers(stage)
    has_epilogue = (
        len(consumers) == 1
        and not sch.is_output(stage)
        and sch.is_untouched(consumers[0])
        and follows_elementwise(sch.definition(consumers[0]), result)
    )
    return consumers[0] if has_epilogue else None


def cache_result(sch: Schedule, stage: Stage, scope: str) -> Stage:
    """Accumulates in `scope`. Gives the stage that stores the result: the epilogue, if there is one."""
    epilogue, write_back = epilogue_of(sch, stage), sch.cache_write(stage, scope)
    if not epilogue:
        return write_back
    sch.inline(write_back, epilogue)
    return epilogue


def _is_worth_inlining(sch: Schedule, stage: Stage, consumer: Stage) -> bool:
    source, sink = sch.definition(stage), sch.definition(consumer)
    if source.reducer or source.buffer.scope != "global" or sch.is_output(stage) or not sch.is_untouched(stage):
        return False
    if sch.is_start(stage) or source.buffers[1:]:
        return False
    reads = sum(isinstance(node, Access) and node.buffer is source.buffer for node in walk(sink.body))
    is_plain = all(index in source.axes for index in source.indices)
    return (
        is_plain
        and sink.nodes + reads * source.nodes <= _MAX_NODES
        and depth(sink.body) + depth(source.body) <= _MAX_DEPTH
    )
