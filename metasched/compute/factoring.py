"""Gives the tensors of a workload the fewest dimensions in which its reads need no division.

Arrays are dense, so a shape is only a way to count through memory. Rules fuse stages that read each other axis by axis,
and a definition that is full of reshapes hides that. All tensors start flat here, and are cut where some read needs it.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce

from metasched.compute.definition import Axis, Definition, joined
from metasched.compute.tensor import Tensor, placeholder, stage
from metasched.compute.workload import Workload
from metasched.errors import DefinitionError
from metasched.ir.affine import affine
from metasched.ir.dtype import BOOL, INDEX
from metasched.ir.expr import (
    Access,
    Buffer,
    Expr,
    Op,
    Var,
    accesses,
    ravel,
    rewrite,
    row_major_strides,
    substitute,
    unravel,
    variables,
)
from metasched.ir.extent import extent_of
from metasched.ir.ranges import Ranges, guarded_nodes
from metasched.ir.simplify import simplify
from metasched.ir.symbols import is_uniform, split_term

Space = Buffer | Definition  # a tensor's elements, or the terms that a stage reduces
Cut = tuple[Space, int]  # where a dimension should end, as a stride


def factored(workload: Workload, fixed: Collection[Buffer] = (), keeps_interface: bool = False) -> Workload:
    """The tensors in `fixed`, which read no others, stay as they are. Their elementwise epilogues get their shape.
    With `keeps_interface`, the inputs and the outputs keep theirs.

    In a chain of products, stages that turn out the same become one, since a sum runs online against just one maximum.
    """
    shapes = _Shapes(workload, fixed, (*workload.inputs, *workload.outputs) if keeps_interface else ())
    while shapes.refine():
        pass
    try:
        return shapes.workload()
    except DefinitionError:  # the new indices cannot be proved to be in bounds
        return workload


class _Shapes:
    def __init__(self, workload: Workload, fixed: Collection[Buffer], kept: Collection[Buffer]) -> None:
        self._workload, self._fixed, self._pinned = workload, fixed, set(fixed)
        self._stages = [each for each in workload.stages if each.buffer not in fixed]
        self._has_products = any(each.reducer and each.is_product for each in self._stages)
        self._first = {buffer: each.buffer for each in self._stages for buffer in each.buffers}
        self._shapes: dict[Space, tuple[int, ...]] = {x: (x.size,) for x in (*workload.inputs, *self._first)}
        self._shapes |= {buffer: buffer.shape for buffer in fixed}
        for each in self._stages:
            terms = math.prod(axis.extent for axis in each.reduce_axes)
            self._shapes[each] = (terms,) if each.reducer else ()
            leaders = [
                x.buffer for x in each.operands if x.buffer in self._pinned and x.buffer.size == each.buffer.size
            ]
            if leaders and not each.reducer:
                self._shapes[each.buffer] = self._shapes[leaders[0]]
                self._pinned.add(each.buffer)
        self._shapes |= {self._first.get(x, x): x.shape for x in kept}
        self._pinned.update(self._first.get(x, x) for x in kept)

    def refine(self) -> bool:
        """Makes the cuts that the present shapes call for, and says whether there were any."""
        buffers = {x: x.reshaped(self._shape(x)) for x in self._shapes if isinstance(x, Buffer)}
        originals, before = {new: old for old, new in buffers.items()}, dict(self._shapes)
        restated = ((x, self._restated(x, map(self._to_cut_for, x.values), buffers)) for x in self._stages)
        cuts = [cut for each, (axes, values) in restated for cut in _cuts(each, axes, values, originals)]
        for space, stride in cuts:
            space = self._first.get(space, space) if isinstance(space, Buffer) else space
            if space not in self._pinned:
                self._shapes[space] = _cut(self._shapes[space], stride)
        return self._shapes != before

    def workload(self) -> Workload:
        old = self._workload
        made: dict[Buffer, Tensor] = {x: placeholder(self._shape(x), x.dtype, x.name) for x in old.inputs}
        made |= {x: x for x in self._fixed if isinstance(x, Tensor)}
        known: dict[object, list[Tensor]] = {}
        for each in self._stages:
            axes, values = self._restated(each, each.values, dict(made))
            may_merge = self._has_products and set(old.outputs).isdisjoint(each.buffers)
            key = replace(each, axes=tuple(axes), indices=(), body=joined(values)).meaning if may_merge else each
            if key not in known:
                known[key] = stage([buffer.name for buffer in each.buffers], axes, values, each.reducer)
            made |= zip(each.buffers, known[key])
        return old.with_tensors(made, old.name)

    def _to_cut_for(self, value: Expr) -> Expr:
        """A product's axes stay whole under a mask with a pattern, or its tiles would be as small as the pattern."""
        return rewrite(value, _as_unknown) if self._has_products else value

    def _shape(self, buffer: Buffer) -> tuple[int, ...]:
        return self._shapes[self._first.get(buffer, buffer)]

    def _restated(
        self, old: Definition, values: Iterable[Expr], buffers: dict[Buffer, Buffer]
    ) -> tuple[list[Axis], list[Expr]]:
        """The stage's axes, and values over them, in the present shapes."""
        spatial = [Axis(f"i{dim}", extent=n) for dim, n in enumerate(self._shapes[old.buffer])]
        reducing = [Axis(f"r{dim}", extent=n, reduces=True) for dim, n in enumerate(self._shapes[old])]
        places: dict[Var, Expr] = {}
        for was, now in (old.spatial_axes, spatial), (old.reduce_axes, reducing):
            places |= zip(was, unravel(ravel(now, _extents(now)), _extents(was)))

        def moved(node: Expr) -> Expr | None:
            if not isinstance(node, Access):
                return None
            return (new := buffers[node.buffer]).at(*unravel(ravel(node.indices, node.buffer.shape), new.shape))

        ranges = _ranges(axes := spatial + reducing)
        places = {axis: simplify(place, ranges) for axis, place in places.items()}
        return axes, [simplify(rewrite(substitute(value, places), moved), ranges) for value in values]


def _as_unknown(node: Expr) -> Expr | None:
    """For a test of blocks, as i // 64 < j // 64, or a periodic one, as (i - j) % 2 == 0 or j % 8 < 2."""
    if not (isinstance(node, Op) and node.name in ("lt", "le", "eq", "ne") and node.args[0].dtype is INDEX):
        return None
    terms = affine(node.args[0] - node.args[1]).terms
    names = {term.name if isinstance(term, Op) else None for term in terms}
    is_of_blocks = "floordiv" in names and len(variables(*terms)) > 1
    is_periodic = names == {"mod"}
    return Var("mask", BOOL) if (is_of_blocks or is_periodic) and not accesses(node) else None


def _cuts(old: Definition, axes: list[Axis], values: list[Expr], originals: dict[Buffer, Buffer]) -> Iterator[Cut]:
    """An axis is cut where it is divided, and a tensor where an index of it is a sum of digits."""
    starts: dict[Expr, Cut] = {}
    for space, reduces in (old.buffer, False), (old, True):
        own = [axis for axis in axes if axis.reduces == reduces]
        starts |= {axis: (space, stride) for axis, stride in zip(own, row_major_strides(_extents(own)))}
    for node, ranges in (each for value in values for each in guarded_nodes(value, _ranges(axes))):
        match node:
            case Op("floordiv" | "mod", (dividend, by)) if is_uniform(by):
                for term, scale in _scales(dividend).items():
                    if term in starts and (divisor := extent_of(by)) % scale == 0:
                        yield (
                            starts[term][0],
                            starts[term][1] * (divisor // scale if divisor > 0 else -divisor // scale),
                        )
            case Access(buffer, indices):
                for index, stride in zip(indices, row_major_strides(buffer.shape)):
                    scales = _scales(index)
                    for scale in sorted(set(scales.values()) - {1}):
                        if _scales(simplify(index // scale, ranges)).keys() <= scales.keys():
                            yield originals[buffer], stride * scale


def _scales(index: Expr) -> dict[Expr, int]:
    """By how much, up or down, each varying term of it counts."""
    split = ((*split_term(term), abs(scale)) for term, scale in affine(index).terms.items())
    return {reduce(Expr.__mul__, rest): extent_of(sizes.form.expr()) * scale for rest, sizes, scale in split if rest}


def _cut(shape: tuple[int, ...], stride: int) -> tuple[int, ...]:
    """The same shape, unless some dimension can be split evenly at this stride."""
    for dim, (extent, step) in enumerate(zip(shape, row_major_strides(shape))):
        if stride not in (step, step * extent) and stride and stride % step == 0 and step * extent % stride == 0:
            return (*shape[:dim], step * extent // stride, stride // step, *shape[dim + 1 :])
    return shape


def _extents(axes: Sequence[Axis]) -> list[int]:
    return [axis.extent for axis in axes]


def _ranges(axes: Sequence[Axis]) -> Ranges:
    return Ranges.of_extents({axis: axis.extent for axis in axes})
