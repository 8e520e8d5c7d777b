"""The space in which each block of a product of few rows first makes its left operand, as from a norm."""

from collections.abc import Iterator

from metasched.hardware.target import Target
from metasched.ir.extent import at_most
from metasched.schedule.schedule import Schedule
from metasched.space.pairs import paired_products
from metasched.space.rows import in_one_block, shared_rows
from metasched.space.structure import is_streaming
from metasched.space.warp_tiles import streamed_products
from metasched.stages.state import Stage

MOST_REPEATED = 16384  # elements that every block works out


def with_prologue(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    definition = sch.definition(stage)
    if not (target.is_gpu and definition.reducer and is_streaming(definition)):
        return
    if not at_most(definition.points, MOST_REPEATED) or not (group := in_one_block(sch, stage, target)):
        return
    readers = sch.in_order({reader for member in group for reader in sch.consumers(member)}.difference(group))
    if not readers or any(map(sch.is_output, group)) or not all(_is_product(sch, each) for each in readers):
        return
    sch.prologue(sch.loops(stage)[0])
    for rule in paired_products, streamed_products, shared_rows:
        for name, variant in rule(sch.copy(), readers[0], target):
            if "shared" not in name and not any(map(variant.is_untouched, readers)):
                yield f"prologue, {name}", variant


def _is_product(sch: Schedule, stage: Stage) -> bool:
    definition = sch.definition(stage)
    return sch.is_untouched(stage) and definition.reducer_name == "sum" and is_streaming(definition)
