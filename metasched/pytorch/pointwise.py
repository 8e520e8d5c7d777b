"""ATen's elementwise calls as functions of one element. Each has the parameters of its call."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from metasched.compute import functions as f
from metasched.compute.value import Value
from metasched.pytorch.nodes import aten
from metasched.pytorch.prepare import scale_and_shift
from metasched.workloads.epilogue import ACTIVATIONS

_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _times(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else f.maximum(x, min)
    return x if max is None else f.minimum(x, max)


def _converted(x: Value, *, dtype: torch.dtype | None = None, **_: Any) -> Value:
    return x if dtype is None else f.cast(x, dtype)


def _power(x: Value, exponent: float) -> Value:
    if abs(exponent) == 0.5:  # PyTorch takes these for roots, which differ from powers at -∞
        return f.sqrt(x) if exponent > 0 else f.rsqrt(x)
    return x ** (int(exponent) if exponent in (2, 3) else exponent)


def _gelu_backward(gradient: Value, x: Value, *, approximate: str = "none") -> Value:
    if approximate == "none":
        return gradient * (0.5 * (1 + f.erf(x * math.sqrt(0.5))) + x * f.exp(-0.5 * x**2) / math.sqrt(2 * math.pi))
    inner = f.tanh(_TANH_SCALE * (x + _TANH_CUBIC * x**3))
    return gradient * 0.5 * (1 + inner + x * (1 - inner**2) * _TANH_SCALE * (1 + 3 * _TANH_CUBIC * x**2))


_BY_NAME: dict[str, Callable[..., Value]] = {
    "add.Tensor add.Scalar": lambda x, y, alpha=1: x + _times(y, alpha),
    "sub.Tensor sub.Scalar": lambda x, y, alpha=1: x - _times(y, alpha),
    "rsub.Tensor rsub.Scalar": lambda x, y, alpha=1: y - _times(x, alpha),
    "mul.Tensor mul.Scalar": operator.mul,
    "div.Tensor div.Scalar": operator.truediv,
    "addcmul": lambda x, y, z, value=1: x + _times(y * z, value),
    "pow.Tensor_Scalar": _power,
    "neg": operator.neg,
    "reciprocal": lambda x: 1 / x,
    "clamp clamp_min": _clamp,
    "clamp_max": lambda x, max: f.minimum(x, max),
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) * (1 / 6),
    "leaky_relu": lambda x, negative_slope=0.01: f.where(x > 0, f.cast(x, "float32"), x * negative_slope),
    "gelu": lambda x, approximate="none": ACTIVATIONS["gelu" if approximate == "none" else "gelu_tanh"](x),
    "clone _to_copy": _converted,
    "threshold_backward": lambda gradient, x, threshold: f.where(x <= threshold, 0, gradient),
    "gelu_backward": _gelu_backward,
    "silu_backward": lambda gradient, x: gradient * f.sigmoid(x) * (1 + x * (1 - f.sigmoid(x))),
    "sigmoid_backward": lambda gradient, y: gradient * y * (1 - y),
    "tanh_backward": lambda gradient, y: gradient * (1 - y**2),
    **{name: ACTIVATIONS[name] for name in ("relu", "sigmoid", "silu", "hardswish")},
    **{name: getattr(f, name) for name in ("abs", "erf", "exp", "maximum", "minimum", "rsqrt", "sqrt", "tanh")},
}

POINTWISE: dict[Any, Callable[..., Value]] = {
    operator.attrgetter(name if "." in name else f"{name}.default")(aten): function
    for names, function in _BY_NAME.items()
    for name in names.split()
} | {scale_and_shift: lambda x, scale, shift: x * scale + shift}
