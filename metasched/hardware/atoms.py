"""Tensor-core instructions, as data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from metasched.compute.workload import Workload
from metasched.hardware.target import WARPGROUP_THREADS
from metasched.ir.dtype import FLOAT32, DType
from metasched.ir.expr import Access


class FragmentPlace(NamedTuple):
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
    rows: tuple[FragmentPlace, ...]
    columns: tuple[FragmentPlace, ...]
    math: str | None = None  # what a workload must allow, if it rounds its operands
    is_coarse: bool = False  # its sums keep only 14 bits, so it takes short runs, which threads add up
    is_wide: bool = False  # it multiplies and adds in float64, so each sum takes two registers

    @cached_property
    def m(self) -> int:
        return math.prod(place.extent for place in self.rows)

    @property
    def min_n(self) -> int:
        return math.prod(place.extent for place in self.columns)

    @property
    def registers(self) -> int:
        """Each thread's accumulators for the narrowest instruction."""
        return math.prod(place.extent for place in self.rows + self.columns if place.holder == "register")

    @cached_property
    def threads(self) -> int:
        return self.m * self.min_n // self.registers

    @property
    def is_warpgroup(self) -> bool:
        return self.threads == WARPGROUP_THREADS

    @property
    def accumulator(self) -> DType:
        return FLOAT32 if self.dtypes[0].is_float else DType.INT32

    def objection(self, workload: Workload) -> str | None:
        """Why it is not precise enough, if it is not."""
        if self.math and self.math not in workload.math:
            return f"{self.name} rounds its operands, so the workload must have math={self.math}"
        if self.is_coarse and "fast" not in workload.math and not all(x.dtype.is_narrow for x in workload.outputs):
            return f"{self.name} keeps 14 bits of a sum, so the outputs must be halves, or the workload have math=fast"
        return None

    def multiplies(self, operands: Sequence[Access], result: DType) -> bool:
        """Halves must be alike, but bytes may differ in sign or format."""
        dtypes = {operand.dtype for operand in operands}
        are_alike = len(dtypes) == 1 or self.dtypes[0].itemsize == 1
        return len(operands) == 2 and dtypes <= set(self.dtypes) and are_alike and result is self.accumulator

    def covers(self, m: int, n: int, k: int) -> bool:
        """Whether a tile is one wgmma, or a whole number of a warp's instructions."""
        is_whole = m % self.m == n % self.min_n == k % self.k == 0
        is_one = (m, k) == (self.m, self.k) and n <= WGMMA_MAX_N
        has_width = self.accumulator.is_float or n < 32 or n % 16 == 0  # integers skip every other wide one
        return is_whole and (not self.is_warpgroup or (is_one and has_width))


_ROWS = FragmentPlace(8, "thread", 4), FragmentPlace(2, "register", 2)
_COLUMNS = FragmentPlace(2, "register", 1), FragmentPlace(4, "thread", 1)
_GROUP_ROWS = *_ROWS, FragmentPlace(4, "thread", 32)
_HALVES, _BYTES = (DType.FLOAT16, DType.BFLOAT16), (DType.INT8, DType.UINT8)
_FROM_AMPERE, _HOPPER = range(80, 1000), range(90, 91)
# Each is a wgmma of 64 rows, over 32 bytes of k. All have the same lane map.
WGMMA, WGMMA_MAX_N = Atom("wgmma", _HOPPER, _HALVES, 16, _GROUP_ROWS, _COLUMNS), 256
WARPGROUP_ATOMS = (
    WGMMA,
    Atom("wgmma_int8", _HOPPER, _BYTES, 32, _GROUP_ROWS, _COLUMNS),
    Atom("wgmma_fp8", _HOPPER, (DType.E4M3, DType.E5M2), 32, _GROUP_ROWS, _COLUMNS, is_coarse=True),
)
# With halves, the left operand may also be in registers, where it lies as accumulators do.
WGMMA_FROM_REGISTERS = "wgmma_from_registers"
WGMMA_STARTING = "wgmma_starting"  # it may overwrite its accumulators
WARPGROUP_INSTRUCTIONS = (*(atom.name for atom in WARPGROUP_ATOMS), WGMMA_FROM_REGISTERS, WGMMA_STARTING)
# Each is an mma.sync of 16 × 8 results, over 32 bytes of k.
WIDE_MMA = Atom("mma_float64", _HOPPER, (FLOAT32,), 8, _ROWS, _COLUMNS, is_wide=True)
WARP_ATOMS = (
    Atom("mma", _FROM_AMPERE, _HALVES, 16, _ROWS, _COLUMNS),
    Atom("mma_int8", _FROM_AMPERE, _BYTES, 32, _ROWS, _COLUMNS),
    Atom("mma_tf32", _FROM_AMPERE, (FLOAT32,), 8, _ROWS, _COLUMNS, math="tf32"),
    Atom("mma_3xtf32", _FROM_AMPERE, (FLOAT32,), 8, _ROWS, _COLUMNS, math="3xtf32"),
    WIDE_MMA,
)
ATOMS = {atom.name: atom for atom in (*WARPGROUP_ATOMS, *WARP_ATOMS)}

SWIZZLE_ROWS = 8  # a swizzle pattern repeats after so many rows, and wgmma reads blocks of them
SWIZZLE_ALIGNMENT = 1024  # the period of the widest pattern, in bytes
VECTOR_BYTES = 16  # the widest access of one GPU thread, and the alignment of TMA's strides
STAGING = ("tma", "staged")  # the engines that take an epilogue through shared memory
CP_ASYNC_BYTES = (4, 8, 16)


def keeps_to_panels(columns: int, row: int, itemsize: int) -> bool:
    """Whether each wgmma of so many columns of a transposed tile's `row` starts with a panel, or stays inside one."""
    panel = (swizzle_bytes(row * itemsize) or VECTOR_BYTES) // itemsize
    return columns % panel == 0 or panel % columns == 0


def swizzle_bytes(row_bytes: int) -> int | None:
    """The widest swizzle that tiles a row of this length."""
    return next((width for width in (128, 64, 32) if row_bytes % width == 0), None)
