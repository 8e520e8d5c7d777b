"""Element types."""

import importlib
import re
from enum import StrEnum
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metasched.errors import DefinitionError, unknown


class DType(StrEnum):
    BOOL = "bool"
    INT8 = "int8"
    UINT8 = "uint8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    E4M3 = "float8_e4m3fn"
    E5M2 = "float8_e5m2"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    INDEX = "index"  # an integer that never overflows: code generation picks its width
    POINTER = "pointer"

    @property
    def itemsize(self) -> int:
        return _ITEMSIZES[self]

    @property
    def is_float(self) -> bool:
        return self is FLOAT32 or self.is_narrow

    @property
    def is_narrow(self) -> bool:
        """Whether it is a float that is kept as its bits, and widened to float32 for any arithmetic."""
        return self.is_half or self.is_float8

    @property
    def is_float8(self) -> bool:
        return self in LARGEST_FLOAT8

    @property
    def is_half(self) -> bool:
        return self is DType.FLOAT16 or self is DType.BFLOAT16

    @property
    def numpy(self) -> np.dtype[Any]:
        if self in _NOT_IN_NUMPY:
            importlib.import_module("ml_dtypes")  # it teaches NumPy the name, and is slow to import
        return np.dtype("int64" if self in (INDEX, DType.POINTER) else self.value)

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value."""
        if self.is_float:
            return -np.inf, np.inf
        if self is BOOL:
            return 0, 1
        info = np.iinfo(self.numpy)
        return info.min, info.max

    def converted(self, values: NDArray[Any]) -> NDArray[Any]:
        """What a cast makes of them. It saturates to float8, and from floats to integers, where NaN gives 0."""
        with np.errstate(all="ignore"):
            if self.is_float8:
                return np.asarray(np.clip(values, -LARGEST_FLOAT8[self], LARGEST_FLOAT8[self])).astype(self.numpy)
            if self.is_float or self is BOOL or values.dtype.kind != "f":
                return values.astype(self.numpy)
            low, high = (self.numpy.type(end) for end in self.limits)
            inside = np.where(values == values, values, 0).astype(self.numpy)
            return np.where(values >= high, high, np.where(values <= low, low, inside))


BOOL, INDEX, FLOAT32 = DType.BOOL, DType.INDEX, DType.FLOAT32
_NOT_IN_NUMPY = {DType.BFLOAT16: 2, DType.E4M3: 1, DType.E5M2: 1}
LARGEST_FLOAT8 = {DType.E4M3: 448.0, DType.E5M2: 57344.0}
LARGEST_FLOAT = LARGEST_FLOAT8 | {
    DType.FLOAT16: 65504.0,
    DType.BFLOAT16: (2 - 2**-7) * 2.0**127,
    FLOAT32: (2 - 2**-23) * 2.0**127,
}
_ITEMSIZES = {dtype: _NOT_IN_NUMPY.get(dtype) or dtype.numpy.itemsize for dtype in DType}
_OTHER_NAMES = {
    DType.FLOAT32: "fp32 f32 float single",
    DType.FLOAT16: "fp16 f16 half",
    DType.BFLOAT16: "bf16",
    DType.E4M3: "fp8 e4m3 float8_e4m3",
    DType.E5M2: "e5m2",
    DType.INT8: "i8 s8",
    DType.UINT8: "u8",
    DType.INT32: "i32 s32",
}
_BY_OTHER_NAME = {name: dtype.value for dtype, names in _OTHER_NAMES.items() for name in names.split()}
_STORABLE = [dtype.value for dtype in DType if dtype not in (INDEX, DType.POINTER)]


def as_dtype(given: object) -> DType:
    """The element type that a name, a NumPy dtype or a PyTorch dtype stands for."""
    name = given.__name__ if isinstance(given, type) else str(given).removeprefix("torch.")
    return _named(name, isinstance(given, str))


@lru_cache(maxsize=256)
def _named(given: str, is_text: bool) -> DType:
    # Python's own float is no float32, though C's and PyTorch's are.
    name = re.sub(r"^(torch|np|numpy)\.", "", given.lower()) if is_text else given
    if (name := _BY_OTHER_NAME.get(name, name) if is_text else name) not in _STORABLE:
        raise DefinitionError(unknown("dtype", given, _STORABLE))
    return DType(DType(name).numpy.name)  # by way of NumPy, so that the caller's NumPy knows the name too
