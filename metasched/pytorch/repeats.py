"""Merges equal calls, such as the view that each layer makes of a shared input."""

import operator

from torch.fx import Graph, Node

from metasched.pytorch.nodes import is_repeatable, results_of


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
    views = (x for x in node.users if x.target is operator.getitem or getattr(x.target, "is_view", False))
    return any(user.op == "output" for user in node.users) or any(map(_is_returned, views))
