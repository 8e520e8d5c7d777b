"""The elementwise functions of definitions. Float results are float32."""

from metasched.compute.value import (
    Operand,
    Value,
    arithmetic,
    arithmetic_dtype,
    as_value,
    converted,
    floating,
)
from metasched.errors import DefinitionError
from metasched.ir.dtype import BOOL, FLOAT32, DType, as_dtype
from metasched.ir.expr import Const, constant, op


def maximum(left: Operand, right: Operand) -> Value:
    """The greater of two values; NaN if either is."""
    return arithmetic("max", left, right)


def minimum(left: Operand, right: Operand) -> Value:
    """The lesser of two values; NaN if either is."""
    return arithmetic("min", left, right)


def where(condition: Operand, then: Operand, otherwise: Operand) -> Value:
    """`then` if `condition` holds, else `otherwise`. Only that branch is read, so it guards accesses."""
    test, branches = as_value(condition), (as_value(then), as_value(otherwise))
    if test.dtype is not BOOL:
        raise DefinitionError(f"the condition of ms.where is {test.dtype}; use a comparison")
    # Choosing computes nothing, so padded float16 data stays float16.
    exact = [b.dtype for b, other in (branches, branches[::-1]) if _holds(b, other)]
    taken, other = (converted(b, exact[0] if exact else arithmetic_dtype(*branches)) for b in branches)
    return Value(op("select", test.expr, taken.expr, other.expr), test, taken, other)


def _holds(branch: Value, other: Value) -> bool:
    """Whether the dtype of `branch` can stand for both."""
    if isinstance(branch.expr, Const) or not isinstance(other.expr, Const):
        return branch.dtype is other.dtype
    same_kind = branch.dtype is not BOOL and (branch.dtype.is_float or not other.dtype.is_float)
    return same_kind and constant(other.expr.value, branch.dtype).value == other.expr.value


def cast(value: Operand, dtype: object) -> Value:
    """`value` as `dtype`. Floats round to the nearest, and towards zero to an integer. That and float8 saturate."""
    source, target = as_value(value), as_dtype(dtype)
    if source.dtype is not target and (source.dtype.is_narrow or target.is_narrow):
        source = converted(source, FLOAT32)
    if target is DType.BOOL and source.dtype is not target:
        return source != 0
    return converted(source, target)


def abs(value: Operand) -> Value:
    return arithmetic("abs", value)


def exp(value: Operand) -> Value:
    return floating("exp", value)


def log(value: Operand) -> Value:
    return floating("log", value)


def sqrt(value: Operand) -> Value:
    return floating("sqrt", value)


def rsqrt(value: Operand) -> Value:
    return 1.0 / sqrt(value)


def tanh(value: Operand) -> Value:
    return floating("tanh", value)


def erf(value: Operand) -> Value:
    return floating("erf", value)


def sigmoid(value: Operand) -> Value:
    return 1.0 / (1.0 + exp(-converted(as_value(value), FLOAT32)))


def sin(value: Operand) -> Value:
    return floating("sin", value)


def cos(value: Operand) -> Value:
    return floating("cos", value)


def floor(value: Operand) -> Value:
    return floating("floor", value)


def ceil(value: Operand) -> Value:
    return floating("ceil", value)


def round(value: Operand) -> Value:
    """The nearest whole number, ties to even."""
    return floating("round", value)
