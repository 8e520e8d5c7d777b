"""Reductions over any dimensions. Norms and losses decompose into these."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from metasched.compute import reductions
from metasched.compute.functions import cast, exp, log, maximum, where
from metasched.compute.tensor import Tensor, compute
from metasched.compute.value import Value, as_value
from metasched.ir.dtype import BOOL, FLOAT32, DType
from metasched.ir.expr import accesses
from metasched.ir.extent import is_fixed
from metasched.pytorch.aten.calls import AtenCall, Meaning, table
from metasched.pytorch.aten.terms import Term, mapped, placed, reduced, reduced_together

Reduction = Callable[..., Value]
_product = reductions.reducer(operator.mul, 1, "prod")
two_sums = reductions.reducer(lambda a, b: (a[0] + b[0], a[1] + b[1]), (0, 0), "sums")
_SAMPLE = 256


def _dims(call: AtenCall) -> list[int]:
    """In the order of memory. None, or an empty list, stands for all."""
    source, given = call.args[0], call.given.get("dim", call.given.get("dims"))
    chosen = {dim % max(len(source.shape), 1) for dim in ([given] if isinstance(given, int) else given or ())}
    takes_all = given is None or (given == [] and call.target.namespace == "aten" and call.name not in ("any", "all"))
    return [dim for dim in source.order if takes_all or dim in chosen]


def _as(source: Term, dtype: DType) -> Term:
    return source if source.dtype is dtype else mapped("cast", dtype, lambda x: cast(x, dtype), source)


def _plain(reduction: Reduction, call: AtenCall) -> Term:
    source = _as(call.args[0], BOOL if call.name in ("any", "all") else call.dtype)
    return call.shaped(reduced(call.name, call.dtype, reduction, source, _dims(call)))


def _running(reduction: Reduction, call: AtenCall) -> Term:
    source = _as(call.args[0], call.dtype)
    if not source.shape:
        return source
    order = source.order
    along = order.index(call.args[1] % len(order))

    def element(*index: Value) -> Any:
        return reductions.scan(
            lambda r: source[placed([*index[:along], r, *index[along + 1 :]], order)], index[along], reduction
        )

    return Term.in_memory(
        compute([source.shape[dim] for dim in order], element, call.name), call.shape, order, call.dtype
    )


def _mean(source: Term, dims: list[int]) -> Term:
    return _averaged(reduced("total", FLOAT32, reductions.sum, source, dims), source, dims)


def _averaged(total: Term, source: Term, dims: list[int], fewer: float = 0) -> Term:
    terms = math.prod(source.shape[dim] for dim in dims)
    count = max(terms - fewer, 0) if is_fixed(terms) else maximum(as_value(terms) - fewer, 0) if fewer else terms
    return mapped("mean", source.dtype, lambda x: x / count, total)


def _variance_and_mean(call: AtenCall) -> tuple[Term, Term]:
    source, dims, fewer = call.args[0], _dims(call), call.given.get("correction", call.given.get("unbiased"))
    if (mean := _mean(source, dims)).follows_long_reduction:
        mean, squares = _in_one_pass(source, dims)
    else:
        squared = mapped("squared", source.dtype, lambda x, centre: (x - centre) ** 2, source, mean)
        squares = reduced("total", FLOAT32, reductions.sum, squared, dims)
    variance = _averaged(squares, source, dims, 1 if fewer is None else +fewer)
    return call.shaped(variance), call.shaped(mean)


def _in_one_pass(source: Term, dims: list[int]) -> tuple[Term, Term]:
    """The mean, and the sum of the squared distances from it. Both come from the distances to the mean of a sample.

    Those cancel far less than the values' own squares would: at worst by the number of terms over that of the sample.
    """
    shape, wanted = list(source.shape), _SAMPLE
    for dim in reversed(dims):
        shape[dim] = min(shape[dim], wanted)
        wanted = -(-wanted // shape[dim])
    share = 1 / math.prod(shape[dim] for dim in dims)  # as a true mean, it would be given a pivot, and needs none
    sample = Term.of(shape, FLOAT32, lambda *index: source[index] * share)
    rough = reduced("rough", FLOAT32, reductions.sum, sample, dims)
    distances = mapped("distance", FLOAT32, operator.sub, source, rough)
    total, squares = reduced_together("moments", lambda x, axes: two_sums((x, x * x), axes), [distances], dims)
    shift = _averaged(total, distances, dims)
    spread = mapped("spread", FLOAT32, lambda all, x, y: maximum(all - x * y, 0), squares, total, shift)
    return mapped("mean", source.dtype, operator.add, rough, shift), spread


def _position(reduction: Reduction, call: AtenCall) -> Term:
    """It counts in PyTorch's order of dimensions, and ties are those of the rounded values."""
    source = call.args[0]
    rounded = mapped("rounded", source.dtype, lambda x: cast(x, source.dtype), source)
    return call.shaped(reduced(call.name, DType.INT64, reduction, rounded, sorted(_dims(call))))


def _with_position(value: Reduction, position: Reduction, call: AtenCall) -> tuple[Term, Term]:
    source = call.args[0]
    return call.shaped(reduced(call.name, source.dtype, value, source, _dims(call))), _position(position, call)


def _exponentials(source: Term, dims: list[int]) -> tuple[Term, Term, Term]:
    """Each less its row's maximum in the exponent; their sums; and those maxima."""
    if len(accesses(source.value)) > 1 and any(
        isinstance(x.buffer, Tensor) and x.buffer.body is not None and x.buffer.size == source.size
        for x in accesses(source.value)
    ):
        source = source.as_stage("scores")  # so that a bias or a mask is read once
    peak = reduced("peak", FLOAT32, reductions.max, source, dims)
    weights = mapped("weights", FLOAT32, lambda x, most: exp(x - most), source, peak)
    return weights, reduced("total", FLOAT32, reductions.sum, weights, dims), peak


def softmax_and_logsumexp(source: Term, dims: list[int], dtype: DType, is_safe: bool) -> tuple[Term, Term]:
    """PyTorch's decomposition divides each element. If it `is_safe`, both are zeros for a row of -∞ alone."""

    def logarithm(all: Value, most: Value) -> Value:
        return where(most == -math.inf, 0.0, most + log(all)) if is_safe else most + log(all)

    def share(weight: Value, all: Value, most: Value) -> Value:
        return where(most == -math.inf, 0.0, weight * (1 / all)) if is_safe else weight * (1 / all)

    weights, *statistics = _exponentials(source, dims)
    return mapped("softmax", dtype, share, weights, *statistics), mapped("logsumexp", FLOAT32, logarithm, *statistics)


def _logsumexp(call: AtenCall) -> Term:
    """From the same stages as a softmax, so that one of the same scores shares them."""

    def logarithm(all: Value, most: Value) -> Value:
        return where(abs(most) == math.inf, most, most + log(all))

    _, total, peak = _exponentials(_as(call.args[0], call.dtype), _dims(call))
    return call.shaped(mapped("logsumexp", call.dtype, logarithm, total, peak))


def _softmax(call: AtenCall) -> Term:
    source = _as(call.args[0], call.dtype) if call.name == "safe_softmax" else call.args[0]
    return softmax_and_logsumexp(source, _dims(call), call.dtype, call.name == "safe_softmax")[0]


MEANINGS: dict[Any, Meaning] = table(
    {
        "cumsum": partial(_running, reductions.sum),
        "cumprod": partial(_running, _product),
        "sum sum.dim_IntList prims::sum": partial(_plain, reductions.sum),
        "prod prod.dim_int prims::prod": partial(_plain, _product),
        "amax max any any.dim any.dims prims::amax": partial(_plain, reductions.max),
        "amin min all all.dim all.dims prims::amin": partial(_plain, reductions.min),
        "mean mean.dim": lambda call: call.shaped(_mean(_as(call.args[0], call.dtype), _dims(call))),
        "var_mean.correction var_mean.dim": _variance_and_mean,
        "var.correction prims::var": lambda call: _variance_and_mean(call)[0],
        "argmax": partial(_position, reductions.argmax),
        "argmin": partial(_position, reductions.argmin),
        "max.dim": partial(_with_position, reductions.max, reductions.argmax),
        "min.dim": partial(_with_position, reductions.min, reductions.argmin),
        "_softmax _safe_softmax": _softmax,
        "logsumexp": _logsumexp,
    }
)
