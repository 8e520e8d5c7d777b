"""Loads a compiled CUDA kernel with CuPy and launches it on raw memory."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import cupy

from metasched.codegen.source import Binary, Launch, TensorMap
from metasched.codegen.tensor_maps import encoding_of
from metasched.errors import BuildError
from metasched.library import CUBLAS, GENERATED
from metasched.runtime.driver import beside_captures, on_device
from metasched.runtime.libraries import cublas_launcher, cutlass_launcher
from metasched.runtime.replay import Bound, Replay
from metasched.target import cuda_driver

_MAX_DYNAMIC_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_TENSOR_MAP_BYTES = 128
_NO_INTERLEAVE, _PROMOTE_256_BYTES, _FILL_WITH_ZEROS = 0, 3, 0
# A CUlaunchAttribute: CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, and its value.
_MAY_OVERLAP = (ctypes.c_uint64 * 9)(6, 1)
_REMEMBERED_CALLS = 256

_Binder = Callable[[Sequence[int], int], Bound]


class _LaunchConfig(ctypes.Structure):
    """A CUlaunchConfig."""

    _fields_ = (
        *((name, ctypes.c_uint * 3) for name in ("grid", "block")),
        ("shared_bytes", ctypes.c_uint),
        *((name, ctypes.c_void_p) for name in ("stream", "attributes")),
        ("attribute_count", ctypes.c_uint),
    )


class CudaExecutable:
    """Belongs to the device that is current when it is made."""

    def __init__(self, binary: Binary) -> None:
        self.source, self._module, images = binary.source, cupy.cuda.function.Module(), iter(binary.libraries)
        if binary.image:
            self._module.load(binary.image)

        def binder(launch: Launch) -> _Binder:
            if not launch.library:
                return self._kernel_binder(launch)
            is_cublas, device = launch.library == CUBLAS, cupy.cuda.runtime.getDevice()
            launcher = cublas_launcher(launch, device) if is_cublas else cutlass_launcher(launch, next(images))
            return lambda pointers, stream: partial(launcher, pointers, stream)

        binders = [(binder(launch), launch.buffers) for launch in self.source.launches]

        # One kernel is better off alone, since it may then start under the one before it.
        replays = len(binders) > 1 and self.source.origin == GENERATED

        def launches(pointers: Sequence[int], stream: int) -> list[Bound]:
            return [bind([pointers[buffer] for buffer in buffers], stream) for bind, buffers in binders]

        @lru_cache(maxsize=_REMEMBERED_CALLS)  # allocators hand out the same addresses again and again
        def bound(stream: int, *pointers: int) -> Sequence[Bound]:
            return [Replay(partial(launches, pointers), stream)] if replays else launches(pointers, stream)

        self._bound = bound

    def __call__(self, pointers: Sequence[int], stream: int) -> None:
        """`pointers` are the 16-byte aligned addresses of the inputs, outputs and scratch buffers."""
        for launch in self._bound(stream, *pointers):
            if status := launch():
                raise cupy.cuda.driver.CUDADriverError(status)

    def _kernel_binder(self, launch: Launch) -> _Binder:
        function = self._module.get_function(launch.function)
        cupy.cuda.driver.funcSetAttribute(function.ptr, _MAX_DYNAMIC_SHARED_BYTES, launch.shared_bytes)
        shape = (launch.blocks, 1, 1), (launch.threads, 1, 1), launch.shared_bytes

        def bind(pointers: Sequence[int], stream: int) -> Bound:
            values: list[Any] = list(map(ctypes.c_void_p, pointers))
            values += [_encoded(spec, pointers[launch.buffers.index(spec.buffer)]) for spec in launch.tensor_maps]
            arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            vars(arguments)["values"] = values  # they must live as long as their addresses
            config = _LaunchConfig(*shape, stream, ctypes.addressof(_MAY_OVERLAP), launch.overlaps)
            return partial(
                cuda_driver().cuLaunchKernelEx, ctypes.byref(config), ctypes.c_void_p(function.ptr), arguments, None
            )

        return bind


@cache
def loaded(binary: Binary, device: int) -> CudaExecutable:
    """It is never unloaded, since a graph that the user has captured may launch it at any time."""
    with on_device(device), beside_captures():
        return CudaExecutable(binary)


@lru_cache(maxsize=1024)
def _encoded(spec: TensorMap, pointer: int) -> ctypes.Array[ctypes.c_char]:
    """A CUtensorMap."""

    def array(kind: Any, values: Sequence[int]) -> Any:
        return (kind * len(values))(*values)

    room, encoding = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES), encoding_of(spec)
    aligned = (ctypes.c_char * _TENSOR_MAP_BYTES).from_buffer(room, -ctypes.addressof(room) % _TENSOR_MAP_BYTES)
    # Not through cuda-bindings, whose search for newer entry points compute-sanitizer reports as errors.
    encode, box = cuda_driver().cuTensorMapEncodeTiled, [array(ctypes.c_uint32, encoding.box)]
    if encoding.is_patches:
        box = [array(ctypes.c_int, encoding.lower), array(ctypes.c_int, encoding.upper), *encoding.box[:2]]
        encode = cuda_driver().cuTensorMapEncodeIm2col
    status = encode(
        aligned,
        encoding.data_type,
        encoding.rank,
        ctypes.c_void_p(pointer),
        array(ctypes.c_uint64, encoding.extents),
        array(ctypes.c_uint64, encoding.byte_strides),
        *box,
        array(ctypes.c_uint32, encoding.steps),
        _NO_INTERLEAVE,
        encoding.swizzle,
        _PROMOTE_256_BYTES,
        _FILL_WITH_ZEROS,
    )
    if status:
        raise BuildError(f"the driver refused {spec} with CUDA error {status}")
    return aligned
