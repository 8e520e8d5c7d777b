"""What the nodes of an ATen graph say about their values. Nothing here compares a SymInt, which would add a guard."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from metasched.errors import Error
from metasched.ir.extent import is_fixed
from metasched.pytorch.symbolic import as_extent

aten = torch.ops.aten

Extent = Any  # an int, or a SymPy expression of dynamic sizes
Shape = tuple[Extent, ...]
Sizes = Mapping[Any, int]  # a value for each symbol: an integer, or an extent of definitions

_GUESS = 1024
_FLOATS = torch.float32, torch.float16, torch.bfloat16


class Unsupported(Exception):
    """Says why something is left to PyTorch."""


def reason_of(error: BaseException) -> str:
    """For the report, which has a line for each graph."""
    line = str(error).strip().partition("\n")[0]
    return line if isinstance(error, Unsupported | Error) else f"{type(error).__name__}: {line}"


def traced(node: Node) -> Any:
    """The fake tensor, the size or the tuple of those that stood for its value."""
    return node.meta.get("val")


def extent_of(size: Any) -> Extent:
    expr = size.node.expr if isinstance(size, torch.SymInt) else size
    return expr if getattr(expr, "free_symbols", None) else int(expr)


def shape_of(node: Node) -> Shape:
    return tuple(map(extent_of, traced(node).shape))


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(traced(node), torch.Tensor)


def has_fixed_shape(node: Node) -> bool:
    return is_tensor(node) and all(isinstance(extent, int) for extent in shape_of(node))


def nbytes_of(node: Node) -> int:
    """Of a tensor of fixed shape. PyTorch's own count fails if its strides or its offset are dynamic."""
    return int(math.prod(shape_of(node)) * traced(node).itemsize)


def is_float_tensor(node: Node | None, device: torch.device) -> bool:
    if not is_tensor(node):
        return False
    value = traced(node)
    is_here = value.device.type in ("cpu", "cuda")
    return value.dtype in _FLOATS and value.device == device and is_here and value.layout is torch.strided


def depends_on_data(node: Node) -> bool:
    """Whether it is a size that is read from a tensor, or a tensor that lies as such a size says."""
    value = traced(node)
    is_symbolic = isinstance(value, torch.SymInt) or getattr(value, "_has_symbolic_sizes_strides", False)
    return bool(is_symbolic and free_unbacked_symbols(value))


def first_sizes(graph: Graph) -> dict[Any, int]:
    """The dynamic sizes of the call that was traced. Those that depend on data have no value."""
    values = [traced(node) for node in graph.nodes]
    sizes = [size for value in values for size in (value.shape if isinstance(value, torch.Tensor) else [value])]
    symbolic = [size.node for size in sizes if isinstance(size, torch.SymInt)]
    return {each.expr: int(each.hint) for each in symbolic if each.expr.is_Symbol and each.hint is not None}


def evaluated(extent: Extent, sizes: Sizes) -> int:
    if isinstance(extent, int):
        return extent
    if not extent.free_symbols <= sizes.keys():
        raise Unsupported("a size depends on data")
    return int(extent.subs(sizes)) if is_fixed(*sizes.values()) else as_extent(extent, sizes)


def shape_at(node: Node, sizes: Sizes) -> tuple[int, ...]:
    return tuple(evaluated(extent, sizes) for extent in shape_of(node))


def dense_order(node: Node) -> tuple[int, ...] | None:
    """Its dimensions from the outermost in memory to the innermost, or None if it has gaps or repeats."""
    if not is_tensor(node) or traced(node).layout is not torch.strided:
        return None
    return order_of(*(list(map(_typical, each)) for each in (traced(node).shape, traced(node).stride())))


def traced_order(node: Node) -> tuple[int, ...]:
    """Row-major, if it has no order."""
    return dense_order(node) or tuple(range(traced(node).dim()))


def order_of(sizes: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
    order = sorted(range(len(sizes)), key=lambda dim: (-strides[dim], sizes[dim] == 1))
    steps = {dim: math.prod(sizes[inner] for inner in order[place + 1 :]) for place, dim in enumerate(order)}
    return tuple(order) if all(sizes[dim] == 1 or strides[dim] == steps[dim] for dim in order) else None


def _typical(size: Any) -> int:
    """Its value in the call that was traced, with a guess for what depends on data."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    sizes = size.node.shape_env
    known = sizes.backed_var_to_val if hasattr(sizes, "backed_var_to_val") else sizes.var_to_val
    return int(size.node.expr.subs({symbol: known.get(symbol, _GUESS) for symbol in size.node.expr.free_symbols}))


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def is_aten(call: Any) -> bool:
    return isinstance(call, torch._ops.OpOverload) and call.namespace == "aten"


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_repeatable(call: Any) -> bool:
    """Whether equal arguments give equal values."""
    return is_aten(call) and torch.Tag.nondeterministic_seeded not in call.tags and "empty" not in call.__name__


def arguments_of(node: Node) -> dict[str, Any]:
    """Those of an ATen call, by name and with their defaults."""
    return named_arguments(node.target, node.args, node.kwargs)


def named_arguments(call: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    declared = call._schema.arguments
    given = dict(zip((each.name for each in declared), args)) | dict(kwargs)
    return {each.name: given.get(each.name, each.default_value) for each in declared}


def results_of(node: Node) -> dict[int, Node]:
    """The used parts of a call that gives a tuple."""
    return {user.args[1]: user for user in node.users if user.target is operator.getitem}


def inserted(graph: Graph, value: Any, function: Any, *args: Any) -> Node:
    node: Node = graph.call_function(function, args)
    node.meta["val"] = value
    return node


def called(graph: Graph, call: torch._ops.OpOverload, *args: object, **kwargs: object) -> Node:
    """It is traced on the values of its arguments."""
    node = inserted(graph, call(*torch.fx.map_arg(args, traced), **kwargs), call, *args)
    node.kwargs = kwargs
    return node


def extracted(
    calls: Iterable[Node], inputs: Iterable[Node], outputs: Iterable[Node]
) -> tuple[GraphModule, dict[Node, Node]]:
    """A module that makes just these calls, and its copy of each node."""
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node, placeholder in copies.items():
        placeholder.meta["val"] = traced(node)
    for node in calls:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return GraphModule(torch.nn.Module(), graph), copies


def name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]
