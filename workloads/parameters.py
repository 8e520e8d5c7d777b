"""Reads operators' parameters, which come as Python values or as text from a command line."""

import contextlib
import numbers
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from metasched.compute.size import PREFIX, Size
from metasched.compute.workload import Workload
from metasched.errors import DefinitionError, unknown
from metasched.ir.dtype import LARGEST_FLOAT8, DType, as_dtype
from metasched.ir.extent import Extent

_MOST_DIGITS = 30
# Far above what any model has, so that only a slip meets them.
_MOST_SIZE, _MOST_STEP, _MOST_SAMPLES, _MOST_NUMBER = 2**32, 2**16, 256, 1000
_OPERAND_DTYPES = (DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16, *LARGEST_FLOAT8, DType.INT8, DType.UINT8)


class Reading(NamedTuple):
    """What an operator makes of its keys. It checks them at once and defines later, which takes far longer."""

    keys: dict[str, object]  # all of them, with defaults filled in
    define: Callable[[], Workload]


class BadValue(DefinitionError):
    """It knows the key, so that a table can name the column."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return BadValue, (self.key, str(self))


def integer(key: str, given: object, least: int = 1, most: int = _MOST_SIZE) -> int:
    if type(given) is str and given.isascii() and given.isdigit() and len(given) <= _MOST_DIGITS:
        given = int(given)
    if type(given) is int and least <= given <= most:  # the usual cases first, since a table may have a million
        return given
    if isinstance(given, Extent):  # the backend's
        return given
    if isinstance(given, str) and given.startswith(PREFIX):
        given = Size(key, [integer(f"a sample of {key}", part) for part in given.removeprefix(PREFIX).split(",")])
    if isinstance(given, Size):  # it passes for an integer until something counts with it
        if len(given.samples) > _MOST_SAMPLES:
            raise BadValue(key, f"{key} has {len(given.samples):,} samples, and may have {_MOST_SAMPLES}")
        integer(key, given.samples[-1], least, most)
        return cast(int, given)
    if isinstance(given, str) and re.fullmatch(rf"\s*[+-]?[0-9]{{1,{_MOST_DIGITS}}}\s*", given):
        given = int(given)
    if isinstance(given, bool) or not isinstance(given, numbers.Integral) or int(given) < least:
        raise BadValue(key, f"{key} must be an integer of at least {least}, not {given!r:.80}")
    if int(given) > most:
        raise BadValue(key, f"{key} is too large: it may be at most {most:,}")
    return int(given)


def batch_shape(batch: int) -> tuple[int, ...]:
    """A fixed batch of one has no dimension."""
    return (batch,) if isinstance(batch, Size) or batch > 1 else ()


def number(key: str, given: object) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(given, str | numbers.Real) and not isinstance(given, bool) and 0 <= float(given) <= _MOST_NUMBER:
            return float(given)
    raise BadValue(key, f"{key} must be a number of at least 0 and at most {_MOST_NUMBER:,}, not {given!r:.80}")


def sides(key: str, given: object, rank: int, least: int = 1) -> tuple[int, ...]:
    """A number for each dimension of a window, from `3`, `"3x5"` or `(3, 5)`."""
    parts = given.lower().split("x") if isinstance(given, str) else given
    if not isinstance(parts, Sequence):
        parts = [parts]
    most = _MOST_SIZE if key == "kernel" else _MOST_STEP  # one window may span a whole signal
    if len(parts) == 1:
        return (integer(key, parts[0], least, most),) * rank
    if len(parts) != rank:
        several = "two such as 3x5" if rank == 2 else "three such as 1x3x5"
        raise BadValue(key, f"{key} must be a number, or {several}, not {given!r:.80}")
    return tuple(integer(key, part, least, most) for part in parts)


def pair(key: str, given: object, least: int = 1) -> tuple[int, int]:
    """A height and a width."""
    height, width = sides(key, given, 2, least)
    return height, width


def sides_text(value: Sequence[int]) -> int | str:
    return value[0] if len(set(value)) == 1 else "x".join(map(str, value))


def choice(key: str, given: object, choices: Sequence[str]) -> str:
    if (chosen := str(given).lower()) not in choices:
        raise BadValue(key, unknown(key, given, choices))
    return chosen


def flag(key: str, given: object) -> bool:
    return choice(key, given, ("true", "false", "1", "0")) in ("true", "1")


def _dtype(key: str, given: object) -> DType:
    try:
        return as_dtype(given)
    except DefinitionError as error:
        raise BadValue(key, str(error)) from None


def dtypes(dtype: object, out_dtype: object) -> tuple[DType, DType]:
    operand = _dtype("dtype", dtype)
    if operand not in _OPERAND_DTYPES:
        raise BadValue("dtype", f"operands cannot be {operand}; choose from {', '.join(_OPERAND_DTYPES)}")
    if out_dtype is None:
        return operand, DType.BFLOAT16 if operand.is_float8 else operand if operand.is_float else DType.INT32
    result = _dtype("out_dtype", out_dtype)
    if not result.is_float and (operand.is_float or result is not DType.INT32):
        raise BadValue("out_dtype", f"out_dtype cannot be {result}: it is a float type, or int32 for integer operands")
    return operand, result


def weights_dtype(dtype: DType, given: object) -> DType:
    """That of a second operand: the first one's, a byte of the other sign, or float8 beside narrow floats."""
    if given is None:
        return dtype
    floats = dict.fromkeys([dtype, *(LARGEST_FLOAT8 if dtype.is_narrow else ())])
    allowed = list(floats) if dtype.is_float else [DType.INT8, DType.UINT8]
    if str(given) == "int4" or _dtype("weight_dtype", given) not in allowed:
        hint = "; quantized_gemm takes floats with int8 or int4 weights" * dtype.is_float
        raise BadValue("weight_dtype", f"with dtype={dtype}, weight_dtype must be {' or '.join(allowed)}{hint}")
    return as_dtype(given)


def float_dtypes(dtype: object, out_dtype: object) -> tuple[DType, DType]:
    if not (operand := _dtype("dtype", dtype)).is_float or operand.is_float8:
        raise BadValue("dtype", f"this operator takes float32, float16 or bfloat16, not {operand}")
    return dtypes(dtype, out_dtype)
