"""Products that feed another, on a GPU's ordinary cores. Each thread keeps whole rows, so it reduces them alone."""

from collections.abc import Iterator
from contextlib import suppress

from metasched.errors import ScheduleError
from metasched.hardware.atoms import ATOMS, VECTOR_BYTES
from metasched.hardware.target import Target
from metasched.ir.dtype import FLOAT32
from metasched.ir.stmt import BLOCK, THREAD
from metasched.schedule.schedule import Schedule
from metasched.space.chains import WIDEST_TILE
from metasched.space.guests import Nesting
from metasched.space.nesting import cached_operand, nestings, plain_sides
from metasched.space.products import gather_width, tile_size
from metasched.stages.state import Stage
from metasched.stages.structure import check_structure

_THREADS, _ROWS, _WIDTHS = (32, 64, 128, 256), (1, 2, 4), (16, 32, 48, 64, 80, 96, 128)
_STEPS, _DEPTHS = (8, 16, 32), (1, 2)
_MOST_ACCUMULATORS, _LANES, _UNROLL_LIMIT = 128, VECTOR_BYTES // FLOAT32.itemsize, 512


def nested_register_tiling(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    mma, factors = ATOMS["mma"], sch.definition(stage).factors
    if not target.is_gpu or not factors or (target.capability in mma.capabilities and mma.multiplies(factors, FLOAT32)):
        return
    for prefix, variant, nesting in nestings(sch, stage, plain_sides, "local"):
        is_plain = nesting.is_fed_by_products and not (nesting.preludes or nesting.takes_one_step)
        if is_plain and all(guest.product.k.extent <= WIDEST_TILE for guest in nesting.feeders if guest.product):
            with suppress(ScheduleError):  # some stage reads another in a way that tiles do not allow
                _tile(variant, nesting)
                check_structure(variant.kernel(nesting.stage))
                yield f"{prefix}nested register tiles", variant


def _tile(sch: Schedule, nesting: Nesting) -> None:
    (batch, m, n, k), root = nesting.product, nesting.stage
    left = {x.matrix.stage: cached_operand(sch, x.matrix.stage, "shared", is_left=True) for x in nesting.feeders}
    right = {stage: cached_operand(sch, stage, "shared", is_left=False) for stage in (*left, root)}
    threads, rows = tile_size(sch, m, _THREADS), tile_size(sch, m, _ROWS)
    width = sch.sample_categorical([x for x in _WIDTHS if x >= n.extent][:1] or _WIDTHS[-2:])
    sch.constrain([rows, width], 1, _MOST_ACCUMULATORS, "accumulators")
    (m0, thread, own_rows), (n0, n1) = sch.split(m, [None, threads, rows]), sch.split(n, [None, width])
    once, steps, k1 = sch.split(k, [1, None, tile_size(sch, k, _STEPS)])
    sch.reorder([m0, *batch, n0, thread, once, steps, k1, own_rows, n1])
    sch.bind(blocks := sch.fuse([m0, *batch, n0]), BLOCK)
    sch.bind(thread, THREAD)
    for guest in nesting.feeders:
        (*_, own_once, own_steps), guest_rows, columns, along_sum = guest.placed(sch, steps)
        assert along_sum
        turns, lanes = sch.split(along_sum, [None, _LANES])
        sch.reorder([turns, columns, guest_rows, lanes])
        sch.compute_at(left[guest.matrix.stage], own_once)
        sch.pad_rows(left[guest.matrix.stage], _LANES)  # or all threads would read the same banks
        sch.compute_at(right[guest.matrix.stage], own_steps)
        guest.finish(sch, own_steps)
    sch.compute_at(right[root], steps)
    for cache in (*left.values(), *right.values()):
        sch.vector_width(cache, gather_width(sch.definition(cache)))
    for epilogue in nesting.chain.stages:
        sch.reverse_compute_at(epilogue, thread)
        sch.vector_width(epilogue, _LANES)
    sch.skip_masked(steps)
    sch.longest_first(blocks)
    sch.pipeline(steps, sch.sample_categorical(_DEPTHS))
    sch.auto_unroll(blocks, _UNROLL_LIMIT)
