"""Finds the calls that decode a product's quantised factor, which its kernel can do as it reads that."""

from collections.abc import Callable, Mapping

from torch.fx import Node

from metasched.pytorch.aten.anchors import factors_of
from metasched.pytorch.flow import chain_of, maker_of, operands_of, producers_of, readers_of
from metasched.pytorch.nodes import aten, has_fixed_shape, nbytes_of, traced
from metasched.pytorch.traits import Traits

_PRODUCTS = aten.mm.default, aten.addmm.default
_MOST_CALLS = 24


def decoding_of(product: Node, traits: Mapping[Node, Traits], is_free: Callable[[Node], bool]) -> list[Node]:
    """Empty unless they serve only its right factor, and read integers or float8 of fewer bytes than that has."""
    if product.target not in _PRODUCTS:
        return []
    factor, calls = factors_of(product)[1], list[Node]()
    pending = {maker_of(chain_of(factor)[0])}
    while pending and len(calls) < _MOST_CALLS:
        pending.remove(node := max(pending))
        is_light = is_free(node) and not (traits[node].anchor or traits[node].rows or traits[node].is_costly)
        if is_light and (set(readers_of(node)) <= {product, *calls} or not operands_of(node)):
            calls.append(node)
            pending.update(producers_of(node))
    sources = {chain_of(x)[0] for call in calls for x in operands_of(call)}
    if not (read := [x for x in sources if maker_of(x) not in calls]) or not all(map(has_fixed_shape, (factor, *read))):
        return []
    largest = traced(max(read, key=nbytes_of))
    is_quantised = largest.itemsize == 1 or not largest.is_floating_point()
    is_own = maker_of(chain_of(factors_of(product)[0])[0]) not in calls
    return calls if is_quantised and is_own and sum(map(nbytes_of, read)) < nbytes_of(factor) else []
