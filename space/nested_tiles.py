"""The space for a product with guests in its loops. Each warp or warpgroup keeps the same rows through all of them."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial

from metasched.errors import ScheduleError
from metasched.hardware.atoms import ATOMS, WGMMA, Atom
from metasched.hardware.target import MAX_REGISTERS, Target
from metasched.hardware.tma import tma_source
from metasched.ir.expr import Access, Expr, Var
from metasched.ir.extent import at_most, is_fixed
from metasched.ir.stmt import BLOCK, THREAD_ROW, WARPGROUP
from metasched.schedule.schedule import Schedule
from metasched.space.chains import WIDEST_TILE, Matrix
from metasched.space.fusion import absorb_producers
from metasched.space.guests import Guest, Nesting
from metasched.space.hopper import MAX_GROUP, TILE_WIDTHS, stage_stores, suits_tma
from metasched.space.nesting import nestings
from metasched.space.products import (
    Sides,
    as_matrix_product,
    gather_width,
    group_sizes,
    left_operand,
    left_operands,
    tile_size,
)
from metasched.space.structure import by_kind
from metasched.stages.state import Choice, Loop, Stage
from metasched.stages.structure import check_structure

_WARPGROUPS, _WARPS, _HEIGHTS, _WIDE_TILES = (1, 2, 3), (1, 2, 4, 8), (1, 2), (128, 160, 192, 256)
_PRODUCTS_PER_STEP, _COLUMNS_PER_PASS = (2, 4, 6, 8, 12), (64, 128)
_FED_PRODUCTS = (2, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 16)  # such a step is a guest's width, which registers limit
_SHARED_PRODUCTS = (2, 3, 4, 5, 6, 7, 8)  # of several guests, which hold their sums at the same time
_LARGEST_GROUP, _PANEL = 256, 64  # a wider tile than its rows need may have wider panels
_DEPTHS, _DEPTHS_FOR_ONE_STEP = (2, 3, 4, 6), (1, 2)


def nested_products(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    for atom, name in (WGMMA, "nested wgmma"), (ATOMS["mma"], "nested mma tiles"):
        if not (target.is_gpu and target.capability in atom.capabilities):
            continue
        for prefix, variant, nesting in nestings(sch, stage, partial(_sides, atom, target), "fragment"):
            try:
                _Tiler(variant, nesting, atom, target).tile()
                check_structure(variant.kernel(nesting.stage))
            except ScheduleError:  # some stage reads another in a way that tiles do not allow
                continue
            yield prefix + name, variant.copy()
            matrix = Matrix.of(nesting.stage, nesting.product)
            if atom.is_warpgroup and (stores := stage_stores(variant, matrix, nesting.chain, in_parts=True)):
                yield f"{prefix}{name} with {stores}", variant


def _sides(atom: Atom, target: Target, sch: Schedule, stage: Stage, apart: Collection[Var]) -> Sides | None:
    product = as_matrix_product(sch, stage, [atom], target, apart)
    return Sides(*product[1:]) if product else None


class _Tiler:
    def __init__(self, sch: Schedule, nesting: Nesting, atom: Atom, target: Target) -> None:
        self.sch, self.nesting, self.target, self.atom = sch, nesting, target, atom
        guests = [x for guest in nesting.preludes + nesting.feeders for x in (guest, *guest.riders)]
        products = [nesting.product, *(guest.product for guest in guests if guest.product)]
        self.sides: set[Expr] = {loop.digits[0].axis for each in products for loop in (each.m, each.n, each.k)}
        self.sides |= {axis for guest in guests for axis in (guest.matrix.rows, guest.matrix.columns)}
        self.rings: dict[Loop, Sequence[int]] = {}  # the depths that each may have
        # Stages are reshaped before the first decision, since a sketch does that part only once.
        is_fed = nesting.feeders or any(guest.riders for guest in nesting.preludes)
        self.caches = {nesting.stage: self.cached(nesting.stage, with_left=not is_fed)}
        self.has_one_ring = False  # for the root's tiles and those of its feeders, since they share some
        for guest in nesting.preludes + nesting.feeders:
            if guest in nesting.feeders:
                self.has_one_ring |= self.borrows_tile(guest.matrix.stage)
            self.caches[guest.matrix.stage] = left, *_ = self.cached(guest.matrix.stage, with_left=True)
            for stage in (rider.matrix.stage for rider in guest.riders):
                self.caches[stage] = self.cached(stage, with_left=False)
                sch.share_read(stage, sch.definition(stage).operands.index(left_operand(sch.definition(stage))), left)

    def cached(self, stage: Stage, with_left: bool) -> list[Stage]:
        """The left operand's copy comes first."""
        sch, definition = self.sch, self.sch.definition(stage)
        lefts = list(map(definition.operands.index, left_operands(definition))) if definition.reducer else [0]
        others = [n for n, x in enumerate(definition.operands) if n not in lefts and x.buffer.scope == "global"]
        caches = [sch.cache_read(stage, n, "shared", gather=True) for n in (lefts + others if with_left else others)]
        for cache in caches:
            absorb_producers(sch, cache)
        return caches

    def is_short(self, feeder: Guest) -> bool:
        """Whether it is a product whose left operand can stay in shared memory for all steps."""
        return bool(feeder.product and at_most(feeder.product.k.extent, WIDEST_TILE))

    def borrows_tile(self, feeder: Stage) -> bool:
        """Its right operand may be one of the root's, as the queries are in the gradient of the keys."""
        definition, nesting = self.sch.definition(feeder), self.nesting
        if len(nesting.feeders) < 2 or not all(map(self.is_short, nesting.feeders)) or nesting.takes_one_step:
            return False
        if (width := nesting.product.n.extent) not in TILE_WIDTHS or width % self.atom.k:
            return False  # the two would pad it differently
        right = 1 - definition.operands.index(left_operand(definition))
        for cache in self.caches[nesting.stage]:
            with suppress(ScheduleError):
                self.sch.share_read(feeder, right, cache)
                return True
        return False

    def tile(self) -> None:
        sch, atom, nesting = self.sch, self.atom, self.nesting
        (batch, rounds), (_, m, n, k) = by_kind(nesting.product.batch), nesting.product
        groups = tile_size(sch, m, _WARPGROUPS if atom.is_warpgroup else _WARPS, atom.m)
        height, width = tile_size(sch, m, _HEIGHTS, atom.m), self.width()
        sums = [count] if (count := len(sch.definition(nesting.stage).buffers)) > 1 else []
        sch.constrain([height, width, *sums], 1, 2 * MAX_REGISTERS, "accumulators")
        fed = _SHARED_PRODUCTS if self.has_one_ring else _FED_PRODUCTS
        counts = fed if nesting.is_fed_by_products else _PRODUCTS_PER_STEP
        products = self.products(k, nesting.takes_one_step, counts)
        if nesting.is_fed_by_products and atom.is_warpgroup:  # these only spare the search draws that cannot fit
            for columns in [width, *sums], [products, atom.k * len(nesting.feeders)]:
                sch.constrain([height, *columns], 1, WIDEST_TILE, "a thread's accumulators")
                sch.constrain([groups, height, *columns], 1, 3 * WIDEST_TILE, "a block's accumulators")
        # Blocks of a cluster take other rows, and share the right operands.
        rows = math.prod(loop.extent for loop in (*batch, m)) * -(-n.extent // WIDEST_TILE)
        may_pair = atom.is_warpgroup and m.extent > 2 * atom.m and rows > 2 * atom.m * self.target.cores
        cluster = sch.sample_categorical([1, 2]) if may_pair else 1
        m0, below, own_group, m1, m2 = sch.split(m, [None, cluster, groups, height, atom.m])
        outer, in_group = sch.split(m0, group_sizes(sch, m0, MAX_GROUP if n.extent > WIDEST_TILE else 1))
        (n0, n1), (once, steps, k1, k2) = sch.split(n, [None, width]), sch.split(k, [1, None, products, atom.k])
        batch, sorted_together = self.grouped(batch) if nesting.is_masked and batch else (batch, [])
        blocks = [*batch, outer, n0, in_group, *sorted_together, below]
        sch.reorder([*blocks, own_group, once, *rounds, steps, k1, m1, m2, n1, k2])
        sch.bind(tiles := sch.fuse(blocks), BLOCK)
        sch.bind(own_group, WARPGROUP if atom.is_warpgroup else THREAD_ROW)
        self.tensorize(k1, m1, m2, n1, k2)
        for guest in nesting.preludes:
            self.prelude(guest, own_group)
        for guest in nesting.feeders:
            self.feeder(guest, once, steps)
        self.fill(self.caches[nesting.stage], steps, steps, nesting.takes_one_step)
        for epilogue in nesting.chain.stages:
            sch.reverse_compute_at(epilogue, own_group)
        if nesting.feeders:
            sch.skip_masked(steps)
        if nesting.is_masked:
            sch.longest_first(tiles)
        for loop, depths in self.rings.items():
            sch.pipeline(loop, depth := sch.sample_categorical(depths))
            if loop is steps:
                sch.constrain([depth, products, atom.k, width, 2], 1, self.target.shared_bytes, "an operand's ring")
            if atom.is_warpgroup:
                sch.specialize(loop)
        if atom.is_warpgroup and nesting.is_fed_by_products and not nesting.takes_one_step:
            sch.lag(steps, sch.sample_categorical([0, 1]), sch.sample_categorical([0, 1]))
        if atom.is_warpgroup:
            sch.cluster(tiles, [cluster])
            sch.persist(tiles, sch.sample_categorical([1, 2]))

    def grouped(self, batch: list[Loop]) -> tuple[list[Loop], list[Loop]]:
        """Tiles are sorted by length within groups of the batch. Large groups even out better; small ones fit L2."""
        sizes, inside = {1}, 1
        for extent in (loop.extent for loop in reversed(batch)):
            sizes |= {inside * part for part in range(2, min(extent, _LARGEST_GROUP) + 1) if extent % part == 0}
            if not is_fixed(extent):
                break
            inside *= extent
        self.sch.reorder([*batch, *(loop for loop in self.sch.loops(batch[0].stage) if loop not in batch)])
        outer, inner = self.sch.split(self.sch.fuse(batch), [None, self.sch.sample_categorical(sorted(sizes))])
        return [outer], [inner]

    def width(self) -> Choice:
        """Guests that feed it are repeated for each tile of columns, so then those are few."""
        n, nesting = self.nesting.product.n, self.nesting
        if nesting.feeders or nesting.chain.needs_whole_rows:
            may_widen = not (self.has_one_ring or n.extent % _PANEL == 0)
            covering = [x for x in TILE_WIDTHS if x >= n.extent][: 2 if may_widen else 1]
            return self.sch.sample_categorical(covering or _WIDE_TILES)
        return tile_size(self.sch, n, TILE_WIDTHS)

    def products(self, k: Loop, is_whole: bool, counts: Sequence[int] = _PRODUCTS_PER_STEP) -> int | Choice:
        return -(-k.extent // self.atom.k) if is_whole else tile_size(self.sch, k, counts, self.atom.k)

    def tensorize(self, k1: Loop, m1: Loop, *innermost: Loop) -> None:
        self.sch.unroll(k1)
        self.sch.unroll(m1)
        self.sch.tensorize(innermost, self.atom.name)

    def multiply(self, rows: Loop, columns: Loop, along_sum: Loop, products: int | Choice | None) -> Loop:
        """Gives its steps. With no count of `products`, there is one step."""
        m1, m2 = self.sch.split(rows, [None, self.atom.m])
        steps, k1, k2 = self.sch.split(along_sum, [None, products, self.atom.k] if products else [1, None, self.atom.k])
        self.sch.reorder([steps, k1, m1, m2, columns, k2])
        self.tensorize(k1, m1, m2, columns, k2)
        return steps

    def prelude(self, guest: Guest, loop: Loop) -> None:
        sch, (outer, rows, columns, along_sum) = self.sch, guest.placed(self.sch, loop)
        if along_sum:
            steps, finish = self.multiply(rows, columns, along_sum, self.products(along_sum, False)), outer[-1]
        else:
            steps, columns = sch.split(columns, [None, tile_size(sch, columns, _COLUMNS_PER_PASS)])
            sch.reorder([finish := steps, rows, columns])
        for rider in guest.riders:
            around, rows, columns, along_sum = rider.placed(sch, steps)
            assert along_sum
            self.multiply(rows, sch.pad_axis(columns, self.atom.k), along_sum, None)
            self.fill(self.caches[rider.matrix.stage], around[-1], steps)
            rider.finish(sch, around[len(outer) - 1])
        self.fill(self.caches[guest.matrix.stage], steps, steps)
        guest.finish(sch, finish)

    def feeder(self, guest: Guest, once: Loop, steps: Loop) -> None:
        around, rows, columns, along_sum = guest.placed(self.sch, steps)
        own_once, own_steps = around[self.sch.loops(once.stage).index(once)], around[-1]
        left, *right = caches = self.caches[guest.matrix.stage]
        if not along_sum:
            self.fill(caches, own_steps, steps, self.nesting.takes_one_step)
        elif self.is_short(guest):
            inner = self.multiply(rows, columns, along_sum, None)
            self.fill([left], own_once, once, is_one_step=True)
            loop, ring = (inner, inner) if self.atom.is_warpgroup and not self.has_one_ring else (own_steps, steps)
            self.fill(right, loop, ring, self.nesting.takes_one_step)
        else:
            inner = self.multiply(rows, columns, along_sum, self.products(along_sum, False))
            self.fill(caches, inner, inner)
        guest.finish(self.sch, own_steps)

    def is_read_once(self, read: Access) -> bool:
        """Whether all rows fit in one tile, and each of the batch has such an operand of its own."""
        batch, m, *_ = self.nesting.product
        own = math.prod(extent for index, extent in zip(read.indices, read.buffer.shape) if index not in self.sides)
        return m.extent <= self.atom.m and own == math.prod(loop.extent for loop in batch)

    def fill(self, caches: list[Stage], loop: Loop, ring: Loop, is_one_step: bool = False) -> None:
        """`loop` is the reader's version of `ring`."""
        sch = self.sch
        for cache in caches:
            copy = sch.definition(cache)
            read = next(x for x in sch.definition(loop.stage).operands if x.buffer is copy.buffer)
            sides = [(axis, self.atom.m) for axis, index in zip(copy.axes, read.indices) if index in self.sides]
            sch.compute_at(cache, loop)
            if self.atom.is_warpgroup and suits_tma(partial(tma_source, copy), sides):
                sch.copy_with(cache, "tma")
                if self.is_read_once(read):
                    sch.stream(cache)
            else:
                sch.vector_width(cache, gather_width(copy))
        self.rings[ring] = _DEPTHS if not is_one_step else _DEPTHS_FOR_ONE_STEP if self.atom.is_warpgroup else (1,)
