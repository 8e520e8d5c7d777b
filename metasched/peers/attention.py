"""Attention as PyTorch computes it: by each of its fused kernels, or by FlexAttention for what those cannot do."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from metasched.peers.racing import Call

Keys = Mapping[str, Any]
Change = Callable[..., torch.Tensor]  # FlexAttention's: of a score or not, and of a batch, a head, a query and a key

_OF_HALVES = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}


def attention_calls(keys: Keys) -> dict[str, Call]:
    """The first is eager, which takes one head of keys at a time so that its scores fit in memory."""
    calls: dict[str, Call] = {"eager": partial(_written_out, keys)}
    if keys["window"] or keys["softcap"]:
        cap = keys["softcap"]
        capped = (lambda score, *_: cap * torch.tanh(score / cap)) if cap else None
        return calls | {"FlexAttention": flex(capped, partial(_sees, keys) if keys["causal"] else None, keys["scale"])}
    backends = {"memory-efficient": SDPBackend.EFFICIENT_ATTENTION} if keys["dtype"] == "float32" else _OF_HALVES
    return calls | {name: partial(_fused, backend, keys) for name, backend in backends.items()}


def flex(change: Change | None, sees: Change | None, scale: float | None = None) -> Call:
    """Compiled. Its table of the blocks that a mask leaves is made at the first call, so it is not timed."""
    compiled = torch.compile(flex_attention, dynamic=False)

    @cache
    def blocks(batch: int, queries: int, keys: int, device: torch.device) -> Any:
        return create_block_mask(sees, batch, None, queries, keys, device) if sees else None

    def call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return compiled(q, k, v, change, blocks(len(q), q.shape[2], k.shape[2], q.device), scale, enable_gqa=True)

    return call


def _sees(keys: Keys, _batch: Any, _head: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    behind = query + (keys["kv_len"] - keys["q_len"]) - key
    return (behind >= 0) & (behind < keys["window"]) if keys["window"] else behind >= 0


def _fused(backend: SDPBackend, keys: Keys, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    is_square, is_masked = keys["q_len"] == keys["kv_len"], keys["causal"] and keys["q_len"] > 1
    mask = causal_lower_right(keys["q_len"], keys["kv_len"]) if is_masked and not is_square else None
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=is_masked and is_square, scale=keys["scale"], enable_gqa=q.shape[1] > k.shape[1]
        )


def _written_out(keys: Keys, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    queries, places = (torch.arange(x.shape[2], device=q.device) for x in (q, k))

    def of_one_head(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        scores = q @ k.mT * keys["scale"]
        if cap := keys["softcap"]:
            scores = cap * torch.tanh(scores / cap)
        if keys["causal"]:
            scores = scores.masked_fill(~_sees(keys, 0, 0, queries[:, None], places), -torch.inf)
        return scores.softmax(-1) @ v

    return torch.cat(list(map(of_one_head, *(x.chunk(k.shape[1], 1) for x in (q, k, v)))), 1)
