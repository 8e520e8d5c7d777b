"""Makes two products of one whose halves gate each other, as in a GLU. The gate is then their epilogue."""

from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from metasched.pytorch.flow import chain_of
from metasched.pytorch.nodes import arguments_of, aten, called, results_of, shape_of, traced

_PRODUCTS = aten.mm.default, aten.addmm.default


def separate_gates(graph: Graph) -> None:
    for product in [node for node in graph.nodes if node.target in _PRODUCTS and _has_dense_halves(node)]:
        (whole, *others) = product.users
        if others or whole.target is not aten.reshape.default or shape_of(whole)[-1:] != shape_of(product)[-1:]:
            whole = product
        if len(whole.users) == 1 and (glu := next(iter(whole.users))).target is aten.glu.default:
            _spell_out(graph, glu)
        if len(halves := _halves_of(whole)) == 2 and not set(_chain(halves[0])).isdisjoint(_chain(halves[1])):
            for number, half in enumerate(halves):
                half.replace_all_uses_with(_half_product(graph, product, whole, number))
    graph.eliminate_dead_code()


def _has_dense_halves(product: Node) -> bool:
    """Of its weights, which are an input."""
    *bias, _, weights = product.args
    width, is_stored = shape_of(product)[1], chain_of(weights)[0].op == "placeholder"
    is_even = isinstance(width, int) and width % 2 == 0 and all(shape_of(x) == (width,) for x in bias)
    return is_even and is_stored and bool(product.users) and traced(weights).T.is_contiguous()


def _is_last(dim: int, node: Node) -> bool:
    return dim in (-1, len(shape_of(node)) - 1)


def _half(graph: Graph, node: Node, number: int) -> Node:
    width = shape_of(node)[-1] // 2
    return called(graph, aten.slice.Tensor, node, -1, number * width, (number + 1) * width)


def _spell_out(graph: Graph, glu: Node) -> None:
    if _is_last(arguments_of(glu)["dim"], glu):
        with graph.inserting_before(glu):
            values, gates = (_half(graph, glu.args[0], number) for number in range(2))
            gated = called(graph, aten.mul.Tensor, values, called(graph, aten.sigmoid.default, gates))
        glu.replace_all_uses_with(gated)
        graph.erase_node(glu)


def _halves_of(whole: Node) -> list[Node]:
    """Empty, unless they are all that is read of it."""
    width, halves = shape_of(whole)[-1] // 2, dict[int, Node]()
    for user in whole.users:
        given = arguments_of(user) if user.target in (aten.split.Tensor, aten.slice.Tensor) else None
        if not given or not _is_last(given["dim"], whole):
            return []
        if user.target is aten.split.Tensor:
            found = {number * width: half for number, half in results_of(user).items()}
        else:
            found = {given["start"] or 0: user} if given["step"] == 1 else {-1: user}
        if not found.keys() <= {0, width} - halves.keys() or any(shape_of(x)[-1] != width for x in found.values()):
            return []
        halves |= found
    return [halves[start] for start in sorted(halves)]


def _chain(node: Node) -> Iterator[Node]:
    """The elementwise calls that follow it, as long as each is the only reader of the one before."""
    while len(node.users) == 1:
        node = next(iter(node.users))
        if torch.Tag.pointwise not in getattr(node.target, "tags", ()):
            return
        yield node


def _half_product(graph: Graph, product: Node, whole: Node, number: int) -> Node:
    *bias, left, weights = product.args
    with graph.inserting_before(product):
        operands = *(_half(graph, x, number) for x in bias), left, _half(graph, weights, number)
        half = called(graph, product.target, *operands, **product.kwargs)
    if whole is product:
        return half
    with graph.inserting_before(whole):
        return called(graph, aten.reshape.default, half, [*whole.args[1][:-1], shape_of(half)[-1]])
