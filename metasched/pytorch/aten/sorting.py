"""Sorts, which are all stable here."""

import math
from typing import Any

import torch

from metasched.compute.functions import cast
from metasched.compute.ranks import ranked, work_of
from metasched.compute.tensor import compute
from metasched.compute.value import Value
from metasched.ir.dtype import DType
from metasched.ir.expr import unravel
from metasched.ir.extent import is_fixed
from metasched.ir.loads import clamped
from metasched.pytorch.aten.calls import AtenCall, Meaning
from metasched.pytorch.aten.terms import Term, placed
from metasched.pytorch.nodes import Unsupported, aten

_MOST_WORK = 10**8  # comparisons: PyTorch's radix sort is faster than more would be


def sort_with_ranks(x: torch.Tensor, *, dim: int, descending: bool) -> tuple[torch.Tensor, ...]:
    """After the results of `sort`, the place to which each element goes."""
    values, order = x.sort(stable=True, dim=dim, descending=descending)
    positions = torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.dim() - 1 - dim % x.dim()))
    return values, order, torch.empty_like(order).scatter_(dim, order, positions.expand_as(order))


def _sorted(call: AtenCall) -> list[Term]:
    source = call.args[0]
    if not source.shape or source.dtype.is_float8:
        raise Unsupported("it is of a scalar, or of float8")
    along = (order := source.order).index(call.kwargs["dim"] % len(source.shape))
    extents = [source.shape[dim] for dim in order]
    before, after = extents[:along], extents[along + 1 :]
    shape = math.prod(before), extents[along], math.prod(after)
    if is_fixed(room := _MOST_WORK - work_of(shape)) and room < 1:
        raise Unsupported("it is too large")
    call.assumptions.append(room)

    def key(outer: Value, place: Value, inner: Value) -> Value:
        index = *unravel(outer.expr, before), place.expr, *unravel(inner.expr, after)
        value: Value = source[placed(list(map(Value, index)), order)]
        return value

    origins, ranks = ranked(shape, key, call.kwargs["descending"])
    results = (
        compute(shape, lambda a, i, b: key(a, Value(clamped(origins[a, i, b].expr, 0, shape[1] - 1)), b), "values"),
        compute(shape, lambda *index: cast(origins[index], DType.INT64), "indices"),
        compute(shape, lambda *index: cast(ranks[index], DType.INT64), "inverse"),
    )
    return [Term.in_memory(tensor, source.shape, order, tensor.dtype) for tensor in results]


SORTS: dict[Any, Meaning] = {aten.sort.stable: _sorted, sort_with_ranks: _sorted}
