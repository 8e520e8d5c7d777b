"""A workload must treat all elements along a dynamic size alike and apart, so that it can be done in pieces."""

from collections.abc import Sequence

from metasched.compute.definition import Axis, Definition
from metasched.compute.size import Size
from metasched.errors import ArgumentError, DefinitionError
from metasched.ir.expr import Access, Buffer, Expr


def dynamic_sizes(inputs: Sequence[Buffer], stages: Sequence[Definition]) -> tuple[Size, ...]:
    """Those of a workload, which is checked to be separable along each."""
    given = [extent for tensor in inputs for extent in tensor.shape]
    sizes = {extent.name: extent for extent in given if isinstance(extent, Size)}
    for extent in (*given, *(axis.extent for stage in stages for axis in stage.axes)):
        if isinstance(extent, Size) and sizes.get(extent.name) != extent:
            raise DefinitionError(f"the size {extent.name} must be a dimension of an input, with one list of samples")
    for stage in stages if sizes else ():
        axes = [axis for axis in stage.axes if isinstance(axis.extent, Size)]
        if any(axis.reduces for axis in axes) or len({axis.extent for axis in axes}) < len(axes):
            raise DefinitionError(f"{stage.buffer.name} reduces over a dynamic size, or has one in two dimensions")
        _check_uses(stage.body, stage.buffer.name)
    return tuple(sizes.values())


def _check_uses(expr: Expr, label: str) -> None:
    if isinstance(expr, Axis) and isinstance(expr.extent, Size):
        raise DefinitionError(f"{label} can use its axis of the size {expr.extent!r} only to index such a dimension")
    for dim, child in enumerate(expr.children):
        if not (isinstance(expr, Access) and isinstance(size := expr.buffer.shape[dim], Size)):
            _check_uses(child, label)
        elif not isinstance(child, Axis) or child.extent != size:
            raise DefinitionError(f"{label} must index the dynamic size {size!r} with its own axis of that size alone")


def sizes_of_arrays(tensors: Sequence[Buffer], shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """The first dimension that has each dynamic size gives its value."""
    if [len(tensor.shape) for tensor in tensors] != list(map(len, shapes)):
        expected, found = [tensor.shape for tensor in tensors], list(map(tuple, shapes))
        raise ArgumentError(f"expected arrays of the shapes {expected}, not {found}")
    pairs = [pair for tensor, shape in zip(tensors, shapes) for pair in zip(tensor.shape, shape)]
    return {extent.name: int(found) for extent, found in reversed(pairs) if isinstance(extent, Size)}
