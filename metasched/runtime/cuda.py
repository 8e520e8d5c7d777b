"""Loads a compiled CUDA kernel with CuPy and launches it on raw memory."""

import ctypes
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import cupy
from cuda.bindings import driver

from metasched.codegen.source import Binary, TensorMap
from metasched.errors import BuildError

_MAX_DYNAMIC_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_TENSOR_MAP_BYTES = 128


class CudaExecutable:
    """Belongs to the device that is current when it is made."""

    def __init__(self, binary: Binary) -> None:
        self.source = binary.source
        self._module = cupy.cuda.function.Module()
        self._module.load(binary.image)
        self._functions = [self._module.get_function(launch.function) for launch in self.source.launches]
        for function, launch in zip(self._functions, self.source.launches):
            cupy.cuda.driver.funcSetAttribute(function.ptr, _MAX_DYNAMIC_SHARED_BYTES, launch.shared_bytes)

    def __call__(self, pointers: Sequence[int], stream: int) -> None:
        """`pointers` are the 16-byte aligned addresses of the inputs, outputs and scratch buffers."""
        for function, launch in zip(self._functions, self.source.launches):
            values: list[Any] = [ctypes.c_void_p(pointers[buffer]) for buffer in launch.buffers]
            values += [_encoded(spec, pointers[spec.buffer]) for spec in launch.tensor_maps]
            arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            shape = launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes
            cupy.cuda.driver.launchKernel(function.ptr, *shape, stream, ctypes.addressof(arguments), 0)


@lru_cache(maxsize=1024)
def _encoded(spec: TensorMap, pointer: int) -> ctypes.Array[ctypes.c_char]:
    """The bytes of a CUtensorMap, whose dimensions start with the fastest."""
    shape, rank = spec.shape[::-1], len(spec.shape)
    status, encoded = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * spec.itemsize}"),
        rank,
        pointer,
        [driver.cuuint64_t(extent) for extent in shape],
        [driver.cuuint64_t(math.prod(shape[:dim]) * spec.itemsize) for dim in range(1, rank)],
        [driver.cuuint32_t(extent) for extent in spec.box[::-1]],
        [driver.cuuint32_t(1)] * rank,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{spec.swizzle}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status != driver.CUresult.CUDA_SUCCESS:
        raise BuildError(f"the driver refused {spec}: {status.name}")
    return (ctypes.c_char * _TENSOR_MAP_BYTES).from_buffer_copy(
        ctypes.string_at(encoded.getPtr(), _TENSOR_MAP_BYTES)
    )
