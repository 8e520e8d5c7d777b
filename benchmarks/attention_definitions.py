"""Attention and its variants, as people write them in plain PyTorch. q, k and v are [batch, heads, length, width]."""

import torch

SIGMOID_BIAS, WEIGHT = -8.0, 0.5


def for_each_head(shared, q):
    return shared.repeat_interleave(q.shape[1] // shared.shape[1], 1)


def scores_of(q, k):
    return q @ for_each_head(k, q).mT * q.shape[-1] ** -0.5


def distances(q, k):
    """How far each key is behind each query. The last query is at the last key."""
    queries, keys = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
    return queries[:, None] + (k.shape[2] - q.shape[2]) - keys


def attention(q, k, v, causal=False, window=0, softcap=0):
    scores = scores_of(q, k)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if causal:
        scores = scores.masked_fill(distances(q, k) < 0, -torch.inf)
    if window:
        scores = scores.masked_fill(distances(q, k) >= window, -torch.inf)
    return scores.softmax(-1) @ for_each_head(v, q)


def sigmoid_attention(q, k, v):
    return torch.sigmoid(scores_of(q, k) + SIGMOID_BIAS).masked_fill(distances(q, k) < 0, 0) @ for_each_head(v, q)


def differential_attention(q1, k1, q2, k2, v):
    return attention(q1, k1, v, causal=True) - WEIGHT * attention(q2, k2, v, causal=True)


def document_attention(q, k, v, documents):
    """`documents` is [batch, length], with the number of each token's."""
    seen = (documents[:, None, :, None] == documents[:, None, None, :]) & (distances(q, k) >= 0)
    return scores_of(q, k).masked_fill(~seen, -torch.inf).softmax(-1) @ for_each_head(v, q)
