"""CUTLASS and cuBLAS as routines of the launcher."""

import ctypes
from ctypes import c_void_p
from functools import cache

from metasched.codegen.source import Launch
from metasched.errors import LibraryUnavailable
from metasched.runtime.launcher import Entry, address_of, load_library, native
from metasched.vendor.calls import CUBLAS_32I, CUBLAS_WORKSPACE_BYTES

_NO_REDUCED_PRECISION_SUMS = 16
_CUBLAS_FUNCTIONS = "cublasSetStream_v2", "cublasSetWorkspace_v2", "cublasGemmEx", "cublasGemmStridedBatchedEx"
_loaded = cache(load_library)  # each has a CUDA runtime of its own, which cannot be unloaded


def cutlass_entry(launch: Launch, image: bytes) -> Entry:
    return Entry(launch, address_of(_loaded(image).run), launch.sizes)


def cublas_entry(launch: Launch, device: int) -> Entry:
    """Its sizes are an `ms_cublas_call` of `launcher.c`."""
    sizes = *_cublas(device), CUBLAS_WORKSPACE_BYTES, launch.sizes[-1] == CUBLAS_32I, *launch.sizes
    return Entry(launch, address_of(native().ms_cublas), sizes)


@cache
def _cublas(device: int) -> list[int]:
    """A handle, and the addresses of the functions. `device` must be the current one."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        library, handle = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path), c_void_p()
    except (RuntimeError, OSError):
        raise LibraryUnavailable("cuBLAS was not found; install the `cuda` extra") from None
    if status := library.cublasCreate_v2(ctypes.byref(handle)):
        raise LibraryUnavailable(f"cuBLAS could not start, with status {status}")
    library.cublasSetMathMode(handle, _NO_REDUCED_PRECISION_SUMS)
    return [handle.value or 0, *(address_of(library[name]) for name in _CUBLAS_FUNCTIONS)]
