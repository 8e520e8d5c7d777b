"""Elementwise calls, as functions of one element. Each has the parameters of its call."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from metasched.compute import functions as f
from metasched.compute.value import Value, as_value
from metasched.ir.dtype import FLOAT32, DType, as_dtype
from metasched.pytorch.aten.calls import AtenCall, Meaning, table, torch_dtype
from metasched.pytorch.aten.terms import Term, computed
from metasched.pytorch.nodes import Unsupported
from metasched.workloads.epilogue import ACTIVATIONS

Function = Callable[..., Any]


def _applied(call: AtenCall, function: Function, read: Callable[[Term, Value], Value]) -> Term:
    args = [each.for_broadcast(call.size) if isinstance(each, Term) else each for each in call.args]

    def element(*index: Value) -> Any:
        def value(each: Any) -> Any:
            return read(each, each[index]) if isinstance(each, Term) else each

        return function(*map(value, args), **{key: value(each) for key, each in call.kwargs.items()})

    return computed(call.name, call.shape, call.dtype, element)


def _arithmetic(function: Function, call: AtenCall) -> Term:
    """Floats are not rounded between calls. Integers wrap, as they would in memory."""
    wide = FLOAT32 if call.dtype.is_float else call.dtype
    return _applied(call, function, lambda term, value: value if term.dtype.is_float else f.cast(value, wide))


def _exact(function: Function, call: AtenCall) -> Term:
    """For a function with steps, which must see the rounded values that eager would."""
    return _applied(call, function, lambda term, value: f.cast(value, term.dtype))


def _comparison(function: Function, call: AtenCall) -> Term:
    dtype = as_dtype(torch.result_type(*map(_stand_in, call.args)))
    _check_constants(call, dtype)
    return _exact(lambda *values: function(*(f.cast(value, dtype) for value in values)), call)


def _stand_in(operand: Any) -> Any:
    """For PyTorch's rules of promotion."""
    if not isinstance(operand, Term):
        return operand
    return torch.empty([1] * len(operand.shape), dtype=torch_dtype(operand.dtype), device="meta")


def _check_constants(call: AtenCall, dtype: DType) -> None:
    if not (dtype.is_float or all(isinstance(x, Term) or dtype.limits[0] <= x <= dtype.limits[1] for x in call.args)):
        raise Unsupported("its constant is out of range")


def _floored(function: Function, call: AtenCall) -> Term:
    """A divisor that is a tensor may be zero, which eager reports."""
    divisor, mode = call.args[1], call.given.get("rounding_mode", "floor")
    if call.dtype.is_float or type(divisor) is not int or divisor < 1 or mode != "floor":
        raise Unsupported("it is not a floored division of integers by a positive constant")
    _check_constants(call, call.dtype)
    return _arithmetic(lambda x, *_, **__: function(x, divisor), call)


def _where(call: AtenCall) -> Term:
    def chosen(test: Value, *branches: Any) -> Value:
        typed = (x if isinstance(x, Value) and x.dtype.is_float else f.cast(x, call.dtype) for x in branches)
        return f.where(_truth(test), *typed)

    return _applied(call, chosen, lambda _, value: value)


def _converted(call: AtenCall) -> Term:
    """`copy` has its source last."""
    source = call.given.get("src", call.args[0])
    if source.dtype is call.dtype:
        return Term.of(call.shape, call.dtype, lambda *index: source[index])
    return Term.of(call.shape, call.dtype, lambda *index: f.cast(source[index], call.dtype))


def _times(x: Any, factor: float) -> Any:
    return x if factor == 1 else as_value(x) * factor


def _clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else f.maximum(x, min)
    return x if max is None else f.minimum(x, max)


def _power(x: Value, exponent: float) -> Value:
    if abs(exponent) == 0.5:  # PyTorch takes these for roots, which differ from powers at -∞
        return f.sqrt(x) if exponent > 0 else f.rsqrt(x)
    return x ** int(exponent) if exponent in (2, 3) else _of_floats(operator.pow)(x, exponent)


def _of_floats(function: Function) -> Function:
    def checked(*values: Any) -> Any:
        if not any(isinstance(value, Value) and value.dtype.is_float for value in values):
            raise Unsupported("it is of integers")
        return function(*values)

    return checked


def _log1p(x: Value) -> Value:
    """Near 0 the slope is about 1, so what the sum has lost by rounding is added back as it is."""
    total = x + 1.0
    return f.where(total == 1, f.cast(x, FLOAT32), f.log(total) + f.where(x < 1, x - (total - 1), 0.0))


def _expm1(x: Value) -> Value:
    return f.where(f.abs(x) < 1, f.tanh(x * 0.5) * (f.exp(x) + 1), f.exp(x) - 1)


def _mish(x: Value) -> Value:
    """tanh(log(1 + e)) is a ratio of polynomials in e. Past 20 it is 1."""
    e = f.exp(f.minimum(x, 20))
    return x * (e * (e + 2) / (e * (e + 2) + 2))


def _truth(x: Value) -> Value:
    return f.cast(x, DType.BOOL)


def _bitwise(function: Function) -> Function:
    return lambda x, y: function(x, f.cast(y, x.dtype))


def _shift(is_left: bool, call: AtenCall) -> Term:
    """A count that is negative, or the width or more, shifts all bits out."""
    bits = 8 * call.dtype.itemsize
    most = bits - (not is_left and call.dtype.limits[0] < 0)

    def shifted(x: Any, count: Any) -> Any:
        x, shift = f.cast(x, call.dtype), operator.lshift if is_left else operator.rshift
        emptied = 0 if is_left else x >> most
        if not isinstance(count, Value):
            return shift(x, count) if 0 <= count < most else emptied
        return f.where((count >= 0) & (count < most), shift(x, count), emptied)

    return _arithmetic(shifted, call)


def _gelu(x: Value, approximate: str = "none") -> Value:
    return ACTIVATIONS["gelu" if approximate == "none" else "gelu_tanh"](x)


_SMOOTH: dict[str, Function] = {
    "add.Tensor add.Scalar prims::add": lambda x, y, alpha=1: as_value(x) + _times(y, alpha),
    "sub.Tensor sub.Scalar prims::sub": lambda x, y, alpha=1: as_value(x) - _times(y, alpha),
    "mul.Tensor mul.Scalar prims::mul": operator.mul,
    "div.Tensor div.Scalar true_divide.Tensor true_divide.Scalar": operator.truediv,
    "prims::div": _of_floats(operator.truediv),
    "pow.Tensor_Scalar": _power,
    "pow.Tensor_Tensor pow.Scalar prims::pow": _of_floats(operator.pow),
    "prims::fma": lambda x, y, z: as_value(x) * y + z,
    "neg prims::neg": operator.neg,
    "reciprocal prims::reciprocal": lambda x: 1 / x,
    "clamp clamp.Tensor clamp_min": _clamp,
    "clamp_max": lambda x, max: f.minimum(x, max),
    "log1p prims::log1p": _log1p,
    "expm1 prims::expm1": _expm1,
    "exp2 prims::exp2": lambda x: 2.0**x,
    "log2 prims::log2": lambda x: f.log(x) * (1 / math.log(2)),
    "log10 prims::log10": lambda x: f.log(x) * (1 / math.log(10)),
    "gelu": _gelu,
    "mish": _mish,
    **{name: ACTIVATIONS[name] for name in ("relu", "sigmoid", "silu", "hardswish")},
    **{
        f"{name} prims::{name}": getattr(f, name)
        for name in ("abs", "cos", "erf", "exp", "log", "maximum", "minimum", "rsqrt", "sin", "sqrt", "tanh")
    },
    **{
        f"bitwise_{name}.Tensor bitwise_{name}.Scalar prims::bitwise_{name}": _bitwise(getattr(operator, f"__{name}__"))
        for name in ("and", "or", "xor")
    },
    "bitwise_not prims::bitwise_not": operator.invert,
}
_STEPS: dict[str, Function] = {
    **{f"{name} prims::{name}": _of_floats(getattr(f, name)) for name in ("floor", "ceil", "round")},
    "trunc prims::trunc": _of_floats(lambda x: f.where(x < 0, f.ceil(x), f.floor(x))),
    "sign prims::sign": lambda x: f.where(x > 0, 1, f.where(x < 0, -1, 0)),
    "isnan": lambda x: x != x,
    "logical_not": lambda x: ~_truth(x),
    "logical_and": lambda x, y: _truth(x) & _truth(y),
    "logical_or": lambda x, y: _truth(x) | _truth(y),
    "logical_xor": lambda x, y: _truth(x) ^ _truth(y),
}
_COMPARISONS = {
    f"{name}.Tensor {name}.Scalar prims::{name}": getattr(operator, name)
    for name in ("lt", "le", "gt", "ge", "eq", "ne")
}

MEANINGS: dict[Any, Meaning] = table(
    {
        **{names: partial(_arithmetic, function) for names, function in _SMOOTH.items()},
        **{names: partial(_exact, function) for names, function in _STEPS.items()},
        **{names: partial(_comparison, function) for names, function in _COMPARISONS.items()},
        "floor_divide div.Tensor_mode div.Scalar_mode": partial(_floored, operator.floordiv),
        "remainder.Scalar": partial(_floored, operator.mod),
        **{
            f"{name}.Tensor {name}.Tensor_Scalar {name}.Scalar_Tensor {short}.Tensor {short}.Scalar": partial(
                _shift, is_left
            )
            for name, short, is_left in (
                ("bitwise_left_shift", "__lshift__", True),
                ("bitwise_right_shift", "__rshift__", False),
            )
        },
        "where.self prims::where": _where,
        "_to_copy clone copy lift_fresh_copy prims::clone prims::convert_element_type": _converted,
    }
)
