"""Finds the calls that make a product's left factor from other products, row by row, as in attention."""

from collections.abc import Collection, Mapping

from torch.fx import Node

from metasched.hardware.atoms import WGMMA_MAX_N
from metasched.pytorch.aten.anchors import factors_of
from metasched.pytorch.flow import chain_of, maker_of, operands_of, producers_of, readers_of
from metasched.pytorch.nodes import aten, traced
from metasched.pytorch.traits import Traits

_MOST_CALLS = 24
_PRODUCTS = aten.mm.default, aten.bmm.default, aten.baddbmm.default
_SCALINGS = aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar


def chain_into(last: Node, traits: Mapping[Node, Traits], free: Collection[Node]) -> list[Node]:
    """With the copies that prepare their factors, which a chain reads wherever they lie. Empty if there is none."""
    anchor = traits[last].anchor
    assert anchor
    calls = [last] if anchor.op == "attention" else []
    if last.target in _PRODUCTS and anchor.keys["n"] <= WGMMA_MAX_N:
        calls = _fed_by_products(last, traits, free)
    pending = [_maker(factor) for call in calls if traits[call].anchor for factor in factors_of(call)]
    for node in pending:
        if node in free and node not in calls and _only_copies(node) and set(readers_of(node)) <= set(calls):
            calls.append(node)
            pending += producers_of(node)
    return calls


def source_of(factor: Node, calls: Collection[Node]) -> Node:
    """The call that makes it, before any copies among the calls."""
    node = _maker(factor)
    while node in calls and _only_copies(node):
        node = _maker(operands_of(node)[0])
    return node


def _fed_by_products(last: Node, traits: Mapping[Node, Traits], free: Collection[Node]) -> list[Node]:
    """With other reductions of the same rows. Nothing else may read a matrix between them, or it would be stored."""
    anchor, found = traits[last].anchor, [_maker(factors_of(last)[0])]
    assert anchor
    length, rows = anchor.keys["k"], anchor.keys.get("batch", 1) * anchor.keys["m"]
    for node in found:
        if node in free and not traits[node].anchor and len(found) < _MOST_CALLS:
            found += [each for each in producers_of(node) if each not in found]
    calls: list[Node] = []
    for node in sorted(each for each in found if each in free):
        size, first = traits[node].size, traits[node].anchor
        if first and node.target in _PRODUCTS and size == rows * length and first.keys["n"] == length:
            calls += [node] if first.keys["k"] <= WGMMA_MAX_N else []
        elif not first and set(producers_of(node)).intersection(calls):
            if size not in (rows, rows * length) or traits[node].rows not in (None, (rows * length, rows)):
                return []
            calls.append(node)
    for node in calls:
        readers = (each for each in readers_of(node) if each in free and not traits[each].anchor and each not in calls)
        if traits[node].size > rows and len(calls) < _MOST_CALLS:
            calls += [x for x in readers if traits[x].rows == (rows * length, rows) or _only_copies(x)]
    inside = {*calls, last}
    is_closed = all(set(readers_of(call)) <= inside for call in calls if traits[call].size > rows)
    are_factors = (_maker(factor) in inside for call in inside if traits[call].anchor for factor in factors_of(call))
    return [*calls, last] if found[0] in calls and is_closed and sum(are_factors) == 1 else []


def _maker(operand: Node) -> Node:
    return maker_of(chain_of(operand)[0])


def _only_copies(node: Node) -> bool:
    """It may also widen, or scale by a number."""
    if node.target in _SCALINGS:
        return len(operands_of(node)) == 1 and isinstance(by := node.args[1], int | float) and by > 0
    is_wider = node.target is aten._to_copy.default and traced(node).itemsize > traced(node.args[0]).itemsize
    return node.target is aten.clone.default or (is_wider and traced(node.args[0]).is_floating_point())
