"""Applies schedule rules to each stage of a workload, and collects the sketches."""

import heapq
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from metasched.compute.workload import Workload
from metasched.errors import ArgumentError, ScheduleError, unknown
from metasched.hardware.target import Target, resolve_target
from metasched.schedule.schedule import Schedule
from metasched.schedule.sketch import Part, Sketch
from metasched.schedule.trace import Instruction
from metasched.space.classic import classic_tiling
from metasched.space.cpu import cpu_tiling, nested_cpu_tiling, streamed_cpu_tiling
from metasched.space.fallback import complete, fallback, sparse_variants
from metasched.space.fusion import inline_elementwise, join_maps, split_divided_axes
from metasched.space.halos import shared_halos
from metasched.space.hopper import hopper_tiling
from metasched.space.nested_registers import nested_register_tiling
from metasched.space.nested_tiles import nested_products
from metasched.space.pairs import paired_products
from metasched.space.products import outline_lookups
from metasched.space.prologues import surely_pays, with_prologue
from metasched.space.recomputation import recomputations
from metasched.space.register_tiles import register_tiling
from metasched.space.repacking import channels_last, repacked_operands, widened_channels
from metasched.space.rows import shared_rows
from metasched.space.sorted_rows import row_orders
from metasched.space.split_nesting import split_nested_products
from metasched.space.split_reduction import split_reduction
from metasched.space.streaming import streamed_products
from metasched.space.structure import Rule
from metasched.space.transposes import transposed_or_plain
from metasched.space.vendor import cublas, cutlass
from metasched.space.warp_tiles import warp_tiling
from metasched.stages.state import Stage
from metasched.vendor import CUBLAS, CUTLASS

Rules = str | Rule | Sequence[str | Rule]

RULE_SETS: dict[str, Sequence[Rule]] = {
    "default": (
        *(nested_products, split_nested_products, nested_register_tiling),
        *(paired_products, hopper_tiling, warp_tiling, streamed_products),
        *(shared_halos, repacked_operands, widened_channels, channels_last),
        *(register_tiling, classic_tiling, nested_cpu_tiling, cpu_tiling, streamed_cpu_tiling),
        *(shared_rows, with_prologue, split_reduction, transposed_or_plain),
    ),
    "classic": (classic_tiling, cpu_tiling),
    CUTLASS: (cutlass,),
    CUBLAS: (cublas,),
}
_MAX_SKETCHES, _LEAST_PER_ORDER, _WASTEFUL, _MOST_WASTEFUL = 32, 8, 4, 4


class _Variant(NamedTuple):
    """A rule takes a stage with all that it fuses, so the variants differ in their groupings too.

    Of too many combinations, those stay that are not mixed, and then those of the rules that are listed first.
    """

    schedule: Schedule
    parts: tuple[Part, ...] = ()
    is_mixed: bool = False  # some later kernel has neither its first variant, nor that of an earlier one
    rank: int = 0
    seeds: tuple[Stage, ...] = ()  # from which the parts grew

    @property
    def placed_parts(self) -> list[Part]:
        members = [{tree.root.stage for tree in kernel.members} for kernel in self.schedule.kernels()]
        places = (next((n for n, own in enumerate(members) if seed in own), None) for seed in self.seeds)
        return [part._replace(kernel=place) for part, place in zip(self.parts, places)]

    @property
    def names(self) -> list[str]:
        return [part.name for part in self.parts]

    @property
    def stored_bytes(self) -> int:
        return sum(buffer.nbytes for kernel in self.schedule.kernels() for buffer in kernel.results)

    def extended(self, stage: Stage, target: Target, rules: Sequence[Rule]) -> list["_Variant"]:
        if not self.schedule.is_untouched(stage):
            return [self]
        options = _options(self.schedule, stage, target, rules)
        earlier = [name.removeprefix("joined ") for name in self.names]
        usual = next((name for name, _ in options if name in (*self.names, *earlier)), options[0][0])
        decided, variants = len(self.schedule.decisions), []
        for rank, (name, each) in enumerate(options):
            parts = *self.parts, Part(name, range(decided, len(each.decisions)))
            is_mixed = self.is_mixed or (bool(self.parts) and name != usual)
            variants.append(_Variant(each, parts, is_mixed, self.rank + rank, (*self.seeds, stage)))
        return variants


def sketches(workload: Workload, target: str | Target = "auto", rules: Rules = "default") -> list[Sketch]:
    """The design space of a workload. `rules` names a set, or lists sets and rules of your own.

    A stage that no rule takes gets the fallback.
    """
    chosen, hardware, start = _listed(rules), resolve_target(target), Schedule(workload)
    inline_elementwise(start, start.stages())
    join_maps(start)
    orders = [
        (repeats, *order) for repeats, each in recomputations(start, hardware) for order in row_orders(each, hardware)
    ]
    most = max(_MAX_SKETCHES // len(orders), _LEAST_PER_ORDER)
    found = (
        Sketch(
            workload,
            each.schedule.trace,
            ", ".join(filter(None, (repeats, order, *each.names))),
            hardware,
            each.placed_parts,
        )
        for repeats, order, ordered in orders
        for each in _frugal(_variants(ordered, hardware, chosen, most, must_fuse=bool(repeats)))
    )
    # A prologue may suit no block of its reader, and may have been the only kind of sketch.
    usable = [sketch for sketch in found if not _has_prologue(sketch.trace.instructions) or _has_sample(sketch)]
    others = [rule for rule in chosen if rule is not with_prologue]
    return usable if usable or others == chosen else sketches(workload, hardware, others)


def _has_sample(sketch: Sketch) -> bool:
    try:
        sketch.sample(0)
    except ScheduleError:
        return False
    return True


def _variants(start: Schedule, target: Target, rules: Sequence[Rule], most: int, must_fuse: bool) -> list[_Variant]:
    """What was computed again so as not to be stored `must_fuse`, if any rule can do that."""
    # Reductions go first, since they take the elementwise stages around them along.
    remaining = [stage for stage in start.known_stages if start.is_untouched(stage)]
    reductions = [stage for stage in remaining if start.definition(stage).reducer]
    sparse = [stage for stage in reductions if start.definition(stage).scan or start.definition(stage).scatter]
    reductions = [stage for stage in reductions if stage not in sparse]
    for stage in reductions:
        split_divided_axes(start, stage)
        outline_lookups(start, stage)
    variants = [_Variant(start)]
    for stage in dict.fromkeys([*sparse, *reductions, *reversed(remaining)]):
        variants = [longer for variant in variants for longer in variant.extended(stage, target, rules)]
        if must_fuse:
            sizes = [variant.stored_bytes for variant in variants]
            variants = [x for x, size in zip(variants, sizes) if size <= min(sizes) + start.workload.nbytes // 2]
        kept = heapq.nsmallest(most, variants, key=lambda variant: (variant.is_mixed, variant.rank))
        variants = [variant for variant in variants if variant in kept]
    return [variant._replace(schedule=complete(variant.schedule, target)) for variant in variants]


def _frugal(variants: list[_Variant]) -> list[_Variant]:
    """Where some fuse away an intermediate that is far larger than all arguments, only a few stay that store it."""

    def is_wasteful(variant: _Variant) -> bool:
        return variant.stored_bytes > _WASTEFUL * variant.schedule.workload.nbytes

    wasteful = list(filter(is_wasteful, variants)) if len(variants) > _MOST_WASTEFUL else []
    dropped = wasteful[_MOST_WASTEFUL:] if len(wasteful) < len(variants) else []
    return [variant for variant in variants if variant not in dropped]


def library_sketches(workload: Workload, target: Target, library: str) -> list[Sketch]:
    """Those in which the library takes every stage that it can. Any other stage gets its first generated variant."""

    def rule(schedule: Schedule, stage: Stage, target: Target) -> list[tuple[str, Schedule]]:
        offered = _applied(RULE_SETS[library][0], schedule.copy(), stage, target)
        return offered or _options(schedule, stage, target, RULE_SETS["default"])[:1]

    return [sketch for sketch in sketches(workload, target, rule) if sketch.trace.origin == library]


def _listed(rules: Rules) -> list[Rule]:
    found: list[Rule] = []
    for rule in rules if isinstance(rules, list | tuple) else [rules]:
        if not callable(rule) and not (isinstance(rule, str) and rule in RULE_SETS):
            raise ArgumentError(unknown("rule set", rule, RULE_SETS))
        found += [rule] if callable(rule) else RULE_SETS[str(rule)]
    return list(dict.fromkeys(found))


def _options(schedule: Schedule, stage: Stage, target: Target, rules: Sequence[Rule]) -> list[tuple[str, Schedule]]:
    if sparse := list(sparse_variants(schedule.copy(), stage, target)):
        return sparse
    found = [variant for rule in rules for variant in _applied(rule, schedule.copy(), stage, target)]
    if surely_pays(schedule, stage):
        done = len(schedule.trace.instructions)
        found = [(name, each) for name, each in found if _has_prologue(each.trace.instructions[done:])] or found
    return [each for each in found if _has_order(each[1])] or list(fallback(schedule.copy(), stage, target))


def _has_prologue(instructions: Sequence[Instruction]) -> bool:
    return any(each.primitive == "prologue" for each in instructions)


def _has_order(schedule: Schedule) -> bool:
    """A kernel that fuses two stages but not one between them would wait for itself, perhaps through other kernels."""
    try:
        schedule.kernels()
    except ScheduleError:
        return False
    return True


def _applied(rule: Rule, schedule: Schedule, stage: Stage, target: Target) -> list[tuple[str, Schedule]]:
    made: Any = rule(schedule, stage, target)
    variants = list(made) if isinstance(made, Iterable) else [made]
    for variant in variants:
        if not (isinstance(variant, tuple) and list(map(type, variant)) == [str, Schedule]):
            name = getattr(rule, "__name__", rule)
            raise ArgumentError(f"the rule {name} must yield (name, Schedule) pairs, not {variant!r:.80}")
    return variants
