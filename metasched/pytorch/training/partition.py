"""Decides what the forward graph saves and what the backward graph computes again, by PyTorch's min-cut partitioner."""

from typing import Any

from functorch.compile import min_cut_rematerialization_partition
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from metasched.pytorch.nodes import dense_order, is_pointwise
from metasched.pytorch.repeats import is_mutation, may_alias
from metasched.pytorch.training.attention import attention_gradients, shorten_attention_gradients
from metasched.pytorch.training.losses import rewrite_cross_entropies


def partitioned(joint: GraphModule, inputs: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
    graph = joint.graph
    shorten_attention_gradients(graph)
    rewrite_cross_entropies(graph)
    stable_topological_sort(graph)
    graph.eliminate_dead_code()
    _save_whole_tensors(graph)
    joint.recompile()
    forward, backward = min_cut_rematerialization_partition(joint, inputs, **settings)
    _hoist_elementwise(backward.graph)
    backward.recompile()
    return forward, backward


def _save_whole_tensors(graph: Graph) -> None:
    """A view with gaps, as Q is of one product for Q, K and V, would be copied for a kernel to read it."""
    for call in graph.find_nodes(op="call_function", target=attention_gradients):
        for view in (operands := call.all_input_nodes):
            if may_alias(view) and dense_order(view) is None:
                view.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
                operands.append(view.args[0])


def _hoist_elementwise(graph: Graph) -> None:
    """Autograd finishes one branch before the next. A product's epilogue can take only what follows it at once."""
    if any(map(is_mutation, graph.nodes)):
        return
    order = dict.fromkeys(graph.find_nodes(op="placeholder"))
    gradients = {node for node in order if node.name.startswith("tangents")}
    for node in graph.nodes:
        gradients.update([] if gradients.isdisjoint(node.all_input_nodes) else [node])

    def place(node: Node) -> None:
        for operand in (each for each in node.all_input_nodes if each not in order):
            place(operand)
        order[node] = None

    for first in graph.nodes:
        for node in (ready := [first]):
            place(node)
            users = (user for user in node.users if node in gradients and user not in order and _is_light(user))
            ready += [x for x in users if all(y in order for y in gradients.intersection(x.all_input_nodes))]
    output = graph.output_node()
    for node in (each for each in order if each is not output):
        output.prepend(node)


def _is_light(node: Node) -> bool:
    return may_alias(node) or is_pointwise(node)
