"""A product of a few rows takes about as long as a launch does, so its region also takes its small neighbours.

Whether those then share its kernel is for the search to find.
"""

import math
from collections.abc import Collection, Mapping, Sequence

from torch.fx import Node

from metasched.ir.extent import at_most
from metasched.pytorch.aten.anchors import factors_of
from metasched.pytorch.flow import chain_of, maker_of, operands_of, reads_of
from metasched.pytorch.nodes import has_fixed_shape, nbytes_of, shape_of
from metasched.pytorch.traits import Traits
from metasched.space.prologues import MOST_REPEATED, MOST_WEIGHT_BYTES
from metasched.space.structure import MOST_STREAMING_READS


def is_brief(product: Node, calls: Sequence[Node], traits: Mapping[Node, Traits]) -> bool:
    """Whether the region of `calls` is a product of few rows, and reads little."""
    anchor = traits[product].anchor
    if not anchor or anchor.op != "gemm" or not anchor.operands or "batch" in anchor.keys:
        return False
    reads = [x for call in calls for x in operands_of(call) if maker_of(chain_of(x)[0]) not in calls]
    if not all(map(has_fixed_shape, reads)):
        return False
    nbytes = sum(min(map(nbytes_of, filter(has_fixed_shape, chain_of(x)))) for x in reads)
    return anchor.keys["m"] <= MOST_STREAMING_READS < anchor.keys["n"] and nbytes <= MOST_WEIGHT_BYTES


def is_prologue(calls: Sequence[Node], result: Node, traits: Mapping[Node, Traits]) -> bool:
    """Whether they are as a norm is, and their result is only ever the left factor of products."""
    sizes = {rows[0] for call in calls if (rows := traits[call].rows)}
    if sizes != {traits[calls[-1]].size} or not at_most(max(sizes), MOST_REPEATED):
        return False
    if any(traits[call].anchor or traits[call].is_checked for call in calls):
        return False
    return all(traits[reader].anchor and _only_left(reader, result) for reader, _ in reads_of(result))


def _only_left(product: Node, value: Node) -> bool:
    left, right, *_ = factors_of(product)
    return [x for x in operands_of(product) if chain_of(x)[0] is value] == [left] and left is not right


def is_ending(
    calls: Sequence[Node], product: Node, result: Node, traits: Mapping[Node, Traits], in_place: Collection[Node]
) -> bool:
    """Whether they only rearrange a product's `result`, as RoPE does, and perhaps store it in a cache."""
    plain, size = [call for call in calls if call not in in_place], traits[product].size
    if any(traits[x].anchor or traits[x].rows or traits[x].is_checked or traits[x].size > size for x in plain):
        return False
    if calls[-1] not in in_place:
        return True
    *others, source = operands_of(calls[-1])
    is_whole = traits[calls[-1]].rows and shape_of(source) and math.prod(shape_of(source)) == size
    return bool(is_whole) and all(chain_of(x)[0] not in (result, *plain) for x in others)
