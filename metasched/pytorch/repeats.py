"""Takes out calls that add nothing: one that equals an earlier one, or a copy that none could tell from its source."""

import operator
from collections.abc import Callable
from itertools import takewhile

from torch.fx import Graph, Node

from metasched.pytorch.nodes import aten, dense_order, is_aten, is_repeatable, name_of, results_of

_UNSAFE_VIEWS = "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk", "_unsafe_view"


def merge_repeats(graph: Graph) -> None:
    """PyTorch's own pass would merge some random calls too. Only calls before the first write are looked at."""
    first: dict[str, Node] = {}
    for node in list(takewhile(lambda node: not is_mutation(node), graph.nodes)):
        if is_repeatable(node.target) and not (results_of(node) or is_returned(node)):
            earlier = (
                node.args[0]
                if _is_idle_copy(node)
                else first.setdefault(repr((node.target, node.args, node.kwargs)), node)
            )
            if earlier is not node:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)


def _is_idle_copy(node: Node) -> bool:
    """As of a dropout that is switched off."""
    if node.target is not aten.clone.default or _reaches(node, lambda user: not _reads_values(user)):
        return False
    return dense_order(node) == dense_order(node.args[0]) is not None


def is_mutation(node: Node) -> bool:
    return bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))


def is_returned(node: Node) -> bool:
    """Then it keeps memory of its own, to which the caller may write."""
    return _reaches(node, lambda user: user.op == "output")


def _reads_values(node: Node) -> bool:
    """Whether it does not care where in its storage a tensor lies. AOTAutograd writes to inputs only at the end."""
    return (is_aten(node.target) or node.target is operator.getitem) and not needs_memory(node)


def needs_memory(node: Node) -> bool:
    return is_mutation(node) or "as_strided" in name_of(node)


def _reaches(node: Node, test: Callable[[Node], bool]) -> bool:
    return any(test(user) or (may_alias(user) and _reaches(user, test)) for user in node.users)


def may_alias(node: Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False) or name_of(node) in _UNSAFE_VIEWS
