"""Rewrites of a graph that let more of it become pieces."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from metasched.pytorch.nodes import arguments_of, aten, inserted, is_float_tensor, results_of, shape_of, traced
from metasched.pytorch.repeats import merge_repeats
from metasched.pytorch.sorts import simplify_sorts

_FIXED_BATCH_NORMS = aten._native_batch_norm_legit_no_training.default, aten._batch_norm_no_update.default
_STATISTICS = "weight", "bias", "running_mean", "running_var"
_PRODUCTS = aten.convolution.default, aten.mm.default, aten.addmm.default
_MOST_ALONE = 16  # so many launches take as long as PyTorch's calls for any number of batch norms


def prepare(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target in (aten.view.default, aten._unsafe_view.default):  # what they view may get other strides
            with graph.inserting_before(node):
                _replace(node, inserted(graph, traced(node), aten.reshape.default, *node.args))
        elif node.target in _FIXED_BATCH_NORMS:
            _separate_empty_statistics(graph, node)
    graph.eliminate_dead_code()
    for node in [node for node in graph.nodes if node.target is aten.convolution_backward.default]:
        _separate_gradients(graph, node)
    graph.eliminate_dead_code()
    simplify_sorts(graph)
    graph.eliminate_dead_code()
    merge_repeats(graph)
    _fold_batch_norms(graph)


def _separate_gradients(graph: Graph, node: Node) -> None:
    for which, result in results_of(node).items():
        with graph.inserting_before(result):
            if which == 2:  # the bias
                others = [dim for dim in range(len(shape_of(node.args[0]))) if dim != 1]
                _replace(result, inserted(graph, traced(result), aten.sum.dim_IntList, node.args[0], others))
            else:
                mask = [each == which for each in range(3)]
                result.args = inserted(graph, traced(node), node.target, *node.args[:-1], mask), which
    graph.erase_node(node)


def _separate_empty_statistics(graph: Graph, norm: Node) -> None:
    """They are saved for the backward pass, and no kernel can give them."""
    for result in (each for each in results_of(norm).values() if shape_of(each) == (0,)):
        with graph.inserting_before(result):
            made = inserted(graph, value := traced(result), aten.empty.memory_format, [0])
        made.kwargs = {"dtype": value.dtype, "device": value.device}
        _replace(result, made)


def _replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def _fold_batch_norms(graph: Graph) -> None:
    """Makes an epilogue of each that follows a product.

    Each of a few gets its scale and shift from a kernel of its own. For many, a few of PyTorch's calls give them all.
    """
    alike = defaultdict[tuple[Any, ...], list[Node]](list)
    for node in filter(_is_foldable, graph.nodes):
        given = arguments_of(node)
        alike[given["eps"], traced(given["input"]).device].append(node)
    for (eps, _), norms in alike.items():
        for together in [norms] if len(norms) > _MOST_ALONE else [[norm] for norm in norms]:
            _fold(graph, together, eps)


def _fold(graph: Graph, norms: list[Node], eps: float) -> None:
    vectors = [arguments_of(norm)[key] for key in _STATISTICS for norm in norms]
    images = [norm.args[0] for norm in norms]
    shapes = [(shape_of(image)[1], *[1] * (len(shape_of(image)) - 2)) for image in images]
    values = [traced(images[0]).new_empty(shape, dtype=torch.float32) for shape in shapes * 2]
    with graph.inserting_before(norms[0]):
        folded = inserted(graph, values, scales_and_shifts, vectors, eps, shapes)
        parts = [inserted(graph, value, operator.getitem, folded, at) for at, value in enumerate(values)]
    for norm, image, scale, shift in zip(norms, images, parts, parts[len(norms) :]):
        with graph.inserting_before(norm):
            result = results_of(norm)[0]
            _replace(result, inserted(graph, traced(result), scale_and_shift, image, scale, shift))
        graph.erase_node(norm)


def _is_foldable(node: Node) -> bool:
    if node.target not in _FIXED_BATCH_NORMS or list(results_of(node)) != [0]:
        return False
    given = arguments_of(node)
    image, vectors = given["input"], [given[key] for key in _STATISTICS]
    if image.target not in _PRODUCTS or len(image.users) > 1 or not isinstance(shape_of(image)[1], int):
        return False
    are_floats = all(is_float_tensor(each, traced(image).device) for each in (image, *vectors))
    return are_floats and all(vector.op == "placeholder" for vector in vectors)


def scales_and_shifts(vectors: list[torch.Tensor], eps: float, shapes: list[tuple[int, ...]]) -> list[torch.Tensor]:
    """Computed at each call, so that changes to the parameters count however they were made."""
    weight, bias, mean, variance = torch.cat(vectors).float().view(len(_STATISTICS), -1)
    scale = weight * torch.rsqrt(variance + eps)
    channels = [shape[0] for shape in shapes]
    parts = *scale.split(channels), *torch.addcmul(bias, mean, scale, value=-1).split(channels)
    return [part.view(shape) for part, shape in zip(parts, shapes * 2)]


def scale_and_shift(x: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
    return torch.addcmul(shift, x, scale).to(x.dtype)
