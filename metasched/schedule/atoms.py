"""Tensor-core instructions and copy engines, as data."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from metasched.compute.definition import Definition
from metasched.ir.dtype import DType
from metasched.ir.expr import Access, Buffer, row_major_strides


class Place(NamedTuple):
    """One digit of an accumulator's row or column, and where its values go."""

    extent: int
    holder: str  # "thread" or "register"
    stride: int


@dataclass(frozen=True)
class Atom:
    """An instruction that adds an (m × k) by (k × n) product to float32 accumulators."""

    name: str
    arch: str
    dtypes: tuple[DType, ...]
    k: int
    max_n: int
    # The lane map of the narrowest instruction, the fastest digit first. Wider ones repeat it.
    rows: tuple[Place, ...]
    columns: tuple[Place, ...]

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


WGMMA = Atom(
    name="wgmma",
    arch="sm_90",
    dtypes=(DType.FLOAT16, DType.BFLOAT16),
    k=16,
    max_n=256,
    rows=(Place(8, "thread", 4), Place(2, "register", 2), Place(4, "thread", 32)),
    columns=(Place(2, "register", 1), Place(4, "thread", 1)),
)
ATOMS = {WGMMA.name: WGMMA}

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
