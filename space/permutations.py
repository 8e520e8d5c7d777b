"""The space for a scatter that is a permutation: each term is stored by the kernel that finds its place."""

from collections.abc import Iterator

from metasched.hardware.target import Target
from metasched.ir.extent import ceil_div, is_fixed
from metasched.schedule.schedule import Schedule
from metasched.space.fusion import absorb_producers
from metasched.space.row_groups import Group, Member, is_joinable
from metasched.space.rows import interleave_rows
from metasched.space.scatters import in_parallel
from metasched.space.structure import covering, lane_counts, useful_sharers
from metasched.stages.state import Stage

_SHARERS, _BLOCK = (1, 2, 4, 8, 16, 32), 256
_UNROLL_LIMIT = 16  # more would only take registers
_FEWEST_TERMS, _MOST_KEPT = 4, 4  # for one thread


def permutations(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    finder = next((x for x in reversed(sch.producers(stage)) if _finds_places(sch, x)), None)
    scatters = [x for x in (sch.consumers(finder) if finder else [stage]) if sch.definition(x).scatter]
    stores = [store for each in scatters if sch.is_untouched(each) for store in sch.permute(each)]
    group = _gathered(sch, finder, stores) if finder and target.is_gpu else {}
    if group:
        _together(sch, group, target)
    for store in (x for x in stores if x not in group):
        in_parallel(sch, store, target, may_vectorize=False)
    yield "permutation", sch


def _finds_places(sch: Schedule, stage: Stage) -> bool:
    definition = sch.definition(stage)
    return sch.is_untouched(stage) and bool(definition.reducer) and not (definition.scan or definition.scatter)


def _gathered(sch: Schedule, finder: Stage, stores: list[Stage]) -> Group:
    """The reduction, the elementwise stages that give its terms, and those that take its results."""
    absorb_producers(sch, finder)
    rows = [axis.extent for axis in sch.definition(finder).spatial_axes if axis.extent > 1]

    def member(stage: Stage) -> Member:
        definition = sch.definition(stage)
        return Member(definition, [axis for axis in definition.axes if axis.extent > 1][: len(rows)])

    def is_elementwise(stage: Stage) -> bool:
        return stage in stores or (sch.is_untouched(stage) and not sch.definition(stage).reducer)

    group, pending = {finder: member(finder)}, [*sch.consumers(finder), *sch.producers(finder)]
    for stage in filter(is_elementwise, pending):
        new = member(stage)
        fits = [axis.extent for axis in new.rows] == rows and is_fixed(new.width)
        if fits and stage not in group and is_joinable(sch, group | {stage: new}):
            group[stage] = new
            pending += [] if stage in stores else sch.producers(stage)
    return group if rows and len(group) > 1 else {}


def _together(sch: Schedule, group: Group, target: Target) -> None:
    """Neighbouring threads take neighbouring rows, which read the same elements or nearly so."""
    first, *others = group.values()
    kept = max(each.width for each in others)
    enough = max(useful_sharers(first.definition, target), kept // _MOST_KEPT)
    most = max(kept, ceil_div(first.width, _FEWEST_TERMS))  # a term with stages of its own is work enough
    sharers = covering(_SHARERS, min(enough, most))[-2:]
    lanes = lane_counts([first.definition], first.width, target)[-1] if kept == 1 else 1
    threads, rows = sch.sample_categorical(sharers), sch.sample_categorical([_BLOCK // n for n in sharers[::-1]])
    sch.constrain([threads, rows], _BLOCK // 2, _BLOCK, "threads")
    interleave_rows(sch, group, rows, threads, lanes)
    sch.auto_unroll(sch.loops(next(iter(group)))[0], _UNROLL_LIMIT)
