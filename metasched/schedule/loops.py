"""Primitives that reshape and annotate a stage's loops."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from metasched.compute.definition import Axis, Definition
from metasched.hardware.resources import round_up
from metasched.ir.expr import (
    Access,
    Expr,
    Op,
    Var,
    is_zero,
    map_children,
    op,
    rewrite,
    substitute,
    unravel,
    variables,
    zero,
)
from metasched.ir.extent import at_most, ceil_div, extent_of, is_fixed
from metasched.ir.signatures import MAX_LANES
from metasched.ir.simplify import simplify
from metasched.ir.stmt import BINDINGS, PARALLEL, THREADS, UNROLLED, VECTORIZED
from metasched.ir.symbols import is_uniform
from metasched.schedule.recorder import Recorder, primitive, remembered
from metasched.stages.state import Choice, Digit, Illegal, Loop, Nest, Stage, positive, value_of, whole_loops


class LoopPrimitives(Recorder):
    @primitive
    def loops(self, stage: Stage) -> list[Loop]:
        """The stage's loops, the outermost first."""
        return list(self._state.nest(stage).loops)

    @primitive
    def split(self, loop: Loop, factors: Sequence[int | Choice | None]) -> list[Loop]:
        """Splits a loop into one for each factor, the outermost first.

        One factor may be None, which stands for as many as cover the loop; the tail is then masked.
        Of a dynamic extent, the factors are those at its sample, and the outermost then gets a run-time count.
        """
        nest = self._free(loop)
        sizes = [0 if factor is None else positive(factor, "a factor") for factor in factors]
        sizes = sizes if is_fixed(loop.extent) else _stretching(sizes, factors, int(loop.extent))
        if sizes.count(0) == 1:
            sizes[sizes.index(0)] = ceil_div(loop.extent, math.prod(filter(None, sizes)))
            digits = _padded(nest, loop, math.prod(sizes))
        elif sizes and math.prod(sizes) == loop.extent:
            digits = loop.digits
        else:
            raise Illegal(f"the factors must multiply to {loop.extent}, or exactly one must be None")
        parts = [Loop(loop.stage, part, size) for part, size in zip(_deal(digits, tuple(sizes)), sizes)]
        position = nest.loops.index(loop)
        nest.loops[position : position + 1] = parts
        return parts

    @primitive
    def pad_axis(self, loop: Loop, multiple: int | Choice) -> Loop:
        """Rounds a loop's extent up to a multiple. The added iterations are masked."""
        nest = self._free(loop)
        step = positive(multiple, "the multiple")
        extent = round_up(loop.extent, step)
        padded = Loop(loop.stage, _padded(nest, loop, extent), extent)
        nest.loops[nest.loops.index(loop)] = padded
        return padded

    @primitive
    def fuse(self, loops: Sequence[Loop]) -> Loop:
        """Joins adjacent loops, given from the outermost."""
        nest = self._same_kind(loops)
        position = nest.loops.index(loops[0])
        if nest.loops[position : position + len(loops)] != list(loops):
            raise Illegal("the loops must be adjacent and in order; reorder them first")
        digits = tuple([digit for loop in loops for digit in loop.digits])
        fused = Loop(nest.stage, digits, math.prod([loop.extent for loop in loops]))
        nest.loops[position : position + len(loops)] = [fused]
        return fused

    @primitive
    def reorder(self, loops: Sequence[Loop]) -> None:
        """Puts these loops in this order, in the places that they hold now."""
        nest = self._state.owner(loops[0]) if loops else None
        moved, order = set(loops), iter(loops)
        if nest is None or len(moved.intersection(nest.loops)) != len(loops):
            raise Illegal("it needs distinct, current loops of one stage")
        nest.loops = [next(order) if loop in moved else loop for loop in nest.loops]

    @primitive
    def merge_axes(self, loops: Sequence[Loop]) -> Loop:
        """Replaces whole axes by one, which may then be split anywhere, as a fused loop may not.

        Accesses find the old axes by division: this is how a convolution becomes a matrix product.
        """
        nest = self._same_kind(loops)
        old = self._whole_axes(loops)
        if len(loops) == 1:
            return loops[0]
        (loop,) = _replace_axes(nest, loops, *_merged(nest.definition, tuple(old)))
        places = unravel(loop.digits[0].axis, [axis.extent for axis in old])
        nest.scale = nest.scale and substitute(nest.scale, dict(zip(old, places)))
        return loop

    @primitive
    def split_axis(self, loop: Loop, inner: int | Choice) -> list[Loop]:
        """Replaces a whole axis by two, so that accesses which divide it by `inner` no longer need to.

        This is how the output channel of a grouped convolution becomes a group and a channel in it.
        """
        nest, size = self._free(loop), positive(inner, "the inner extent")
        (old,) = self._whole_axes([loop])
        if old.extent % size:
            raise Illegal(f"{size} does not divide the extent {old.extent}")
        return _replace_axes(nest, [loop], *_divided(nest.definition, old, size))

    @primitive
    def add_row_axis(self, stage: Stage) -> None:
        """Makes a matrix of one row of each vector, in a batch of products of vectors and matrices."""
        nest = self._state.nest(stage)
        before, factors = nest.definition, vector_and_matrix(nest.definition)
        if not factors or not self._state.is_untouched(nest):
            raise Illegal(f"{stage.name} must be such a batch, and unscheduled")
        vector, row = factors[0], Axis("row")
        last = [axis for axis in before.spatial_axes if axis in variables(vector)][-1]
        moved: dict[Var, Expr] = {last: last + row}
        axes = tuple(new for axis in before.axes for new in ((axis, row) if axis is last else (axis,)))
        body = rewrite(before.body, lambda node: substitute(node, moved) if node == vector else None)
        nest.definition = replace(
            before, axes=axes, indices=tuple(substitute(x, moved) for x in before.indices), body=body
        )
        nest.loops = whole_loops(stage, nest.definition)

    @primitive
    def extend_axis(self, loop: Loop, multiple: int | Choice) -> Loop:
        """Rounds a whole axis of a sum of products up to a multiple, with zeros in each factor.

        Unlike padding, this may come before `merge_axes`. A factor from `align_rows` has its zeros already.
        """
        nest, step = self._free(loop), positive(multiple, "the multiple")
        (old,), before = self._whole_axes([loop]), nest.definition
        if not old.reduces or not before.factors:
            raise Illegal("it needs a reduce axis of a sum of products")
        new = Axis(old.name, extent=round_up(old.extent, step), reduces=True)
        aligned = {each.buffer for each in self._state.producers(nest) if _zeros_from(each.definition) == old.extent}

        def extended(value: Expr) -> Expr:
            if not isinstance(value, Access):  # a product, or a cast
                return map_children(value, extended)
            has_zeros = (
                value.buffer in aligned and at_most(new.extent - value.buffer.shape[-1], 0) and value.indices[-1] is old
            )
            if has_zeros and old not in variables(*value.indices[:-1]):
                return value
            return op("select", op("lt", old, old.extent), value, zero(value.dtype))

        after = _over_axes(replace(before, body=extended(before.body)), [old], [new], [new])
        return _replace_axes(nest, [loop], after, [new])[0]

    @primitive
    def bind(self, loop: Loop, binding: str, *, extent_range: Sequence[int] | None = None) -> None:
        """Runs a loop across a GPU's blocks, virtual threads, threads or warpgroups.

        Threads may also share a reduce loop. A plan is rejected if the loop's extent is outside `extent_range`.
        """
        if binding not in BINDINGS:
            raise Illegal(f"the binding must be one of {', '.join(BINDINGS)}, not {binding!r}")
        low, high = map(value_of, (0, 0) if extent_range is None else extent_range)
        nest = self._mark(loop, binding)
        if extent_range is not None:
            nest.annotate(loop, extent_range=(low, high))

    @primitive
    def parallel(self, loop: Loop) -> None:
        """Runs a loop across a CPU's cores."""
        self._mark(loop, PARALLEL)

    @primitive
    def vectorize(self, loop: Loop) -> None:
        """Runs the innermost loop with vector instructions. A reduce loop gets an accumulator for each lane."""
        self._mark(loop, VECTORIZED)

    @primitive
    def unroll(self, loop: Loop) -> None:
        self._mark(loop, UNROLLED)

    @primitive
    def auto_unroll(self, loop: Loop, limit: int | Choice) -> None:
        """Inside `loop`, unrolls each loop that runs at most `limit` statements in all."""
        if not 0 <= value_of(limit) < 2**31:
            raise Illegal("the limit must be from 0 to 2**31")
        self._state.owner(loop).annotate(loop, unroll_limit=value_of(limit))

    @primitive
    def skip_masked(self, loop: Loop) -> None:
        """Leaves out the steps of a reduce loop in which a condition on indices makes every term an identity.

        The condition may be the stage's own, that of its factors' tiles, or that of its guests' epilogues.
        Those test for neither it nor padding in the steps in which nothing is hidden.
        """
        nest = self._state.owner(loop)
        if not loop.reduces or loop in nest.kinds:
            raise Illegal("it needs a serial reduce loop")
        nest.annotate(loop, skip_masked=True)

    @primitive
    def longest_first(self, loop: Loop) -> None:
        """Takes the tiles of a loop over blocks or cores so that those with the most steps come first."""
        nest = self._state.owner(loop)
        if loop is not nest.loops[0] or not nest.is_spread(loop):
            raise Illegal("it needs a stage's outermost loop, which is bound or parallel")
        nest.annotate(loop, longest_first=True)

    def _mark(self, loop: Loop, kind: str) -> Nest:
        nest = self._state.owner(loop)
        if loop in nest.kinds:
            raise Illegal(f"the loop is already {nest.kinds[loop]}")
        if loop.reduces and kind not in (UNROLLED, VECTORIZED, *THREADS):
            raise Illegal("the iterations of a reduce loop depend on each other; use rfactor, or bind it to threads")
        if kind == VECTORIZED and not at_most(loop.extent, MAX_LANES):
            raise Illegal(f"a vector has at most {MAX_LANES} lanes; split the loop first")
        nest.kinds[loop] = kind
        return nest

    def _free(self, loop: Loop) -> Nest:
        """The nest of a loop that may be replaced, since nothing refers to it yet."""
        nest = self._state.owner(loop)
        if loop in nest.kinds or loop in nest.loop_options:
            raise Illegal("the loop is already bound or annotated")
        for other in self._state.nests.values():
            if other.attach is loop or other.shared_loop is loop:
                raise Illegal(f"{other.stage.name} is attached to the loop; reshape loops before attaching")
        return nest

    def _same_kind(self, loops: Sequence[Loop]) -> Nest:
        nests = [self._free(loop) for loop in loops]
        if len({(loop.stage, loop.reduces) for loop in loops}) != 1:
            raise Illegal("it needs loops of one stage, all spatial or all reducing")
        return nests[0]

    def _whole_axes(self, loops: Sequence[Loop]) -> list[Axis]:
        axes, nest = [loop.digits[0].axis for loop in loops], self._state.owner(loops[0])
        parts = [loop for loop in nest.loops if any(digit.axis in axes for digit in loop.digits)]
        is_whole = all(x.digits == (Digit(axis, axis.extent, 1),) for x, axis in zip(loops, axes))
        if not is_whole or not len(set(axes)) == len(axes) == len(parts):
            raise Illegal("each loop must be a different, whole axis")
        if self._state.attached(nest):
            raise Illegal("it must come before stages are attached")
        return axes


def vector_and_matrix(definition: Definition) -> list[Access]:
    """Its factors, if it is a batch of products of such. Otherwise none."""
    used = {x: set(variables(x)).intersection(definition.spatial_axes) for x in definition.factors}
    factors = sorted(used, key=lambda factor: len(used[factor]))
    return factors if len(factors) == 2 and set() < used[factors[0]] < used[factors[1]] else []


def _zeros_from(producer: Definition) -> int | None:
    """The place in each of its rows from which there are only zeros."""
    match producer.body:
        case Op("select", (Op("lt", (axis, end)), _, other)) if is_zero(other) and is_uniform(end):
            return (
                extent_of(end) if not producer.reducer and producer.indices and axis is producer.indices[-1] else None
            )
    return None


@remembered
def _merged(before: Definition, old: tuple[Axis, ...]) -> tuple[Definition, list[Axis]]:
    extents = [axis.extent for axis in old]
    new = Axis("".join(axis.name for axis in old), extent=math.prod(extents), reduces=old[0].reduces)
    return _over_axes(before, old, [new], unravel(new, extents)), [new]


@remembered
def _divided(before: Definition, old: Axis, inner: int) -> tuple[Definition, list[Axis]]:
    parts = ("outer", old.extent // inner), ("inner", inner)
    new = [Axis(f"{old.name}_{part}", extent=extent, reduces=old.reduces) for part, extent in parts]
    after = _over_axes(before, [old], new, [new[0] * inner + new[1]])

    def resolve(node: Expr) -> Expr | None:
        return simplify(node, after.ranges) if isinstance(node, Op) and node.name in ("floordiv", "mod") else None

    return replace(after, body=rewrite(after.body, resolve)), new


def _over_axes(before: Definition, old: Sequence[Axis], new: list[Axis], values: Sequence[Expr]) -> Definition:
    """The `new` axes stand where the last of the `old` was. `values` are the old ones in terms of them."""
    known = dict[Var, Expr](zip(old, values))
    return replace(
        before,
        axes=tuple(x for axis in before.axes if axis not in old[:-1] for x in (new if axis is old[-1] else [axis])),
        indices=tuple(substitute(index, known) for index in before.indices),
        body=substitute(before.body, known),
    )


def _replace_axes(nest: Nest, loops: Sequence[Loop], definition: Definition, new: list[Axis]) -> list[Loop]:
    nest.definition = definition
    made = [Loop(nest.stage, (Digit(axis, axis.extent, 1),), axis.extent) for axis in new]
    nest.loops = [x for loop in nest.loops if loop not in loops[:-1] for x in (made if loop is loops[-1] else [loop])]
    return made


def _stretching(sizes: list[int], factors: Sequence[object], sample: int) -> list[int]:
    """Only the outermost is left open. One that is 1 whatever is decided only wraps the others, and stays so."""
    known, first = math.prod(filter(None, sizes)), next((n for n, x in enumerate(factors) if x != 1), len(sizes) - 1)
    if sizes.count(0) > 1 or (0 not in sizes and known != sample):
        return sizes
    return [0 if n == first else size or ceil_div(sample, known) for n, size in enumerate(sizes)]


def _padded(nest: Nest, loop: Loop, extent: int) -> tuple[Digit, ...]:
    """The digits of `loop`, stretched to `extent` iterations."""
    if extent == loop.extent:
        return loop.digits
    first = loop.digits[0]
    covered = math.prod(d.extent for other in nest.loops for d in other.digits if d.axis is first.axis)
    if len(loop.digits) > 1 or first.extent * first.stride != covered:
        raise Illegal("only the outermost part of one axis can be padded; use factors that divide, or merge_axes")
    return (first._replace(extent=extent),)


@lru_cache(maxsize=1 << 12)
def _deal(digits: tuple[Digit, ...], sizes: tuple[int, ...]) -> tuple[tuple[Digit, ...], ...]:
    """Hands out digits to loops of these sizes, from the innermost, cutting a digit where it must."""
    remaining, parts = list(digits), []
    for size in reversed(sizes[1:]):
        part: tuple[Digit, ...] = ()
        while size > 1 or not part:
            axis, extent, stride = remaining.pop()
            taken, larger = sorted((size, extent), key=lambda each: (not is_fixed(each), each))
            if larger % taken:
                raise Illegal("the factors cut across the axes of a fused loop; use merge_axes, not fuse")
            part, size = (Digit(axis, taken, stride), *part), size // taken
            if taken != extent or not remaining:
                remaining.append(Digit(axis, extent // taken, stride * taken))
        parts.append(part)
    return tuple(remaining), *reversed(parts)
