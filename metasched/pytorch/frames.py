"""How the dimensions of PyTorch's tensors make up the axes of a workload."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from torch.fx import Node

from metasched.pytorch.nodes import Shape, arguments_of, aten, shape_of

Groups = tuple[tuple[int, ...], ...]  # for each axis, the dimensions that are joined into it, the outermost first

RESHAPES = aten.reshape.default, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.squeeze.default
ALIASES = aten.alias.default, aten.detach.default
PERMUTATIONS = aten.permute.default, aten.transpose.int, aten.t.default
VIEWS = *RESHAPES, *ALIASES, *PERMUTATIONS


def joined(shape: Shape, groups: Groups) -> Shape:
    return tuple(math.prod(shape[dim] for dim in group) for group in groups)


def order_of(groups: Groups, rank: int) -> tuple[int, ...]:
    """The permutation that puts the groups in a row. Dimensions in no group have one element, and come first."""
    grouped = list(chain(*groups))
    return (*(dim for dim in range(rank) if dim not in grouped), *grouped)


class Operand(NamedTuple):
    """A tensor as a kernel takes or gives it: with a dimension for each group."""

    node: Node
    groups: Groups
    axes: tuple[int, ...] = ()  # those of the frame along which it runs

    @property
    def shape(self) -> Shape:
        return joined(shape_of(self.node), self.groups)


class Frame(NamedTuple):
    """The shape that PyTorch sees of a workload's whole result."""

    shape: Shape
    groups: Groups

    @staticmethod
    def of(shape: Shape, groups: Sequence[Sequence[int]]) -> "Frame":
        return Frame(shape, tuple(tuple(dim for dim in group if shape[dim] != 1) for group in groups))

    @property
    def extents(self) -> Shape:
        return joined(self.shape, self.groups)

    def operand(self, node: Node) -> Operand | None:
        """A tensor that is broadcast against the frame, if it has the whole of each axis or nothing of it."""
        shape = shape_of(node)
        if shape == self.shape:
            return Operand(node, self.groups, tuple(range(len(self.groups))))
        if (missing := len(self.shape) - len(shape)) < 0:
            return None
        padded = (1,) * missing + shape
        axes = tuple(axis for axis, group in enumerate(self.groups) if any(padded[dim] != 1 for dim in group))
        spanned = [dim for axis in axes for dim in self.groups[axis]]
        if padded != tuple(extent if dim in spanned else 1 for dim, extent in enumerate(self.shape)):
            return None
        return Operand(node, tuple(tuple(dim - missing for dim in self.groups[axis]) for axis in axes), axes)

    def viewed(self, view: Node) -> "Frame | None":
        """None if a dimension of the view would straddle two axes."""
        shape = shape_of(view)
        if view.target in PERMUTATIONS:
            order = _permutation(view, len(shape))
            return Frame(shape, tuple(tuple(map(order.index, group)) for group in self.groups))
        old, new = ([dim for dim, extent in enumerate(each) if extent != 1] for each in (self.shape, shape))
        if [self.shape[dim] for dim in old] == [shape[dim] for dim in new]:
            return Frame(shape, tuple(tuple(new[old.index(dim)] for dim in group) for group in self.groups))
        if list(chain(*self.groups)) != old:
            return None
        groups: list[tuple[int, ...]] = []
        for extent in self.extents:
            counts = [count for count in range(len(new) + 1) if math.prod(shape[dim] for dim in new[:count]) == extent]
            if not counts:
                return None
            groups.append(tuple(new[: counts[0]]))
            new = new[counts[0] :]
        return Frame(shape, tuple(groups))


def _permutation(view: Node, rank: int) -> list[int]:
    given, order = arguments_of(view), list(range(rank))
    if "dims" in given:
        return [dim % rank for dim in given["dims"]]
    if rank > 1:
        first, second = given.get("dim0", 0), given.get("dim1", 1)
        order[first], order[second] = order[second], order[first]
    return order
