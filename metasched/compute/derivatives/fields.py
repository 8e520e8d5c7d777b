"""Tensors that are only expressions of their indices, and stages that read such in the place of others."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from metasched.compute.definition import Axis
from metasched.compute.derivatives.slopes import ONE, times
from metasched.compute.derivatives.transposition import ranges_of
from metasched.compute.tensor import Tensor, stage
from metasched.compute.workload import Workload
from metasched.errors import DefinitionError
from metasched.ir.dtype import FLOAT32
from metasched.ir.expr import Access, Buffer, Expr, Op, op, rewrite, substitute
from metasched.ir.ranges import Ranges
from metasched.ir.reducer import Reducer
from metasched.ir.simplify import simplify


class Field(NamedTuple):
    axes: Sequence[Axis]
    value: Expr

    @staticmethod
    def of(shape: Sequence[int], element: Callable[..., Expr]) -> "Field":
        axes = [Axis(f"i{dim}", extent=extent) for dim, extent in enumerate(shape)]
        return Field(axes, element(*axes))

    @staticmethod
    def reading(tensor: Buffer) -> "Field":
        return Field.of(tensor.shape, tensor.at)

    def at(self, *indices: Expr) -> Expr:
        return substitute(self.value, dict(zip(self.axes, indices, strict=True)))

    def stored(self, name: str, over: Sequence[Axis] = (), reducer: Reducer | None = None) -> Tensor:
        return new_stage([name], [*self.axes, *over], [self.value], reducer)[0]


def new_stage(
    names: Sequence[str], axes: Sequence[Axis], values: Sequence[Expr], reducer: Reducer | None
) -> list[Tensor]:
    """It has axes of its own, and simplified values."""
    own = [Axis(axis.name, extent=axis.extent, reduces=axis.reduces) for axis in axes]
    moved = [rewrite(substitute(value, dict(zip(axes, own))), _folded) for value in values]
    try:
        return stage(names, own, [_simplified(value, ranges_of(own)) for value in moved], reducer)
    except DefinitionError:  # a guard no longer shows plainly that an index is in bounds
        return stage(names, own, moved, reducer)


def _simplified(value: Expr, ranges: Ranges) -> Expr:
    """A scan keeps its mask, by which it is known."""
    match value:
        case Op("select", (Op("le", (Axis(reduces=True), Axis())) as mask, term, identity)):
            return op("select", mask, simplify(term, ranges.assuming(mask)), identity)
    return simplify(value, ranges)


def with_fields(workload: Workload, fields: Mapping[Buffer, Field]) -> list[Tensor]:
    """Its outputs, with these in the place of some of its inputs and stages."""
    fields, tensors = dict(fields), dict[Buffer, Tensor]()

    def replaced(node: Expr) -> Expr | None:
        return fields[node.buffer].at(*node.indices) if isinstance(node, Access) and node.buffer in fields else None

    for old in workload.stages:
        if not old.reads.isdisjoint(fields):
            values = [rewrite(value, replaced) for value in old.values]
            tensors |= zip(old.buffers, new_stage([x.name for x in old.buffers], old.axes, values, old.reducer))
            fields |= {buffer: Field.reading(tensors[buffer]) for buffer in old.buffers if buffer not in fields}
    return [tensors.get(output, output) for output in workload.outputs]


def _folded(node: Expr) -> Expr | None:
    """Without factors of 1, and without casts of what was only widened."""
    match node:
        case Op("mul", factors) if ONE in factors:
            return times(*factors)
        case Op("div", (top, bottom)) if bottom == ONE:
            return top
        case Op("cast", (Op("cast", (narrow,), wide),)) if wide is FLOAT32 and narrow.dtype is node.dtype:
            return narrow if narrow.dtype.is_narrow else None
    return None
