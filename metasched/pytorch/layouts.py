"""Decides how each tensor lies in memory. What PyTorch sees has its traced strides, and the rest whatever suits.

A piece reads its inputs as they are expected to lie here. At run time it copies one that lies otherwise.
"""

import operator
from collections.abc import Collection, Mapping

import torch
from torch.fx import Graph, GraphModule, Node

from metasched.hardware.atoms import VECTOR_BYTES
from metasched.pytorch.aten.anchors import ANCHORS, channels_last, factors_of
from metasched.pytorch.aten.attention import ATTENTIONS
from metasched.pytorch.aten.grouped import GROUPED
from metasched.pytorch.aten.interpreter import MEANINGS
from metasched.pytorch.aten.terms import Order
from metasched.pytorch.definition import Subgraph
from metasched.pytorch.flow import chain_of, operands_of, reads_of, values_of, viewed
from metasched.pytorch.nodes import (
    Sizes,
    dense_order,
    inserted,
    inverse,
    is_pointwise,
    is_tensor,
    name_of,
    order_of,
    shape_at,
    traced,
    traced_order,
)
from metasched.pytorch.regions import Partition, Region
from metasched.pytorch.repeats import is_mutation
from metasched.pytorch.training.attention import attention_gradients


class Layouts:
    """`saved` are the results that only the backward graph reads, which is told how they lie."""

    def __init__(self, partition: Partition, sizes: Sizes, saved: Collection[Node]) -> None:
        self._traits, self._sizes, self._saved = partition.traits, sizes, saved
        # PyTorch's attention and grouped products, against which their pieces are raced, take only some strides.
        particular = (
            each for each in partition.regions if each.seed.target in (*ATTENTIONS, attention_gradients, *GROUPED)
        )
        self._particular = {call for each in particular for call in each.calls}
        self.orders: dict[Node, Order] = {}  # of the tensors that do not come from PyTorch's calls

    def receive(self, graph: Graph, orders: Mapping[str, Order]) -> None:
        """Takes note of how the forward graph left what it saved, by name."""
        for node in graph.find_nodes(op="placeholder"):
            if node.name not in orders or orders[node.name] == dense_order(node):
                continue
            if self._is_seen(node):
                with graph.inserting_before(next(each for each in graph.nodes if each.op != "placeholder")):
                    restored = inserted(graph, traced(node), laid_out, node, dense_order(node))
                node.replace_all_uses_with(restored, lambda user, restored=restored: user is not restored)
            else:
                self.orders[node] = orders[node.name]

    def excerpt(self, region: Region, outputs: list[Node]) -> Subgraph:
        nodes = {each for call in region.calls for each in (call, *values_of(call))}
        inputs: dict[Node, Order] = {}
        for chain in (chain_of(operand) for call in region.calls for operand in operands_of(call)):
            if chain[0] not in nodes:
                start, inputs[chain[start]] = self._last_dense(chain)
                chain = chain[start + 1 :]
            nodes.update(chain)
        inputs = {node: order for node, order in inputs.items() if node not in nodes}
        ordered = sorted(nodes)
        settings = {x: None for node in ordered for x in node.all_input_nodes if x not in nodes and not is_tensor(x)}
        is_free = region.is_chain or not self._traits[region.seed].anchor
        wanted = {node: self._wanted(node, is_free) for node in outputs}
        return Subgraph(ordered, inputs, list(settings), wanted, region.is_chain, rounded=region.rounded)

    def _last_dense(self, chain: list[Node]) -> tuple[int, Order]:
        """Views that a kernel can take as tensors of their own stay outside it, so that more pieces are equal."""
        base = chain[0]
        if (order := self.orders.get(base, dense_order(base))) is None:  # it will be copied
            return 0, traced_order(base)
        for place in reversed(range(1, len(chain))):
            view = self._viewed(chain[place], order) if is_tensor(chain[place]) else None
            if view is None or view.storage_offset() * view.itemsize % VECTOR_BYTES:
                continue
            if (own := order_of(view.shape, view.stride())) is not None:
                return place, own
        return 0, order

    def _viewed(self, node: Node, order: Order) -> torch.Tensor | None:
        base = chain_of(node)[0]
        meta = torch.empty_permuted(shape_at(base, self._sizes), order, dtype=traced(base).dtype, device="meta")
        view: torch.Tensor | None = viewed(node, {base: meta}, self._sizes)
        return view

    def _wanted(self, value: Node, is_free: bool) -> Order | None:
        """A kernel that is free to store in any order stores in that which the first product to read it needs."""
        as_traced = traced_order(value)
        if self._is_seen(value):
            return as_traced
        for reader, view in reads_of(value) if is_free else ():
            if (traits := self._traits.get(reader)) and traits.anchor and view in factors_of(reader):
                orders = [as_traced, channels_last(len(as_traced))] if len(as_traced) > 2 else [as_traced]
                return next((x for x in orders if _suits(traits.anchor.op, self._viewed(view, x))), None)
        return None

    def _is_seen(self, value: Node) -> bool:
        """Whether PyTorch or the caller gets it, or a view of it."""
        reads = (x for x in reads_of(value) if not (x[0].op == "output" and x[1] is value and value in self._saved))
        return any(reader not in self._traits or reader in self._particular for reader, _ in reads)


def _suits(op: str, factor: torch.Tensor | None) -> bool:
    if factor is None:
        return False
    if op == "gemm":
        return bool(factor.is_contiguous() or factor.mT.is_contiguous())
    return bool(factor.permute(channels_last(factor.dim())).is_contiguous())


def for_any_strides(module: GraphModule) -> GraphModule:
    """Restores the traced strides before each call that may rely on them. Some would give wrong values otherwise."""
    graph = module.graph
    for node in [node for node in graph.nodes if node.op == "call_function" and not _is_indifferent(node)]:
        for operand in operands_of(node):
            if order := dense_order(operand):
                with graph.inserting_before(node):
                    node.replace_input_with(operand, inserted(graph, traced(operand), laid_out, operand, order))
    module.recompile()
    return module


def _is_indifferent(node: Node) -> bool:
    """Only autograd makes a backward call, which may count on how the forward one left its results."""
    is_plain = node.target in MEANINGS and not name_of(node).endswith("_backward")
    return is_plain or is_pointwise(node) or is_mutation(node) or node.target in (*ANCHORS, operator.getitem)


def laid_out(tensor: torch.Tensor, order: Order) -> torch.Tensor:
    permuted = tensor.permute(order)
    if permuted.is_contiguous() and 1 not in tensor.shape:
        return tensor
    # Flattening resets the strides of dimensions of one element, by which later calls choose their layouts.
    return permuted.contiguous().view(-1).view(permuted.shape).permute(inverse(order)).detach()
