"""The space in which each block of a product of few rows first makes its left operand, as from a norm."""

from collections.abc import Iterator

from metasched.hardware.target import Target
from metasched.ir.expr import Buffer, variables
from metasched.ir.extent import at_most
from metasched.plan.prologues import LEAST_GAIN
from metasched.schedule.schedule import Schedule
from metasched.space.pairs import paired_products
from metasched.space.rows import in_one_block, shared_rows
from metasched.space.streaming import streamed_in_one_step
from metasched.space.structure import Rule, is_streaming
from metasched.stages.state import Stage

MOST_REPEATED, _SHORT = 16384, 4096  # elements that every block works out
MOST_WEIGHT_BYTES = 40 * 2**20  # with more, a launch is a small part of a product's time


def with_prologue(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    definition = sch.definition(stage)
    if not (target.is_gpu and definition.reducer and is_streaming(definition)):
        return
    if not at_most(definition.points, MOST_REPEATED) or not (group := in_one_block(sch, stage, target)):
        return
    readers = sch.in_order({reader for member in group for reader in sch.consumers(member)}.difference(group))
    repeated = max(member.definition.points for member in group.values())
    if not (readers and at_most(repeated, MOST_REPEATED)) or any(map(sch.is_output, group)):
        return
    made = {buffer for member in group.values() for buffer in member.definition.buffers}
    if not all(_is_product(sch, each, made, LEAST_GAIN * repeated) for each in readers):
        return
    sch.prologue(sch.loops(stage)[0])
    for name, variant in _hosts(sch, readers, target):
        yield f"prologue, {name}", variant


def surely_pays(sch: Schedule, stage: Stage) -> bool:
    """For a short prologue and a brief product. A second launch costs more in a model than a search would see."""
    weights = (x for x in sch.workload.inputs if x not in sch.workload.updated.values())
    return at_most(sch.definition(stage).points, _SHORT) and sum(x.nbytes for x in weights) <= MOST_WEIGHT_BYTES


def _hosts(sch: Schedule, products: list[Stage], target: Target) -> list[tuple[str, Schedule]]:
    """Those that make one kernel of all. Ordinary cores take several times as long to unpack weights."""

    def variants(rule: Rule) -> list[tuple[str, Schedule]]:
        paired = list(paired_products(sch.copy(), products[0], target, [rule]))
        found = paired or rule(sch.copy(), products[0], target)
        return [(name, each) for name, each in found if not any(map(each.is_untouched, products))]

    is_packed = any(sch.definition(each).unpacks for each in sch.producers(products[0]))
    on_tensor_cores = variants(streamed_in_one_step)
    return on_tensor_cores if on_tensor_cores and is_packed else on_tensor_cores + variants(shared_rows)


def _is_product(sch: Schedule, stage: Stage, made: set[Buffer], least_terms: int) -> bool:
    """In a batch, as of attention's heads, a block would need only its own row of what is `made`."""
    definition = sch.definition(stage)
    left, right = (variables(*(x for x in definition.operands if (x.buffer in made) is side)) for side in (True, False))
    if any(axis.extent > 1 and axis in left and axis in right for axis in definition.spatial_axes):
        return False
    is_sum = sch.is_untouched(stage) and definition.reducer_name == "sum" and not definition.is_dynamic
    return is_sum and definition.points >= least_terms and is_streaming(definition)
