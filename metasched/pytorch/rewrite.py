"""Puts a piece in the place of each region of a graph."""

import copy
import operator
from collections import Counter
from collections.abc import Sequence

import torch
from torch.fx import GraphModule, Node

from metasched.errors import DefinitionError
from metasched.pytorch.frames import VIEWS
from metasched.pytorch.layouts import restore_strides
from metasched.pytorch.nodes import Unsupported, first_sizes, inserted, name_of, traced
from metasched.pytorch.pieces import Piece
from metasched.pytorch.prepare import prepare
from metasched.pytorch.regions import Partition, Region


class Rewrite:
    """It works on a copy, since AOTAutograd goes on reading the original."""

    def __init__(self, original: GraphModule, samples: Sequence[int]) -> None:
        self._module = GraphModule(original, copy.deepcopy(original.graph))
        prepare(graph := self._module.graph)
        partition, first = Partition(graph), first_sizes(graph)
        self._regions, self._reasons = dict[Piece, Region](), partition.refused
        for region in partition.regions:
            try:
                self._regions[Piece(region, first, samples)] = region
            except (Unsupported, DefinitionError) as reason:
                self._reasons[next(iter(region.frames))] = str(reason)

    @property
    def pieces(self) -> list[Piece]:
        return list(self._regions)

    def drop(self, piece: Piece, reason: str) -> None:
        self._reasons[next(iter(self._regions.pop(piece).frames))] = reason

    def left(self) -> Counter[str]:
        """The calls that compute something and are in no piece, with the reason where one might have been."""
        taken = {node for region in self._regions.values() for node in region.frames}
        calls = [node for node in self._module.graph.nodes if node not in taken and _computes(node)]
        return Counter(f"{name_of(x)} ({self._reasons[x]})" if x in self._reasons else name_of(x) for x in calls)

    def finished(self, visible: int | None = None, is_backward: bool = False) -> GraphModule:
        graph, calls, moved = self._module.graph, [], dict[Node, Node]()
        ends = [(region.inputs, region.outputs) for region in self._regions.values()]
        for (piece, region), (inputs, outputs) in zip(self._regions.items(), ends):
            with graph.inserting_before(next(reversed(region.frames))):
                calls.append(inserted(graph, None, piece.run, *(moved.get(node, node) for node in inputs)))
                for number, output in enumerate(outputs):
                    moved[output] = inserted(graph, traced(output), operator.getitem, calls[-1], number)
                    output.replace_all_uses_with(moved[output])
            for node in reversed(region.frames):
                graph.erase_node(node)
        restore_strides(graph, calls, visible, is_backward)
        graph.lint()
        self._module.recompile()
        return self._module


def _computes(node: Node) -> bool:
    is_view = node.target in (*VIEWS, operator.getitem) or getattr(node.target, "is_view", False)
    is_size = isinstance(traced(node), int | torch.SymInt | torch.SymFloat | torch.SymBool)
    return bool(node.op == "call_function" and not is_view and not is_size)
