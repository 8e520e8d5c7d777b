"""Merges equal calls, such as the view that each layer makes of a shared input."""

import operator

from torch.fx import Graph, Node

from metasched.pytorch.nodes import is_repeatable, name_of, results_of


def merge_repeats(graph: Graph) -> None:
    """PyTorch's own pass would merge some random calls too."""
    if any(getattr(getattr(node.target, "_schema", None), "is_mutable", False) for node in graph.nodes):
        return
    first: dict[str, Node] = {}
    for node in list(graph.nodes):
        if is_repeatable(node.target) and not results_of(node) and not _is_returned(node):
            earlier = first.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if earlier is not node:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)


def _is_returned(node: Node) -> bool:
    """Then it keeps memory of its own, to which the caller may write."""
    return any(user.op == "output" or (_may_alias(user) and _is_returned(user)) for user in node.users)


def _may_alias(node: Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False) or "unsafe" in name_of(node)
