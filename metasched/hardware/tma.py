"""What the tensor memory accelerator (TMA) can move: boxes of a tensor, and the patches that a convolution reads."""

import math
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from metasched.compute.definition import Axis, Definition
from metasched.errors import Mismatch
from metasched.hardware.atoms import SWIZZLE_ROWS, VECTOR_BYTES
from metasched.ir.affine import Affine, affine, atom
from metasched.ir.dtype import INDEX
from metasched.ir.expr import (
    TRUE,
    ZERO,
    Access,
    Buffer,
    Const,
    Expr,
    Op,
    accesses,
    flattened,
    in_bounds,
    ravel,
    unmasked,
    unravel,
    variables,
)
from metasched.ir.extent import at_most, common_divisor
from metasched.ir.loads import constant_run
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import canonical, simplify
from metasched.ir.stmt import Attrs

TMA_MAX_RANK, TMA_MAX_BOX = 5, 256
_MAX_PIXEL_STRIDE = 8
_LEAST_DIGIT = 32  # rows, or a tile would take many small boxes
_REMEMBERED = 64  # analyses, for which the primitive and the plan of each candidate ask again
_OFFSET_BITS = {1: 16, 2: 8, 3: 5}  # of a patch's corners and taps, by the dimensions of the image


class Box(NamedTuple):
    """An access as coordinates in its tensor, of which adjacent dimensions may have been joined."""

    joined: tuple[int, ...]  # how many dimensions each coordinate stands for; empty if that is always one
    coordinates: tuple[Affine, ...]
    width: int  # where rows end, if a gap follows them; otherwise 0
    unbounded: frozenset[Expr]  # the axes past whose end TMA would still be inside the tensor
    pinned: frozenset[Expr] = frozenset()  # those on which a loaded coordinate depends, so no box runs along them
    paged: Expr | None = None  # an axis along which only each `page` of rows follow each other in memory
    page: int = 0

    @staticmethod
    def of_copy(copy: Definition) -> "Box":
        """It may have zeros where it would run past the end of its tensor."""
        mask, read = unmasked(copy.body)
        if not isinstance(read, Access):
            raise Mismatch("it is not a plain copy")
        if len(accesses(copy.body)) > 1:
            return Box._looked_up(copy)
        box, inside = Box._of(read, copy, may_end_early=True), in_bounds(read.indices, read.buffer.shape)
        runs_forwards = all(min([form.constant, *form.terms.values()]) >= 0 for form in box.coordinates)
        is_bounded = _open_tests(mask, copy.ranges) == _open_tests(inside, copy.ranges)
        if mask != TRUE and (box.joined or not runs_forwards or not is_bounded):
            raise Mismatch("it is not a plain copy")
        return box

    @staticmethod
    def of_digits(copy: Definition) -> "Box":
        """Its coordinates may be the digits of a merged axis in any order, as a transposed convolution's taps are."""
        box = Box._looked_up(copy)
        if not box.page or box.page % _LEAST_DIGIT:
            raise Mismatch("it is not a box")
        return box

    @staticmethod
    def _looked_up(copy: Definition) -> "Box":
        """Coordinates and tests may come from loads, as long as each box has one value of them."""
        mask, read = unmasked(simplify(copy.body, copy.ranges))
        if not isinstance(read, Access):
            raise Mismatch("it is not a plain copy")
        forms, shape = list(map(affine, read.indices)), read.buffer.shape
        inside = _open_tests(in_bounds(read.indices, shape), copy.ranges)
        tests = [x for x in flattened(mask, "and") if not _open_tests(x, copy.ranges) <= inside]
        places = ((dim, *place) for dim, form in enumerate(forms[:-1]) if (place := _place_in_page(form)))
        dim, paged_axis, page = next(places, (0, None, 0))
        forms[dim] = atom(paged_axis) if paged_axis else forms[dim]
        looked_up = [*tests, *(term for form in forms for term in form.terms if not isinstance(term, Axis))]
        coordinates = [Affine({x: n for x, n in f.terms.items() if x not in looked_up}, f.constant) for f in forms]
        used, pinned = [axis for form in coordinates for axis in form.terms], set[Expr](variables(*looked_up))
        ends = zip(forms, shape)
        bounded = {x for form, size in ends if isinstance(x := form.only_atom, Axis) and x.extent == size}
        if paged_axis:  # each page is masked on its own
            page = common_divisor(page, paged_axis.extent, *(constant_run(each, paged_axis) for each in looked_up))
            pinned, bounded = pinned - {paged_axis}, bounded | {paged_axis}
        if len(set(used)) < len(used) or page % SWIZZLE_ROWS or not forms[-1].is_linear:
            raise Mismatch(f"it is not a box, nor made of pages of a multiple of {SWIZZLE_ROWS} rows")
        _check_layout(shape, read.dtype.itemsize)
        _check_aligned(forms[-1], read.dtype.itemsize)
        return Box((), tuple(coordinates), 0, frozenset(used) - bounded, frozenset(pinned), paged_axis, page)

    @staticmethod
    @lru_cache(maxsize=_REMEMBERED)
    def of_store(target: Access, root: Definition) -> "Box":
        """`target` is in terms of the root's axes."""
        return Box._of(target, root, may_end_early=False)

    @staticmethod
    def _of(access: Access, owner: Definition, may_end_early: bool) -> "Box":
        tensor, joined, coordinates = access.buffer, list[int](), list[Affine]()
        while (start := sum(joined)) < len(tensor.shape):
            count, form = _linear_run(access.indices[start:], tensor.shape[start:], owner.ranges)
            joined.append(len(tensor.shape) - start if math.prod(tensor.shape[start + count :]) == 1 else count)
            coordinates.append(form)
        used = [axis for form in coordinates for axis in form.terms]
        if len(set(used)) < len(used):
            raise Mismatch("it is not a box")
        shape = joined_shape(tensor.shape, joined)
        _check_layout(shape, tensor.dtype.itemsize)
        ends = [axis.extent if isinstance(axis := form.only_atom, Axis) else None for form in coordinates]
        width = ends[-1] if may_end_early and ends[-1] and at_most(ends[-1] - shape[-1], -1) else 0
        pairs = zip(coordinates, ends, (*shape[:-1], width or shape[-1]))
        unbounded = frozenset(axis for form, end, size in pairs if end != size for axis in form.terms)
        _check_aligned(coordinates[-1], tensor.dtype.itemsize)
        return Box(tuple(joined) if max(joined) > 1 else (), tuple(coordinates), width, unbounded)

    @property
    def attrs(self) -> Attrs:
        return {
            key: value for key, value in (("joined", self.joined), ("width", self.width), ("page", self.page)) if value
        }

    def has_tiles(self, rows: Expr, columns: Expr, panel: int) -> bool:
        """Whether the columns follow each other in memory, and the rows along another dimension."""
        *outer, last = self.coordinates
        is_matrix = last.terms.get(columns) == 1 and any(form.terms.get(rows) == 1 for form in outer)
        return is_matrix and self.pinned.isdisjoint((rows, columns)) and (not self.page or rows is self.paged)


class Patches(NamedTuple):
    """A read of a channels-last image, as a matrix with a row for each pixel and a column for each tap and channel."""

    origin: Access  # the first of the channels that are read, in the image's first pixel
    row: Expr
    column: Expr
    channels: int
    # The rest has a number for each dimension of the image.
    pixels: tuple[int, ...]
    stride: tuple[int, ...]
    start: tuple[int, ...]  # where the first pixel's lowest tap is, which is negative with padding
    taps: tuple[int, ...]
    dilation: tuple[int, ...]  # negative where the taps go backwards

    @staticmethod
    def of(copy: Definition) -> "Patches":
        mask, read = unmasked(copy.body)
        if not isinstance(read, Access) or len(read.indices) - 2 not in _OFFSET_BITS:
            raise Mismatch("it is no read of an image, with zeros around it")
        image, ranges = read.buffer, copy.ranges
        batch, channel = affine(read.indices[0]), affine(read.indices[-1])
        places = [affine(index, _without_unit_divisor) for index in read.indices[1:-1]]
        row = _undivided(batch.only_atom)
        # Taps and channels are the digits of a merged axis, or else each is an axis, which a tap of 0 does not need.
        are_apart = channel.is_linear and all(
            len(x.terms) - sum(isinstance(t, Axis) for t in x.terms) == 1 for x in places
        )
        digits = [x for x, n in channel.terms.items() if (n == 1 if are_apart else not isinstance(x, Axis))]
        if row is None or len(digits) != 1 or any(not 2 - are_apart <= len(place.terms) <= 2 for place in places):
            raise Mismatch("it does not read patches of a channels-last image")
        first, down, of_rows = channel.plus(Affine({digits[0]: 1}), -1), canonical(row, ranges), set(variables(row))
        in_order = ((*sorted(x.terms, key=lambda term: of_rows.isdisjoint(variables(term))), ZERO)[:2] for x in places)
        pixel, tap = zip(*in_order)
        pixels, taps, (channels,) = (tuple(ranges.of(x)[1] + 1 for x in atoms) for atoms in (pixel, tap, digits))
        stride, dilation = (tuple(place.terms.get(x, 1) for place, x in zip(places, atoms)) for atoms in (pixel, tap))
        column = ravel([*tap, *digits], (*taps, channels)) if are_apart else _undivided(digits[0])
        if (
            column is None
            or [batch.only_atom, *pixel] != unravel(row, (image.shape[0], *pixels))
            or not (are_apart or [*tap, *digits] == unravel(column, (*taps, channels)))
            or _count_from_zero(down) != image.shape[0] * math.prod(pixels)
            or not first.is_linear
            or not {*of_rows, *variables(column)}.isdisjoint(first.terms)
            or not (along := canonical(column, ranges)).is_linear
            or _open_tests(mask, ranges) != _open_tests(in_bounds(read.indices, image.shape), ranges)
        ):
            raise Mismatch("it does not read patches of a channels-last image")
        origin = image.at(*[0] * (len(places) + 1), first.expr())
        start = tuple(place.constant + min((n - 1) * gap, 0) for place, n, gap in zip(places, taps, dilation))
        _check_layout(image.shape, image.dtype.itemsize)
        if not first.is_multiple_of(VECTOR_BYTES // image.dtype.itemsize):
            raise Mismatch(f"TMA needs channels that start at a multiple of {VECTOR_BYTES} bytes")
        check_patches(image.shape, pixels, stride, start, taps, dilation)
        return Patches(origin, down.expr(), along.expr(), channels, pixels, stride, start, taps, dilation)

    @property
    def attrs(self) -> Attrs:
        return {key: getattr(self, key) for key in PATCH_ATTRS}

    @property
    def unbounded(self) -> frozenset[Expr]:
        return frozenset(variables(self.column, self.origin, *([] if isinstance(self.row, Axis) else [self.row])))

    def has_tiles(self, rows: Expr, columns: Expr, panel: int) -> bool:
        """Whether the rows are pixels, and each `panel` of columns lies within one tap."""
        rest = affine(self.column - columns)
        are_pixels = affine(self.row).terms.get(rows) == 1
        return are_pixels and columns not in rest.terms and self.channels % panel == 0 and rest.is_multiple_of(panel)


PATCH_ATTRS = Patches._fields[3:]


@lru_cache(maxsize=_REMEMBERED)
def tma_source(copy: Definition) -> Box | Patches:
    """How TMA does a copy. Raises `Mismatch` if it cannot."""
    reasons = []
    for analyse in Box.of_copy, Patches.of, Box.of_digits:
        try:
            return analyse(copy)
        except Mismatch as error:
            reasons.append(str(error))
    raise Mismatch("; ".join(dict.fromkeys(reasons[:2])))


def joined_shape(shape: Sequence[int], joined: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dims]) for dims in runs(joined))


def runs(lengths: Sequence[int]) -> list[slice]:
    return [slice(sum(lengths[:n]), sum(lengths[: n + 1])) for n in range(len(lengths))]


def last_corner(shape: Sequence[int], pixels: Sequence[int], stride: Sequence[int], start: Sequence[int]) -> list[int]:
    """Where the last pixel's lowest tap is, counted from the image's last pixel."""
    return [low + (count - 1) * step + 1 - size for size, count, step, low in zip(shape[1:], pixels, stride, start)]


def check_patches(shape: Sequence[int], *geometry: Sequence[int]) -> None:
    pixels, stride, start, taps, dilation = geometry
    limit = 2 ** (_OFFSET_BITS[len(pixels)] - 1)
    if (
        not all(0 < step <= _MAX_PIXEL_STRIDE for step in stride)
        or not all(-limit <= corner < limit for corner in (*start, *last_corner(shape, pixels, stride, start)))
        or not all(gap and (count - 1) * abs(gap) < 2 * limit for count, gap in zip(taps, dilation))
    ):
        raise Mismatch(f"TMA takes strides up to {_MAX_PIXEL_STRIDE}, and taps within {limit} pixels")


def residual(target: Access, value: Expr, held: Collection[Buffer] = ()) -> Access | None:
    """The first read that lies in its tensor just as `target` does, so that one tile can hold both in turn.

    What is `held` in registers is never read from memory.
    """
    reads = (read for read in accesses(value) if read.buffer not in held)
    like = target.buffer.shape, target.dtype, target.indices, "global"
    return next((x for x in reads if (x.buffer.shape, x.dtype, x.indices, x.buffer.scope) == like), None)


def _linear_run(indices: Sequence[Expr], shape: Sequence[int], ranges: Ranges) -> tuple[int, Affine]:
    """How many of the first dimensions must be joined to have a linear index, and that index."""
    if (form := affine(indices[0])).is_linear:
        return 1, form
    whole, counts = _undivided(indices[0]), range(1, len(shape) + 1)
    # The digits of a merged axis are recognised as they stand, since simplifying may take them too far apart.
    merged = [(n, whole) for n in reversed(counts) if whole and list(indices[:n]) == unravel(whole, shape[:n])]
    for count, position in *merged[:1], *((n, ravel(indices[:n], shape[:n])) for n in counts):
        if (form := canonical(position, ranges)).is_linear:
            return count, form
    raise Mismatch("it is not a box")


def _without_unit_divisor(part: Expr) -> Affine:
    return affine(part.args[0]) if isinstance(part, Op) and part == part.args[0] // 1 else atom(part)


def _count_from_zero(form: Affine) -> int:
    """How far a sum of axes reaches, if it starts at 0. Otherwise 0."""
    axes = {axis: scale for axis, scale in form.terms.items() if isinstance(axis, Axis) and scale > 0}
    is_sum = axes == form.terms and not form.constant
    return 1 + sum(scale * (axis.extent - 1) for axis, scale in axes.items()) if is_sum else 0


def _place_in_page(index: Affine) -> tuple[Axis, int] | None:
    """If it is a remainder: the axis that it counts with, and for how many steps it does so at a time."""
    match index.only_atom:
        case Op("mod", (position, Const() as size)) if (form := affine(position)).is_linear:
            rows = [axis for axis, scale in form.terms.items() if scale == 1 and isinstance(axis, Axis)]
            return (rows[0], constant_run(position // size, rows[0])) if len(rows) == 1 else None
    return None


def _undivided(digit: Expr | None) -> Expr | None:
    """x, given `x // n` or `x // n % m`."""
    for name in "mod", "floordiv":
        digit = digit.args[0] if isinstance(digit, Op) and digit.name == name else digit
    return digit


def _open_tests(condition: Expr, ranges: Ranges) -> set[object]:
    """The parts of a condition that do not always hold, in a form that can be compared."""
    tests: set[object] = set()
    for test in flattened(condition, "and"):
        if isinstance(test, Op) and test.name in ("lt", "le") and test.args[0].dtype is INDEX:
            excess = affine(test.args[0] - test.args[1] + int(test.name == "lt"))
            tests |= (
                {(frozenset(excess.terms.items()), excess.constant)} if ranges.of_difference(excess)[1] > 0 else set()
            )
        elif test != TRUE:
            tests.add(test)
    return tests


def _check_layout(shape: Sequence[int], itemsize: int) -> None:
    if not 2 <= len(shape) <= TMA_MAX_RANK or max(shape) >= 2**31 or itemsize > 4:
        raise Mismatch(f"TMA takes 2 to {TMA_MAX_RANK} dimensions, each under 2**31, of elements of up to 4 bytes")
    if shape[-1] * itemsize % VECTOR_BYTES or math.prod(shape[1:]) * itemsize >= 2**40:
        raise Mismatch(f"TMA needs rows that are a multiple of {VECTOR_BYTES} bytes")


def _check_aligned(column: Affine, itemsize: int) -> None:
    """Only the axis along the tile's rows may move by less than a vector."""
    rest = column.divmod(VECTOR_BYTES // itemsize)[1]
    if rest.constant or list(rest.terms.values()) not in ([], [1]):
        raise Mismatch(f"TMA needs boxes that start at a multiple of {VECTOR_BYTES} bytes")
