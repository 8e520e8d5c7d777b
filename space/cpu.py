"""The CPU space: SSRSRS tiling, with packed operands and a micro-kernel of vector registers."""

from collections.abc import Iterator
from contextlib import suppress

from metasched.compute.definition import Axis, Definition
from metasched.errors import ScheduleError
from metasched.hardware.target import Target
from metasched.ir.expr import variables
from metasched.ir.extent import at_most
from metasched.schedule.schedule import Schedule
from metasched.space.crossings import largest_first, size, steps_of
from metasched.space.fusion import absorb_producers, cache_operands, cache_result
from metasched.space.guests import Nesting
from metasched.space.nesting import cached_operand, nestings, plain_sides
from metasched.space.structure import by_kind, covering, has_reuse, streamed_operands
from metasched.stages.state import Loop, Stage
from metasched.stages.structure import check_structure

_ROWS, _VECTORS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14), (1, 2, 3, 4)
_LONGEST_TILE, _SHORTEST_STEP = 1024, 32
_SHORT_SIDE, _MOST_GROUPS, _LONGEST_STRIP, _STREAMS = 32, 8, 2048, (4, 8, 16)
_ROW_GROUPS, _COLUMN_GROUPS, _WIDEST_VECTOR, _CACHE_BYTES = (8, 16, 32, 64), (1, 2, 4, 8), 16, 2**20


def cpu_tiling(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    definition = sch.definition(stage)
    if target.is_gpu or not has_reuse(definition):
        return
    column, row = _register_axes(definition)
    lanes = _lanes(definition, column, target)
    result = cache_result(sch, stage, "local")
    # What runs along the vectors is packed, so that it is contiguous whatever its layout was.
    packed = [column in variables(read) for read in streamed_operands(definition)]
    caches = cache_operands(sch, stage, "local", gather=lambda read: column in variables(read), widen=True)
    spatial, reducing = by_kind(sch.loops(stage))
    loops = dict(zip(definition.spatial_axes, spatial))

    rows = sch.sample_categorical(covering(_ROWS, row.extent)) if row else 1
    vectors = sch.sample_categorical(covering(_VECTORS, -(-column.extent // lanes)))
    sch.constrain([rows, vectors], 1, target.vector_registers - 2, "accumulators")
    micro: list[Loop] = []
    if row:
        loops[row], *micro = sch.split(loops[row], [None, rows])
    loops[column], *vector = sch.split(loops[column], [None, vectors, lanes])

    outer, s2 = zip(*(_even_tiles(sch, loop, axis, shortest=1) for axis, loop in loops.items()))
    s0, s1 = zip(*(sch.split(loop, sch.sample_perfect_tile(loop, 2, shares=[4, 1])) for loop in outer))
    r0, r1 = zip(
        *(_even_tiles(sch, loop, axis, _SHORTEST_STEP) for axis, loop in zip(definition.reduce_axes, reducing))
    )
    sch.reorder([*s0, *s1, *r0, *s2, *r1, *micro, *vector])
    tasks = sch.fuse(s0)
    sch.parallel(tasks)
    for loop in (*micro, vector[0]):
        sch.unroll(loop)
    sch.vectorize(vector[1])
    sch.reverse_compute_at(result, s1[-1])
    sch.vector_width(result, lanes)
    for cache, packs in zip(caches, packed):
        sch.compute_at(cache, r0[-1])
        if packs:
            sch.pack(cache)
            sch.vector_width(cache, lanes)
    yield "packed tiles", sch


def streamed_cpu_tiling(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    """A product with one short side. The other operand is used too little to repay packing."""
    definition = sch.definition(stage)
    if (
        target.is_gpu
        or not definition.is_product
        or len(definition.reduce_axes) != 1
        or not all(definition.operand_forms)
    ):
        return
    read, (along,) = largest_first(definition)[0], definition.reduce_axes
    steps, axes = steps_of(definition, read), [axis for axis in definition.spatial_axes if axis.extent > 1]
    own, short = [x for x in axes if x in steps], [x for x in axes if x not in steps]
    long = min(own, key=steps.__getitem__, default=None)
    if not long or 1 not in (steps[long], steps.get(along)) or not at_most(size(short), _SHORT_SIDE) or short[1:]:
        return
    is_dot = steps.get(along) == 1
    if is_dot and any(each.get(along) != 1 for each in definition.operand_steps):
        return
    result = cache_result(sch, stage, "local")
    absorb_producers(sch, stage)
    loops = dict(zip(definition.axes, sch.loops(stage)))
    rows = sch.sample_categorical(covering(_ROWS[:8], size(short)))
    lanes = _lanes(definition, along if is_dot else long, target)
    vectors = sch.sample_categorical(covering((*_VECTORS, 8), -(-long.extent // (1 if is_dot else lanes))))
    sch.constrain([rows, vectors], 1, target.vector_registers - _VECTORS[-1] - 1, "accumulators")
    parts = list[Loop]()
    if short:  # rows beyond these groups, as a dynamic size may have, stream the long side again
        groups = sch.sample_categorical(covering(range(1, _MOST_GROUPS + 1), size(short)))
        loops[short[0]], *parts = sch.split(loops[short[0]], [None, groups, rows])
    m0, micro = parts[:1], parts[1:]
    if is_dot:  # lanes share the sum
        tasks, n0, n1 = sch.split(loops.pop(long), [target.cores, None, vectors])
        k0, lane = sch.split(loops.pop(along), [None, lanes])
        finish, inner = (m0 or [n0])[-1], [n0, *m0, k0]
    else:  # a few long rows of it at a time, which the hardware can prefetch
        count = target.cores * -(-long.extent // (_LONGEST_STRIP * target.cores))
        tasks, n0, n1, lane = sch.split(loops.pop(long), [count, None, vectors, lanes])
        k0, k1 = sch.split(loops.pop(along), [None, sch.sample_categorical(covering(_STREAMS, along.extent))])
        finish, inner = None, [k0, n0, *m0, k1]
    sch.reorder([*loops.values(), tasks, *inner, *micro, n1, lane])
    sch.parallel(tasks := sch.fuse([*loops.values(), tasks]))
    for loop in *micro, n1:
        sch.unroll(loop)
    sch.vectorize(lane)
    sch.reverse_compute_at(result, finish or tasks)
    yield "streamed dots" if is_dot else "streamed tiles", sch


def nested_cpu_tiling(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    """A product whose left operand other products make, a block at a time, so that it stays in the cache."""
    for prefix, variant, nesting in () if target.is_gpu else nestings(sch, stage, plain_sides, "local"):
        between = sum(variant.definition(guest.matrix.stage).buffer.nbytes for guest in nesting.feeders)
        if nesting.is_fed_by_products and not nesting.preludes and between > _CACHE_BYTES:
            with suppress(ScheduleError):  # some stage reads another in a way that tiles do not allow
                _tile_nested(variant, nesting, target)
                check_structure(variant.kernel(nesting.stage))
                yield f"{prefix}nested packed tiles", variant


def _tile_nested(sch: Schedule, nesting: Nesting, target: Target) -> None:
    (batch, m, n, k), root = nesting.product, nesting.stage

    def multiply(stage: Stage, around: Loop, own_rows: Loop, columns: Loop, along_sum: Loop) -> None:
        lanes = _lanes(sch.definition(stage), columns.digits[0].axis, target)
        (m1, m2), (n1, n2, n3) = sch.split(own_rows, [None, rows]), sch.split(columns, [None, vectors, lanes])
        sch.reorder([n1, m1, along_sum, m2, n2, n3])
        sch.unroll(m2)
        sch.unroll(n2)
        sch.vectorize(n3)
        sch.compute_at(right[stage], around)
        sch.pack(right[stage])
        sch.vector_width(right[stage], lanes)

    left = {
        guest.matrix.stage: cached_operand(sch, guest.matrix.stage, "local", is_left=True) for guest in nesting.feeders
    }
    right = {stage: cached_operand(sch, stage, "local", is_left=False) for stage in (*left, root)}
    rows, vectors = sch.sample_categorical(covering(_ROWS, m.extent)), sch.sample_categorical(_VECTORS)
    sch.constrain([rows, vectors], 1, target.vector_registers - 2, "accumulators")
    m0, m1, m2 = sch.split(m, [None, sch.sample_categorical(_ROW_GROUPS), rows])
    # A step is a whole number of the guests' micro-kernels.
    counts = [1, None] if nesting.takes_one_step else [None, sch.sample_categorical(_COLUMN_GROUPS)]
    steps, k1, k2, k3 = sch.split(k, [*counts, vectors, _WIDEST_VECTOR])
    sch.reorder([*batch, m0, steps, m1, m2, n, k1, k2, k3])
    sch.parallel(tasks := sch.fuse([*batch, m0]))
    for guest in nesting.feeders:
        (own_tasks, own_steps), own_rows, columns, along_sum = guest.placed(sch, steps)
        assert along_sum
        multiply(guest.matrix.stage, own_steps, own_rows, columns, along_sum)
        sch.compute_at(left[guest.matrix.stage], own_tasks)
        guest.finish(sch, own_steps)
        for reduction in (each for each in guest.epilogues if sch.definition(each).reducer):
            sch.vector_width(reduction, _WIDEST_VECTOR)
    multiply(root, steps, sch.fuse([m1, m2]), n, sch.fuse([k1, k2, k3]))
    for epilogue in nesting.chain.stages:
        sch.reverse_compute_at(epilogue, tasks)
    sch.skip_masked(steps)


def _lanes(definition: Definition, column: Axis, target: Target) -> int:
    widths = [n for n in (1, 2, 4, 8, 16) if n * definition.buffer.dtype.itemsize <= target.vector_bytes]
    return covering(widths, column.extent)[-1]


def _register_axes(definition: Definition) -> tuple[Axis, Axis | None]:
    """The axis that vectors run along, and another along which the vectors that are loaded stay the same."""
    axes = [axis for axis in definition.spatial_axes if axis.extent > 1] or list(definition.spatial_axes)
    loaded = [used for used in definition.operand_axes if axes[-1] in used]
    free = [axis for axis in axes[:-1] if not all(axis in used for used in loaded)] or axes[:-1]
    return axes[-1], free[-1] if free else None


def _even_tiles(sch: Schedule, loop: Loop, axis: Axis, shortest: int) -> list[Loop]:
    """Samples how many tiles there are, not their size, so that the last is nearly as full as the others."""
    counts = sorted({scale << shift for scale in (1, 3) for shift in range(axis.extent.bit_length())})
    fitting = [n for n in counts if n == 1 or n * shortest <= axis.extent]
    fitting = [n for n in fitting if axis.extent <= n * _LONGEST_TILE]
    return sch.split(loop, [sch.sample_categorical(fitting), None])
