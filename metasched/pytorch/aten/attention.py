"""Products of terms wherever those lie, and PyTorch's fused attention written with them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from metasched.compute import reductions
from metasched.compute.functions import cast, where
from metasched.compute.separation import without_scale
from metasched.compute.tensor import compute, placeholder, reduce_axis
from metasched.compute.value import Value
from metasched.compute.workload import Workload
from metasched.ir.dtype import FLOAT32
from metasched.ir.expr import Access, uncast
from metasched.pytorch.aten.calls import AtenCall, table
from metasched.pytorch.aten.gradients import derived_gradients
from metasched.pytorch.aten.reductions import softmax_and_logsumexp
from metasched.pytorch.aten.terms import Term, mapped
from metasched.pytorch.nodes import Unsupported
from metasched.pytorch.training.attention import ENDS_TOGETHER

ATTENTIONS: dict[object, str] = table({name: name for name in ENDS_TOGETHER})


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


class Attention(NamedTuple):
    query: Term
    key: Term
    value: Term
    bias: Term | None
    scale: float
    shift: int | None  # with a causal mask, how many keys beyond its own place a query sees

    @staticmethod
    def of(call: AtenCall, name: str, given: Mapping[str, Any]) -> "Attention":
        query, key, value = given["query"], given["key"], given["value"]
        shift = key.shape[2] - query.shape[2] if ENDS_TOGETHER[name] else 0
        if key.shape[:3] != value.shape[:3] or key.shape[0] != query.shape[0] or (given["is_causal"] and shift < 0):
            raise Unsupported("its operands broadcast, or some query sees no key")
        call.assumptions.extend([shift + 1] if given["is_causal"] else [])
        scale = 1 / math.sqrt(query.shape[3]) if given["scale"] is None else given["scale"]
        bias = given.get("attn_bias") or given.get("attn_mask")
        return Attention(query, key, value, bias, scale, shift if given["is_causal"] else None)

    @property
    def keys(self) -> dict[str, Any]:
        """Of the built-in operator."""
        sizes = dict(zip(("batch", "heads", "q_len", "head_dim"), self.query.shape, strict=True))
        return sizes | {"kv_heads": self.key.shape[1], "kv_len": self.key.shape[2], "value_dim": self.value.shape[3]}

    def check_rows(self, shape: Sequence[int]) -> None:
        """Of the log-sum-exp, which one of PyTorch's kernels gives a last dimension of one."""
        if tuple(shape) not in (self.query.shape[:3], (*self.query.shape[:3], 1)):
            raise Unsupported("its log-sum-exp is padded")

    def result(self) -> Term:
        return self.for_training(self.query.shape[:3])[0]

    def for_training(self, rows: Sequence[int]) -> dict[int, Term]:
        """The result, and the log-sum-exp in this shape."""
        query, key, value, bias, scale, shift = self
        products = product(query, self._for_each_head(key, transposed=True))

        def score(*index: Value) -> Value:
            result = products[index] * scale if bias is None else products[index] * scale + bias[index]
            return result if shift is None else where(index[3] <= index[2] + shift, result, -math.inf)

        scores = Term.of(products.shape, FLOAT32, score)
        shares, logsumexp = softmax_and_logsumexp(scores, [3], query.dtype, is_safe=bias is not None)
        result = product(shares, self._for_each_head(value, transposed=False))
        return {0: result, 1: Term.of(rows, FLOAT32, lambda *index: logsumexp[[*index[:3], 0]])}

    def _for_each_head(self, shared: Term, transposed: bool) -> Term:
        step, sharers = -1 if transposed else 1, self.query.shape[1] // shared.shape[1]
        shape = *self.query.shape[:2], *shared.shape[2:][::step]
        return Term.of(shape, shared.dtype, lambda b, h, *x: shared[[b, h // sharers, *x[::step]]])

    def gradients(self, wanted: Sequence[int], result: Term, logsumexp: Term, gradient: Term) -> dict[int, Term]:
        """Of those among the query, the key and the value. They are derived from the definition above."""
        operands = [term for term in self[:4] if isinstance(term, Term)]
        inputs = [placeholder(term.shape, term.dtype) for term in operands]
        query, key, value, *bias = map(Term.row_major, inputs)
        plain = Attention(query, key, value, next(iter(bias), None), self.scale, self.shift)
        outputs = [
            x.stored(tuple(range(len(x.shape))), "out") for x in plain.for_training(logsumexp.shape[:3]).values()
        ]
        given = [(x, tuple(range(len(x.shape)))) for x in (*operands, result, logsumexp, gradient)]
        return dict(
            zip(wanted, map(Term.row_major, derived_gradients(Workload(inputs, outputs), wanted, [*given, None])))
        )
