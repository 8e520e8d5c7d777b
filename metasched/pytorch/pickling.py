"""Pickles what holds graphs. Traced values are left out, since they belong to one compilation's fake mode."""

import io
import pickle
from functools import reduce
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.node import map_aggregate, map_arg


def pickled(value: object) -> bytes:
    _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


class _Earlier:
    """An argument that is the result of the node at this place."""

    def __init__(self, place: int) -> None:
        self.place = place


class _Line(NamedTuple):
    op: str
    target: Any
    arguments: Any
    name: str


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """PyTorch's own way traces a module's code again, and knows no call of ours."""
        if isinstance(value, torch._ops.OpOverload):
            return _operator, (str(value),)
        if isinstance(value, GraphModule):
            names = [node.target for node in value.graph.find_nodes(op="get_attr")]
            return _module, ({name: attrgetter(name)(value) for name in names}, value.graph)
        if isinstance(value, Graph):
            places = {node: _Earlier(place) for place, node in enumerate(value.nodes)}
            lines = [_Line(x.op, x.target, map_arg((x.args, x.kwargs), places.__getitem__), x.name) for x in places]
            return _graph, (lines,)
        if isinstance(value, Node):
            return _node, (value.graph, value.name)
        return NotImplemented


def _operator(name: str) -> Any:
    return reduce(getattr, name.split("."), torch.ops)


def _module(attributes: dict[str, Any], graph: Graph) -> GraphModule:
    """Its code is generated only if it is called."""
    return _LazyGraphModule(attributes, graph)


def _graph(lines: list[_Line]) -> Graph:
    graph, nodes = Graph(), list[Node]()
    for op, target, arguments, name in lines:
        args, kwargs = map_aggregate(arguments, lambda x: nodes[x.place] if isinstance(x, _Earlier) else x)
        nodes.append(graph.create_node(op, target, args, kwargs, name))
    return graph


def _node(graph: Graph, name: str) -> Node:
    return next(node for node in graph.nodes if node.name == name)
