"""Gives a graph's sorts one form, and takes out those that only invert the order that another gave."""

import math
import operator

from torch.fx import Graph, Node

from metasched.pytorch.aten.calls import table
from metasched.pytorch.aten.sorting import SORTS, sort_with_ranks
from metasched.pytorch.flow import chain_of, maker_of
from metasched.pytorch.nodes import arguments_of, aten, inserted, results_of, shape_of, traced

_ORDER, _RANKS = 1, 2  # among the results
_RESHAPES = table({"alias detach reshape squeeze squeeze.dim squeeze.dims unsqueeze": None})


def simplify_sorts(graph: Graph) -> None:
    """A stable sort serves for any, and can be compared with PyTorch's."""
    for node in [node for node in graph.nodes if node.target in (aten.sort.default, aten.sort.stable)]:
        given = arguments_of(node)
        node.target, node.args = aten.sort.stable, (given["self"],)
        node.kwargs = {"stable": True, "dim": given["dim"], "descending": given["descending"]}
        if _inverts(node):
            _read_ranks(graph, node)


def _inverts(sort: Node) -> bool:
    """Whether it gives just the order of rows that are each the whole order of another sort."""
    order, *views = chain_of(sort.args[0])
    if (first := maker_of(order)).target not in SORTS or order.args[1] != _ORDER or not shape_of(order):
        return False
    dim: int | None = first.kwargs["dim"] % len(shape_of(order))
    for view in views:
        dim = None if dim is None else _moved(dim, view)
    if dim is None or sort.kwargs["descending"] or list(results_of(sort)) != [_ORDER]:
        return False
    return bool(dim == sort.kwargs["dim"] % len(shape_of(sort.args[0])))


def _moved(dim: int, view: Node) -> int | None:
    """The dimension of a view that is this one of what it views, at all sizes."""
    if view.target not in (*_RESHAPES, aten.permute.default, aten.transpose.int, aten.t.default):
        return None
    old, new = shape_of(view.args[0]), shape_of(view)
    if view.target in _RESHAPES:
        alike = (x for x in range(len(new)) if (new[x], math.prod(new[:x])) == (old[dim], math.prod(old[:dim])))
        return next(alike, None)
    dims = [each % len(old) for each in (view.args[1] if view.target is aten.permute.default else view.args[1:])]
    if view.target is aten.permute.default:
        return dims.index(dim)
    swapped = dims or [0, len(old) - 1]
    return sum(swapped) - dim if dim in swapped else dim


def _read_ranks(graph: Graph, sort: Node) -> None:
    """Their copy is dropped later, unless the caller gets it."""
    order, *views = chain_of(sort.args[0])
    if (first := maker_of(order)).target is not sort_with_ranks:
        first.target, first.kwargs = sort_with_ranks, {key: first.kwargs[key] for key in ("dim", "descending")}
        first.meta["val"] = *traced(first), traced(order)
        with graph.inserting_after(order):
            inserted(graph, traced(order), operator.getitem, first, _RANKS)
    ranks, result = results_of(first)[_RANKS], results_of(sort)[_ORDER]
    with graph.inserting_before(sort):
        for view in views:
            ranks = inserted(graph, traced(view), view.target, ranks, *view.args[1:])
        result.replace_all_uses_with(inserted(graph, traced(result), aten.clone.default, ranks))
    graph.erase_node(result)
    graph.erase_node(sort)
