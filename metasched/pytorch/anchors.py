"""The calls with which a piece starts: products, convolutions, their gradients and pooling, as built-in operators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch.fx import Node
from torch.fx.node import map_arg

from metasched.pytorch.frames import Frame, Groups, Operand
from metasched.pytorch.nodes import (
    Extent,
    Unsupported,
    arguments_of,
    aten,
    dtype_of,
    is_float_tensor,
    is_tensor,
    results_of,
    shape_of,
    strides_of,
    traced,
)

# By rank. A sequence is an image of one row. Weights are arranged as images are.
_CHANNELS_LAST: dict[int, Groups] = {3: ((0,), (), (2,), (1,)), 4: ((0,), (2,), (3,), (1,))}
_NEUTRAL = {"stride": 1, "padding": 0, "dilation": 1}


class Anchor(NamedTuple):
    op: str
    keys: dict[str, Any]  # the operator's, in which sizes may be symbolic
    operands: tuple[Operand, ...]
    result: Node  # the call itself, or the part of its tuple that is used
    groups: Groups
    bias: Operand | None = None

    @property
    def frame(self) -> Frame:
        return Frame.of(shape_of(self.result), self.groups)


def anchor_of(node: Node) -> Anchor:
    """Raises `Unsupported`."""
    if not all(map(is_tensor, _settings_and_tensors(node))):
        raise Unsupported("a setting of it is dynamic")
    anchor = ANCHORS[node.target](node, arguments_of(node))
    tensors = [anchor.result, *(operand.node for operand in (*anchor.operands, anchor.bias) if operand)]
    device = traced(anchor.result).device
    if not all(is_float_tensor(tensor, device) for tensor in tensors):
        raise Unsupported(f"it is {dtype_of(anchor.result)} on {device.type}")
    return anchor


def _settings_and_tensors(node: Node) -> list[Node]:
    found: list[Node] = []
    map_arg({key: value for key, value in arguments_of(node).items() if key != "bias_sizes"}, found.append)
    return found


def _product(node: Node, given: dict[str, Any]) -> Anchor:
    if given.get("alpha", 1) != 1 or given.get("beta", 1) != 1:
        raise Unsupported("it has alpha or beta")
    *bias, left, right = node.args[:3]
    rank, letters = len(shape_of(node)), [_storage(factor) for factor in (left, right)]
    plain = tuple((dim,) for dim in range(rank))
    arranged = {"n": plain, "t": (*plain[:-2], plain[-1], plain[-2])}
    operands = tuple(Operand(factor, arranged[letter]) for factor, letter in zip((left, right), letters))
    batch = {"batch": shape_of(node)[0]} if rank > 2 else {}
    keys = {**batch, **dict(zip("mnk", (*shape_of(node)[-2:], shape_of(left)[-1]))), "layout": "".join(letters)}
    anchor = Anchor("gemm", keys, operands, node, plain)
    if bias and not (anchor := anchor._replace(bias=anchor.frame.operand(bias[0]))).bias:
        raise Unsupported("its bias is not known to have its sizes")
    return anchor


def _storage(matrix: Node) -> str:
    """`t` if it is stored transposed."""
    (down, across), (rows, columns) = strides_of(matrix)[-2:], shape_of(matrix)[-2:]
    return "t" if down < across and rows != 1 and columns != 1 else "n"


def _convolution(node: Node, given: dict[str, Any]) -> Anchor:
    image, weight = given["input"], given["weight"]
    anchor = (_transposed if given["transposed"] else _forward)(given, image, weight, node)
    return anchor._replace(bias=Operand(given["bias"], ((0,),), (3,))) if given["bias"] else anchor


def _gradient(node: Node, given: dict[str, Any]) -> Anchor:
    """Of the data or of the weights. `prepare` has given each a call of its own."""
    ((which, result),) = results_of(node).items()
    gradient, image, weight = given["grad_output"], given["input"], given["weight"]
    if which == 0:
        return (_forward if given["transposed"] else _transposed)(given, gradient, weight, result)
    if given["transposed"]:
        gradient, image = image, gradient
    keys = _window(given, image, shape_of(weight)[2:], k=shape_of(weight)[0])
    return _over_images("conv2d_backward_weight", _ungrouped(given, keys), [gradient, image], result)


def _forward(given: dict[str, Any], image: Node, weight: Node, result: Node) -> Anchor:
    keys = _window(given, image, shape_of(weight)[2:], k=shape_of(weight)[0])
    return _over_images("conv2d", keys | {"groups": given["groups"]}, [image, weight], result)


def _transposed(given: dict[str, Any], image: Node, weight: Node, result: Node) -> Anchor:
    keys = _window(given, image, shape_of(weight)[2:], k=shape_of(weight)[1])
    sides = zip((keys["h"], keys["w"]), *(keys[key] for key in ("kernel", "stride", "padding", "dilation")))
    reached = [(size - 1) * step - 2 * margin + (taps - 1) * gap + 1 for size, taps, step, margin, gap in sides]
    extra = tuple(wanted - size for wanted, size in zip((1, *shape_of(result)[2:])[-2:], reached))
    return _over_images(
        "conv2d_transpose", _ungrouped(given, keys) | {"output_padding": extra}, [image, weight], result
    )


def _pooling(op: str, node: Node, given: dict[str, Any]) -> Anchor:
    image, results = given["self"], results_of(node) or {0: node}
    if list(results) != [0]:
        raise Unsupported("its indices are needed")
    is_plain = not (given["ceil_mode"] or given.get("divisor_override")) and set(given.get("dilation", [1])) == {1}
    if not is_plain or len(shape_of(image)) != 4 or (any(given["padding"]) and given.get("count_include_pad") is False):
        raise Unsupported("its window is not a plain one")
    settings = {"stride": given["stride"] or given["kernel_size"], "padding": given["padding"]}
    return _over_images(op, _window(settings, image, given["kernel_size"]), [image], results[0])


def _window(given: dict[str, Any], image: Node, kernel: Sequence[Extent], **filters: Extent) -> dict[str, Any]:
    n, c, *pixels = shape_of(image)
    if len(pixels) > 2:
        raise Unsupported("it has three dimensions")

    def both(values: Sequence[Extent], neutral: int) -> tuple[Extent, Extent]:
        return values[0] if len(pixels) == 2 else neutral, values[-1]

    pairs = {key: both(given[key], neutral) for key, neutral in _NEUTRAL.items() if key in given}
    return {"n": n, **dict(zip("hw", both(pixels, 1))), "c": c, **filters, "kernel": both(kernel, 1), **pairs}


def _ungrouped(given: dict[str, Any], keys: dict[str, Any]) -> dict[str, Any]:
    if given["groups"] != 1:
        raise Unsupported("it has groups")
    return keys


def _over_images(op: str, keys: dict[str, Any], tensors: list[Node], result: Node) -> Anchor:
    groups = _CHANNELS_LAST[len(shape_of(result))]
    return Anchor(op, keys, tuple(Operand(tensor, groups) for tensor in tensors), result, groups)


ANCHORS: dict[Any, Callable[[Node, dict[str, Any]], Anchor]] = {
    **dict.fromkeys((aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default), _product),
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _gradient,
    aten.max_pool2d_with_indices.default: partial(_pooling, "max_pool2d"),
    aten.avg_pool2d.default: partial(_pooling, "avg_pool2d"),
}
