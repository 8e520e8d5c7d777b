"""Kernels that first copy a product's awkward operands into layouts that move in whole vectors."""

import math
from collections.abc import Iterator
from operator import attrgetter

from metasched.hardware.atoms import VECTOR_BYTES, WARP_ATOMS, WARPGROUP_ATOMS
from metasched.hardware.target import Target
from metasched.hardware.tma import TMA_MAX_RANK
from metasched.ir.expr import Access
from metasched.ir.stmt import BLOCK, THREAD
from metasched.schedule.schedule import Schedule
from metasched.space.fallback import one_by_one
from metasched.space.fusion import absorb_producers, cache_operands
from metasched.space.hopper import loads_by_tma, warpgroup_tiles
from metasched.space.products import MatrixProduct, as_matrix_product
from metasched.space.structure import merged
from metasched.space.transposes import transposing_tiles
from metasched.space.warp_tiles import warp_tiling
from metasched.stages.state import Stage

_MOST_REPACKED = 8  # times the workload's own bytes
_LINE_BYTES, _LONG_ROW_BYTES, _SHORTEST_RUN_BYTES, _THREADS = 128, 1024, 64, 256


def repacked_operands(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    """Each operand that TMA cannot load is written as a matrix with aligned rows."""
    if not (product := as_matrix_product(sch, stage, WARPGROUP_ATOMS, target)):
        return
    caches = cache_operands(trial := sch.copy(), stage, "shared", gather=lambda _: True)
    pairs = enumerate(zip(map(trial.definition, caches), trial.definition(stage).operands))
    awkward = {position: read for position, (copy, read) in pairs if not loads_by_tma(copy, read, product)}
    nbytes = sum(read.buffer.nbytes for read in awkward.values())
    if 0 < nbytes <= _MOST_REPACKED * sch.workload.nbytes and all(_is_matrix(x, product) for x in awkward.values()):
        for position in awkward:
            _as_aligned_matrix(sch, stage, position)
        yield from ((f"repacked {name}", each) for name, each in warpgroup_tiles(sch, stage, product, target))


def widened_channels(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    """An operand that is read through a window gets more channels, all zero, so that its pixels are whole vectors."""
    definition = sch.definition(stage)
    is_plain = len(definition.operands) == len(definition.factors) == 2  # so no operand is an index
    if not is_plain or not as_matrix_product(sch.copy(), stage, WARP_ATOMS, target):
        return
    loops = dict(zip(definition.axes, sch.loops(stage)))
    for position, (read, forms) in enumerate(zip(definition.operands, definition.operand_forms)):
        channel = next((axis for axis in definition.reduce_axes if axis is read.indices[-1]), None)
        if (
            not channel
            or not forms
            or all(len(form.terms) < 2 for form in forms)
            or channel.extent != read.buffer.shape[-1]
        ):
            continue
        lanes = VECTOR_BYTES // read.dtype.itemsize
        lanes //= 2 if channel.extent <= lanes // 2 else 1
        if channel.extent % lanes == 0:
            return
        absorb_producers(sch, image := sch.cache_read(stage, position, "global"))
        sch.align_rows(image, lanes)
        sch.extend_axis(loops[channel], lanes)
        copy_in_vectors(sch, image, lanes)
        as_matrix_product(sch, stage, WARP_ATOMS, target)  # merges the axes
        _as_aligned_matrix(sch, stage, 1 - position)
        product = as_matrix_product(sch, stage, WARPGROUP_ATOMS, target)
        variants = list(warpgroup_tiles(sch.copy(), stage, product, target)) if product else []
        yield from ((f"widened {name}", each) for name, each in (*variants, *warp_tiling(sch, stage, target)))
        return


def channels_last(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    """Operands in which the sum's longest axis is not the last, as in NCHW, are transposed for TMA."""
    if len(sch.definition(stage).reduce_axes) < 2 or not as_matrix_product(sch.copy(), stage, WARPGROUP_ATOMS, target):
        return
    absorb_producers(sch, stage)
    definition = sch.definition(stage)
    channel = max(definition.reduce_axes, key=attrgetter("extent"))
    dims = [[x is channel for x in read.indices] for read in definition.operands]
    is_long = channel.extent * definition.operands[0].dtype.itemsize % _SHORTEST_RUN_BYTES == 0
    if not is_long or list(map(sum, dims)) != [1, 1] or all(each[-1] for each in dims):
        return
    for position, (read, is_channel) in enumerate(zip(definition.operands, dims)):
        if math.prod(read.buffer.shape[is_channel.index(True) + 1 :]) > 1:
            _transposed(sch, stage, position, sorted(range(len(is_channel)), key=is_channel.__getitem__), target)
    loops = dict(zip(definition.axes, sch.loops(stage)))
    sch.merge_axes([loops[axis] for axis in sorted(definition.reduce_axes, key=lambda axis: axis is channel)])
    if product := as_matrix_product(sch, stage, WARPGROUP_ATOMS, target):
        variants = warpgroup_tiles(sch, stage, product, target)
        yield from ((f"channels-last {name}", each) for name, each in variants if name.endswith("stores"))


def _transposed(sch: Schedule, stage: Stage, position: int, order: list[int], target: Target) -> None:
    sch.transform_layout(moved := sch.cache_read(stage, position, "global", whole=True), order)
    sch.inline(moved, copy := sch.cache_read(stage, position, "global", whole=True))  # whose axes are in that order
    if not list(transposing_tiles(sch, copy, target)):
        one_by_one(sch, copy, target)


def _is_matrix(read: Access, product: MatrixProduct) -> bool:
    sides = [loop.digits[0].axis for loop in (product.m, product.n, product.k)]
    return read.indices[-1] in sides and len(read.indices) <= TMA_MAX_RANK


def _as_aligned_matrix(sch: Schedule, stage: Stage, position: int) -> None:
    absorb_producers(sch, packed := sch.cache_read(stage, position, "global", gather=True))
    buffer = sch.definition(packed).buffer
    is_long = buffer.shape[-1] * buffer.dtype.itemsize >= _LONG_ROW_BYTES
    sch.align_rows(packed, (_LINE_BYTES if is_long else VECTOR_BYTES) // buffer.dtype.itemsize)
    copy_in_vectors(sch, packed, VECTOR_BYTES // buffer.dtype.itemsize)


def copy_in_vectors(sch: Schedule, stage: Stage, lanes: int) -> None:
    """With no decisions, which would only multiply those of the product."""
    blocks, threads, lane = sch.split(merged(sch, sch.loops(stage)), [None, _THREADS, lanes])
    sch.bind(blocks, BLOCK)
    sch.bind(threads, THREAD)
    sch.vectorize(lane)
