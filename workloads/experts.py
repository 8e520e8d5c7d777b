"""A gated layer of experts: each token goes through the few that were chosen for it."""

from metasched.compute.functions import cast, sigmoid
from metasched.compute.reductions import sum
from metasched.compute.tensor import compute, placeholder, reduce_axis
from metasched.compute.workload import Workload
from metasched.workloads.parameters import Reading, float_dtypes, integer


def experts(
    *,
    tokens: object,
    experts: object,
    top_k: object,
    width: object,
    inner: object,
    dtype: object = "float32",
    out_dtype: object = None,
) -> Reading:
    """Each expert is an MLP with SwiGLU. A token's results are added up with its weights."""
    tokens, experts, top_k = integer("tokens", tokens), integer("experts", experts), integer("top_k", top_k)
    width, inner, (dtype, out_dtype) = integer("width", width), integer("inner", inner), float_dtypes(dtype, out_dtype)

    def define() -> Workload:
        x = placeholder((tokens, width), dtype, "x")
        chosen = placeholder((tokens, top_k), "int32", "chosen", domain=experts)
        weights = placeholder((tokens, top_k), "float32", "weights")
        gate_up = placeholder((experts, 2 * inner, width), dtype, "gate_up")
        down = placeholder((experts, width, inner), dtype, "down")
        d, r, c = reduce_axis(width, "d"), reduce_axis(inner, "r"), reduce_axis(top_k, "c")
        narrow, wide = (tokens, top_k, inner), (tokens, top_k, width)
        gate = compute(narrow, lambda t, j, n: sum(x[t, d] * gate_up[chosen[t, j], n, d], d), "gate")
        up = compute(narrow, lambda t, j, n: sum(x[t, d] * gate_up[chosen[t, j], inner + n, d], d), "up")
        hidden = compute(narrow, lambda *at: cast(gate[at] * sigmoid(gate[at]) * up[at], dtype), "hidden")
        each = compute(wide, lambda t, j, n: cast(sum(hidden[t, j, r] * down[chosen[t, j], n, r], r), dtype), "each")
        out = compute(x.shape, lambda t, n: cast(sum(weights[t, c] * each[t, c, n], c), out_dtype), "out")
        return Workload([x, chosen, weights, gate_up, down], [out])

    keys = {"tokens": tokens, "experts": experts, "top_k": top_k, "width": width, "inner": inner}
    return Reading({**keys, "dtype": dtype, "out_dtype": out_dtype}, define)
