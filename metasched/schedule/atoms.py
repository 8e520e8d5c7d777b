"""Tensor-core instructions and copy engines, as data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from metasched.compute.definition import Definition
from metasched.ir.dtype import FLOAT32, DType
from metasched.ir.expr import Access, Buffer, row_major_strides


class Place(NamedTuple):
    """One digit of an accumulator's row or column, and where its values go."""

    extent: int
    holder: str  # "thread" or "register"
    stride: int


@dataclass(frozen=True)
class Atom:
    """An instruction that adds an (m × k) by (k × n) product to accumulators."""

    name: str
    capabilities: range
    dtypes: tuple[DType, ...]
    k: int
    # The lane map of the narrowest instruction, the fastest digit first. Wider ones repeat it.
    rows: tuple[Place, ...]
    columns: tuple[Place, ...]
    math: str | None = None  # what a workload must allow, if it rounds its operands

    @property
    def m(self) -> int:
        return math.prod(place.extent for place in self.rows)

    @property
    def min_n(self) -> int:
        return math.prod(place.extent for place in self.columns)

    @property
    def registers(self) -> int:
        """Each thread's accumulators for the narrowest instruction."""
        return math.prod(place.extent for place in self.rows + self.columns if place.holder == "register")

    @property
    def threads(self) -> int:
        return self.m * self.min_n // self.registers

    @property
    def accumulator(self) -> DType:
        return FLOAT32 if self.dtypes[0].is_float else DType.INT32

    def multiplies(self, operands: Sequence[Access], result: DType) -> bool:
        """Floats must be alike, but bytes may differ in sign."""
        dtypes = {operand.dtype for operand in operands}
        are_alike = len(dtypes) == 1 or not result.is_float
        return len(operands) == 2 and dtypes <= set(self.dtypes) and are_alike and result is self.accumulator

    def covers(self, m: int, n: int, k: int) -> bool:
        """Whether a tile is one wgmma, or a whole number of a warp's instructions."""
        is_whole = m % self.m == n % self.min_n == k % self.k == 0
        return is_whole and (self is not WGMMA or ((m, k) == (self.m, self.k) and n <= WGMMA_MAX_N))


_ROWS = Place(8, "thread", 4), Place(2, "register", 2)
_COLUMNS = Place(2, "register", 1), Place(4, "thread", 1)
_HALVES, _FROM_AMPERE = (DType.FLOAT16, DType.BFLOAT16), range(80, 1000)
WGMMA, WGMMA_MAX_N = Atom("wgmma", range(90, 91), _HALVES, 16, (*_ROWS, Place(4, "thread", 32)), _COLUMNS), 256
# Each is an mma.sync of 16 × 8 results, over 32 bytes of k.
WARP_ATOMS = (
    Atom("mma", _FROM_AMPERE, _HALVES, 16, _ROWS, _COLUMNS),
    Atom("mma_int8", _FROM_AMPERE, (DType.INT8, DType.UINT8), 32, _ROWS, _COLUMNS),
    Atom("mma_tf32", _FROM_AMPERE, (FLOAT32,), 8, _ROWS, _COLUMNS, math="tf32"),
    Atom("mma_3xtf32", _FROM_AMPERE, (FLOAT32,), 8, _ROWS, _COLUMNS, math="3xtf32"),
)
ATOMS = {atom.name: atom for atom in (WGMMA, *WARP_ATOMS)}

SWIZZLE_ALIGNMENT = 1024  # the period of the widest swizzle pattern, in bytes
VECTOR_BYTES = 16  # the widest access of one GPU thread, and the alignment of TMA's strides
CP_ASYNC_BYTES = (4, 8, 16)
TMA_MAX_RANK, TMA_MAX_BOX = 5, 256


def swizzle_bytes(row_bytes: int) -> int | None:
    """The widest swizzle that tiles a row of this length."""
    return next((width for width in (128, 64, 32) if row_bytes % width == 0), None)


def tma_load_obstacle(copy: Definition) -> str | None:
    """Why the tensor memory accelerator cannot do this copy; None if it can."""
    source = copy.body
    if not isinstance(source, Access) or (source.indices, source.buffer.shape) != (copy.indices, copy.buffer.shape):
        return "it is not a plain copy of a whole tensor"
    return _layout_obstacle(source.buffer)


def tma_store_obstacle(producer: Definition, epilogue: Definition) -> str | None:
    """Why the tensor memory accelerator cannot store an epilogue's tiles; None if it can."""
    if producer.indices != producer.spatial_axes or producer.buffer.at(*epilogue.indices) not in epilogue.operands:
        return "its dimensions are not the axes of its producer, in order"
    return _layout_obstacle(epilogue.buffer)


def _layout_obstacle(tensor: Buffer) -> str | None:
    if not 2 <= len(tensor.shape) <= TMA_MAX_RANK or max(tensor.shape) >= 2**31 or tensor.dtype.itemsize > 4:
        return f"TMA takes 2 to {TMA_MAX_RANK} dimensions, each under 2**31, of elements of up to 4 bytes"
    strides = [stride * tensor.dtype.itemsize for stride in row_major_strides(tensor.shape)[:-1]]
    if any(stride % VECTOR_BYTES or stride >= 2**40 for stride in strides):
        return f"TMA needs rows that are a multiple of {VECTOR_BYTES} bytes"
    return None
