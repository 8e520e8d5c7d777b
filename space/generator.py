"""Applies schedule rules to each stage of a workload, and collects the sketches."""

from collections.abc import Callable, Iterable, Sequence

from metasched.compute.workload import Workload
from metasched.errors import ArgumentError, unknown
from metasched.schedule.schedule import Schedule
from metasched.schedule.sketch import Sketch
from metasched.schedule.state import Stage
from metasched.space.classic import classic_tiling
from metasched.space.cpu import cpu_tiling
from metasched.space.fallback import fallback
from metasched.space.fusion import inline_elementwise
from metasched.space.hopper import hopper_tiling
from metasched.space.register_tiles import register_tiling
from metasched.target import Target, resolve_target

# A rule schedules one stage in its own copy of the schedule, and yields each variant with its name.
# It yields nothing if it does not apply.
Rule = Callable[[Schedule, Stage, Target], Iterable[tuple[str, Schedule]]]

RULE_SETS: dict[str, Sequence[Rule]] = {
    "default": (hopper_tiling, register_tiling, classic_tiling, cpu_tiling, fallback),
    "classic": (classic_tiling, cpu_tiling),
}
_MAX_SKETCHES = 32


def sketches(workload: Workload, target: str | Target = "auto", rules: str = "default") -> list[Sketch]:
    """The design space of a workload. A stage that no rule of the set takes gets the fallback."""
    if not isinstance(rules, str) or rules not in RULE_SETS:
        raise ArgumentError(unknown("rule set", rules, RULE_SETS))
    hardware, start = resolve_target(target), Schedule(workload)
    stages = [start.stage(position) for position in range(len(workload.stages))]
    inline_elementwise(start, stages)
    # Reductions go first, since they take the elementwise stages around them along.
    remaining = [stage for stage in stages if start.is_untouched(stage)]
    reductions = [stage for stage in remaining if start.definition(stage).reducer]
    variants: list[tuple[tuple[str, ...], Schedule]] = [((), start)]
    for stage in reductions + [stage for stage in reversed(remaining) if stage not in reductions]:
        grown = [_variants(names, schedule, stage, hardware, RULE_SETS[rules]) for names, schedule in variants]
        if sum(map(len, grown)) > _MAX_SKETCHES:  # too many combinations: each takes a different one
            grown = [[options[position % len(options)]] for position, options in enumerate(grown)]
        variants = [variant for options in grown for variant in options]
    return [Sketch(workload, schedule.trace, ", ".join(names)) for names, schedule in variants]


def _variants(
    names: tuple[str, ...], schedule: Schedule, stage: Stage, target: Target, rules: Sequence[Rule]
) -> list[tuple[tuple[str, ...], Schedule]]:
    if not schedule.is_untouched(stage):
        return [(names, schedule)]
    found = [variant for rule in rules for variant in rule(schedule.copy(), stage, target)]
    return [((*names, name), each) for name, each in found or fallback(schedule.copy(), stage, target)]
