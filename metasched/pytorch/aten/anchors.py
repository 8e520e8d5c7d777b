"""Products and convolutions, and the gradients of those, as built-in operators, whose operands must be dense."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from torch.fx import Node

from metasched.compute.functions import cast
from metasched.compute.value import Value
from metasched.ir.dtype import FLOAT32
from metasched.ir.expr import Access, accesses, variables
from metasched.ir.extent import is_fixed
from metasched.pytorch.aten.attention import ATTENTIONS, Attention, product
from metasched.pytorch.aten.block_scales import block_scaled_product
from metasched.pytorch.aten.calls import AtenCall, table
from metasched.pytorch.aten.gradients import derived_gradients
from metasched.pytorch.aten.grouped import GROUPED, group_of_each, grouped_product, product_of_segments
from metasched.pytorch.aten.quantized import int4_weights
from metasched.pytorch.aten.terms import Order, Term
from metasched.pytorch.nodes import Unsupported
from metasched.pytorch.training.attention import attention_gradients
from metasched.pytorch.training.losses import wide_product
from metasched.workloads.registry import describe

Results = Term | dict[int, Term]
_NEUTRAL = {"stride": 1, "padding": 0, "dilation": 1}


class Anchor(NamedTuple):
    op: str
    keys: dict[str, Any]
    operands: Sequence[tuple[Term, Order]]  # with how each must lie
    order: Order  # of the result
    bias: Term | None = None
    scales: tuple[float, float] = 1, 1  # of the product and of the bias
    in_chain: Callable[[], Term] | None = None  # its result from operands that may lie anyhow, or be in no memory
    factors: Sequence[Term] = ()  # by which its elements are multiplied
    several: Callable[[], dict[int, Term]] | None = None  # in place of `in_chain`, its results by their numbers

    def finished(self, product: Value, index: Sequence[Value]) -> Value:
        alpha, beta = self.scales
        value = product if alpha == 1 else product * alpha
        value = value * reduce(Value.__mul__, (x[index] for x in self.factors)) if self.factors else value
        if self.bias is None or beta == 0:
            return value
        return value + (self.bias[index] if beta == 1 else self.bias[index] * beta)


def channels_last(rank: int) -> Order:
    return 0, *range(2, rank), 1


def factors_of(node: Node) -> Sequence[Node]:
    """The operands of an anchor other than its bias."""
    how: Any = ANCHORS[node.target]
    if how is _attention_gradients:
        return tuple(node.all_input_nodes)
    return tuple(node.args[-2:] if how is _product else node.args[: 3 if how in (_gradient, _attention) else 2])


def _product(call: AtenCall) -> Anchor:
    *bias, left, right = call.args[:3]
    return _of_matrices(call, left, right, bias[0] if bias else None)


def _scaled(call: AtenCall) -> Anchor:
    """Of float8, with a scale for each operand, for each row and column, or for blocks along the sum."""
    left, right, *scales = call.args[:4]
    if call.dtype.is_float8:
        raise Unsupported("it rounds its result to float8")
    anchor = _of_matrices(call, left, right, call.given["bias"])
    if all(x.size == 1 for x in scales):
        scales = [Term.of((), x.dtype, partial(x.__getitem__, [0] * len(x.shape))) for x in scales]
    elif [x.shape for x in scales] != [(left.shape[0], 1), (1, right.shape[1])]:
        return anchor._replace(operands=[], in_chain=block_scaled_product(left, right, *scales))
    return anchor._replace(keys=anchor.keys | {"weight_dtype": right.dtype}, factors=scales, in_chain=None)


def _of_int8(call: AtenCall) -> Anchor:
    left, weights, scales = call.args
    right = Term.of(weights.shape[::-1], left.dtype, lambda r, j: cast(weights[[j, r]], FLOAT32))
    return _of_matrices(call, left, right, None)._replace(factors=[scales], in_chain=None)


def _of_int4(call: AtenCall) -> Anchor:
    left, packed, group, scales_and_zeros = call.args
    right = int4_weights(packed, group, scales_and_zeros, left.shape[1], left.dtype)
    return _of_matrices(call, left, right, None)._replace(in_chain=None)


def _of_matrices(call: AtenCall, left: Term, right: Term, bias: Term | None) -> Anchor:
    plain = tuple(range(len(call.shape)))
    orders = {"n": plain, "t": (*plain[:-2], plain[-1], plain[-2])}
    letters = ["t" if _is_transposed(x) else "n" for x in (left, right)]
    batch = {"batch": call.shape[0]} if len(plain) > 2 else {}
    keys = {**batch, **dict(zip("mnk", (*call.shape[-2:], left.shape[-1]))), "layout": "".join(letters)}
    operands = [(factor, orders[letter]) for factor, letter in zip((left, right), letters)]
    scales = call.kwargs.get("alpha", 1), call.kwargs.get("beta", 1)
    if scales[0] == 0:  # PyTorch then reads no factor, and so passes on no NaN
        raise Unsupported("its alpha is 0")
    return Anchor("gemm", keys, operands, plain, bias, scales, partial(product, left, right))


def _is_transposed(matrix: Term) -> bool:
    """One that is decoded lies as its largest operand does, whose elements may hold several of its own."""
    if not isinstance(matrix.value, Access) and (reads := accesses(matrix.value)):
        largest = max(reads, key=lambda read: read.buffer.nbytes)
        return matrix.axes[-2] in variables(*[index for index in largest.indices if variables(index)][-1:])
    rows, columns = range(len(matrix.axes))[-2:]
    return matrix.order.index(columns) < matrix.order.index(rows)


def _grouped(call: AtenCall) -> Anchor:
    """The groups are runs of rows or, if both operands are matrices, parts of the sum."""
    left, right, ends = *call.args[:2], call.given["offs"]
    if len(left.shape) != 2 or call.given["bias"] or not is_fixed(ends.shape[0]):
        raise Unsupported("its groups are not a fixed number of runs of rows")
    keys = {"m": left.shape[0], "n": right.shape[-1], "k": left.shape[1]}

    def in_chain() -> Term:
        if len(right.shape) == 2:
            return product_of_segments(left, right, ends)
        return grouped_product(left, right, group_of_each(left.shape[0], ends))

    return Anchor("gemm", keys, [], tuple(range(len(call.shape))), in_chain=in_chain)


def _attention(call: AtenCall) -> Anchor:
    """It is always a chain."""
    if not call.used.keys() <= {0, 1} or call.given["dropout_p"]:
        raise Unsupported("it has dropout, or its bias needs a gradient")
    attention = Attention.of(call, ATTENTIONS[call.target], call.given)
    if 1 not in call.used:
        return Anchor("attention", attention.keys, [], (0, 1, 2, 3), in_chain=attention.result)
    attention.check_rows(shape := call.used[1][0])
    return Anchor("attention", attention.keys, [], (0, 1, 2, 3), several=partial(attention.for_training, shape))


def _attention_gradients(call: AtenCall) -> Anchor:
    name, given, _ = call.args
    attention, gradient = Attention.of(call, name, given), next(iter(given.values()))
    attention.check_rows(given["logsumexp"].shape)
    gradients = partial(attention.gradients, list(call.used), given["out"], given["logsumexp"], gradient)
    return Anchor("attention", attention.keys, [], (0, 1, 2, 3), several=gradients)


def _convolution(call: AtenCall) -> Anchor:
    image, weight, bias = call.args[:3]
    anchor = (_transposed if call.given["transposed"] else _forward)(call, image, weight)
    if bias is None:
        return anchor
    return anchor._replace(bias=Term.of(call.shape, bias.dtype, lambda _, channel, *pixel: bias[[channel]]))


def _gradient(call: AtenCall) -> Anchor:
    """Of the data or of the weights. `prepare` has given each a call of its own."""
    gradient, image, weight = call.args[:3]
    if not call.given["transposed"] and (call.given["groups"] > 1 or len(image.shape) == 5):
        return _derived(call, _forward(call, image, weight))
    if 0 in call.used:
        return (_forward if call.given["transposed"] else _transposed)(call, gradient, weight)
    if call.given["transposed"]:
        gradient, image = image, gradient
    return _over_images("conv2d_backward_weight", _plain(call, _window(call, image, weight, 0)), gradient, image)


def _derived(call: AtenCall, forward: Anchor) -> Anchor:
    """A gradient that no built-in operator computes."""

    def in_chain() -> Term:
        plain = describe(forward.op, forward.keys | {"dtype": call.dtype, "out_dtype": "float32"}).workload
        given = *forward.operands, None, (call.args[0], forward.order)
        (found,) = derived_gradients(plain, list(call.used), given)
        return Term.in_memory(found, call.shape, forward.order, call.dtype)

    return forward._replace(operands=[], in_chain=in_chain)


def _forward(call: AtenCall, image: Term, weight: Term) -> Anchor:
    keys = _window(call, image, weight, 0) | {"groups": call.given["groups"]}
    return _over_images("conv3d" if "d" in keys else "conv2d", keys, image, weight)


def _transposed(call: AtenCall, image: Term, weight: Term) -> Anchor:
    keys = _plain(call, _window(call, image, weight, 1))
    sides = zip((keys["h"], keys["w"]), *(keys[key] for key in ("kernel", "stride", "padding", "dilation")))
    reached = [(size - 1) * step - 2 * margin + (taps - 1) * gap + 1 for size, taps, step, margin, gap in sides]
    extra = tuple(wanted - size for wanted, size in zip((1, *call.shape[2:])[-2:], reached))
    return _over_images("conv2d_transpose", keys | {"output_padding": extra}, image, weight)


def _window(call: AtenCall, image: Term, weight: Term, filters_dim: int) -> dict[str, Any]:
    """A sequence is an image of one row."""
    n, c, *pixels = image.shape

    def sides(values: Sequence[int], neutral: int) -> tuple[int, ...]:
        return (neutral, values[-1]) if len(pixels) == 1 else tuple(list(values) * len(pixels))[: len(pixels)]

    sizes = dict(zip("dhw" if len(pixels) == 3 else "hw", sides(pixels, 1)))
    settings = {key: sides(call.given[key], neutral) for key, neutral in _NEUTRAL.items()}
    return {"n": n, **sizes, "c": c, "k": weight.shape[filters_dim], "kernel": sides(weight.shape[2:], 1), **settings}


def _plain(call: AtenCall, keys: dict[str, Any]) -> dict[str, Any]:
    if call.given["groups"] != 1 or "d" in keys:
        raise Unsupported("it is transposed, and has groups or three dimensions")
    return keys


def _over_images(op: str, keys: dict[str, Any], *operands: Term) -> Anchor:
    order = channels_last(len(operands[0].shape))
    return Anchor(op, keys, [(operand, order) for operand in operands], order)


ANCHORS: dict[Any, Callable[[AtenCall], Anchor]] = table(
    {
        "mm addmm bmm baddbmm": _product,
        "convolution": _convolution,
        "convolution_backward": _gradient,
        "_scaled_mm": _scaled,
        "_weight_int8pack_mm": _of_int8,
        "_weight_int4pack_mm": _of_int4,
    }
) | {
    **dict.fromkeys(ATTENTIONS, _attention),
    **dict.fromkeys(GROUPED, _grouped),
    attention_gradients: _attention_gradients,
    wide_product: _product,
}
