"""Gives each tensor of a `_foreach` call a call of its own, so that all of an optimizer's work on it can be fused."""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from metasched.pytorch.nodes import (
    arguments_of,
    aten,
    inserted,
    is_float_tensor,
    is_tensor,
    name_of,
    results_of,
    traced,
)
from metasched.pytorch.repeats import is_mutation

_PREFIX = "_foreach_"
_RENAMED = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}


def separate_foreach(graph: Graph) -> None:
    """One that has tensors of a kind that no piece takes stays whole, since PyTorch then needs fewer launches."""
    moved: dict[tuple[Node, torch.device], Node] = {}
    for node in [x for x in graph.nodes if name_of(x).startswith(_PREFIX) and not is_mutation(x)]:
        name, given = name_of(node).removeprefix(_PREFIX), arguments_of(node)
        tensors = [x for each in given.values() if isinstance(each, list) for x in each if is_tensor(x)]
        device = traced(tensors[0]).device
        numbers = [x for x in given.values() if is_tensor(x)]
        if not all(is_float_tensor(x, device) for x in tensors) or any(traced(x).dim() for x in numbers):
            continue
        if not (packet := getattr(aten, _RENAMED.get(name, name), None)):
            continue
        with graph.inserting_before(node):
            for number in (x for x in numbers if traced(x).device != device and (x, device) not in moved):
                moved[number, device] = inserted(graph, traced(number).to(device), number_on, number, device)
            given = map_arg(given, lambda x, device=device: moved.get((x, device), x))
            for place, result in results_of(node).items():
                own = {key: x[place] if isinstance(x, list) else x for key, x in given.items()}
                result.replace_all_uses_with(_call_of(graph, packet, own), propagate_meta=True)
    graph.eliminate_dead_code()


def _call_of(graph: Graph, packet: Any, given: dict[str, Any]) -> Node:
    if packet in (aten.addcmul, aten.addcdiv) and "scalars" in given:
        given["value"] = given.pop("scalars")
    kwargs = {key: given.pop(key) for key in ("alpha", "value", "dtype") if key in given}
    args = tuple(given.values())
    overload = torch._C._jit_resolve_packet(
        packet._qualified_op_name, *map_arg(args, traced), **map_arg(kwargs, traced)
    )
    node: Node = graph.call_function(getattr(packet, overload), args, kwargs)
    return node


def number_on(number: torch.Tensor, device: torch.device) -> torch.Tensor:
    """As of a learning rate on the CPU. Its value is an argument of the launch, so nothing waits for a copy."""
    return torch.full((), number.item(), dtype=number.dtype, device=device)
