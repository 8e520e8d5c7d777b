"""Puts a piece in the place of each region of a graph."""

import copy
import operator
from collections import Counter
from collections.abc import Sequence

import torch
from torch.fx import GraphModule, Node

from metasched.pytorch.frames import VIEWS
from metasched.pytorch.layouts import restore_strides
from metasched.pytorch.nodes import first_sizes, inserted, name_of, reason_of, traced
from metasched.pytorch.pieces import Piece
from metasched.pytorch.prepare import prepare
from metasched.pytorch.regions import Partition, Region
from metasched.pytorch.runs import join_runs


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
            except Exception as error:
                self._reasons[next(iter(region.frames))] = reason_of(error)
        self._calls = list(filter(_computes, graph.nodes))

    @property
    def pieces(self) -> list[Piece]:
        """Those that have not failed."""
        return [piece for piece in self._regions if piece.failure is None]

    def left(self) -> Counter[str]:
        """The calls that compute something and are in no piece, with the reason where one might have been."""
        taken = {node for piece in self.pieces for node in self._regions[piece].frames}
        reasons = self._reasons | {next(iter(x.frames)): piece.failure for piece, x in self._regions.items()}
        calls = [node for node in self._calls if node not in taken]
        return Counter(f"{name_of(x)} ({reasons[x]})" if x in reasons else name_of(x) for x in calls)

    def finished(self, visible: int | None = None, is_backward: bool = False) -> GraphModule:
        graph, calls, moved = self._module.graph, [], dict[Node, Node]()
        regions = {piece: self._regions[piece] for piece in self.pieces}
        ends = [(region.inputs, region.outputs) for region in regions.values()]
        for (piece, region), (inputs, outputs) in zip(regions.items(), ends):
            with graph.inserting_before(next(reversed(region.frames))):
                calls.append(inserted(graph, None, piece.run, *(moved.get(node, node) for node in inputs)))
                for number, output in enumerate(outputs):
                    moved[output] = inserted(graph, traced(output), operator.getitem, calls[-1], number)
                    output.replace_all_uses_with(moved[output])
            for node in reversed(region.frames):
                graph.erase_node(node)
        restore_strides(graph, calls, visible, is_backward)
        join_runs(graph, {call: piece for call, piece in zip(calls, regions) if piece.is_fixed})
        graph.lint()
        self._module.recompile()
        return self._module


def _computes(node: Node) -> bool:
    is_view = node.target in (*VIEWS, operator.getitem) or getattr(node.target, "is_view", False)
    is_size = isinstance(traced(node), int | torch.SymInt | torch.SymFloat | torch.SymBool)
    return bool(node.op == "call_function" and not is_view and not is_size)
