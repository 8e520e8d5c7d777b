"""Removes what tracing has added, or a model repeats in every layer."""

import operator
from collections.abc import Iterator

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from metasched.pytorch.nodes import arguments_of, is_aten, name_of, results_of


def remove_redundancy(graph: Graph) -> None:
    graph.eliminate_dead_code()
    if not any(getattr(getattr(node.target, "_schema", None), "is_mutable", False) for node in graph.nodes):
        _merge_repeats(graph)
        _drop_null_masks(graph)
        graph.eliminate_dead_code()


def _is_repeatable(node: Node) -> bool:
    return is_aten(node) and torch.Tag.nondeterministic_seeded not in node.target.tags and "empty" not in name_of(node)


def _merge_repeats(graph: Graph) -> None:
    """PyTorch's own pass knows only some of the random calls."""
    first: dict[str, Node] = {}
    for node in list(graph.nodes):
        if _is_repeatable(node) and not results_of(node) and not _is_returned(node):
            earlier = first.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if earlier is not node:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)


def _is_returned(node: Node) -> bool:
    """Then it keeps memory of its own, to which the caller may write."""
    views = (x for x in node.users if x.target is operator.getitem or getattr(x.target, "is_view", False))
    return any(user.op == "output" for user in node.users) or any(map(_is_returned, views))


def _drop_null_masks(graph: Graph) -> None:
    """While it is traced, a model cannot look whether its mask hides anything. Attention is faster with none."""
    is_null: dict[Node, bool] = {}
    for node in graph.nodes:
        if is_aten(node) and name_of(node).startswith("_scaled_dot_product") and list(results_of(node)) == [0]:
            for place, (name, mask) in enumerate(arguments_of(node).items()):
                if name in ("attn_bias", "attn_mask") and isinstance(mask, Node):
                    if mask not in is_null:
                        is_null[mask] = _is_always_zero(mask)
                    if is_null[mask]:
                        node.update_arg(place, None) if place < len(node.args) else node.update_kwarg(name, None)


def _is_always_zero(node: Node) -> bool:
    calls = set(_ancestry(node))
    if not all(map(_is_repeatable, calls)):
        return False
    values: dict[Node, torch.Tensor] = {}
    with unset_fake_temporarily():
        for call in sorted(calls):
            values[call] = call.target(*map_arg(call.args, values.get), **map_arg(call.kwargs, values.get))
        return bool(values[node].is_floating_point() and not values[node].any())


def _ancestry(node: Node) -> Iterator[Node]:
    seen, waiting = {node}, [node]
    while waiting:
        yield (each := waiting.pop())
        waiting += set(each.all_input_nodes) - seen
        seen.update(each.all_input_nodes)
