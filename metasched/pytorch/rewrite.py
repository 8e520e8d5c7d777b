"""Puts a piece in the place of each region of a graph."""

import copy
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from metasched.pytorch.aten.terms import Order
from metasched.pytorch.definition import Subgraph
from metasched.pytorch.flow import is_view, maker_of
from metasched.pytorch.layouts import Layouts
from metasched.pytorch.mutations import copy_back_together, update_in_place, widen_row_copies
from metasched.pytorch.nodes import extent_of, first_sizes, inserted, is_tensor, name_of, shape_of, traced
from metasched.pytorch.pieces import Piece, require_in_range
from metasched.pytorch.prepare import prepare
from metasched.pytorch.regions import Partition, Region
from metasched.pytorch.repeats import is_mutation, may_alias
from metasched.pytorch.runs import join_runs


class _Use(NamedTuple):
    region: Region
    excerpt: Subgraph
    piece: Piece  # which equal excerpts share


class Rewrite:
    """It works on a copy, since AOTAutograd goes on reading the original.

    The results after the first `visible` are saved for the backward graph. `saved` says by name how those lie, which
    that graph is given as `received`.
    """

    def __init__(
        self,
        original: GraphModule,
        samples: Sequence[int],
        visible: int | None = None,
        received: Mapping[str, Order] | None = None,
    ) -> None:
        self._root, self._graph = original, copy.deepcopy(original.graph)
        prepare(graph := self._graph)
        self._calls, sizes = list(filter(_computes, graph.nodes)), first_sizes(graph)
        self._partition, results = Partition(graph, sizes), graph.output_node().args[0]
        layouts = Layouts(self._partition, sizes, set(results) - set(results[:visible]))
        layouts.receive(graph, received or {})
        self._uses, pieces = list[_Use](), dict[str, Piece]()
        for region in self._partition.regions:
            excerpt = layouts.excerpt(region, self._partition.outputs_of(region))
            if (signature := _signature(excerpt)) not in pieces:
                pieces[signature] = Piece(excerpt, sizes, samples)
            self._uses.append(_Use(region, excerpt, pieces[signature]))
            layouts.orders |= zip(excerpt.outputs, pieces[signature].orders)
        named = zip(original.graph.output_node().args[0], results)
        self.saved = {old.name: layouts.orders[new] for old, new in named if new in layouts.orders}

    @property
    def pieces(self) -> list[Piece]:
        """Those that have not failed, once for each use."""
        return [use.piece for use in self._uses if use.piece.failure is None]

    def left(self) -> Counter[str]:
        """The calls that compute something and are in no piece, with the reason where one might have been."""
        failed = [use for use in self._uses if use.piece.failure]
        reasons = self._partition.refused | {use.region.seed: use.piece.failure for use in failed}
        lost = {call for use in failed for call in use.region.calls}
        calls = [node for node in self._calls if node in lost or node not in self._partition.traits]
        return Counter(f"{name_of(x)} ({reasons[x]})" if x in reasons else name_of(x) for x in calls)

    def module(self) -> GraphModule:
        """Pieces that have won their trials are joined into runs. So there is a better module after the first call."""
        graph, copies = Graph(), dict[Node, Node]()
        uses, calls = {use.region.calls[-1]: use for use in self._uses}, dict[Node, Piece]()
        flags: list[Node] = []

        def copied(node: Node) -> Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, copied)
            return copies[node]

        for node in self._graph.nodes:
            if node in uses:
                _, excerpt, piece = uses[node]
                arguments = [*map(copied, (*excerpt.inputs, *excerpt.settings))]
                call = inserted(graph, None, piece.run, *arguments, *(_value_of(x, graph) for x in piece.symbols))
                copies |= {
                    x: inserted(graph, traced(x), operator.getitem, call, n) for n, x in enumerate(excerpt.outputs)
                }
                flags += (
                    [inserted(graph, None, operator.getitem, call, len(excerpt.outputs))] if piece.is_checked else []
                )
                calls[call] = piece
            elif not (is_view(node) or maker_of(node) in self._partition.traits):  # a view is made when it is needed
                copied(node)
        update_in_place(graph)
        copy_back_together(graph, calls)
        exits = [node for node in graph.nodes if is_mutation(node) or node.op == "output"]
        for flag in flags:  # what comes of a bad index must not reach an input
            with graph.inserting_before(next(node for node in exits if node > flag)):
                inserted(graph, None, require_in_range, flag)
        join_runs(graph, {call: x for call, x in calls.items() if x.has_won and not x.failure and not x.symbols})
        widen_row_copies(graph)
        graph.lint()
        return GraphModule(self._root, graph)


def _value_of(symbol: Any, graph: Graph) -> Node:
    """Each dynamic size is an input of the graph, or a dimension of one."""
    inputs = graph.find_nodes(op="placeholder")
    for node in inputs:
        if isinstance(traced(node), torch.SymInt) and extent_of(traced(node)) == symbol:
            return node
    node, dim = next((x, dim) for x in inputs if is_tensor(x) for dim, n in enumerate(shape_of(x)) if n == symbol)
    return inserted(graph, None, torch.Tensor.size, node, dim)


def _signature(excerpt: Subgraph) -> str:
    """All that a piece is made of."""
    numbers = {node: f"%{n}" for n, node in enumerate((*excerpt.inputs, *excerpt.settings, *excerpt.nodes))}
    inputs = [(shape_of(x), traced(x).dtype, traced(x).device, order) for x, order in excerpt.inputs.items()]
    calls = [(node.target, map_arg((node.args, node.kwargs), numbers.__getitem__)) for node in excerpt.nodes]
    outputs = [(numbers[node], traced(node).stride(), order) for node, order in excerpt.outputs.items()]
    return repr((inputs, [extent_of(traced(node)) for node in excerpt.settings], calls, outputs))


def _computes(node: Node) -> bool:
    is_size = isinstance(traced(node), int | torch.SymInt | torch.SymFloat | torch.SymBool)
    return bool(node.op == "call_function" and not may_alias(node) and not is_size)
