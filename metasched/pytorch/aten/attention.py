"""Products of terms wherever those lie, and PyTorch's fused attention written with them."""

import math

from metasched.compute import reductions
from metasched.compute.functions import cast, where
from metasched.compute.separation import without_scale
from metasched.compute.tensor import compute, reduce_axis
from metasched.compute.value import Value
from metasched.ir.dtype import FLOAT32
from metasched.ir.expr import Access, uncast
from metasched.pytorch.aten.calls import AtenCall, table
from metasched.pytorch.aten.reductions import softmax
from metasched.pytorch.aten.terms import Term, mapped
from metasched.pytorch.nodes import Unsupported

_FLASH = "_scaled_dot_product_flash_attention"
_OTHERS = f"_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention {_FLASH}_for_cpu"
# Whether a causal mask lets the last query see the last key. Otherwise the first sees only the first.
ATTENTIONS: dict[object, bool] = table({_FLASH: True, _OTHERS: False})


def product(left: Term, right: Term) -> Term:
    """Of matrices, or of batches of them. It is kept in float32."""
    (first, scale), (second, other) = plain_factor(left), plain_factor(right)
    shape, k = (*left.shape[:-1], right.shape[-1]), reduce_axis(left.shape[-1])

    def element(*index: Value) -> Value:
        *batch, row, column = index
        return reductions.sum(cast(first[[*batch, row, k]], FLOAT32) * cast(second[[*batch, k, column]], FLOAT32), k)

    plain = Term.in_memory(compute(shape, element, "product"), shape, tuple(range(len(shape))), left.dtype)
    return plain if scale * other == 1 else mapped("scaled", left.dtype, lambda x: x * (scale * other), plain)


def plain_factor(term: Term) -> tuple[Term, float]:
    """What is in memory is taken as it is, and its scale put after the product. Anything else is rounded first."""
    rest, scale = without_scale(term.value)
    if isinstance(read := uncast(rest), Access) and (read.dtype is term.dtype or read.dtype.is_half):
        return Term(term.axes, read, read.dtype), scale
    return term.rounded("factor"), 1


def attention(call: AtenCall) -> Term:
    query, key, value = call.args[:3]
    (_, heads, queries, width), (_, key_heads, keys, _) = query.shape, key.shape
    bias, scale = call.given.get("attn_bias") or call.given.get("attn_mask"), call.given["scale"]
    shift = keys - queries if ATTENTIONS[call.target] else 0
    if key.shape[:3] != value.shape[:3] or key.shape[0] != query.shape[0] or (call.given["is_causal"] and shift < 0):
        raise Unsupported("its operands broadcast, or some query sees no key")
    call.assumptions.extend([shift + 1] if call.given["is_causal"] else [])

    def for_each_head(shared: Term, transposed: bool) -> Term:
        shape = *query.shape[:2], *shared.shape[2:][:: -1 if transposed else 1]
        return Term.of(
            shape, shared.dtype, lambda b, h, *x: shared[[b, h // (heads // key_heads), *x[:: -1 if transposed else 1]]]
        )

    products = product(query, for_each_head(key, transposed=True))

    def score(*index: Value) -> Value:
        result = products[index] * (1 / math.sqrt(width) if scale is None else scale)
        result = result if bias is None else result + bias[index]
        return where(index[3] <= index[2] + shift, result, -math.inf) if call.given["is_causal"] else result

    scores = Term.of(products.shape, FLOAT32, score)
    return product(softmax(scores, [3], query.dtype, is_safe=bias is not None), for_each_head(value, transposed=False))
