"""Reads operators' parameters, which come as Python values or as text from a command line."""

import contextlib
import math
import numbers
import re
from collections.abc import Sequence
from typing import cast

from metasched.compute.size import PREFIX, Size
from metasched.errors import DefinitionError, unknown
from metasched.ir.dtype import DType, as_dtype

_OPERAND_DTYPES = (DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16, DType.FLOAT8, DType.INT8, DType.UINT8)


def integer(key: str, given: object, least: int = 1) -> int:
    if isinstance(given, str) and given.startswith(PREFIX):
        given = Size(key, [integer(f"a sample of {key}", part) for part in given.removeprefix(PREFIX).split(",")])
    if isinstance(given, Size):  # it passes for an integer until something counts with it
        return cast(int, given)
    if isinstance(given, str) and re.fullmatch(r"\s*[+-]?[0-9]{1,30}\s*", given):
        given = int(given)
    if isinstance(given, bool) or not isinstance(given, numbers.Integral) or int(given) < least:
        raise DefinitionError(f"{key} must be an integer of at least {least}, not {given!r}")
    return int(given)


def batch_shape(batch: int) -> tuple[int, ...]:
    """A fixed batch of one has no dimension."""
    return (batch,) if isinstance(batch, Size) or batch > 1 else ()


def number(key: str, given: object) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(given, str | numbers.Real) and not isinstance(given, bool) and 0 <= float(given) < math.inf:
            return float(given)
    raise DefinitionError(f"{key} must be a number of at least 0, not {given!r}")


def pair(key: str, given: object, least: int = 1) -> tuple[int, int]:
    """A height and a width, from `3`, `"3x5"` or `(3, 5)`."""
    parts = given.lower().split("x") if isinstance(given, str) else given
    if not isinstance(parts, Sequence):
        parts = [parts]
    if len(parts) not in (1, 2):
        raise DefinitionError(f"{key} must be a number, or two such as 3x5, not {given!r}")
    return integer(key, parts[0], least), integer(key, parts[-1], least)


def pair_text(value: tuple[int, int]) -> int | str:
    return value[0] if value[0] == value[1] else f"{value[0]}x{value[1]}"


def choice(key: str, given: object, choices: Sequence[str]) -> str:
    if str(given).lower() not in choices:
        raise DefinitionError(unknown(key, given, choices))
    return str(given).lower()


def flag(key: str, given: object) -> bool:
    return choice(key, given, ("true", "false", "1", "0")) in ("true", "1")


def dtypes(dtype: object, out_dtype: object) -> tuple[DType, DType]:
    operand = as_dtype(dtype)
    if operand not in _OPERAND_DTYPES:
        raise DefinitionError(f"operands cannot be {operand}; choose from {', '.join(_OPERAND_DTYPES)}")
    if out_dtype is None:
        return operand, DType.BFLOAT16 if operand is DType.FLOAT8 else operand if operand.is_float else DType.INT32
    result = as_dtype(out_dtype)
    if result is DType.FLOAT8:
        raise DefinitionError(f"out_dtype cannot be {result}, which is only read; choose float16 or bfloat16")
    if not result.is_float and (operand.is_float or result is not DType.INT32):
        raise DefinitionError(f"out_dtype cannot be {result}: it is a float type, or int32 for integer operands")
    return operand, result


def weights_dtype(dtype: DType, given: object) -> DType:
    """That of a product's second operand: the first one's, a byte of the other sign, or float8 beside halves."""
    chosen = dtype if given is None else given
    allowed = [dtype, *[DType.FLOAT8] * dtype.is_half] if dtype.is_float else [DType.INT8, DType.UINT8]
    if str(chosen) == "int4" or as_dtype(chosen) not in allowed:
        hint = "; quantized_gemm takes floats with int8 or int4 weights" * dtype.is_float
        raise DefinitionError(f"with dtype={dtype}, weight_dtype must be {' or '.join(allowed)}{hint}")
    return as_dtype(chosen)


def float_dtypes(dtype: object, out_dtype: object) -> tuple[DType, DType]:
    if not as_dtype(dtype).is_float or as_dtype(dtype) is DType.FLOAT8:
        raise DefinitionError(f"this operator takes float32, float16 or bfloat16, not {as_dtype(dtype)}")
    return dtypes(dtype, out_dtype)
