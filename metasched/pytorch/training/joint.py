"""Adds calls to the joint graph of both passes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import Node
from torch.fx.node import map_arg

from metasched.pytorch.nodes import aten, traced


class Writer:
    """Its calls belong to the same pass and the same checkpoint as the one that it was made for."""

    def __init__(self, node: Node) -> None:
        self._graph = node.graph
        self._meta = {key: value for key, value in node.meta.items() if key not in ("val", "tensor_meta")}

    def __call__(self, function: Any, *args: Any, **kwargs: Any) -> Node:
        node: Node = self._graph.call_function(function, args, kwargs)
        node.meta = self._meta | {"val": function(*map_arg(args, traced), **kwargs)}
        return node

    def cast(self, node: Node, dtype: torch.dtype = torch.float32) -> Node:
        return node if traced(node).dtype is dtype else self(aten._to_copy.default, node, dtype=dtype)


@contextmanager
def writing_after(node: Node) -> Iterator[Writer]:
    """Until the graph is put in order, a new call may come before its operands or after its readers."""
    with node.graph.inserting_before(node.next), detect_fake_mode(traced(node)):
        yield Writer(node)
