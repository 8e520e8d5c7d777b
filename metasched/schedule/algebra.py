"""Primitives that rewrite reductions by the laws of algebra."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import TypeVar

from metasched.compute.definition import Axis, Definition, joined
from metasched.compute.laws import order_fault
from metasched.compute.separation import (
    Rescaling,
    distributed,
    factored_out,
    rescaling,
    with_common_scale,
    without_scale,
)
from metasched.errors import Mismatch
from metasched.hardware.resources import round_up
from metasched.ir.affine import affine
from metasched.ir.dtype import FLOAT32
from metasched.ir.expr import (
    Access,
    Buffer,
    Const,
    Expr,
    Var,
    accesses,
    cast,
    constant,
    flattened,
    map_children,
    op,
    rewrite,
    substitute,
    uncast,
    unravel,
    variables,
    zero,
)
from metasched.ir.extent import ceil_div, is_fixed
from metasched.ir.ranges import Ranges
from metasched.ir.reducer import built_in_reducer
from metasched.ir.simplify import simplify
from metasched.schedule.recorder import Recorder, primitive
from metasched.schedule.stages import guarded, operand_at
from metasched.stages.state import Choice, Illegal, Loop, Nest, Stage, positive, whole_loops

_LEAST_SCALE = 2.0**-30
_T = TypeVar("_T")


class AlgebraPrimitives(Recorder):
    @primitive
    def rfactor(
        self,
        stage: Stage,
        parts: int | Choice | None,
        *,
        interleave: bool = False,
        over: Loop | None = None,
        multiple: int = 1,
    ) -> Stage:
        """Adds a stage that reduces `parts` pieces of a reduction, and leaves this one to combine them.

        A piece is a run of the reduction's elements or, with `interleave`, every `parts`-th of them.
        With `over`, only that reduce loop is cut, and the pieces are the new stage's first axis, not its last.
        With None for `parts`, each of its iterations is a piece.
        Pieces may have a length that is a `multiple`. In a sum of products, each factor is then zero past the end.
        Sums that run online against a maximum are cut with it, and each piece of them reads its own piece of it.
        """
        nest = self._reduction(stage)
        if over is not None and (self._state.owner(over) is not nest or not over.reduces):
            raise Illegal(f"`over` must be a reduce loop of {stage.name}")
        if nest.definition.reducer and not nest.definition.reducer_name and order_fault(nest.definition.reducer):
            raise Illegal(f"the order of the terms of {stage.name} matters")
        if parts is None and not (over and len(nest.definition.reduce_axes) > 1 and multiple == 1):
            raise Illegal("only one of several reduce loops can have a piece for each iteration")
        count, unit = None if parts is None else positive(parts, "parts"), positive(multiple, "the multiple")
        readers = self._state.consumers(nest) if nest.definition.reducer_name == "max" else ()
        sums = {each: self._rescaling(each, nest, directly=True) for each in readers if each.is_online}
        if (sums and over) or not all(map(self._state.is_untouched, sums)):
            raise Illegal("a sum that runs online is cut with its maximum, along all axes, before it is scheduled")
        partial = self._cut(nest, count, unit, interleave, over)
        for total, online in sums.items():
            _against_pieces(total, self._cut(total, count, unit, interleave, None), online, partial.buffer)
            total.is_online = False
        return partial.stage

    def _cut(self, nest: Nest, parts: int | None, unit: int, interleave: bool, over: Loop | None) -> Nest:
        whole, reducer = nest.definition, nest.definition.reducer
        assert reducer
        cut = (over.digits[0].axis,) if over else whole.reduce_axes
        extents = [axis.extent for axis in cut]
        length = math.prod(extents)
        count = parts or int(length)
        steps_in_piece = round_up(ceil_div(length if interleave else int(length), count), unit)
        if not (is_fixed(length) or interleave):  # pieces keep their length, so that their positions stay linear
            count = ceil_div(length, steps_in_piece)
        part, step = Axis("part", extent=count), Axis("step", extent=steps_in_piece, reduces=True)
        position = part if not parts else step * count + part if interleave else part * step.extent + step
        is_linear = not parts or (unit > 1 and len(cut) == 1)  # as TMA and nested products need it
        places = [position] if is_linear else unravel(position, extents)
        values = [substitute(value, dict(zip(cut, places))) for value in whole.values]
        is_padded = length != count * step.extent
        if unit > 1 and whole.factors:
            values = [_factors_where(op("lt", position, length), values[0])]
        elif unit > 1 and is_padded and reducer.is_sums and len(factors := flattened(values[0], "mul")) == 2:
            masked = (op("select", op("lt", position, length), uncast(x), zero(uncast(x).dtype)) for x in factors)
            values = [op("mul", *(cast(new, old.dtype) for new, old in zip(masked, factors)))]
        elif is_padded:
            values = [op("select", op("lt", position, length), *pair) for pair in zip(values, reducer.identity)]
        own = (part, *whole.spatial_axes) if over else (*whole.spatial_axes, part)
        gone = cut[:-1] if parts else cut
        steps = tuple(step if axis is cut[-1] else axis for axis in whole.reduce_axes if axis not in gone)
        # The pieces of an online sum keep its dimensions, which are those of its maximum even if an axis was split.
        kept = [*zip(whole.indices, whole.buffer.shape), (part, count)]
        indices, shape = zip(*(kept if nest.is_online else ((axis, axis.extent) for axis in own)))
        pieces = tuple(Buffer(f"{b.name}_parts", shape, b.dtype) for b in whole.buffers)
        partial = Nest.of(Definition(pieces, own + steps, indices, joined(values), reducer))
        across = Axis("part", extent=count, reduces=True)
        reads = [buffer.at(*(across if axis is part else axis for axis in indices)) for buffer in pieces]
        nest.definition = replace(whole, axes=(*whole.spatial_axes, across), body=joined(reads))
        nest.loops = whole_loops(nest.stage, nest.definition)
        self._state.insert(partial, nest, after=False)
        return partial

    @primitive
    def factor_out(self, stage: Stage) -> Stage:
        """Takes the factors that all terms of a sum have in common out of it, into a stage after it, which it gives.

        They leave a cast to half precision only if what stays cannot lose range by that.
        """
        nest, (terms, applied) = self._rewritten(stage, factored_out)
        before = nest.definition
        total = Buffer(f"{stage.name}_unscaled", before.buffer.shape, before.buffer.dtype)
        nest.definition = replace(before, buffers=(total,), body=terms)
        self._state.insert(scaled := _elementwise(before, applied(total.at(*before.indices))), nest, after=True)
        return scaled.stage

    @primitive
    def scale_runs(self, stage: Stage) -> None:
        """Takes a sum's block scales out of its terms, which leaves a plain product of float8.

        It must then be tensorized: threads apply the scales as they add up each run of the tensor cores' products.
        """
        nest = self._reduction(stage)
        if not (parts := block_scaled(nest.definition)) or not {x.buffer for x in accesses(parts[1])} <= {
            *self.workload.inputs
        }:
            raise Illegal(f"{stage.name} must sum products of two float8 operands, and of scales that are inputs")
        nest.definition, nest.scale = replace(nest.definition, body=parts[0]), parts[1]

    @primitive
    def distribute(self, stage: Stage) -> list[Stage]:
        """Makes a sum of (a ± b) · v that of a · v. It gives a new sum of b · v, and the stage that joins the two."""
        nest, (name, bodies) = self._rewritten(stage, distributed)
        before = nest.definition
        first, second = (Buffer(f"{stage.name}_{n}", before.buffer.shape, before.buffer.dtype) for n in (1, 2))
        own: dict[Var, Axis] = {x: Axis(x.name, extent=x.extent, reduces=x.reduces) for x in before.axes}
        indices, body = tuple(substitute(index, own) for index in before.indices), substitute(bodies[1], own)
        other = Nest.of(Definition((second,), tuple(own.values()), indices, body, before.reducer))
        nest.definition = replace(before, buffers=(first,), body=bodies[0])
        joining = _elementwise(before, op(name, first.at(*before.indices), second.at(*before.indices)))
        self._state.insert(other, nest, after=True)
        self._state.insert(joining, other, after=True)
        return [other.stage, joining.stage]

    def _rewritten(self, stage: Stage, law: Callable[[Definition, list[Definition]], _T]) -> tuple[Nest, _T]:
        nest = self._reduction(stage)
        if nest.buffer.scope != "global" or not all(affine(index).is_linear for index in nest.definition.indices):
            raise Illegal(f"it must come before {stage.name} is cached, or its axes are merged")
        try:
            return nest, law(nest.definition, [each.definition for each in self._state.nests.values()])
        except Mismatch as error:
            raise Illegal(str(error)) from None

    @primitive
    def scale_last(self, maximum: Stage) -> None:
        """Takes a maximum of c · x, for a constant c > 0, as c times that of x. Its readers get c · (x - max(x))."""
        nest = source = self._reduction(maximum)
        if nest.definition.reducer_name != "max" or nest.buffer.dtype is not FLOAT32:
            raise Illegal(f"{maximum.name} is no maximum of floats")
        for each in self._state.producers(nest) if isinstance(nest.definition.body, Access) else ():
            if not each.definition.reducer and each.buffer is nest.definition.operands[0].buffer:
                source = each
        terms, scale = without_scale(source.definition.body)
        scaled, factor = {nest.buffer, source.buffer} if scale != 1 else set(), constant(scale, FLOAT32)

        def rescaled(node: Expr) -> Expr | None:
            if isinstance(node, Access):
                return node * factor if node.buffer in scaled else None
            return with_common_scale(node) if any(read.buffer is nest.buffer for read in accesses(node)) else None

        readers = {x for each in (nest, source) for x in self._state.consumers(each)} - {nest}
        bodies = {each: rewrite(each.definition.body, rescaled) for each in readers} | {source: terms}
        if all(body == each.definition.body for each, body in bodies.items()):
            raise Illegal(f"the terms of {maximum.name} have no constant factor")
        if not scaled.isdisjoint(self.workload.outputs) or not _LEAST_SCALE < scale < 1 / _LEAST_SCALE:
            raise Illegal(f"{maximum.name} and its terms must not be outputs, and the factor of a usual size")
        if not all(map(self._state.is_untouched, bodies)):
            raise Illegal(f"the readers of {maximum.name} and of its terms must be unscheduled")
        for each, body in bodies.items():
            each.definition = replace(each.definition, body=body)

    @primitive
    def run_online(self, stage: Stage, maximum: Stage) -> None:
        """Lets a sum read a maximum over the same terms while that still grows, and rescale itself when it does.

        Each term may use the maximum only in a factor exp(x - max(x)), itself or through elementwise stages.
        """
        nest = self._reduction(stage)
        self._rescaling(nest, self._state.nest(maximum))
        nest.is_online = True

    def _rescaling(self, total: Nest, maximum: Nest, directly: bool = False) -> Rescaling:
        following = [maximum, *self._state.descendants([maximum])]
        between = (each for each in self._state.nests.values() if not (directly and each in following))
        elementwise = (each.definition for each in between if not each.definition.reducer)
        try:
            found = rescaling(total.definition, (maximum.definition, *elementwise))
        except Mismatch as error:
            raise Illegal(str(error)) from None
        if others := [each.stage.name for each in following if found.reads.intersection(each.definition.buffers)]:
            raise Illegal(f"{total.stage.name} also reads {others[0]}, which waits for its maximum")
        return found

    @primitive
    def pick_by_reduction(self, stage: Stage, operand: int) -> Stage:
        """Adds a stage that finds the element which a read picks from each row, by going along the row.

        The index may be a constant, or come from data. This lets threads that hold a row hand over one element of it.
        """
        nest = self._state.nest(stage)
        before, read = nest.definition, operand_at(nest, operand)
        if not self._state.is_untouched(nest):
            raise Illegal(f"{stage.name} must be unscheduled")
        picks = picked_dims(read)
        if len(picks) != 1 or not read.dtype.is_float:
            raise Illegal(f"the read of {read.buffer.name} must be of floats, with one index that picks an element")
        along, used = Axis("column", extent=read.buffer.shape[picks[0]], reduces=True), variables(read)
        own: dict[Var, Axis] = {var: Axis(var.name, extent=var.extent) for var in used if isinstance(var, Axis)}
        wanted = rewrite(read.indices[picks[0]], lambda node: guarded(node, before.ranges))
        element = read.buffer.at(*(along if dim in picks else index for dim, index in enumerate(read.indices)))
        ranges = Ranges.of_extents({axis: axis.extent for axis in (*before.axes, along)})
        reducer = built_in_reducer("max", FLOAT32)  # unlike a sum, it keeps the sign of a zero
        value = cast(guarded(element, ranges) or element, FLOAT32)
        term, axes = op("select", op("eq", along, wanted), value, reducer.identity[0]), tuple(own.values())
        buffer = Buffer(f"{read.buffer.name}_picked", tuple(axis.extent for axis in axes), FLOAT32)
        picked = Nest.of(Definition((buffer,), (*axes, along), axes, substitute(term, own), reducer))
        body = rewrite(before.body, lambda node: cast(buffer.at(*own), read.dtype) if node == read else None)
        nest.definition = replace(before, body=body)
        self._state.insert(picked, nest, after=False)
        return picked.stage

    def _reduction(self, stage: Stage) -> Nest:
        nest = self._state.nest(stage)
        if not nest.definition.reducer or not self._state.is_untouched(nest):
            raise Illegal(f"{stage.name} must be a reduction whose loops are not yet scheduled")
        return nest


def _elementwise(total: Definition, value: Expr) -> Nest:
    """The stage that gives a sum's result from a value over its axes. It has an axis for each dimension."""
    axes = tuple(Axis(variables(index)[0].name, extent=n) for index, n in zip(total.indices, total.buffer.shape))
    digits = (
        (x, axis // stride) for index, axis in zip(total.indices, axes) for x, stride in affine(index).terms.items()
    )
    places: dict[Var, Expr] = {x: place % x.extent for x, place in digits if isinstance(x, Axis)}
    value = simplify(substitute(value, places), Ranges.of_extents({axis: axis.extent for axis in axes}))
    return Nest.of(Definition(total.buffers, axes, axes, value))


def block_scaled(total: Definition) -> tuple[Expr, Expr] | None:
    """The product of its float8 operands and that of its other factors, if those change along the sum."""
    factors = flattened(total.body, "mul") if total.reducer_name == "sum" else []
    operands = [x for x in factors if isinstance(uncast(x), Access) and uncast(x).dtype.is_float8]
    scales = [x for x in factors if x not in operands]
    if len(operands) != 2 or set(variables(*scales)).isdisjoint(total.reduce_axes):
        return None
    return op("mul", *operands), reduce(Expr.__mul__, scales)


def picked_dims(read: Access) -> list[int]:
    """Those whose index is a constant, or comes from data."""
    sizes = enumerate(zip(read.indices, read.buffer.shape))
    return [dim for dim, (index, size) in sizes if size > 1 and (isinstance(index, Const) or accesses(index))]


def _against_pieces(total: Nest, partial: Nest, online: Rescaling, maxima: Buffer) -> None:
    """Each piece of a sum reads the maximum of that piece, and is rescaled when the pieces are added up."""
    whole = next(read for read in partial.definition.operands if read.buffer is online.maximum.buffer)

    def from_piece(node: Expr) -> Expr | None:
        is_maximum = isinstance(node, Access) and node.buffer is whole.buffer
        return maxima.at(*node.children, partial.definition.spatial_axes[-1]) if is_maximum else None

    partial.definition = replace(partial.definition, body=rewrite(partial.definition.body, from_piece))
    own = maxima.at(*whole.indices, total.definition.reduce_axes[0])
    # A piece of -∞ alone has added up to NaN.
    piece = op("select", op("eq", own, constant(-math.inf, FLOAT32)), zero(FLOAT32), total.definition.body)
    total.definition = replace(total.definition, body=piece * online.factor(own - whole))


def _factors_where(condition: Expr, product: Expr) -> Expr:
    if isinstance(product, Access):
        return op("select", condition, product, zero(product.dtype))
    return map_children(product, lambda child: _factors_where(condition, child))
