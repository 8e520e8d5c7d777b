"""Tiles and masks: the facts that plans and programs both derive from a kernel's digits."""

import math
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple, TypeVar

from metasched.compute.definition import Axis, Definition
from metasched.errors import ScheduleError
from metasched.hardware.atoms import SWIZZLE_ROWS
from metasched.hardware.resources import round_up
from metasched.ir.affine import Affine
from metasched.ir.expr import Buffer, Const, Expr, Op, ravel
from metasched.ir.extent import at_most
from metasched.ir.simplify import canonical
from metasched.ir.stmt import BLOCKS
from metasched.stages.state import SPREAD, Digit, Loop, Nest
from metasched.stages.tree import KernelTree

_Item = TypeVar("_Item")
_EXTENT, _WITHIN_A_BLOCK = attrgetter("extent"), SPREAD.difference(BLOCKS)


class Tile(NamedTuple):
    """The part of a tensor that one iteration of a loop reads: a bounding box, or packed digits."""

    forms: tuple[Affine, ...]  # the read's index in each of the tensor's dimensions
    digits: list[Digit]  # those that vary inside the tile
    shape: tuple[int, ...]
    stored_shape: tuple[int, ...]  # with the gap after each row
    along: int | None = None  # the dimension that is stored last, if that is another than the tensor's
    period: int = 0  # if it is skewed, the elements between two gaps, which then make a stored row

    def stored(self, by_dimension: Sequence[_Item]) -> list[_Item]:
        """In the order in which the dimensions are stored."""
        return _moved_last(by_dimension, self.along)

    def place(self, point: Sequence[Expr]) -> list[Expr]:
        """Where an element is in the stored shape."""
        if not self.period:
            return self.stored(point)
        offset = ravel(self.stored(point), self.stored(self.shape))
        return [offset // self.period, offset % self.period]


def _moved_last(items: Sequence[_Item], position: int | None) -> list[_Item]:
    return list(items) if position is None else [*items[:position], *items[position + 1 :], items[position]]


def digits_of(loops: Iterable[Loop]) -> list[Digit]:
    return [digit for loop in loops for digit in loop.digits if digit.extent > 1]


def loops_inside(root: Nest, loop: Loop | None) -> list[Loop]:
    return root.loops[root.loops.index(loop) + 1 :] if loop else root.loops


def spans(digits: Iterable[Digit]) -> dict[Expr, int]:
    """How far each axis moves as the digits run."""
    result: dict[Expr, int] = {}
    for axis, extent, stride in digits:
        result[axis] = result.get(axis, 0) + (extent - 1) * stride
    return result


def bounding_box(forms: Sequence[Affine], digits: Iterable[Digit]) -> tuple[int, ...]:
    reach, box = spans(digits), [1] * len(forms)
    for dim, form in enumerate(forms):
        for term, coefficient in form.terms.items():
            box[dim] += abs(coefficient) * term_reach(term, reach)
    return tuple(box)


def term_reach(term: Expr, reach: Mapping[Expr, int]) -> int:
    """How far an axis, or its quotient or remainder, moves from zero."""
    if type(term) is Axis or not (divided := _divided(term)):
        return reach.get(term, 0)
    name, axis, divisor = divided
    return reach.get(axis, 0) // divisor if name == "floordiv" else min(reach.get(axis, 0), divisor - 1)


def _divided(term: Expr) -> tuple[str, Axis, int] | None:
    match term:
        case Op("floordiv" | "mod" as name, (Axis() as axis, Const(divisor))) if divisor > 0:
            return name, axis, int(divisor)
    return None


def tile_forms(definition: Definition, cache: Buffer) -> tuple[Affine, ...] | None:
    """The indices of the one read of a cache, if they are linear in axes and their quotients and remainders."""
    if (linear := definition.linear_read(cache)) is not None:
        return linear
    reads = [read for read in definition.operands if read.buffer is cache]
    forms = tuple(canonical(index, definition.ranges) for index in reads[0].indices) if len(reads) == 1 else ()
    is_known = all(isinstance(term, Axis) or _divided(term) for form in forms for term in form.terms)
    return forms if forms and is_known else None


def read_tile(root: Nest, cache: Nest) -> Tile:
    forms = tile_forms(root.definition, cache.buffer)
    assert forms is not None
    loops = loops_inside(root, cache.attach)
    if cache.buffer.scope == "shared":  # it serves every thread of the block
        outside = root.loops[: len(root.loops) - len(loops)]
        loops = [loop for loop in outside if root.kinds.get(loop) in _WITHIN_A_BLOCK] + loops
    used = {axis for form in forms for axis in form.terms}
    for _, axis, divisor in filter(None, [_divided(term) for term in used if type(term) is not Axis]):
        # Only then is an index the sum of the tile's corner and a place in the tile.
        outer = digits_of(loop for loop in root.loops if loop not in loops)
        if root.atom or any(digit.axis is axis and digit.stride % divisor for digit in outer):
            raise ScheduleError(
                f"{cache.stage.name} is read at {axis.name} divided by {divisor}, so its tiles must start at multiples"
                " of that, and cannot be tensorized; merge axes before cache_read"
            )
        used.add(axis)
    digits = [digit for digit in digits_of(loops) if digit.axis in used]
    layout = cache.layout
    shape = tuple(d.extent for d in digits) if layout.packed else bounding_box(forms, digits)
    if root.atom and root.atom.is_warpgroup:  # a window's rows are whole swizzle patterns for each block of a cluster
        unit = SWIZZLE_ROWS * root.options.cluster
        shape = tuple(round_up(n, unit) if n > 1 and len(form.terms) > 1 else n for n, form in zip(shape, forms))
    along = None if layout.packed else layout.along
    stored, gap = _moved_last(shape, along), layout.row_gap
    if layout.skew and shape and not layout.packed:
        rows, unit = layout.skew
        row = next((extent for extent in reversed(stored) if extent > 1), 1)
        period = min(rows * row, math.prod(shape))
        skewed = -(-math.prod(shape) // period), (-(-period // unit) | 1) * unit
        return Tile(forms, digits, shape, skewed, along, period)
    return Tile(forms, digits, shape, (*stored[:-1], stored[-1] + gap) if shape else shape, along)


def spatial_digits(root: Nest, loops: Iterable[Loop]) -> list[list[Digit]]:
    """For each spatial axis, its digits among `loops`, the most significant first."""
    digits = sorted(digits_of(loops), key=lambda digit: -digit.stride)
    return [[digit for digit in digits if digit.axis is axis] for axis in root.definition.spatial_axes]


def padded_axes(root: Nest) -> list[Axis]:
    reach = spans(digits_of(root.loops))
    return [axis for axis in root.definition.axes if not at_most(reach.get(axis, 0) - axis.extent, -1)]


def masked_axes(kernel: KernelTree) -> list[Axis]:
    """The padded axes past whose end the root stage must skip its work, since it would do harm."""
    definition, padded = kernel.root.definition, kernel.tiles.keys() | kernel.held  # with zeros

    def is_harmless(axis: Axis) -> bool:
        if axis.reduces:
            # Every factor must be zero there: one zero is not enough, since 0 × inf is NaN.
            return bool(definition.products) and all(
                factor.buffer in padded and (axis, axis.extent) in zip(factor.indices, factor.buffer.shape)
                for product in definition.products
                for factor in product
            )
        reads = zip(definition.operands, definition.operand_axes)
        return bool(kernel.epilogues) and all(a.buffer in padded for a, axes in reads if axis in axes)

    return [axis for axis in padded_axes(kernel.root) if not is_harmless(axis)]


def first_serial_reduce(root: Nest) -> int:
    """The position of the first reduce loop that one thread runs through."""
    return next((n for n, loop in enumerate(root.loops) if loop.reduces and not root.is_spread(loop)), len(root.loops))


def run_of(root: Nest) -> list[Digit]:
    """The digits of the products that tensor cores add up alone: their own, and those of a loop right around."""
    return digits_of(loop for loop in root.loops[-4:] if loop.reduces)


def volume(digits: Iterable[Digit] | Iterable[Loop]) -> int:
    return math.prod(map(_EXTENT, digits))
