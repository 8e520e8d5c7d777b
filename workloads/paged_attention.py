"""Attention over a cache of keys and values that lies in pages, with a length for each sequence."""

import math

from metasched.compute.functions import cast, exp, where
from metasched.compute.reductions import max, sum
from metasched.compute.tensor import Tensor, compute, placeholder, reduce_axis
from metasched.compute.value import Value
from metasched.compute.workload import Workload
from metasched.workloads.parameters import BadValue, Reading, choice, float_dtypes, integer, number


def paged_attention(
    *,
    batch: object,
    heads: object,
    kv_heads: object = None,
    q_len: object = 1,
    head_dim: object,
    page_size: object,
    max_pages: object,
    pages: object = None,
    layout: object = "nhd",
    scale: object = None,
    dtype: object = "float32",
    out_dtype: object = None,
) -> Reading:
    """The queries are each sequence's last, and see no later key. What lies past its length does not count."""
    batch, heads, q_len = integer("batch", batch), integer("heads", heads), integer("q_len", q_len)
    kv_heads = heads if kv_heads is None else integer("kv_heads", kv_heads)
    head_dim, page_size = integer("head_dim", head_dim), integer("page_size", page_size)
    max_pages, layout = integer("max_pages", max_pages), choice("layout", layout, ("nhd", "hnd"))
    pages = batch * max_pages if pages is None else integer("pages", pages)
    scale = head_dim**-0.5 if scale is None else number("scale", scale)
    dtype, out_dtype = float_dtypes(dtype, out_dtype)
    if heads % kv_heads:
        raise BadValue("kv_heads", f"kv_heads must divide the {heads} heads, and {kv_heads} does not")
    sharers, most, order = heads // kv_heads, max_pages * page_size, 1 if layout == "nhd" else -1

    def define() -> Workload:
        q = placeholder((batch, heads, q_len, head_dim), dtype, "q")
        k, v = (placeholder((pages, *(page_size, kv_heads)[::order], head_dim), dtype, name) for name in "kv")
        table = placeholder((batch, max_pages), "int32", "page_table", domain=pages)
        lengths = placeholder(batch, "int32", "lengths", domain=most + 1)

        def cached(cache: Tensor, b: Value, h: Value, j: Value, d: Value) -> Value:
            page, place = j // page_size, (j % page_size, h // sharers)[::order]
            # Keys may be read in whole pages. A stale value must not be: its weight is 0, but it may be NaN.
            return where((page * page_size if cache is k else j) < lengths[b], cache[table[b, page], *place, d], 0)

        def score(b: Value, h: Value, i: Value, j: Value) -> Value:
            return where(j <= lengths[b] - q_len + i, products[b, h, i, j] * scale, -math.inf)

        def result(b: Value, h: Value, i: Value, e: Value) -> Value:
            return cast(where(lengths[b] - q_len + i >= 0, mixed[b, h, i, e], 0), out_dtype)

        rows, d, r = (batch, heads, q_len), reduce_axis(head_dim, "d"), reduce_axis(most, "r")
        pairs = *rows, most
        products = compute(pairs, lambda b, h, i, j: sum(q[b, h, i, d] * cached(k, b, h, j, d), d), "products")
        scores = compute(pairs, score, "scores")
        peak = compute(rows, lambda b, h, i: max(scores[b, h, i, r], r), "peak")
        weights = compute(pairs, lambda b, h, i, j: exp(scores[b, h, i, j] - peak[b, h, i]), "weights")
        total = compute(rows, lambda b, h, i: sum(weights[b, h, i, r], r), "total")
        shares = compute(pairs, lambda b, h, i, j: cast(weights[b, h, i, j] / total[b, h, i], dtype), "shares")
        mixed = compute(q.shape, lambda b, h, i, e: sum(shares[b, h, i, r] * cached(v, b, h, r, e), r), "mixed")
        return Workload([q, k, v, table, lengths], [compute(q.shape, result, "out")])

    keys = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "q_len": q_len, "head_dim": head_dim}
    keys |= {"page_size": page_size, "max_pages": max_pages, "pages": pages}
    return Reading({**keys, "layout": layout, "scale": scale, "dtype": dtype, "out_dtype": out_dtype}, define)
