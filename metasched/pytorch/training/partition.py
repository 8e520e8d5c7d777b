"""Decides what the forward graph saves and what the backward graph computes again, by PyTorch's min-cut partitioner."""

from collections.abc import Iterable, Iterator, Set
from typing import Any

from functorch.compile import min_cut_rematerialization_partition
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from metasched.pytorch.aten.anchors import ANCHORS
from metasched.pytorch.flow import producers_of, readers_of
from metasched.pytorch.mutations import aliases_of, writes_to_inputs
from metasched.pytorch.nodes import aten, dense_order, is_pointwise, is_tensor, traced
from metasched.pytorch.repeats import is_mutation, may_alias
from metasched.pytorch.training.attention import attention_gradients, shorten_attention_gradients
from metasched.pytorch.training.losses import rewrite_cross_entropies
from metasched.pytorch.training.saving import save_less

_PRODUCTS = aten.mm.default, aten.bmm.default


def partitioned(joint: GraphModule, inputs: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
    graph = joint.graph
    shorten_attention_gradients(graph)
    rewrite_cross_entropies(graph)
    save_less(graph)
    _put_in_order(graph, graph.nodes)
    graph.eliminate_dead_code()
    _save_whole_tensors(graph)
    _save_what_writes_would_change(graph)
    joint.recompile()
    forward, backward = min_cut_rematerialization_partition(joint, inputs, **settings)
    if not any(map(is_mutation, backward.graph.nodes)):
        gradients = _gradients(backward.graph)
        _put_in_order(backward.graph, _with_smaller_products_first(backward.graph, gradients))
        _put_in_order(backward.graph, _with_elementwise_early(backward.graph, gradients))
    backward.recompile()
    return forward, backward


def _save_whole_tensors(graph: Graph) -> None:
    """A view with gaps, as Q is of one product for Q, K and V, would be copied for a kernel to read it."""
    for call in graph.find_nodes(op="call_function", target=attention_gradients):
        for view in (operands := call.all_input_nodes):
            if may_alias(view) and dense_order(view) is None:
                view.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
                operands.append(view.args[0])


def _save_what_writes_would_change(graph: Graph) -> None:
    """The partitioner would compute a value again from an input that has been written to since."""
    written = [write.args[0] for write in writes_to_inputs(graph)]
    # One that needs a gradient is written to after the graph, from a result.
    later = [x.mutated_input for x in graph.output_node().meta.get("desc", ()) if hasattr(x, "mutated_input")]
    written += [node for node in graph.find_nodes(op="placeholder") if node.meta.get("desc") in later]
    for source in written:
        for reader in (user for alias in aliases_of(source) for user in alias.users):
            if is_tensor(reader) and not (may_alias(reader) or is_mutation(reader)):
                reader.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _put_in_order(graph: Graph, calls: Iterable[Node]) -> None:
    """An operand that would come too late is moved up. Were its reader to wait, the others would stay in memory."""
    order, output = dict.fromkeys(graph.find_nodes(op="placeholder")), graph.output_node()

    def place(node: Node) -> None:
        for operand in (each for each in node.all_input_nodes if each not in order):
            place(operand)
        order[node] = None

    for call in calls:
        place(call)
    for node in (each for each in order if each is not output):
        output.prepend(node)


def _with_smaller_products_first(graph: Graph, gradients: set[Node]) -> Iterator[Node]:
    """Of two that read one gradient, that for the weights frees what was saved, and makes room for the other."""
    for node in graph.nodes:
        if node.target in _PRODUCTS:
            shared = gradients.intersection(producers_of(node))
            others = (x for each in sorted(shared) for x in readers_of(each) if x.target in _PRODUCTS)
            ready = (x for x in others if gradients.intersection(producers_of(x)) <= shared)
            yield from (x for x in ready if statically_known_true(traced(x).numel() < traced(node).numel()))
        yield node


def _with_elementwise_early(graph: Graph, gradients: set[Node]) -> Iterator[Node]:
    """Autograd finishes one branch before the next. A product's epilogue can take only what follows it at once."""
    done = set(graph.find_nodes(op="placeholder"))
    for first in graph.nodes:
        for node in (ready := [first]):
            yield node
            done.add(node)
            users = (user for user in node.users if user in gradients and user not in done and _is_light(user))
            ready += [x for x in users if not any(y in gradients or y.target in ANCHORS for y in _missing(x, done))]


def _gradients(graph: Graph) -> set[Node]:
    """All that depends on the gradients of the results."""
    found = {node for node in graph.find_nodes(op="placeholder") if node.name.startswith("tangents")}
    for node in graph.nodes:
        found.update([] if found.isdisjoint(node.all_input_nodes) else [node])
    return found


def _missing(node: Node, done: Set[Node]) -> Iterator[Node]:
    """The calls that must yet come before it."""
    for each in (found := [node]):
        operands = [x for x in each.all_input_nodes if x not in done and x not in found]
        found += operands
        yield from operands


def _is_light(node: Node) -> bool:
    return may_alias(node) or is_pointwise(node)
