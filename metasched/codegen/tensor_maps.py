"""A tensor map in the terms of the driver's cuTensorMapEncodeTiled and cuTensorMapEncodeIm2col."""

from collections.abc import Callable
from typing import NamedTuple

from metasched.codegen.source import TensorMap
from metasched.hardware.tma import last_corner

# The values of CUtensorMapDataType, CUtensorMapSwizzle and CUtensorMapL2promotion, by size in bytes.
_UNSIGNED_TYPES, _SWIZZLES, _L2_PROMOTIONS = {1: 0, 2: 1, 4: 2}, {32: 1, 64: 2, 128: 3}, {128: 2, 256: 3}


class Encoding(NamedTuple):
    """Each list starts with the fastest dimension."""

    data_type: int
    swizzle: int
    rank: int
    extents: tuple[int, ...]
    byte_strides: tuple[int, ...]
    box: tuple[int, ...]  # of patches: the channels and the pixels
    steps: tuple[int, ...]
    is_patches: bool
    lower: tuple[int, ...]  # the corners of patches
    upper: tuple[int, ...]
    l2_promotion: int


def encoding_of(spec: TensorMap, coded: Callable[[int], int]) -> Encoding:
    """`coded` gives what stands in a table of launches for a number that may be dynamic."""
    return Encoding(
        data_type=_UNSIGNED_TYPES[spec.itemsize],
        swizzle=_SWIZZLES[spec.swizzle],
        rank=len(spec.shape),
        extents=tuple(map(coded, spec.extents)),
        byte_strides=tuple(map(coded, spec.byte_strides)),
        box=tuple(map(coded, spec.box[::-1])),
        steps=(1, *spec.stride[::-1], 1) if spec.pixels else (1,) * len(spec.shape),
        is_patches=bool(spec.pixels),
        lower=spec.start[::-1],
        upper=tuple(last_corner(spec.shape, spec.pixels, spec.stride, spec.start))[::-1],
        l2_promotion=_L2_PROMOTIONS[128 if spec.streamed else 256],
    )
