"""The values of a definition: expressions with Python's operators and NumPy-like promotion."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from functools import reduce
from typing import NoReturn

import numpy as np

from metasched.compute.size import Size, as_extent
from metasched.errors import DefinitionError
from metasched.ir.dtype import BOOL, FLOAT32, INDEX, DType
from metasched.ir.expr import Const, Expr, Formula, as_expr, cast, constant, op

# The compiler walks trees, recursively, so a value that is used twice counts twice.
MAX_NODES, MAX_DEPTH = 20_000, 100
_MAX_EXACT_POWER = 63
_ON_CONDITIONS = {"bitand": "and", "bitor": "or", "xor": "ne"}


class Value:
    """One element of a tensor, an axis, or arithmetic on them."""

    __array_ufunc__ = None  # makes NumPy's scalars defer to the reflected operators below

    def __init__(self, expr: Expr, *parts: Value) -> None:
        self.expr = expr
        self.nodes: int = 1 + sum(part.nodes for part in parts)
        self.depth: int = 1 + max((part.depth for part in parts), default=0)
        if self.nodes > MAX_NODES or self.depth > MAX_DEPTH:
            raise DefinitionError(
                f"an expression has more than {MAX_NODES:,} operations or {MAX_DEPTH} levels;"
                " use a reduction, or split it into several stages"
            )

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    def __bool__(self) -> NoReturn:
        raise DefinitionError(
            "a symbolic value has no truth value: use ms.where for `if`, ms.maximum and ms.minimum for"
            " `max` and `min`, and &, | and ~ for `and`, `or`, `not` and chained comparisons;"
            " put each comparison in brackets: (i < 3) & (j < 3)"
        )

    def __float__(self) -> NoReturn:
        raise DefinitionError("a symbolic value is not a number: use ms.exp, ms.cast and the like")

    def __index__(self) -> NoReturn:
        raise DefinitionError("a symbolic value can index only a tensor; use ms.reduce_axis for a loop")

    def __hash__(self) -> int:
        return id(self)

    def __add__(self, other: Operand) -> Value:
        return arithmetic("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return arithmetic("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return arithmetic("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return arithmetic("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return arithmetic("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return arithmetic("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return floating("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return floating("div", other, self)

    def __floordiv__(self, other: Operand) -> Value:
        return _integral("floordiv", self, other)

    def __rfloordiv__(self, other: Operand) -> Value:
        return _integral("floordiv", other, self)

    def __mod__(self, other: Operand) -> Value:
        return _integral("mod", self, other)

    def __rmod__(self, other: Operand) -> Value:
        return _integral("mod", other, self)

    def __pow__(self, other: Operand) -> Value:
        if type(other) is int and 2 <= other <= (3 if self.dtype.is_float else _MAX_EXACT_POWER):
            return reduce(Value.__mul__, [self] * other)
        return floating("pow", self, other)

    def __rpow__(self, other: Operand) -> Value:
        return floating("pow", other, self)

    def __pos__(self) -> Value:
        return self

    def __neg__(self) -> Value:
        return arithmetic("neg", self)

    def __abs__(self) -> Value:
        return arithmetic("abs", self)

    def __lt__(self, other: Operand) -> Value:
        return arithmetic("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return arithmetic("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return arithmetic("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return arithmetic("le", other, self)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return arithmetic("eq", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return arithmetic("ne", self, other)

    def __and__(self, other: Operand) -> Value:
        return _bitwise("bitand", self, other)

    def __or__(self, other: Operand) -> Value:
        return _bitwise("bitor", self, other)

    def __xor__(self, other: Operand) -> Value:
        return _bitwise("xor", self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> Value:
        return Value(op("not", self.expr), self) if self.dtype is BOOL else self ^ -1

    def __lshift__(self, other: Operand) -> Value:
        return _shifted("shl", self, as_value(other))

    def __rlshift__(self, other: Operand) -> Value:
        return _shifted("shl", as_value(other), self)

    def __rshift__(self, other: Operand) -> Value:
        return _shifted("shr", self, as_value(other))

    def __rrshift__(self, other: Operand) -> Value:
        return _shifted("shr", as_value(other), self)


Operand = Value | Size | float


def as_value(operand: object) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, Size | Formula):
        return Value(as_expr(as_extent(operand)))
    if isinstance(operand, bool | np.bool_):
        return Value(Const(bool(operand), BOOL))
    if isinstance(operand, numbers.Integral):
        if abs(int(operand)) >= 2**63:
            raise DefinitionError(f"the integer {operand} does not fit in 64 bits")
        return Value(Const(int(operand)))
    if isinstance(operand, numbers.Real):
        return Value(constant(float(operand), FLOAT32))
    raise DefinitionError(
        f"expected a number or an element of a tensor, such as A[i, j], but found a {type(operand).__name__}"
    )


def converted(value: Value, dtype: DType) -> Value:
    if isinstance(value.expr, Const):
        return Value(constant(value.expr.value, dtype))
    return value if value.dtype is dtype else Value(cast(value.expr, dtype), value)


def arithmetic_dtype(*values: Value) -> DType:
    """The dtype in which `values` are combined: float32, or an integer of at least 32 bits."""
    if any(value.dtype.is_float for value in values):
        return FLOAT32
    if all(value.dtype is INDEX for value in values):
        return INDEX
    # An integer literal takes the other operand's width, if it fits.
    wide = [v for v in values if not (isinstance(v.expr, Const) and v.dtype is INDEX and abs(v.expr.value) < 2**31)]
    return DType.INT64 if any(value.dtype.itemsize == 8 for value in wide) else DType.INT32


def _apply(name: str, operands: tuple[object, ...], dtype_of: Callable[..., DType]) -> Value:
    values = [as_value(operand) for operand in operands]
    dtype = dtype_of(*values)
    values = [converted(value, dtype) for value in values]
    return Value(op(name, *(value.expr for value in values)), *values)


def arithmetic(name: str, *operands: Operand) -> Value:
    return _apply(name, operands, arithmetic_dtype)


def floating(name: str, *operands: Operand) -> Value:
    return _apply(name, operands, lambda *_: FLOAT32)


def _integral(name: str, dividend: Operand, divisor: Operand) -> Value:
    result = arithmetic(name, dividend, divisor)
    if result.dtype.is_float:
        raise DefinitionError("// and % take integers; for floats, use ms.floor(a / b)")
    if isinstance(by := result.expr.children[1], Const) and by.value == 0:
        raise DefinitionError("division by zero in // or %")
    return result


def _bitwise(name: str, left: Value, other: Operand) -> Value:
    right = as_value(other)
    if left.dtype is right.dtype is BOOL:
        return _apply(_ON_CONDITIONS[name], (left, right), lambda *_: BOOL)
    _check_integers(left, right)
    mask = int(right.expr.value) if isinstance(right.expr, Const) else -1
    if name == "bitand" and left.dtype is INDEX and mask >= 0 and mask & (mask + 1) == 0:
        return left % (mask + 1)  # which the analysis of indices understands
    dtype = arithmetic_dtype(left, right)
    return _apply(name, (left, right), lambda *_: DType.INT64 if dtype is INDEX else dtype)


def _shifted(name: str, value: Value, count: Value) -> Value:
    """The result has the width of `value`, whatever that of the count is."""
    _check_integers(value, count)
    dtype = arithmetic_dtype(value, count) if isinstance(value.expr, Const) else arithmetic_dtype(value)
    if isinstance(count.expr, Const):
        if not 0 <= (places := int(count.expr.value)) < 8 * dtype.itemsize:
            raise DefinitionError(f"a value of {8 * dtype.itemsize} bits cannot be shifted by {places}")
        if dtype is INDEX:
            return value * (1 << places) if name == "shl" else value // (1 << places)
    return _apply(name, (value, count), lambda *_: DType.INT64 if dtype is INDEX else dtype)


def _check_integers(*values: Value) -> None:
    if any(value.dtype.is_float or value.dtype is BOOL for value in values):
        raise DefinitionError(
            "&, |, ^ and ~ take conditions or integers, and shifts take integers;"
            " put each comparison in brackets: (i < 3) & (j < 3)"
        )
