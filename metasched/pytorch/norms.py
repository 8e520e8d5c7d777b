"""ATen's calls that reduce over the last dimensions, of which norms are made. Each takes its arguments by name."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from metasched.compute import reductions
from metasched.compute.functions import exp, rsqrt
from metasched.pytorch.frames import Frame
from metasched.pytorch.nodes import arguments_of, aten, dtype_of, is_tensor, results_of, shape_of
from metasched.pytorch.terms import Term, mapped, reduced

Given = dict[str, Any]


def frame_of_rows(node: Node) -> Frame | None:
    """That of its input, with the rows and what is reduced as the axes. None if it reduces anything else."""
    given, shape = arguments_of(node), shape_of(node.args[0])
    # For such a mixture, the dtypes that are traced for the statistics are not those that its gradient needs.
    if len(results_of(node)) > 1 and len(set(map(dtype_of, filter(is_tensor, node.all_input_nodes)))) > 1:
        return None
    dims = given.get("dim", range(-len(given.get("normalized_shape", ())), 0))
    dims = [dims] if isinstance(dims, int) else dims
    if not dims or not shape or not given.get("keepdim", True) or given.get("dtype") not in (None, torch.float32):
        return None
    rows, columns = range(len(shape) - len(dims)), range(len(shape) - len(dims), len(shape))
    if sorted(dim % len(shape) for dim in dims) != list(columns):
        return None
    frame = Frame.of(shape, [rows, columns])
    return frame if frame.groups[-1] else None


def _mean(x: Term, fewer: float = 0) -> Term:
    return mapped("mean", operator.truediv, reduced("total", reductions.sum, x), max(x.tensor.shape[-1] - fewer, 0))


def _mean_square(x: Term, fewer: float = 0) -> Term:
    return _mean(mapped("squared", operator.pow, x, 2), fewer)


def _centred(x: Term, mean: Term) -> Term:
    return mapped("centred", operator.sub, x, mean)


def _variance(given: Given) -> Term:
    fewer = 1 if given["correction"] is None else given["correction"]
    return _mean_square(_centred(given["self"], _mean(given["self"])), fewer)


def _scaled(x: Term, given: Given) -> tuple[Term, Term]:
    eps = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
    scale = mapped("scale", lambda square: rsqrt(square + eps), _mean_square(x))
    result = mapped("normalised", operator.mul, x, scale)
    for key, combine in ("weight", operator.mul), ("bias", operator.add):
        if given.get(key) is not None:
            result = mapped(f"with_{key}", combine, result, given[key])
    return result, scale


def _layer_norm(given: Given) -> tuple[Term, ...]:
    mean = _mean(given["input"])
    result, scale = _scaled(_centred(given["input"], mean), given)
    return result, mean, scale


def _softmax(given: Given) -> Term:
    peak = reduced("peak", reductions.max, given["self"])
    weights = mapped("weights", lambda x, peak: exp(x - peak), given["self"], peak)
    return mapped("softmax", lambda x, total: x * (1 / total), weights, reduced("total", reductions.sum, weights))


Translations = dict[Any, Callable[[Given], Term | tuple[Term, ...]]]

NORMS: Translations = {aten.native_layer_norm.default: _layer_norm, aten._softmax.default: _softmax}
if hasattr(aten, "_fused_rms_norm"):  # older versions spell it out
    NORMS[aten._fused_rms_norm.default] = lambda given: _scaled(given["input"], given)

REDUCTIONS: Translations = NORMS | {
    aten.mean.dim: lambda given: _mean(given["self"]),
    aten.var.correction: _variance,
    aten.sum.dim_IntList: lambda given: reduced("total", reductions.sum, given["self"]),
    aten.amax.default: lambda given: reduced("peak", reductions.max, given["self"]),
}
