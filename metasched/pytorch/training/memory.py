"""Lets a backward graph free what was saved as it goes, while the gradients that it returns pile up."""

import operator
from typing import Any

from torch.fx import Graph, GraphModule, Node

from metasched.pytorch.mutations import aliases_of
from metasched.pytorch.nodes import is_tensor, traced

_MOST_RUNS, _LEAST_BYTES = 16, 2**26


def release_points(graph: Graph) -> set[Node]:
    """The calls after which a run should end, since it holds all its inputs until then."""
    saved = (x for x in graph.find_nodes(op="placeholder") if is_tensor(x) and not x.name.startswith("primals"))
    fixed = (x for x in saved if x.users and not traced(x)._has_symbolic_sizes_strides)
    ends = sorted(
        (max(user for x in aliases_of(node) for user in (x, *x.users)), traced(node).nbytes) for node in fixed
    )
    points, held, freed = set[Node](), 0, 0
    usual = max(sum(nbytes for _, nbytes in ends) // _MOST_RUNS, _LEAST_BYTES)
    for last, nbytes in ends:
        # Memory is at its peak at first, so the runs grow only with the room that earlier ones have made.
        if (held := held + nbytes) >= min(max(freed, _LEAST_BYTES // 4), usual):
            points.add(last)
            held, freed = 0, freed + held
    return points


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
