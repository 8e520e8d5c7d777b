"""What the partition needs to know of a call. It is read off the call's own translation, so no table says it twice."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from metasched.compute.centring import with_pivots
from metasched.compute.definition import COSTLY, Definition
from metasched.compute.steepness import is_steep
from metasched.compute.tensor import placeholder
from metasched.ir.dtype import DType
from metasched.ir.expr import Buffer, Const, Op, Var, accesses, walk
from metasched.pytorch.aten.anchors import ANCHORS, Anchor, Results
from metasched.pytorch.aten.calls import AtenCall, dtype_for
from metasched.pytorch.aten.interpreter import Interpreter
from metasched.pytorch.aten.terms import Term, tensors_under
from metasched.pytorch.flow import operands_of, values_of
from metasched.pytorch.indices import stays_in_range
from metasched.pytorch.nodes import (
    Sizes,
    Unsupported,
    aten,
    dense_order,
    evaluated,
    extent_of,
    is_tensor,
    results_of,
    shape_at,
    shape_of,
    traced,
)
from metasched.workloads.registry import describe

_INSERTIONS = aten.slice_scatter.default, aten.select_scatter.default


class Traits(NamedTuple):
    size: int  # of its largest result
    anchor: Anchor | None
    rows: tuple[int, int] | None  # of its largest reduction: how many terms it has in all, and how many results
    reduced: tuple[int, ...]  # the dimensions of its first operand along which a reduction reads that
    is_elementwise: bool
    is_costly: bool
    is_steep: bool  # in its operands, as a comparison is
    centres: bool  # whether it subtracts a mean, for which it reads its operand many times
    is_checked: bool  # for indices that are out of range


def _plain_term(shape: tuple[int, ...], dtype: DType) -> Term:
    if 0 in shape:
        return Term.empty(shape, dtype)
    return Term.row_major(placeholder(shape, dtype))


def signature_of(node: Node, sizes: Sizes) -> str:
    """Calls with the same one have the same traits."""

    def described(each: Node) -> object:
        value = traced(each)
        return (shape_at(each, sizes), value.dtype, value.device, value.layout) if is_tensor(each) else size_of(each)

    def size_of(each: Node) -> int:
        if not isinstance(traced(each), int | torch.SymInt):
            raise Unsupported("a setting of it is dynamic")
        return evaluated(extent_of(traced(each)), sizes)

    return repr(
        (node.target, map_arg((node.args, node.kwargs), described), list(results_of(node)), stays_in_range(node))
    )


def traits_of(node: Node, sizes: Sizes) -> Traits:
    """Raises an error that says why, if the call cannot be translated."""
    _check_tensors(node)
    anchors: list[Anchor] = []

    def anchored(call: AtenCall) -> Results:
        anchors.append(anchor := ANCHORS[call.target](call))
        describe(anchor.op, anchor.keys | ({"dtype": anchor.operands[0][0].dtype} if anchor.factors else {}))
        return {number: _plain_term(*like) for number, like in call.used.items()} or _plain_term(call.shape, call.dtype)

    values = {
        x: _plain_term(shape_at(x, sizes), dtype_for(traced(x)))
        if is_tensor(x)
        else evaluated(extent_of(traced(x)), sizes)
        for x in node.all_input_nodes
    }
    (interpreter := Interpreter(values, sizes, anchored)).run([node, *results_of(node).values()])
    terms = [interpreter.values[value] for value in values_of(node)]
    stages = [x.definition for x in tensors_under(*(term.value for term in terms)) if x.body is not None]
    stages += [Definition((Buffer("", x.shape, x.dtype),), x.axes, x.axes, x.value) for x in terms]
    rows = [(each.points, each.buffer.size) for each in stages if each.reducer]
    indices = (index for each in stages for read in each.operands for index in read.indices)
    return Traits(
        max(term.size for term in terms),
        anchors[0] if anchors else None,
        max(rows, default=None),
        _reduced_dims(stages, [values[x] for x in operands_of(node)[:1]]),
        not rows and all(isinstance(index, Var) or index == Const(0) for index in indices),
        any(isinstance(x, Op) and x.name in COSTLY for each in stages for x in walk(each.body)),
        any(is_steep(each, each.reads) for each in stages),
        with_pivots(stages, ()) != tuple(stages),
        bool(interpreter.checks),
    )


def _reduced_dims(stages: list[Definition], operands: list[Any]) -> tuple[int, ...]:
    own = {read.buffer for term in operands for read in accesses(term.value)}
    reads = ((each, read) for each in stages for read in each.operands if read.buffer in own)
    return tuple({dim for each, read in reads for dim, index in enumerate(read.indices) if index in each.reduce_axes})


def _check_tensors(node: Node) -> None:
    results, operands = (list(map(traced, each)) for each in (filter(is_tensor, values_of(node)), operands_of(node)))
    dtypes = list(map(dtype_for, results + operands))
    if len({tensor.device for tensor in results + operands}) > 1 or node.kwargs.get("pin_memory"):
        raise Unsupported("its tensors are in several kinds of memory")
    if any(0 in shape_of(x) for x in filter(is_tensor, values_of(node))):
        raise Unsupported("a result of it is empty")
    if node.target in ANCHORS and not all(dtype.is_float for dtype in dtypes[: len(results) + 1]):
        raise Unsupported("it is of integers")


def _is_clamped_to_fit(node: Node, dtype: torch.dtype) -> bool:
    ends = node.args[1:] if node.target is aten.clamp.default else ()
    return len(ends) == 2 and all(isinstance(x, int | float) and abs(x) <= torch.finfo(dtype).max for x in ends)


def check_in_graph(node: Node, has_data: bool) -> None:
    """Raises an error that says why, if it must be left for something that its signature does not show."""
    for result in filter(is_tensor, values_of(node)):
        is_only_inserted = all(x.target in _INSERTIONS and x.args[0] is not result for x in result.users)
        if dense_order(result) is None and 0 not in shape_of(result) and not is_only_inserted:
            raise Unsupported("its result has gaps")
    if has_data and node.target in (aten._to_copy.default, aten.copy.default):
        source, dtype = traced(operands_of(node)[-1]), traced(node).dtype
        if source.is_floating_point() and not dtype.is_floating_point and dtype is not torch.bool:
            raise Unsupported("it casts to integers")  # what is out of range then gives what it does in eager
        is_rounded = dtype.is_floating_point and dtype.itemsize == 1 and source.dtype is not dtype
        if is_rounded and not _is_clamped_to_fit(operands_of(node)[-1], dtype):
            raise Unsupported("it casts to float8 what may not fit")
