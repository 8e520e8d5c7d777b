"""The primitive that lets the taps of a sliding window share one tile."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

from metasched.compute.definition import Axis, Definition
from metasched.ir.affine import affine
from metasched.ir.dtype import INDEX
from metasched.ir.expr import (
    ZERO,
    Buffer,
    Expr,
    Var,
    cast,
    flattened,
    substitute,
    uncast,
    unravel,
    variables,
)
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import simplify
from metasched.schedule.recorder import Recorder, primitive, remembered
from metasched.stages.state import Illegal, Loop, Nest, whole_loops


class WindowPrimitives(Recorder):
    @primitive
    def slide(self, pixels: Sequence[Loop], tap: Loop) -> Loop:
        """Merges the axes of `pixels` so that each step of `tap` reads the same rows of a matrix, a little further on.

        One factor of a product must use the last of them and the tap only as `pixel + dilation * tap`. It becomes a
        stage with a row for each pixel of the padded lines. The results for that padding are computed and dropped.
        """
        nest = self._state.owner(tap)
        if not self._state.is_untouched(nest) or nest.definition.is_dynamic or len(nest.definition.buffers) > 1:
            raise Illegal(f"{nest.stage.name} must have one result, fixed sizes, and loops that are not yet scheduled")
        are_own = 0 < len(set(pixels).intersection(nest.loops)) == len(pixels)
        if not are_own or not tap.reduces or any(loop.reduces for loop in pixels):
            raise Illegal("it needs distinct spatial loops, and a reduce loop of the same stage")
        *axes, along = (loop.digits[0].axis for loop in (*pixels, tap))
        nest.definition, lines, row = _slid(nest.definition, tuple(axes), along)
        self._state.insert(Nest.of(lines), nest, after=False)
        made, kept = whole_loops(nest.stage, nest.definition), {loop.digits: loop for loop in nest.loops}
        nest.loops = [kept.get(loop.digits, loop) for loop in made]
        return nest.loops[nest.definition.axes.index(row)]


def dilation(value: Expr, pixel: Axis, tap: Axis) -> int:
    """How many pixels a step of the tap stands for, wherever `value` uses either. Otherwise 0."""
    pairs = set(_coefficients(_plainly(value, pixel, tap), pixel, tap)) - {(0, 0)}
    ratios = {by_tap // by_pixel if by_pixel and by_tap % by_pixel == 0 else 0 for by_pixel, by_tap in pairs}
    return ratios.pop() if len(ratios) == 1 and abs(min(ratios)) <= pixel.extent else 0


def spans_a_line(definition: Definition, pixel: Axis) -> bool:
    """Whether what comes after its last value is outside the result, and so can be dropped."""
    dims = zip(definition.indices, definition.buffer.shape)
    return any(affine(index).terms.get(pixel, 0) * pixel.extent == size for index, size in dims)


def _plainly(value: Expr, *axes: Axis) -> Expr:
    """Without the tests that always hold for these axes. The others stay, even if they have one value."""
    return simplify(value, Ranges.of_extents({axis: axis.extent for axis in axes}))


def _coefficients(node: Expr, *axes: Axis) -> Iterator[tuple[int, ...]]:
    terms = affine(node).terms if node.dtype is INDEX else {node: 1}
    yield tuple(terms.get(axis, 0) for axis in axes)
    yield from (each for term in terms for child in term.children for each in _coefficients(child, *axes))


@remembered
def _slid(before: Definition, pixels: tuple[Axis, ...], tap: Axis) -> tuple[Definition, Definition, Axis]:
    """The product, the stage of its factor, and the merged axis."""
    factors = flattened(before.body, "mul")
    users = [n for n, factor in enumerate(factors) if not set(pixels).isdisjoint(variables(factor))]
    if len(users) != 1 or not (gap := dilation(value := uncast(factors[users[0]]), pixels[-1], tap)):
        raise Illegal(f"just one factor may use the pixels, and {tap.name} must move it along {pixels[-1].name}")
    if not spans_a_line(before, pixels[-1]):
        raise Illegal(f"{pixels[-1].name} must run through a whole dimension of the result")
    reach = gap * (tap.extent - 1)
    extents = [*(axis.extent for axis in pixels[:-1]), pixels[-1].extent + abs(reach)]
    name = "".join(axis.name for axis in pixels)
    row, line = Axis(name, extent=math.prod(extents) - abs(reach)), Axis(name, extent=math.prod(extents))
    others = [axis for axis in before.axes if axis in variables(value) and axis not in (*pixels, tap)]
    axes = line, *(Axis(axis.name, extent=axis.extent) for axis in others)
    *outer, last = unravel(line, extents)
    own = dict[Var, Expr](zip((*pixels, *others, tap), (*outer, last + min(reach, 0), *axes[1:], ZERO)))
    lines = Buffer(f"{before.buffer.name}_lines", tuple(axis.extent for axis in axes), value.dtype)
    factors[users[0]] = cast(lines.at(row + tap * gap - min(reach, 0), *others), factors[users[0]].dtype)
    places = dict[Var, Expr](zip(pixels, unravel(row, extents)))
    after = replace(
        before,
        axes=tuple(row if axis is pixels[-1] else axis for axis in before.axes if axis not in pixels[:-1]),
        indices=tuple(substitute(index, places) for index in before.indices),
        body=reduce(Expr.__mul__, factors),
    )
    return after, Definition((lines,), axes, axes, substitute(_plainly(value, pixels[-1], tap), own)), row
