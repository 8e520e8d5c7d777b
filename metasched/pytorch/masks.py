"""Takes from attention a constant mask that hides nothing, or just what a causal one does.

While a model is traced it cannot look at its mask, so it passes one, with which no kernel can skip tiles.
This works on Dynamo's graph, since PyTorch chooses its own kernel by the mask before there is an ATen graph.
"""

from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Interpreter, Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from metasched.pytorch.nodes import Unsupported, is_repeatable

_ATTENTION = torch.nn.functional.scaled_dot_product_attention
_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"


def drop_plain_masks(module: GraphModule) -> None:
    seen_by = cache(lambda mask: _seen(module, mask))
    for node in (node for node in module.graph.nodes if node.target is _ATTENTION):
        given = dict(zip(_PARAMETERS, node.args)) | node.kwargs
        if not isinstance(mask := given.get("attn_mask"), Node) or (seen := seen_by(mask)) is None:
            continue
        lengths = tuple(_example(given[name]).shape[-2] for name in ("query", "key"))
        if seen.all():
            node.args, node.kwargs = (), given | {"attn_mask": None}
        elif all(type(x) is int for x in lengths) and seen.shape[-2:] == lengths and _is_causal(seen):
            node.args, node.kwargs = (), given | {"attn_mask": None, "is_causal": True}
    module.recompile()


def _is_causal(seen: torch.Tensor) -> bool:
    return bool(torch.equal(seen, torch.ones_like(seen).tril()))


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _seen(module: GraphModule, mask: Node) -> torch.Tensor | None:
    """Which scores it leaves as they are. None unless it is a constant, and makes all others -∞."""
    calls = [mask]
    for call in calls:
        calls += [each for each in call.all_input_nodes if each not in calls]
    if any(call.op not in ("call_function", "call_method") for call in calls):
        return None
    interpreter = Interpreter(module)
    # Whatever fails here, the model may know how to do: it keeps its mask.
    with suppress(Exception), unset_fake_temporarily():
        others = (user for call in calls for user in call.users if user not in calls and user.target is not _ATTENTION)
        if any(others) and _is_written(module, calls):
            return None
        with _OnlyRepeatable():
            for call in sorted(calls):
                interpreter.env[call] = interpreter.run_node(call)
        if (value := interpreter.env[mask]).dtype is torch.bool:
            return value
        return value == 0 if ((value == 0) | value.isneginf()).all() else None
    return None


def _is_written(module: GraphModule, calls: list[Node]) -> bool:
    """Whether any call of the graph may write to the memory of these."""

    def tensors(nodes: Any) -> list[torch.Tensor]:
        return [x for x in tree_leaves(list(map(_example, nodes))) if isinstance(x, torch.Tensor)]

    memories = {x.untyped_storage()._cdata for x in tensors(calls)}
    is_opaque = any(isinstance(x.target, torch._ops.HigherOrderOperator) for x in module.graph.nodes)
    return is_opaque or any(x._version for x in tensors(module.graph.nodes) if x.untyped_storage()._cdata in memories)


class _OnlyRepeatable(TorchDispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Autocast, which is not on here, may change what is computed from floats.
        has_floats = any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in tree_leaves((args, kwargs)))
        if not is_repeatable(function) or (has_floats and not function.is_view):
            raise Unsupported
        return function(*args, **kwargs or {})
