"""Pooling, as a reduction over a term that has a dimension for each side of the window."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

from metasched.compute import reductions
from metasched.compute.functions import cast, maximum, minimum, where
from metasched.compute.tensor import placeholder
from metasched.compute.value import Operand, Value, as_value
from metasched.compute.workload import Workload
from metasched.ir.dtype import FLOAT32, DType
from metasched.ir.expr import ravel
from metasched.ir.extent import larger
from metasched.pytorch.aten.calls import AtenCall, Meaning, table
from metasched.pytorch.aten.gradients import derived_gradients
from metasched.pytorch.aten.indexing import inside
from metasched.pytorch.aten.terms import Term, reduced
from metasched.pytorch.nodes import Unsupported


class _Side(NamedTuple):
    """One dimension of the windows. Each function takes the index of a result."""

    taps: int
    start: Callable[[Value], Value]
    end: Callable[[Value], Operand]  # a tap from here on is not in the window
    divisor: Callable[[Value], Operand]  # of an average
    dilation: int = 1
    stride: int = 0  # these two only if the windows are evenly spaced
    padding: int = 0


def _fixed(call: AtenCall, rank: int) -> list[_Side]:
    def each(key: str, default: Sequence[int]) -> list[int]:
        values = call.given.get(key) or default
        return list([values] if isinstance(values, int) else values) * rank

    def side(size: int, taps: int, stride: int, padding: int, dilation: int) -> _Side:
        margin = padding if call.given.get("count_include_pad") else 0

        def count(i: Value) -> Value:
            return minimum(i * stride - padding + taps, size + margin) - maximum(i * stride - padding, -margin)

        return _Side(taps, lambda i: i * stride - padding, lambda _: size, count, dilation, stride, padding)

    kernel = each("kernel_size", [])
    settings = kernel, each("stride", kernel), each("padding", [0]), each("dilation", [1])
    return list(map(side, call.given["self"].shape[-rank:], *settings))


def _adaptive(call: AtenCall, rank: int) -> list[_Side]:
    def side(size: int, results: int) -> _Side:
        def start(i: Any) -> Any:
            return i * size // results

        def end(i: Any) -> Any:
            return ((i + 1) * size + results - 1) // results

        return _Side(
            reduce(larger, (end(i) - start(i) for i in range(results))), start, end, lambda i: end(i) - start(i)
        )

    return list(map(side, call.given["self"].shape[-rank:], call.shape[-rank:]))


def _pooled(call: AtenCall, sides: list[_Side], reduction: Callable[..., Value], fill: float, source: Term) -> Term:
    rank, first = len(call.shape), len(call.shape) - len(sides)

    def element(*index: Value) -> Value:
        results, taps = index[first:rank], index[rank:]
        at = [side.start(i) + tap * side.dilation for side, i, tap in zip(sides, results, taps)]
        sizes = source.shape[first:]
        tests = ((x >= 0) & (x < side.end(i)) & (x < size) for side, i, x, size in zip(sides, results, at, sizes))
        return where(reduce(Value.__and__, tests), source[[*index[:first], *at]], fill)

    windows = Term.of([*call.shape, *(side.taps for side in sides)], source.dtype, element)
    dtype = DType.INT64 if reduction is reductions.argmax else FLOAT32
    return call.shaped(reduced("pooled", dtype, reduction, windows, range(rank, len(windows.shape))))


def _average(windows: Callable[[AtenCall, int], list[_Side]], rank: int, call: AtenCall) -> Term:
    sides = windows(call, rank)
    total = _pooled(call, sides, reductions.sum, 0, _floats(call))

    def element(*index: Value) -> Value:
        counts = (as_value(side.divisor(i)) for side, i in zip(sides, index[-rank:]))
        return total[index] / (call.given.get("divisor_override") or reduce(Value.__mul__, counts))

    return Term.of(call.shape, call.dtype, element)


def _greatest(windows: Callable[[AtenCall, int], list[_Side]], rank: int, call: AtenCall) -> tuple[Term, Term]:
    sides, source = windows(call, rank), _floats(call)
    peak = _pooled(call, sides, reductions.max, -math.inf, source)
    rounded = Term.of(source.shape, source.dtype, lambda *index: cast(source[index], source.dtype))
    best = _pooled(call, sides, reductions.argmax, -math.inf, rounded)

    def position(*index: Value) -> Value:
        found = as_value(0)
        for number, (side, i, size) in enumerate(zip(sides, index[-rank:], source.shape[-rank:])):
            tap = best[index] // math.prod(each.taps for each in sides[number + 1 :]) % side.taps
            at = side.start(i) + tap * side.dilation
            # Where all are -∞, the first tap may be in the padding.
            found = found * size + where(at < 0, at % side.dilation, at)
        return found

    return Term.of(call.shape, source.dtype, lambda *index: peak[index]), Term.of(call.shape, DType.INT64, position)


def _average_gradient(windows: Callable[[AtenCall, int], list[_Side]], rank: int, call: AtenCall) -> Term:
    gradient, like = call.args[:2]
    order = gradient.order
    source = placeholder([like.shape[dim] for dim in order], FLOAT32)
    # It has the forward call's arguments, by the same names, after the gradient.
    forward = replace(call, args=(gradient, Term.in_memory(source, like.shape, order, FLOAT32), *call.args[2:]))
    mean = _average(windows, rank, replace(forward, shape=gradient.shape, dtype=FLOAT32)).stored(order, "mean")
    (found,) = derived_gradients(Workload([source], [mean]), [0], [None, None, (gradient, order)])
    return Term.in_memory(found, like.shape, order, call.dtype)


def _greatest_gradient(rank: int, call: AtenCall) -> Term:
    """Each pixel asks the few windows that cover it whether it has won there, so nothing is scattered."""
    gradient, winners, first = call.args[0], call.given["indices"], len(call.shape) - rank
    sides, sizes = _fixed(call, rank), call.shape[first:]

    def element(*index: Value) -> Value:
        pixel, back = index[first : len(call.shape)], index[len(call.shape) :]
        at = [*index[:first], *((x + side.padding) // side.stride - n for side, x, n in zip(sides, pixel, back))]
        place = cast(Value(ravel([x.expr for x in pixel], sizes)), DType.INT64)
        return where(inside(at, gradient.shape), where(winners[at] == place, gradient[at], 0.0), 0.0)

    covering = [(side.taps - 1) * side.dilation // side.stride + 1 for side in sides]
    shares = Term.of([*call.shape, *covering], FLOAT32, element)
    return call.shaped(reduced("gathered", FLOAT32, reductions.sum, shares, range(len(call.shape), len(shares.shape))))


def _floats(call: AtenCall) -> Term:
    source: Term = call.given["self"]
    if not source.dtype.is_float:
        raise Unsupported("it is of integers")
    return source


MEANINGS: dict[Any, Meaning] = table(
    {
        name.replace("N", str(rank)): partial(pool, windows, rank)
        for rank in (2, 3)
        for name, pool, windows in (
            ("avg_poolNd", _average, _fixed),
            ("_adaptive_avg_poolNd", _average, _adaptive),
            ("max_poolNd_with_indices", _greatest, _fixed),
            ("adaptive_max_poolNd", _greatest, _adaptive),
            ("avg_poolNd_backward", _average_gradient, _fixed),
            ("_adaptive_avg_poolNd_backward", _average_gradient, _adaptive),
        )
    }
    | {f"max_pool{rank}d_with_indices_backward": partial(_greatest_gradient, rank) for rank in (2, 3)}
)
