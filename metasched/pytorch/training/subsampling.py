"""A convolution with strides whose window is one pixel reads only some pixels, and the others have no gradient.

So the gradient of its image is a small product, which is then spread out among zeros.
"""

from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from metasched.compute.functions import cast, where
from metasched.compute.value import Value
from metasched.pytorch.aten.calls import AtenCall
from metasched.pytorch.aten.terms import Order, Term, computed
from metasched.pytorch.nodes import Shape, arguments_of, aten, called, inserted, shape_of, traced, traced_order


def subsamples(backward: Node) -> bool:
    given = arguments_of(backward)
    pixels, window = shape_of(given["input"])[2:], shape_of(given["weight"])[2:]
    is_plain = given["groups"] == 1 and len(window) < 3 and not (given["transposed"] or any(given["padding"]))
    are_fixed = all(isinstance(extent, int) for extent in pixels)
    return is_plain and are_fixed and set(window) == {1} and set(given["stride"]) != {1}


def gradient_of_image(graph: Graph, backward: Node, result: Node) -> Node:
    given, pixels = arguments_of(backward), shape_of(result)[2:]
    ones, zeros, strides = [1] * len(pixels), [0] * len(pixels), (given["stride"] * len(pixels))[: len(pixels)]
    operands = given["grad_output"], given["weight"], None
    product = called(graph, aten.convolution.default, *operands, ones, zeros, ones, True, zeros, 1)  # transposed
    return inserted(graph, traced(result), spread, product, pixels, strides, traced_order(result))


def spread(images: torch.Tensor, pixels: Shape, strides: Sequence[int], order: Order) -> torch.Tensor:
    result = torch.empty_permuted((*images.shape[:2], *pixels), order, dtype=images.dtype, device=images.device).zero_()
    result[..., *(slice(None, None, stride) for stride in strides)] = images
    return result


def spread_term(call: AtenCall) -> Term:
    images, _, strides, _ = call.args

    def element(image: Value, channel: Value, *pixel: Value) -> Value:
        is_between = sum(at % stride for at, stride in zip(pixel, strides)) > 0
        source = [at // stride for at, stride in zip(pixel, strides)]
        return where(is_between, cast(0, call.dtype), images[[image, channel, *source]])

    return computed("spread", call.shape, call.dtype, element)
