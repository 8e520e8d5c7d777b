"""The gradients of norms. PyTorch's decompositions would go through the operands once for each sum."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from metasched.compute import reductions
from metasched.compute.functions import rsqrt
from metasched.compute.value import as_value
from metasched.ir.dtype import FLOAT32
from metasched.pytorch.aten.calls import AtenCall, Meaning, table
from metasched.pytorch.aten.reductions import two_sums
from metasched.pytorch.aten.terms import Term, mapped, reduced, reduced_together


def _sums(gradient: Term, other: Term, dims: Sequence[int]) -> list[Term]:
    """Of the gradient, and of its products with the other, in one pass."""
    order = [dim for dim in gradient.order if dim in dims]
    return reduced_together("sums", lambda x, y, axes: two_sums((x, x * y), axes), [gradient, other], order)


def _as_vector(call: AtenCall, number: int, term: Term, dims: Sequence[int]) -> Term:
    """That result of the call, which has only these dimensions of the term."""
    shape, dtype = call.used[number]
    places = {dim: place for place, dim in enumerate(dims)}
    return Term.of(shape, dtype, lambda *i: term[[i[places[x]] if x in places else 0 for x in range(len(term.shape))]])


def _batch_norm_gradients(call: AtenCall) -> dict[int, Term]:
    given, (gradient, source) = call.given, call.args[:2]
    dims, shape = [dim for dim in range(len(source.shape)) if dim != 1], (source.shape[1], *[1] * len(source.shape[2:]))
    count = as_value(math.prod(source.shape[dim] for dim in dims))

    def of_channels(key: str) -> Term:
        return Term.of(shape, FLOAT32, lambda channel, *_: given[key][[channel]] if given[key] else 1.0)

    if given["train"]:
        mean, scale = of_channels("save_mean"), of_channels("save_invstd")
    else:
        mean = of_channels("running_mean")
        scale = mapped("scale", FLOAT32, lambda x: rsqrt(x + given["eps"]), of_channels("running_var"))
    centred = mapped("centred", FLOAT32, operator.sub, source, mean)
    total, moment = _sums(gradient, centred, dims)
    if given["train"]:
        shift = mapped("shift", FLOAT32, lambda x: x / count, total).for_broadcast(source.size)
        slope = mapped("slope", FLOAT32, lambda x, y: x * y * y / count, moment, scale).for_broadcast(source.size)
        gradient = mapped("projected", FLOAT32, lambda g, x, a, b: g - a - x * b, gradient, centred, shift, slope)
    found = {0: mapped("gradient", FLOAT32, lambda g, x, y: g * (x * y), gradient, scale, of_channels("weight"))}
    vectors = {1: mapped("of_weight", FLOAT32, operator.mul, moment, scale), 2: total}
    return found | {number: _as_vector(call, number, vectors[number], [1]) for number in call.used if number}


def _layer_norm_gradients(call: AtenCall) -> dict[int, Term]:
    gradient, source, shape, mean, scale, weight = call.args[:6]
    dims = list(range(len(source.shape)))
    rows, columns = dims[: -len(shape)], dims[-len(shape) :]
    normal = mapped("normal", FLOAT32, lambda x, centre, by: (x - centre) * by, source, mean, scale)
    weighted = mapped("weighted", FLOAT32, operator.mul, gradient, weight) if weight else gradient
    terms = weighted, mapped("along", FLOAT32, operator.mul, weighted, normal)
    total, moment = (reduced("total", FLOAT32, reductions.sum, each, columns) for each in terms)
    count = as_value(math.prod(source.shape[dim] for dim in columns))
    parts = weighted, normal, total, moment, scale
    found = {0: mapped("gradient", FLOAT32, lambda g, x, a, b, by: (g - a / count - x * (b / count)) * by, *parts)}
    vectors = dict(zip((2, 1), _sums(gradient, normal, rows)))
    return found | {number: _as_vector(call, number, vectors[number], columns) for number in call.used if number}


MEANINGS: dict[Any, Meaning] = table(
    {"native_batch_norm_backward": _batch_norm_gradients, "native_layer_norm_backward": _layer_norm_gradients}
)
