"""The flow of tensors through a graph. Views compute nothing, and belong to whoever reads them."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from metasched.pytorch.aten.views import VIEWS
from metasched.pytorch.nodes import Sizes, depends_on_data, evaluated, extent_of, is_tensor, results_of, traced


def is_view(node: Node) -> bool:
    """Whether it is one whose values do not depend on strides, and whose place is known before the graph runs."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    is_strided = node.target in VIEWS and is_tensor(node.args[0]) and traced(node.args[0]).layout is torch.strided
    return is_strided and not any(map(depends_on_data, node.all_input_nodes))


def chain_of(node: Node) -> list[Node]:
    """The tensor that it views, the views in between, and itself."""
    return [*chain_of(node.args[0]), node] if is_view(node) else [node]


def maker_of(value: Node) -> Node:
    return value.args[0] if value.target is operator.getitem else value


def values_of(call: Node) -> list[Node]:
    """The call itself, or the used parts of its tuple."""
    return list(results_of(call).values()) or [call]


def operands_of(call: Node) -> list[Node]:
    return list(filter(is_tensor, call.all_input_nodes))


def producers_of(call: Node) -> list[Node]:
    return list(dict.fromkeys(maker_of(chain_of(operand)[0]) for operand in operands_of(call)))


def reads_of(value: Node) -> Iterator[tuple[Node, Node]]:
    """Each call that reads it, with the view through which it does."""
    for user in value.users:
        yield from reads_of(user) if is_view(user) else [(user, value)]


def readers_of(call: Node) -> list[Node]:
    return list(dict.fromkeys(reader for value in values_of(call) for reader, _ in reads_of(value)))


def shares_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(one.untyped_storage()._cdata == other.untyped_storage()._cdata)


def viewed(node: Node, metas: Mapping[Node, torch.Tensor], sizes: Sizes) -> Any:
    """How it lies, if the tensor that it views lies as `metas` says. None if it would then be a copy."""
    if not is_view(node):
        return metas[node]
    if (source := viewed(node.args[0], metas, sizes)) is None:
        return None
    settings = map_arg(node.args[1:], lambda size: evaluated(extent_of(traced(size)), sizes))
    view = node.target(source, *settings, **node.kwargs)
    is_copy = isinstance(view, torch.Tensor) and isinstance(source, torch.Tensor) and not shares_memory(view, source)
    return None if is_copy else view
