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
from metasched.pytorch.indices import stays_in_range
from metasched.pytorch.layouts import Layouts
from metasched.pytorch.mutations import aliases_of, copy_before_writing, update_in_place, updates_of_inputs
from metasched.pytorch.nodes import extent_of, first_sizes, inserted, is_tensor, name_of, shape_of, traced
from metasched.pytorch.pieces import Piece, require_in_range
from metasched.pytorch.prepare import prepare
from metasched.pytorch.regions import Partition, Region
from metasched.pytorch.repeats import is_mutation, may_alias
from metasched.pytorch.runs import join_runs
from metasched.pytorch.training.memory import backward_ends, forward_ends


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
        copy_before_writing(graph)
        self._calls, sizes = list(filter(_computes, graph.nodes)), first_sizes(graph)
        self._writes, trains = updates_of_inputs(graph), received is not None or visible is not None
        self._ends = (forward_ends if received is None else backward_ends) if trains else None
        self._partition, results = Partition(graph, sizes, self._writes, trains), graph.output_node().args[0]
        layouts = Layouts(self._partition, sizes, set(results) - set(results[:visible]))
        layouts.receive(graph, received or {})
        self._uses, pieces = list[_Use](), dict[str, Piece]()
        for region in self._partition.regions:
            excerpt = layouts.excerpt(region, self._partition.outputs_of(region))
            if self._may_update(region, excerpt):
                excerpt = excerpt._replace(updated=tuple(new.args[0] for new in excerpt.outputs))
            if (signature := _signature(excerpt)) not in pieces:
                pieces[signature] = Piece(excerpt, sizes, samples)
            self._uses.append(_Use(region, excerpt, pieces[signature]))
            layouts.orders |= zip(excerpt.outputs, pieces[signature].orders)
        named = zip(original.graph.output_node().args[0], results)
        self.saved = {old.name: layouts.orders[new] for old, new in named if new in layouts.orders}

    def _may_update(self, region: Region, excerpt: Subgraph) -> bool:
        """A region runs in the place of its last call, which for no reader of the old values may be later."""
        olds = {new: new.args[0] for new in region.calls if new in self._writes}
        if not olds or excerpt.outputs != {new: excerpt.inputs.get(old, ()) for new, old in olds.items()}:
            return False
        views = [alias for old in olds.values() for alias in aliases_of(old)[1:]]
        readers = (user for x in (*olds.values(), *views) for user in x.users if not may_alias(user))
        ends = (calls[-1] for reader in readers for calls in self._partition.homes_of(reader))
        return excerpt.inputs.keys().isdisjoint(views) and not any(end > region.calls[-1] for end in ends)

    @property
    def pieces(self) -> list[Piece]:
        """Those that have not failed, once for each use."""
        return [use.piece for use in self._uses if use.piece.failure is None]

    def left(self) -> Counter[str]:
        """The calls that compute something and are in no piece, with the reason where one might have been."""
        failed = [use for use in self._uses if use.piece.failure]
        reasons = self._partition.refused | {use.region.seed: use.piece.failure for use in failed}
        lost = {call for use in failed for call in use.region.calls}
        done = {self._writes[new] for use in self._uses if use.excerpt.updated for new in use.excerpt.outputs}
        calls = [x for x in self._calls if x in lost or not (x in self._partition.traits or x in done)]
        return Counter(f"{name_of(x)} ({reasons[x]})" if x in reasons else name_of(x) for x in calls)

    def module(self) -> GraphModule:
        """Pieces that have won their trials are joined into runs. So there is a better module after the first call."""
        graph, calls = self.with_pieces()
        join_runs(graph, calls, self._ends(graph) if self._ends else ())
        graph.lint()
        return GraphModule(self._root, graph)

    def with_pieces(self) -> tuple[Graph, dict[Node, Piece]]:
        """A new graph, and the piece of each call that has one."""
        graph, copies = Graph(), dict[Node, Node]()
        uses, calls = {use.region.calls[-1]: use for use in self._uses}, dict[Node, Piece]()
        flags, late_flags, done = list[Node](), list[Node](), set[Node]()

        def copied(node: Node) -> Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, copied)
            return copies[node]

        for node in self._graph.nodes:
            if node in uses:
                _, excerpt, piece = uses[node]
                arguments = [*map(copied, (*excerpt.inputs, *excerpt.settings))]
                call = inserted(graph, None, piece.run, *arguments, *(_value_of(x, graph) for x in piece.symbols))
                for new, old in zip(excerpt.outputs, excerpt.updated):
                    copies[new] = copies[self._writes[new]] = copied(old)
                    done.add(self._writes[new])
                if not excerpt.updated:
                    outputs = enumerate(excerpt.outputs)
                    copies |= {x: inserted(graph, traced(x), operator.getitem, call, n) for n, x in outputs}
                if piece.is_checked:
                    flag = inserted(graph, None, operator.getitem, call, len(excerpt.outputs))
                    (late_flags if excerpt.updated else flags).append(flag)
                calls[call] = piece
            elif node not in done and not (
                is_view(node) or maker_of(node) in self._partition.traits
            ):  # a view is made when it is needed
                copied(node)
        update_in_place(graph)
        updates = {call for call, piece in calls.items() if piece.updated}
        exits = [node for node in graph.nodes if is_mutation(node) or node in updates or node.op == "output"]
        for flag in flags:  # what comes of a bad index must not reach an input
            with graph.inserting_before(next(node for node in exits if node > flag)):
                inserted(graph, None, require_in_range, flag)
        if late_flags:  # a scatter passes over its own bad indices, so those can wait
            with graph.inserting_before(exits[-1]):
                inserted(graph, None, require_in_range, *late_flags)
        return graph, calls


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
    calls = [(x.target, map_arg((x.args, x.kwargs), numbers.__getitem__), stays_in_range(x)) for x in excerpt.nodes]
    outputs = [(numbers[node], traced(node).stride(), order) for node, order in excerpt.outputs.items()]
    return repr((inputs, [extent_of(traced(x)) for x in excerpt.settings], calls, outputs, bool(excerpt.updated)))


def _computes(node: Node) -> bool:
    is_size = isinstance(traced(node), int | torch.SymInt | torch.SymFloat | torch.SymBool)
    return bool(node.op == "call_function" and not may_alias(node) and not is_size)
