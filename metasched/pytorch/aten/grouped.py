"""PyTorch's product of groups of rows, each with a matrix of its own, and that which gives those matrices' gradient."""

from functools import lru_cache

from torch.fx import Node

from metasched.compute import reductions
from metasched.compute.functions import cast, maximum, where
from metasched.compute.tensor import compute, reduce_axis
from metasched.compute.value import Value
from metasched.ir.dtype import FLOAT32
from metasched.ir.loads import clamped
from metasched.pytorch.aten.attention import plain_factor
from metasched.pytorch.aten.calls import table
from metasched.pytorch.aten.terms import Term, mapped
from metasched.pytorch.nodes import traced

GROUPED = table({"_grouped_mm": None})


def routes_rows(node: Node) -> bool:
    return node.target in GROUPED and traced(node).dim() == 2


@lru_cache(maxsize=1)  # so that products of the same groups are seen to be
def group_of_each(rows: int, ends: Term) -> Term:
    """PyTorch leaves the rows after the last group undefined. Here they belong to it."""
    other = reduce_axis(ends.shape[0])
    end = Value(clamped(ends[[other]].expr, 0, rows))  # which also tells a search what values to time on
    passed = compute(rows, lambda row: reductions.sum(end <= row, other), "groups")
    return Term.in_memory(passed, [rows], (0,), passed.dtype)


def grouped_product(left: Term, matrices: Term, groups: Term) -> Term:
    """It is kept in float32."""
    (first, scale), (second, other) = plain_factor(left), plain_factor(matrices)
    (count, _, width), k = matrices.shape, reduce_axis(matrices.shape[1])

    def element(row: Value, column: Value) -> Value:
        own = Value(clamped(groups[[row]].expr, 0, count - 1))
        return reductions.sum(cast(first[[row, k]], FLOAT32) * cast(second[[own, k, column]], FLOAT32), k)

    plain = Term.in_memory(compute(shape := (left.shape[0], width), element, "product"), shape, (0, 1), left.dtype)
    return plain if scale * other == 1 else mapped("scaled", left.dtype, lambda x: x * (scale * other), plain)


def product_of_segments(left: Term, right: Term, ends: Term) -> Term:
    """A matrix for each group, in float32, from its part of the sum."""
    shape, k = (ends.shape[0], left.shape[0], right.shape[1]), reduce_axis(left.shape[1])

    def end(group: Value) -> Value:
        return Value(clamped(ends[[group]].expr, 0, left.shape[1]))

    def element(group: Value, row: Value, column: Value) -> Value:
        is_own = (where(group > 0, end(maximum(group - 1, 0)), 0) <= k) & (k < end(group))
        first, second = (
            cast(where(is_own, cast(x, left.dtype), 0), FLOAT32) for x in (left[[row, k]], right[[k, column]])
        )
        return reductions.sum(first * second, k)

    return Term.in_memory(compute(shape, element, "product"), shape, (0, 1, 2), left.dtype)
