"""Loads a compiled CUDA kernel with CuPy and launches it on raw memory."""

import ctypes
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import cupy

from metasched.codegen.source import Binary, Launch, TensorMap
from metasched.errors import BuildError
from metasched.library import CUBLAS
from metasched.runtime.libraries import Launcher, cublas_launcher, cutlass_launcher
from metasched.target import cuda_driver

_MAX_DYNAMIC_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_TENSOR_MAP_BYTES = 128
# The values of CUtensorMapDataType and its companions, by size in bytes where there are several.
_UNSIGNED_TYPES, _SWIZZLES = {1: 0, 2: 1, 4: 2}, {32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _PROMOTE_256_BYTES, _FILL_WITH_ZEROS = 0, 3, 0


class CudaExecutable:
    """Belongs to the device that is current when it is made."""

    def __init__(self, binary: Binary) -> None:
        self.source, self._module, images = binary.source, cupy.cuda.function.Module(), iter(binary.libraries)
        if binary.image:
            self._module.load(binary.image)

        def launcher(launch: Launch) -> Launcher:
            if launch.library == CUBLAS:
                return cublas_launcher(launch, cupy.cuda.runtime.getDevice())
            return cutlass_launcher(launch, next(images)) if launch.library else self._kernel_launcher(launch)

        self._launchers = list(map(launcher, self.source.launches))

    def __call__(self, pointers: Sequence[int], stream: int) -> None:
        """`pointers` are the 16-byte aligned addresses of the inputs, outputs and scratch buffers."""
        for launcher, launch in zip(self._launchers, self.source.launches):
            launcher([pointers[buffer] for buffer in launch.buffers], stream)

    def _kernel_launcher(self, launch: Launch) -> Launcher:
        function = self._module.get_function(launch.function)
        cupy.cuda.driver.funcSetAttribute(function.ptr, _MAX_DYNAMIC_SHARED_BYTES, launch.shared_bytes)
        shape = launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes

        def call(pointers: Sequence[int], stream: int) -> None:
            values: list[Any] = list(map(ctypes.c_void_p, pointers))
            values += [_encoded(spec, pointers[launch.buffers.index(spec.buffer)]) for spec in launch.tensor_maps]
            arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            cupy.cuda.driver.launchKernel(function.ptr, *shape, stream, ctypes.addressof(arguments), 0)

        return call


@lru_cache(maxsize=1024)
def _encoded(spec: TensorMap, pointer: int) -> ctypes.Array[ctypes.c_char]:
    """A CUtensorMap, whose dimensions start with the fastest."""
    shape, rank = spec.shape[::-1], len(spec.shape)
    room = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
    aligned = (ctypes.c_char * _TENSOR_MAP_BYTES).from_buffer(room, -ctypes.addressof(room) % _TENSOR_MAP_BYTES)
    # Not through cuda-bindings, whose search for newer entry points compute-sanitizer reports as errors.
    status = cuda_driver().cuTensorMapEncodeTiled(
        aligned,
        _UNSIGNED_TYPES[spec.itemsize],
        rank,
        ctypes.c_void_p(pointer),
        (ctypes.c_uint64 * rank)(*shape),
        (ctypes.c_uint64 * rank)(*(math.prod(shape[:dim]) * spec.itemsize for dim in range(1, rank))),
        (ctypes.c_uint32 * rank)(*spec.box[::-1]),
        (ctypes.c_uint32 * rank)(*[1] * rank),
        _NO_INTERLEAVE,
        _SWIZZLES[spec.swizzle],
        _PROMOTE_256_BYTES,
        _FILL_WITH_ZEROS,
    )
    if status:
        raise BuildError(f"the driver refused {spec} with CUDA error {status}")
    return aligned
