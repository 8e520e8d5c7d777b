"""What is left of a workload at sizes where some tensors have no elements."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from metasched.compute.size import as_extent
from metasched.compute.tensor import Tensor, placeholder, stage
from metasched.compute.workload import Workload, moved
from metasched.errors import ArgumentError
from metasched.ir.expr import Access, Buffer, Const, Expr, Symbol, rewrite, zero
from metasched.ir.extent import shape_at
from metasched.ir.ranges import Ranges, guarded_nodes
from metasched.ir.simplify import simplify


class Remainder(NamedTuple):
    """A fixed workload, unless all outputs are empty, and the positions of its arguments among the original's."""

    workload: Workload | None
    inputs: list[int]
    outputs: list[int]


def without_empty_tensors(workload: Workload, values: Mapping[Symbol, int]) -> Remainder:
    """A reduction over nothing gives its identity."""
    extents = [shape_at(map(as_extent, each), values) for each in workload.extents]
    if min((extent for each in extents for extent in each), default=0) < 0:
        raise ArgumentError(f"these arrays are too small for {workload}: one of its sizes would be negative")
    given = zip(workload.inputs, extents)
    tensors: dict[Buffer, Tensor] = {x: placeholder(shape, x.dtype, x.name) for x, shape in given if all(shape)}
    constants: dict[Symbol, Expr] = {symbol: Const(value) for symbol, value in values.items()}

    identities: dict[Buffer, Expr] = {}

    def identity_if_empty(node: Expr) -> Expr | None:
        return identities.get(node.buffer) if isinstance(node, Access) else None

    def zero_if_empty(node: Expr) -> Expr | None:
        return zero(node.dtype) if isinstance(node, Access) and node.buffer not in tensors.values() else None

    for old, new in zip(workload.stages, extents[len(workload.inputs) :], strict=True):
        axes, names = [replace(axis, extent=n) for axis, n in zip(old.axes, new)], [x.name for x in old.buffers]
        if not all(new[: len(old.spatial_axes)]):
            continue
        if old.reducer and not all(new):
            for buffer, identity in zip(old.buffers, old.reducer.identity):
                (tensors[buffer],) = stage([buffer.name], axes[: len(old.spatial_axes)], [identity])
                identities[tensors[buffer]] = identity
            continue
        known = Ranges.of_extents({axis: axis.extent for axis in axes})
        terms = [simplify(rewrite(x, identity_if_empty), known) for x in moved(old, axes, tensors, constants)]
        for node, ranges in (pair for term in terms for pair in guarded_nodes(term, known)):
            if isinstance(node, Access) and zero_if_empty(node) and ranges.reachable:
                raise ArgumentError(f"{names[0]} needs an element of {node.buffer.name}, which has none")
        tensors.update(zip(old.buffers, stage(names, axes, [rewrite(x, zero_if_empty) for x in terms], old.reducer)))
    inputs, outputs = ([n for n, x in enumerate(side) if x in tensors] for side in (workload.inputs, workload.outputs))
    return Remainder(workload.with_tensors(tensors, workload.name) if outputs else None, inputs, outputs)
