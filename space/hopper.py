"""The Hopper space: persistent blocks in which a producer warpgroup feeds wgmma through a ring of tiles."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from metasched.compute.definition import Axis, Definition
from metasched.errors import Mismatch, ScheduleError
from metasched.hardware.atoms import VECTOR_BYTES, WARPGROUP_ATOMS, WGMMA, Atom
from metasched.hardware.resources import round_up
from metasched.hardware.target import MAX_REGISTERS, REGISTERS_PER_SM, Target
from metasched.hardware.tma import Box, Patches, tma_source
from metasched.ir.expr import Access, Expr, variables
from metasched.ir.extent import at_most, common_divisor, is_fixed
from metasched.ir.loads import loaded_indices
from metasched.ir.stmt import BLOCK, WARPGROUP
from metasched.schedule.algebra import block_scaled
from metasched.schedule.schedule import Schedule
from metasched.space.chains import WIDEST_TILE, Chain, Matrix, chains
from metasched.space.fusion import cache_operands
from metasched.space.products import (
    MatrixProduct,
    as_matrix_product,
    gather_width,
    group_sizes,
    join_sibling,
    outline_factors,
    sums_segments,
    tile_size,
)
from metasched.space.structure import Contraction
from metasched.stages.state import Loop, Stage

# Sides that are no power of two can fill the last wave of blocks better.
TILE_WIDTHS = (16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256)
_TEAM_SIZES, _TILES_PER_CONSUMER, _PRODUCTS_PER_STEP = (1, 2, 3), (1, 2, 3, 4), (2, 4, 8)
_DEPTHS, _PARTS, _NEIGHBOURS = (2, 3, 4, 5, 6, 7, 8, 10, 13), (1, 2, 4), 8
_DEPTHS_OF_LINES, _FEW_TILES = (2, 3, 4), 8
_CLUSTER_SIDES = (1, 2)  # larger clusters leave some of an H100's SMs idle
MAX_GROUP, _PRODUCT_BYTES = 16, 32  # one wgmma takes so many bytes of each row

Variants = Iterator[tuple[str, Schedule]]


def hopper_tiling(sch: Schedule, stage: Stage, target: Target) -> Variants:
    if is_scaled := bool(block_scaled(sch.definition(stage))):
        with suppress(ScheduleError):
            sch.scale_runs(stage)
    atoms = [atom for atom in WARPGROUP_ATOMS if atom.is_coarse or not is_scaled]
    whole = sch.copy()
    if not (product := as_matrix_product(sch, stage, atoms, target)):
        return
    joined = sch.copy()
    if epilogue := join_sibling(joined, stage, WARPGROUP_ATOMS, target):
        yield from ((f"joined {name}", x) for name, x in warpgroup_tiles(joined, stage, product, target, epilogue))
    yield from warpgroup_tiles(sch, stage, product, target)
    yield from _batched(whole, stage, atoms, target)


def _batched(sch: Schedule, stage: Stage, atoms: Sequence[Atom], target: Target) -> Variants:
    """Where rows come between the axes of the columns, as channels do in NCHW, TMA needs a matrix for each image."""
    outline_factors(sch, stage)
    roles, order = Contraction.of(sch.definition(stage)), sch.definition(stage).spatial_axes
    assert roles
    apart = [axis for axis in roles.n if axis.extent > 1 and order.index(axis) < order.index(roles.m[-1])]
    if apart and (product := as_matrix_product(sch, stage, atoms, target, apart)):
        variants = warpgroup_tiles(sch, stage, product, target)
        yield from ((f"batched {name}", each) for name, each in variants if name.endswith("TMA stores"))


class _Kind(NamedTuple):
    is_paired: bool  # blocks form clusters that share an operand, or two teams take a block's tiles in turn
    is_swapped: bool  # tiles have the instruction's 64 rows along the result's columns, and so nearly any height
    taps: Sequence[Loop]  # further loops of the sum. The last one slides down an operand's tile

    @property
    def name(self) -> str:
        return "swapped " * self.is_swapped + "paired " * self.is_paired + "wgmma"


def warpgroup_tiles(
    sch: Schedule,
    stage: Stage,
    product: MatrixProduct,
    target: Target,
    epilogue: Stage | None = None,
    taps: Sequence[Loop] = (),
) -> Variants:
    may_pair = sch.definition(stage).buffer.size > 2 * target.cores * product.atom.m * TILE_WIDTHS[0]
    for prefix, finished, chain in [("", sch, Chain([epilogue]))] if epilogue else chains(sch, stage, product):
        may_swap = not (prefix or product.atom.is_coarse)
        for is_swapped, is_paired in itertools.product((False, True)[: 1 + may_swap], (False, True)[: 1 + may_pair]):
            tiled = _tiled(finished.copy(), stage, chain, product, target, _Kind(is_paired, is_swapped, taps))
            yield from ((prefix + name, each) for name, each in tiled)


def _tiled(sch: Schedule, stage: Stage, chain: Chain, product: MatrixProduct, target: Target, kind: _Kind) -> Variants:
    oriented = product._replace(m=product.n, n=product.m) if kind.is_swapped else product
    (atom, batch, m, n, k), (is_paired, _, taps), tile = oriented, kind, partial(tile_size, sch)
    caches = cache_operands(sch, stage, "shared", gather=lambda read: not (taps and _slides(read)))
    reads = sch.definition(stage).operands
    if not atom.dtypes[0].is_half and any(read.indices[-1] is not k.digits[0].axis for read in reads):
        return  # wgmma transposes only halves
    if (skips := sums_segments(sch, stage, caches, k)) and is_paired:
        return  # threads gather such tiles for their own block, and teams need equal steps

    halves = 2 if chain.needs_whole_rows and n.extent > WIDEST_TILE else 1  # of a row, for two warpgroups
    heights = ((1,), (1,)) if halves > 1 else (_TEAM_SIZES, _TILES_PER_CONSUMER)
    team_size, height = (tile(m, counts, atom.m) for counts in heights)
    if chain.needs_whole_rows:
        # Only some widths can be staged or swizzled, so a row may be better off in a wider tile than it needs.
        width = sch.sample_categorical([x for x in TILE_WIDTHS if x * halves >= n.extent][:4])
    elif chain.piece:
        width = sch.sample_categorical([chain.piece])
    else:
        width = tile(n, _even_widths(n.extent, atom) if kind.is_swapped else TILE_WIDTHS)
    sch.constrain([height, width], 1, 2 * MAX_REGISTERS, "accumulators")
    across = _CLUSTER_SIDES[:1] if chain.needs_whole_rows else _CLUSTER_SIDES
    sides = (tile(m, _CLUSTER_SIDES, atom.m), tile(n, across, TILE_WIDTHS[0])) if is_paired else (1, 1)
    teams = sch.sample_categorical([1] if halves > 1 else [1, 2]) if is_paired else 1
    if is_paired:
        sch.constrain(sides, 1, _CLUSTER_SIDES[-1], "blocks in a cluster")
        if is_fixed(m.extent):  # or the second block of a cluster may have no rows
            sch.constrain([sides[0], team_size, height, atom.m], 1, max(2 * m.extent - 1, atom.m), "a cluster's rows")
        sch.constrain([*sides, teams], 2, 2 * _CLUSTER_SIDES[-1], "blocks and teams that work together")
    sch.constrain([teams, team_size, height, width], 1, REGISTERS_PER_SM // atom.m, "a block's accumulators")
    products = tile(k, _PRODUCTS_PER_STEP, atom.k)
    m0, below, consumers, m1, m2 = sch.split(m, [None, sides[0], team_size, height, atom.m])
    columns = cache(lambda: sch.split(n, [None, sides[1], *([halves] if halves > 1 else []), width]))
    grouped = m0 if is_fixed(m.extent) else columns()[0]
    grouping, depth = group_sizes(sch, grouped, MAX_GROUP), sch.sample_categorical(_DEPTHS)
    for rows in [team_size, height, atom.m], [width]:
        sch.constrain([depth, products, _PRODUCT_BYTES, *rows], 1, target.shared_bytes, "an operand's ring")
    groups, in_group = sch.split(grouped, grouping)
    n0, beside, *half, n1 = columns()
    steps, k1, k2 = sch.split(k, [None, products, atom.k])
    outer = [*batch, groups, n0 if grouped is m0 else m0, in_group, below, beside]
    if batch and any(looks_up(sch.definition(copy), read, batch[-1]) for copy, read in zip(caches, reads)):
        # Neighbours in the batch may look up the same matrix, so they too run together.
        outer[len(batch) - 1], neighbours = sch.split(batch[-1], [None, min(int(batch[-1].extent), _NEIGHBOURS)])
        outer.insert(-2, neighbours)
    along_sum = [*taps[:-1], steps, *taps[-1:]]
    sch.reorder([*outer, consumers, *half, *along_sum, *((m1, k1) if atom.is_coarse else (k1, m1)), m2, n1, k2])
    lines, steps = (sch.fuse(along_sum[:-1]), taps[-1]) if taps else (steps, steps)
    sch.bind(tiles := sch.fuse(outer), BLOCK)
    sch.bind(consumers := sch.fuse([consumers, *half]) if half else consumers, WARPGROUP)
    sch.unroll(k1)
    sch.unroll(m1)
    sch.tensorize([m2, n1, k2], atom.name)
    for epilogue in chain.stages:
        sch.reverse_compute_at(epilogue, consumers)

    for copy, read in zip(caches, reads):
        sch.compute_at(copy, lines if _slides(read) else steps)
        if loads_by_tma(sch.definition(copy), read, oriented):
            sch.copy_with(copy, "tma")
            if _is_read_once(sch.definition(copy), read, product):
                sch.stream(copy)
        else:
            sch.vector_width(copy, gather_width(sch.definition(copy)))
    sch.pipeline(steps, depth)
    sch.specialize(steps, teams)
    if taps:
        sch.pipeline(lines, sch.sample_categorical(_DEPTHS_OF_LINES))
        sch.specialize(lines, teams)
    if skips:
        sch.skip_masked(steps)
    if is_paired:
        sch.cluster(tiles, sides)
    # With two blocks on an SM, one's epilogue runs under the other's products.
    sch.persist(tiles, sch.sample_categorical([1, 2]))
    if not (kind.is_swapped or taps):
        yield kind.name, sch.copy()
    if stores := stage_stores(sch, Matrix.of(stage, product), chain, in_parts=any(kind)):
        yield f"{kind.name} with {stores}", sch


def _slides(read: Access) -> bool:
    return any(len(variables(index)) > 1 for index in read.indices)


def _even_widths(extent: int, atom: Atom) -> list[int]:
    """Beside the usual ones, those that cover the side in a few equal tiles."""
    fitting = (round_up(-(-int(extent) // count), atom.min_n) for count in range(1, _FEW_TILES + 1))
    return sorted(
        x for x in {*TILE_WIDTHS, *fitting} if x >= min(extent, TILE_WIDTHS[0]) and atom.covers(atom.m, x, atom.k)
    )


def _is_read_once(copy: Definition, read: Access, product: MatrixProduct) -> bool:
    """Whether rows pick its matrices, and those that pick one mostly fit in a single small tile."""
    has_few_rows = at_most(product.m.extent, product.atom.m // 2)
    return has_few_rows and bool(product.batch) and looks_up(copy, read, product.batch[-1])


def looks_up(copy: Definition, read: Access, loop: Loop) -> bool:
    """Whether the loop alone decides which part of its tensor a copy is of, through a load."""
    own = [axis for axis, index in zip(copy.axes, read.indices) if index is loop.digits[0].axis]
    return any(variables(index) == own for index in loaded_indices(copy.body))


def stage_stores(sch: Schedule, matrix: Matrix, chain: Chain, in_parts: bool) -> str | None:
    """Stores through shared memory take some of the ring's room, but write whole rows, and TMA's take no time."""
    least, engines = [(matrix.rows, WGMMA.m), (matrix.columns, TILE_WIDTHS[0])], dict[Stage, str]()
    for epilogue in chain.stages:
        if stored := sch.stored_tile(epilogue):
            by_tma = suits_tma(partial(Box.of_store, stored, sch.definition(matrix.stage)), least)
            engines |= {epilogue: "tma" if by_tma else "staged"} if by_tma or stored.dtype.itemsize > 1 else {}
    if not engines:
        return None
    parts = sch.sample_categorical(_PARTS) if in_parts else 1
    for epilogue, engine in engines.items():
        sch.copy_with(epilogue, engine, parts)
        if engine == "staged" and (lanes := _aligned_run(sch.stored_tile(epilogue), matrix.columns)) > 1:
            sch.vector_width(epilogue, lanes)
    return "TMA stores" if "tma" in engines.values() else "staged stores"


def _aligned_run(stored: Access | None, columns: Axis) -> int:
    """How many columns make a vector in memory."""
    assert stored
    dims = zip(stored.indices[::-1], stored.buffer.shape[::-1])
    last = itertools.takewhile(lambda dim: variables(dim[0]) == [columns], dims)
    return common_divisor(VECTOR_BYTES // stored.dtype.itemsize, math.prod(size for _, size in last))


def loads_by_tma(copy: Definition, read: Access, product: MatrixProduct) -> bool:
    atom, _, *loops = product
    least = atom.m, TILE_WIDTHS[0], atom.k * _PRODUCTS_PER_STEP[0]
    units: dict[Expr, int] = {loop.digits[0].axis: unit for loop, unit in zip(loops, least)}
    sides = [(axis, units[x]) for axis, index in zip(copy.axes, read.indices) for x in variables(index) if x in units]
    return suits_tma(partial(tma_source, copy), sides)


def suits_tma(analyse: Callable[[], Box | Patches], sides: Sequence[tuple[Axis, int]]) -> bool:
    """Whether TMA can move the smallest tiles, given the axis and the size of their rows and of their columns."""
    try:
        source = analyse()
    except Mismatch:
        return False
    (rows, _), (columns, panel) = sides
    fit = all(axis.extent % unit == 0 for axis, unit in sides if axis in source.unbounded)
    return fit and source.has_tiles(rows, columns, panel)
