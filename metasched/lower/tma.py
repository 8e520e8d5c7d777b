"""Turns the copy of a tile into instructions for the tensor memory accelerator.

TMA reads zeros outside a tensor and writes nothing there, so the masks of a copy are dropped.
Those zeros cost several times as much as data, so rows that nothing needs are left out, by a shorter box.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from metasched.errors import BuildError, Mismatch
from metasched.hardware.atoms import SWIZZLE_ROWS, VECTOR_BYTES, swizzle_bytes
from metasched.hardware.tma import PATCH_ATTRS, TMA_MAX_BOX, check_patches, joined_shape, runs
from metasched.ir.affine import affine
from metasched.ir.dtype import INDEX
from metasched.ir.evaluate import evaluate
from metasched.ir.expr import (
    TRUE,
    ZERO,
    Access,
    Buffer,
    Const,
    Expr,
    Op,
    accesses,
    all_of,
    flattened,
    in_bounds,
    is_zero,
    op,
    ravel,
    substitute,
    unravel,
    variables,
)
from metasched.ir.extent import extent_of
from metasched.ir.loads import typical
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import canonical
from metasched.ir.stmt import Attrs, Block, Body, Call, For, If, Stmt, Store, int_attr, sizes_attr
from metasched.ir.symbols import is_uniform
from metasched.ir.trees import perfect_nest

_NO_COPY = "TMA can only copy a tile, with zeros outside its tensor"


class TmaTransfer(ABC):
    """A matrix that a stage's loops run through, and where its elements are in a tensor."""

    load: str  # the instruction
    tensor: Buffer
    attrs: Attrs
    is_streamed = False
    page = 0  # if only so many rows follow each other in memory
    rows_to_end: Expr | None = None  # from the first row to the tensor's end, if those past it may be left out

    def __init__(self, loops: list[For], place: Sequence[Expr], shape: Sequence[int]) -> None:
        """`place` is an element's place in a tile of `shape`, whose last two long dimensions are the matrix."""
        sides = [(index, extent) for index, extent in zip(place, shape) if extent > 1][-2:]
        if len(sides) != 2:
            raise Mismatch(_NO_COPY)
        self.loops, (self.row, self.column), (self.rows, self.columns) = loops, *zip(*sides)

    @staticmethod
    def of(block: Block) -> "TmaTransfer":
        """Raises `Mismatch` if TMA cannot do what the block does."""
        loops, body = perfect_nest(block.body)
        own = [loop.var for loop in loops], [loop.count for loop in loops]
        match body:
            case (If(mask, (Store(element),), ()),) if element.buffer.scope == "global":
                return BoxTransfer(loops, *own, element, mask, block.attrs)
            case (Store(element),) if element.buffer.scope == "global":
                return BoxTransfer(loops, *own, element, TRUE, block.attrs)
            case (Store(to, Op("select", (mask, Access() as element, other))),) if is_zero(other):
                return BoxTransfer(loops, to.indices, to.buffer.shape, element, mask, block.attrs)
            case (Store(to, Access() as element),):
                return BoxTransfer(loops, to.indices, to.buffer.shape, element, TRUE, block.attrs)
            case (Store(to, Op("image_patch", (Access() as origin, row, column))),):
                return _PatchTransfer(loops, to, origin, row, column, block.attrs)
        raise Mismatch(_NO_COPY)

    @property
    @abstractmethod
    def agrees(self) -> Expr:
        """Whether TMA does with an element what the loops do."""

    @abstractmethod
    def coordinates(self, row: Expr, column: int) -> list[Expr]:
        """Those that an instruction takes for a box that starts at this place in the matrix."""

    @abstractmethod
    def box(self, rows: int, columns: int) -> tuple[int, ...]: ...

    def at_corner(self, expr: Expr) -> Expr:
        return substitute(expr, {loop.var: ZERO for loop in self.loops})

    def loaded_bytes(self) -> Expr:
        rows: Expr = (
            Const(self.rows) if self.rows_to_end is None else op("min", op("max", self.rows_to_end, 0), self.rows)
        )
        return op("mul", rows, self.columns * self.tensor.dtype.itemsize)

    def loads(self, tile: Buffer, slot: Expr, barrier: Expr, sharers: int = 1, rank: Expr = ZERO) -> list[Stmt]:
        """With several `sharers`, the block of this `rank` loads its slice for all."""
        multicast: Attrs = {"multicast": sharers} if sharers > 1 else {}
        name = "tma_stream" if self.is_streamed and sharers == 1 else self.load
        height, result = self._height(tile, rows := self.rows // sharers), list[Stmt]()

        def calls(top: Expr, count: int) -> Body:
            boxes = self._panels(tile, slot, top, count)
            return tuple(Call(name, (barrier, *args), {**attrs, **multicast}) for args, attrs in boxes)

        for top in (rank * rows + y for y in range(0, rows, height)):
            if (end := self.rows_to_end) is None:
                result += calls(top, height)
                continue
            last = calls(top, extent_of((affine(end).divmod(height)[1].expr() - 1) % height + 1))
            result.append(If(op("le", top + height, end), calls(top, height), (If(op("lt", top, end), last),)))
        return result

    def stores(self, tile: Buffer, slot: Expr) -> list[Call]:
        tops = range(0, self.rows, height := self._height(tile, self.rows))
        return [Call("tma_store", *box) for top in tops for box in self._panels(tile, slot, ZERO + top, height)]

    def _height(self, tile: Buffer, rows: int) -> int:
        """Of a box. So many rows take several, if they are too many or paged."""
        run = math.gcd(rows, self.page)
        heights = (n for n in range(TMA_MAX_BOX, 0, -SWIZZLE_ROWS) if run % n == 0)
        if not (height := run if run <= TMA_MAX_BOX else next(heights, 0)):
            raise BuildError(f"the {rows} rows of {tile.name} are too many for TMA, and no multiple of {SWIZZLE_ROWS}")
        return height

    def _panels(self, tile: Buffer, slot: Expr, top: Expr, height: int) -> list[tuple[tuple[Expr, ...], Attrs]]:
        """An instruction's operands for each panel of some rows."""
        panel = tile_swizzle(tile) // tile.dtype.itemsize
        attrs = {**self.attrs, "box": self.box(height, panel), "swizzle": tile_swizzle(tile)}
        origin, lefts = op("address", self.tensor.at(*(ZERO for _ in self.tensor.shape))), range(0, self.columns, panel)
        return [((op("address", tile.at(slot, top, x)), origin, *self.coordinates(top, x)), attrs) for x in lefts]


class BoxTransfer(TmaTransfer):
    load = "tma_load"

    def __init__(
        self, loops: list[For], place: Sequence[Expr], shape: Sequence[int], element: Access, mask: Expr, attrs: Attrs
    ) -> None:
        super().__init__(loops, place, shape)
        self.tensor, self.mask, self.is_streamed = element.buffer, mask, bool(attrs.get("streamed"))
        joined = sizes_attr(attrs, "joined") or (1,) * len(element.indices)
        view = joined_shape(self.tensor.shape, joined)
        if sum(joined) != len(element.indices) or len(joined) < 2 or int_attr(attrs, "width") > view[-1]:
            raise Mismatch(f"joined and width must describe {self.tensor.name}, in two dimensions or more")
        self.attrs = {"shape": view, **{key: attrs[key] for key in attrs.keys() & {"width"}}}
        self.bounds = *view[:-1], int_attr(attrs, "width", view[-1])
        self.indices = [ravel(element.indices[dims], self.tensor.shape[dims]) for dims in runs(joined)]
        self.page, self.row_dim = int_attr(attrs, "page"), self._row_dim()
        if self.page and [loop.count for loop in loops] != [self.rows * self.columns]:
            raise Mismatch("a copy of pages must be one loop over its tile")
        self.rows_to_end = self._rows_to_end() if attrs.get("spare_rows") else None

    def _rows_to_end(self) -> Expr | None:
        """By the mask's test of rows. Tiles must follow each other, so that the host knows the last one's height."""
        ranges = Ranges.of_extents({loop.var: loop.count for loop in self.loops})
        for test in flattened(self.mask, "and"):
            if isinstance(test, Op) and test.name in ("lt", "le") and test.args[0].dtype is INDEX:
                form = canonical(test.args[1] - test.args[0] + self.row + int(test.name == "le"), ranges)
                is_of_rows = all(loop.var not in variables(form.expr()) for loop in self.loops)
                if is_of_rows and is_uniform(form.divmod(self.rows)[1].expr()):
                    return form.expr()
        return None

    def _corner(self, row: Expr) -> list[Expr]:
        """Where the tile starts or, if it is paged, where this row does."""
        at = {loop.var: row * self.columns if self.page else ZERO for loop in self.loops}
        mask, first, *others = (substitute(expr, at) for expr in (self.mask, *self.indices))
        # Indices were simplified under their mask, so those of a box that is wholly outside may point anywhere.
        others = [op("select", mask, index, 0) if accesses(index) else index for index in others]
        return [op("select", mask, first, self.bounds[0]), *others]

    def _row_dim(self) -> int:
        """The dimension along which the first tile's rows go. Under its mask, the index of a single row is 0."""
        known = {var: np.zeros((), np.int64) for var in variables(*self.indices, self.row)}
        known |= dict(zip((loop.var for loop in self.loops), np.indices([loop.count for loop in self.loops])))
        rows, *values = (evaluate(typical(expr), known) for expr in (self.row, *self.indices[:-1]))
        for dim, each in enumerate(values):
            if rows is not None and each is not None and np.ptp(np.broadcast_to(each, rows.shape)[rows < 2]) == 1:
                return dim
        if 1 not in self.bounds[:-1]:
            raise Mismatch(f"it is not a box of {self.tensor.name}")
        return self.bounds.index(1)

    @property
    def agrees(self) -> Expr:
        *outer, left = self.coordinates(self.row, 0)
        reached = [*outer, left + self.column]
        is_same = all_of(op("eq", *pair) for pair in zip(self.indices, reached))
        is_aligned = op("eq", left * self.tensor.dtype.itemsize % VECTOR_BYTES, 0)
        is_inside = in_bounds(reached, self.bounds)
        return op("select", self.mask, all_of([is_inside, is_same, is_aligned]), op("not", is_inside))

    def coordinates(self, row: Expr, column: int) -> list[Expr]:
        offsets = {self.row_dim: ZERO if self.page else row, len(self.indices) - 1: ZERO + column}
        return [start + offsets.get(dim, ZERO) for dim, start in enumerate(self._corner(row))]

    def box(self, rows: int, columns: int) -> tuple[int, ...]:
        return *(rows if dim == self.row_dim else 1 for dim in range(len(self.indices) - 1)), columns


class _PatchTransfer(TmaTransfer):
    load = "tma_load_patches"

    def __init__(self, loops: list[For], to: Access, origin: Access, row: Expr, column: Expr, attrs: Attrs) -> None:
        super().__init__(loops, to.indices, to.buffer.shape)
        self.tensor, self.origin, self.place, self.channels = (
            origin.buffer,
            origin,
            (row, column),
            int_attr(attrs, "channels"),
        )
        sizes = [sizes_attr(attrs, key) for key in PATCH_ATTRS[1:]]
        self.pixels, self.stride, self.start, self.taps, self.dilation = sizes
        self.panel = tile_swizzle(to.buffer.reshaped((self.rows, self.columns))) // origin.dtype.itemsize
        if (
            {len(each) for each in sizes} != {len(origin.indices) - 2}
            or not 0 < len(self.pixels) <= 3
            or not self.channels
        ):
            raise Mismatch(f"image_patch needs {', '.join(PATCH_ATTRS)}, for an image of one to three dimensions")
        check_patches(self.tensor.shape, *sizes)
        self.attrs = {"shape": self.tensor.shape, "pixels": self.pixels, "stride": self.stride, "start": self.start}

    @property
    def agrees(self) -> Expr:
        (top, left), (*pixel, channel) = map(self.at_corner, self.place), self.origin.indices
        zeros = [self.place[0] - top - self.row, self.place[1] - left - self.column, channel - self.at_corner(channel)]
        zeros += [*pixel, left % self.panel, ZERO + self.channels % self.panel]
        zeros.append(channel * self.tensor.dtype.itemsize % VECTOR_BYTES)
        is_inside = op("and", op("le", 0, top), in_bounds(self.place[1:], [math.prod(self.taps) * self.channels]))
        return all_of([is_inside, *(op("eq", each, 0) for each in zeros)])

    def coordinates(self, row: Expr, column: int) -> list[Expr]:
        top, left = map(self.at_corner, self.place)
        image, *pixel = unravel(top + row, (self.tensor.shape[0], *self.pixels))
        *tap, channel = unravel(left + column, (*self.taps, self.channels))
        offsets = [index * gap - min((n - 1) * gap, 0) for index, n, gap in zip(tap, self.taps, self.dilation)]
        first_tap = [index * step + low for index, step, low in zip(pixel, self.stride, self.start)]
        return [*offsets, image, *first_tap, self.origin.indices[-1] + channel]

    def box(self, rows: int, columns: int) -> tuple[int, ...]:
        return *(1 for _ in self.pixels), rows, columns


def transfer(block: Block) -> TmaTransfer:
    try:
        return TmaTransfer.of(block)
    except Mismatch as error:
        raise BuildError(f"TMA cannot move {block.name}: {error}") from None


def tile_swizzle(tile: Buffer) -> int:
    width = swizzle_bytes(tile.shape[-1] * tile.dtype.itemsize)
    if width is None:
        raise BuildError(f"the rows of {tile.name}, of shape {tile.shape}, cannot be swizzled")
    return width
