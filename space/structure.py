"""What rules ask about a stage. They look at how it reads its operands, never at what it is called."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from metasched.compute.definition import Axis, Definition
from metasched.hardware.resources import round_up
from metasched.hardware.target import Target
from metasched.ir.expr import Access, accesses, variables
from metasched.ir.extent import at_most
from metasched.schedule.schedule import Schedule
from metasched.stages.state import Loop, Stage

LONGEST_RUN = 2**14  # terms for one thread or lane; a longer reduction is shared out
_MAX_OPERANDS, _MOST_BLENDED = 4, 16
MOST_STREAMING_READS, _LONG_COLUMN = 8, 2048
_BUSY_THREADS = 1024  # on each SM. Any more would wait for a second wave, and only add shuffles

# A rule schedules one stage in its own copy of the schedule, and yields each variant with its name.
# It yields nothing if it does not apply.
Rule = Callable[[Schedule, Stage, Target], Iterable[tuple[str, Schedule]]]


def has_reuse(definition: Definition) -> bool:
    """Whether tiling pays: the stage reduces, and several results read the same elements of some operand."""
    spatial = {axis for axis in definition.spatial_axes if axis.extent > 1}
    streamed = streamed_operands(definition)
    is_small = len(streamed) <= _MAX_OPERANDS and len(definition.buffers) == 1
    return is_small and any(not spatial <= set(variables(read)) for read in streamed) and not is_blend(definition)


def is_blend(definition: Definition) -> bool:
    """Whether it adds up a few elements that no other result reads, with whatever weights."""
    axes = {axis for axis in definition.axes if axis.extent > 1}
    is_short = at_most(math.prod(axis.extent for axis in definition.reduce_axes), _MOST_BLENDED)
    return is_short and any(axes <= set(read.indices) for read in definition.operands)


def is_streaming(definition: Definition) -> bool:
    """Whether memory bounds a reduction: some operand's elements each serve only a few results, as in a GEMV."""
    spatial, streamed = definition.spatial_axes, streamed_operands(definition)
    uses = (math.prod(axis.extent for axis in spatial if axis not in variables(read)) for read in streamed)
    return not has_reuse(definition) or min(uses) <= MOST_STREAMING_READS


def runs_along_memory(definition: Definition) -> bool:
    """Whether a reduce axis is what steps through the largest operand most finely."""
    if not definition.operands:
        return True
    steps = max(zip(definition.operands, definition.operand_steps), key=lambda pair: pair[0].buffer.nbytes)[1]
    moving = [axis for axis in definition.axes if axis.extent > 1 and steps.get(axis)]
    return not moving or min(moving, key=lambda axis: abs(steps[axis])).reduces


def is_long_column(definition: Definition) -> bool:
    """Threads that shared such a reduction as if it were a row would each read a sector of their own."""
    return math.prod(axis.extent for axis in definition.reduce_axes) >= _LONG_COLUMN and not runs_along_memory(
        definition
    )


def lane_counts(definitions: Iterable[Definition], extent: int, target: Target) -> list[int]:
    """The vector widths that divide `extent`, up to the widest in which some tensor of these stages can move."""
    itemsize = min(buffer.dtype.itemsize for each in definitions for buffer in (*each.reads, *each.buffers))
    widest = target.vector_bytes // itemsize if target.is_gpu else target.vector_bytes
    return [lanes for lanes in (1, 2, 4, 8, 16, 32, 64) if lanes <= widest and extent % lanes == 0]


def task_counts(rows: int, target: Target) -> list[int]:
    return covering(sorted({1, target.cores, 8 * target.cores}), rows)


def streamed_operands(definition: Definition) -> list[Access]:
    """The operands that change along the reduction, other than those that index another."""
    indexing = {inner for read in definition.operands for index in read.indices for inner in accesses(index)}
    reads = zip(definition.operands, definition.operand_axes)
    return [read for read, axes in reads if axes.intersection(definition.reduce_axes) and read not in indexing]


class Contraction(NamedTuple):
    """A product of two operands. An axis is batch, M, N or K by which of them use it."""

    batch: list[Axis]
    m: list[Axis]
    n: list[Axis]
    k: list[Axis]

    @staticmethod
    def of(definition: Definition) -> "Contraction | None":
        if len(definition.factors) != 2:
            return None
        left, right = (set(variables(factor)) for factor in definition.factors)
        spatial = definition.spatial_axes
        m, n = ([axis for axis in spatial if axis in one - other] for one, other in ((left, right), (right, left)))
        if not m or not n or not set(definition.reduce_axes) <= left & right:
            return None
        if spatial.index(m[-1]) > spatial.index(n[-1]):  # N is the side that runs along the result's rows
            m, n = n, m
        return Contraction([axis for axis in spatial if axis not in m + n], m, n, list(definition.reduce_axes))


def by_kind(loops: Iterable[Loop]) -> tuple[list[Loop], list[Loop]]:
    """The spatial loops, and the reduce loops."""
    listed = list(loops)
    return [loop for loop in listed if not loop.reduces], [loop for loop in listed if loop.reduces]


def merged(sch: Schedule, loops: Sequence[Loop]) -> Loop:
    return sch.merge_axes(loops) if len(loops) > 1 else loops[0]


def useful_sharers(definition: Definition, target: Target) -> int:
    """The threads for each of its results that fill the GPU once."""
    return max(_BUSY_THREADS * target.cores // definition.buffer.size, 1)


def covering(sizes: Sequence[int], extent: int) -> list[int]:
    """These ascending tile sizes, up to the first that covers `extent`."""
    return [size for smaller, size in zip([0, *sizes], sizes) if smaller < extent]


def paddings(extent: int, most_waste: float) -> list[int]:
    """Multiples to pad an axis to, each giving it a new extent with more factors of two."""
    by_extent = {round_up(extent, multiple): multiple for multiple in (128, 64, 32, 16, 8, 4, 2, 1)}
    return sorted(multiple for padded, multiple in by_extent.items() if padded <= extent * (1 + most_waste))


def tile_shares(loops: Sequence[Loop], typical: Sequence[float]) -> list[int]:
    """Shares for `sample_perfect_tile`, under which the loops' inner levels multiply to about `typical`.

    Uniform sampling gives each level the same share of a large problem, and nearly always breaks a limit.
    """
    bits = [math.log2(size) for size in typical]
    outermost = math.log2(math.prod(loop.extent for loop in loops)) - sum(bits)
    return [max(1, round(4 * each)) for each in (max(outermost, 1), *bits)]
