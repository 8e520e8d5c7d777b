"""Finds the calls whose indices are in range whatever the inputs are, since the graph itself makes them."""

import math
import operator

import sympy
import torch
from torch.fx import Node

from metasched.pytorch.aten.calls import table
from metasched.pytorch.aten.sorting import SORTS
from metasched.pytorch.flow import chain_of
from metasched.pytorch.nodes import Extent, arguments_of, aten, extent_of, shape_of, traced

_WITH_POSITIONS = table({"topk max.dim min.dim": None})
_POSITIONS = table({"argmax argmin": None})
_COUNTS = table({"arange arange.start arange.start_step": None})
_QUOTIENTS = table({"floor_divide div.Tensor_mode div.Scalar_mode": None})
_MOVES = table({"clone _to_copy gather index.Tensor index_select": None})
_ALONG_ONE = table({"gather index_add index_copy index_select scatter.src scatter.value scatter_add": None})
_ALONG_SEVERAL = table({"index.Tensor index_put": None})


def stays_in_range(call: Node) -> bool:
    """Whether it takes indices, and none can be negative or too large."""
    if call.target in _ALONG_SEVERAL:
        indexed = [(dim, each) for dim, each in enumerate(call.args[1]) if each is not None]
    elif call.target in _ALONG_ONE:
        indexed = [call.args[1:3]]
    elif call.target is aten.embedding.default:
        indexed = [(0, call.args[1])]
    else:
        return False
    shape = shape_of(call.args[0])
    return bool(shape) and all(_is_at_most(_end_of(indices), shape[dim]) for dim, indices in indexed)


def _is_at_most(end: Extent | None, limit: Extent) -> bool:
    return end is not None and bool(sympy.sympify(limit - end).is_nonnegative)


def _end_of(tensor: Node) -> Extent | None:
    """A number that all its elements are below, if they are known to be integers that are not negative."""
    source = chain_of(tensor)[0]
    if traced(source).dtype not in (torch.int32, torch.int64):
        return None
    return end if _fits(end := _end_before_wrapping(source), source) else None


def _fits(number: Extent | None, tensor: Node) -> bool:
    return traced(tensor).dtype is torch.int64 or _is_at_most(number, 2**31 - 1)


def _end_before_wrapping(node: Node) -> Extent | None:
    if node.target is operator.getitem:
        call, number = node.args
        return _length(call) if number and call.target in SORTS | _WITH_POSITIONS else None
    if node.target in _POSITIONS:
        return _length(node)
    if node.target in _COUNTS:
        given = arguments_of(node)
        is_rising = _is_at_least(given.get("start", 0), 0) and _is_at_least(given.get("step", 1), 1)
        return _integer(given["end"]) if is_rising else None
    if node.target in _MOVES:
        return _end_of(node.args[0])
    if node.target is aten.remainder.Scalar and _is_at_least(node.args[1], 1):
        return _integer(node.args[1])
    if node.target in _QUOTIENTS and _is_at_least(node.args[1], 1) and (end := _end_of(node.args[0])) is not None:
        divisor = _integer(node.args[1])
        return sympy.ceiling(sympy.sympify(end) / divisor) if _fits(divisor, node) else None
    return None


def _length(call: Node) -> Extent:
    """Of the rows in which it finds positions."""
    dim, shape = (call.kwargs if call.target in SORTS else arguments_of(call))["dim"], shape_of(call.args[0])
    return shape[dim] if shape and dim is not None else math.prod(shape)


def _integer(number: object) -> Extent | None:
    value = traced(number) if isinstance(number, Node) else number
    return extent_of(value) if isinstance(value, int | torch.SymInt) else None


def _is_at_least(number: object, least: int) -> bool:
    return (value := _integer(number)) is not None and _is_at_most(least, value)
