"""The Hopper space: persistent blocks in which a producer warpgroup feeds wgmma through a ring of tiles."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial

from metasched.compute.definition import Axis, Definition
from metasched.errors import Mismatch, ScheduleError
from metasched.hardware.atoms import WARPGROUP_ATOMS, WGMMA
from metasched.hardware.target import MAX_REGISTERS, REGISTERS_PER_SM, Target
from metasched.hardware.tma import Box, Patches, tma_source
from metasched.ir.expr import Access, Expr, variables
from metasched.ir.extent import at_most, is_fixed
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
    sums_segments,
    tile_size,
)
from metasched.stages.state import Loop, Stage

# Sides that are no power of two can fill the last wave of blocks better.
TILE_WIDTHS = (16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256)
_TEAM_SIZES, _TILES_PER_CONSUMER, _PRODUCTS_PER_STEP = (1, 2, 3), (1, 2, 3, 4), (2, 4, 8)
_DEPTHS, _PARTS, _NEIGHBOURS = (2, 3, 4, 5, 6, 8, 10), (1, 2, 4), 8
_CLUSTER_SIDES = (1, 2)  # larger clusters leave some of an H100's SMs idle
MAX_GROUP, _PRODUCT_BYTES = 16, 32  # one wgmma takes so many bytes of each row

Variants = Iterator[tuple[str, Schedule]]


def hopper_tiling(sch: Schedule, stage: Stage, target: Target) -> Variants:
    if is_scaled := bool(block_scaled(sch.definition(stage))):
        with suppress(ScheduleError):
            sch.scale_runs(stage)
    atoms = [atom for atom in WARPGROUP_ATOMS if atom.is_coarse or not is_scaled]
    if not (product := as_matrix_product(sch, stage, atoms, target)):
        return
    joined = sch.copy()
    if epilogue := join_sibling(joined, stage, WARPGROUP_ATOMS, target):
        yield from ((f"joined {name}", x) for name, x in warpgroup_tiles(joined, stage, product, target, epilogue))
    yield from warpgroup_tiles(sch, stage, product, target)


def warpgroup_tiles(
    sch: Schedule, stage: Stage, product: MatrixProduct, target: Target, epilogue: Stage | None = None
) -> Variants:
    """In a paired kernel, blocks form clusters that share an operand, or two teams take a block's tiles in turn."""
    may_pair = sch.definition(stage).buffer.size > 2 * target.cores * product.atom.m * TILE_WIDTHS[0]
    for prefix, finished, chain in [("", sch, Chain([epilogue]))] if epilogue else chains(sch, stage, product):
        for is_paired in (False, True) if may_pair else (False,):
            tiled = _tiled(finished.copy(), stage, chain, product, target, is_paired)
            yield from ((prefix + name, each) for name, each in tiled)


def _tiled(
    sch: Schedule, stage: Stage, chain: Chain, product: MatrixProduct, target: Target, is_paired: bool
) -> Variants:
    (atom, batch, m, n, k), tile = product, partial(tile_size, sch)
    caches = cache_operands(sch, stage, "shared", gather=lambda _: True)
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
    else:
        width = sch.sample_categorical([chain.piece]) if chain.piece else tile(n, TILE_WIDTHS)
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
    sch.reorder([*outer, consumers, *half, steps, *((m1, k1) if atom.is_coarse else (k1, m1)), m2, n1, k2])
    sch.bind(tiles := sch.fuse(outer), BLOCK)
    sch.bind(consumers := sch.fuse([consumers, *half]) if half else consumers, WARPGROUP)
    sch.unroll(k1)
    sch.unroll(m1)
    sch.tensorize([m2, n1, k2], atom.name)
    for epilogue in chain.stages:
        sch.reverse_compute_at(epilogue, consumers)

    for copy, read in zip(caches, reads):
        sch.compute_at(copy, steps)
        if loads_by_tma(sch.definition(copy), read, product):
            sch.copy_with(copy, "tma")
            if _is_read_once(sch.definition(copy), read, product):
                sch.stream(copy)
        else:
            sch.vector_width(copy, gather_width(sch.definition(copy)))
    sch.pipeline(steps, depth)
    sch.specialize(steps, teams)
    if skips:
        sch.skip_masked(steps)
    if is_paired:
        sch.cluster(tiles, sides)
    # With two blocks on an SM, one's epilogue runs under the other's products.
    sch.persist(tiles, sch.sample_categorical([1, 2]))
    name = "paired wgmma" if is_paired else "wgmma"
    yield name, sch.copy()
    if stores := stage_stores(sch, Matrix.of(stage, product), chain, in_parts=is_paired):
        yield f"{name} with {stores}", sch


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
    return "TMA stores" if "tma" in engines.values() else "staged stores"


def loads_by_tma(copy: Definition, read: Access, product: MatrixProduct) -> bool:
    atom, _, *loops = product
    least = atom.m, TILE_WIDTHS[0], atom.k * _PRODUCTS_PER_STEP[0]
    units: dict[Expr, int] = {loop.digits[0].axis: unit for loop, unit in zip(loops, least)}
    sides = [(axis, units[index]) for axis, index in zip(copy.axes, read.indices) if index in units]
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
