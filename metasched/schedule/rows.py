"""A primitive that moves stages to sorted rows, so that those which share a matrix make whole tiles of a product."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from metasched.compute.definition import Axis, Definition
from metasched.compute.sorting import Sorting
from metasched.compute.value import Value
from metasched.errors import Mismatch
from metasched.ir.expr import (
    MAX_RANK,
    ZERO,
    Access,
    Buffer,
    Expr,
    Var,
    cast,
    flattened,
    op,
    ravel,
    rewrite,
    substitute,
    uncast,
    unravel,
    variables,
    zero,
)
from metasched.ir.extent import at_most, is_fixed
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import simplify
from metasched.schedule.recorder import Recorder, primitive, remembered
from metasched.stages.state import Choice, Illegal, Nest, Stage, positive, whole_loops

_MOST_KEYS, _MOST_ROWS = 2**14, 2**30


class RowPrimitives(Recorder):
    @primitive
    def sort_rows(self, stages: Sequence[Stage], tile: int | Choice) -> list[Stage]:
        """Sorts the rows of a product by the loaded index that picks a matrix for each, and gives the stages that do.

        Each index gets whole tiles of rows, and the product becomes a batch of one for each tile. It comes first among
        `stages`, which all move to the sorted rows, and may read each other only at their own row. Other stages look
        their rows up. A kernel whose outermost loop goes through the tiles leaves out those that are not in use.
        """
        state, nests = self._state, list(map(self._state.nest, stages))
        if not nests or len(set(nests)) < len(nests) or not all(map(state.is_untouched, nests)):
            raise Illegal("it needs distinct stages whose loops are not yet scheduled")
        try:
            moved = _moved(tuple(nest.definition for nest in nests), positive(tile, "the tile"))
        except Mismatch as error:
            raise Illegal(str(error)) from None
        readers = {each for nest in nests for each in state.consumers(nest)}.difference(nests)
        if any(each.offload or each.attach for each in readers):
            raise Illegal("it must come before the stages that read them are attached or offloaded")
        for each in readers:
            each.definition = replace(each.definition, body=rewrite(each.definition.body, moved.looked_up))
        tables = list(map(Nest.of, moved.sorting.stages))
        added = [*tables, *map(Nest.of, moved.gathers.values())]
        for nest, definition in zip(nests, moved.stages):
            added += [Nest.of(moved.write_back(nest.buffer))] if nest.buffer in self.workload.outputs else []
            nest.definition, nest.loops = definition, whole_loops(nest.stage, definition)
        state.nests |= {nest.stage: nest for nest in added}
        state.sort()
        made = (each.buffer for each in (*moved.stages, *moved.gathers.values()))
        state.in_use |= dict.fromkeys(made, moved.sorting.tiles_in_use)
        return [nest.stage for nest in tables]


class Rows:
    """The leading dimensions of some stages, counted as one."""

    def __init__(self, product: Definition) -> None:
        if not (key := product.key_of_rows) or product.indices != product.spatial_axes:
            raise Mismatch(f"no loaded index picks a matrix for each row of {product.buffer.name}")
        count = max(map(product.axes.index, variables(key))) + 1
        self.row = Axis("row", extent=math.prod(product.buffer.shape[:count]))
        self.key, self.ranks = self._over_row(product, count, key), dict[Buffer, int]()
        least, most = Ranges.of_extents({self.row: self.row.extent}).of(self.key)
        self.keys = most + 1
        if least < 0 or self.keys > _MOST_KEYS or (is_fixed(self.row.extent) and self.row.extent > _MOST_ROWS):
            raise Mismatch(f"it takes a fixed number of matrices up to {_MOST_KEYS}, and up to {_MOST_ROWS} rows")

    def added(self, stage: Definition) -> tuple[tuple[Axis, ...], Expr]:
        """Its other axes, and its body over those and the row. Raises `Mismatch` if it does not go row by row."""
        shape = stage.buffer.shape
        rank = next((n for n in range(1, len(shape) + 1) if math.prod(shape[:n]) == self.row.extent), 0)
        rank += sum(1 for n in range(rank, len(shape) - 1) if rank and at_most(math.prod(shape[rank : n + 1]), 1))
        is_plain = len(stage.buffers) == 1 and stage.indices == stage.spatial_axes and stage.buffer.scope == "global"
        if not rank or not is_plain:
            raise Mismatch(f"{stage.buffer.name} must have one result, whose first dimensions are the rows")
        body, ranges = self._over_row(stage, rank, stage.body), self._ranges(stage)
        for read in replace(stage, body=body).operands:
            if read.buffer in self.ranks and simplify(self.position(read) - self.row, ranges) != ZERO:
                raise Mismatch(f"{stage.buffer.name} reads other rows of {read.buffer.name} than its own")
        self.ranks[stage.buffer] = rank
        return stage.axes[rank:], body

    def has_key(self, stage: Definition) -> bool:
        """Whether it is a product whose matrices the same index picks."""
        try:
            other = Rows(stage)
        except Mismatch:
            return False
        return other.row.extent == self.row.extent and substitute(other.key, {other.row: self.row}) == self.key

    def position(self, read: Access) -> Expr:
        rank = self.ranks[read.buffer]
        return ravel(read.indices[:rank], read.buffer.shape[:rank])

    def _ranges(self, stage: Definition) -> Ranges:
        return Ranges.of_extents({axis: axis.extent for axis in (*stage.axes, self.row)})

    def _over_row(self, stage: Definition, rank: int, expr: Expr) -> Expr:
        places = dict[Var, Expr](zip(stage.axes, unravel(self.row, stage.buffer.shape[:rank])))
        return simplify(substitute(expr, places), self._ranges(stage))


class _Moved:
    def __init__(self, stages: tuple[Definition, ...], tile: int) -> None:
        self._rows, self._tile = Rows(stages[0]), tile
        self.sorting = Sorting(self._rows.row, self._rows.key, self._rows.keys, tile)
        self._buffers: dict[Buffer, Buffer] = {}
        self.gathers: dict[object, Definition] = {}  # the factors that are still in the old order, each once
        later = {x for n, stage in enumerate(stages) for each in stages[n:] for x in stage.reads if x is each.buffer}
        if later:
            raise Mismatch("the stages must be given with producers first")
        self.stages = list(map(self._sorted, stages))

    def _sorted(self, stage: Definition) -> Definition:
        rows, (others, body) = self._rows, self._rows.added(stage)
        tile, slot = self._axes()

        def move(node: Expr) -> Expr | None:
            if isinstance(node, Access) and node.buffer in self._buffers:
                return self._buffers[node.buffer].at(tile, slot, *node.indices[rows.ranks[node.buffer] :])
            return self.sorting.key_of(tile).expr if node == rows.key else None

        body = rewrite(body, move)
        if stage.key_of_rows:
            body = reduce(Expr.__mul__, (self._gathered(x, tile, slot) for x in flattened(body, "mul")))
        body = substitute(body, {rows.row: self.sorting.row_of(tile, slot).expr})
        spatial = tile, slot, *(axis for axis in others if not axis.reduces)
        self._buffers[stage.buffer] = buffer = stage.buffer.reshaped(axis.extent for axis in spatial)
        return Definition((buffer,), (tile, slot, *others), spatial, body, stage.reducer)

    def _axes(self) -> tuple[Axis, Axis]:
        return Axis("tile", extent=self.sorting.tiles), Axis("slot", extent=self._tile)

    def _gathered(self, factor: Expr, tile: Axis, slot: Axis) -> Expr:
        """Products share the stage that gathers their rows, so that one kernel can compute them from one copy."""
        value, row = uncast(factor), self._rows.row
        others = [x for x in variables(value) if isinstance(x, Axis) and x is not row]
        if row not in variables(value) or tile in others:
            return factor
        key = substitute(value, {x: _NUMBERED[n] for n, x in enumerate(others)}), tuple(x.extent for x in others)
        if key not in self.gathers:
            axes = *self._axes(), *(Axis(x.name, extent=x.extent) for x in others)
            body = substitute(value, {row: self.sorting.row_of(*axes[:2]).expr, **dict(zip(others, axes[2:]))})
            # Zeros are not needed, but tensor cores take less power for them, and so run faster.
            body = op("select", self.sorting.is_filled(*axes[:2]).expr, body, zero(value.dtype))
            buffer = Buffer("sorted", tuple(axis.extent for axis in axes), value.dtype)
            self.gathers[key] = Definition((buffer,), axes, axes, body)
        return cast(self.gathers[key].buffer.at(tile, slot, *others), factor.dtype)

    def looked_up(self, read: Expr) -> Expr | None:
        """A read from outside, of a stage that has moved."""
        if not isinstance(read, Access) or read.buffer not in self._buffers:
            return None
        slot = self.sorting.slot_of(Value(self._rows.position(read))).expr
        rest = read.indices[self._rows.ranks[read.buffer] :]
        return self._buffers[read.buffer].at(slot // self._tile, slot % self._tile, *rest)

    def write_back(self, output: Buffer) -> Definition:
        axes = tuple(Axis(f"x{dim}", extent=extent) for dim, extent in enumerate(output.shape))
        return Definition((output,), axes, axes, rewrite(output.at(*axes), self.looked_up))


_NUMBERED = [Var(f"x{n}") for n in range(MAX_RANK * 2)]
_moved = remembered(_Moved)
