"""Gives the backward calls of PyTorch's fused attention one form, without the tensors that only dropout needs."""

from typing import Any

import torch
from torch.fx import Graph, Node

from metasched.pytorch.nodes import arguments_of, has_fixed_shape, is_tensor, results_of, shape_of, traced

_FLASH = "_scaled_dot_product_flash_attention"
_OTHERS = "_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention", f"{_FLASH}_for_cpu"
# Whether a causal mask lets the last query see the last key. Otherwise the first sees only the first.
ENDS_TOGETHER = {_FLASH: True, **dict.fromkeys(_OTHERS, False)}
_TENSORS = "query", "key", "value", "out", "logsumexp"


def attention_gradients(name: str, operands: dict[str, Any], unread: dict[str, Any]) -> Any:
    """The backward call of the attention of this name. `unread` describes tensors of which any values will do."""
    blanks = {key: torch.zeros(shape, dtype=dtype, device=device) for key, (shape, dtype, device) in unread.items()}
    return getattr(torch.ops.aten, f"{name}_backward").default(**operands, **blanks)


def shorten_attention_gradients(graph: Graph) -> None:
    """The forward call then needs to give only its result and its log-sum-exp."""
    for name in ENDS_TOGETHER:
        for node in graph.find_nodes(op="call_function", target=getattr(torch.ops.aten, f"{name}_backward").default):
            given = arguments_of(node)
            kept = {next(iter(given)), *_TENSORS, "attn_bias", "attn_mask"}
            others = {key: x for key, x in given.items() if key not in kept and is_tensor(x)}
            are_fixed = all(map(has_fixed_shape, others.values()))
            if are_fixed and not given["dropout_p"] and 3 not in results_of(node):  # the gradient of a bias
                operands = {key: x for key, x in given.items() if key not in others}
                unread = {key: _described(x) for key, x in others.items()}
                with graph.inserting_before(node):
                    short = graph.call_function(attention_gradients, (name, operands, unread))
                node.replace_all_uses_with(short, propagate_meta=True)


def _described(tensor: Node) -> tuple[Any, ...]:
    return shape_of(tensor), traced(tensor).dtype, traced(tensor).device
