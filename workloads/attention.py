"""Scaled dot-product attention: a product, a softmax over the keys that a query may see, and another product."""

import math

from metasched.compute.functions import cast, exp, log, tanh, where
from metasched.compute.reductions import max, sum
from metasched.compute.tensor import compute, placeholder, reduce_axis
from metasched.compute.value import Value
from metasched.compute.workload import Workload
from metasched.workloads.parameters import BadValue, Reading, flag, float_dtypes, integer, number


def attention(
    *,
    batch: object = 1,
    heads: object,
    kv_heads: object = None,
    q_len: object,
    kv_len: object = None,
    head_dim: object,
    value_dim: object = None,
    causal: object = False,
    window: object = 0,
    softcap: object = 0,
    scale: object = None,
    logsumexp: object = False,
    dtype: object = "float32",
    out_dtype: object = None,
) -> Reading:
    batch, heads = integer("batch", batch), integer("heads", heads)
    q_len, head_dim = integer("q_len", q_len), integer("head_dim", head_dim)
    kv_heads = heads if kv_heads is None else integer("kv_heads", kv_heads)
    kv_len = q_len if kv_len is None else integer("kv_len", kv_len)
    value_dim = head_dim if value_dim is None else integer("value_dim", value_dim)
    causal, window, softcap = flag("causal", causal), integer("window", window, least=0), number("softcap", softcap)
    scale = head_dim**-0.5 if scale is None else number("scale", scale)
    logsumexp, (dtype, out_dtype) = flag("logsumexp", logsumexp), float_dtypes(dtype, out_dtype)
    if heads % kv_heads:
        raise BadValue("kv_heads", f"kv_heads must divide the {heads} heads, and {kv_heads} does not")
    if window and not causal:
        raise BadValue("window", "a window ends at a query's own position, so it needs causal=true")
    sharers = heads // kv_heads

    def masked(score: Value, i: Value, j: Value) -> Value:
        if not causal:
            return score
        position = i + (kv_len - q_len)
        return where((j <= position) & (j > position - window) if window else j <= position, score, -math.inf)

    def capped(score: Value) -> Value:
        return softcap * tanh(score * (scale / softcap)) if softcap else score * scale

    def define() -> Workload:
        q = placeholder((batch, heads, q_len, head_dim), dtype, "q")
        k = placeholder((batch, kv_heads, kv_len, head_dim), dtype, "k")
        v = placeholder((batch, kv_heads, kv_len, value_dim), dtype, "v")
        rows, d, r = (batch, heads, q_len), reduce_axis(head_dim, "d"), reduce_axis(kv_len, "r")
        pairs, results = (*rows, kv_len), (*rows, value_dim)
        products = compute(pairs, lambda b, h, i, j: sum(q[b, h, i, d] * k[b, h // sharers, j, d], d), "products")
        scores = compute(pairs, lambda b, h, i, j: masked(capped(products[b, h, i, j]), i, j), "scores")
        peak = compute(rows, lambda b, h, i: max(scores[b, h, i, r], r), "peak")
        weights = compute(pairs, lambda b, h, i, j: exp(scores[b, h, i, j] - peak[b, h, i]), "weights")
        total = compute(rows, lambda b, h, i: sum(weights[b, h, i, r], r), "total")
        shares = compute(pairs, lambda b, h, i, j: cast(weights[b, h, i, j] / total[b, h, i], dtype), "shares")
        mixed = compute(results, lambda b, h, i, e: sum(shares[b, h, i, r] * v[b, h // sharers, r, e], r), "mixed")
        out = compute(results, lambda b, h, i, e: cast(mixed[b, h, i, e], out_dtype), "out")
        logs = compute(rows, lambda b, h, i: peak[b, h, i] + log(total[b, h, i]), "logsumexp")
        return Workload([q, k, v], [out, logs] if logsumexp else [out])

    sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "q_len": q_len, "kv_len": kv_len}
    sizes |= {"head_dim": head_dim, "value_dim": value_dim}
    scoring = {"causal": causal, "window": window, "softcap": softcap, "scale": scale, "logsumexp": logsumexp}
    return Reading({**sizes, **scoring, "dtype": dtype, "out_dtype": out_dtype}, define)
