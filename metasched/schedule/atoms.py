"""Tensor-core instructions and copy engines, as data."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from metasched.compute.definition import Definition
from metasched.ir.dtype import DType
from metasched.ir.expr import Access, row_major_strides, variables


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


def tma_obstacle(copy: Definition) -> str | None:
    """Why the tensor memory accelerator cannot do this copy; None if it can."""
    source = copy.body
    if (
        not isinstance(source, Access)
        or source.indices != copy.indices
        or source.buffer.shape != copy.buffer.shape
    ):
        return "it is not a plain copy of a whole tensor"
    shape = source.buffer.shape
    if not 1 <= len(variables(source)) <= TMA_MAX_RANK or max(shape) >= 2**31:
        return f"TMA takes 1 to {TMA_MAX_RANK} dimensions, each under 2**31"
    strides = [stride * source.dtype.itemsize for stride in row_major_strides(shape)[:-1]]
    if any(stride % VECTOR_BYTES or stride >= 2**40 for stride in strides):
        return f"TMA needs rows that are a multiple of {VECTOR_BYTES} bytes"
    return None
