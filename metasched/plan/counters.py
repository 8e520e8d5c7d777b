"""From the digits of loops to indices: into tensors, into tiles, and for the copies that fill those."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from metasched.compute.definition import Axis, Definition
from metasched.hardware.tma import Box, Patches, tma_source
from metasched.ir.affine import Affine
from metasched.ir.expr import (
    Access,
    Buffer,
    Expr,
    Var,
    in_bounds,
    op,
    ravel,
    substitute,
    total,
    unmasked,
    unravel,
    variables,
    zero,
)
from metasched.ir.stmt import Block, Store
from metasched.ir.trees import loop_nest
from metasched.stages.options import as_attrs
from metasched.stages.state import Digit, Nest
from metasched.stages.tiles import Tile, read_tile, spans, term_reach

_CACHED_BYTES = 2**15

Counters = Mapping[Digit, Expr]  # the value of each digit at some place in the program


def counted(digits: Sequence[Digit], var: Expr) -> dict[Digit, Expr]:
    return dict(zip(digits, unravel(var, [digit.extent for digit in digits])))


def places(digits: Iterable[Sequence[Digit]], counters: Counters) -> list[Expr]:
    """Indices into a compact array that has a dimension for each group of digits."""
    return [ravel([counters[d] for d in group], [d.extent for d in group]) for group in digits]


def axis_value(axis: Expr, digits: Iterable[Digit], counters: Counters) -> Expr:
    """How far `digits` have moved `axis`."""
    return total(counters[d] * d.stride for d in digits if d.axis is axis and d.extent > 1)


class Cache(NamedTuple):
    """An attached copy of an operand."""

    nest: Nest
    tile: Tile
    storage: Buffer

    @staticmethod
    def of(root: Nest, nest: Nest) -> "Cache":
        tile = read_tile(root, nest)
        return Cache(nest, tile, nest.buffer.reshaped(tile.stored_shape))

    def element(self, counters: Counters) -> Access:
        nest, tile, storage = self
        if nest.layout.packed:
            return storage.at(*(counters[digit] for digit in tile.digits))
        point = [_offset(form, tile.digits, counters) + _backward_reach(form, tile.digits) for form in tile.forms]
        return storage.at(*tile.place(point))

    def fill(self, counters: Counters, unused_past_end: Collection[Axis] = ()) -> Block:
        """Copies a tile in. What lies outside the tensor becomes zero.

        Past the end of one of the root's axes that is so named, TMA may instead leave rows as they are, and a fragment
        repeats the last one, which spares its loads a condition.
        """
        nest, tile, storage = self
        outer = [digit for digit in counters if digit not in tile.digits]
        corner = [_offset(f, outer, counters) + f.constant - _backward_reach(f, tile.digits) for f in tile.forms]
        loops = [(Var(f"x{dim}"), extent) for dim, extent in enumerate(tile.shape)]
        local: Sequence[Expr] = [var for var, _ in loops]
        if nest.buffer.scope == "shared":  # one flat loop, which the threads will share out
            loops = [(Var("x"), math.prod(tile.shape))]
            local = unravel(loops[0][0], tile.shape)
        offsets = local
        if nest.layout.packed:
            offsets = [_offset(form, tile.digits, dict(zip(tile.digits, local))) for form in tile.forms]
            loops = _in_source_order(loops, tile.digits, tile.forms)
        point = [start + offset for start, offset in zip(corner, offsets)]
        for dim, form in enumerate(tile.forms if nest.buffer.scope == "fragment" else ()):
            if form.only_atom in unused_past_end:
                point[dim] = op("min", point[dim], nest.buffer.shape[dim] - 1)
        source = tma_source(nest.definition) if nest.transfer.engine == "tma" else None
        values = dict[Var, Expr](zip(nest.definition.axes, point))
        if isinstance(source, Patches):
            value = substitute(op("image_patch", source.origin, source.row, source.column), values)
        else:
            value, inside = substitute(nest.definition.body, values), in_bounds(point, nest.buffer.shape)
            if source:  # it has one mask for all
                mask, value = unmasked(value)
                inside = op("and", inside, mask)
            value = op("select", inside, value, zero(value.dtype))
        transfer = nest.transfer if tile.along is None else nest.transfer._replace(vector_width=None)
        attrs = {**as_attrs(transfer), **(source.attrs if source else {})}
        if isinstance(source, Box) and not source.page and self._has_rows_along(unused_past_end):
            attrs["spare_rows"] = True
        if not source and nest.buffer.scope != "local" and _is_read_again(nest.definition):
            attrs["cached"] = True
        return Block(nest.stage.name, loop_nest(loops, (Store(storage.at(*tile.place(local)), value),)), attrs)

    def _has_rows_along(self, axes: Collection[Axis]) -> bool:
        """Zeros that the copy's own definition puts into some rows are needed."""
        copy, rows = self.nest.definition, next(dim for dim, extent in enumerate(self.tile.shape) if extent > 1)
        return self.tile.forms[rows].only_atom in axes and copy.axes[rows] not in variables(unmasked(copy.body)[0])


def _is_read_again(copy: Definition) -> bool:
    """Whether L1 can serve much of it: its windows overlap, or all of its source fits there."""
    has_windows = any(len(variables(index)) > 1 for read in copy.operands for index in read.indices)
    overlaps = has_windows and not copy.unpacks and copy.buffer.size > 2 * sum(x.size for x in copy.reads)
    return overlaps or sum(x.nbytes for x in copy.reads) <= _CACHED_BYTES


def _offset(form: Affine, digits: Sequence[Digit], counters: Counters) -> Expr:
    values = {axis: axis_value(axis, digits, counters) for axis in variables(*form.terms)}
    return total(substitute(term, values) * coefficient for term, coefficient in form.terms.items())


def _backward_reach(form: Affine, digits: Sequence[Digit]) -> int:
    """How far below its start an index goes, if some axis runs backwards in it."""
    reach = spans(digits)
    return sum(-scale * term_reach(term, reach) for term, scale in form.terms.items() if scale < 0)


def _in_source_order(
    loops: list[tuple[Var, int]], digits: Sequence[Digit], forms: Sequence[Affine]
) -> list[tuple[Var, int]]:
    """Orders the loops of a packing copy so that it reads memory in sequence."""
    if len(loops) != len(digits):
        return loops
    axes = [form.only_atom for form in forms]
    order = sorted(range(len(digits)), key=lambda n: (axes.index(digits[n].axis), -digits[n].stride))
    return [loops[n] for n in order]
