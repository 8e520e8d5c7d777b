"""Keeps the peak of memory, which lies between the two passes, near the size of what is saved.

A run holds its inputs, its results and its arena throughout. So runs are short near that peak.
"""

import math
import operator
from collections.abc import Iterable
from typing import Any

from torch.fx import Graph, GraphModule, Node

from metasched.pytorch.flow import chain_of
from metasched.pytorch.mutations import aliases_of
from metasched.pytorch.nodes import is_tensor, traced

_MOST_RUNS, _LEAST_BYTES = 16, 2**24


def forward_ends(graph: Graph) -> set[Node]:
    """The calls after which a run of the forward graph should end."""
    made = {chain_of(x)[0] for x in graph.output_node().all_input_nodes if _is_sized(x)}
    return _ends(((x, traced(x).nbytes) for x in sorted(made, reverse=True) if x.op != "placeholder"), math.inf)


def backward_ends(graph: Graph) -> set[Node]:
    """Its runs stay short enough to free what was saved about as fast as the gradients pile up."""
    saved = (x for x in graph.find_nodes(op="placeholder") if _is_sized(x) and not x.name.startswith("primals"))
    ends = sorted(
        (max(user for x in aliases_of(node) for user in (x, *x.users)), traced(node).nbytes) for node in saved
    )
    return _ends(ends, max(sum(nbytes for _, nbytes in ends) // _MOST_RUNS, 4 * _LEAST_BYTES))


def _ends(sized: Iterable[tuple[Node, int]], most: float) -> set[Node]:
    """Going away from the peak, each run may hold half the room that those before it have made."""
    points, held, room = set[Node](), 0, 0
    for node, nbytes in sized:
        if (held := held + nbytes) >= min(max(room, _LEAST_BYTES), most):
            points.add(node)
            held, room = 0, room + held // 2
    return points


def _is_sized(node: Node) -> bool:
    return is_tensor(node) and bool(node.users) and not traced(node)._has_symbolic_sizes_strides


class Consuming:
    """Runs a module's graph, which it changes so that no reference to an input outlives its last use."""

    def __init__(self, module: GraphModule) -> None:
        graph, inputs = module.graph, module.graph.find_nodes(op="placeholder")
        with graph.inserting_before(next(iter(graph.nodes))):
            listed = graph.placeholder("listed_inputs")
            for number, node in enumerate(inputs):
                node.replace_all_uses_with(graph.call_function(operator.getitem, (listed, number)))
            graph.call_method("clear", (listed,))
        for node in inputs:
            graph.erase_node(node)
        module.recompile()
        self.consume = module.forward  # it empties the list that it is given

    def __call__(self, *inputs: Any) -> Any:
        return self.consume(list(inputs))
