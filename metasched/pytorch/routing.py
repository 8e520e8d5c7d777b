"""Finds the calls of a layer of experts: products of the same groups of rows, and what gathers and adds up those."""

from collections.abc import Collection, Mapping

from torch.fx import Node

from metasched.pytorch.aten.calls import table
from metasched.pytorch.aten.grouped import routes_rows
from metasched.pytorch.flow import chain_of, maker_of, producers_of, readers_of
from metasched.pytorch.traits import Traits

_GATHERS = table({"index.Tensor index_select clone": None})
_ADDING = table({"index_add index_put": None})
_MOST_ADDED = 16  # rows into one


def gathers_before(product: Node, free: Collection[Node]) -> list[Node]:
    """Those that only it, or products beside it, read."""
    found = [product]
    while (node := _source(found[-1])) in free and node.target in _GATHERS:
        if not all(reader in found or _has_groups_of(product, reader) for reader in readers_of(node)):
            break
        found.append(node)
    return found[1:]


def beside(product: Node, free: Collection[Node]) -> list[Node]:
    """The products of the same rows in the same groups, as in a gated MLP."""
    return [
        x for x in product.args[0].users if x in free and x.args[0] is product.args[0] and _has_groups_of(product, x)
    ]


def goes_on(first: Node, traits: Mapping[Node, Traits], node: Node, calls: Collection[Node]) -> bool:
    """Whether a reader of the calls can work on their rows as the kernels leave them, sorted into tiles."""
    if traits[node].anchor:
        is_fed = [maker_of(chain_of(x)[0]) in calls for x in node.args[:2]] == [True, False]
        return _has_groups_of(first, node) and is_fed
    if node.target in _ADDING:
        return _source(node) not in calls and not any(traits[call].rows for call in calls)
    if rows := traits[node].rows:
        is_gathered = any(call.target in _GATHERS for call in calls)
        return is_gathered and rows[0] <= _MOST_ADDED * rows[1] and not any(traits[x].rows for x in calls)
    if node.target in _GATHERS:
        return [each for each in producers_of(node) if each in calls] == [_source(node)]
    return traits[node].is_elementwise


def _source(node: Node) -> Node:
    return maker_of(chain_of(node.args[0])[0])


def _has_groups_of(product: Node, other: Node) -> bool:
    return routes_rows(other) and other.args[2:3] == product.args[2:3]
