"""A product's region also takes the reductions along its rows, where its result then need not reach memory.

Whether they share its kernel is for the search to find.
"""

from collections.abc import Mapping, Sequence

import torch
from torch.fx import Node

from metasched.hardware.atoms import WGMMA_MAX_N
from metasched.pytorch.nodes import has_fixed_shape, traced
from metasched.pytorch.traits import Traits

_LEAST_ROWS = 2048  # with fewer, tiles that are as wide as they must be would leave many SMs idle


def reduces_rows(
    product: Node, result: torch.Tensor | None, calls: Sequence[Node], first: Node, traits: Mapping[Node, Traits]
) -> bool:
    """Whether a tile can hold whole rows, or `calls` give only a value for each, of which a tile can give a part.

    `result` lies as the product's does, seen as the `first` reduction reads it.
    """
    anchor = traits[product].anchor
    if result is None or not anchor or not anchor.operands or anchor.keys.get("groups", 1) > 1:
        return False
    if not anchor.operands[0][0].dtype.is_half or not has_fixed_shape(product):
        return False
    size, width = traits[product].size, traced(product).shape[anchor.order[-1]]
    sides = [(result.shape[dim], result.stride(dim)) for dim in traits[first].reduced if result.shape[dim] > 1]
    if sides != [(width, 1)] or size < _LEAST_ROWS * width:
        return False
    are_alike = all(traits[x].rows in (None, (size, size // width)) and not traits[x].is_checked for x in calls)
    return are_alike and (width <= WGMMA_MAX_N or all(traits[x].size < size for x in calls))
