"""Rewrites of a graph that let more of it become pieces."""

import operator

import torch
from torch.fx import Graph, Node

from metasched.pytorch.foreach import separate_foreach
from metasched.pytorch.gates import separate_gates
from metasched.pytorch.nodes import Shape, arguments_of, aten, inserted, is_float_tensor, results_of, shape_of, traced
from metasched.pytorch.repeats import merge_repeats
from metasched.pytorch.sorts import simplify_sorts
from metasched.pytorch.training.subsampling import gradient_of_image, subsamples

_FIXED_BATCH_NORMS = aten._native_batch_norm_legit_no_training.default, aten._batch_norm_no_update.default
_STATISTICS = "weight", "bias", "running_mean", "running_var"
_PRODUCTS = aten.convolution.default, aten.mm.default, aten.addmm.default


def prepare(graph: Graph) -> None:
    separate_foreach(graph)
    for node in list(graph.nodes):
        if node.target in (aten.view.default, aten._unsafe_view.default):  # what they view may get other strides
            with graph.inserting_before(node):
                _replace(node, inserted(graph, traced(node), aten.reshape.default, *node.args))
        elif node.target in _FIXED_BATCH_NORMS:
            _separate_empty_statistics(graph, node)
        elif node.target is aten._native_batch_norm_legit_functional.default:
            _narrow_running_statistics(node)
    graph.eliminate_dead_code()
    for node in [node for node in graph.nodes if node.target is aten.convolution_backward.default]:
        _separate_gradients(graph, node)
    for node in graph.find_nodes(op="call_function", target=aten.native_layer_norm_backward.default):
        _separate_parameters(graph, node)
    graph.eliminate_dead_code()
    simplify_sorts(graph)
    graph.eliminate_dead_code()
    separate_gates(graph)
    merge_repeats(graph)
    _fold_batch_norms(graph)


def _separate_gradients(graph: Graph, node: Node) -> None:
    for which, result in results_of(node).items():
        with graph.inserting_before(result):
            if which == 2:  # the bias
                others = [dim for dim in range(len(shape_of(node.args[0]))) if dim != 1]
                _replace(result, inserted(graph, traced(result), aten.sum.dim_IntList, node.args[0], others))
            elif which == 0 and subsamples(node):
                _replace(result, gradient_of_image(graph, node, result))
            else:
                mask = [each == which for each in range(3)]
                result.args = inserted(graph, traced(node), node.target, *node.args[:-1], mask), which
    graph.erase_node(node)


def _separate_parameters(graph: Graph, norm: Node) -> None:
    """Their gradients are sums down columns, which share no kernel with that of the data."""
    others = [result for number, result in results_of(norm).items() if number]
    if others and 0 in results_of(norm):
        with graph.inserting_before(norm):
            twin = inserted(graph, traced(norm), norm.target, *norm.args[:-1], [False, *norm.args[-1][1:]])
        for result in others:
            result.update_arg(0, twin)
            twin.append(result)
        norm.update_arg(len(norm.args) - 1, [True, False, False])


def _separate_empty_statistics(graph: Graph, norm: Node) -> None:
    """They are saved for the backward pass, and no kernel can give them."""
    for result in (each for each in results_of(norm).values() if shape_of(each) == (0,)):
        with graph.inserting_before(result):
            made = inserted(graph, value := traced(result), aten.empty.memory_format, [0])
        made.kwargs = {"dtype": value.dtype, "device": value.device}
        _replace(result, made)


def _narrow_running_statistics(norm: Node) -> None:
    """They are traced as float32 and then cast, but PyTorch's kernel gives them in the dtype of the old ones."""
    for number, result in results_of(norm).items():
        if number >= 3:  # at the places of the old ones among its arguments
            result.meta["val"] = traced(norm.args[number])
            for cast in [x for x in result.users if x.target is aten._to_copy.default]:
                if traced(cast).dtype is traced(result).dtype:
                    _replace(cast, result)


def _replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def _fold_batch_norms(graph: Graph) -> None:
    """Makes an epilogue of each that follows a product. All scales and shifts come first, to share launches."""
    start = next((node for node in graph.nodes if node.op != "placeholder"), None)
    for norm in list(filter(_is_foldable, graph.nodes)):
        given = arguments_of(norm)
        image, vectors, result = given["input"], [given[key] for key in _STATISTICS], results_of(norm)[0]
        shape = shape_of(image)[1], *[1] * (len(shape_of(image)) - 2)
        values = [traced(image).new_empty(shape, dtype=torch.float32) for _ in range(2)]
        with graph.inserting_before(start):
            folded = inserted(graph, values, scales_and_shifts, *vectors, given["eps"], shape)
            parts = [inserted(graph, value, operator.getitem, folded, at) for at, value in enumerate(values)]
        with graph.inserting_before(norm):
            _replace(result, inserted(graph, traced(result), scale_and_shift, image, *parts))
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


def scales_and_shifts(
    weight: torch.Tensor, bias: torch.Tensor, mean: torch.Tensor, variance: torch.Tensor, eps: float, shape: Shape
) -> list[torch.Tensor]:
    """Computed at each call, so that changes to the parameters count however they were made."""
    scale = weight * torch.rsqrt(variance.float() + eps)
    return [scale.view(shape), (bias - mean * scale).view(shape)]


def scale_and_shift(x: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
    return torch.addcmul(shift, x, scale).to(x.dtype)
